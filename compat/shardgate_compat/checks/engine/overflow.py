"""A step that overflows in fp16 is skipped on every rank, and the loss scale backs off and grows again."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine.scenarios import dictated, engines
from shardgate_compat.checks.engine.scenarios.dictated import Update
from shardgate_compat.protocol import Adjustment, Job, Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.run.trials import require_shared

_POWER, _WINDOW, _HYSTERESIS = 6, 3, 2
_HUGE = 1e7
_FIX = "Train in bf16, which needs no loss scale."
#: By step from 0: the rank, micro-batch and element that are spoilt, with what. Only one shard sees each.
_SPOILT = {1: ((-1, -1, 0), _HUGE), 3: ((0, 0, -1), -_HUGE), 4: ((-1, 1, 50), math.nan)}
#: Releases differ by one step in where a window ends, and one more step shows the new scale.
_STEPS = max(_SPOILT) + 1 + _WINDOW + 2
#: Unlike Adam it shows a wrong scale, and its momentum shows a skipped step that was not quite skipped.
_SGD = partial(torch.optim.SGD, lr=2.0**-6, momentum=0.5)
_SCALING = Adjustment(
    "fp16",
    "changed",
    f"for overflows, a dynamic loss scale from {2**_POWER} with a window of {_WINDOW} steps",
)


def check(bench: Bench) -> Iterator[Result]:
    bench = bench.with_setup(precision="fp16")
    config, gradients = _config(bench.job), dictated.exact_gradients(bench.job, _STEPS)
    for step, (place, value) in _SPOILT.items():
        gradients[step][place] = value
    run = partial(bench.scenario_all, "overflow", adjustments=(_SCALING,))
    skipping = run("skipping", dictated.train, config, _SGD, gradients, decide=partial(_decide, gradients))
    yield from (engines.with_fix(result, _FIX) for result in skipping)
    with tempfile.TemporaryDirectory() as folder:
        resuming = run("resuming", _resume, config, gradients, folder, decide=_resumed)
    yield from (engines.with_fix(result, _FIX) for result in resuming)


def _config(job: Job) -> dict[str, Any]:
    scaling = {"initial_scale_power": _POWER, "loss_scale_window": _WINDOW, "hysteresis": _HYSTERESIS}
    rates = {"warmup_min_lr": 2.0**-7, "warmup_max_lr": 2.0**-5, "warmup_num_steps": 2 * _STEPS}
    return dictated.config_for(
        job,
        fp16={"enabled": True, "loss_scale": 0, **scaling},
        scheduler={"type": "WarmupLR", "params": rates},
    )


def _decide(gradients: Tensor, ranks: list[list[Update]]) -> Iterator[Verdict]:
    replay = dictated.Replay(_SGD, ranks[0][0].primed)
    for index, steps in enumerate(zip(*ranks, strict=True)):
        if len(scales := {step.loss_scale for step in steps}) > 1:
            reason = f"At step {index + 1} the ranks have different loss scales: {sorted(scales)}."
            yield Verdict("fault", reason, "loss-scale")
            return
        if index not in _SPOILT:
            what = f"Step {index + 1} did not overflow, at a loss scale of {steps[0].loss_scale:g}"
            yield replay.compare(gradients[index], steps, what, "update")
            continue
        (rank, _, _), value = _SPOILT[index]
        how = "was NaN" if math.isnan(value) else "overflowed"
        what = f"At step {index + 1}, one element of rank {rank % len(ranks)}'s gradient {how}"
        if moved := max(int((step.after != step.before).sum()) for step in steps):
            reason = f"{what}, and the step was not skipped: {moved} of {len(steps[0].after)} weights moved."
            yield Verdict("fault", reason, "not-skipped")
            return  # The weights are spoilt, so later steps show nothing.
        if any(step.next_lr != step.lr for step in steps):
            yield Verdict("fault", f"{what}. The step was skipped, and yet the schedule advanced.", "lr")
    if reason := _wrong_scale([step.loss_scale for step in ranks[0]]):
        yield Verdict("fault", reason, "loss-scale")


def _wrong_scale(scales: list[float]) -> str:
    """What every release promises. They differ in the rest, such as whether stage 0 has hysteresis."""
    if scales[0] != 2**_POWER:
        return f"The loss scale starts at {scales[0]:g}, and the config says {2**_POWER}."
    clean = overflows = 0
    for index, scale in enumerate(scales[:-1]):
        clean, overflows = (0, overflows + 1) if index in _SPOILT else (clean + 1, 0)
        factor = scales[index + 1] / scale
        allowed = (1, 0.5) if overflows else (1, 2) if clean >= _WINDOW else (1,)
        if factor not in allowed:
            after = "an overflow" if overflows else f"clean step {clean} of a window of {_WINDOW}"
            return f"The loss scale went from {scale:g} to {scales[index + 1]:g} after {after}."
        if overflows == _HYSTERESIS and scales[index + 1] >= scales[index + 1 - overflows]:
            return f"The loss scale stayed at {scale:g} after {overflows} overflows in a row."
    if scales[-1] <= scales[max(_SPOILT) + 1]:
        return (
            f"The loss scale stayed at {scales[-1]:g} after {clean} clean steps, with a window of {_WINDOW}."
        )
    return ""


def _resume(job: Job, config: dict[str, Any], gradients: Tensor, folder: str) -> tuple[float, float]:
    """The loss scale of the step after a checkpoint, in the run that saved it and in one that loads it."""
    require_shared(folder, job.device)
    unbroken = dictated.Training(job, config, _SGD)
    for each in gradients[: max(_SPOILT) + 1]:
        unbroken.step(each)
    unbroken.engine.save_checkpoint(folder)
    going_on = unbroken.step(gradients[-1])
    resumed = dictated.Training(job, config, _SGD)
    resumed.engine.load_checkpoint(folder)
    return going_on.loss_scale, resumed.step(gradients[-1]).loss_scale


def _resumed(ranks: list[tuple[float, float]]) -> Verdict:
    for rank, (saved, loaded) in enumerate(ranks):
        if saved != loaded:
            reason = f"Rank {rank} was saved at a loss scale of {saved:g}, and resumed at {loaded:g}."
            return Verdict("fault", reason, "resume-loss-scale")
    if ranks[0][0] == 2**_POWER:
        raise Unchecked("The loss scale never moved, so nothing shows whether a checkpoint keeps it.")
    return Verdict("pass", error=0.0, tolerance=0.0)
