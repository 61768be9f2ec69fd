"""The stage saved: what the files that the job writes hold."""

from __future__ import annotations

import contextlib
import json
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from shardgate_compat.checks.command.case import CommandCase
from shardgate_compat.checks.command.drift.findings import change, warning
from shardgate_compat.checks.command.drift.start import is_same_sample
from shardgate_compat.protocol.verdict import Verdict, some

#: An optimizer's state has numbers for names, and releases may count differently.
_STATE = re.compile(r"(^|\.)state\.\d+\.")
_NUMBER = re.compile(r"\d+")
#: Keys of a model's config that do not bear on what it computes.
_INCIDENTAL = ("architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "_name_or_path")


@dataclass(frozen=True, kw_only=True)
class SavedFile:
    #: The number of elements of each tensor.
    sizes: dict[str, int]
    #: A sample of those that may be weights, or their average.
    weights: dict[str, Tensor]
    #: For a folder with a model's config: its keys, and the value and the default of those that matter.
    keys: frozenset[str]
    departures: dict[str, tuple[Any, Any]]


def saved_files(case: CommandCase) -> dict[str, SavedFile]:
    """By their paths."""
    files = {}
    shapes = {weight.shape for model in case.run.ranks[0].models for weight in model.start.values()}
    for saved in case.saved:
        config = _config_in(saved.path)
        files[case.shown(saved.path)] = SavedFile(
            sizes={name: math.prod(tensor.shape) for name, tensor in saved.tensors.items()},
            weights={
                name: tensor.sample
                for name, tensor in saved.tensors.items()
                if tensor.shape in shapes and tensor.sample.is_floating_point() and not _STATE.search(name)
            },
            keys=frozenset(config),
            departures=_departures(config),
        )
    return {path: file for path, file in files.items() if file.sizes}


def compare_saved(
    before: dict[str, SavedFile], after: dict[str, SavedFile], *, is_alike: bool
) -> Iterator[Verdict]:
    """`is_alike` says that both sides began and ended with the very same weights."""
    if before and not after:
        yield change("saved", f"The job no longer saves {some(list(before))}, or any other weights.")
    elif gone := _gone(before, after):
        yield change("saved", f"The job no longer saves {some(gone)}.")
    for path in before:
        if path not in after:
            continue
        old, new = before[path], after[path]
        lacking = [name for name in old.sizes if name not in new.sizes and old.sizes[name] > 1]
        # Renamed or fused tensors hold as much as before.
        if lacking and sum(new.sizes.values()) < sum(size for size in old.sizes.values() if size > 1):
            yield change("saved", f"{path} now lacks {some(lacking)}.")
        shared = [name for name in old.weights if name in new.weights and is_alike]
        if moved := [name for name in shared if not is_same_sample(old.weights[name], new.weights[name])]:
            yield change("saved", f"The training is the same, and {path} has other values of {some(moved)}.")
        for key, (value, default) in old.departures.items():
            if new.keys and key not in new.keys:
                reason = (
                    f"{path}/config.json no longer has {key}. The earlier release would load it with "
                    f"{default!r} in the place of {value!r}."
                )
                yield warning(
                    "saved-config", reason, "What reads these files on that release gets another model."
                )


def _gone(before: dict[str, SavedFile], after: dict[str, SavedFile]) -> list[str]:
    """Not if the files are only numbered, named or split otherwise."""

    def kinds(files: dict[str, SavedFile]) -> dict[str, int]:
        return {_NUMBER.sub("", path): sum(file.sizes.values()) for path, file in files.items()}

    old, new = kinds(before), kinds(after)
    if new.keys() - old.keys() or sum(new.values()) > sum(old[kind] for kind in new):
        return []
    return [path for path in before if _NUMBER.sub("", path) not in new]


def _config_in(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / "config.json").read_bytes()))
    return {}


def _departures(config: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The keys without which this release would build another model."""
    try:
        defaults = sys.modules["transformers"].AutoConfig.for_model(config["model_type"]).to_dict()
    except Exception:  # The model is none of its own, or has no defaults.
        return {}
    departures = {}
    for key, value in config.items():
        if key in defaults and key not in _INCIDENTAL and json.dumps(defaults[key]) != json.dumps(value):
            departures[key] = (value, defaults[key])
    return departures
