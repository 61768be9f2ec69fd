"""The runs that a config's checks ask for. Checks that ask for the same one share it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.expected.gradient import BITES, SPARES
from shardgate_compat.checks.expected.steps import typical_norm
from shardgate_compat.oracle.optimizers import true_options
from shardgate_compat.protocol import Adjustment, Job
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.templates.recipe import plain_recipe
from shardgate_compat.templates.trial import Calls, IdleGroup, Trial, own_training, with_setup

_CALLS: dict[Calls, str] = {
    "boundaries": "called as accelerate calls it",
    "prescaled": "called as Trainer calls it",
}
_LIMIT_MOVED = Adjustment(
    "gradient_clipping", "changed", "off for the gradients, then below and above the model's norm"
)
_IDLE_GROUPS: dict[IdleGroup, str] = {
    "empty": "an empty group",
    "frozen": "a frozen group, first",
    "frozen-last": "a frozen group, last",
    "scheduled": "an empty group, and a torch scheduler built before initialize",
}
_SHAPES = {
    "idle-layer": "a layer that runs on some steps only",
    "with-logits": "logits returned beside the loss",
}
_DEEPSPEED_SCHEDULES: dict[str, dict[str, Any]] = {
    "WarmupLR up to each group's rate": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.002}},
    "WarmupDecayLR": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 0.02, "warmup_type": "linear"}},
    "WarmupCosineLR": {"type": "WarmupCosineLR", "params": {"warmup_min_ratio": 0.1, "cos_min_ratio": 0.2}},
}
_TRAINER_SCHEDULES = ("linear", "cosine", "constant_with_warmup")
#: With this many samples, two orders are the same by chance once in 479 million.
_LEAST_SHUFFLED = 12


def plain(bench: Bench, job: Job | None = None, **changes: Any) -> Trial:
    """The config as written, with plain SGD. Three steps: some faults start at the second, or later."""
    trial = replace(own_training(job or bench.job, bench.plan.directory), steps=3)
    is_evened = not trial.ragged and trial.specimen.task.per_token
    trial = replace(trial, variant="equal label counts" if is_evened else "as written", recipe=plain_recipe())
    return replace(trial, **changes)


def as_written(bench: Bench) -> Iterator[Trial]:
    yield plain(bench)


def by_labels(bench: Bench) -> Iterator[Trial]:
    first = plain(bench)
    yield first
    if not first.ragged and first.specimen.task.per_token:
        yield replace(first, variant="ragged label counts", ragged=True)


def every_way(bench: Bench) -> Iterator[Trial]:
    yield from by_labels(bench)
    short = plain(bench, steps=2)
    if bench.subject.engine and bench.job.setup.accumulate > 1:
        for calls, variant in _CALLS.items():
            yield replace(short, variant=variant, calls=calls)
    if short.backend == "deepspeed" or bench.subject.takes_bucket:
        for sizes in _thresholds(short):
            yield replace(
                short, variant=f"bucket of {sizes['reduce_bucket_size']} elements", thresholds=sizes
            )


def own(bench: Bench) -> Iterator[Trial]:
    yield own_training(bench.job, bench.plan.directory)


def own_optimizer(bench: Bench) -> Iterator[Trial]:
    (trial,) = own(bench)
    true_options(trial.recipe)  # With no reference for it, there is no need to run.
    yield trial


def both_optimizers(bench: Bench) -> Iterator[Trial]:
    yield from as_written(bench)
    if "optim" not in bench.job.setup.trainer:  # Such an optimizer may regroup the parameters.
        yield from own(bench)


def clipping(bench: Bench) -> Iterator[Trial]:
    yield from biting_limit(bench)
    yield _limited(bench, SPARES, multiple=8, steps=1)


def biting_limit(bench: Bench) -> Iterator[Trial]:
    yield _limited(bench, BITES, multiple=1 / 8, steps=2)


def _limited(bench: Bench, variant: str, *, multiple: float, steps: int) -> Trial:
    trial = plain(bench, variant=variant, steps=steps)
    limit = multiple * typical_norm(bench.truth, trial)
    return replace(trial, recipe=replace(trial.recipe, clip=limit, adjustments=(_LIMIT_MOVED,)))


def short_window(bench: Bench) -> Iterator[Trial]:
    accumulate = bench.job.setup.accumulate if bench.job.setup.accumulate > 1 else 4
    shortfall = accumulate // 2
    variant = f"{accumulate - shortfall} of {accumulate} micro-batches"
    yield plain(
        bench, with_setup(bench.job, accumulate=accumulate), variant=variant, steps=2, shortfall=shortfall
    )


def first_label(bench: Bench) -> Iterator[Trial]:
    job, variant, specimen = bench.job, "first label left in", bench.specimen
    if specimen.task.given or not (specimen.task.causal and specimen.from_transformers):
        job, variant = replace(job, model="llama"), f"{variant}, on llama"
    yield plain(bench, job, variant=variant, steps=1, first_label=True)


def model_shapes(bench: Bench) -> Iterator[Trial]:
    for model, variant in _SHAPES.items():
        yield plain(bench, replace(bench.job, model=model), variant=variant)


def idle_groups(bench: Bench) -> Iterator[Trial]:
    job = replace(bench.job, model="miniature")  # It is sure to have a frozen parameter.
    for group, variant in _IDLE_GROUPS.items():
        trial = plain(bench, job, variant=variant, steps=2, idle_group=group)
        # The templates for DDP and FSDP2 always have a scheduler.
        if group != "scheduled" or trial.backend == "deepspeed":
            yield trial


def schedules(bench: Bench) -> Iterator[Trial]:
    setup = bench.job.setup
    bare = {key: value for key, value in setup.deepspeed.items() if key not in ("optimizer", "scheduler")}
    job = with_setup(bench.job, accumulate=min(2, setup.accumulate), deepspeed=bare)
    for name in _TRAINER_SCHEDULES if bench.subject.is_trainer else _DEEPSPEED_SCHEDULES:
        if bench.subject.is_trainer:
            scheduled = with_setup(job, trainer=setup.trainer | {"lr_scheduler_type": name})
        else:
            scheduled = with_setup(job, deepspeed=bare | {"scheduler": _DEEPSPEED_SCHEDULES[name]})
        yield replace(own_training(scheduled, bench.plan.directory), variant=name)


def round_robin(bench: Bench) -> Iterator[Trial]:
    """Only stages 1 and 2 reorder parameters, and only in 16 bits are the masters a copy of their own."""
    stage = min(max(plain(bench).stage, 1), 2)
    for is_on, word in ((False, "without"), (True, "with")):
        zero = {"stage": stage, "round_robin_gradients": is_on}
        job = with_setup(bench.job, precision="bf16", deepspeed={"zero_optimization": zero})
        yield plain(bench, job, variant=f"bf16, {word} round_robin_gradients", steps=1)


def own_seeds(bench: Bench) -> Iterator[Trial]:
    if bench.job.world < 2:
        raise Unchecked("One rank has no other to start like. Add --world 2.")
    yield plain(bench, variant="own seeds", steps=1, own_weights=True)


def two_epochs(bench: Bench) -> Iterator[Trial]:
    one_step = plain(bench, variant="two epochs", steps=1)
    yield replace(one_step, steps=2 * math.ceil(_LEAST_SHUFFLED / one_step.size), epochs=2)


def _thresholds(trial: Trial) -> list[dict[str, int]]:
    """Sizes on and beside the model's own boundaries: a bucket of 5e8 never fills on a miniature.

    The boundary is the size of a middling matrix. That one fills a bucket exactly, in whatever order the
    gradients come; larger tensors overflow it, and smaller ones share it.
    """
    sizes = sorted(
        weight.numel()
        for weight in trial.specimen.template.parameters()
        if weight.requires_grad and weight.dim() > 1
    )
    boundary = max(2, (sizes or trial.specimen.trainable_sizes())[max(0, len(sizes) - 1) // 2])
    if trial.backend != "deepspeed":
        return [{"reduce_bucket_size": boundary}]
    found = []
    for size in (boundary, boundary - 1, boundary + 1):
        scaled = {"reduce_bucket_size": size}
        if trial.stage in (1, 2):
            scaled["allgather_bucket_size"] = size + size % 2  # DeepSpeed demands an even one.
        if trial.stage == 3:
            scaled |= {
                "stage3_param_persistence_threshold": size if size <= boundary else 0,
                "stage3_prefetch_bucket_size": size,
                "stage3_max_live_parameters": 2 * size,
                "stage3_max_reuse_distance": 2 * size,
                "sub_group_size": 4 * size,
            }
        found.append(scaled)
    return found
