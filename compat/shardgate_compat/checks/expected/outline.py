"""The run starts from the weights and the groups that it was given, and goes on to its end."""

from __future__ import annotations

from collections.abc import Iterator

from shardgate_compat.checks.expected.case import TrialCase
from shardgate_compat.libraries.deepspeed.weights import WRONG_ACCESSOR
from shardgate_compat.observe.events import Backward, Step
from shardgate_compat.observe.weights import Weights
from shardgate_compat.oracle.tolerance import distance
from shardgate_compat.protocol.verdict import Unchecked, Verdict, some


def stepped(case: TrialCase) -> Iterator[Verdict]:
    if not case.run.steps:
        raise Unchecked("The run ended without an optimizer step.")
    yield Verdict("pass")


def start(case: TrialCase) -> Iterator[Verdict]:
    given = case.truth.layout.split(case.truth.initial)
    for rank, account in enumerate(case.accounts):
        first = account.weights[0]
        if untied := first.running.keys() - given.keys():
            yield Verdict(
                "fault", f"{min(untied)} was tied to another parameter, and now is a copy.", "untied"
            )
            return
        # A master weight may have been made from the rounded one, so it is held to no more than that.
        masters = {name: first.master[name].to(weight.dtype) for name, weight in first.running.items()}
        if gaps := _gaps(first.running, given) or _gaps(masters, given):
            reason = f"Rank {rank} does not start from the weights that rank 0 built, in {some(list(gaps))}."
            yield Verdict("fault", reason, "start", error=max(gaps.values()), tolerance=0.0)
    yield Verdict("pass", error=0.0, tolerance=0.0)


def _gaps(weights: Weights, wanted: Weights) -> dict[str, float]:
    """Of those that differ at all, once `wanted` is rounded to the precision of `weights`."""
    gaps = {name: distance(weight, wanted[name].to(weight.dtype)) for name, weight in weights.items()}
    return {name: gap for name, gap in gaps.items() if gap}


def groups(case: TrialCase) -> Iterator[Verdict]:
    account = case.accounts[0]
    first, last = account.weights[0].running, account.weights[-1].running
    frozen = {name: first[name] for name in case.trial.circumstances.frozen}
    if thawed := _gaps(frozen, last):
        yield Verdict("fault", f"{some(list(thawed))} moved, though frozen.", "frozen-moved")
    for step in case.run.ranks[0].of(Step)[:1]:
        for group in account.groups:
            for name in step.options.keys() & group.names:
                if (held := step.options[name].get("weight_decay", 0)) != group.weight_decay:
                    reason = f"{name} has a weight decay of {held}, and was given {group.weight_decay}."
                    yield Verdict("fault", reason, "groups")


def all_samples(case: TrialCase) -> Iterator[Verdict]:
    """They fill whole micro-batches on every rank, so none need be dropped or repeated."""
    trial = case.trial
    trained = len(case.run.of(Backward)) * trial.job.setup.micro_batch
    if trained != trial.size:
        cause = "missed" if trained < trial.size else "repeated"
        reason = f"An epoch of {trial.size} samples trained {trained}."
        yield Verdict("fault", reason, cause, error=abs(trained / trial.size - 1), tolerance=0.0)


def accessor(case: TrialCase) -> Iterator[Verdict]:
    """Every run compares the accessor with the model's weights before it trusts it."""
    if any(WRONG_ACCESSOR in account.notes for account in case.accounts):
        reason = "Before any step, safe_get_full_fp32_param returns other values than the parameter's own."
        effect = "It does not change the model that you get, only what code that calls it reads."
        yield Verdict("fault", reason, "accessor", effect=effect)
    yield Verdict("pass")
