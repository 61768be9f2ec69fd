"""shardgate's own engine."""

from __future__ import annotations

import torch.distributed as dist

import shardgate_engine
from shardgate_compat.observe.engine_weights import EngineWeights
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.subjects import engine_loop
from shardgate_compat.subjects.recorder import Recorder
from shardgate_compat.subjects.trial import Trial


def train(trial: Trial, recorder: Recorder) -> None:
    try:
        engine, groups = engine_loop.initialize(shardgate_engine, trial, recorder)
    except shardgate_engine.ConfigError as error:
        raise Unchecked(f"The reference engine does not take this config: {error}") from None
    ran_as = f"reference ZeRO-{engine.zero_optimization_stage()}"
    recorder.attach(EngineWeights(recorder.model), engine.optimizer, groups, ran_as, dist.get_world_size())
    engine_loop.run_loop(engine, trial, recorder)
