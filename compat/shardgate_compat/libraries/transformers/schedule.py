"""Plays Trainer's schedule over the steps of the real job, with the arguments from before we scaled them."""

from __future__ import annotations

import math
from typing import Any

from shardgate_compat.command.player import Player

_SCALED = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "warmup_steps"),
    *("num_generations", "num_iterations"),
)


def real_arguments(args: Any) -> dict[str, Any]:
    """Those that a schedule hangs on. Call it before they are scaled."""
    return {key: getattr(args, key) for key in _SCALED if hasattr(args, key)}


def ranks_per_batch(trainer: Any) -> int:
    """How many ranks load each batch."""
    return math.prod(getattr(trainer, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp"))


def play(player: Player, trainer: Any, real: dict[str, Any], dataset: Any, given: Any) -> None:
    """`given` is the scheduler that the script has handed to Trainer, if any."""
    args = trainer.args
    is_capped = any(getattr(args, key) != real[key] for key in _SCALED[:2])
    vars(args).update(real)
    steps = args.max_steps
    if steps <= 0:
        # The script has sized its own scheduler by the rows and the ranks that it saw, or by the real ones.
        rows, ranks = len(dataset) * player.trainer_factor, args.world_size
        if given is None:
            rows, ranks = rows * player.data_factor, ranks * player.rank_factor
        else:
            player.least_share = min(1 / player.rank_factor, 1.0)
            player.may_go_on = is_capped or player.data_factor > 1
        ranks /= ranks_per_batch(trainer)
        rows *= real.get("num_generations", 1) * real.get("num_iterations", 1)
        batches = math.ceil(rows / ranks / args.per_device_train_batch_size)
        steps = math.ceil(math.ceil(batches / args.gradient_accumulation_steps) * args.num_train_epochs)
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    if player.uncapped:
        warm_up = args.get_warmup_steps(steps)
        scheduler = player.uncapped(scheduler, warmup_num_steps=warm_up, total_num_steps=steps)
    elif given is None:
        trainer.lr_scheduler = None
        scheduler = trainer.create_scheduler(steps, scheduler.optimizer) or trainer.lr_scheduler
    player.follow_anew([scheduler])
    for _ in range(steps):
        player.step()
        scheduler.step()
