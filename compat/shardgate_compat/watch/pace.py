"""Chooses the steps to record, so that the ranks agree on them without a word. Imports no torch.

Each rank can afford a span every 16, 32, 64 or more steps, and begins one after each multiple of that. So all
ranks have the spans of the one that can afford least. The judge passes over the others.
"""

from __future__ import annotations

import time

#: No span is as long as this, and none begins in between.
GRID = 16
#: What recording may take of a rank's time, and what all ranks together may write in a second.
_SHARE, _BYTES_A_SECOND = 0.005, 500_000
#: That would leave a short job with its first steps alone. So early on, as long as this much has not been
#: spent, a span also begins each time the count of steps has grown by half or so.
_EARLY_STEPS, _EARLY_SECONDS, _EARLY_BYTES, _FINEST = 1024, 4.0, 256_000_000, 8
#: Up to this step, each time that it has grown by a quarter.
_FINEST_STEPS = 256


class Pace:
    def __init__(self) -> None:
        #: What the last span cost: this rank's seconds, and the bytes of all ranks.
        self._seconds, self._bytes = 0.0, 0
        self._spent_seconds, self._spent_bytes = 0.0, 0
        self._since = (time.monotonic(), 0)

    def paid(self, step: int, seconds: float, size: int) -> None:
        """For the span that has ended with `step`."""
        if self._bytes:  # The first one also pays for what is done only once.
            self._spent_seconds += seconds
        self._spent_bytes += size
        self._seconds, self._bytes, self._since = seconds, size, (time.monotonic(), step)

    def is_due(self, step: int) -> bool:
        """Whether a span begins after this step."""
        if step % GRID or step <= self._since[1]:
            return False
        period = step & -step
        seconds = period * (time.monotonic() - self._since[0]) / (step - self._since[1])
        if self._seconds <= _SHARE * seconds and self._bytes <= _BYTES_A_SECOND * seconds:
            return True
        finest = _FINEST if step <= _FINEST_STEPS else _FINEST // 2
        if step > _EARLY_STEPS or step >= finest * period:
            return False
        # The spans between two powers of two must leave something for those to come.
        reserve = 1 if period == step else _FINEST
        return (
            self._spent_seconds + reserve * self._seconds <= _EARLY_SECONDS
            and self._spent_bytes + reserve * self._bytes <= _EARLY_BYTES
        )
