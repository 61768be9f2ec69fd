"""Which evidence counts for a requirement, and whether it is enough."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from packaging.specifiers import SpecifierSet

from shardgate_compat.protocol import Result
from shardgate_compat.protocol.catalog import COMMAND, LAUNCH
from shardgate_compat.protocol.verdict import DROPPED
from shardgate_matrix.cells.interpreters import is_version
from shardgate_matrix.check.identity import stopped
from shardgate_matrix.check.plan import make_plan
from shardgate_matrix.check.waivers import waivers_for
from shardgate_matrix.common.wording import counted, listed
from shardgate_matrix.gate.policy import Policy
from shardgate_matrix.gate.verdict import Checkout, origin_of
from shardgate_matrix.matrix.cell_list import Listing
from shardgate_matrix.matrix.evidence import Evidence, EvidenceUnit, Inputs
from shardgate_matrix.matrix.machine import mismatch
from shardgate_matrix.matrix.spec import CellSpec
from shardgate_matrix.matrix.tasks import PYTEST, Digests, needs_in, request_in, tasks_of
from shardgate_matrix.project import Project
from shardgate_matrix.project.choices import is_release

#: Runners' clocks differ.
_CLOCK_SLACK = timedelta(days=1)


@dataclass(frozen=True)
class Demand:
    """One task in one cell on one profile. The declaration alone makes these, never the evidence."""

    spec: CellSpec
    unit: EvidenceUnit
    inputs: Inputs
    #: The check, subject, model and world size of each result that there must be.
    runs: frozenset[tuple[str, str, str, int]]
    #: Its digest, if the cell has just been run here. Otherwise any will do.
    environment: str = ""


@dataclass(frozen=True)
class Gap:
    reason: str
    remedy: str


@dataclass(frozen=True)
class Proof:
    demand: Demand
    #: Every fault in any of these counts.
    evidence: tuple[Evidence, ...]
    #: Empty if one of them has a verdict on all that was asked.
    gaps: tuple[Gap, ...]


def demands_of(project: Project, listing: Listing) -> list[Demand]:
    digests = Digests(project)
    demands: list[Demand] = []
    for spec in listing.cells:
        for task in tasks_of(project):
            inputs, runs = digests.inputs(spec, task), frozenset([(PYTEST, "", "", 0)])
            if task.request:
                plan = make_plan(request_in(task.request, spec, project, "cpu"), needs_in(spec, project)).plan
                runs = frozenset(
                    (c, job.subject, job.model, job.world) for job in plan.jobs for c in job.checks
                )
            demands += (
                Demand(spec, EvidenceUnit(spec.name, name, task.name), inputs, runs)
                for name in project.profiles
            )
    return demands


def prove(demand: Demand, found: Collection[Evidence], policy: Policy, checkout: Checkout) -> Proof:
    """`found` is all that there is about the demand's unit."""
    newest_first = sorted(found, key=lambda each: each.time, reverse=True)
    objections = [(each, objection(demand, each, policy, checkout)) for each in newest_first]
    counting = tuple(each for each, why in objections if not why)
    remedy = _remedy(demand.unit)
    # Results of two runs are never pieced together: one run must have got through everything.
    holes = [tuple(_holes(demand, each, remedy, policy, checkout)) for each in counting]
    if holes:
        # A fault that does not count is put to rest only by a later run.
        doubts = (
            Gap(f"Evidence of a fault {why}, and no later run clears it.", _remedy(demand.unit, afresh=True))
            for each, why in objections
            if why
            and (each.status, each.inputs) == ("fault", demand.inputs)
            and each.time >= counting[0].time
        )
        return Proof(demand, counting, (*(() if () in holes else holes[0]), *dict.fromkeys(doubts)))
    why = f"The evidence {objections[0][1]}." if objections else "There is no evidence."
    return Proof(demand, (), (Gap(why, remedy),))


def objection(demand: Demand, evidence: Evidence, policy: Policy, checkout: Checkout) -> str:
    """Why it does not count, to follow "The evidence". Empty if it does."""
    if changes := evidence.inputs.changes_to(demand.inputs):
        return f"is stale, from before a change to {listed(changes)}"
    age = checkout.now - datetime.fromisoformat(evidence.time)
    if age > timedelta(policy.max_age_days):
        return f"is stale: max-age-days allows {counted(policy.max_age_days, 'day')}"
    if age < -_CLOCK_SLACK:
        return "is dated in the future, so a clock is wrong"
    if policy.same_commit and (evidence.dirty or evidence.commit != checkout.commit):
        return "is not from a clean checkout of this commit, as same-commit demands"
    # Evidence of a run that could not start has no versions or GPUs, and says itself why.
    started = any(result.status != "unchecked" for result in evidence.results)
    return _misfit(demand.spec, evidence) if started else ""


def _misfit(spec: CellSpec, evidence: Evidence) -> str:
    """Whether it is of the versions and the hardware that it is filed under."""
    profile = evidence.unit.profile
    devices = {evidence.device, *(result.device for result in evidence.results)}
    if devices != {"cpu" if profile == "cpu" else "cuda"} or (
        profile != "cpu" and mismatch(profile, evidence.gpus)
    ):
        return f"is from other hardware than {profile}"
    if is_version(spec.python) and not f"{evidence.python}.".startswith(f"{spec.python}."):
        return f"is of Python {evidence.python}"
    for name, pin in spec.pins:
        version = evidence.versions.get(name, "")
        if is_release(pin) and not (is_release(version) and SpecifierSet(f"=={pin}").contains(version, True)):
            return f"is of {name} {version}" if version else f"is of an environment without {name}"
    return ""


def _holes(
    demand: Demand, evidence: Evidence, remedy: str, policy: Policy, checkout: Checkout
) -> Iterator[Gap]:
    results = evidence.results
    if demand.environment not in ("", evidence.environment):
        yield Gap("The evidence is stale, from before a change to the installed packages.", remedy)
    covers = waivers_for(results, policy.waivers, origin_of(evidence), checkout.now.date())
    unwaived = (result for result, waiver in zip(results, covers, strict=True) if not waiver)
    reasons = (
        r.reason for r in unwaived if r.status not in ("pass", "fault") and not _is_dropped(r, results)
    )
    for reason in dict.fromkeys(reasons):
        yield Gap(reason or "No reason was given.", f"Fix that, or take it out of [tool.shardgate]. {remedy}")
    # A command is asked for on 0 ranks where it decides their number itself.
    settled = {(r.check, r.subject, r.model, world) for r in results for world in (r.world, 0)}
    idle = {(each.check, each.world) for each in evidence.not_applicable}
    absent = {
        run
        for run in demand.runs - settled
        if run[1] not in (COMMAND, LAUNCH) or (run[0], run[3]) not in idle
    }
    if absent or not results:
        checks = listed(sorted(check for check, *_ in absent)) or "any check"
        yield Gap(f"The evidence lacks a result of {checks}.", remedy)


def _is_dropped(result: Result, results: Sequence[Result]) -> bool:
    """Whether a crash kept it from running. That crash blocks the release, or has a waiver."""
    job = result.subject, result.model, result.world
    return result.cause == DROPPED and any(
        stopped(each) and (each.subject, each.model, each.world) == job for each in results
    )


def _remedy(unit: EvidenceUnit, *, afresh: bool = False) -> str:
    if unit.profile == "cpu" and not afresh:
        return "`shardgate matrix run` makes the evidence. If a runner made it, copy its file here again."
    command = shlex.join(["shardgate", "matrix", "run", "--profile", unit.profile, "--force"])
    return f"Run `{command}` on such a machine, and put its evidence in place of what is here."
