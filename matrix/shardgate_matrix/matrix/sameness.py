"""Which environments compute the same thing, judged from the signatures in their evidence."""

from __future__ import annotations

import math
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from more_itertools import map_reduce

from shardgate_compat.protocol import Result, TensorError, to_data
from shardgate_compat.protocol.catalog import STAGES
from shardgate_compat.protocol.verdict import PREMISE, Figure, percent
from shardgate_compat.protocol.wording import counted, some
from shardgate_matrix.matrix.evidence import Evidence

#: Each of these follows from the one before, and from the data.
_COMPUTED = ("forward", "loss", "gradient", "update")
#: A fact that differs in one of these explains another update.
_MOVE_UPDATES = {"gradient", "optimizer", "update"}
_EFFECT = "The two environments train different models."
_FIX = "`shardgate upgrade` from one to the other tells more, and `shardgate bisect` finds the release."


@dataclass(frozen=True)
class Sameness:
    #: By environment and profile. Those with one letter compute the same thing in every task.
    letters: dict[tuple[str, str], str]
    #: How a record differs from the first of its task: a fault for each stage, or why that is not known.
    findings: tuple[tuple[Evidence, Result], ...]

    def letter(self, cell: str, profile: str) -> str:
        """Empty if all are the same."""
        return self.letters.get((cell, profile), "?") if self.findings else ""

    def with_findings(self, record: Evidence) -> Evidence:
        """As if its run had found them."""
        own = [result for other, result in self.findings if other is record]
        return replace(record, results=(*record.results, *own), repeats=(*record.repeats, *[""] * len(own)))

    def groups(self) -> list[list[tuple[Evidence, Result]]]:
        """The findings, gathered by the task, the letter and the stage."""

        def key(finding: tuple[Evidence, Result]) -> tuple[str, ...]:
            unit, result = finding[0].unit, finding[1]
            return unit.task, self.letter(unit.cell, unit.profile), result.status, result.cause

        return list(map_reduce(self.findings, key).values())

    @property
    def sentences(self) -> list[str]:
        if not self.findings:
            count = len(self.letters)
            return [f"Yes, in all {counted(count, 'environment')} that have evidence."] if count > 1 else []
        return [f"{self.title(group)}. {group[0][1].reason}" for group in self.groups()]

    @property
    def data(self) -> list[dict[str, Any]]:
        return [to_data(record.unit) | to_data(result) for record, result in self.findings]

    def title(self, group: Sequence[tuple[Evidence, Result]]) -> str:
        unit, result = group[0][0].unit, group[0][1]
        names = some(f"{record.unit.cell} on {record.unit.profile}" for record, _ in group)
        return f"{self.letter(unit.cell, unit.profile)} ({names}): {unit.place_of(result)}"


def compare_environments(records: Sequence[Evidence]) -> Sameness:
    """The first record of each task is the one that the others are held against."""
    cells = dict.fromkeys((record.unit.cell, record.unit.profile) for record in records)
    if len(cells) < 2:
        return Sameness({}, ())
    signed = [(record, result) for record in records for result in record.signatures]
    jobs = map_reduce(signed, lambda pair: (pair[0].unit.task, pair[1].subject, pair[1].model, pair[1].world))
    findings: list[tuple[Evidence, Result]] = []
    kinds: dict[tuple[str, str], set[tuple[object, int]]] = {}
    for job, own in jobs.items():
        firsts: list[tuple[Evidence, Result]] = []
        for record, result in own:
            if result.status == "unchecked":
                findings.append((record, result))
            if not result.signature:
                continue
            differences = [list(_differences(*first, result)) for first in firsts]
            if all(differences):
                firsts.append((record, result))
            kind = [*differences, []].index([])
            kinds.setdefault((record.unit.cell, record.unit.profile), set()).add((job, kind))
            if kind:
                findings += ((record, found) for found in differences[0])
    unsigned = {(record.unit.cell, record.unit.profile) for record, result in signed if not result.signature}
    known = {cell: kinds[cell] for cell in cells if cell in kinds and cell not in unsigned}
    distinct = list(dict.fromkeys(map(frozenset, known.values())))
    letters = {cell: _letter(distinct.index(frozenset(kind))) for cell, kind in known.items()}
    return Sameness(letters, tuple(findings))


def _letter(index: int) -> str:
    rounds, place = divmod(index, len(string.ascii_uppercase))
    return string.ascii_uppercase[place] + str(rounds or "")


def _differences(record: Evidence, first: Result, other: Result) -> Iterator[Result]:
    theirs = {(figure.stage, figure.name): figure for figure in first.signature}
    pairs = [(theirs[key], own) for own in other.signature if (key := (own.stage, own.name)) in theirs]
    moved = [(old, new) for old, new in pairs if old.text != new.text or _gap(old, new) > _allowed(old, new)]
    computed = [pair for pair in moved if pair[0].numbers and pair[0].stage in _COMPUTED]
    by_stage = map_reduce((pair for pair in moved if pair not in computed), lambda pair: pair[0].stage)
    obstacle = next((old.name for old, _ in by_stage.pop(PREMISE, ())), "")
    if "data" in by_stage:
        obstacle = "The data is not the same"
    # Releases differ harmlessly in what their layers return, so the gradient decides.
    stages = {old.stage for old, _ in computed}
    if "gradient" in stages and not obstacle:
        by_stage[min(stages, key=STAGES.index)] = computed
    elif "gradient" not in stages and "update" in stages and not by_stage.keys() & _MOVE_UPDATES:
        by_stage["update"] = [pair for pair in computed if pair[0].stage == "update"]
    blank, against = replace(other, signature=()), f"{record.unit.cell} on {record.unit.profile}"
    plotted = tuple(_plotted(old, new) for old, new in pairs if old.size and old.stage in _COMPUTED)
    for stage in (stage for stage in STAGES if stage in by_stage):
        old, new = next(pair for pair in by_stage[stage] if pair[0].stage == stage)
        found = replace(blank, status="fault", cause=stage, effect=_EFFECT, fix=_FIX)
        how = f"is {new.text}, and there {old.text}" if old.text else "is another"
        if old.size and stage in _COMPUTED:
            size = _plotted(old, new)
            how = f"differs by about {percent(size.error)}"
            found = replace(found, error=size.error, tolerance=size.tolerance, tensors=plotted)
        yield replace(found, reason=f"It differs from {against} in the stage {stage}. {old.name} {how}.")
    is_compared = any(old.stage == "gradient" for old, _ in pairs)
    if obstacle and ("gradient" in stages or not is_compared):
        reason = f"{obstacle}. So outputs, losses, gradients and updates were not compared with {against}."
        yield replace(blank, status="unchecked", cause="unlike", reason=reason)


def _gap(old: Figure, new: Figure) -> float:
    return math.dist(old.numbers, new.numbers)


def _allowed(old: Figure, new: Figure) -> float:
    return max(old.tolerance, new.tolerance)


def _plotted(old: Figure, new: Figure) -> TensorError:
    name = old.name.removeprefix("The ").removeprefix(f"{old.stage} of ").removeprefix("output of ")
    return TensorError(name, _gap(old, new) / old.size, _allowed(old, new) / old.size, old.stage)
