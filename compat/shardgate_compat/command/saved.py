"""Loads what a run saved, in one process, as its users would. It runs in a rank, for it unpickles."""

from __future__ import annotations

import importlib
import json
import os
import pickle
import re
import tempfile
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardgate_compat.observe.fingerprints import Fingerprint, Fingerprints
from shardgate_compat.protocol.wording import opening_of
from shardgate_engine.checkpoint.export import export_safetensors

#: The name of a mark among the tensors of a model that lacks some.
_LACKS = "(lacks)"
#: How an archive of ``torch.save`` or of TorchScript begins.
_FIRST_RECORD = re.compile(rb"PK.*/data(\.pkl|/0)FB", re.DOTALL)


@dataclass(frozen=True)
class Saved:
    path: Path
    tensors: Fingerprints
    #: Whether its kind says that it is a model, so that having no tensors is a fault.
    is_model: bool = False
    error: str = ""
    #: Whether it is a checkpoint of a split model, which its library cannot load in one process.
    is_split: bool = False
    #: Whether the class that it names finds all of its weights in it.
    is_complete: bool = False


def load_saved(files: list[Path]) -> list[Saved]:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    found = []
    for path, (load, is_model) in dict(filter(None, map(_reader, files))).items():
        if load is _deepspeed and any(any(path.glob(each)) for each in ("*mp_rank_01*", "*_expert_*")):
            found.append(Saved(path, {}, is_split=True))
            continue
        try:
            tensors = {name: Fingerprint.of(tensor) for name, tensor in named_tensors(load(path))}
        except Exception as error:
            found.append(Saved(path, {}, is_model, f"{type(error).__name__}: {opening_of(str(error))}"))
        else:
            is_complete = load is _pretrained and tensors.pop(_LACKS, None) is None
            found.append(Saved(path, tensors, is_model, is_complete=is_complete))
    return found


def holds_tensors(files: list[Path]) -> bool:
    """By their kind. Nothing is loaded."""
    return any(map(_reader, files))


def _reader(file: Path) -> tuple[Path, tuple[Callable[[Path], Any], bool]] | None:
    folder = file.parent
    if file.name.startswith("adapter_model."):
        return file, (_file, True)
    if (
        file.name.startswith(("model", "pytorch_model"))
        and file.suffix in (".safetensors", ".bin")
        and _class_of(folder)
    ):
        return folder, (_pretrained, True)
    if file.name == ".metadata":
        return folder, (_distributed, False)
    if any(folder.glob("*zero_pp_rank_*optim_states.pt")):
        return folder, (_deepspeed, True)
    if file.name == "manifest.json" and (folder.parent / "latest").is_file():
        return folder, (_engine, True)
    if file.suffix == ".safetensors" or _is_torchs(file):
        return file, (_file, False)
    return None


def _is_torchs(file: Path) -> bool:
    """Whatever it is called. The parts of a distributed checkpoint are read through its ``.metadata``."""
    with file.open("rb") as opened:
        start = opened.read(512)
    return bool(_FIRST_RECORD.match(start)) and file.suffix != ".distcp"


def _class_of(folder: Path) -> Any:
    try:
        name = json.loads((folder / "config.json").read_bytes())["architectures"][0]
        return getattr(importlib.import_module("transformers"), name.removeprefix("FSDP"))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ImportError):
        return None


def _pretrained(folder: Path) -> Any:
    model, report = _class_of(folder).from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    found = {
        name: tensor for name, tensor in model.state_dict().items() if name not in report["missing_keys"]
    }
    return found | {_LACKS: torch.zeros(())} if report["missing_keys"] else found


def _distributed(folder: Path) -> Any:
    with tempfile.NamedTemporaryFile() as joined:
        importlib.import_module("torch.distributed.checkpoint.format_utils").dcp_to_torch_save(
            folder, joined.name
        )
        return _file(Path(joined.name))


def _deepspeed(folder: Path) -> Any:
    tool = importlib.import_module("deepspeed.utils.zero_to_fp32")
    return tool.get_fp32_state_dict_from_zero_checkpoint(str(folder.parent), folder.name)


def _engine(folder: Path) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        export_safetensors(folder.parent, joined := Path(scratch, "model.safetensors"), folder.name)
        return _file(joined)


class _Unpickler(pickle.Unpickler):
    """The script's own classes are not here. Their attributes are all that is needed."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (AttributeError, ImportError):
            return type(name, (), {"__init__": lambda *_, **__: None})


def _file(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return importlib.import_module("safetensors.torch").load_file(path)
    lenient = types.SimpleNamespace(Unpickler=_Unpickler, load=pickle.load, __name__="pickle")
    return torch.load(path, "cpu", lenient, weights_only=False)


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if hasattr(value, "local_shards"):
        value = value.local_shards()[0].tensor
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_meta:
            yield name, getattr(value, "_local_tensor", value)
    elif isinstance(value, nn.Module) or "_modules" in getattr(value, "__dict__", ()):
        yield from named_tensors({**value._parameters, **value._buffers, **value._modules}, name)
    elif isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            # Only a name inside a state dict has to match the model's.
            is_wrapper = key in ("module", "_orig_mod")
            yield from named_tensors(item, name if is_wrapper else f"{name}.{key}".lstrip("."))
