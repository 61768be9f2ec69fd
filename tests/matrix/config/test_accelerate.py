"""What an accelerate config is taken to mean."""

from pathlib import Path

import pytest

from tests.matrix.support import errors_of, load, saved

pytestmark = pytest.mark.usefixtures("empty_folder")

FOLLOWING = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n"


def yaml(text, *sets):
    return load(text, *sets, name="a.yaml")


@pytest.mark.parametrize(
    ("text", "precision", "ranks"),
    [
        ("distributed_type: MULTI_GPU\nmixed_precision: bf16\nnum_processes: 512", "bf16", 512),
        ("distributed_type: MULTI_CPU\nmixed_precision: no\nnum_processes: '4'", "fp32", 4),
        ("distributed_type: NO\ndynamo_backend: NO", "fp32", 1),
        ("distributed_type: MULTI_GPU\nfp16: true\nnum_processes: -1\nfsdp_config: {}", "fp16", None),
    ],
)
def test_plain_data_parallelism(text, precision, ranks):
    config = yaml(text)
    assert (config.backend, config.precision, config.batch.ranks) == ("ddp", precision, ranks)
    assert not config.gaps and not config.warnings


def test_deepspeed_settings_become_the_config_that_accelerate_builds():
    config = yaml("""
distributed_type: DEEPSPEED
mixed_precision: fp16
deepspeed_config:
  zero_stage: 3
  gradient_accumulation_steps: 2
  gradient_clipping: 5e-1
  offload_optimizer_device: cpu
  offload_param_device: none
""")
    assert (config.backend, config.precision, config.batch.accumulate) == ("deepspeed", "fp16", 2)
    assert config.deepspeed["gradient_clipping"] == 0.5
    assert config.deepspeed["zero_optimization"] == {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    assert config.deepspeed["fp16"] == {"auto_cast": True}


def test_clipping_of_none_is_no_clipping():
    config = yaml("distributed_type: DEEPSPEED\ndeepspeed_config: {gradient_clipping: none}")
    assert config.deepspeed["gradient_clipping"] == 0 and "1.16 refuses" in config.warnings[0]


def test_the_deepspeed_file_is_looked_for_here_and_then_beside_the_yaml():
    Path("configs").mkdir()
    for path, stage in (("configs/ds.json", 1), ("ds.json", 3)):
        saved({"zero_optimization": {"stage": stage}}, path)
        assert load(FOLLOWING, name="configs/a.yaml").deepspeed["zero_optimization"]["stage"] == stage


def test_the_yaml_fills_auto_in_the_deepspeed_file_and_is_warned_of():
    saved({"zero_optimization": {"stage": "auto"}, "bf16": {"enabled": "auto"}})
    config = yaml(FOLLOWING + "  zero_stage: 1\nmixed_precision: bf16")
    assert (config.deepspeed["zero_optimization"]["stage"], config.precision) == (1, "bf16")
    assert [warning.split()[0] for warning in config.warnings] == ["a.yaml:4:", "a.yaml:5:"]


def test_errors_of_both_files_come_together():
    batch = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
    saved({**batch, "fp16": {"enabled": True}})
    errors = errors_of(FOLLOWING + "num_processes: 8\nmixed_precision: bf16\nnum_machine: 1", name="a.yaml")
    assert errors[0].startswith("a.yaml:5: mixed_precision is bf16, but the DeepSpeed config turns on fp16")
    assert errors[1] == "a.yaml:6: num_machine is not a known key. Did you mean num_machines?"
    assert errors[2].startswith("ds.json:2: train_batch_size is 16. It must equal")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FOLLOWING, "a.yaml:3: deepspeed_config.deepspeed_config_file is the string"),
        (FOLLOWING.replace("ds.json", "x" * 5000), "no such file"),
        ("num_processes: 2", "a.yaml: distributed_type is missing"),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_version: 3}", "a.yaml:2: fsdp_config.fsdp_version is 3"),
        (
            "distributed_type: FSDP\nfsdp_config: {version: 2, reshard_after_forward: NO_SHARD}",
            "true or false",
        ),
    ],
    ids=range(5),
)
def test_errors(text, message):
    (error,) = errors_of(text, name="a.yaml")
    assert message in error


def test_older_fsdp_spellings():
    config = yaml("""
distributed_type: FSDP
fsdp_config: {fsdp_sharding_strategy: 2, fsdp_backward_prefetch_policy: BACKWARD_PRE, offload_params: false}
""")
    assert config.fsdp == {
        "fsdp_version": 1,
        "fsdp_cpu_ram_efficient_loading": True,
        "fsdp_sharding_strategy": "SHARD_GRAD_OP",
        "fsdp_backward_prefetch": "BACKWARD_PRE",
        "fsdp_offload_params": False,
    }


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("XLA", "distributed_type"),
        ("MULTI_GPU\nmixed_precision: fp8", "mixed_precision"),
        ("MULTI_GPU\ndynamo_config: {dynamo_backend: INDUCTOR}", "dynamo_config.dynamo_backend"),
        (
            "DEEPSPEED\ndeepspeed_config: {offload_param_device: nvme}",
            "zero_optimization.offload_param.device",
        ),
    ],
)
def test_what_cannot_be_exercised_is_a_gap(text, key):
    assert [gap.key for gap in yaml(f"distributed_type: {text}").gaps] == [key]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("FSDP\nfsdp_config: {fsdp_limit_all_gathers: true}", "accelerate ignores it"),
        ("DEEPSPEED\ndeepspeed_config: {train_batch_size: auto}", "accelerate ignores it"),
        ("FSDP\nfsdp_config: {reshard_after_forward: NO_SHARD}", "accelerate runs FULL_SHARD"),
        ("FSDP\nfsdp_config: {version: 2, sharding_strategy: NO_SHARD}", "has no effect"),
        ("FSDP\nfsdp_config: {sync_module_states: false}", "`accelerate launch` refuses"),
    ],
)
def test_what_accelerate_ignores_or_refuses_gets_a_warning(text, words):
    config = yaml(f"distributed_type: {text}")
    (warning,) = config.warnings
    assert words in warning and "NO_SHARD" not in config.fsdp.values()


def test_a_section_for_another_backend_gets_a_warning():
    config = yaml("distributed_type: MULTI_GPU\ndeepspeed_config: {zero_stage: 3}")
    assert config.backend == "ddp" and "deepspeed_config has no effect" in config.warnings[0]


def test_set_takes_the_keys_of_both_kinds():
    config = yaml("distributed_type: DEEPSPEED", "deepspeed_config.zero_stage=1", "bf16.enabled=true")
    assert (config.deepspeed["zero_optimization"]["stage"], config.precision) == (1, "bf16")
    (error,) = errors_of("distributed_type: FSDP", "zero_optimization.stage=1", name="a.yaml")
    assert "is a DeepSpeed key" in error


@pytest.mark.parametrize(
    ("setting", "backend"),
    [
        ("gradient_clipping=1", "deepspeed"),
        ("fsdp_config.fsdp_version=2", "fsdp"),
        ("mixed_precision=no", "ddp"),
    ],
)
def test_with_no_file_a_set_chooses_the_backend(setting, backend):
    config = load(None, setting)
    assert (config.backend, config.names_backend) == (backend, True)
