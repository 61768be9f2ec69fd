"""Ranks agree on steps without a word, within their budget, and keep a bounded number of files."""

import pytest

from shardgate_compat.watch import writer
from shardgate_compat.watch.pace import Pace


def spans(monkeypatch, steps, *, step_seconds, cost, size=1):
    now, found = [0.0], []
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    pace = Pace()
    for step in range(3, steps):
        now[0] = step * step_seconds
        if step == 3 or pace.is_due(step):
            pace.paid(step, cost, size)
            found.append(step)
    return found[1:]


def test_the_rank_that_affords_least_shares_all_its_spans_with_the_others(monkeypatch):
    slow, fast = (spans(monkeypatch, 100_000, step_seconds=0.1, cost=cost) for cost in (3.0, 0.2))
    assert len(slow) > 10 and set(slow) < set(fast)


@pytest.mark.parametrize("cost", [0.02, 1.0, 30.0])
def test_a_long_job_stays_within_its_share(monkeypatch, cost):
    count = len(spans(monkeypatch, 200_000, step_seconds=0.1, cost=cost))
    assert 0.002 < count * cost / 20_000 < 0.006


def test_a_short_job_is_looked_at_often_unless_that_writes_too_much(monkeypatch):
    assert spans(monkeypatch, 200, step_seconds=0.001, cost=0.05)[-5:] == [96, 112, 128, 160, 192]
    assert not spans(monkeypatch, 200, step_seconds=0.001, cost=0.05, size=10**9)


def test_a_rank_keeps_its_first_span_and_its_latest(tmp_path):
    (tmp_path / "launch").mkdir()
    rank = writer.Writer(tmp_path / "launch", pytest.fail)
    for first in range(1, 1600, 16):
        rank.write(first, b"[]\n")
    kept = sorted(int(folder.name[6:]) for folder in tmp_path.glob("run-*/steps-*"))
    assert kept == [1, *range(1, 1600, 16)[-32:]]


def test_early_spans_thin_out(monkeypatch):
    found = spans(monkeypatch, 1100, step_seconds=0.01, cost=0.12)
    assert found[5:] == [96, 112, 128, 160, 192, 224, 256, 384, 512, 768, 1024]
