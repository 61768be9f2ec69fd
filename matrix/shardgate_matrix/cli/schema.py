"""``shardgate schema``."""

import json
import sys

from shardgate_matrix.common.terminal import emit


def command() -> int:
    """Print a JSON Schema of [tool.shardgate], for an editor."""
    from shardgate_matrix.audit.settings import json_schema as audit
    from shardgate_matrix.bump.settings import json_schema as bump
    from shardgate_matrix.gate.policy import json_schema as gate
    from shardgate_matrix.project.keys import json_schema

    table = json_schema(audit=audit(), bump=bump(), gate=gate())
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"tool": {"properties": {"shardgate": table}}},
    }
    emit(json.dumps(schema, indent=2) + "\n", sys.stdout)
    return 0
