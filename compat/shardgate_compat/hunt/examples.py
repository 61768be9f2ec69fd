"""Runs one example: one probe of one check, where ``shardgate check`` would run all of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from shardgate_compat.checks.bench import Bench, label
from shardgate_compat.checks.engine import pipeline, pipeline_clipping
from shardgate_compat.checks.engine.scenarios import pipeline_trial
from shardgate_compat.checks.engine.scenarios.pipeline_trial import Reading
from shardgate_compat.checks.findings import Verdicts, internal_error
from shardgate_compat.checks.readings import read_probe
from shardgate_compat.checks.training import agreement, clipping, gradients, trials
from shardgate_compat.hunt.messages import Answer, Example
from shardgate_compat.hunt.script import write_script
from shardgate_compat.hunt.settings import BUCKET, value_at
from shardgate_compat.models.truth import Truth
from shardgate_compat.protocol import BadInput, Plan, Result
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.ranks import Launcher
from shardgate_compat.subjects.trial import Trial


def run_example(example: Example, plan: Plan, launcher: Launcher) -> Answer:
    job = example.job
    (check,) = job.checks
    bench = Bench(job, plan, launcher, {})
    try:
        trial, result, reading = (_pipeline if check.startswith("pipeline") else _plain)(bench, example)
        if result.status != "fault":
            return Answer(result)
        return Answer(result, write_script(trial, result, reading, plan.deadline))
    except BadInput:
        raise
    except Unchecked as unchecked:
        return Answer(label(job, check, unchecked.verdict))
    except Exception as error:
        return Answer(label(job, check, internal_error(error)))


def _plain(bench: Bench, example: Example) -> tuple[Trial, Result, Reading]:
    (check,) = example.job.checks
    clipped = check == "clipping"
    trial = clipping.probes(bench)[example.loose] if clipped else trials.first_probe(bench)
    trial = dataclasses.replace(trial, calls=example.calls)
    bucket = value_at(example.job.setup.deepspeed, BUCKET)
    if isinstance(bucket, int) and bucket <= sum(trial.specimen.trainable_sizes()) + 1:
        # From here DDP takes its bucket, and a diagnosis names it.
        trial = dataclasses.replace(trial, thresholds={"reduce_bucket_size": bucket})
    result = bench.judge(check, trial, clipping.decide if clipped else gradients.decide)
    if result.status == "fault" and not result.stacks:
        return trial, result, read_probe(bench.truth, trial, bench.observe(trial))
    # The same launch also shows whether the ranks agree.
    if (
        result.status == "pass"
        and (agreed := bench.judge("agreement", trial, agreement.decide)).status == "fault"
    ):
        result = agreed
    return trial, result, []


def _pipeline(bench: Bench, example: Example) -> tuple[Trial, Result, Reading]:
    (check,) = example.job.checks
    trial = pipeline_trial.pipeline_trial(example.job, tied=example.tied)
    decide: Callable[..., Verdicts] = pipeline.decide
    if check == "pipeline-clipping":
        limit = pipeline_clipping.typical_norm(trial) * (8 if example.loose else 1 / 8)
        trial = dataclasses.replace(trial, recipe=dataclasses.replace(trial.recipe, clip=limit))
        decide = pipeline_clipping.decide
    readings: list[Reading] = []

    def keep(truth: Truth, reading: Reading) -> Verdicts:
        readings.append(reading)
        return decide(trial, truth, reading)

    result = pipeline_trial.judge(bench, check, trial, keep)[0]
    return trial, result, readings[0] if readings and not result.stacks else []
