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

from shardgate_compat.hunt.messages import Answer, Example, Ready
from shardgate_compat.hunt.worker import ORDERS
from shardgate_compat.protocol import BadInput, Plan, from_data, to_data
from shardgate_matrix.cells import Cell
from shardgate_matrix.cells.ledger import shadowing
from shardgate_matrix.cells.running import IMPORT_SECONDS, ending_of, log_tail, started
from shardgate_matrix.cells.warden import growing_lines


class OutOfTime(Exception):
    """The budget ended before the answer came."""


class WorkerLost(Exception):
    """The worker can give no more verdicts. The message is a sentence for the user."""


class Session:
    def __init__(
        self, cell: Cell, worker: subprocess.Popen[bytes], answers: Path, log: Path, orders: int
    ) -> None:
        self._worker, self._log, self._orders = worker, log, orders
        self._lines = growing_lines(answers, worker)
        try:
            self.ready = from_data(Ready, self._receive(time.monotonic() + IMPORT_SECONDS))
        except OutOfTime:
            raise WorkerLost(f"The libraries were not imported after {IMPORT_SECONDS:g} s.") from None
        if doubt := shadowing(cell, self.ready.started.versions):
            raise WorkerLost(doubt)

    def run(self, example: Example, until: float) -> Answer:
        """After `OutOfTime` the session is of no more use."""
        data = json.dumps(to_data(example)).encode() + b"\n"
        return from_data(Answer, self._receive(until, data))

    def _receive(self, until: float, unsent: bytes = b"") -> Any:
        # A pipe takes only so much at once, and a dead worker must not block us.
        for lines in self._lines:
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[os.write(self._orders, unsent) :]
            if lines:
                data = json.loads(lines[0])
                if "refused" in data:
                    raise BadInput(data["refused"])
                return data
            if time.monotonic() > until:
                raise OutOfTime
        last = log_tail(self._log).splitlines()[-1:]
        said = f" Its last output: {last[0].strip()[:300]}" if last else ""
        raise WorkerLost(f"The worker {ending_of(self._worker.returncode)}.{said}")


@contextlib.contextmanager
def open_session(cell: Cell, plan: Plan) -> Iterator[Session]:
    """`plan` says what to import. The worker and its ranks have ended when the block is left."""
    with started(cell, plan, "shardgate_compat.hunt.worker", pipes=[ORDERS]) as (worker, answers, log):
        # Opened for reading too, so that this does not wait for a worker that may never get there.
        orders = os.open(answers.with_name(ORDERS), os.O_RDWR | os.O_NONBLOCK)
        try:
            yield Session(cell, worker, answers, log, orders)
        finally:
            os.close(orders)
