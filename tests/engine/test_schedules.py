"""Pipeline schedules and partitions, with no process."""

import doctest
from collections import Counter
from itertools import accumulate, combinations, pairwise
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from shardgate_engine.pipe import Action, Schedule, gpipe, interleaved, one_f_one_b
from shardgate_engine.pipe.partition import partition

from .toys import examples


def rehearse(schedule, blocking):
    """Run the programs. Until its send is taken, a stage does nothing, or at least sends no more."""
    programs = [list(reversed(program)) for program in schedule.programs(blocking=blocking)]
    known, under_way = [set() for _ in programs], {}
    ran, awake = Counter(), list(range(len(programs)))
    while awake:
        stage = awake.pop()
        while programs[stage]:
            verb, action, peer = programs[stage][-1]
            source = schedule.source(action)
            if stage in under_way and (blocking or verb == "send"):
                break
            if verb == "run":
                assert source is None or source in known[stage]
                known[stage].add(action)
                ran[action] += 1
            elif verb == "send":
                assert source in known[stage]
                under_way[stage] = (action, peer)
                awake.append(peer)
            elif under_way.get(peer) == (action, stage):
                known[stage].add(source)
                del under_way[peer]
                awake.append(peer)
            else:
                break
            programs[stage].pop()
    assert not any(programs) and not under_way, "deadlock"
    return ran


@pytest.mark.parametrize("blocking", [True, False])
@examples(25)
@given(stages=st.integers(1, 64), micro_batches=st.integers(1, 40), chunks=st.integers(1, 3))
@example(stages=64, micro_batches=65, chunks=2)
@example(stages=2, micro_batches=5, chunks=3)
def test_every_schedule_runs_each_micro_batch_once_without_deadlock(blocking, stages, micro_batches, chunks):
    made = (gpipe(stages, micro_batches, chunks), interleaved(stages, micro_batches, chunks))
    for schedule in (*made, one_f_one_b(stages, micro_batches)):
        grid = [(micro, part) for micro in range(micro_batches) for part in range(schedule.parts)]
        assert rehearse(schedule, blocking) == {(kind, *each): 1 for kind in "FB" for each in grid}
    assert rehearse(made[1].forward_only(), blocking).total() == micro_batches * stages * chunks


def test_1f1b_holds_few_activations_and_interleaving_idles_less():
    def held(row):
        return max(accumulate(1 if action.kind == "F" else -1 for action in row))

    assert [held(row) for row in one_f_one_b(4, 8).rows] == [4, 3, 2, 1]
    assert [held(row) for row in gpipe(4, 8).rows] == [8] * 4
    # Busy for 3 ticks a micro-batch and part, idle for 3 * (stages - 1); an interleaved tick is half as long.
    assert max(one_f_one_b(4, 8).timeline().values()) + 2 == 3 * 8 + 9
    assert max(interleaved(4, 8, 2).timeline().values()) + 2 == 3 * 16 + 9


def test_a_bad_schedule_is_refused():
    first, second = one_f_one_b(2, 1).rows
    with pytest.raises(ValueError, match="deadlocks: stage 0 waits for B0 of part 1"):
        Schedule((first[::-1], second), 1, 2).timeline()
    with pytest.raises(ValueError, match="Stage 1 does not run each micro-batch"):
        Schedule((first, (*second, Action("F", 0, 1))), 1, 2).timeline()
    with pytest.raises(ValueError, match="at least one"):
        gpipe(2, 0)


@examples(100)
@given(weights=st.lists(st.integers(0, 20), min_size=4, max_size=8), parts=st.integers(1, 4))
def test_no_partition_has_a_lighter_heaviest_part(weights, parts):
    def heaviest(edges):
        return max(sum(weights[low:high]) for low, high in pairwise(edges))

    every = [[0, *cuts, len(weights)] for cuts in combinations(range(1, len(weights)), parts - 1)]
    assert partition(weights, parts) in every
    assert heaviest(partition(weights, parts)) == min(map(heaviest, every))


def test_the_chart_in_the_manual():
    page = Path(__file__).parents[2] / "docs" / "engine" / "parallelism.md"
    assert doctest.testfile(str(page), module_relative=False) == (0, 2)
