"""Runs a plan in a cell, and accounts for every check in it."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import json
import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from shardgate_compat.protocol import BadInput, Event, Plan, decode_event, to_data
from shardgate_compat.protocol.proxy import PROXY_VARIABLE, ProxyFolder
from shardgate_compat.protocol.secrets import masked
from shardgate_matrix.cells.cache import default_cache
from shardgate_matrix.cells.cell import Cell, foreign_variables
from shardgate_matrix.cells.extensions import stage_extensions
from shardgate_matrix.cells.ledger import Ledger, PlanOutcome
from shardgate_matrix.cells.warden import growing_lines, guarded
from shardgate_matrix.common.scratch import scratch_folder

#: The worker enforces the plan's deadline itself, on each of the launches that lie between two events.
#: This many deadlines with no event mean that the worker is what hangs.
_SILENT_DEADLINES = 10
#: Seconds added for imports, which no deadline covers and a network disk makes slow.
IMPORT_SECONDS = 300.0
_LOG_TAIL_BYTES = 8000
#: With less free space than this beside a cell, no bytecode is written.
_ROOM_BYTES = 1 << 29

# `python -m` would put the user's directory, which may hold a torch.py, first on the path.
_START = 'import runpy\nrunpy.run_module("{module}", run_name="__main__", alter_sys=True)\n'


def run_plan(
    cell: Cell, plan: Plan, on_event: Callable[[Event], None], seconds: float = math.inf
) -> PlanOutcome:
    """Run `plan`, passing on each event as it comes. Every planned check has a result in the outcome.

    The worker is stopped after `seconds`. Raises `BadInput` if it refuses the plan.
    """
    ledger = Ledger(cell, plan, on_event)
    try:
        with started(cell, plan, "shardgate_compat.worker.main") as (worker, events, log):
            ending = _follow(worker, events, ledger, patience_for(plan), seconds)
            output = log_tail(log)
        return ledger.close(ending, output)
    except OSError as error:
        return ledger.close(f"could not use its temporary folder ({error}), and ended", "")


def patience_for(plan: Plan) -> float:
    """After how many seconds of silence a worker is taken to hang."""
    return _SILENT_DEADLINES * plan.deadline + IMPORT_SECONDS


@contextlib.contextmanager
def started(
    cell: Cell, plan: Plan, module: str, pipes: Sequence[str] = ()
) -> Iterator[tuple[subprocess.Popen[bytes], Path, Path]]:
    """Run ``python -m module PLAN EVENTS`` in the cell. Yields the process, the events file and its log.

    Named pipes called `pipes` lie beside the plan.
    """
    directory = Path(plan.directory).absolute()
    if not directory.is_dir():
        raise BadInput(f"{plan.directory} is not a folder.")
    with _scratch() as scratch, _proxy_for(plan, scratch) as proxy:
        start = _stage(cell, scratch / "path", module)
        plan_file, events, log = scratch / "plan.json", scratch / "events.jsonl", scratch / "worker.log"
        plan_file.write_text(json.dumps(to_data(dataclasses.replace(plan, directory=str(directory)))))
        events.touch()
        for pipe in pipes:
            os.mkfifo(scratch / pipe)
        with guarded(
            [cell.python, start, plan_file, events],
            variables={**_variables(cell, start.parent, scratch), **proxy, "PYTHONSAFEPATH": "1"},
            cwd=directory,
            log=log,
            scratch=scratch,
        ) as worker:
            yield worker, events, log


def run_python(
    cell: Cell, arguments: Sequence[str], *, deadline: float, variables: Mapping[str, str]
) -> tuple[int | None, str]:
    """Run the cell's Python as a worker is run. Returns its status (None if stopped) and last output."""
    with _scratch() as scratch:
        stage, log = _stage(cell, scratch / "path").parent, scratch / "output.log"
        variables = {**_variables(cell, stage, scratch), **variables}
        command = [str(cell.python), *arguments]
        with guarded(command, variables=variables, cwd=Path.cwd(), log=log, scratch=scratch) as process:
            try:
                status = process.wait(deadline)
            except subprocess.TimeoutExpired:
                status = None
        return status, log_tail(log)


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """A temporary folder. While it lasts, the cache is not pruned."""
    with default_cache().in_use(), scratch_folder() as folder:
        yield folder


