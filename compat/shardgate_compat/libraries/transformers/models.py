"""Gives a script a miniature where it asks for a pretrained model."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from shardgate_compat.command.harness import Harness
from shardgate_compat.command.sizes import roles
from shardgate_compat.command.spec import NARROW
from shardgate_compat.libraries.transformers import tracing
from shardgate_compat.models.roles import Role
from shardgate_compat.models.shrink import INTERFACE, WIDTHS, shrink
from shardgate_compat.patches import around, when_imported

MODEL = "transformers.modeling_utils:PreTrainedModel"
#: A model in a folder whose weights take no more than this is used as it is.
_SMALL_BYTES = 16 << 20
_NOT_FOR_A_MINIATURE = ("quantization_config", "load_in_8bit", "load_in_4bit", "device_map", "max_memory")
_MARK = "shardgate_miniature"
_ABOUT_FILES = ("subfolder", "variant", "revision", "use_safetensors", "from_tf", "gguf_file")


def _is_small(name: Any) -> bool:
    """Whether it is a folder with a small model, or with a miniature that the script has saved itself."""
    folder = Path(str(name))
    size = sum(file.stat().st_size for kind in ("*.safetensors", "*.bin") for file in folder.glob(kind))
    config = folder / "config.json"
    return size > 0 and (size <= _SMALL_BYTES or (config.is_file() and _MARK.encode() in config.read_bytes()))


def _fit_configs(harness: Harness, configuration: Any) -> None:
    process = harness.process
    base = getattr(configuration, "PreTrainedConfig", None) or configuration.PretrainedConfig

    @around(base, "get_config_dict")
    def read(original: Any, kind: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
        saved, rest = original(kind, name, *args, **kwargs)
        if not saved or _is_small(name) or saved.get(_MARK):
            return saved, rest
        from transformers import CONFIG_MAPPING

        if saved.pop("quantization_config", None):
            process.changed("quantization_config", "the model runs unquantised", "not exercised")
        if saved.get("model_type") in CONFIG_MAPPING:  # The file leaves out sizes that are the default.
            saved = CONFIG_MAPPING[saved["model_type"]].from_dict(dict(saved)).to_dict()
        is_narrow = process.may_change(NARROW)
        widths = "narrow" if is_narrow else "its real widths"
        process.changed(str(name), f"a miniature with random weights: one layer of each kind, {widths}")
        if not is_narrow and process.spec.fit.caps >= roles.MODEL:
            # The script may copy the weights into a model of its own, whose sizes are capped.
            small = harness.caps.config(copy.deepcopy(saved))
        else:
            keep = INTERFACE if is_narrow else INTERFACE | WIDTHS
            small = shrink(saved, keep | {Role.DROPOUT})
        tracing.note_config(harness, saved, small)
        return small | {_MARK: True}, rest


def fit_pretrained(harness: Harness) -> None:
    process = harness.process
    when_imported("transformers.configuration_utils", lambda module: _fit_configs(harness, module))

    @process.patch(f"{MODEL}.from_pretrained")
    def load(original: Any, kind: Any, *args: Any, **kwargs: Any) -> Any:
        name = args[0] if args else kwargs.pop("pretrained_model_name_or_path")
        gpu = _first_gpu(kwargs.get("device_map")) if process.spec.device == "cuda" else None
        for key in _NOT_FOR_A_MINIATURE:
            if kwargs.pop(key, None):
                process.changed(key, "the model runs unquantised, on one device", "not exercised")
        if gpu is not None:
            kwargs["device_map"] = {"": gpu}
        if name is None or _is_small(name) or any(Path(str(name)).glob("adapter_config.json")):
            return original(kind, name, *args[1:], **kwargs)
        if not hasattr(config := kwargs.get("config"), "to_dict"):
            config = kind.config_class.from_pretrained(
                config or name, **{k: v for k, v in kwargs.items() if k != "config"}
            )
        with tempfile.TemporaryDirectory() as folder:
            _save_random(kind, config, str(name), Path(folder), process.spec.seed)
            tracing.share_miniature(harness, str(name), Path(folder, "model.safetensors"))
            loaded = original(
                kind, folder, *args[1:], **{k: v for k, v in kwargs.items() if k not in _ABOUT_FILES}
            )
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.config._name_or_path = model.name_or_path = str(name)
        return loaded


def _first_gpu(device_map: Any) -> Any:
    """A miniature lacks the layers that a map may name, so all of it goes to the first GPU in that."""
    devices = device_map.values() if isinstance(device_map, dict) else [device_map]
    for device in devices:
        if str(device) in ("auto", "balanced", "balanced_low_0", "sequential"):
            return torch.cuda.current_device()
        if type(device) is int or str(device).startswith("cuda"):
            return device
    return None


def _save_random(kind: Any, config: Any, name: str, folder: Path, seed: int) -> None:
    """The library then loads it as it would the real one, into whatever shards the job asks for."""
    from safetensors.torch import save_file

    config = copy.deepcopy(config)
    config.save_pretrained(folder)
    config._attn_implementation = "eager"
    unsharded = mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), unsharded:
        torch.default_generator.manual_seed(seed + sum(name.encode()))
        model = kind(config)
    weights = {key: value.clone().contiguous() for key, value in model.state_dict().items()}
    save_file(weights, str(folder / "model.safetensors"), {"format": "pt"})
