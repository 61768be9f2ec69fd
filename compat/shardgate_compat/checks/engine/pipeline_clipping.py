"""A pipeline clips by the norm over all its stages, in which a tied layer counts once."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine import pipeline
from shardgate_compat.checks.engine.scenarios.pipeline_steps import judge
from shardgate_compat.checks.engine.scenarios.pipeline_trial import PipelineTrial, pipeline_trial
from shardgate_compat.checks.expected.case import ComparedStep
from shardgate_compat.checks.expected.gradient import BITES, SPARES, judge_clipping, worst_step
from shardgate_compat.checks.expected.steps import typical_norm
from shardgate_compat.models.truth import Truth
from shardgate_compat.oracle.diagnosis import fit_weights
from shardgate_compat.oracle.tolerance import Comparison
from shardgate_compat.protocol import Adjustment, Result
from shardgate_compat.protocol.verdict import Verdict

_MOVED = Adjustment("gradient_clipping", "changed", "below and above the norm of the pipeline's gradient")
#: The variant, whether layers are tied, and the limit as a multiple of the norm.
_RUNS = ((BITES, False, 1 / 8), (f"{BITES}, tied layers", True, 1 / 8), (SPARES, False, 8.0))


def check(bench: Bench) -> Iterator[Result]:
    unclipped: dict[bool, Result] = {}
    for variant, tied, multiple in _RUNS:
        trial = dataclasses.replace(limited(pipeline_trial(bench.job, tied=tied), multiple), variant=variant)
        result, *others = judge(bench, "pipeline-clipping", trial, decide)
        if result.status == "fault":
            for simpler in dict.fromkeys((tied, False)):
                unclipped[simpler] = unclipped.get(simpler) or pipeline.gradients(bench, tied=simpler)[0]
                result = pipeline.follow(result, unclipped[simpler])
        yield result
        yield from others


def limited(trial: PipelineTrial, multiple: float) -> PipelineTrial:
    """With a limit of about this multiple of the gradient's norm."""
    limit = multiple * typical_norm(Truth(trial.specimen), trial)
    recipe = dataclasses.replace(trial.recipe, clip=limit, adjustments=(*trial.recipe.adjustments, _MOVED))
    return dataclasses.replace(trial, recipe=recipe)


def decide(trial: PipelineTrial, steps: list[ComparedStep], losses: list[float]) -> Verdict:
    worst = worst_step(steps)
    verdict = judge_clipping(trial, worst)
    if verdict.cause == "clip-factor":
        return dataclasses.replace(verdict, reason=verdict.reason + _norm_used(trial, worst.seen))
    if verdict.status == "fault" and verdict.cause != "not-clipped" and _each_stage_alone(trial, worst.seen):
        norm, left = float(worst.expected.gradient.norm()), float(worst.seen.observed.norm())
        reason = (
            f"Each stage is clipped by a factor of its own. A gradient of norm {norm:.3g} under a limit of "
            f"{trial.recipe.clip:.3g} came out with a norm of {left:.3g}."
        )
        return dataclasses.replace(verdict, cause="clip-by-stage", reason=reason)
    return verdict


def _norm_used(trial: PipelineTrial, seen: Comparison) -> str:
    """Name the wrong norm that would give this factor, if just one would."""
    whole = float(seen.truth.norm())
    norms = {
        f"is that of stage {stage} alone": float(part.norm())
        for stage, part in enumerate(pipeline.by_stage(trial, seen))
    }
    if trial.tied:
        norms["counts the tied layer twice"] = math.hypot(whole, seen.layout.norms(seen.truth)[0])
    fitting = [
        words for words, norm in norms.items() if abs(seen.scale * norm / whole - 1) <= seen.noise.scale
    ]
    return f" The norm that was used {fitting[0]}." if len(fitting) == 1 else ""


def _each_stage_alone(trial: PipelineTrial, seen: Comparison) -> bool:
    parts = pipeline.by_stage(trial, seen)
    return bool(seen.observed.isfinite().all()) and seen.fits(fit_weights(parts, seen.observed) @ parts)
