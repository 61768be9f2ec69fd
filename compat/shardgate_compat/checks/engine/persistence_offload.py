"""`persistence` with parameters offloaded, where it costs if ``zero.Init`` ignores the thresholds."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine import persistence
from shardgate_compat.checks.engine.scenarios import engines
from shardgate_compat.protocol import Adjustment, Result

_OFFLOADED = Adjustment("zero_optimization.offload_param", "changed", "to the CPU, to see what is spared")


def check(bench: Bench) -> Iterator[Result]:
    zero = engines.zero_of(bench.job) | {"offload_param": {"device": "cpu"}}
    for result in persistence.check(bench.with_setup(deepspeed={"zero_optimization": zero})):
        yield dataclasses.replace(result, check="persistence-offload", adjustments=(_OFFLOADED,))
