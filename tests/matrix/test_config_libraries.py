"""Our tables of keys against the installed libraries, so that a new release's key is noticed."""

import dataclasses
import inspect

import pytest

from shardgate_matrix.config import accelerate_keys, deepspeed_keys


def test_every_key_of_deepspeeds_strict_sections_is_known():
    zero = pytest.importorskip("deepspeed.runtime.zero.config")
    precision = pytest.importorskip("deepspeed.runtime.precision_config")
    ours = deepspeed_keys.SCHEMA.keys
    ours_zero = ours["zero_optimization"]
    for model, section in (
        (zero.DeepSpeedZeroConfig, ours_zero),
        (zero.DeepSpeedZeroOffloadParamConfig, ours_zero.keys["offload_param"]),
        (zero.DeepSpeedZeroOffloadOptimizerConfig, ours_zero.keys["offload_optimizer"]),
        (precision.DeepSpeedFP16Config, ours["fp16"]),
        (precision.DeepSpeedBF16Config, ours["bf16"]),
    ):
        theirs = {name for key, field in model.model_fields.items() for name in (key, field.alias or key)}
        assert theirs - set(section.keys) == set()


def test_every_key_of_accelerates_config_is_known():
    module = pytest.importorskip("accelerate.commands.config.config_args")
    theirs = {
        f.name for kind in (module.ClusterConfig, module.SageMakerConfig) for f in dataclasses.fields(kind)
    }
    assert theirs - set(accelerate_keys.SCHEMA.keys) == set()
    for kind in module.DistributedType:
        assert accelerate_keys.SCHEMA.keys["distributed_type"].read(kind.value) == kind.value


def test_the_parameters_of_each_adam_are_those_of_its_class():
    adam = pytest.importorskip("deepspeed.ops.adam")
    torch = pytest.importorskip("torch")
    own, torchs = (set(inspect.signature(kind).parameters) for kind in (adam.FusedAdam, torch.optim.Adam))
    assert set(deepspeed_keys.TORCH_ADAM_ONLY) == torchs - own
    assert set(deepspeed_keys.OWN_ADAM_ONLY) == own - torchs - {"adam_w_mode"}


def test_the_retired_keys_are_those_that_deepspeed_refuses():
    module = pytest.importorskip("deepspeed.runtime.config")
    zero = {f"zero_optimization.{key}" for key in module._REMOVED_ZERO_CONFIG_KEYS}
    assert set(deepspeed_keys.RETIRED) == {*module._REMOVED_TOP_LEVEL_CONFIG_KEYS, *zero}
