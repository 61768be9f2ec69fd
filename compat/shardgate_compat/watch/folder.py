"""The folder that a job's ranks, their judge and ``shardgate watch`` share. Imports no torch.

launch-ID/launch.json      the command. Beside it lies what the job's interpreters import.
launch-ID/run-ID           an empty file for each run that has a rank in this launch
run-ID/run.json            written by rank 0
run-ID/watching/RANK       moved to ended/ if the watching ends early, which takes no space
run-ID/steps-FIRST/RANK    one rank's events of one span
run-ID/tally.json
"""

from __future__ import annotations

import json
import re
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from shardgate_compat.protocol import BadInput, Device, Result, Skipped, from_data, to_data

#: Of every file in the folder.
FORMAT = 1
#: The checks that need only the recording.
CHECKS = ("gradients", "clipping", "optimizer", "lr", "agreement", "ownership")
#: Once this file lies beside its plan, the judge does what is left and ends.
LAST_CALL = "last-call"
#: The subject of a judge that also writes its tallies to the shared folder.
SHARES = "shares"
#: The cause of a result which says that nothing was trained. A tally has one only for its latest span.
STALLED = "stalled"
T = TypeVar("T")


@dataclass(frozen=True)
class Launched:
    #: With its secrets masked.
    command: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class About:
    world: int
    #: Rank 0's. It is the one that judges the run as it goes.
    launch: str
    device: Device
    python: str
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Tally:
    #: Where the last span that was looked at begins.
    seen: int = 0
    #: How many steps were judged, and the first and the last one of the earliest and the latest spans.
    steps: int = 0
    spans: tuple[tuple[int, ...], ...] = ()
    #: The first of each check, status and cause.
    results: tuple[Result, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    #: For each check, in how many spans it could not tell.
    gaps: dict[str, int] = field(default_factory=dict)
    #: Why no span of this run can be judged.
    declined: str = ""


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def about(self) -> About | None:
        return read_record(About, self.path / "run.json")

    def is_judged_by(self, launch: Path) -> bool:
        return (about := self.about) is not None and about.launch == launch.name

    def tally(self, own: Path | None = None) -> Tally:
        """A judge keeps one in its `own` folder too, for it may not be able to write to this one."""
        files = [self.path / "tally.json", *([own / self.path.name] if own else [])]
        return max((read_record(Tally, file) or Tally() for file in files), key=lambda tally: tally.seen)

    def span(self, first: int) -> Path:
        return self.path / f"steps-{first:09}"

    def waiting(self, tally: Tally) -> list[int]:
        """The first steps of the spans that all ranks have written and nobody has judged."""
        about, found = self.about, []
        for folder in sorted(self.path.glob("steps-*")) if about and not tally.declined else ():
            first = folder.name.removeprefix("steps-")
            if about and first.isdecimal() and int(first) > tally.seen and len(_ranks(folder)) >= about.world:
                found.append(int(first))
        return found

    @property
    def ended(self) -> dict[int, str]:
        """Why each rank that has stopped watching has."""
        folder = self.path / "ended"
        reasons = {rank: (folder / str(rank)).read_text("utf-8", "replace") for rank in _ranks(folder)}
        return {
            rank: reason or "It could write no more. Is the disk full?" for rank, reason in reasons.items()
        }

    @property
    def ranks(self) -> list[int]:
        return sorted({*_ranks(self.path / "watching"), *_ranks(self.path / "ended")})


def runs_of(launch: Path) -> list[Run]:
    return [Run(launch.parent / marker.name) for marker in sorted(launch.glob("run-*"))]


def new_name(kind: str) -> str:
    """Names sort by time."""
    return f"{kind}-{time.time_ns():020}-{uuid.uuid4().hex[:8]}"


def write_file(path: Path, content: bytes) -> None:
    """A reader sees all of it or nothing."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_record(path: Path, record: object) -> None:
    write_file(path, json.dumps({"format": FORMAT, **to_data(record)}).encode())


def read_record(kind: type[T], path: Path) -> T | None:
    """None if there is no such file yet."""
    try:
        data = json.loads(path.read_bytes())
        require_format(data["format"], path)
        return from_data(kind, data)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise BadInput(f"{path}: is no file of shardgate watch, or is damaged: {error}") from None


def require_format(version: Any, path: Path) -> None:
    if version != FORMAT:
        raise BadInput(f"{path}: has format {version}, and this shardgate reads {FORMAT}. Upgrade shardgate.")


def _ranks(folder: Path) -> list[int]:
    return sorted(int(file.name) for file in folder.glob("*") if re.fullmatch("[0-9]+", file.name))
