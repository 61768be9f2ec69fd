"""Runs the job of a user's own command, and labels its verdicts."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardgate_compat.libraries import LIBRARIES
from shardgate_compat.protocol import Event, Job, Judged, Plan, Progress, Result, Skipped
from shardgate_compat.protocol.catalog import COMMAND, DRIFT
from shardgate_compat.protocol.imports import footprint
from shardgate_compat.protocol.verdict import Verdict
from shardgate_compat.protocol.wording import counted
from shardgate_compat.worker.reads import command_reads

_PRELOADS = {name: behind for library in LIBRARIES for name, behind in library.preloads.items()}
_PRECISIONS = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}


def preload_command(job: Job, plan: Plan) -> list[str]:
    """Imports what the script will, and returns what a rank must import. A failure is left to the script."""
    found = footprint(job.command, plan.directory)
    names = [
        name
        for name in ("torch", *found.imports)
        if name.partition(".")[0] in set(_PRELOADS) - set(found.local)
    ]
    packages = dict.fromkeys(name.partition(".")[0] for name in names)
    ours = ["shardgate_compat.run.early"] * (job.device == "cpu") + ["shardgate_compat.run.preloaded"]
    for name in (*ours, *names, *(name for package in packages for name in _PRELOADS[package])):
        parent, _, last = name.rpartition(".")
        with contextlib.suppress(Exception):
            if not (parent and hasattr(importlib.import_module(parent), last)):
                importlib.import_module(name)
    return ours


def command_versions() -> dict[str, str]:
    names = [name for library in LIBRARIES for name in library.versioned]
    return {name: sys.modules[name].__version__ for name in names if name in sys.modules}


def run_command(index: int, job: Job, plan: Plan, launcher: Any) -> Iterator[Event]:
    from shardgate_compat.checks.command.case import CommandCase
    from shardgate_compat.checks.command.judging import judge
    from shardgate_compat.checks.command.second_opinion import SecondOpinion
    from shardgate_compat.run.runs import Runs

    with tempfile.TemporaryDirectory(dir=launcher.root, ignore_cleanup_errors=True) as scratch:
        yield Progress(index, "running the command")
        case = CommandCase(Runs(job, plan, launcher, Path(scratch)))
        second = SecondOpinion(case, plan)
        wider_too = any(other.command == job.command and other.world > 1 for other in plan.jobs)
        for check in job.checks:
            yield Progress(index, check)
            verdicts, why_not = judge(case, check, wider_too=wider_too)
            verdicts = second.confirm(check, verdicts, wider_too=wider_too)
            if not verdicts:
                yield Skipped(index, check, why_not)
            for verdict in verdicts:
                yield Judged(index, _label(case, check, verdict))
        if plan.records_reads:
            yield command_reads(plan, case.runs)


def _label(case: Any, check: str, verdict: Verdict) -> Result:
    from shardgate_compat.command.events import Shim
    from shardgate_compat.command.traced import TRACED_STEPS

    job, run = case.runs.job, case.run
    world, precision, ran = len(run.ranks) or case.runs.world, "fp32", ""
    if run.steps:
        passes = run.steps[0][0].passes
        precision = _PRECISIONS.get(str(passes[0].dtype), "fp32") if passes else "fp32"
        extent = f"for {counted(len(run.steps), 'step')}"
        if check == DRIFT:
            extent = f"to compare its first {counted(min(len(run.steps), TRACED_STEPS), 'step')}"
        ran = f"{run.summary} in {precision}, {extent}"
        if len(passes) > 1:
            ran += f" of {len(passes)} micro-batches"
    return Result(
        check,
        job.subject,
        job.model,
        world,
        **vars(replace(verdict, place=case.runs.place(verdict.place) * (job.subject == COMMAND))),
        adjustments=tuple(dict.fromkeys(case.runs.adjustments)),
        shims=tuple(sorted({shim.name for shim in run.of(Shim)})),
        engagement=ran,
        traits=run.traits if run.ranks and (verdict.impact or verdict.status == "fault") else None,
        precision=precision,  # type: ignore[arg-type]
        device=job.device,
    )
