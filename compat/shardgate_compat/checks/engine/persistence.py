"""Of a model built under ``zero.Init``, what the two thresholds name stays whole, and is not offloaded."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine.scenarios import engines
from shardgate_compat.checks.engine.scenarios.dictated import DictatedModel
from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict

_EACH, _TOTAL = "stage3_param_persistence_threshold", "stage3_model_persistence_threshold"
_DEFAULTS = {_EACH: 100_000, _TOTAL: sys.maxsize}
#: A threshold above this is not approached: the parameters would take too long to build.
_LARGEST = 1_000_000
_IGNORED = "zero.Init ignores the persistence thresholds."
_NO_OFFLOAD = (
    "The config offloads no parameters. With offload_param, this also checks which shards are offloaded."
)


@dataclass(frozen=True)
class _Case:
    #: As the config has them. One that is missing is left to the library.
    thresholds: dict[str, int]
    sizes: tuple[int, ...]
    offload: bool

    def persistent(self, ranks: int) -> list[bool]:
        limits = _DEFAULTS | self.thresholds
        room, found = limits[_TOTAL] // ranks, []
        for size in self.sizes:
            found.append(size <= min(limits[_EACH], room))
            room -= size * found[-1]
        return found


@dataclass(frozen=True)
class _Seen:
    #: For each parameter: marked to persist by Init, its shard offloaded by Init, and whole after a step.
    marked: list[bool]
    offloaded: list[bool]
    whole: list[bool]


def check(bench: Bench) -> Iterator[Result]:
    job = bench.job
    zero = engines.zero_of(job)
    written = {key: int(value) for key, value in zero.items() if key in _DEFAULTS}
    edge = min(max((_DEFAULTS | written)[_EACH], 2), _LARGEST)
    offload = (zero.get("offload_param") or {}).get("device", "none") != "none"
    cases = {
        "as written": _Case(written, (edge + 1, edge, 1, edge - 1), offload),
        # 64 is on the first threshold. 50 would pass the second, 30 then reaches it, and 1 finds no room.
        "both thresholds": _Case(
            {_EACH: 64, _TOTAL: 101 * job.world}, (65, 64, 7, 50, 30, 1, *[60] * 2 * job.world), offload
        ),
    }
    for variant, case in cases.items():
        decide = partial(_decide, job, case)
        yield from bench.scenario_all("persistence", variant, _build, case, decide=decide, precision="fp32")


def _build(job: Job, case: _Case) -> _Seen:
    zero: dict[str, Any] = {"stage": 3, "stage3_prefetch_bucket_size": 0, **case.thresholds}
    if case.offload:
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
        zero["offload_optimizer"] = {"device": "cpu"}
    config = engines.plain_config(zero)
    library = engines.library_of(job)
    library.init_distributed()
    with _placements(job) as placement, library.zero.Init(config_dict_or_path=config):
        model = DictatedModel(case.sizes)
    parameters = list(model.parameters())
    marked, offloaded = map(list, zip(*map(placement, parameters), strict=True))
    if case.offload and job.device == "cpu":
        zero["offload_param"]["pin_memory"] = False
    engine = engines.start_engine(job, model, config, torch.optim.SGD(parameters, lr=0.1))
    engine.backward(engine(torch.ones(sum(case.sizes), device=engines.device_of(job))))
    engine.step()
    return _Seen(marked, offloaded, [p.numel() > 0 for p in parameters])


@contextlib.contextmanager
def _placements(job: Job) -> Iterator[Callable[[Any], tuple[bool, bool]]]:
    """For a parameter that is built inside this block: whether it persists, and whether it is offloaded."""
    if not engines.is_deepspeed(job):
        placement_of = engines.library_of(job).zero.placement_of
        yield lambda p: (p.numel() > 0, placement_of(p).offloaded)
    elif job.device == "cuda":
        yield lambda p: (bool(p.ds_persist), p.ds_tensor.is_cpu)
    else:
        from deepspeed.accelerator import get_accelerator

        # On a CPU every shard is on the host. DeepSpeed still pins those that it offloads, and no others.
        with mock.patch.object(get_accelerator(), "pin_memory", side_effect=lambda t, *_, **__: t) as pin:
            yield lambda p: (bool(p.ds_persist), any(c.args[0] is p.ds_tensor for c in pin.call_args_list))


def _decide(job: Job, case: _Case, ranks: list[_Seen]) -> Iterator[Verdict]:
    for rank, seen in enumerate(ranks):
        yield from _judge(job, case, rank, seen)


def _judge(job: Job, case: _Case, rank: int, seen: _Seen) -> Iterator[Verdict]:
    """It goes by where parameters are. A mark of Init's that initialize makes good is only a note."""
    expected = case.persistent(job.world)
    # DeepSpeed's initialize marks parameters once more, against the model threshold undivided.
    undivided = case.persistent(1)
    either = [one or other for one, other in zip(expected, undivided, strict=True)]
    ignored = any(expected) and not any(seen.marked)
    named = [
        f"On rank {rank}, parameter {index} of {size:,} elements" for index, size in enumerate(case.sizes)
    ]
    rule = f"with {_EACH} at {(_DEFAULTS | case.thresholds)[_EACH]:,}"
    if _TOTAL in case.thresholds:
        rule += f" and {_TOTAL} at {case.thresholds[_TOTAL]:,} over {job.world} ranks"
    if not ignored and seen.marked != expected:
        index = _first_difference(seen.marked, expected)
        did = "persists" if seen.marked[index] else "does not persist"
        yield _misplaced(
            f"{named[index]} {did} after zero.Init, {rule}.", "threshold", case, seen.marked, expected
        )
    elif seen.whole not in (expected, undivided, either):
        meant = undivided if ignored else expected
        index = _first_difference(seen.whole, meant)
        did = "stayed whole" if seen.whole[index] else "was released"
        yield _misplaced(f"{named[index]} {did} after a step, {rule}.", "residence", case, seen.whole, meant)
    moved = [persists and offloaded for persists, offloaded in zip(expected, seen.offloaded, strict=True)]
    if any(moved):
        reason = (
            f"{named[moved.index(True)]} persists, and zero.Init offloaded its shard. {_IGNORED * ignored}"
        )
        effect = (
            f"It costs transfers, and changes no result: {sum(moved)} of {sum(expected)} persistent "
            f"parameters, {sum(itertools.compress(case.sizes, moved)):,} elements here, go through the host."
        )
        fix = "Drop offload_param if the model fits on the GPUs without it."
        yield Verdict("pass", reason.strip(), "offloaded", effect=effect, impact="cost", fix=fix)
    if case.offload and not any(seen.offloaded) and not all(expected):
        raise Unchecked("No shard was seen to be offloaded, so nothing shows which ones are spared.")
    notes = [] if case.offload else [_NO_OFFLOAD]
    if ignored:
        notes.append(f"{_IGNORED} initialize applies them later, so this matters only with offload_param.")
    if seen.whole != expected:
        kept = sum(itertools.compress(case.sizes, seen.whole))
        notes.append(f"{_TOTAL} is not divided by the ranks: {kept:,} elements persist {rule}.")
    yield Verdict("pass", notes=tuple(notes))


def _misplaced(reason: str, cause: str, case: _Case, seen: list[bool], expected: list[bool]) -> Verdict:
    kept, meant = (sum(itertools.compress(case.sizes, flags)) for flags in (seen, expected))
    cost = "memory" if kept > meant else "gathers"
    effect = f"It costs {cost}, and changes no result: {kept:,} elements persist here, and {meant:,} should."
    fix = f"{'Lower' if kept > meant else 'Raise'} {_EACH} until the parameters that you mean persist."
    return Verdict("pass", reason, cause, effect=effect, impact="cost", fix=fix)


def _first_difference(one: list[bool], other: list[bool]) -> int:
    return next(index for index, pair in enumerate(zip(one, other, strict=True)) if pair[0] != pair[1])
