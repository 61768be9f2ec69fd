"""What the hooks in one of a command's processes can do: write to its journal, seed it and end it."""

from __future__ import annotations

import multiprocessing
import os
import random
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from shardgate_compat.command.events import Handover, Resize, Stopped, TooLarge, Undoable
from shardgate_compat.command.given import record_given
from shardgate_compat.command.spec import RANK_PID_VARIABLE, LauncherName, Program, RunSpec, added_variables
from shardgate_compat.observe.journal import Journal
from shardgate_compat.observe.places import users_line
from shardgate_compat.patches import Patcher, when_imported
from shardgate_compat.protocol import Adjustment
from shardgate_compat.ranks.system import flush_output

#: How long a rank that is done waits for the others, which may still be reading from it.
_WAIT_SECONDS = 20.0


class Process:
    def __init__(self, spec: RunSpec, *, is_child: bool = False) -> None:
        """`is_child` says that the command has started this interpreter, as a shell script does."""
        self.spec, self.journal = spec, Journal(spec.folder)
        self._is_child = is_child
        self._told: set[object] = set()
        #: A `Patch` in the journal is one whose target is gone.
        self.patch = Patcher(self.tell)
        #: If a shell has started this interpreter: what lets the worker run it, should it be the job.
        self.handover: Handover | None = None
        record_given(self.journal)

    def tell(self, event: object) -> None:
        if event not in self._told:
            self._told.add(event)
            self.journal.write(event)

    def has_told(self, event: object) -> bool:
        return event in self._told

    def changed(self, key: str, detail: str, kind: Any = "changed") -> None:
        self.tell(Adjustment(key, kind, detail))

    def may_change(self, change: str) -> bool:
        """Ask before a change that might break a job. If the job then fails, it is tried without."""
        if change in self.spec.fit.without:
            return False
        self.tell(Undoable(change))
        return True

    def seed(self, rank: int) -> None:
        """Runs repeat, and ranks that the script does not seed differ, as they really would."""
        number = self.spec.seed + rank
        random.seed(number)
        when_imported("numpy.random", lambda module: module.seed(number))
        when_imported("torch", lambda torch: torch.default_generator.manual_seed(number))
        if self.spec.device == "cuda":
            when_imported("torch", lambda torch: torch.cuda.manual_seed_all(number))

    def stop(self, event: Stopped | Handover | Resize | TooLarge, world: int = 1) -> NoReturn:
        """Not by an exception, which the script or a framework might catch and go on."""
        self.journal.write(event)
        (self.spec.folder / f"{os.getpid()}.done").touch()
        until = time.monotonic() + _WAIT_SECONDS
        while len(list(self.spec.folder.glob("*.done"))) < world and time.monotonic() < until:
            time.sleep(0.01)
        flush_output()
        if self._is_child:
            # If this process exited, the shell would run the lines after the job. All end with the rank.
            os.kill(int(os.environ[RANK_PID_VARIABLE]), signal.SIGKILL)
            time.sleep(_WAIT_SECONDS)
        # A loader's workers would hold open the pipe by which a parent that spawned this rank sees it end.
        for child in multiprocessing.active_children():
            child.terminate()
        os._exit(0)

    def hand_over(
        self,
        words: Sequence[object],
        ranks: int,
        *,
        variables: Mapping[str, str] = os.environ,
        launcher: LauncherName = "plain",
        directory: Path | None = None,
    ) -> NoReturn:
        """Steps in where a launcher would start these ranks."""
        folder, added = str(directory or Path.cwd()), added_variables(variables)
        self.stop(Handover(Program(tuple(map(str, words)), folder, added, ranks, launcher)))

    def decline(self, reason: str) -> NoReturn:
        self.stop(Stopped(reason, users_line()))
