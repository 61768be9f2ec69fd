"""The checks that train with a config. Those of a command are asked as they are, beside what is expected."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from shardgate_compat.checks.bench import Bench, Question
from shardgate_compat.checks.command import agreement, last_window, ownership, samples, shuffling
from shardgate_compat.checks.command.case import NotApplicable
from shardgate_compat.checks.configs import trials
from shardgate_compat.checks.expected import gradient, loss, outline, rates, updates
from shardgate_compat.checks.expected.case import TrialCase
from shardgate_compat.checks.findings import distinct
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.templates.trial import Trial


@dataclass(frozen=True)
class Check:
    trials: Callable[[Bench], Iterator[Trial]]
    questions: tuple[Question, ...]
    #: Whether a cause is told once, and not for each run that shows it.
    is_summed_up: bool = False


_GRADIENT = (gradient.unclipped, updates.only_faults)
CHECKS = {
    "gradients": Check(trials.every_way, _GRADIENT),
    "loss": Check(trials.by_labels, (loss.reported,)),
    "clipping": Check(trials.clipping, (gradient.clipped,)),
    "optimizer": Check(trials.own_optimizer, (updates.as_named, gradient.of_own_run)),
    "lr": Check(trials.own, (rates.as_documented,)),
    # Every run counts: a gather bucket can garble the weights after a step whose gradient was right.
    "agreement": Check(
        trials.every_way, (outline.start, outline.stepped, agreement.check), is_summed_up=True
    ),
    "ownership": Check(trials.both_optimizers, (outline.stepped, ownership.check, outline.groups)),
    "samples": Check(trials.as_written, (samples.check, outline.all_samples)),
    "together": Check(trials.as_written, (outline.stepped,)),
    "last-window": Check(trials.short_window, (last_window.check, gradient.of_short_window)),
    "first-label": Check(trials.first_label, (gradient.with_first_label,)),
    "model-shapes": Check(trials.model_shapes, _GRADIENT),
    "groups": Check(trials.idle_groups, _GRADIENT),
    "schedules": Check(trials.schedules, (rates.as_documented,)),
    "accessor": Check(trials.round_robin, (outline.accessor,)),
    "reported-norm": Check(trials.biting_limit, (gradient.reported_norm,)),
    "broadcast": Check(trials.own_seeds, (outline.start,)),
    "shuffling": Check(trials.two_epochs, (shuffling.check,)),
}
#: A wrong gradient makes the answers to these wrong too.
_DOWNSTREAM = (
    gradient.clipped,
    gradient.of_own_run,
    gradient.of_short_window,
    gradient.with_first_label,
    gradient.reported_norm,
)


def run_check(bench: Bench, name: str) -> Iterable[Result]:
    check = CHECKS[name]
    results = (result for trial in check.trials(bench) for result in judge(bench, name, trial))
    return distinct(results) if check.is_summed_up else results


def judge(bench: Bench, name: str, trial: Trial) -> list[Result]:
    """A result for each cause that this check finds in this run, the worst first."""
    return bench.judge(name, trial, partial(_ask, bench, CHECKS[name].questions))


def _ask(bench: Bench, questions: tuple[Question, ...], case: TrialCase) -> Iterator[Verdict]:
    for question in questions:
        try:
            for verdict in question(case):
                yield _traced(bench, case, verdict, question) if question in _DOWNSTREAM else verdict
        except NotApplicable as why_not:
            if len(questions) == 1:
                raise Unchecked(str(why_not)) from None


def _traced(bench: Bench, case: TrialCase, verdict: Verdict, question: Question) -> Verdict:
    """A fault is given the gradient's cause, if the gradient is wrong in a plain run already."""
    if verdict.status != "fault" or verdict.cause == "first-label":
        return verdict
    first = bench.judge("gradients", trials.plain(bench, case.trial.job), gradient.unclipped)[0]
    if first.status != "fault":
        return verdict
    if question is not gradient.reported_norm:  # No optimizer hides a wrong number in a log.
        verdict = replace(verdict, impact=first.impact, effect=first.effect)
    return replace(
        verdict,
        cause=first.cause,
        scale=first.scale,
        starts_at=first.starts_at,
        reason=f"It follows from the gradient. {first.reason}",
    )
