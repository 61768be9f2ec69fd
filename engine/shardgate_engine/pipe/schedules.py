"""Pipeline schedules as plain data. They can be printed and checked without starting a process.

The model is cut into *parts*. Part `p` runs on stage `p % stages`, so a stage has several when interleaved.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

_COST = {"F": 1, "B": 2}


class Action(NamedTuple):
    kind: Literal["F", "B"]  # forward or backward
    micro_batch: int
    part: int

    def __str__(self) -> str:
        return f"{self.kind}{self.micro_batch} of part {self.part}"


class Instruction(NamedTuple):
    """Run an action, or move its input: `send` on the stage that made it, `receive` on the action's own."""

    verb: Literal["run", "send", "receive"]
    action: Action
    peer: int | None = None


@dataclass(frozen=True)
class Schedule:
    """What each stage does, in order."""

    rows: tuple[tuple[Action, ...], ...]
    micro_batches: int
    parts: int

    def forward_only(self) -> Schedule:
        rows = tuple(tuple(action for action in row if action.kind == "F") for row in self.rows)
        return Schedule(rows, self.micro_batches, self.parts)

    def source(self, action: Action) -> Action | None:
        """The action whose result this one needs."""
        kind, micro_batch, part = action
        if kind == "F":
            return Action("F", micro_batch, part - 1) if part else None
        return Action("B", micro_batch, part + 1) if part + 1 < self.parts else Action("F", micro_batch, part)

    def timeline(self) -> dict[Action, int]:
        """When each action starts, if a backward takes twice a forward's time. Raises if it cannot run."""
        self._check_complete()
        starts: dict[Action, int] = {}
        done, clocks = [0] * len(self.rows), [0] * len(self.rows)
        waiting: dict[Action, int] = {}
        runnable = list(range(len(self.rows)))
        while runnable:
            stage = runnable.pop()
            while done[stage] < len(self.rows[stage]):
                action = self.rows[stage][done[stage]]
                source = self.source(action)
                if source and source not in starts:
                    waiting[source] = stage
                    break
                starts[action] = max(clocks[stage], starts[source] + _COST[source.kind] if source else 0)
                clocks[stage] = starts[action] + _COST[action.kind]
                done[stage] += 1
                if action in waiting:
                    runnable.append(waiting.pop(action))
        if waiting:
            stuck = (f"stage {stage} waits for {source}" for source, stage in waiting.items())
            raise ValueError(f"The schedule deadlocks: {'; '.join(sorted(stuck))}.")
        return starts

    def programs(self, *, blocking: bool = True) -> list[list[Instruction]]:
        """Each stage's instructions. All follow one global order, so even blocking sends cannot deadlock.

        Without `blocking`, a stage must be able to go on while one send is under way, and then waits less.
        """
        starts, stages = self.timeline(), len(self.rows)
        events = [(start, True, action) for action, start in starts.items()]
        for action in starts:
            if (source := self.source(action)) and (source.part - action.part) % stages:
                events.append((starts[source] + _COST[source.kind], False, action))
        programs: list[list[Instruction]] = [[] for _ in self.rows]
        for _, runs, action in sorted(events):
            here = action.part % stages
            if runs:
                programs[here].append(Instruction("run", action))
            else:
                there = (here + (1 if action.kind == "B" else -1)) % stages
                programs[there].append(Instruction("send", action, here))
                programs[here].append(Instruction("receive", action, there))
        return programs if blocking else [_receiving_late(program) for program in programs]

    def __str__(self) -> str:
        """A chart with time running right. A stage's later parts are marked with primes."""
        starts, stages = self.timeline(), len(self.rows)
        width = len(str(self.micro_batches - 1)) + self.parts // stages + 1
        lines = []
        for stage, row in enumerate(self.rows):
            line = ""
            for action in row:
                label = f"{action.kind}{action.micro_batch}" + "'" * (action.part // stages)
                fill = "-" if action.kind == "B" else " "
                line = line.ljust(starts[action] * width) + label.ljust(_COST[action.kind] * width - 1, fill)
            lines.append(f"stage {stage:<{len(str(stages - 1))}} | {line}".rstrip())
        return "\n".join(lines)

    def _check_complete(self) -> None:
        trains = any(action.kind == "B" for row in self.rows for action in row)
        for stage, row in enumerate(self.rows):
            due = [
                (kind, micro_batch, part)
                for kind in ("BF" if trains else "F")
                for micro_batch in range(self.micro_batches)
                for part in range(stage, self.parts, len(self.rows))
            ]
            if sorted(row) != due:
                raise ValueError(f"Stage {stage} does not run each micro-batch of its parts exactly once.")


def _receiving_late(program: list[Instruction]) -> list[Instruction]:
    """Put each receive off until it is needed, but past one send at most: a second waits for the first."""
    done: list[Instruction] = []
    put_off: list[Instruction] = []
    for instruction in program:
        if instruction.verb == "receive":
            put_off.append(instruction)
            continue
        while any(each.action == instruction.action for each in put_off):
            done.append(put_off.pop(0))
        done.append(instruction)
        while put_off and instruction.verb == "send":
            done.append(put_off.pop(0))
    return done


def gpipe(stages: int, micro_batches: int, chunks: int = 1) -> Schedule:
    """All forwards, then all backwards. A stage holds every micro-batch's activations."""
    return _build([(micro_batches + stages) * chunks] * stages, micro_batches, chunks)


def one_f_one_b(stages: int, micro_batches: int) -> Schedule:
    """Forwards and backwards take turns. A stage holds at most `stages` micro-batches' activations."""
    return _build([stages - stage - 1 for stage in range(stages)], micro_batches, 1)


def interleaved(stages: int, micro_batches: int, chunks: int) -> Schedule:
    """1F1B with `chunks` parts on each stage, which shortens the idle time at both ends."""
    leads = [2 * (stages - stage - 1) + (chunks - 1) * stages for stage in range(stages)]
    return _build(leads, micro_batches, chunks)


def _build(leads: Sequence[int], micro_batches: int, chunks: int) -> Schedule:
    """Each stage runs `lead` forwards, then alternates. Micro-batches go round in sets of one a stage."""
    stages = len(leads)
    if min(stages, micro_batches, chunks) < 1:
        raise ValueError("A schedule needs at least one stage, one micro-batch and one chunk.")
    # The last set is filled up, and the extras struck out: that cannot make a valid order invalid.
    order = [
        (first + offset, chunk)
        for first in range(0, micro_batches, stages)
        for chunk in range(chunks)
        for offset in range(stages)
    ]
    rows = []
    for stage, lead in enumerate(leads):
        forwards = [Action("F", micro, chunk * stages + stage) for micro, chunk in order]
        backwards = [Action("B", micro, (chunks - 1 - chunk) * stages + stage) for micro, chunk in order]
        pairs = list(zip(forwards[lead:], backwards, strict=False))
        row = forwards[:lead] + [action for pair in pairs for action in pair] + backwards[len(pairs) :]
        rows.append(tuple(action for action in row if action.micro_batch < micro_batches))
    return Schedule(tuple(rows), micro_batches, stages * chunks)
