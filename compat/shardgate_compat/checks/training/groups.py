"""Empty and wholly frozen parameter groups train, with a scheduler too."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.training import gradients, trials
from shardgate_compat.protocol import Result
from shardgate_compat.subjects.trial import IdleGroup

_VARIANTS: dict[IdleGroup, str] = {
    "empty": "an empty group",
    "frozen": "a frozen group, first",
    "frozen-last": "a frozen group, last",
    "scheduled": "an empty group, and a torch scheduler built before initialize",
}


def check(bench: Bench) -> Iterator[Result]:
    for group, variant in _VARIANTS.items():
        # The miniature is sure to have a frozen parameter. A bench each, so that one crash hides no other.
        other = bench.beside(model="miniature")
        trial = dataclasses.replace(trials.first_probe(other), variant=variant, steps=2, idle_group=group)
        # The scripts for DDP and FSDP2 always have a scheduler.
        if group != "scheduled" or trial.backend == "deepspeed":
            yield other.judge("groups", trial, gradients.decide)
