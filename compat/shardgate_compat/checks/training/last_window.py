"""An epoch's short last accumulation window is trained, and weighted rightly."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from shardgate_compat.checks.advice import by_design
from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.training import gradients, samples, trials
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Verdict
from shardgate_compat.subjects.trial import Trial


def check(bench: Bench) -> Iterator[Result]:
    accumulate = bench.job.setup.accumulate if bench.job.setup.accumulate > 1 else 4
    bench = bench.beside(setup=dataclasses.replace(bench.job.setup, accumulate=accumulate))
    shortfall = accumulate // 2
    variant = f"{accumulate - shortfall} of {accumulate} micro-batches"
    trial = dataclasses.replace(trials.first_probe(bench), variant=variant, steps=2, shortfall=shortfall)
    yield from bench.judge_all("last-window", trial, _decide)


def _decide(bench: Bench, trial: Trial, ranks: Ranks) -> Iterator[Verdict]:
    fed = list(samples.decide(bench, trial, ranks))
    yield from (verdict for verdict in fed if verdict.status == "fault")
    if not any(verdict.cause == "dropped-samples" for verdict in fed):
        yield _weighted(bench, trial, ranks)


def _weighted(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    verdict = gradients.decide(bench, trial, ranks)
    if verdict.status == "pass" and trial.subject.underweights_last_window:
        share = 1 - trial.shortfall / trial.job.setup.accumulate
        reason = (
            "By design accelerate divides by the whole accumulation count in a short window too, so the "
            f"gradient of {trial.variant} is {share:.2f} times their mean."
        )
        effect = "It barely changes the model that you get: one step in each epoch has a smaller gradient."
        fix = "Make an epoch's number of micro-batches a multiple of the accumulation count."
        return by_design(verdict, "short-window", 1 - share, reason, effect, fix)
    return gradients.trace_to_gradient(bench, verdict)