@contextlib.contextmanager
def _proxy_for(plan: Plan, scratch: Path) -> Iterator[dict[str, str]]:
    """Serves the downloads of the plan's commands. Yields the variables that tell the worker so."""
    if not any(job.command for job in plan.jobs):
        yield {}
        return
    from shardgate_matrix.cells.proxy import download_proxy  # Its cryptography is slow to import.

    with download_proxy(ProxyFolder(scratch / "proxy"), default_cache().fetched):
        yield {PROXY_VARIABLE: str(scratch / "proxy")}


def _stage(cell: Cell, folder: Path, module: str = "") -> Path:
    """Put our two packages and their extensions, and nothing else, in `folder`. Returns the script."""
    folder.mkdir()
    # An environment that is used as it is may lack the one library that they need besides torch.
    lacking = [] if "packaging" in cell.versions else ["packaging"]
    for package in ("shardgate_engine", "shardgate_compat", *lacking):
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        (folder / package).symlink_to(Path(spec.origin).absolute().parent)
    stage_extensions(folder)
    script = folder / "shardgate_worker.py"
    script.write_text(_START.format(module=module))
    return script


def _variables(cell: Cell, stage: Path, scratch: Path) -> dict[str, str]:
    variables = dict(os.environ) if cell.local else foreign_variables()
    # An empty entry, which `PYTHONPATH=$PYTHONPATH:x` leaves, would mean the working directory.
    inherited = [str(Path(p).absolute()) for p in variables.get("PYTHONPATH", "").split(os.pathsep) if p]
    # Before 3.12.8, Python keeps bytecode that a full disk cut short, and the module never imports again.
    if not cell.local and cell.python.exists() and shutil.disk_usage(cell.python.parent).free < _ROOM_BYTES:
        variables["PYTHONDONTWRITEBYTECODE"] = "1"
    return {
        # Each large tensor is memory fresh from the kernel. In huge pages a step takes a third less time.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        **variables,
        "PYTHONPATH": os.pathsep.join([str(stage), *inherited]),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        # DeepSpeed looks for ninja there.
        "PATH": os.pathsep.join([str(cell.python.parent), variables.get("PATH", os.defpath)]),
        "TMPDIR": str(scratch),
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def _follow(
    worker: subprocess.Popen[bytes], events: Path, ledger: Ledger, patience: float, seconds: float
) -> str:
    """Feed the ledger until the worker is done. Returns how it ended, as the rest of a sentence."""
    heard = began = time.monotonic()
    for lines in growing_lines(events, worker):
        for line in lines:
            try:
                event = decode_event(line)
            except (AttributeError, KeyError, TypeError, ValueError):
                return "wrote an event that cannot be read"
            ledger.add(event)
            heard = time.monotonic()
        if ledger.finished:
            # Unloading torch takes a second, and nothing is to be gained by waiting for it.
            return "finished"
        if time.monotonic() - began > seconds:
            return "was stopped at the --total-deadline,"
        if time.monotonic() - heard > patience:
            return f"was stopped after {patience:.0f} s of silence"
    return ending_of(worker.returncode)


def ending_of(status: int) -> str:
    if status == 128 + signal.SIGKILL:
        return "was killed (SIGKILL), perhaps for want of memory"
    if status - 128 in list(signal.Signals):
        return f"died of {signal.Signals(status - 128).name}"
    return f"exited with status {status}"


def log_tail(log: Path) -> str:
    with log.open("rb") as file:
        # A secret is known by the name before it, which the cut must not take away.
        file.seek(max(0, log.stat().st_size - 2 * _LOG_TAIL_BYTES))
        return masked(file.read().decode(errors="replace"))[-_LOG_TAIL_BYTES:].strip()
