"""Asks one check about a command, and holds its answer to what a verdict means."""

from __future__ import annotations

import importlib
from collections.abc import Iterator

from shardgate_compat.checks.command.case import Case, CommandCase, NotApplicable
from shardgate_compat.checks.findings import collect, distinct
from shardgate_compat.observe.events import Exchange
from shardgate_compat.patches import Patch
from shardgate_compat.protocol.verdict import Verdict
from shardgate_compat.protocol.wording import counted

#: The checks whose faults may show only between ranks.
_BETWEEN_RANKS = ("gradients", "agreement", "samples")
#: The checks that hold step by step, and need no more of the run.
_OF_EACH_STEP = ("gradients", "loss", "clipping", "optimizer", "lr", "agreement", "ownership", "targets")
#: The checks that need neither a whole model nor its whole gradient.
_OF_ANY_SPLIT = (
    "optimizer",
    "lr",
    "agreement",
    "ownership",
    "samples",
    "shuffling",
    "randomness",
    "modes",
    "resume",
)
#: Nor do these, unless a framework runs the loop.
_OF_A_SPLIT_LOOP = ("loss", "last-window")
_OWN_SPLIT = (
    "This check needs the whole model, and the ranks split it by collectives of the script's own, which "
    "shardgate cannot turn off. To run the check, set the script's model-parallel size to 1."
)
_ONE_RANK = Verdict(
    "unchecked", "The job is for several ranks, and ran on one. Pass --world 2.", cause="one-rank"
)


def judge(case: Case, check: str, *, wider_too: bool) -> tuple[list[Verdict], str]:
    """The verdicts, or none and why the check does not apply.

    `wider_too` says that the same command is also checked on several ranks.
    """
    run, why_not = case.run, "The job does nothing that this check is about."

    def ask() -> Iterator[Verdict]:
        nonlocal why_not
        try:
            yield from importlib.import_module(f"{__package__}.{check.replace('-', '_')}").check(case)
        except NotApplicable as reason:
            why_not = str(reason)

    lost = [patch.target for patch in run.of(Patch) if check in patch.needed_by]
    if lost and not run.failure:
        reason = f"This check watches {lost[0]}, which this release does not have. Upgrade shardgate."
        return [Verdict("unchecked", reason, cause="release")], ""
    needs_whole = check not in _OF_ANY_SPLIT and (case.framework or check not in _OF_A_SPLIT_LOOP)
    if run.is_split_by_hand and needs_whole:
        place = next((exchange.place for exchange in run.of(Exchange)), "")
        verdicts = [Verdict("unchecked", _OWN_SPLIT, "split", place=place)]
    else:
        verdicts = collect(ask) if run.steps else []
    if run.steps and check in _BETWEEN_RANKS and case.lacks_ranks and not wider_too:
        verdicts = distinct([*verdicts, _ONE_RANK])
    if run.failure and isinstance(case, CommandCase):
        return _cut_off(case, check, verdicts), ""
    return verdicts, why_not


def _cut_off(case: CommandCase, check: str, verdicts: list[Verdict]) -> list[Verdict]:
    """The steps before a crash or the deadline are judged. The last check always says that the job failed."""
    run = case.run
    failed = Verdict("unchecked", run.failure, "command", stacks=run.output, place=run.place)
    is_settled = bool(verdicts) and all(verdict.status != "unchecked" for verdict in verdicts)
    if is_settled and check in _OF_EACH_STEP and check != case.runs.job.checks[-1] and _saw_all_ranks(case):
        note = f"It is judged on the {counted(len(run.steps), 'step')} before the command failed."
        return distinct([*verdicts, Verdict("pass", notes=(note,))])
    return [*(verdict for verdict in verdicts if verdict.status == "fault"), failed]


def _saw_all_ranks(case: CommandCase) -> bool:
    return len(case.run.ranks) >= max(case.run.model.world, case.runs.world)
