"""Where to cut a list of layers."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate


def partition(weights: Sequence[int], parts: int) -> list[int]:
    """The `parts + 1` edges that make the heaviest part as light as can be. No part is empty."""
    if len(weights) < parts:
        raise ValueError(f"{len(weights)} layers cannot fill {parts} pipeline parts.")
    totals = [0, *accumulate(weights)]

    def edges(limit: int) -> list[int]:
        found = [0]
        for to_come in reversed(range(parts)):
            furthest = bisect_right(totals, totals[found[-1]] + limit) - 1
            found.append(min(furthest, len(weights) - to_come))
        return found

    limits = range(max(weights), totals[-1] + 1)
    return edges(limits[bisect_left(limits, True, key=lambda limit: edges(limit)[-1] == len(weights))])
