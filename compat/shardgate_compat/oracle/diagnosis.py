"""Says in a sentence why a gradient is wrong, by explaining it with the true gradients of its parts."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shardgate_compat.oracle.expectation import Expectation
from shardgate_compat.oracle.locate import Circumstances, locate
from shardgate_compat.oracle.tolerance import Comparison
from shardgate_compat.oracle.weighting import WEIGHTINGS, weighting
from shardgate_compat.protocol.verdict import Verdict, percent
from shardgate_compat.protocol.wording import listed

_SKIPPED = ": the step was skipped, as for an infinite gradient, and the true one is far from that"


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    sentence: str
    #: The weight that each [rank, micro-batch] got, if such weights explain what was seen.
    weights: Tensor | None = None


def judge_gradient(
    run: Circumstances,
    expected: Expectation,
    seen: Comparison,
    previous: Comparison | None = None,
    *,
    skipped: bool = False,
) -> Verdict:
    """The verdict on one step, with its figures and, for a fault, the diagnosis.

    `previous` is the step before, and `skipped` says that no optimizer stepped.
    """
    if seen.excess <= 1:
        return seen.verdict()
    if seen.observed.any():
        found = _explain(run, expected, seen, previous) or Diagnosis(*locate(run, seen))
    else:
        found = Diagnosis("no-update", f"The weights did not move{_SKIPPED if skipped else ''}.")
    return dataclasses.replace(
        seen.verdict(),
        reason=found.sentence,
        cause=found.cause,
        weights=() if found.weights is None else tuple(map(tuple, found.weights.tolist())),
        expected_weights=tuple(map(tuple, expected.weights.tolist())),
    )


def _explain(
    run: Circumstances, expected: Expectation, seen: Comparison, previous: Comparison | None
) -> Diagnosis | None:
    """The simplest explanation that leaves nothing but noise."""
    if not seen.observed.isfinite().all():
        return None
    if seen.is_multiple:
        sentence = f"The gradient is {describe_scale(seen.scale, run)}."
        return Diagnosis("scale", sentence, seen.scale * expected.weights)
    if found := _other_weighting(run, expected, seen) or _balancing(run, expected, seen):
        return found
    weights = fit_weights(expected.parts, seen.observed)
    if seen.fits(weights @ expected.parts):
        return _reweighted(weights.view_as(expected.weights), expected.weights)
    return _stale(expected, seen, previous) if previous else None


def describe_scale(scale: float, run: Circumstances) -> str:
    """Such as "4.00 times too large, the accumulation count"."""
    if scale <= 0:
        return f"{scale:.2f} times the true one: it points the wrong way"
    factor, way = (scale, "large") if scale > 1 else (1 / scale, "small")
    if factor < 1.1:
        return f"{percent(abs(scale - 1))} too {way} (scale {scale:.6g})"
    return f"{factor:.{2 if factor < 100 else 0}f} times too {way}{_name_factor(factor, run)}"


def _name_factor(factor: float, run: Circumstances) -> str:
    accumulate, world = run.accumulate, run.world
    counts = {
        "the accumulation count": accumulate,
        "the number of ranks": world,
        "the loss scale": run.loss_scale,
    }
    if accumulate > 1 and world > 1:
        counts["the accumulation count times the number of ranks"] = accumulate * world
    names = [name for name, count in counts.items() if math.isclose(factor, count, rel_tol=0.01)]
    return ", " + " or ".join(names) if names else ""


def fit_weights(parts: Tensor, observed: Tensor) -> Tensor:
    """The weight of each row of `parts` in `observed`, by least squares."""
    weights: Tensor = torch.linalg.lstsq(parts.T, observed.view(-1, 1), driver="gelsd").solution.flatten()
    return weights


def _other_weighting(run: Circumstances, expected: Expectation, seen: Comparison) -> Diagnosis | None:
    if expected.counts is None:
        return None
    for name, words in WEIGHTINGS.items():
        weights = expected.weights.sum() * weighting(name, expected.counts)
        other = weights.flatten() @ expected.parts
        scale = float(seen.observed.dot(other) / other.dot(other))
        if seen.fits(scale * other):
            scaled = abs(scale - 1) > 2 * seen.noise.scale
            besides = f" It is also {describe_scale(scale, run)}." if scaled else ""
            return Diagnosis(name, f"The gradient is {words}.{besides}", scale * weights)
    return None


def _balancing(run: Circumstances, expected: Expectation, seen: Comparison) -> Diagnosis | None:
    """The main loss is right, and the balancing loss beside it has another weight."""
    if expected.balancing is None:
        return None
    weighted = expected.weights.flatten() @ expected.balancing
    main = seen.truth - weighted
    # In units of each tensor's rounding error, or the large tensors' noise would drown the routers.
    unit = seen.layout.spread(seen.noise.floors)
    for term in (weighted, expected.weights.sum() * expected.balancing.mean(0)):
        scale = float(fit_weights((term / unit).view(1, -1), (seen.observed - main) / unit))
        if seen.fits(main + scale * term):
            how = describe_scale(scale, run) if abs(scale) > 0.01 else "missing"
            routers = seen.layout.names[int((seen.layout.norms(term) / seen.noise.floors).argmax())]
            sentence = (
                f"The experts' balancing loss, which the model adds to its main loss, is {how}. "
                f"That falls mostly on the routers, such as {routers}."
            )
            return Diagnosis("balancing-loss", sentence)
    return None


def _reweighted(weights: Tensor, expected: Tensor) -> Diagnosis:
    ratios = weights / expected
    absent = ratios.abs() < 0.05 * ratios.abs().max()
    ranks, micro_batches = absent.all(dim=1), absent.all(dim=0)
    if ranks.any() and torch.equal(absent, ranks.view(-1, 1).expand_as(absent)):
        sentence = f"{_some('Rank', 'Ranks', ranks, 0)} missing from the gradient."
        return Diagnosis("missing-rank", sentence, weights)
    if micro_batches.any() and torch.equal(absent, micro_batches.expand_as(absent)):
        which = _some("Micro-batch", "Micro-batches", micro_batches, 1)
        return Diagnosis(
            "missing-micro-batch", f"{which} missing from the gradient, of {absent.shape[1]}.", weights
        )
    rows = [", ".join(f"{round(ratio, 2) + 0.0:.2f}" for ratio in row) for row in ratios.tolist()]
    table = rows[0] if len(set(rows)) == 1 else "; ".join(f"{row} on rank {r}" for r, row in enumerate(rows))
    return Diagnosis("weights", f"The micro-batches count {table} times as much as they should.", weights)


def _stale(expected: Expectation, seen: Comparison, previous: Comparison) -> Diagnosis | None:
    parts = torch.cat([expected.parts, previous.observed.view(1, -1)])
    weights = fit_weights(parts, seen.observed)
    if not seen.fits(weights @ parts):
        return None
    kept = float(weights[-1])
    # Clipping, or a loss scale, may have left very little of it.
    share = f"{kept:.2f}" if abs(kept) >= 0.1 else f"{kept:.2g}"
    sentence = f"The gradient still holds {share} times that of the step before: it was not cleared."
    return Diagnosis("stale", sentence, weights[:-1].view_as(expected.weights))


def _some(one: str, many: str, chosen: Tensor, first: int) -> str:
    numbers = [index + first for index in chosen.nonzero().flatten().tolist()]
    return f"{many} {listed(numbers)} are" if len(numbers) > 1 else f"{one} {numbers[0]} is"
