"""Proof that a subject ran as it was asked to. Libraries fall back quietly, and a fallback passes."""

from __future__ import annotations

from collections.abc import Sequence

from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.subjects.trial import Observation, Trial

#: Shards are padded, so together they may hold somewhat more than the model. Two whole copies hold twice.
_PADDING = 1.5


def prove_engagement(trial: Trial, ranks: Sequence[Observation]) -> str:
    """What was seen, in a line. Raises `Unchecked` if that is not what was asked for."""
    job, first = trial.job, ranks[0]
    name = job.subject
    if (worlds := {rank.world for rank in ranks}) != {job.world}:
        raise Unchecked(
            f"{name} saw a world of {min(worlds)}, not {job.world}: the ranks did not train together."
        )
    if not all(rank.steps for rank in ranks):
        raise Unchecked(f"{name} took no step.")
    # Some models keep a few layers in fp32 on purpose.
    seen = frozenset().union(*(rank.dtypes for rank in ranks))
    if seen and (trial.dtype not in seen or (job.setup.precision == "fp32" and len(seen) > 1)):
        dtypes = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in seen))
        raise Unchecked(f"{name} computed in {dtypes}, not in {job.setup.precision}.")
    if not seen and job.setup.precision != "fp32":
        raise Unchecked(
            f"The model has no linear or convolution layer to show that it ran in {job.setup.precision}."
        )
    if first.devices - {job.device}:
        raise Unchecked(f"{name} computed on {min(first.devices - {job.device})}, not on {job.device}.")
    proof = f"{first.ran_as} on {job.world} rank{'s' * (job.world > 1)} in {job.setup.precision}"
    if trial.stage == 0 or job.world == 1:
        return proof
    total = sum(p.numel() for p in trial.specimen.template.parameters())
    shares = {"optimizer state": [rank.optimized / sum(trial.specimen.trainable_sizes()) for rank in ranks]}
    if trial.stage == 3 and _some_must_shard(trial):
        shares["parameters"] = [rank.held / total for rank in ranks]
    for what, held in shares.items():
        if sum(held) > _PADDING and min(held) >= 1:
            raise Unchecked(f"{name} did not shard: every rank held all of the {what}.")
    return (
        proof
        + "; rank 0 held "
        + " and ".join(f"{held[0]:.0%} of the {what}" for what, held in shares.items())
    )


def _some_must_shard(trial: Trial) -> bool:
    """ZeRO-3 keeps small parameters whole, and as written that may be all of a miniature's."""
    if trial.backend != "deepspeed":
        return True
    key = "stage3_param_persistence_threshold"
    zero = trial.job.setup.deepspeed["zero_optimization"] | trial.thresholds
    threshold = zero.get(key, zero.get(key.removeprefix("stage3_"), 100_000))
    return bool(
        max(trial.specimen.trainable_sizes())
        > (10 * trial.specimen.hidden if threshold == "auto" else threshold)
    )
