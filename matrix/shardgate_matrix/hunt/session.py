"""One worker that serves a whole hunt, so that the libraries are imported once."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardgate_compat.hunt.messages import ORDERS, Answer, Example, Ready
from shardgate_compat.protocol import BadInput, Plan, from_data, to_data
from shardgate_matrix.cells import Cell
from shardgate_matrix.cells.ledger import shadowing
from shardgate_matrix.cells.warden import growing_lines
from shardgate_matrix.cells.worker import ending_of, log_tail, patience_for, started


class OutOfTime(Exception):
    """The budget ended before the answer came."""


class WorkerLost(Exception):
    """The worker can give no more verdicts. The message is a sentence for the user."""


class Session:
    def __init__(
        self, cell: Cell, process: tuple[subprocess.Popen[bytes], Path, Path], orders: int, patience: float
    ) -> None:
        """`process` is what `started` yields. A worker that is silent for `patience` seconds is lost."""
        self._worker, answers, self._log = process
        self._orders, self._patience = orders, patience
        self._lines = growing_lines(answers, self._worker)
        self.ready = from_data(Ready, self._receive(None))
        if doubt := shadowing(cell, self.ready.started.versions):
            raise WorkerLost(doubt)

    def run(self, example: Example, until: float | None) -> Answer:
        """After `OutOfTime` or `WorkerLost` the session is of no more use."""
        data = json.dumps(to_data(example)).encode() + b"\n"
        return from_data(Answer, self._receive(until, data))

    def _receive(self, until: float | None, unsent: bytes = b"") -> Any:
        asked = time.monotonic()
        # A pipe takes only so much at once, and a dead worker must not block us.
        for lines in self._lines:
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[os.write(self._orders, unsent) :]
            if lines:
                data = json.loads(lines[0])
                if "refused" in data:
                    raise BadInput(data["refused"])
                return data
            if until is not None and time.monotonic() > until:
                raise OutOfTime
            if time.monotonic() - asked > self._patience:
                raise WorkerLost(f"The worker was stopped after {self._patience:.0f} s of silence.")
        last = log_tail(self._log).splitlines()[-1:]
        said = f" Its last output: {last[0].strip()[:300]}" if last else ""
        raise WorkerLost(f"The worker {ending_of(self._worker.returncode)}.{said}")


@contextlib.contextmanager
def open_session(cell: Cell, plan: Plan) -> Iterator[Session]:
    """`plan` says what to import. The worker and its ranks have ended when the block is left."""
    with started(cell, plan, "shardgate_compat.hunt.worker", pipes=[ORDERS]) as process:
        # Opened for reading too, so that this does not wait for a worker that may never get there.
        orders = os.open(process[1].with_name(ORDERS), os.O_RDWR | os.O_NONBLOCK)
        try:
            yield Session(cell, process, orders, patience_for(plan))
        finally:
            os.close(orders)
