"""A causal model's first label, which is never predicted, is not counted either."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.training import gradients, trials
from shardgate_compat.models.tasks import LENGTH
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Verdict
from shardgate_compat.subjects.trial import Trial


def check(bench: Bench) -> Iterator[Result]:
    variant = "first label left in"
    if bench.specimen.task.given or not (bench.specimen.task.causal and bench.specimen.from_transformers):
        bench, variant = bench.beside(model="llama"), f"{variant}, on llama"
    trial = dataclasses.replace(trials.first_probe(bench), variant=variant, steps=1, first_label=True)
    yield bench.judge("first-label", trial, _decide)


def _decide(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    verdict = gradients.decide(bench, trial, ranks)
    share = (LENGTH - 1) / LENGTH
    if verdict.cause != "scale" or abs((verdict.scale or 0) - share) > 0.01:
        return gradients.trace_to_gradient(bench, verdict)
    reason = (
        f"The first label of each row is counted but never predicted: on rows of {LENGTH} tokens the "
        f"gradient is {verdict.scale:.3f} times the true one. Set that label to -100."
    )
    return dataclasses.replace(verdict, reason=reason, cause="first-label")
