"""What a `ranks` marker asks for. The plugin obeys it, and the audit predicts from it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import pytest

# The hidden parameter that gives each world size a test id.
WORLD_PARAMETER = "_ranks_world"

SIGNATURE = 'ranks(*world_sizes, device="cpu", cpu_fallback=False, deadline=None, join=True)'

_WEEK = 7 * 24 * 3600
_DEADLINE = "a number of seconds above 0, up to a week"


@dataclass(frozen=True)
class Ranks:
    worlds: tuple[int, ...]
    device: str = "cpu"
    cpu_fallback: bool = False
    deadline: float | None = None
    join: bool = True


def read_marker(node: pytest.Item) -> Ranks | None:
    """The node's closest `ranks` marker. A faulty one fails the node."""
    mark = node.get_closest_marker("ranks")
    if mark is None:
        return None
    if unknown := sorted(mark.kwargs.keys() - {"device", "cpu_fallback", "deadline", "join"}):
        faults = [f"there is no option {name!r}" for name in unknown]
    else:
        ranks = Ranks(tuple(mark.args), **mark.kwargs)
        if not (faults := _faults(ranks)):
            return ranks
    pytest.fail(f"{node.nodeid}: @pytest.mark.ranks: {'; '.join(faults)}.\nUsage: {SIGNATURE}", pytrace=False)


def _faults(ranks: Ranks) -> list[str]:
    faults = [
        f"a world size is a whole number from 1 to 256, not {world!r}"
        for world in ranks.worlds
        if type(world) is not int or not 1 <= world <= 256
    ]
    if not ranks.worlds:
        faults.append("name at least one world size, as in ranks(2)")
    if ranks.device not in ("cpu", "cuda"):
        faults.append(f'device is "cpu" or "cuda", not {ranks.device!r}')
    if ranks.deadline is not None and not is_deadline(ranks.deadline):
        faults.append(f"deadline is {_DEADLINE}, not {ranks.deadline!r}")
    for name in ("cpu_fallback", "join"):
        if not isinstance(value := getattr(ranks, name), bool):
            faults.append(f"{name} is True or False, not {value!r}")
    return faults


def is_deadline(seconds: object) -> bool:
    return isinstance(seconds, int | float) and 0 < seconds <= _WEEK


def default_deadline(config: pytest.Config) -> float:
    text = config.getoption("ranks_deadline") or config.getini("ranks_deadline")
    with contextlib.suppress(ValueError):
        if is_deadline(float(text)):
            return float(text)
    raise pytest.UsageError(f"The ranks deadline is {text!r}. It must be {_DEADLINE}.")


def world_of(item: pytest.Item) -> int:
    """The world size of one collected test."""
    ranks = read_marker(item)
    if ranks is None:
        pytest.fail(f"{item.nodeid} has no world size. Mark it, as in @pytest.mark.ranks(2).", pytrace=False)
    callspec = getattr(item, "callspec", None)
    world = callspec.params.get(WORLD_PARAMETER) if callspec else None
    if world in ranks.worlds:
        return int(world)
    if len(ranks.worlds) > 1:
        pytest.fail(
            f"{item.nodeid}: a `ranks` marker on a parameter, or one added by a hook, takes one world size. "
            "For several, mark the function, its class or its module.",
            pytrace=False,
        )
    return ranks.worlds[0]
