"""Combinations of one value from each axis. Knows nothing of versions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

#: The values of each axis, the most wanted first.
Axes = Mapping[str, Sequence[str]]
#: A value for some or all of the axes.
Point = dict[str, str]
_Pair = frozenset[tuple[str, str]]


def completions(
    axes: Axes,
    start: Point,
    allowed: Callable[[Point], bool],
    cost: Callable[[Point], int] = lambda point: 0,
) -> Iterator[Point]:
    """Every whole point that extends `start`. What `allowed` refuses, it must refuse every extension of."""
    if not allowed(start):
        return
    axis = next((axis for axis in axes if axis not in start), None)
    if axis is None:
        yield start
        return
    for point in sorted(({**start, axis: value} for value in axes[axis]), key=cost):
        yield from completions(axes, point, allowed, cost)


def cover_pairs(axes: Axes, have: Iterable[Point], allowed: Callable[[Point], bool]) -> Iterator[Point]:
    """Points that, with those we `have`, hold every pair of values that an allowed point can hold."""
    # The two longest axes set the least number of points, so their pairs are placed first.
    longest = sorted(axes, key=lambda axis: -len(axes[axis]))
    wanted = [
        {axis: value, other_axis: other_value}
        for axis, other_axis in itertools.combinations(longest, 2)
        for value, other_value in itertools.product(axes[axis], axes[other_axis])
    ]
    covered = {pair for point in have for pair in _pairs(point)}
    for start in wanted:
        if frozenset(start.items()) not in covered:
            found = completions(axes, start, allowed, lambda point: len(_pairs(point) & covered))
            if point := next(found, None):
                covered.update(_pairs(point))
                yield point


def _pairs(point: Point) -> set[_Pair]:
    return set(map(frozenset, itertools.combinations(point.items(), 2)))
