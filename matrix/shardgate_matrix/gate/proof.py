"""Which evidence counts for a requirement, and whether it is enough."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from more_itertools import map_reduce

from shardgate_compat.protocol import Result
from shardgate_compat.protocol.catalog import COMMAND, LAUNCH
from shardgate_compat.protocol.verdict import DROPPED
from shardgate_compat.protocol.wording import listed
from shardgate_matrix.check.identity import job_of, stopped
from shardgate_matrix.check.plan import make_plan
from shardgate_matrix.check.waivers import waivers_for
from shardgate_matrix.gate.policy import Policy
from shardgate_matrix.gate.verdict import Checkout, origin_of
from shardgate_matrix.matrix.cell_list import Listing
from shardgate_matrix.matrix.evidence import (
    NOT_OF_THE_PROJECT,
    Evidence,
    EvidenceUnit,
    Inputs,
    misses_the_project,
)
from shardgate_matrix.matrix.freshness import Rule
from shardgate_matrix.matrix.spec import CellSpec
from shardgate_matrix.matrix.tasks import PYTEST, Digests, needs_in, request_in, tasks_of
from shardgate_matrix.project import Project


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
    #: What has changed in this checkout since some evidence was made, given today's inputs.
    changes_since: Callable[[Inputs, Evidence], Sequence[str]] = field(
        default=lambda inputs, evidence: evidence.inputs.changes_to(inputs), compare=False
    )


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


def demands_of(project: Project, listing: Listing, digests: Digests) -> list[Demand]:
    demands: list[Demand] = []
    for spec in listing.cells:
        for task in tasks_of(project):
            inputs, runs = digests.inputs(spec, task), frozenset([(PYTEST, "", "", 0)])
            if task.request:
                plan = make_plan(request_in(task.request, spec, project, "cpu"), needs_in(spec, project)).plan
                runs = frozenset(
                    (check, job.subject, job.model, job.world) for job in plan.jobs for check in job.checks
                )
            for profile in project.profiles:
                unit = EvidenceUnit(spec.name, profile, task.name)
                demands.append(Demand(spec, unit, inputs, runs, changes_since=digests.changes_since))
    return demands


def rule_for(policy: Policy, checkout: Checkout) -> Rule:
    return Rule(
        max_age_days=policy.max_age_days,
        same_commit=policy.same_commit,
        now=checkout.now,
        commit=checkout.commit,
        dirty=checkout.dirty,
    )


def prove(demand: Demand, found: Collection[Evidence], policy: Policy, checkout: Checkout) -> Proof:
    """`found` is all that there is about the demand's unit."""
    rule = rule_for(policy, checkout)
    counting, objections, doubts = [], [], []
    for record in sorted(found, key=lambda record: record.time, reverse=True):
        changes = demand.changes_since(demand.inputs, record)
        if not (why := record.objection(rule, demand.spec, changes)):
            counting.append(record)
            continue
        objections.append(why)
        # A fault of today's code that does not count is put to rest only by a later run.
        if record.status == "fault" and not changes and (not counting or record.time == counting[0].time):
            reason = f"Evidence of a fault {why}, and no later run clears it."
            doubts.append(Gap(reason, _remedy(demand.unit, afresh=True)))
    remedy = _remedy(demand.unit)
    if not counting:
        reason = f"The evidence {objections[0]}." if objections else "There is no evidence."
        return Proof(demand, (), (Gap(reason, remedy),))
    # Results of two runs are never pieced together: one run must have got through everything.
    holes = [tuple(_holes(demand, record, remedy, policy, checkout)) for record in counting]
    gaps = holes[0] if all(holes) else ()
    return Proof(demand, tuple(counting), (*gaps, *dict.fromkeys(doubts)))


def require_the_project(proofs: Sequence[Proof]) -> Iterator[Proof]:
    """The proofs, with a gap in each cell where none of the project's own code or configs ran."""
    cells = map_reduce(proofs, lambda proof: (proof.demand.unit.cell, proof.demand.unit.profile))
    for proof in proofs:
        own = cells[proof.demand.unit.cell, proof.demand.unit.profile]
        records = [record for other in own for record in other.evidence]
        if all(other.evidence for other in own) and misses_the_project(records):
            yield replace(proof, gaps=(*proof.gaps, Gap(NOT_OF_THE_PROJECT, "")))
        else:
            yield proof


def _holes(
    demand: Demand, evidence: Evidence, remedy: str, policy: Policy, checkout: Checkout
) -> Iterator[Gap]:
    results = evidence.results
    if demand.environment not in ("", evidence.environment):
        yield Gap("The evidence is stale, from before a change to the installed packages.", remedy)
    covers = waivers_for(results, policy.waivers, origin_of(evidence), checkout.now.date())
    reasons = []
    for result, waiver in zip(results, covers, strict=True):
        if result.status not in ("pass", "fault") and not waiver and not _is_dropped(result, results):
            reasons.append(result.reason)
    for reason in dict.fromkeys(reasons):
        yield Gap(reason or "No reason was given.", f"Fix that, or take it out of [tool.shardgate]. {remedy}")
    # A command is asked for on 0 ranks where it decides their number itself.
    settled = {(result.check, *job_of(result)) for result in results}
    settled |= {(result.check, result.subject, result.model, 0) for result in results}
    idle = {(skip.check, skip.world) for skip in evidence.not_applicable}
    absent = {
        check
        for check, subject, _, world in demand.runs - settled
        if subject not in (COMMAND, LAUNCH) or (check, world) not in idle
    }
    if absent or not results:
        checks = listed(sorted(absent)) or "any check"
        yield Gap(f"The evidence lacks a result of {checks}.", remedy)


def _is_dropped(result: Result, results: Sequence[Result]) -> bool:
    """Whether a crash kept it from running. That crash blocks the release, or has a waiver."""
    crashed = {job_of(other) for other in results if stopped(other)}
    return result.cause == DROPPED and job_of(result) in crashed


def _remedy(unit: EvidenceUnit, *, afresh: bool = False) -> str:
    if unit.profile == "cpu" and not afresh:
        return "`shardgate matrix run` makes the evidence. If a runner made it, copy its file here again."
    command = shlex.join(["shardgate", "matrix", "run", "--profile", unit.profile, "--force"])
    return f"Run `{command}` on such a machine, and put its evidence in place of what is here."
