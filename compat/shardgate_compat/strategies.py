"""Public: hypothesis strategies for configs, models and bucket sizes. Imports no torch.

See docs/reference/api.md.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from hypothesis import strategies as st

from shardgate_compat.hunt.settings import (
    SETTINGS,
    STAGE,
    Config,
    applies,
    changed,
    in_effect,
    value_at,
    without_idle_keys,
)
from shardgate_compat.protocol.shapes import FLAGS, Shape

if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = ["ModelShape", "bucket_sizes", "configs", "models"]

T = TypeVar("T")

STAGES = (0, 1, 2, 3)
PRECISIONS = ("fp32", "bf16", "fp16")


class ModelShape(Shape):
    """A shape that can be built. Only that imports torch."""

    def build(self, seed: int = 0) -> nn.Module:
        """A new model, the same on every rank. ``model(**batch)["loss"]`` is its loss."""
        from shardgate_compat.models import load_specimen

        return load_specimen(self.name, seed, ".").build()

    def batch(self, rows: int, seed: int = 0) -> dict[str, Tensor]:
        """A micro-batch for this model."""
        import torch

        from shardgate_compat.models.generated import task_of

        return task_of(self).sample(rows, torch.Generator().manual_seed(seed), False)


def models() -> st.SearchStrategy[ModelShape]:
    """Small models with awkward sizes and parameters."""
    return st.builds(
        ModelShape,
        width=st.sampled_from((2, 3, 4, 5, 7, 8, 13, 16)),
        depth=st.sampled_from((0, 1, 2, 3)),
        vocabulary=st.sampled_from((3, 4, 7, 16, 29)),
        **dict.fromkeys(FLAGS, one_in(3)),
    )


def bucket_sizes(sizes: Sequence[int]) -> st.SearchStrategy[int]:
    """Sizes on and one beside a boundary, for parameters with these numbers of elements.

    A boundary is one parameter, or the running total from either end: gradients arrive last to first.
    """
    if not sizes or min(sizes) < 1:
        raise ValueError(f"sizes is {sizes!r}. Give the number of elements of each parameter.")
    boundaries = sorted({*sizes, *itertools.accumulate(sizes), *itertools.accumulate(reversed(sizes))})
    beside = st.tuples(st.sampled_from(boundaries), st.sampled_from((0, 0, -1, 1)))
    return beside.map(lambda pair: max(1, sum(pair)))


def configs(
    around: Mapping[str, Any] | None = None, *, sizes: Sequence[int] = ()
) -> st.SearchStrategy[Config]:
    """Valid DeepSpeed configs: any, or a few changes away from `around`.

    With the `sizes` of a model's parameters, buckets and thresholds lie on and beside its boundaries.
    """
    return _configs(around, tuple(sizes))


@st.composite
def _configs(draw: st.DrawFn, around: Mapping[str, Any] | None, sizes: tuple[int, ...]) -> Config:
    base = around or {"train_micro_batch_size_per_gpu": 1}
    near = around is not None
    written = next((name for name in PRECISIONS if value_at(base, f"{name}.enabled") is True), "fp32")
    precision = draw(varied(written, PRECISIONS, near))
    changes = draw(config_changes(base, precision, sizes, near))
    if precision != written:
        changes |= {"bf16.enabled": precision == "bf16", "fp16.enabled": precision == "fp16"}
    if not near:
        changes["gradient_accumulation_steps"] = draw(st.sampled_from((1, 2, 3, 4)))
        changes["gradient_clipping"] = draw(st.sampled_from((0.0, 1.0, 2.0**-4)))
    is_moved = precision != written or changes[STAGE] != (value_at(base, STAGE) or 0)
    return without_idle_keys(changed(base, changes), precision) if is_moved else changed(base, changes)


def one_in(count: int) -> st.SearchStrategy[bool]:
    return st.sampled_from(range(count)).map(lambda drawn: drawn == count - 1)


def varied(written: T, values: Sequence[T], near: bool) -> st.SearchStrategy[T]:
    """Any of `values`. If `near`, it is most often what was `written`."""
    return st.sampled_from([written] * (2 * len(values) * near) + list(values))


@st.composite
def config_changes(
    draw: st.DrawFn,
    base: Mapping[str, Any],
    precision: str,
    sizes: Sequence[int],
    near: bool,
    stages: Sequence[int] = STAGES,
) -> dict[str, Any]:
    """New values by dotted path, only for keys that mean something at this stage and precision."""
    written = value_at(base, STAGE) or 0
    changes = {STAGE: draw(varied(written, stages, near and written in stages))}
    for key, setting in SETTINGS.items():
        if not applies(key, changed(base, changes), precision):
            continue
        if others := [value for value in setting.values if value != in_effect(base, key)]:
            if draw(one_in(4 if near else 2)):
                changes[key] = draw(st.sampled_from(others))
        elif not setting.values and sizes and not draw(one_in(3)):
            size = draw(bucket_sizes(sizes))
            changes[key] = size + -size % setting.multiple
    return changes
