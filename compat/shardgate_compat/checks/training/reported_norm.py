"""The gradient norm that is reported is the true one, before clipping."""

from __future__ import annotations

from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.readings import read_probe
from shardgate_compat.checks.training import clipping
from shardgate_compat.checks.training.gradients import trace_to_gradient
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.subjects.trial import Trial


def check(bench: Bench) -> Iterator[Result]:
    yield bench.judge("reported-norm", clipping.probes(bench)[0], _decide)


def _decide(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    passes = []
    for expected, seen in read_probe(bench.truth, trial, ranks):
        # A norm errs by no more than its vector does.
        true, tolerance = float(expected.gradient.norm()), seen.tolerance
        for rank, step in enumerate(expected.ranks):
            if step.norm is None:
                raise Unchecked(f"{trial.job.subject} reports no gradient norm with this config.")
            if not (error := abs(step.norm / true - 1)) <= tolerance:
                reason = (
                    f"At step {expected.number}, rank {rank} reports a gradient norm of {step.norm:.4g}. "
                    f"It is {true:.4g} before clipping to {trial.recipe.clip:.4g}."
                )
                fault = Verdict("fault", reason, "norm", error, tolerance, step.norm / true)
                return trace_to_gradient(bench, fault, maskable=False)
            passes.append(Verdict("pass", error=error, tolerance=tolerance))
    return max(passes, key=lambda verdict: verdict.error or 0.0)
