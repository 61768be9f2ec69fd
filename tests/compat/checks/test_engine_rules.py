"""The checks of an engine's smaller promises pass when it is healthy, and fail on a seeded fault."""

import pytest

from sweeps.seeded import holding, reducing, updating
from sweeps.seeded.libraries import every_epoch_has_the_same_order
from tests.compat.running import assert_passes, first_failure, job, results

CASES = [
    ("overflow", "reference", {}, updating.overflow_test_misses_nan, "was not skipped"),
    ("fp32-state", "reference", {"precision": "bf16"}, updating.moments_kept_in_bf16, "moments"),
    ("reported-norm", "reference", {}, updating.norm_reported_after_clipping, "norm"),
    ("broadcast", "reference", {"zero": 0}, reducing.first_weights_not_broadcast, "Rank 1"),
    ("uneven-ranks", "reference", {}, reducing.gradient_dropped_unless_every_rank_has_it, "rank"),
    ("weight-edits", "reference", {"zero": 3}, holding.edit_under_gathered_parameters_lost, "Gathered"),
    ("shuffling", "trainer", {}, every_epoch_has_the_same_order, "epoch"),
]


@pytest.mark.parametrize(("check", "subject", "setup", "fault", "words"), CASES)
def test_only_the_fault_fails(libraries, check, subject, setup, fault, words):
    asked = job(subject, check, **setup)
    assert_passes(results(libraries, asked))
    found = first_failure(libraries, asked, fault)
    assert (found.check, found.status) == (check, "fault"), found.reason
    assert words in found.reason
