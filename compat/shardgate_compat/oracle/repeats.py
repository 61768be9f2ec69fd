"""Compares two runs that should be the same, of a job whose kernels do not give the same bits twice."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from shardgate_compat.oracle.layout import Layout
from shardgate_compat.oracle.tolerance import MARGIN, WORST_FLOOR, Comparison
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent

#: The weights before a step, and after it.
Update = tuple[Mapping[str, Tensor], Mapping[str, Tensor]]


def judge_repeat(seen: Update, wanted: Update, again: Update, reordered: float = 0.0) -> Verdict:
    """Whether `seen` is as close to `wanted` as `again` is, the same step in a second run of that job.

    `reordered` is the precision of sums that a resumed run may add up in another order. That takes three
    ranks: DDP lays its buckets out anew after its first step, which decides whose terms are added first.
    """
    weights = wanted[1]
    layout = Layout.like(weights)
    observed, truth, repeated = (
        layout.flatten(after) - layout.flatten(before) for before, after in (seen, wanted, again)
    )
    if not (truth.any() or observed.any()):
        return Verdict("pass", error=0.0, tolerance=0.0)
    spread = float((repeated - truth).norm() / truth.norm())
    why = f"The job is not deterministic: the updates of two unbroken runs differ by {percent(spread)}"
    if spread > WORST_FLOOR:
        raise Unchecked(f"{why}, which could hide a fault. Seed it, or turn on deterministic algorithms.")
    # The second run may agree in this step by luck. A weight can always end up one rounding away.
    eps = max(torch.finfo(weight.dtype).eps for weight in weights.values())
    rounding = float(eps / MARGIN * layout.flatten(weights).norm() / truth.norm())
    verdict = Comparison.of(layout, observed, truth, repeated, max(spread, rounding, reordered)).verdict()
    why = why if spread else "After a resume, three ranks or more may add up their gradients in another order"
    return replace(verdict, notes=(f"{why}. So equal bits were not demanded.",))
