"""One run of a command, put together from its processes' journals: by rank, and by step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

from shardgate_compat.command.events import Framework
from shardgate_compat.observe.events import (
    Backward,
    Batch,
    Dimension,
    Exchange,
    Joined,
    Kind,
    Model,
    Overflow,
    Step,
)
from shardgate_compat.observe.fingerprints import differing
from shardgate_compat.observe.joining import joined_events
from shardgate_compat.protocol.results import Traits
from shardgate_compat.protocol.wording import counted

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
    #: How many blocks of ``join()`` had ended before it.
    joins: int

    @cached_property
    def passes(self) -> list[Backward]:
        """The backward passes that reached the optimizer's parameters."""
        return [each for each in self.of(Backward) if not each.gradient.keys().isdisjoint(self.step.options)]


@dataclass(frozen=True)
class Rank(Events):
    @cached_property
    def windows(self) -> list[Window]:
        starts: dict[int, int] = {}
        windows, dropped, joins = [], 0, 0
        for index, event in enumerate(self.events):
            if isinstance(event, Overflow):
                dropped = index
            elif isinstance(event, Joined):
                joins += 1
            elif isinstance(event, Step):
                if event.optimizer not in starts:
                    starts[event.optimizer] = self._taken_over(event, index)
                start = max(starts[event.optimizer], dropped)
                windows.append(Window(self.events[start:index], event, joins))
                starts[event.optimizer] = index + 1
        return windows

    def _taken_over(self, step: Step, end: int) -> int:
        """Where a new optimizer's first window starts. Another may have trained its parameters until then."""
        latest = start = 0
        for index, event in enumerate(self.events[:end]):
            if isinstance(event, Step) and not event.options.keys().isdisjoint(step.options):
                latest = index + 1
            elif isinstance(event, Backward):
                start = latest
        return start

    @cached_property
    def models(self) -> list[Model]:
        return self.of(Model)

    @cached_property
    def batches(self) -> dict[tuple[int, int] | None, Batch]:
        return {(batch.epoch, batch.index): batch for batch in self.of(Batch)}


