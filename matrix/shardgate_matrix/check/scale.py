"""Scales a job that was written for a cluster down to one machine, and says what that changed."""

from __future__ import annotations

import copy
from typing import Any

from shardgate_compat.protocol import Adjustment, Precision, Setup
from shardgate_compat.protocol.wording import counted
from shardgate_matrix.check.request import Request
from shardgate_matrix.config.deepspeed import BATCH_KEYS, default_config

_TOTAL, _MICRO, _ACCUMULATE = BATCH_KEYS
_DEFAULT_WORLD, _DEFAULT_MICRO, _DEFAULT_ACCUMULATE = 2, 2, 4
_MOST_MICRO, _MOST_ACCUMULATE = 4, 8


def worlds_of(request: Request) -> tuple[int, ...]:
    return request.worlds or (min(request.config.batch.ranks or _DEFAULT_WORLD, _DEFAULT_WORLD),)


def scaled_setup(request: Request, world: int) -> tuple[Setup, list[Adjustment]]:
    config = request.config
    changes: list[Adjustment] = []
    if (ranks := config.batch.ranks) and ranks != world:
        detail = f"The job is written for {counted(ranks, 'rank')}, and ran on {world}."
        if request.worlds:
            changes.append(Adjustment("world size", "changed", detail))
        else:
            changes.append(Adjustment("world size", "capped", f"{detail} --world sets it."))
    precision = _precision(request, changes)
    micro, accumulate = _batch(request, world, changes)
    written = config.deepspeed if config.backend == "deepspeed" else default_config()
    deepspeed = _in_step(written, precision, micro, accumulate)
    replaced = any(gap.key == "optimizer.type" for gap in config.gaps)
    setup = Setup(
        config.backend, precision, accumulate, micro, deepspeed, config.fsdp, config.trainer, replaced
    )
    return setup, changes


def _precision(request: Request, changes: list[Adjustment]) -> Precision:
    written, asked = request.config.precision, request.precision
    if written == "auto":
        hint = "by --precision." if asked else "here. If you train in bf16 or fp16, say so with --precision."
        changes.append(Adjustment("precision", "filled in", f'"auto" is {asked or "fp32"} {hint}'))
        return asked or "fp32"
    if asked and written not in (None, asked):
        changes.append(Adjustment("precision", "changed", f"{written} became {asked} by --precision."))
    return asked or written or "fp32"


def _batch(request: Request, world: int, changes: list[Adjustment]) -> tuple[int, int]:
    batch, asked = request.config.batch, request.options.accumulate
    micro, accumulate = batch.micro, batch.accumulate
    ranks = batch.ranks or world
    if batch.total and micro and not accumulate:
        accumulate = max(1, batch.total // (micro * ranks))
    elif batch.total and not micro:
        micro = max(1, batch.total // ((accumulate or asked or _DEFAULT_ACCUMULATE) * ranks))

    def settle(key: str, value: int | None, written: bool, default: int, most: int, hint: str = "") -> int:
        if value is None:
            changes.append(Adjustment(key, "filled in", f"Left open, so {default}.{hint}"))
            return default
        origin = str(value) if written else f"{value}, from {_TOTAL} on {counted(ranks, 'rank')},"
        if value > most:
            changes.append(Adjustment(key, "capped", f"{origin} became {most}.{hint}"))
        elif not written:
            changes.append(Adjustment(key, "filled in", f"{origin.rstrip(',')}."))
        return min(value, most)

    micro = settle(_MICRO, micro, bool(batch.micro), _DEFAULT_MICRO, _MOST_MICRO)
    if asked is None:
        limits = _DEFAULT_ACCUMULATE, _MOST_ACCUMULATE
        accumulate = settle(
            _ACCUMULATE, accumulate, bool(batch.accumulate), *limits, " --accumulate sets it."
        )
    else:
        if accumulate not in (None, asked):
            changes.append(
                Adjustment(_ACCUMULATE, "changed", f"{accumulate} became {asked} by --accumulate.")
            )
        accumulate = asked
    if batch.total not in (None, total := micro * accumulate * world):
        detail = f"{batch.total} became {total}: {micro} x {accumulate} steps x {counted(world, 'rank')}."
        changes.append(Adjustment(_TOTAL, "changed", detail))
    return micro, accumulate


def _in_step(written: dict[str, Any], precision: Precision, micro: int, accumulate: int) -> dict[str, Any]:
    """A copy of a DeepSpeed config that agrees with the other fields of its `Setup`."""
    config = copy.deepcopy(written)
    config.update({_MICRO: micro, _ACCUMULATE: accumulate})
    config.pop(_TOTAL, None)
    for name in ("fp16", "bf16"):
        if name in config or name == precision:
            config.setdefault(name, {})["enabled"] = name == precision
    return config
