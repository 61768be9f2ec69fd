"""One run of a command, put together from its processes' journals: by rank, and by step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from shardgate_compat.observe.events import Backward, Batch, Model, Overflow, Step

T = TypeVar("T")


@dataclass(frozen=True)
class Events:
    events: Sequence[object]

    def of(self, kind: type[T]) -> list[T]:
        return [event for event in self.events if isinstance(event, kind)]


@dataclass(frozen=True)
class Window(Events):
    """A step, and what happened on its rank since that optimizer's step before."""

    step: Step

    @cached_property
    def passes(self) -> list[Backward]:
        """The backward passes that reached the optimizer's parameters."""
        return [each for each in self.of(Backward) if each.reached & self.step.options.keys()]


@dataclass(frozen=True)
class Rank(Events):
    @cached_property
    def windows(self) -> list[Window]:
        starts: dict[int, int] = {}
        windows, dropped = [], 0
        for index, event in enumerate(self.events):
            if isinstance(event, Overflow):
                dropped = index
            elif isinstance(event, Step):
                windows.append(
                    Window(self.events[max(starts.get(event.optimizer, 0), dropped) : index], event)
                )
                starts[event.optimizer] = index + 1
        return windows

    @cached_property
    def batches(self) -> dict[tuple[int, int] | None, Batch]:
        return {(batch.epoch, batch.index): batch for batch in self.of(Batch)}


@dataclass(frozen=True)
class Recording(Events):
    """`events` are those of all processes, and `ranks` those of each one that trained."""

    ranks: tuple[Rank, ...]
    #: Why the run did not end well, with the user's line and the end of the output.
    trouble: str = ""
    place: str = ""
    output: str = ""

    @classmethod
    def read(cls, processes: list[list[object]]) -> Recording:
        ranks = [rank for events in processes if (rank := Rank(events)).of(Model)]
        by_number = {rank.of(Model)[0].rank: rank for rank in reversed(ranks)}
        return cls(
            [each for events in processes for each in events],
            tuple(by_number[number] for number in sorted(by_number)),
        )

    @property
    def model(self) -> Model:
        return self.ranks[0].of(Model)[0]

    @cached_property
    def steps(self) -> list[tuple[Window, ...]]:
        """Each step that all ranks took, as each of them saw it."""
        return list(zip(*(rank.windows for rank in self.ranks), strict=False))
