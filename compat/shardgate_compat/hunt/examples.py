"""Runs one example: one run of one check, where ``shardgate check`` would run all of them."""

from __future__ import annotations

import dataclasses

from shardgate_compat.checks.bench import Bench, label
from shardgate_compat.checks.configs import table, trials
from shardgate_compat.checks.engine import pipeline, pipeline_clipping
from shardgate_compat.checks.engine.scenarios import pipeline_steps
from shardgate_compat.checks.engine.scenarios.pipeline_trial import PipelineTrial, pipeline_trial
from shardgate_compat.checks.expected.case import ComparedStep
from shardgate_compat.checks.findings import Verdicts, internal_error
from shardgate_compat.hunt.messages import Answer, Example
from shardgate_compat.hunt.script import write_script
from shardgate_compat.hunt.settings import BUCKET, value_at
from shardgate_compat.protocol import BadInput, Plan, Result
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.ranks import Launcher
from shardgate_compat.templates.trial import Trial


def run_example(example: Example, plan: Plan, launcher: Launcher) -> Answer:
    job = example.job
    (check,) = job.checks
    bench = Bench(job, plan, launcher, {})
    try:
        trial, result, steps = (_pipeline if check.startswith("pipeline") else _plain)(bench, example)
        if result.status != "fault":
            return Answer(result)
        return Answer(result, write_script(trial, result, steps, plan.deadline))
    except BadInput:
        raise
    except Unchecked as unchecked:
        return Answer(label(job, check, unchecked.verdict))
    except Exception as error:
        return Answer(label(job, check, internal_error(error)))


def _plain(bench: Bench, example: Example) -> tuple[Trial, Result, list[ComparedStep]]:
    (check,) = example.job.checks
    trial = list(trials.clipping(bench))[example.loose] if check == "clipping" else trials.plain(bench)
    trial = dataclasses.replace(trial, calls=example.calls)
    bucket = value_at(example.job.setup.deepspeed, BUCKET)
    if isinstance(bucket, int) and bucket <= sum(trial.specimen.trainable_sizes()) + 1:
        # From here DDP takes its bucket, and a diagnosis names it.
        trial = dataclasses.replace(trial, thresholds={"reduce_bucket_size": bucket})
    result = table.judge(bench, check, trial)[0]
    if result.status == "fault" and not result.stacks:
        return trial, result, bench.observe(trial).steps
    # The same launch also shows whether the ranks agree.
    if result.status == "pass" and (agreed := table.judge(bench, "agreement", trial)[0]).status == "fault":
        result = agreed
    return trial, result, []


def _pipeline(bench: Bench, example: Example) -> tuple[Trial, Result, list[ComparedStep]]:
    (check,) = example.job.checks
    trial = pipeline_trial(example.job, tied=example.tied)
    decide: pipeline_steps.Decide = pipeline.decide
    if check == "pipeline-clipping":
        trial = pipeline_clipping.limited(trial, 8 if example.loose else 1 / 8)
        decide = pipeline_clipping.decide
    runs: list[list[ComparedStep]] = []

    def keep(trial: PipelineTrial, steps: list[ComparedStep], losses: list[float]) -> Verdicts:
        runs.append(steps)
        return decide(trial, steps, losses)

    result = pipeline_steps.judge(bench, check, trial, keep)[0]
    return trial, result, runs[0] if runs and not result.stacks else []
