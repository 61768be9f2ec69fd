"""The training script for any engine with DeepSpeed's calls: DeepSpeed itself, and ours."""

from __future__ import annotations

from typing import Any

from shardgate_compat.models.specimen import loss_of
from shardgate_compat.oracle.recipe import ParameterGroup
from shardgate_compat.subjects.deepspeed_config import deepspeed_config
from shardgate_compat.subjects.recorder import Recorder
from shardgate_compat.subjects.script import declare_groups, param_groups, script_optimizer, script_schedule
from shardgate_compat.subjects.trial import Trial


def initialize(library: Any, trial: Trial, recorder: Recorder) -> tuple[Any, list[ParameterGroup]]:
    model = recorder.model.to(recorder.device)
    groups = declare_groups(model, trial)
    config = deepspeed_config(trial, recorder.adjustments)
    if trial.recipe.optimizer_in_config:
        given: dict[str, Any] = {"model_parameters": param_groups(model, groups)}
    else:
        given = {"optimizer": script_optimizer(model, groups, trial.recipe)}
    if trial.idle_group == "scheduled":
        given["lr_scheduler"] = script_schedule(given["optimizer"], trial.recipe)
    engine = library.initialize(model=model, config=config, **given)[0]
    if trial.checkpoint and trial.checkpoint.resume:
        engine.load_checkpoint(trial.checkpoint.folder)
    return engine, groups


def run_loop(engine: Any, trial: Trial, recorder: Recorder) -> None:
    for window in recorder.windows():
        for rows in window:
            last = rows is window[-1]
            loss = loss_of(engine(**recorder.feed(rows)))
            recorder.losses.append(loss.item())
            if trial.calls != "direct":
                engine.set_gradient_accumulation_boundary(last)
            if trial.calls == "prescaled":
                engine.backward(loss / len(window), scale_wrt_gas=False)
            else:
                engine.backward(loss)
            if last or trial.calls == "direct":
                engine.step()
        recorder.end_step(engine.get_global_grad_norm())
        if trial.checkpoint and trial.saves_after(recorder.done):
            engine.save_checkpoint(trial.checkpoint.folder)
