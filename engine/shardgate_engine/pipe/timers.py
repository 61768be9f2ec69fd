"""Timers that every rank can read. Each is two numbers, however long the run."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Timer:
    """Host time in milliseconds. It does not wait for a GPU."""

    total: float = 0.0
    count: int = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.total += 1000 * (time.perf_counter() - start)
        self.count += 1

    def mean(self) -> float:
        return self.total / max(self.count, 1)

    def elapsed(self, reset: bool = True) -> float:
        total = self.total
        if reset:
            self.total, self.count = 0.0, 0
        return total


class Timers(dict[str, Timer]):
    def __init__(self, *names: str) -> None:
        super().__init__({name: Timer() for name in names})

    def __call__(self, name: str) -> Timer:
        return self[name]
