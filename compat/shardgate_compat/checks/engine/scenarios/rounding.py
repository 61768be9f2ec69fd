"""What rounding can do to a mean over ranks. docs/internals/reduce-scatter.md derives it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from shardgate_compat.protocol.verdict import percent

CLUSTERS = (64, 1024)
#: The root mean square of one rounding's relative error, as a share of the largest: sqrt(1 / (8 ln 2)).
_TYPICAL = math.sqrt(1 / (8 * math.log(2)))


def roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def is_power_of_two(value: float) -> bool:
    return math.frexp(value)[0] == 0.5


def worst_error(wire: torch.dtype, ranks: int) -> float:
    """As a share of the mean magnitude: a term is rounded when it is sent, and in each of the additions."""
    return (1 + roundoff(wire)) ** ranks - 1


def typical_error(wire: torch.dtype, ranks: int) -> float:
    """As a share of the mean's norm, for unrelated gradients that are added in turn, as in a ring."""
    return _TYPICAL * roundoff(wire) * math.sqrt((ranks + 3) / 2 - 1 / ranks)


def error_bound(terms: Tensor, wire: torch.dtype, kept: torch.dtype, predivide: float = 1.0) -> Tensor:
    """For each element, how far from the mean of the rows of `terms` a right reduction can be, in any order.

    The terms are sent and added in `wire`. Before and after that they are held in `kept`.
    """
    ranks = len(terms)
    growth = 1 + worst_error(wire, ranks)
    if not (is_power_of_two(ranks) and is_power_of_two(predivide)):
        # A factor before the sum and one after it, each rounded to fp32 and then rounding its product.
        growth *= ((1 + max(roundoff(wire), roundoff(kept))) * (1 + roundoff(torch.float32))) ** 2
    # Below the smallest normal number, a rounding errs by a fixed amount.
    least = max(torch.finfo(dtype).smallest_normal * roundoff(dtype) for dtype in (wire, kept))
    summed = (growth - 1) * terms.abs().mean(0) + (2 * ranks + 3) * max(1.0, predivide) * least
    return summed + roundoff(kept) * (terms.mean(0).abs() + summed)


def forecast(name: str, wire: torch.dtype) -> str:
    def at(ranks: int) -> str:
        worst = worst_error(wire, ranks)
        bound = f"at most {_share(worst)}" if worst < 1 else "with no digit guaranteed"
        return f"{_share(typical_error(wire, ranks))} at {ranks:,} ranks ({bound})"

    errors = " and ".join(map(at, CLUSTERS))
    return f"Computed, not measured: a ring that adds in {name} typically errs by {errors}."


def _share(error: float) -> str:
    return percent(error) if error >= 1e-4 else f"{error:.1e}"
