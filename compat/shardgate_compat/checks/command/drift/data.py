"""The stage data: the samples, the batches that are made of them, and what the model is given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardgate_compat.checks.command.drift.findings import change, warning
from shardgate_compat.checks.command.drift.trace import Trace
from shardgate_compat.command.traced import Named, Samples
from shardgate_compat.models.tasks import IGNORED
from shardgate_compat.protocol.verdict import Verdict

#: What is shown of a row, before the first difference and from it on.
_BEFORE, _FROM = 4, 8


def compare_data(before: Trace, after: Trace) -> Iterator[Verdict]:
    reason, is_shuffled = "", False
    if before.samples and after.samples:
        reason, is_shuffled = _of_samples(before.samples, after.samples)
    if not reason and not is_shuffled and is_split_alike(before, after):
        reason = _of_batches(before, after)
    if reason:
        yield change("data", reason)
    elif is_shuffled or _is_drawn_otherwise(before, after):
        yield warning("order", "The same samples come in another order.", "It is like a change of the seed.")


def is_split_alike(before: Trace, after: Trace) -> bool:
    return before.steps[0].split == after.steps[0].split


def first_difference(before: Named, after: Named, tokens: tuple[dict[int, str], ...] = ({}, {})) -> str:
    """Of the tensors that both have. A release may pass more of them, or other counts."""
    for name, old in before.items():
        new = after.get(name)
        if new is None or not old.dim():
            continue
        if old.shape != new.shape:
            return f"{_title(name)} has the shape {list(new.shape)}, and had {list(old.shape)}"
        for row, (was, now) in enumerate(zip(old, new, strict=True)):
            if difference := _of_values(_comparable(was), _comparable(now), name, tokens):
                return f"row {row + 1} of {_title(name)} {difference}"
    return ""


def _is_drawn_otherwise(before: Trace, after: Trace) -> bool:
    if before.sizes[:1] != after.sizes[:1] or before.steps[0].samples != after.steps[0].samples:
        return False
    return any(old != new for old, new in zip(_drawn(before), _drawn(after), strict=False))


def _drawn(trace: Trace) -> list[set[int]]:
    """The indices in each step of the first epoch, whichever rank or micro-batch got them."""
    turns = zip(*(order[0] for order in trace.orders if order), strict=False)
    stream = [index for turn in turns for batch in turn for index in batch]
    size = trace.steps[0].samples or 1
    return [set(stream[at : at + size]) for at in range(0, len(stream) - size + 1, size)]


def _of_samples(before: Samples, after: Samples) -> tuple[str, bool]:
    """What differs, and else whether the data set only holds its samples in another order."""
    reason = _first_other_sample(before, after)
    if before.size != after.size:
        sizes = f"The training set has {after.size:,} samples, and had {before.size:,}."
        return f"{sizes} {reason}".strip(), False
    if reason and len(before.rows) == len(after.rows) == before.size:
        shared = [name for name in before.rows[0] if name in after.rows[0]]
        old, new = (Counter(_key(row, shared) for row in side.rows) for side in (before, after))
        if old == new:
            return "", True
    return reason, False


def _first_other_sample(before: Samples, after: Samples) -> str:
    tokens = before.tokens, after.tokens
    for number, (was, now) in enumerate(zip(before.rows, after.rows, strict=False), 1):
        for name in was:
            if name in now and (difference := _of_values(was[name], now[name], name, tokens)):
                return f"In sample {number}, {_title(name)} {difference}."
    return ""


def _key(row: dict[str, Any], names: list[str]) -> str:
    return str([value.tolist() if isinstance(value := row.get(name), Tensor) else value for name in names])


def _of_batches(before: Trace, after: Trace) -> str:
    tokens = tuple(trace.samples.tokens if trace.samples else {} for trace in (before, after))
    for rank, (old, new) in enumerate(zip(before.batches, after.batches, strict=True)):
        for position in old:
            if position in new and (difference := first_difference(old[position], new[position], tokens)):
                on_rank = f" on rank {rank}" if len(before.batches) > 1 else ""
                return f"In batch {position[1] + 1} of epoch {position[0] + 1}{on_rank}, {difference}."
    return ""


def _title(name: str) -> str:
    """A sample that is a tuple has numbers for names."""
    return f"item {name}" if name.isdigit() else name or "the tensor"


def _comparable(row: Tensor) -> Any:
    return row.flatten() if row.is_floating_point() else row.flatten().long().tolist()


def _of_values(was: Any, now: Any, name: str, tokens: tuple[dict[int, str], ...]) -> str:
    if isinstance(was, Tensor) or isinstance(now, Tensor):
        return _of_numbers(torch.as_tensor(was), torch.as_tensor(now))
    if was == now or type(was) is not type(now):
        return ""
    at = next((at for at, pair in enumerate(zip(was, now, strict=False)) if pair[0] != pair[1]), None)
    at = min(len(was), len(now)) if at is None else at
    old, new = (side[max(0, at - _BEFORE) : at + _FROM] for side in (was, now))
    if isinstance(was, str):
        return f"reads {new!r}, and read {old!r}"
    if name.endswith(("ids", "labels")):
        old, new = _as_tokens(old, tokens[0]), _as_tokens(new, tokens[1])
    lengths = f". It has {len(now)} values, and had {len(was)}" if len(was) != len(now) else ""
    return f"differs from position {at + 1} on: {new} now, {old} before{lengths}"


def _as_tokens(ids: list[int], tokens: dict[int, str]) -> str:
    words = ("(masked)" if token == IGNORED else tokens.get(token) or str(token) for token in ids)
    return f"[{' | '.join(words)}]"


def _of_numbers(was: Tensor, now: Tensor) -> str:
    if was.shape != now.shape:
        return "has another size"
    # Resizing an image or reading a sound may round differently.
    eps = max(
        torch.finfo(side.dtype if side.is_floating_point() else torch.float32).eps for side in (was, now)
    )
    was, now = was.double().nan_to_num(), now.double().nan_to_num()
    gap = float((was - now).abs().max()) if was.numel() else 0.0
    return f"differs by up to {gap:.2g}" if gap and gap > 8 * eps * float(was.abs().max()) else ""
