"""How each rank ended, and which ending caused the others."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from shardgate_compat.ranks import stacks
from shardgate_compat.ranks.folder import Folder, read_record

Kind = Literal["returned", "raised", "crashed", "hung", "stopped"]

OUTPUT_BYTES = 1 << 20  # kept of each rank's output: its start and its end
_SHOWN_LINES = 40

# What gloo, NCCL and the stores say when another rank has gone.
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|remote process exited|ncclRemoteError"
    r"|Connection was likely closed|gloo.*(Broken pipe|Connection refused|Socket (unexpectedly )?closed)",
    re.IGNORECASE,
)


def blames_peer(exception: str, traceback: str) -> bool:
    """Whether an exception, or one that led to it, only says that another rank has gone."""
    return exception != "AssertionError" and bool(_PEER_GONE.search(traceback))


@dataclass(frozen=True)
class Outcome:
    """How one rank ended.

    - `returned`: the function returned.
    - `raised`: it raised `exception`, with `message` and `traceback`.
    - `crashed`: the process ended first, with `exit_status` (0 included) or by `signal`.
    - `hung`: it was still running at the deadline.
    - `stopped`: it was still running shortly after another rank had failed.

    For the last three `traceback` is the rank's Python stack, where one could be had.
    """

    rank: int
    kind: Kind
    exception: str = ""
    message: str = ""
    traceback: str = ""
    output: str = ""
    exit_status: int | None = None
    signal: str | None = None
    exception_module: str = ""  # where the exception's class is defined

    @property
    def secondary(self) -> bool:
        """Whether this failure looks like a mere effect of another rank's going away."""
        if self.kind == "crashed":  # An error in one of gloo's own threads aborts the process.
            return self.signal == "SIGABRT" and bool(_PEER_GONE.search(self.output[-2000:]))
        if self.kind == "raised":
            return blames_peer(self.exception, self.traceback)
        return self.kind == "stopped"

    @property
    def summary(self) -> str:
        """One line, such as "rank 1 raised ValueError: no such layer"."""
        what = f"{self.kind} {self.exception}".strip()
        first_line = self.message.strip().partition("\n")[0]
        return f"rank {self.rank} {what}: {first_line}" if first_line else f"rank {self.rank} {what}"


class RanksFailed(Exception):
    """Not every rank returned. `outcomes` has one entry for each rank, and `worst` is the root cause."""

    def __init__(self, outcomes: tuple[Outcome, ...], worst: Outcome) -> None:
        super().__init__(outcomes, worst)
        self.outcomes = outcomes
        self.worst = worst

    def __str__(self) -> str:
        others = [outcome for outcome in self.outcomes if outcome.rank != self.worst.rank]
        parts = []
        for outcome in (self.worst, *others):
            lines = [outcome.summary]
            same = outcome is not self.worst and outcome.traceback == self.worst.traceback
            if outcome is not self.worst and outcome.kind == "raised" and outcome.secondary:
                lines[0] = f"rank {outcome.rank} lost its connection to another rank"
            if outcome.traceback and same:
                lines.append(f"(at the same place as rank {self.worst.rank})")
            elif outcome.traceback:
                lines.append(outcome.traceback.rstrip())
            if tail := outcome.output.splitlines()[-_SHOWN_LINES:]:
                lines += [f"Last output of rank {outcome.rank}:", *(f"  {line}" for line in tail)]
            parts.append("\n".join(lines))
        return "\n\n".join(parts)


def root_cause(earliest_first: Sequence[Outcome]) -> Outcome | None:
    """The first failure that is a rank's own, or else the first failure. None if every rank returned."""
    failures = [outcome for outcome in earliest_first if outcome.kind != "returned"]
    return min(failures, key=lambda outcome: (outcome.secondary, outcome.kind == "stopped"), default=None)


def crashed(rank: int, status: int) -> Outcome:
    """`status` is an exit status, or minus a signal."""
    if status >= 0:
        why = f"exited with status {status} without returning"
        return Outcome(rank, "crashed", message=why, exit_status=status)
    name = _signal_name(-status)
    hint = ", as when memory runs out" if name == "SIGKILL" else ""
    return Outcome(rank, "crashed", message=f"killed by {name}{hint}", signal=name)


def completed(seen: Outcome, folder: Folder) -> Outcome:
    """What the server saw of a rank, with what the rank itself left in the folder."""
    own = read_record(file) if (file := folder.raised(seen.rank)).exists() else {}
    if seen.kind != "raised":
        own = {"traceback": own.get("traceback") or stacks.as_traceback(_read_text(folder.stack(seen.rank)))}
    return replace(seen, output=_read_text(folder.output(seen.rank)), **own)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _read_text(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        if (excess := path.stat().st_size - OUTPUT_BYTES) <= 0:
            return file.read().decode(errors="replace")
        start = file.read(OUTPUT_BYTES // 2)
        file.seek(excess, 1)
        return (start + f"\n[{excess} bytes left out]\n".encode() + file.read()).decode(errors="replace")
