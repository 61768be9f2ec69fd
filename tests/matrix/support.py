"""What the tests of configs, planning and output share. They run in an empty working directory."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from shardgate_compat.protocol import BadInput
from shardgate_matrix.check.options import Options
from shardgate_matrix.check.plan import make_plan
from shardgate_matrix.check.request import make_request
from shardgate_matrix.config import load_config

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
EVERYTHING = ("torch", "transformers", "accelerate", "deepspeed")

# Each example overwrites the same file, so they can share a folder.
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def saved(content, name="ds.json"):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1), "utf-8")
    return Path(name)


def load(content, *sets, name="ds.json"):
    return load_config(None if content is None else saved(content, name), sets)


def errors_of(content, *sets, name="ds.json"):
    with pytest.raises(BadInput) as caught:
        load(content, *sets, name=name)
    return str(caught.value).split("\n")


def request_for(content=None, **options):
    return make_request(Options(config=None if content is None else saved(content), **options))


def planned_for(content=None, installed=EVERYTHING, **options):
    return make_plan(request_for(content, **options), installed)
