"""What shows only when a config's job is really started goes to the launch subject, or is unchecked."""

import json
from pathlib import Path

import pytest

from shardgate_matrix.check.options import Options
from shardgate_matrix.check.plan import make_plan
from shardgate_matrix.check.request import make_request
from shardgate_matrix.cli import main
from tests.matrix.support import EVERYTHING

pytestmark = pytest.mark.usefixtures("empty_folder")

FSDP, ZERO = {"distributed_type": "FSDP", "num_processes": 2}, {"zero_optimization": {"stage": 2}}
CONFIGS = {
    "fsdp_config.fsdp_sharding_strategy": FSDP | {"fsdp_config": {"fsdp_sharding_strategy": "HYBRID_SHARD"}},
    "parallelism_config.tp_size": FSDP | {"parallelism_config": {"tp_size": 2, "dp_shard_size": 4}},
    "deepspeed_config.zero3_init_flag": {
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {"zero_stage": 3, "zero3_init_flag": True},
    },
    "tensor_parallel": ZERO | {"tensor_parallel": {"autotp_size": 2}},
    "optimizer.type": ZERO | {"optimizer": {"type": "Muon", "params": {"lr": 0.01}}},
    "torch_autocast": ZERO | {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
}


def written(key):
    Path("config.json").write_text(json.dumps(CONFIGS[key]))
    return Path("config.json")


@pytest.mark.parametrize("key", CONFIGS)
def test_a_feature_is_launched_or_else_unchecked(key):
    usual = make_plan(make_request(Options(written(key))), EVERYTHING)
    assert usual.plan.jobs[-1].subject == "launch" and not usual.results
    without = make_plan(make_request(Options(written(key), via=("trainer",))), EVERYTHING)
    assert [(each.status, each.variant) for each in without.results] == [("unchecked", key)]
    bare = make_plan(make_request(Options(written(key))), ["torch"])
    assert {each.status for each in bare.results if each.subject == "launch"} == {"unchecked"}


def test_the_launched_job_really_has_the_feature():
    words = ["check", str(written("torch_autocast")), "--via", "launch", "--lora", "--only", "gradients"]
    assert main([*words, "--json", "report.json"]) == 0
    (result,) = json.loads(Path("report.json").read_text())["results"]
    assert result["model"] == "llama+lora" and "DeepSpeed ZeRO-2 on 2 ranks in bf16" in result["engagement"]
