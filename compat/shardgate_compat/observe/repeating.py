"""Repeats an optimizer's steps on copies of it, which hold only a small part of a large model.

One pair of copies holds a few tensors whole, for the first steps. If the optimizer treats each element alone,
another holds a fixed sample of every tensor, for all steps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from shardgate_compat.observe.fingerprints import sample_of
from shardgate_compat.observe.parts import SAMPLE
from shardgate_compat.observe.shadow import InFloat64, Options, Shadow, State, is_moment
from shardgate_compat.observe.weights import Weights
from shardgate_compat.oracle.updates import KERNEL_ROUNDING, judge_update
from shardgate_compat.protocol.verdict import Verdict

#: An element that is kept whole costs about 200 bytes.
WHOLE_ELEMENTS = 500_000
#: What the update of one element depends on.
Reach = Literal["element", "tensor", "model"]


@dataclass(frozen=True, kw_only=True)
class Seen:
    """One step: all of this rank's elements of the tensors in `whole`, and a sample of the others'."""

    before: Weights
    after: Weights
    #: Without the parameters that got none.
    gradient: Weights
    #: Of the parameters, over all ranks.
    shapes: dict[str, tuple[int, ...]]
    whole: frozenset[str]
    options: Options
    #: What the closure returned, if the optimizer was given one.
    losses: list[Any]


class Repeater:
    def __init__(self, optimizer: Any, state: State, reach: Reach, *, flat: bool, is_kernel: bool) -> None:
        """`state` is what it started with. `flat` says that it must not see the shapes of the tensors.

        `is_kernel` says that the job's own steps are taken by compiled code.
        """
        self._least_error = KERNEL_ROUNDING if is_kernel else 0.0
        self._optimizer, self._reach, self._flat = optimizer, reach, flat
        self._state: State | None = state
        self._on_whole: list[Shadow] = []
        self._on_samples: list[Shadow] = []
        self._numbers = _numbers_of(optimizer)
        #: The parameters whose state, from earlier steps, only another rank has.
        self.left_out: frozenset[str] = frozenset()

    def judge(self, seen: Seen) -> tuple[Verdict, ...]:
        before = {name: weight for name, weight in seen.before.items() if name not in self.left_out}
        seen = replace(seen, before=before)
        # The copies would not follow a count or a rate that it keeps outside its groups and its state.
        if not seen.whole and _numbers_of(self._optimizer) != self._numbers:
            self._on_samples = []
        try:
            if self._state is not None:
                state, self._state = self._state, None
                self._start(seen, state)
            verdicts = (self._judge_whole(seen), self._judge_samples(seen))
        except Exception as error:
            self._on_whole = self._on_samples = []
            reason = f"A float64 copy of the optimizer failed: {type(error).__name__}: {error}"
            return (Verdict("unchecked", reason),)
        return tuple(verdict for verdict in verdicts if verdict)

    def _start(self, seen: Seen, state: State) -> None:
        names = [name for name in seen.before if name in seen.whole]
        sizes = [seen.before[name].numel() for name in names]
        if self._reach == "element":
            sampled = {name: self._state_of(seen, name, state, sample=True) for name in seen.before}
            self._on_samples = [Shadow(self._optimizer, sampled, dtype) for dtype in (torch.float64, None)]
            # Whole tensors then add only the elements between the sampled ones.
            needs_whole = not self._flat and sum(sizes) <= WHOLE_ELEMENTS and max(sizes, default=0) > SAMPLE
        else:
            needs_whole = self._reach == "tensor" or len(names) == len(seen.options)
        if names and needs_whole:
            own = {name: self._state_of(seen, name, state, sample=False) for name in names}
            dtypes = (torch.float64, None, torch.float64)
            self._on_whole = [Shadow(self._optimizer, own, dtype) for dtype in dtypes]

    def _judge_whole(self, seen: Seen) -> Verdict | None:
        names = [name for name in seen.before if name in seen.whole]
        if not names or not self._on_whole:
            self._on_whole = []
            return None
        before, after, gradient = self._tensors(seen, names, sample=False)
        *plain, last = self._on_whole
        exact, rounded = (shadow.step(before, gradient, seen.options, seen.losses) for shadow in plain)
        with InFloat64():
            uncast = last.step(before, gradient, seen.options, seen.losses)
        return judge_update(
            before, after, exact, rounded, uncast, _incomplete(before, seen), self._least_error
        )

    def _judge_samples(self, seen: Seen) -> Verdict | None:
        if not self._on_samples or not seen.before:
            return None
        before, after, gradient = self._tensors(seen, list(seen.before), sample=True)
        exact, rounded = (
            shadow.step(before, gradient, seen.options, seen.losses) for shadow in self._on_samples
        )
        return judge_update(
            before, after, exact, rounded, exact, _incomplete(before, seen), self._least_error
        )

    def _tensors(self, seen: Seen, names: list[str], *, sample: bool) -> list[Weights]:
        return [
            {name: self._shaped(seen, name, given[name], sample=sample) for name in names if name in given}
            for given in (seen.before, seen.after, seen.gradient)
        ]

    def _shaped(self, seen: Seen, name: str, tensor: Tensor, *, sample: bool) -> Tensor:
        """Some elements get as many dimensions as their tensor, for an optimizer may decay only matrices."""
        shape, tensor = seen.shapes[name], sample_of(tensor) if sample else tensor
        if self._flat:
            return tensor.reshape(-1)
        return tensor.reshape(shape if tensor.numel() == math.prod(shape) else (*[1] * (len(shape) - 1), -1))

    def _state_of(self, seen: Seen, name: str, state: State, *, sample: bool) -> dict[str, Any]:
        size = seen.before[name].numel()
        return {
            key: self._shaped(seen, name, value, sample=sample)
            if is_moment(value) and value.numel() == size
            else value
            for key, value in state[name].items()
        }


def _incomplete(weights: Weights, seen: Seen) -> frozenset[str]:
    return frozenset(
        name for name, weight in weights.items() if weight.numel() < math.prod(seen.shapes[name])
    )


def _numbers_of(optimizer: Any) -> dict[str, float]:
    return {name: value for name, value in vars(optimizer).items() if type(value) in (int, float)}


def reach_of(optimizer: Any, options: Options, state: State, losses: list[Any]) -> Reach:
    """It is measured: on a matrix beside another one, on the matrix alone, and on a corner of it."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.empty(2, 4, 6, 5, dtype=torch.float64, device="cpu").normal_(generator=generator)
    drawn[0, 2, :2, :3] = 0  # A sparse optimizer passes over only those rows that are zero throughout.
    example: Any = next(filter(None, state.values()), {})

    def corner_after(group: dict[str, Any], **tensors: Tensor) -> Tensor:
        """Each of `tensors` holds the weights, and then a gradient for each step."""
        weights = {name: values[0] for name, values in tensors.items()}
        start = {
            name: {
                key: torch.ones_like(weight) if is_moment(value) else value for key, value in example.items()
            }
            for name, weight in weights.items()
        }
        shadow, groups = Shadow(optimizer, start, torch.float64), dict.fromkeys(tensors, group)
        for step in range(1, drawn.shape[1]):
            gradient = {name: values[step] for name, values in tensors.items()}
            weights = shadow.step(weights, gradient, groups, losses)
        return weights["matrix"][:2, :3] - tensors["matrix"][0, :2, :3]

    reach: Reach = "element"
    for given in {id(group): group for group in options.values()}.values():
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
