"""What a run leaves behind: a file for each cell, profile and task, which any machine can judge.

A file's name ends with a checksum of its content. So copying the files of many runners into one folder
overwrites no verdict with another, and a file that was cut short or edited is known for what it is.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from shardgate_compat.protocol import BadInput, Result, Status, from_data, to_data
from shardgate_compat.protocol.secrets import masked_data
from shardgate_matrix.cells.cache import digest
from shardgate_matrix.check.findings import place
from shardgate_matrix.check.identity import stopped
from shardgate_matrix.check.plan import CONFIG_CHECK
from shardgate_matrix.check.report import NotApplicable, worst
from shardgate_matrix.common.files import read_text, write_atomic

__all__ = ["Bound", "Evidence", "EvidenceFolder", "EvidenceUnit", "Inputs", "decisive", "read_folder", "save"]

FORMAT = 1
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
    """Digests that a checkout alone gives. Evidence is stale if they are no longer the same."""

    #: Of the config as it was understood, the options and the cell's requirements.
    config: str
    #: Of the user's code that runs.
    code: str
    #: Of shardgate's own source.
    shardgate: str

    def changes_to(self, other: Inputs) -> list[str]:
        """What differs, in words."""
        words = {"config": "the config or the declaration", "code": "your code", "shardgate": "shardgate"}
        return [text for name, text in words.items() if getattr(self, name) != getattr(other, name)]


@dataclass(frozen=True)
class Bound:
    """What was found by running other releases after a crash."""

    #: The reason of the result that crashed.
    crash: str
    #: Such as "accelerate>=1.3.0". Empty if none was found.
    requirement: str
    explanation: str


@dataclass(frozen=True)
class Evidence:
    unit: EvidenceUnit
    inputs: Inputs
    results: tuple[Result, ...]
    #: For each result, the command that repeats it if it is a fault.
    repeats: tuple[str, ...]
    #: All that was installed, and a digest that also covers git commits and editable checkouts.
    versions: dict[str, str]
    environment: str
    python: str
    device: str
    gpus: tuple[str, ...]
    #: Empty outside git. `dirty` says that tracked files differed from it.
    commit: str
    dirty: bool
    #: When it ended, in UTC.
    time: str
    seconds: float
    notes: tuple[str, ...] = ()
    bounds: tuple[Bound, ...] = ()
    not_applicable: tuple[NotApplicable, ...] = ()

    @property
    def status(self) -> Status:
        return worst(self.results)

    @property
    def is_finished(self) -> bool:
        """Whether running it again with the same inputs could tell us no more."""
        # A config's gap stays, and so do the runs that are dropped after a crash.
        broken = {(r.subject, r.model, r.world) for r in self.results if stopped(r)}
        return bool(self.results) and not any(
            (
                r.status == "unchecked"
                and r.check != CONFIG_CHECK
                and (r.subject, r.model, r.world) not in broken
            )
            or "No space left on device" in r.stacks
            for r in self.results
        )


@dataclass(frozen=True)
class EvidenceFolder:
    files: dict[Path, Evidence]
    #: A sentence for each file that is no evidence.
    unreadable: dict[Path, str]


def decisive(records: Iterable[Evidence]) -> Evidence | None:
    """Of several about one unit, a fault outranks all, then one that is finished, then the newest."""
    return max(records, key=lambda each: (each.status == "fault", each.is_finished, each.time), default=None)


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
        if data["format"] != FORMAT:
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
    for name in ("results", "repeats", "notes", "bounds", "not_applicable"):
        data[name] = masked_data(data[name], keep=["model"])
    checksum = digest(data)
    file = folder / f"{evidence.unit.stem}.{checksum[:8]}.json"
    with contextlib.suppress(OSError):  # Writing says what is wrong.
        folder.mkdir(parents=True, exist_ok=True)
    write_atomic(file, json.dumps({**data, "checksum": checksum}, indent=1) + "\n")
    # A run that could not finish must not take away a verdict.
    superseded = (
        path
        for path, old in earlier.files.items()
        if evidence.is_finished
        or (not old.is_finished and (evidence.status == "fault" or old.status != "fault"))
    )
    for path in {*superseded, *(earlier.unreadable if evidence.is_finished else ())} - {file}:
        with contextlib.suppress(OSError):
            path.unlink()
