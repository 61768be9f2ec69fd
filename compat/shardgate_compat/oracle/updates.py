"""Compares what an optimizer did to the weights with what its float64 copy did."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from shardgate_compat.oracle.layout import Layout
from shardgate_compat.oracle.locate import Circumstances, locate
from shardgate_compat.oracle.tolerance import WORST_FLOOR, Comparison
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent

Weights = Mapping[str, Tensor]
#: Kernels take betas in fp32, where 1 - 0.999 is off by about this much.
KERNEL_ROUNDING = 1e-5


def judge_update(
    before: Weights,
    after: Weights,
    exact: Weights,
    rounded: Weights,
    uncast: Weights,
    sampled: frozenset[str] = frozenset(),
    least_error: float = 0.0,
) -> Verdict | None:
    """None if the step should move nothing.

    `rounded` is from a copy in the weights' own dtype, and `uncast` from one that never casts to 16 bits.
    Of the tensors in `sampled`, only some elements are given. No relative error below `least_error` counts.
    """
    layout = Layout.like(before)
    start = layout.flatten(before)
    seen, truth, inexact = (layout.flatten(weights) - start for weights in (after, exact, rounded))
    if not truth.isfinite().all() or not (truth.any() or seen.any()):
        return None
    dtype = max((weight.dtype for weight in before.values()), key=lambda dtype: torch.finfo(dtype).eps)
    if (lost := float((inexact - truth).norm() / truth.norm())) > WORST_FLOOR / 2:
        if (seen - inexact).norm() <= (inexact - truth).norm() / 2:
            return _rounded_away(lost, dtype)
        truth = inexact
    # On shards, an optimizer's own 16-bit sums round otherwise than in a whole copy. About half of all
    # that it loses to 16 bits differs between the two: the cast itself is the same in both.
    unit = max(torch.finfo(dtype).eps / 2, least_error)
    for other in (inexact, inexact + (layout.flatten(uncast) - layout.flatten(exact)) / 2):
        try:
            compared = Comparison.of(layout, seen, truth, other, unit)
        except Unchecked:
            return Verdict("unchecked", "The optimizer's own rounding is too large to tell a fault from.")
        if compared.excess <= 1:
            return compared.verdict()
    cause, sentence = locate(Circumstances(1, 1, condensed=sampled), compared, "update")
    reason = f"{sentence} A float64 copy of the optimizer makes another."
    return dataclasses.replace(compared.verdict(), cause=cause, reason=reason)


def _rounded_away(lost: float, dtype: torch.dtype) -> Verdict:
    if torch.finfo(dtype).bits > 16:
        note = f"At this learning rate, rounding is over {percent(WORST_FLOOR / 2)} of an update."
        return Verdict("pass", notes=(note,))
    return Verdict(
        "pass",
        f"The weights are kept in {str(dtype).removeprefix('torch.')} with no fp32 copy, so rounding makes "
        f"each update {percent(lost)} wrong.",
        "rounded-update",
        error=lost,
        impact="design",
        fix=(
            "Keep the trained weights in fp32 and compute under autocast, or use ZeRO or FSDP's "
            "mixed precision."
        ),
    )
