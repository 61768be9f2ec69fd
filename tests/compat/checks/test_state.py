"""The checks of what an engine holds: persistence and growth."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

from shardgate_compat.protocol.catalog import CHECKS
from shardgate_engine import Engine, placement
from shardgate_engine.pipe import PipelineEngine, timers
from tests.compat.faults import after, before
from tests.compat.running import assert_passes, first_failure, job, results

OFFLOADED = {"stage": 3, "offload_param": {"device": "cpu"}}


def test_persistence_is_usual_at_stage_3():
    assert [CHECKS["persistence"].usual(job(zero=stage).setup) for stage in (2, 3)] == [False, True]


def test_our_engine_offloads_no_persistent_shard(libraries):
    found = results(libraries, job("reference", "persistence", zero=OFFLOADED))
    assert_passes(found)
    assert not any(result.notes for result in found)


def test_deepspeed_passes_without_offload_and_says_what_it_ignored(libraries):
    found = results(libraries, job("deepspeed", "persistence", zero=3))
    assert_passes(found)
    assert any(note.startswith("zero.Init ignores the persistence thresholds") for note in found[0].notes)


def test_deepspeed_offloads_persistent_shards(libraries):
    found = first_failure(libraries, job("deepspeed", "persistence", zero=OFFLOADED))
    assert (found.status, found.impact, found.cause) == ("pass", "cost", "offloaded")
    assert "3 of 3 persistent parameters, 200,000 elements" in found.effect
    assert "offload_param" in found.fix


def init_reads_its_thresholds():
    """DeepSpeed still has the method, and nothing calls it."""
    from deepspeed.runtime.zero.partition_parameters import Init

    original = Init._validate_remote_device

    def validate(self, device, config):
        self._update_persist_config(config)
        original(self, device, config)

    Init._validate_remote_device = validate


def test_deepspeed_passes_once_init_reads_its_thresholds(libraries):
    assert_passes(
        results(libraries, job("deepspeed", "persistence", zero=OFFLOADED), init_reads_its_thresholds)
    )


def the_threshold_itself_is_too_large():
    original = placement.Placer.place
    placement.Placer.place = lambda self, numel, **options: original(self, numel + 1, **options)


def there_is_always_room():
    before(placement.Placer, "place", lambda placer: setattr(placer, "room", 10**9))


def every_shard_is_offloaded():
    after(placement.Placer, "place", lambda _, place: dataclasses.replace(place, offloaded=True))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (the_threshold_itself_is_too_large, "of 100,000 elements does not persist"),
        (there_is_always_room, "of 50 elements persists"),
        (every_shard_is_offloaded, "offloaded its shard"),
    ],
)
def test_a_seeded_persistence_fault_is_named(libraries, fault, words):
    found = first_failure(libraries, job("reference", "persistence", zero=OFFLOADED), fault)
    assert (found.status, found.impact) == ("pass", "cost")
    assert found.effect and found.fix
    assert words in found.reason


def growth(subject):
    return job(subject, "growth", model="mlp", accumulate=1)


@pytest.mark.parametrize("subject", ["reference", "deepspeed"])
def test_nothing_grows_in_a_healthy_engine(libraries, subject):
    found = results(libraries, growth(subject))
    assert_passes(found)
    assert [result.variant for result in found] == ["ZeRO stage 2", "pipeline"]


def later_stages_keep_their_records():
    if dist.get_rank():
        before(
            PipelineEngine,
            "train_batch",
            lambda e: vars(e.timers("step")).setdefault("records", []).append(0.0),
        )


def a_closure_keeps_a_tensor_a_step():
    kept = []
    before(Engine, "step", lambda _: kept.append(torch.zeros(3)))


def later_stages_time_nothing():
    if dist.get_rank():
        timers.Timer.elapsed = lambda self, reset=True: 0.0


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (later_stages_keep_their_records, "['step'].records grows with the step count on rank 1: 8 entries"),
        (a_closure_keeps_a_tensor_a_step, "The process grows with the step count on ranks 0 and 1"),
        (later_stages_time_nothing, "rank 1's train_batch timer reads 0.0"),
    ],
)
def test_a_seeded_growth_fault_is_named(libraries, fault, words):
    found = first_failure(libraries, growth("reference"), fault)
    wrong_number = fault is later_stages_time_nothing
    assert (found.status, found.impact) == (("fault", "result") if wrong_number else ("pass", "cost"))
    assert words in found.reason