@dataclass(frozen=True)
class Recording(Events):
    """`events` are those of all processes, and `ranks` those of each one that trained."""

    ranks: tuple[Rank, ...]
    #: Why the run did not end well, with the user's line and the end of the output.
    failure: str = ""
    place: str = ""
    output: str = ""
    #: The number of the first of `steps`. A watched job is recorded a few steps at a time.
    first_step: int = 1

    @classmethod
    def read(cls, processes: list[list[object]]) -> Recording:
        ranks = [rank for events in processes if (rank := Rank(events)).of(Model)]
        by_number = {rank.of(Model)[0].rank: rank for rank in reversed(ranks)}
        ranks = [by_number[number] for number in sorted(by_number)]
        others = [events for events in processes if not any(events is rank.events for rank in ranks)]
        ranks = [Rank(events) for events in joined_events([rank.events for rank in ranks])]
        everything = [event for events in (*(rank.events for rank in ranks), *others) for event in events]
        if ranks and any(each.apart for each in ranks[0].of(Dimension)):
            ranks[0] = _with_all_parameters(ranks)
        return cls(everything, tuple(ranks))

    @property
    def model(self) -> Model:
        return self.ranks[0].models[0]

    @property
    def summary(self) -> str:
        """Such as "GPT under Trainer, DDP on 2 ranks"."""
        traits, world = self.traits, len(self.ranks)
        parts = [traits.framework, traits.wrapper, *(f"{kind} parallelism" for kind in self.kinds)]
        under = ", ".join(filter(None, parts))
        model = f"{self.model.title} under {under}" if under else self.model.title
        return f"{model} on {counted(world, 'rank')}"

    @property
    def traits(self) -> Traits:
        framework = next(iter(self.of(Framework)), Framework("", ""))
        return Traits(
            classes=self.model.classes,
            framework=framework.name,
            settings=framework.settings,
            wrapper=self.model.wrapper,
            parallelism=tuple(self.kinds),
            optimizers=tuple({step.kind.rpartition(".")[2]: None for step in self.of(Step)}),
        )

    @cached_property
    def dimensions(self) -> list[Dimension]:
        """Rank 0's."""
        return self.ranks[0].of(Dimension) if self.ranks else []

    @property
    def kinds(self) -> list[Kind]:
        return list(dict.fromkeys(each.kind for each in self.dimensions))

    @property
    def apart(self) -> bool:
        """Whether ranks hold stages or experts of their own."""
        return any(each.apart for each in self.dimensions)

    @cached_property
    def is_split_by_hand(self) -> bool:
        """Whether the script's own collectives split each layer over ranks, as Megatron's do."""
        if not self.ranks or self.dimensions:
            return False
        first, *others = (rank.models[0].start for rank in self.ranks)
        reshaped = any(start[name].shape != first[name].shape for start in others for name in first)
        unequal = any(differing(first, other) for other in others)
        return reshaped or any(unequal or not exchange.sums for exchange in self.of(Exchange))

    def partners(self, rank: int) -> set[int]:
        """The ranks that the script's own collectives split the model between, `rank` included."""
        if not self.is_split_by_hand:
            return {rank}
        groups = [exchange.ranks for exchange in self.ranks[rank].of(Exchange)]
        return set(max(groups, key=len, default=range(len(self.ranks))))

    def group(self, kind: Kind, rank: int = 0) -> tuple[int, ...]:
        """The ranks that split the work with `rank` in this way, itself included."""
        return next((each.ranks for each in self.ranks[rank].of(Dimension) if each.kind == kind), (rank,))

    @cached_property
    def loaders(self) -> list[int]:
        """The first of each set of ranks that share a batch. Experts' and Ulysses' may each load one."""

        def shares(number: int, dimension: Dimension) -> bool:
            if number == dimension.ranks[0]:
                return False
            if dimension.kind not in ("expert", "sequence"):
                return True
            own, first = (
                [each.digest for each in self.ranks[it].of(Batch)]
                or [each.inputs for each in self.ranks[it].of(Backward)]
                for it in (number, dimension.ranks[0])
            )
            return own == first

        return [
            number
            for number, rank in enumerate(self.ranks)
            if not any(shares(number, each) for each in rank.of(Dimension))
            # Like experts' ranks, these may each have a batch of their own.
            and not shares(number, Dimension("expert", tuple(sorted(self.partners(number)))))
        ]

    @cached_property
    def steps(self) -> list[tuple[Window, ...]]:
        """Each step that all ranks took, as each of them saw it."""
        return [step for block in self._blocks for step in zip(*block, strict=False)]

    @cached_property
    def _blocks(self) -> list[list[list[Window]]]:
        """Each rank's steps, between one end of ``join()`` and the next."""
        joins = sorted({window.joins for rank in self.ranks for window in rank.windows})
        return [
            [[window for window in rank.windows if window.joins == number] for rank in self.ranks]
            for number in joins
        ]

    @cached_property
    def even_steps(self) -> int:
        """How many of `steps` come before ``join()`` first lets a rank take more steps than another."""
        count = 0
        for block in self._blocks:
            count += min(map(len, block))
            if len(set(map(len, block))) > 1:
                break
        return count

    @cached_property
    def is_local(self) -> bool:
        """Whether each rank trains by itself, and the weights are averaged now and then, as in local SGD."""
        if self.dimensions or len(self.ranks) < 2:
            return False
        for earlier, later in pairwise(self.steps[: self.even_steps]):
            ends, starts = [window.step.after for window in earlier], [window.step.before for window in later]
            were_apart = any(differing(ends[0], end) for end in ends)
            are_together = not any(differing(starts[0], start) for start in starts)
            # Taking over one rank's weights is no average: it throws the others' work away.
            if were_apart and are_together and all(differing(end, starts[0]) for end in ends):
                return True
        return self.model.hook == "post_localSGD_hook"


def _with_all_parameters(ranks: Sequence[Rank]) -> Rank:
    """Rank 0, as if it also held the stages or the experts that only others do."""
    events, turns = list(ranks[0].events), zip(*(rank.of(Step) for rank in ranks), strict=False)
    places = [index for index, event in enumerate(events) if isinstance(event, Step)]
    for index, steps in zip(places, turns, strict=False):
        joined: dict[str, Any] = {
            key: {name: each for step in reversed(steps) for name, each in (getattr(step, key) or {}).items()}
            for key in ("options", "before", "after", "gradient")
        }
        joined["weights"] = tuple(file for step in reversed(steps) for file in step.weights)
        if any(step.unedited for step in steps):
            joined["unedited"] = {
                name: each
                for step in reversed(steps)
                for name, each in (step.unedited or step.gradient or {}).items()
            }
        events[index] = replace(steps[0], **joined)
    models = {model.trainable: model for rank in reversed(ranks) for model in rank.of(Model)}
    return Rank([*events, *(model for model in models.values() if model.rank)])
