"""What a run leaves behind: a file for each cell, profile and task, which any machine can judge.

A file's name ends with a checksum of its content. So copying the files of many runners into one folder
overwrites no verdict with another, and a file that was cut short or edited is known for what it is.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardgate_compat.protocol import BadInput, Result, Status, from_data, to_data
from shardgate_compat.protocol.secrets import masked_data
from shardgate_compat.stamp import Stamp
from shardgate_matrix.cells.cache import digest
from shardgate_matrix.check.findings import place
from shardgate_matrix.check.identity import job_of, stopped
from shardgate_matrix.check.report import NotApplicable, worst
from shardgate_matrix.check.request import CONFIG_CHECK
from shardgate_matrix.common.files import read_text, write_atomic
from shardgate_matrix.matrix.freshness import Declared, Rule
from shardgate_matrix.matrix.spec import CellSpec, device_of

NOT_OF_THE_PROJECT = (
    "None of the project's code or configs ran, so this is no evidence for it. "
    "Name some in commands, pytest, configs or models of [tool.shardgate]."
)

#: Format 1 did not record what a run read. It opens, and is stale as all that another shardgate wrote is.
FORMAT = 2
_MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class EvidenceUnit:
    """What one file is about."""

    cell: str
    profile: str
    #: A config's path, a command, "checks" if there is neither, or "pytest".
    task: str

    @property
    def stem(self) -> str:
        task = re.sub(r"[^\w-]+", "_", self.task, flags=re.ASCII)[-24:]
        return f"{self.cell}.{self.profile[:20]}.{task}.{digest(to_data(self))[:6]}"

    def place_of(self, result: Result) -> str:
        if not result.subject:
            return self.task
        return place(result) if self.task in ("checks", result.model) else f"{self.task}, {place(result)}"


@dataclass(frozen=True)
class Inputs:
    """Digests of what was asked for. Evidence is stale if they are no longer the same."""

    #: Of the config as it was understood, the options and the cell's requirements.
    config: str
    #: Of the project's requirements, local packages and `inputs`. What a run read is in its stamp.
    code: str
    #: Of shardgate's own source.
    shardgate: str

    def changes_to(self, other: Inputs) -> list[str]:
        """What differs, in words."""
        if self.shardgate != other.shardgate:  # It may have made the other two in another way.
            return ["shardgate"]
        words = {"config": "the config or the declaration", "code": "the project's requirements or inputs"}
        return [text for name, text in words.items() if getattr(self, name) != getattr(other, name)]


@dataclass(frozen=True)
class Bound:
    """What was found by running other releases after a crash."""

    #: The reason of the result that crashed.
    crash: str
    #: Such as "accelerate>=1.3.0". Empty if none was found.
    requirement: str
    explanation: str


@dataclass(frozen=True, kw_only=True)
class Evidence(Stamp):
    unit: EvidenceUnit
    inputs: Inputs
    results: tuple[Result, ...]
    #: For each result, the command that repeats it if it is a fault.
    repeats: tuple[str, ...]
    #: A digest of the versions that also covers git commits and editable checkouts.
    environment: str
    device: str
    #: Who made it: one installation of shardgate, in one checkout. Empty in format 1.
    runner: str = ""
    #: Whether any of the project's own code or configs took part.
    ran_project: bool = True
    seconds: float
    notes: tuple[str, ...] = ()
    bounds: tuple[Bound, ...] = ()
    not_applicable: tuple[NotApplicable, ...] = ()
    #: For each job, a result of `drift` with its signature, or why it has none. They are no verdicts.
    signatures: tuple[Result, ...] = ()

    @property
    def status(self) -> Status:
        return worst(self.results)

    @property
    def has_started(self) -> bool:
        return any(result.status != "unchecked" for result in self.results)

    @property
    def is_finished(self) -> bool:
        """Whether running it again with the same inputs could tell us no more."""
        broken = {job_of(result) for result in self.results if stopped(result)}
        for result in self.results:
            # A config's gap stays, and so do the runs that are dropped after a crash.
            stays = result.check == CONFIG_CHECK or job_of(result) in broken
            if (result.status == "unchecked" and not stays) or "No space left on device" in result.stacks:
                return False
        return bool(self.results)

    def objection(self, rule: Rule, spec: CellSpec, changes: Sequence[str]) -> str:
        """Why it does not count, to follow "The evidence". Empty if it does."""
        # Evidence of a run that could not start has no versions or GPUs, and says itself why.
        if not self.has_started:
            return rule.objection(self, Declared(), changes)
        profile = self.unit.profile
        if why := rule.objection(self, Declared(profile, spec.python, spec.requirements), changes):
            return why
        devices = {self.device, *(result.device for result in self.results)}
        return "" if devices == {device_of(profile)} else f"is from other hardware than {profile}"


@dataclass(frozen=True)
class EvidenceFolder:
    files: dict[Path, Evidence]
    #: A sentence for each file that is no evidence.
    unreadable: dict[Path, str]


def decisive(records: Iterable[Evidence]) -> Evidence | None:
    """Of several about one unit, a fault outranks all, then one that is finished, then the newest."""
    return max(
        records, key=lambda record: (record.status == "fault", record.is_finished, record.time), default=None
    )


def misses_the_project(records: Sequence[Evidence]) -> bool:
    """Whether all of one environment's tasks came to a verdict on other people's code alone."""
    return bool(records) and all(record.has_started and not record.ran_project for record in records)


def read_folder(folder: Path, unit: EvidenceUnit | None = None) -> EvidenceFolder:
    """All in it and below it, or only the files of `unit`."""
    found = EvidenceFolder({}, {})
    for file in sorted(folder.rglob(f"{unit.stem}.*.json" if unit else "[!.]*.json")):
        try:
            found.files[file] = _read(file)
        except BadInput as error:
            found.unreadable[file] = str(error)
    return found


def _read(file: Path) -> Evidence:
    try:
        data = json.loads(read_text(file, limit=_MAX_BYTES))
        if data["format"] not in range(1, FORMAT + 1):
            raise BadInput(f"{file}: is in a format that this shardgate does not read. It reads {FORMAT}.")
        if data.pop("checksum") == digest(data):
            return from_data(Evidence, data)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        pass
    raise BadInput(f"{file}: is cut short, edited or no evidence. Copy it again, or delete it.")


def save(folder: Path, evidence: Evidence) -> None:
    """Write it, and then remove what it supersedes. Raises `BadInput` if it cannot be written."""
    earlier = read_folder(folder, evidence.unit)
    data = {"format": FORMAT, "status": evidence.status, **to_data(evidence)}
    # The rest is compared, and the unit and the models were masked when they got their names.
    for name in ("results", "repeats", "notes", "bounds", "not_applicable", "signatures"):
        data[name] = masked_data(data[name], keep=["model"])
    checksum = digest(data)
    file = folder / f"{evidence.unit.stem}.{evidence.runner}.{checksum[:8]}.json"
    with contextlib.suppress(OSError):  # Writing says what is wrong.
        folder.mkdir(parents=True, exist_ok=True)
    write_atomic(file, json.dumps({**data, "checksum": checksum}, indent=1) + "\n")
    superseded = {path for path, old in earlier.files.items() if _supersedes(evidence, old)}
    if evidence.is_finished:  # What another runner left damaged may have held a fault.
        superseded.update(path for path in earlier.unreadable if f".{evidence.runner}." in path.name)
    for path in superseded - {file}:
        with contextlib.suppress(OSError):
            path.unlink()


def _supersedes(new: Evidence, old: Evidence) -> bool:
    if old.status == "fault" and old.runner not in ("", new.runner):
        return False  # It may come from what only that machine has.
    # A run that could not finish must not take away a verdict.
    return new.is_finished or (not old.is_finished and (new.status == "fault" or old.status != "fault"))
