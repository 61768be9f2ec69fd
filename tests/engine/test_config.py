"""Reading a config."""

import json

import pytest
import torch

from shardgate_engine.config import ConfigError, read_config
from shardgate_engine.config_reader import MAX_FILE_BYTES
from shardgate_engine.gradients import averaging_factors

TOTAL, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({TOTAL: 24, MICRO: 2}, (2, 3)),
        ({TOTAL: 24, STEPS: 2}, (3, 2)),
        ({MICRO: 2, STEPS: 5}, (2, 5)),
        ({TOTAL: 24}, (6, 1)),
        ({MICRO: 2}, (2, 1)),
        ({TOTAL: 24, MICRO: 2, STEPS: 2}, None),
        ({TOTAL: 2}, None),
        ({TOTAL: 4, MICRO: 2}, None),
        ({STEPS: 2}, None),
    ],
)
def test_any_two_batch_sizes_give_the_third(given, sizes):
    if sizes:
        assert read_config(given).batch_sizes(4) == sizes
    else:
        with pytest.raises(ConfigError, match=TOTAL):
            read_config(given).batch_sizes(4)


def test_every_error_is_reported_at_once():
    zero = {"stage": 4, "reduce_bucket_size": "5e8", "stge": 1}
    raw = {
        "zero_optimization": {**zero, "zero_quantized_gradients": True, "max_live_parameters": 0.5},
        "fp16": {"enabled": True},
        "bf16": {"enabled": True},
        "gradient_clipping": float("nan"),
        "optimizer": {"type": "Adam", "params": {"lr": "auto"}},
        "scheduler": [],
        "weight_quantization": {"post_init_quant": {"mlp.up": {"num_bits": 3}}},
    }
    with pytest.raises(ConfigError) as caught:
        read_config(raw)
    expected = ["stage is 4", "is '5e8'", "stge is not a key", "quantized_gradients changes"]
    expected += ["is 0.5", "both true", "is nan", "lr is 'auto'", "scheduler is []", "['mlp.up'].num_bits"]
    assert [part for part in expected if part not in str(caught.value)] == []
    assert len(str(caught.value).splitlines()) == len(expected)
    with pytest.raises(ConfigError, match="device is 'nvme'"):
        read_config({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}})


def test_defaults_aliases_and_keys_that_change_nothing():
    zero = {"stage": 3, "max_reuse_distance": 0, "stage3_prefetch_bucket_size": 5e8, "overlap_comm": True}
    config = read_config({"zero_optimization": zero, "bfloat16": {"enabled": True}, "steps_per_print": 5})
    assert (config.zero.max_reuse_distance, config.zero.prefetch_bucket_size) == (0, 500_000_000)
    assert (config.dtype, config.clipping) == (torch.bfloat16, 1.0)
    assert read_config({"zero_optimization": True}).zero.stage == 1


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        ({"fp16": {"enable": True}}, "fp16.enable is not a key"),
        ({"bf16": {"enabled": True, "loss_scale": 0}}, "loss_scale is not a key"),
        ({"zero_optimization": {"stage3_reduce_bucket_size": 8}}, "is not a key"),
        ({"zero_optimization": {"zenflow": {}}}, "zenflow changes"),
        ({"bfloat16": {"enabled": True, "bf16_optimizer_states": True}}, "states changes"),
        ({"quantization": {"subchannel": {"enabled": True}}}, "enabled changes"),
    ],
)
def test_no_key_that_deepspeed_refuses_or_acts_on_is_dropped(raw, words):
    with pytest.raises(ConfigError, match=words):
        read_config(raw)


def test_deepspeeds_other_spellings_are_taken():
    raw = {
        "communication_data_type": "FP16",
        "gradient_allreduce_op": "SUM",
        "expert_parallel": {"enabled": False},
    }
    config = read_config({**raw, "data_types": {"grad_accum_dtype": "torch.float32"}})
    assert (config.communication_dtype, config.accumulation_dtype) == (torch.float16, torch.float32)
    assert not config.average


def test_the_averaging_rule():
    assert averaging_factors(read_config({}), 4) == (1, 0.25)
    assert averaging_factors(read_config({"gradient_predivide_factor": 2}), 8) == (0.5, 0.25)
    assert averaging_factors(read_config({"prescale_gradients": True}), 4) == (0.25, 1)
    assert averaging_factors(read_config({"gradient_allreduce_op": "sum"}), 4) == (1, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "ds.json"
    path.write_bytes(
        '{\r\n// why\r\n"zero_optimization": {"reduce_bucket_size": 5e8,},\r\n}'.encode(encoding)
    )
    assert read_config(path).zero.reduce_bucket_size == 500_000_000


@pytest.mark.parametrize(
    "text",
    ["[1]", '{"a": 1, "a": 2}', '{"a": ', "[" * 100_000, json.dumps({"a": "x" * MAX_FILE_BYTES}), None],
    ids=["list", "repeat", "cut", "deep", "large", "missing"],
)
def test_a_bad_file_is_named(tmp_path, text):
    if text:
        (tmp_path / "ds.json").write_text(text)
    with pytest.raises(ConfigError, match=r"ds\.json"):
        read_config(tmp_path / "ds.json")
