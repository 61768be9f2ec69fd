"""``shardgate check`` as one of the processes that torchrun started."""

from __future__ import annotations

import atexit
import os
import signal
from dataclasses import dataclass, replace
from typing import NoReturn

from shardgate_compat.protocol import BadInput, Status
from shardgate_compat.protocol.wording import counted
from shardgate_matrix.check.options import MAX_WORLD
from shardgate_matrix.check.request import Request
from shardgate_matrix.check.run import run_check
from shardgate_matrix.common.terminal import say

#: torchrun sends SIGKILL 30 seconds after SIGTERM.
_GRACE_SECONDS = 10


@dataclass(frozen=True)
class TorchrunRank:
    rank: int
    world: int
    nodes: int

    @property
    def note(self) -> str:
        return f"The ranks were torchrun's, on {counted(self.nodes, 'node')}."

    def adopt(self, request: Request) -> Request:
        """The request, run on torchrun's ranks."""
        if request.options.command:
            raise BadInput("A command starts its own ranks. Write: shardgate check -- torchrun ... train.py")
        if self.world > MAX_WORLD:
            raise BadInput(f"torchrun started {self.world} ranks, and the checks take up to {MAX_WORLD}.")
        if request.worlds not in ((), (self.world,)):
            raise BadInput(f"--world: torchrun started {counted(self.world, 'rank')}. Leave --world out.")
        return replace(request, worlds=(self.world,), torchrun=True)


def find_seat() -> TorchrunRank | None:
    """None if torchrun did not start this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    try:
        return TorchrunRank(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE")))
    except (KeyError, ValueError):
        raise BadInput("TORCHELASTIC_RUN_ID is set, but not torchrun's other variables. Unset it.") from None


def run_quietly(request: Request, seat: TorchrunRank) -> Status:
    """For a rank other than 0. It says one line, since it alone may know why its host could not take part."""
    report = run_check(request, lambda _: None)
    reason = next((result.reason for result in report.results if result.status == report.status), "")
    say(f"Rank {seat.rank}: {report.status.upper()}. {reason}")
    return report.status


def delay_termination() -> None:
    """Once one process exits with a verdict other than 0, torchrun stops the rest. Let them give theirs."""

    def leave(*_: object) -> NoReturn:
        raise SystemExit(128 + signal.SIGTERM)

    def leave_soon(*_: object) -> None:
        signal.signal(signal.SIGALRM, leave)
        signal.alarm(_GRACE_SECONDS)

    signal.signal(signal.SIGTERM, leave_soon)
    # Python drops its handlers as it shuts down, which is just when the signal tends to come.
    atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)
