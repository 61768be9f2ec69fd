"""Decides which jobs a request comes to, given the packages that an environment has."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from shardgate_compat.protocol import Adjustment, BadInput, Job, Plan, Result, Setup
from shardgate_compat.protocol.catalog import (
    CHECKS,
    COMMAND,
    COMMAND_CHECKS,
    DRIFT,
    LAUNCH,
    MINIATURES,
    SUBJECTS,
    packages_needed,
)
from shardgate_compat.protocol.results import unchecked
from shardgate_compat.protocol.secrets import masked_command
from shardgate_compat.protocol.wording import listed
from shardgate_matrix.check.launch import drift_job, launch_jobs
from shardgate_matrix.check.needs import frameworks_in
from shardgate_matrix.check.request import CONFIG_CHECK, Request
from shardgate_matrix.check.scale import scaled_setup, worlds_of

_BACKENDS = {"ddp": "plain data parallelism", "deepspeed": "DeepSpeed", "fsdp": "FSDP"}


@dataclass(frozen=True)
class LeftOut:
    """A subject that nobody asked for and that was not run."""

    subject: str
    reason: str


@dataclass(frozen=True)
class Planned:
    plan: Plan
    left_out: tuple[LeftOut, ...]
    adjustments: tuple[Adjustment, ...]
    #: What is known to be unchecked before anything runs.
    results: tuple[Result, ...]


def needs_of(request: Request, at_hand: Collection[str]) -> tuple[str, ...]:
    """The distributions that an environment built for this request must hold.

    `at_hand` are those that are installed here or named by the user, and decide the default subjects.
    """
    if request.options.command:
        return frameworks_in(request.modules)
    jobs, _ = _jobs(request, _subjects(request, at_hand)[0])
    return tuple(dict.fromkeys(name for job in jobs for name in _needed(job)))


def make_plan(request: Request, installed: Collection[str]) -> Planned:
    if DRIFT in request.checks and not request.side:
        raise BadInput("--only: drift compares two runs. Use shardgate diff, upgrade or bisect.")
    if request.options.command:
        return _for_command(request, installed)
    subjects, left_out = _subjects(request, installed)
    jobs, adjustments = _jobs(request, subjects)
    runnable: list[Job] = []
    results: list[Result] = []
    for job in jobs:
        lacking = {name: _absent(_needed(replace(job, checks=(name,))), installed) for name in job.checks}
        for name, absent in lacking.items():
            if absent:
                results.append(unchecked(job, name, absent))
        if able := tuple(name for name in job.checks if not lacking[name]):
            runnable.append(replace(job, checks=able))
    results += _uncovered(request, subjects)
    gaps = [*request.config.gaps, *_gaps_in_subjects(request, subjects)]
    if any(job.subject == LAUNCH for job in jobs):
        adjustments += [replace(change, kind="changed") for change in request.config.for_launch]
    else:
        gaps += request.config.for_launch
    if any(SUBJECTS[name].follows_backend for name in subjects):
        gaps += request.config.accelerate_gaps
    results += [about_config(request, gap.key, f"{gap.key}: {gap.detail}") for gap in gaps]
    if not subjects and not request.subjects:
        results.append(about_config(request, "subjects", "No subject that fits the config is installed."))
    adjustments += [*_misfits(request, subjects), *request.config.adjustments, *gaps]
    return Planned(
        _plan(request, runnable), tuple(left_out), tuple(dict.fromkeys(adjustments)), tuple(results)
    )


def _for_command(request: Request, installed: Collection[str]) -> Planned:
    options = request.options
    checks = request.checks or tuple(COMMAND_CHECKS)
    if request.compares and DRIFT not in checks:
        checks += (DRIFT,)
    job = Job(
        subject=COMMAND,
        model=masked_command(options.command),
        world=0,
        checks=checks,
        device=request.device,
        seed=options.seed,
        command=options.command,
        resume=options.resume,
    )
    jobs = [replace(job, world=world) for world in request.worlds] or [job]
    if absent := _absent(["torch"], installed):
        results = tuple(unchecked(job, check, absent) for job in jobs for check in job.checks)
        return Planned(_plan(request, []), (), (), results)
    return Planned(_plan(request, jobs), (), (), ())


def _plan(request: Request, jobs: Iterable[Job]) -> Plan:
    deadline = request.options.deadline or Plan.deadline
    return Plan(
        tuple(jobs),
        str(Path.cwd()),
        deadline,
        request.torchrun,
        request.options.unprotected,
        side=request.side,
    )


def _subjects(request: Request, installed: Collection[str]) -> tuple[list[str], list[LeftOut]]:
    if request.subjects:
        return [name for name in request.subjects if name != LAUNCH], []
    config = request.config
    chosen, left_out = [], []
    for name, entry in SUBJECTS.items():
        # A model that the user named and that cannot be built is unchecked, and no reason to drop a subject.
        model = MINIATURES[0] if request.models else entry.default_model
        if config.names_backend and config.backend not in entry.fits:
            left_out.append(LeftOut(name, f"The config is for {_BACKENDS[config.backend]}."))
        elif absent := _absent(packages_needed(name, config.backend, model), installed):
            left_out.append(LeftOut(name, absent))
        else:
            chosen.append(name)
    return chosen, left_out


def _jobs(request: Request, subjects: list[str]) -> tuple[list[Job], list[Adjustment]]:
    worlds = worlds_of(request)
    scaled = {world: scaled_setup(request, world) for world in worlds}
    # Our own engine is the same on both sides, so it is compared only if there is nothing else.
    compared = [name for name in subjects if name != "reference"] or subjects
    jobs, drift_jobs = [], []
    for subject in subjects:
        for model in request.models or (SUBJECTS[subject].default_model,):
            for world, (setup, _) in scaled.items():
                job = Job(subject, model, world, (), setup, device=request.device, seed=request.options.seed)
                if checks := _checks(request, subject, setup):
                    jobs.append(replace(job, checks=checks))
                if request.compares and subject in compared and world == worlds[0]:
                    drift_jobs.append(drift_job(job))
    jobs += drift_jobs
    if LAUNCH in request.subjects or (request.config.for_launch and not request.subjects):
        jobs += launch_jobs(request)
    return jobs, [change for _, changes in scaled.values() for change in changes]


def _checks(request: Request, subject: str, setup: Setup) -> tuple[str, ...]:
    wanted = request.checks or (name for name, entry in CHECKS.items() if entry.usual(setup))
    return tuple(name for name in wanted if name != DRIFT and CHECKS[name].covers(subject))


def _uncovered(request: Request, subjects: list[str]) -> list[Result]:
    """A check that was named and that none of the subjects has. "all" means all that they do have."""
    if CHECKS.keys() <= set(request.checks) or not subjects:
        return []
    return [
        about_config(
            request, name, f"{name} is a check of {listed(CHECKS[name].subjects)}. Name one with --via."
        )
        for name in request.checks
        if name != DRIFT and not any(map(CHECKS[name].covers, subjects))
    ]


def _needed(job: Job) -> tuple[str, ...]:
    if job.subject == LAUNCH:
        return packages_needed("trainer", job.setup.backend, job.model)
    return packages_needed(job.subject, job.setup.backend, job.model, () if job.command else job.checks)


def _absent(needed: Iterable[str], installed: Collection[str]) -> str:
    missing = [name for name in needed if name not in installed]
    if not missing:
        return ""
    remedy = " ".join(f"--with {name}" for name in missing)
    return f"{listed(missing)} {'is' if len(missing) == 1 else 'are'} not installed. Add {remedy}."


def _gaps_in_subjects(request: Request, subjects: list[str]) -> list[Adjustment]:
    """What the user asked for that only a subject which is not installed could have run."""
    if request.subjects or not subjects:
        return []
    gaps = _unused_trainer_arguments(request, subjects)
    if request.config.fsdp.get("fsdp_version") == 1 and "accelerate" not in subjects:
        detail = "Version 1 runs only under accelerate, which is not installed."
        gaps.append(Adjustment("fsdp_config.fsdp_version", "not exercised", detail))
    return gaps


def _unused_trainer_arguments(request: Request, subjects: list[str]) -> list[Adjustment]:
    if any(SUBJECTS[name].is_trainer for name in subjects):
        return []
    detail = "Only the trainer subject takes it, and that did not run."
    return [Adjustment(f"trainer.{name}", "not exercised", detail) for name in request.config.trainer]


def _misfits(request: Request, subjects: list[str]) -> list[Adjustment]:
    """Where a subject does not run the config as it is written."""
    config = request.config
    changes = _unused_trainer_arguments(request, subjects)
    others = [name for name in subjects if config.backend not in SUBJECTS[name].fits]
    if on_default := [name for name in others if "deepspeed" in SUBJECTS[name].fits]:
        detail = f"{listed(on_default)} ran ZeRO stage 2, for want of a DeepSpeed config."
        changes.append(Adjustment("zero_optimization.stage", "filled in", detail))
    if others and config.backend != "ddp":
        detail = f"{listed(others)} cannot follow the config's {_BACKENDS[config.backend]} settings."
        changes.append(Adjustment("backend", "not exercised", detail))
    if config.is_hjson and any(SUBJECTS[name].follows_backend for name in subjects):
        detail = "Read as Hjson. In a real job, transformers and accelerate take only strict JSON."
        changes.append(Adjustment("syntax", "changed", detail))
    if "fsdp2" in subjects and config.fsdp.get("fsdp_version") == 1:
        changes.append(Adjustment("fsdp_config.fsdp_version", "changed", "The fsdp2 subject ran version 2."))
    return changes


def about_config(request: Request, variant: str, reason: str) -> Result:
    """Something of the request as a whole that is unchecked."""
    return Result(CONFIG_CHECK, "", "", 0, "unchecked", reason, variant=variant, device=request.device)
