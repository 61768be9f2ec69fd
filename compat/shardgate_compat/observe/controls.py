"""Watches the calls around a step: clipping, clearing, loss scaling and schedules."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardgate_compat.observe.copies import Later, number
from shardgate_compat.observe.events import Cleared, Clipped, Scheduler
from shardgate_compat.observe.journal import Journal
from shardgate_compat.observe.models import Models
from shardgate_compat.observe.parts import piece_of
from shardgate_compat.observe.places import caller, users_line
from shardgate_compat.observe.steps import Steps
from shardgate_compat.patches import Patcher

Write = Callable[[Later[object]], None]


@dataclass(frozen=True)
class Metric:
    """What a scheduler that waits for a plateau was given."""

    place: str
    value: float


def watch_controls(journal: Journal, patch: Patcher, models: Models, steps: Steps, later: Write) -> None:
    def clear(original: Any, *args: Any, **kwargs: Any) -> Any:
        journal.write(Cleared(users_line()))
        return original(*args, **kwargs)

    for owner in (torch.optim.Optimizer, nn.Module):
        patch.around(owner, "zero_grad")(clear)

    @patch.around(torch.optim.lr_scheduler.ReduceLROnPlateau, "step")
    def read(original: Any, scheduler: Any, metrics: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, metrics, *args, **kwargs)
        place, value = users_line(), number(metrics)
        later(lambda: Metric(place, value()))

    _watch_clipping(later, patch, models, steps)
    _watch_schedulers(journal, patch, models, steps)


def _watch_clipping(later: Write, patch: Patcher, models: Models, steps: Steps) -> None:
    def clip(original: Any, *args: Any, **kwargs: Any) -> Any:
        if steps.is_stepping:
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        has_others = False
        if "self" in given:  # FSDP1's own method
            names = tuple(name for model in models.found for name in model.trainable)
        else:
            tensors = given["parameters"]
            given["parameters"] = [tensors] if isinstance(tensors, Tensor) else list(tensors)
            names = models.names_of(given["parameters"])
            if any(hasattr(each, "_fqns") for each in given["parameters"]):
                names = tuple(name for model in models.found for name in model.trainable)
            with_gradient = [tensor for tensor in given["parameters"] if tensor.grad is not None]
            has_others = len(with_gradient) > len(names)
            if "clip_value" in given:  # That cannot be undone on a sketch.
                steps.note_gradients(with_gradient)
        found = original(**given)
        limit = float(given.get("max_norm", given.get("clip_value", 0)))
        if limit < math.inf:
            event = Clipped(users_line(), limit, None, names, has_others)
            later(_with_norm(event, given.get("total_norm", found)) if "max_norm" in given else lambda: event)
        return found

    for module in ("torch.nn.utils", "torch.nn.utils.clip_grad"):
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            patch(f"{module}:{name}", needed_by=("clipping",))(clip)
    patch("torch.nn.utils:clip_grads_with_norm_")(clip)
    patch("torch.distributed.fsdp:FullyShardedDataParallel.clip_grad_norm_", needed_by=("clipping",))(clip)


def _with_norm(event: Clipped, norm: Any) -> Later[Clipped]:
    """That of DTensors may still have to be reduced over the ranks."""
    part, own = piece_of(torch.as_tensor(norm))
    for placement in getattr(norm, "placements", ()):
        if placement.is_partial():
            order = math.inf if placement.reduce_op == "max" else getattr(placement, "norm_type", 1)
            event = replace(event, part=part, order=float(order))
    found = number(own)
    return lambda: replace(event, norm=found())


def _watch_schedulers(journal: Journal, patch: Patcher, models: Models, steps: Steps) -> None:
    numbers, depth = itertools.count(), [0]

    def outermost(then: Callable[[Any], None]) -> Callable[..., Any]:
        """A scheduler steps while it is built, and a chain of them steps its members."""

        def call(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            depth[0] += 1
            try:
                value = original(scheduler, *args, **kwargs)
            finally:
                depth[0] -= 1
            if not depth[0]:
                then(scheduler)
            return value

        return call

    known: dict[int, int] = {}

    def built(scheduler: Any) -> None:
        known[id(scheduler)] = next(numbers)
        journal.write(
            Scheduler(users_line(), known[id(scheduler)], advanced=False, target=id(_optimizer_of(scheduler)))
        )

    def advanced(scheduler: Any) -> None:
        optimizer = _optimizer_of(scheduler)
        attached = optimizer in steps.called or not any(
            set(models.names_of(tensors_of(optimizer))) & set(models.names_of(tensors_of(other)))
            for other in steps.counts
        )
        index = known.get(id(scheduler), -1)
        journal.write(
            Scheduler(users_line(), index, True, id(optimizer), attached, "accelerate/" in caller())
        )

    for kind in vars(torch.optim.lr_scheduler).values():
        if isinstance(kind, type) and issubclass(kind, torch.optim.lr_scheduler.LRScheduler):
            for name, then in (
                ("__init__", built),
                ("step", lambda it: steps.afterwards(partial(advanced, it))),
            ):
                if name in vars(kind):
                    patch.around(kind, name)(outermost(then))


def _optimizer_of(scheduler: Any) -> Any:
    """Beneath any wrappers."""
    optimizer = scheduler.optimizer
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def tensors_of(optimizer: Any) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]
