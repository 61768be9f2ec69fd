"""What the user asks of a check. It imports nothing heavy, because ``--help`` needs it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardgate_matrix.check.waivers import Waiver

MAX_WORLD = 16
MAX_ACCUMULATE = 64
MAX_SEED = 2**31 - 1
MAX_DEADLINE = 86_400


@dataclass
class TotalDeadline:
    """``--total-deadline``. All the runs of a comparison or a search share one, and builds do not count."""

    seconds: float
    used: float = 0.0

    @property
    def left(self) -> float:
        return self.seconds - self.used


@dataclass(frozen=True)
class Options:
    """The options as they were typed. An item of the first four tuples may be a list with commas."""

    config: Path | None = None
    via: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    worlds: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    accumulate: int | None = None
    precision: str | None = None
    settings: tuple[str, ...] = ()
    device: str = "cpu"
    requirements: tuple[str, ...] = ()
    lock: Path | None = None
    python: str | None = None
    seed: int = 0
    #: None leaves it to `Plan`.
    deadline: float | None = None
    total_deadline: TotalDeadline | None = None
    #: Whether warnings count as faults.
    strict: bool = False
    #: The user's own command, which is checked in place of a config, and the arguments that make it resume.
    command: tuple[str, ...] = ()
    resume: tuple[str, ...] = ()
    #: Whether a command runs also where this machine cannot protect the user's files.
    unprotected: bool = False
    #: Whether the command is the real job, under ``shardgate watch``.
    is_watched: bool = False
    #: Whether each model is wrapped in LoRA.
    lora: bool = False
    #: What ``--accept`` names, and the waivers of the project that the command was typed in.
    accept: tuple[str, ...] = ()
    waivers: tuple[Waiver, ...] = ()

    @property
    def named_checks(self) -> set[str]:
        """The words of ``--only``."""
        return {word.strip() for value in self.only for word in value.split(",")}

    @property
    def is_out_of_time(self) -> bool:
        return self.total_deadline is not None and self.total_deadline.left <= 0
