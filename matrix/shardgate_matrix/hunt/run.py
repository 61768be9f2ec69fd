"""Runs a hunt from start to end: the environment, the spaces, the search and the scripts."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from shardgate_compat.hunt.messages import HUNTED, Ready
from shardgate_compat.hunt.settings import STAGE, changed
from shardgate_compat.protocol import BadInput, Plan, Result, Status
from shardgate_compat.protocol.shapes import Shape
from shardgate_compat.protocol.verdict import INTERNAL
from shardgate_compat.protocol.wording import listed
from shardgate_matrix.cells import Cell, CellUnavailable
from shardgate_matrix.check.plan import Planned, make_plan
from shardgate_matrix.check.report import Report
from shardgate_matrix.check.request import Request
from shardgate_matrix.check.run import cell_for, needs_for, not_run
from shardgate_matrix.hunt.jobs import JobSpace
from shardgate_matrix.hunt.scripts import SavedScript, confirm_script, save_script
from shardgate_matrix.hunt.search import Failure, FailureGroup, Found, Search
from shardgate_matrix.hunt.session import WorkerLost, open_session
from shardgate_matrix.hunt.space import PRECISION, Case, Space

MAX_SECONDS = 86_400
#: A hang is run twice, so the deadline of ``check`` would spend four minutes on each.
DEADLINE = 30.0


@dataclass(frozen=True)
class Budget:
    seconds: float
    examples: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.seconds <= MAX_SECONDS:
            raise BadInput(f"--seconds: {self.seconds:g} is not from 1 to {MAX_SECONDS}.")
        if self.examples is not None and self.examples < 1:
            raise BadInput(f"--examples: {self.examples} is not 1 or more.")


@dataclass(frozen=True)
class Hunt:
    #: Its results are what kept the search from running, such as a package that is missing.
    report: Report
    budget: Budget
    found: Found = field(default_factory=lambda: Found((), (), 0))
    #: One for each group.
    scripts: tuple[SavedScript, ...] = ()

    @property
    def gaps(self) -> list[str]:
        """What was asked for and has no verdict."""
        reasons = [result.reason for result in self.report.results if result.status == "unchecked"]
        reasons += [self.found.lost] * bool(self.found.lost)
        results = [answer.result for answer in self.found.drawn]
        judged = [result for result in results if result.status != "unchecked"]
        if ours := sum(result.cause == INTERNAL for result in results):
            reasons.append(f"shardgate itself failed on {ours} of the examples.")
        subjects = [job.subject for job in self.report.planned.plan.jobs]
        asked = self.report.request.checks if self.report.request.options.only else ()
        blank = [name for name in subjects if all(result.subject != name for result in judged)]
        if not self.report.request.options.command:  # A job that passes has one result for all its checks.
            blank += [name for name in asked if all(result.check != name for result in judged)]
        if not self.report.results and not self.found.lost and (blank or not judged):
            reasons.append(f"No example of {listed(blank) or 'anything'} got a verdict.")
        return list(dict.fromkeys(reasons))

    @property
    def status(self) -> Status:
        if self.found.groups or any(result.status == "fault" for result in self.report.results):
            return "fault"
        return "unchecked" if self.gaps else "pass"


def run_hunt(
    request: Request, budget: Budget, folder: Path, progress: Callable[[str], None], pins: Case
) -> Hunt:
    """A `request` for a command is one from `job_request`, and `pins` are then its settings."""
    request = request if request.options.command else _narrowed(request)
    options = request.options
    # Without a model, `trainer` would load its default one.
    loading = dataclasses.replace(request, models=request.models or (Shape().name,))
    try:
        cell = cell_for(request, needs_for(loading), progress)
    except CellUnavailable as error:
        return Hunt(not_run(request, str(error)), budget)
    planned = _planned(loading, cell)
    report = Report(request, planned, planned.results, notes=cell.notes)
    if not planned.plan.jobs:
        return Hunt(report, budget)
    progress("Importing the libraries")
    try:
        with open_session(cell, planned.plan) as session:
            ready = session.ready
            search = Search(session.run, budget.seconds, progress)
            spaces = list(_spaces(request, planned.plan, ready))
            if options.command:
                spaces = [JobSpace(planned.plan.jobs[0], False, request.worlds, {}, frozenset(pins), pins)]
            found = search.hunt(spaces, options.seed, budget.examples)
    except WorkerLost as error:
        return Hunt(report, budget, Found((), (), 0, str(error)))
    except OSError as error:
        return Hunt(report, budget, Found((), (), 0, f"The temporary folder cannot be used: {error}."))
    results: tuple[Result, ...] = (*planned.results, *ready.obstacles)
    report = Report(request, planned, results, ready.started.versions, ready.started.python, cell.notes)
    scripts = tuple(_scripts(cell, report, found.groups, folder, progress))
    return Hunt(report, budget, found, scripts)


def trigger_of(failure: Failure) -> str:
    """Its knobs in words, with the stage and precision even where they are the plainest."""
    space, case = failure.space, failure.case
    always = (STAGE, PRECISION) if space.on_deepspeed else (PRECISION,)
    knobs = {knob: space.value(case, knob) for knob in always} | dict(case)
    words = (f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in knobs.items())
    return ", ".join(words)


def _narrowed(request: Request) -> Request:
    """With the checks that a hunt runs. The options keep only those that the user named."""
    hunted = tuple(HUNTED.values())
    if "all" in request.options.named_checks:
        request = dataclasses.replace(
            request, checks=(), options=dataclasses.replace(request.options, only=())
        )
    if others := [name for name in request.checks if name not in hunted]:
        raise BadInput(f"--only: a hunt does not run {listed(others)}. Choose from {listed(hunted)}.")
    return dataclasses.replace(request, checks=request.checks or hunted)


def _planned(request: Request, cell: Cell) -> Planned:
    planned = make_plan(request, cell.versions)
    # Subjects without a pipeline are no gap, unless its checks were asked for.
    results = tuple(r for r in planned.results if request.options.only or r.variant not in request.checks)
    usual = Plan.deadline if request.options.command else DEADLINE
    plan = dataclasses.replace(planned.plan, deadline=request.options.deadline or usual)
    return dataclasses.replace(planned, plan=plan, results=results)


def _spaces(request: Request, plan: Plan, ready: Ready) -> Iterator[Space]:
    options = request.options
    pinned = {setting.partition("=")[0].strip() for setting in options.settings}
    aliases = {
        PRECISION: options.precision or {"fp16.enabled", "bf16.enabled"} & pinned,
        "accumulate": options.accumulate or "gradient_accumulation_steps" in pinned,
        "micro_batch": "train_micro_batch_size_per_gpu" in pinned,
    }
    pinned |= {knob for knob, held in aliases.items() if held}
    for subject in dict.fromkeys(job.subject for job in plan.jobs):
        able = [
            (job, sizes)
            for job, sizes in zip(plan.jobs, ready.sizes, strict=True)
            if job.subject == subject and sizes
        ]
        if not able:
            continue
        job = able[0][0]
        if request.config.backend != "deepspeed":
            # `check` would fill in stage 2. Here the plainest case is the one with no sharding.
            config = changed(job.setup.deepspeed, {STAGE: 0})
            job = dataclasses.replace(job, setup=dataclasses.replace(job.setup, deepspeed=config))
        models = {each.model: sizes for each, sizes in able} if request.models else {}
        yield Space(job, options.config is not None, request.worlds, models, frozenset(pinned))


def _scripts(
    cell: Cell,
    report: Report,
    groups: tuple[FailureGroup, ...],
    folder: Path,
    progress: Callable[[str], None],
) -> Iterator[SavedScript]:
    failures = [group.smallest for group in groups]
    # All are saved before any is run, so that Ctrl-C loses none.
    paths = [
        save_script(failure, trigger_of(failure), report.versions, folder)
        if failure.answer.script.code
        else None
        for failure in failures
    ]
    for failure, path in zip(failures, paths, strict=True):
        if path is None:
            yield SavedScript(None, False, failure.answer.script.missing)
        elif report.request.options.command:
            yield SavedScript(path, True, "It is the script that was checked.")
        else:
            progress(f"Running {path}")
            yield confirm_script(cell, path, failure.answer, report.planned.plan.deadline)
