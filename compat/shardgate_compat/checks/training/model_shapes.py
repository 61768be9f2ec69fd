"""Gradients are right for the shapes of model that have tripped libraries, whatever model was named."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.training import gradients, trials
from shardgate_compat.protocol import Result

_SHAPES = {
    "idle-layer": "a layer that runs on some steps only",
    "with-logits": "logits returned beside the loss",
}


def check(bench: Bench) -> Iterator[Result]:
    for model, variant in _SHAPES.items():
        other = bench.beside(model=model)
        trial = dataclasses.replace(trials.first_probe(other), variant=variant)
        yield other.judge("model-shapes", trial, gradients.decide)
