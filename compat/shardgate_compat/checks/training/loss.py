"""The loss that is reported is the true one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import fmean

import torch
from torch import Tensor

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.readings import ExpectedStep, allowed_runs, expectations
from shardgate_compat.checks.training import trials
from shardgate_compat.oracle.diagnosis import describe_scale
from shardgate_compat.oracle.tolerance import MARGIN
from shardgate_compat.oracle.weighting import WEIGHTINGS
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.subjects.trial import Trial


def check(bench: Bench) -> Iterator[Result]:
    for trial in trials.label_probes(bench):
        yield bench.judge("loss", trial, decide)


def decide(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    steps = expectations(bench.truth, trial, ranks)
    observed = _reported(trial, steps)
    truths = {name: _true(trial, [step.under(name) for step in steps]) for name in WEIGHTINGS}
    right = (_true(trial, run) for run in allowed_runs(trial, steps))
    true = min(right, key=lambda each: float((observed - each).norm()))
    allowed = allowed_error(steps, observed)
    size = float(true.abs().mean())
    error = float((observed - true).abs().nan_to_num(nan=math.inf).max())
    scale = float(observed.dot(true) / true.dot(true))
    figures = {"error": error / size, "tolerance": allowed / size, "scale": scale}
    if error <= allowed:
        if bench.truth.own_loss and bench.specimen.from_transformers and not bench.truth.balances:
            raise Unchecked(bench.truth.own_loss)
        return Verdict("pass", **figures)  # type: ignore[arg-type]
    worst = int((observed - true).abs().argmax())
    cause, how = "values", "wrong"
    if (observed - scale * true).abs().max() <= allowed * max(1.0, scale):
        cause, how = "scale", describe_scale(scale, trial.circumstances)
    for name, words in WEIGHTINGS.items():
        if cause == "values" and (observed - truths[name]).abs().max() <= allowed:
            cause, how = name, words
    if cause == "values" and bench.truth.balances and (factor := _balancing(steps, observed - true, allowed)):
        cause, how = (
            "balancing-loss",
            f"wrong: its balancing loss is {describe_scale(factor, trial.circumstances)}",
        )
    reason = (
        f"The loss is {how}. It reads {float(observed[worst]):.5g} where truth is {float(true[worst]):.5g}."
    )
    return Verdict("fault", reason, cause, **figures)  # type: ignore[arg-type]


def _reported(trial: Trial, steps: list[ExpectedStep]) -> Tensor:
    """Trainer logs one loss for a step. The other scripts see one for each micro-batch."""
    seen = [rank for step in steps for rank in (step.ranks[:1] if trial.subject.is_trainer else step.ranks)]
    return torch.tensor([loss for rank in seen for loss in rank.losses], dtype=torch.float64)


def _true(trial: Trial, steps: list[ExpectedStep]) -> Tensor:
    losses = [torch.tensor([e.loss for e in step.exact], dtype=torch.float64) for step in steps]
    if not trial.subject.is_trainer:
        return torch.cat(losses)
    return torch.stack([step.weights.flatten().dot(x) for step, x in zip(steps, losses, strict=True)])


def _balancing(steps: list[ExpectedStep], gap: Tensor, allowed: float) -> float | None:
    """The factor on the experts' balancing loss that explains the `gap` in each step's loss, if one does."""
    term = torch.tensor(
        [fmean(e.balancing.loss for e in step.exact if e.balancing) for step in steps]
    ).double()
    if term.shape != gap.shape:
        return None
    more = float(gap.dot(term) / term.dot(term))
    return 1 + more if (gap - more * term).abs().max() <= allowed + 0.05 * gap.abs().max() else None


def allowed_error(steps: list[ExpectedStep], observed: Tensor) -> float:
    pairs = [pair for step in steps for pair in zip(step.exact, step.rounded, strict=True)]
    measured = math.sqrt(sum((twin.loss - exact.loss) ** 2 for exact, twin in pairs) / len(pairs))
    largest = max(abs(exact.loss) for exact, _ in pairs)
    # Older releases of Trainer round what they log to four decimals.
    printed = 5e-5 if torch.equal(observed, observed.round(decimals=4)) else 0.0
    return MARGIN * max(measured, torch.finfo(pairs[0][1].dtype).eps / 2 * largest) + printed
