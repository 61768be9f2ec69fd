"""What a worker reports while it runs a plan."""

from __future__ import annotations

import json
import typing
from dataclasses import dataclass

from shardgate_compat.protocol.data import from_data, to_data
from shardgate_compat.protocol.results import Result
from shardgate_compat.protocol.secrets import masked_data


@dataclass(frozen=True)
class Started:
    """The libraries are imported. ``versions`` are those of the modules that were imported."""

    versions: dict[str, str]
    python: str


@dataclass(frozen=True)
class Progress:
    #: An index into ``Plan.jobs``.
    job: int
    doing: str


@dataclass(frozen=True)
class Judged:
    job: int
    result: Result


@dataclass(frozen=True)
class Skipped:
    """A check that does not apply to a command, as `resume` does not to one that saves nothing."""

    job: int
    check: str
    reason: str


@dataclass(frozen=True)
class Refused:
    """Bad input that only the worker can see, such as a model that its transformers does not know."""

    message: str


@dataclass(frozen=True, kw_only=True)
class Reads:
    """The user's files that the jobs touched, as absolute paths. Sent if the plan asks, once or more."""

    #: Read, executed or looked for, whether they exist or not.
    paths: tuple[str, ...] = ()
    listed: tuple[str, ...] = ()
    #: Where Python looked for the top-level `modules`.
    import_folders: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    #: Whether the kernel reported them, so that those of native code and other programs are among them.
    is_complete: bool = False

    def joined(self, other: Reads) -> Reads:
        return Reads(
            paths=tuple(sorted({*self.paths, *other.paths})),
            listed=tuple(sorted({*self.listed, *other.listed})),
            import_folders=tuple(sorted({*self.import_folders, *other.import_folders})),
            modules=tuple(sorted({*self.modules, *other.modules})),
            is_complete=self.is_complete or other.is_complete,
        )


@dataclass(frozen=True)
class Finished:
    """Every job ran. Without this event the worker died, and what has no result is unchecked."""


Event = Started | Progress | Judged | Skipped | Refused | Reads | Finished
_EVENTS: dict[str, type[Event]] = {kind.__name__: kind for kind in typing.get_args(Event)}


def encode_event(event: Event) -> str:
    data = to_data(event)
    # Only the worker knows the secrets that a launch script computed. The model is the plan's.
    if isinstance(event, Judged):
        data = masked_data(data, keep=["model"])
    return json.dumps({"event": type(event).__name__, **data}) + "\n"


def decode_event(line: str) -> Event:
    data = json.loads(line)
    return from_data(_EVENTS[data["event"]], data)
