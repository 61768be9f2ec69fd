"""Judges an optimizer's updates against copies of it, which hold only a small part of a large model.

One pair of copies holds a few tensors whole, for the first steps. If the optimizer treats each element alone,
another holds a fixed sample of every tensor, for all steps.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from shardgate_compat.observe.fingerprints import SAMPLE, Fingerprints, sample_of
from shardgate_compat.observe.shadow import InFloat64, Options, Shadow, State, is_moment
from shardgate_compat.observe.weights import Weights
from shardgate_compat.oracle.updates import judge_update
from shardgate_compat.protocol.verdict import Verdict

#: An element that is kept whole costs about 200 bytes. Tensors are added until there are this many,
_WHOLE_ELEMENTS = 500_000
#: and none is larger than this.
_LARGEST = 2048 * 2048
#: What the update of one element depends on.
Reach = Literal["element", "tensor", "model"]


def few_whole(weights: Weights) -> Weights:
    """Copies of the smallest tensors, with one of each shape before any second one."""
    by_size = sorted(weights, key=lambda name: weights[name].numel())
    first_of_shape = {weights[name].shape: name for name in reversed(by_size)}.values()
    kept: Weights = {}
    total = 0
    for name in sorted(by_size, key=lambda name: name not in first_of_shape):
        size = weights[name].numel()
        if size <= SAMPLE or (total < _WHOLE_ELEMENTS and size <= _LARGEST):
            kept[name], total = weights[name].to("cpu", copy=True), total + size
    return kept


@dataclass(frozen=True)
class Kept:
    """The weights at one moment."""

    fingerprints: Fingerprints
    whole: Weights


@dataclass(frozen=True, kw_only=True)
class Update:
    before: Kept
    after: Kept
    #: Whole, and without the parameters that got none.
    gradient: Weights
    options: Options
    #: What the closure returned, if the optimizer was given one.
    losses: list[Any]


class UpdateJudge:
    def __init__(self, optimizer: Any, state: State, *, flat: bool) -> None:
        """`state` is what it started with. `flat` says that it must not see the shapes of the tensors."""
        self._optimizer, self._flat = optimizer, flat
        self._state: State | None = state
        self._reach: Reach = "model"
        self._on_whole: list[Shadow] = []
        self._on_samples: list[Shadow] = []
        self._numbers = _numbers_of(optimizer)

    def judge(self, update: Update) -> tuple[Verdict, ...]:
        # The copies would not follow a count or a rate that it keeps outside its groups and its state.
        if not update.before.whole and _numbers_of(self._optimizer) != self._numbers:
            self._on_samples = []
        try:
            if self._state is not None:
                state, self._state = self._state, None
                self._start(update, state)
            verdicts = (self._judge_whole(update), self._judge_samples(update))
        except Exception as error:
            self._on_whole = self._on_samples = []
            reason = f"A float64 copy of the optimizer failed: {type(error).__name__}: {error}"
            return (Verdict("unchecked", reason),)
        return tuple(verdict for verdict in verdicts if verdict)

    def _start(self, update: Update, state: State) -> None:
        self._reach = "element" if self._flat else _reach_of(self._optimizer, update, state)
        names = [name for name in update.options if name in update.before.whole]
        size = sum(update.before.whole[name].numel() for name in names)
        if self._reach == "element":
            shaped = {name: self._shaper(update, name) for name in update.options}
            sampled = {
                name: {
                    key: shaped[name](sample_of(value)) if is_moment(value) else value
                    for key, value in own.items()
                }
                for name, own in state.items()
            }
            self._on_samples = [Shadow(self._optimizer, sampled, dtype) for dtype in (torch.float64, None)]
            # Whole tensors then add only the elements between the sampled ones.
            needs_whole = not self._flat and size <= _WHOLE_ELEMENTS and not _is_small(update, names)
        else:
            needs_whole = self._reach == "tensor" or len(names) == len(update.options)
        if names and needs_whole:
            own = {name: state[name] for name in names}
            dtypes = (torch.float64, None, torch.float64)
            self._on_whole = [Shadow(self._optimizer, own, dtype) for dtype in dtypes]

    def _judge_whole(self, update: Update) -> Verdict | None:
        before = {name: weight for name, weight in update.before.whole.items() if name in update.options}
        if not before or not self._on_whole:
            self._on_whole = []
            return None
        gradient = {name: update.gradient[name].cpu() for name in before if name in update.gradient}
        *plain, last = self._on_whole
        exact, rounded = (shadow.step(before, gradient, update.options, update.losses) for shadow in plain)
        with InFloat64():
            uncast = last.step(before, gradient, update.options, update.losses)
        return judge_update(before, update.after.whole, exact, rounded, uncast)

    def _judge_samples(self, update: Update) -> Verdict | None:
        if not self._on_samples:
            return None
        before, after, gradient = {}, {}, {}
        for name in update.options:
            shaped = self._shaper(update, name)
            before[name] = shaped(update.before.fingerprints[name].sample)
            after[name] = shaped(update.after.fingerprints[name].sample)
            if name in update.gradient:
                gradient[name] = shaped(sample_of(update.gradient[name]))
        exact, rounded = (
            shadow.step(before, gradient, update.options, update.losses) for shadow in self._on_samples
        )
        sampled = frozenset(name for name in before if not _is_small(update, [name]))
        return judge_update(before, after, exact, rounded, exact, sampled=sampled)

    def _shaper(self, update: Update, name: str) -> Callable[[Tensor], Tensor]:
        """A sample gets as many dimensions as its tensor, for an optimizer may decay only matrices."""
        shape = update.before.fingerprints[name].shape
        if self._flat:
            shape = (-1,)
        elif not _is_small(update, [name]):
            shape = (*[1] * (len(shape) - 1), SAMPLE)
        return lambda sample: sample.view(shape)


def _numbers_of(optimizer: Any) -> dict[str, float]:
    return {name: value for name, value in vars(optimizer).items() if type(value) in (int, float)}


def _is_small(update: Update, names: list[str]) -> bool:
    """Whether their samples are the whole of them."""
    return all(torch.Size(update.before.fingerprints[name].shape).numel() <= SAMPLE for name in names)


def _reach_of(optimizer: Any, update: Update, state: State) -> Reach:
    """It is measured: on a matrix beside another one, on the matrix alone, and on a corner of it."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.empty(2, 4, 6, 5, dtype=torch.float64, device="cpu").normal_(generator=generator)
    drawn[0, 2, :2, :3] = 0  # A sparse optimizer passes over only those rows that are zero throughout.
    example = next(iter(state.values()))

    def corner_after(group: dict[str, Any], **tensors: Tensor) -> Tensor:
        """Each of `tensors` holds the weights, and then a gradient for each step."""
        weights = {name: values[0] for name, values in tensors.items()}
        start = {
            name: {
                key: torch.ones_like(weight) if is_moment(value) else value for key, value in example.items()
            }
            for name, weight in weights.items()
        }
        shadow, options = Shadow(optimizer, start, torch.float64), dict.fromkeys(tensors, group)
        for step in range(1, drawn.shape[1]):
            gradient = {name: values[step] for name, values in tensors.items()}
            weights = shadow.step(weights, gradient, options, update.losses)
        return weights["matrix"][:2, :3] - tensors["matrix"][0, :2, :3]

    reach: Reach = "element"
    for given in {id(group): group for group in update.options.values()}.values():
        group = given | {"lr": 0.01} if given["lr"] == 0 else given
        try:
            alone = corner_after(group, matrix=drawn[0])
            if not torch.allclose(alone, corner_after(group, matrix=drawn[0], other=drawn[1]), 1e-6, 0):
                return "model"
            if not torch.allclose(alone, corner_after(group, matrix=drawn[0, :, :2, :3]), 1e-6, 0):
                reach = "tensor"
        except Exception:  # It may insist on the shapes that it was built for.
            return "model"
    return reach
