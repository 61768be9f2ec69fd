"""``shardgate schema``."""

import json
import sys

from shardgate_matrix.common.terminal import emit


def command() -> int:
    """Print a JSON Schema of [tool.shardgate], for an editor."""
    from shardgate_matrix.audit.settings import SCHEMA as AUDIT
    from shardgate_matrix.bump.settings import SCHEMA as BUMP
    from shardgate_matrix.config.schema import to_json
    from shardgate_matrix.gate.policy import SCHEMA as GATE
    from shardgate_matrix.project.keys import json_schema

    table = json_schema(audit=to_json(AUDIT), bump=to_json(BUMP), gate=to_json(GATE))
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"tool": {"properties": {"shardgate": table}}},
    }
    emit(json.dumps(schema, indent=2) + "\n", sys.stdout)
    return 0
