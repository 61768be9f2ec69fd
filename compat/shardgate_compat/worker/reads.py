"""Reports what a plan's jobs read, for evidence to rest on."""

from __future__ import annotations

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from shardgate_compat.protocol import Plan, Reads
from shardgate_compat.protocol.catalog import COMMAND
from shardgate_compat.stamp.inputs import reads_from
from shardgate_compat.stamp.reads import LOG_NAME, records_in, start_log

if TYPE_CHECKING:
    from shardgate_compat.run.runs import Runs


def start_recording() -> None:
    """Must come before the libraries are imported, since the project may be one of them."""
    start_log(_own_log())


def python_reads(plan: Plan) -> Reads:
    """Of this process and its forks."""
    return reads_from(records_in([_own_log()]), Path(plan.directory).resolve())


def command_reads(plan: Plan, runs: Runs) -> Reads:
    """The kernel sees every path. Python's logs tell a search for a module from any other listing."""
    from shardgate_compat.command.guard import shown

    logs = filter(Path.exists, [_own_log(), runs.scratch / LOG_NAME])
    records = {
        word: {shown(runs.scratch / "fs", text) for text in texts} for word, texts in records_in(logs).items()
    }
    # Python searches its path even before a log starts.
    searched = set(map(os.path.realpath, records["searched"] | records["sys.path"]))
    python = os.path.realpath(sys.executable)
    records["read"] |= runs.touched or set()
    for program, folder in runs.listed:
        if program != python or os.path.realpath(folder) not in searched:
            records["listed"].add(folder)
    # The launch that a config asks for does not speak for that config's other jobs, which no kernel watches.
    is_complete = runs.touched is not None and runs.job.subject == COMMAND
    return replace(reads_from(records, Path(plan.directory).resolve()), is_complete=is_complete)


def _own_log() -> Path:
    """The temporary folder is the worker's own."""
    return Path(tempfile.gettempdir(), LOG_NAME)
