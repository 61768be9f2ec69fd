"""What a DeepSpeed config is taken to mean, and what is said about a wrong one."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgate_compat.protocol import BadInput
from shardgate_matrix.config import deepspeed_keys as keys
from shardgate_matrix.config.meaning import Batch
from shardgate_matrix.config.schema import Section
from tests.matrix.support import errors_of, load, planned_for, seeded

pytestmark = pytest.mark.usefixtures("empty_folder")

ZERO = "zero_optimization"
STAGE_3 = {ZERO: {"stage": 3}}


def with_adam(**params):
    return {"optimizer": {"type": "Adam", "params": params}}


def with_decay(**params):
    return {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 9, **params}}}


def test_all_errors_come_at_once_with_line_and_key():
    text = """{
      "gradient_cliping": 1.0,
      "fp16": {"enabled": true},
      "bf16": {"enabled": true},
      "zero_optimization": {
        "stage": 4,
        "reduce_bucket_size": "5e8",
        "allgather_bucket_size": 1.5,
        "overlap_com": true,
        "offload_param": "cpu"
      },
      "optimizer": {"type": "AdamWW"},
      "train_batch_size": 10, "gradient_accumulation_steps": 4
    }"""
    assert errors_of(text) == [
        "ds.json:4: bf16.enabled is true, and so is fp16.enabled (ds.json:3). Keep one.",
        "ds.json:6: zero_optimization.stage is 4. It must be a whole number from 0 to 3.",
        'ds.json:7: zero_optimization.reduce_bucket_size is the string "5e8". '
        'Write 5e8 without quotes, or "auto".',
        "ds.json:8: zero_optimization.allgather_bucket_size is 1.5. It must be a whole number of at least 0.",
        "ds.json:9: zero_optimization.overlap_com is not a known key. Did you mean overlap_comm?",
        'ds.json:10: zero_optimization.offload_param is the string "cpu". It must be a section with keys.',
        'ds.json:12: optimizer.type is the string "AdamWW", which DeepSpeed does not have. '
        "Did you mean AdamW?",
        "ds.json:13: train_batch_size is 10. It must be a multiple of gradient_accumulation_steps 4. "
        'Change one of them, or write "auto".',
        "ds.json:2: warning: gradient_cliping is not a known key. DeepSpeed ignores it, and so does "
        "shardgate. "
        "Did you mean gradient_clipping?",
    ]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('"fp16": {\n"enabled": True,\n}', "Write true without quotes"),
        ('"gradient_clipping": .5,\n', "Write 0.5 without quotes"),
        ('"gradient_clipping": auto,\n', 'Write "auto" in quotes'),
        ('"gradient_clipping": NaN\n', "It must be a number"),
        ('"gradient_accumulation_steps": true', "It must be a whole number"),
        ('"optimizer": {"params": {"lr": 1}}', "has no type"),
        ('"optimizer": {"type": "sgd"}', "Did you mean SGD?"),
        ('"optimizer": {"type": "Adam", "params": {"momentum": 0.9}}', "momentum is not a known key"),
        ('"optimizer": {"type": "Adam", "params": {"betas": [0.9]}}', "a list of 2 values"),
        ('"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}', "Write gradient_clipping"),
        ('"optimizer": {"type": "AdamW", "params": {"fused": true}}', "unless torch_adam is true"),
        ('"optimizer": {"type": "Adam", "params": {"torch_adam": true, "set_grad_none": true}}', "when"),
        ('"scheduler": {"type": "WarmupLR"}', "has no params"),
        ('"scheduler": {"type": "WarmupDecayLR"}', "lacks total_num_steps"),
        ('"scheduler": {"type": "warmuplr"}', "Did you mean WarmupLR?"),
        ('"zero_optimization": {"max_reuse_distance": 0, "stage3_max_reuse_distance": 1}', "the same thing"),
    ],
)
def test_an_error_says_what_to_write(text, advice):
    (error,) = errors_of(f"{{{text}}}")
    assert advice in error


@pytest.mark.parametrize(("key", "meant"), [("bf61", "bf16"), ("stage", f"{ZERO}.stage")])
def test_an_unknown_top_level_key_is_a_warning(key, meant):
    config = load({**STAGE_3, key: 1})
    assert config.warnings[0].startswith(f"ds.json:5: {key} ") and config.warnings[0].endswith(f" {meant}?")
    assert config.deepspeed == STAGE_3 and not config.gaps


def test_a_flood_of_errors_is_cut_short():
    errors = errors_of({ZERO: {f"key{n}": 1 for n in range(2000)}})
    assert len(errors) == 41 and errors[-1] == "... and 1960 more."


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({ZERO: True}, {ZERO: {"stage": 1}}),
        ({"bfloat16": {"enabled": True}}, {"bf16": {"enabled": True}}),
        ({ZERO: {"cpu_offload": True}}, {ZERO: {"offload_optimizer": {"device": "cpu"}}}),
        ({ZERO: {"max_live_parameters": 0}}, {ZERO: {"stage3_max_live_parameters": 0}}),
        ({ZERO: {"offload_param": None, "overlap_comm": 1}}, {ZERO: {"overlap_comm": True}}),
        ({"gradient_allreduce_op": "MEAN"}, {"gradient_allreduce_op": "mean"}),
        ({"data_types": {"param_dtype": "float32"}}, {"data_types": {}}),
        (with_adam(fp32_optimizer_states=True), with_adam()),
        (with_decay(warmup_max_lr=None), with_decay(warmup_max_lr="auto")),
    ],
)
def test_other_spellings_mean_the_same(old, new):
    assert load(old) == load(new)


def test_auto_stays_only_where_the_worker_fills_it():
    config = load({ZERO: dict.fromkeys(("stage", "reduce_bucket_size", "sub_group_size"), "auto")})
    assert config.deepspeed == {ZERO: {"stage": 2, "reduce_bucket_size": "auto"}}
    assert [change.key for change in config.adjustments] == [f"{ZERO}.stage", f"{ZERO}.sub_group_size"]


@pytest.mark.parametrize(
    ("written", "key", "run"),
    [
        (
            {ZERO: {"offload_param": {"device": "nvme", "nvme_path": "/nvme"}}},
            f"{ZERO}.offload_param.device",
            {ZERO: {"offload_param": {"device": "cpu"}}},
        ),
        (
            {"optimizer": {"type": "OneBitAdam", "params": {"lr": 0.1, "freeze_step": 9}}},
            "optimizer.type",
            {"optimizer": {"type": "Adam", "params": {"lr": 0.1}}},
        ),
        ({"scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 0}}}, "scheduler.type", {}),
        ({ZERO: {"zero_quantized_weights": True}}, f"{ZERO}.zero_quantized_weights", {ZERO: {}}),
        ({ZERO: {"mics_shard_size": 8}}, f"{ZERO}.mics_shard_size", {ZERO: {}}),
        ({ZERO: {"zenflow": {}}}, f"{ZERO}.zenflow", {ZERO: {}}),
        ({"amp": {"enabled": True}}, "amp", {}),
        (
            {"compression_training": {"row_pruning": {"shared": {"enabled": True}}}},
            "compression_training",
            {},
        ),
        ({"gradient_allreduce_op": "sum"}, "gradient_allreduce_op", {}),
        ({"quantization": {"subchannel": {"enabled": True}}}, "quantization", {}),
        ({"data_types": {"param_dtype": "bf16"}}, "data_types.param_dtype", {"data_types": {}}),
        ({"optimizer": {"type": "FusedAdam"}}, "optimizer.type", with_adam()),
        (with_decay(last_batch_iteration=5), "scheduler.params.last_batch_iteration", with_decay()),
        (
            {**STAGE_3, "optimizer": {"type": "SGD"}},
            "zero_allow_untested_optimizer",
            {**STAGE_3, "optimizer": {"type": "SGD", "params": {}}, "zero_allow_untested_optimizer": True},
        ),
    ],
)
def test_what_cannot_be_exercised_is_replaced_listed_and_unchecked(written, key, run):
    assert load(written).deepspeed == run
    planned = planned_for(written)
    assert [(r.check, r.status, r.variant) for r in planned.results] == [("config", "unchecked", key)]
    assert (key, "not exercised") in [(change.key, change.kind) for change in planned.adjustments]
    assert planned.plan.jobs


def test_a_feature_that_is_off_stays_as_written():
    written = {ZERO: {"zero_hpz_partition_size": 1}, "torch_autocast": {"enabled": False}}
    written["quantization"] = {"subchannel": {"enabled": False}}
    config = load(written)
    assert (config.deepspeed, config.gaps, config.warnings) == (written, (), ())


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ({"sparse_gradients": False}, "is refused by DeepSpeed"),
        (with_decay(warmup_type="cosine"), 'as "log"'),
        ({ZERO: {"sub_group_size": "auto"}}, "accelerate and Trainer refuse"),
        ({ZERO: {"prefetch_bucket_size": "auto"}}, "accelerate and Trainer refuse"),
    ],
)
def test_what_only_some_libraries_take_gets_a_warning(written, words):
    (warning,) = load(written).warnings
    assert words in warning


def test_a_switch_of_deepspeeds_kernel_does_not_reach_torchs_adam():
    config = load(with_adam(set_grad_none=True))
    assert (config.deepspeed, config.gaps) == (with_adam(), ())
    assert [change.key for change in config.adjustments] == ["optimizer.params.set_grad_none"]


def test_logging_is_removed_and_listed_and_is_no_gap():
    config = load({**STAGE_3, "wandb": {"enabled": True}, "aio": {"block_size": 1}})
    assert (config.deepspeed, config.gaps) == (STAGE_3, ())
    assert {change.key for change in config.adjustments} == {"wandb", "aio"}


def test_three_batch_figures_give_the_number_of_ranks():
    written = {
        "train_batch_size": 65536,
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 16,
    }
    assert load(written).batch == Batch(65536, 8, 16, 512)


def test_set_changes_adds_and_removes_keys():
    config = load(
        {**STAGE_3, "gradient_clipping": 1},
        f"{ZERO}.reduce_bucket_size=6.4e1",
        f"{ZERO}.offload_param.device=cpu",
        f"{ZERO}.reduce_scatter=False",
        'optimizer={"type": "Adam", "params": {}}',
        "optimizer.params.betas=[0.5, 0.6]",
        "gradient_clipping=null",
        "trainer.label_smoothing_factor=0.1",
    )
    zero = {"stage": 3, "reduce_bucket_size": 64, "offload_param": {"device": "cpu"}, "reduce_scatter": False}
    assert config.deepspeed == {ZERO: zero, "optimizer": {"type": "Adam", "params": {"betas": [0.5, 0.6]}}}
    assert config.trainer == {"label_smoothing_factor": 0.1}


@pytest.mark.parametrize(
    "setting",
    [
        *("stage", "=1", "a..b=1", "fp16.enabled=", "trainer=1", "fp16={", f"{ZERO}.stage=7", "stage=3"),
        *("gradient_cliping=1", "gradient_clipping=nan", "gradient_clipping.x=1", f"{ZERO}.stag=null"),
    ],
)
def test_a_bad_set_is_blamed_and_not_the_file(setting):
    (error,) = errors_of(STAGE_3, setting)
    assert error.startswith(f"--set {setting}: ")


def _paths(section, at=()):
    for name, rule in section.keys.items():
        yield (*at, name)
        if isinstance(rule, Section):
            yield from _paths(rule, (*at, name))


_PATHS = [*_paths(keys.SCHEMA), *_paths(keys.OPTIMIZERS["Adam"], ("optimizer", "params"))]
_PATHS += _paths(keys.SCHEDULERS["WarmupLR"], ("scheduler", "params"))
_ODD = [None, True, False, 0, 1, -1, 3, 0.5, "auto", "nvme", "Muon", "", [], [1], {}, {"enabled": [1]}]


def test_every_listed_feature_is_a_key():
    assert {*keys.BEYOND_REACH, *keys.SET_ASIDE, *keys.RETIRED} <= set(map(".".join, _PATHS))


@seeded
@given(st.lists(st.tuples(st.sampled_from(_PATHS), st.sampled_from(_ODD)), min_size=1, max_size=3))
def test_any_values_are_refused_or_become_a_config_that_needs_no_more_changes(changes):
    written = {**copy.deepcopy(STAGE_3), **with_adam(), **with_decay()}
    for path, value in changes:
        section = written
        for name in path[:-1]:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[path[-1]] = copy.deepcopy(value)
    try:
        run = planned_for(written).plan.jobs[0].setup.deepspeed
    except BadInput as error:
        assert all(line.startswith("ds.json:") for line in str(error).split("\n"))
    else:
        again = load(json.dumps(run, allow_nan=False))
        assert (again.deepspeed, again.gaps, again.adjustments) == (run, (), ())


@pytest.mark.parametrize(
    "content", [{"bf16": {"check_overflow": False}}, {"bfloat16": {"check_overflow": True}}, {"amp": None}]
)
def test_a_retired_key_gets_a_warning_under_any_spelling_and_value(content):
    [warning] = load(content).warnings
    assert "is refused by DeepSpeed 0.20" in warning
