"""The optimizer holds the parameters that run, in the groups that it was given, and each one moves."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.readings import expectations
from shardgate_compat.checks.training import trials
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Verdict, some
from shardgate_compat.subjects.trial import Trial, trainer_arguments


def check(bench: Bench) -> Iterator[Result]:
    yield from bench.judge_all("ownership", trials.first_probe(bench), _moves)
    if "optim" not in trainer_arguments(bench.job):
        yield bench.judge("ownership", trials.own_training(bench), _decays)


def _moves(bench: Bench, trial: Trial, ranks: Ranks) -> Iterator[Verdict]:
    layout = bench.truth.layout
    step = expectations(bench.truth, trial, ranks)[0]
    before, after = step.ranks[0].before.running, step.ranks[0].after.running
    moved = {name for name in layout.names if not torch.equal(before[name], after[name])}
    # A gradient that is zero but for rounding, such as that of an attention key's bias, moves nothing.
    pulled = (
        layout.norms(step.gradient)
        > 4 * layout.norms(step.twin - step.gradient) + 1e-3 * step.gradient.norm()
    )
    if still := [name for name, must in zip(layout.names, pulled, strict=True) if must and name not in moved]:
        reason = f"{some(still)} ran and did not move: the optimizer does not update what the model runs."
        yield Verdict("fault", reason, "not-owned")
    parameters = bench.specimen.template.named_parameters()
    if thawed := [name for name, parameter in parameters if not parameter.requires_grad and name in moved]:
        yield Verdict("fault", f"{some(thawed)} moved, though frozen.", "frozen-moved")
    yield Verdict("pass")


def _decays(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    given = tuple(group.weight_decay for group in ranks[0].groups)
    for number, rank in enumerate(ranks):
        if (held := rank.steps[0].decays) != given:
            reason = f"Rank {number} has weight decays of {list(held)}, and was given {list(given)}."
            return Verdict("fault", reason, "groups")
    return Verdict("pass")
