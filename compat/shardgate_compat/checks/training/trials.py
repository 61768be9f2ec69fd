"""The trials that the checks share."""

from __future__ import annotations

import dataclasses

from shardgate_compat.checks.bench import Bench
from shardgate_compat.subjects.recipe import STEPS, own_recipe, probe_recipe
from shardgate_compat.subjects.trial import Calls, Trial, backend_of

_CALLS: dict[Calls, str] = {
    "boundaries": "called as accelerate calls it",
    "prescaled": "called as Trainer calls it",
}


def first_probe(bench: Bench) -> Trial:
    """The config as written. Three steps, because some faults start at the second, or after an idle layer."""
    # Trainer's promise for ragged counts is a separate one, and is checked apart.
    ragged = not bench.subject.token_mean or bench.specimen.task.given
    variant = "equal label counts" if not ragged and bench.specimen.task.per_token else "as written"
    return Trial(bench.job, bench.plan.directory, variant, probe_recipe(), steps=3, ragged=ragged)


def label_probes(bench: Bench) -> list[Trial]:
    first = first_probe(bench)
    if first.ragged or not bench.specimen.task.per_token:
        return [first]
    return [first, dataclasses.replace(first, variant="ragged label counts", ragged=True)]


def all_probes(bench: Bench) -> list[Trial]:
    first = first_probe(bench)
    probes = label_probes(bench)
    short = dataclasses.replace(first, steps=2)
    if bench.subject.engine and bench.job.setup.accumulate > 1:
        probes += [
            dataclasses.replace(short, variant=variant, calls=calls) for calls, variant in _CALLS.items()
        ]
    if first.backend == "deepspeed" or bench.subject.takes_bucket:
        probes += [
            dataclasses.replace(
                short, variant=f"bucket of {sizes['reduce_bucket_size']} elements", thresholds=sizes
            )
            for sizes in _thresholds(first)
        ]
    return probes


def own_training(bench: Bench) -> Trial:
    """The config's own optimizer, clipping and schedule."""
    job, subject = bench.job, bench.subject
    config = job.setup.deepspeed if backend_of(job) == "deepspeed" else {}
    scheduled = subject.is_trainer or not (subject.engine or "optimizer" in config)
    trainer = job.setup.trainer if subject.is_trainer else None
    recipe = own_recipe(config, trainer, "linear" if scheduled else "constant")
    return dataclasses.replace(first_probe(bench), variant=f"with {recipe.title}", recipe=recipe, steps=STEPS)


def _thresholds(trial: Trial) -> list[dict[str, int]]:
    """Sizes on and beside the model's own boundaries: a bucket of 5e8 never fills on a miniature.

    The boundary is the size of a middling matrix. That one fills a bucket exactly, in whatever order the
    gradients come; larger tensors overflow it, and smaller ones share it.
    """
    sizes = sorted(p.numel() for p in trial.specimen.template.parameters() if p.requires_grad and p.dim() > 1)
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
