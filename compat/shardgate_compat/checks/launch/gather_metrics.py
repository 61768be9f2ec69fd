"""``gather_for_metrics`` returns every evaluated sample once, with and without ``drop_last``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from shardgate_compat.checks.bench import Bench
from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict

_BATCH = 2


def check(bench: Bench) -> Iterator[Result]:
    yield bench.scenario("gather-metrics", "", _evaluate, decide=_decide)


def _evaluate(job: Job) -> dict[tuple[int, bool], list[int]]:
    """What is gathered for each size and ``drop_last``: every remainder that the last round can have."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=job.device == "cpu")
    if accelerator.num_processes != job.world:
        raise Unchecked(f"accelerate saw a world of {accelerator.num_processes}, not {job.world}.")
    gathered = {}
    a_round = _BATCH * job.world
    for size in range(2 * a_round, 3 * a_round):
        for drop_last in (False, True):
            rows: Any = list(range(size))
            loader = accelerator.prepare(DataLoader(rows, batch_size=_BATCH, drop_last=drop_last))
            gathered[size, drop_last] = [
                row for b in loader for row in accelerator.gather_for_metrics(b).tolist()
            ]
    return gathered


def _decide(ranks: list[dict[tuple[int, bool], list[int]]]) -> Verdict:
    for gathered in ranks:
        for (size, drop_last), rows in gathered.items():
            evaluated = size - size % (_BATCH * len(ranks)) if drop_last else size
            if rows != list(range(evaluated)):
                reason = (
                    f"From {size} samples with drop_last={drop_last}, {evaluated} are evaluated and "
                    f"gather_for_metrics returns {len(rows)}: {rows}."
                )
                fix = "Gather each sample's index beside its metric, with gather, and drop repeated indices."
                return Verdict(
                    "fault", reason, "gathered-samples", abs(len(rows) / evaluated - 1), 0.0, fix=fix
                )
    return Verdict("pass", error=0.0, tolerance=0.0)
