import math

import pytest
import torch
import torch.distributed as dist

from shardgate_compat.checks.engine.scenarios.pipeline_trial import pipeline_layers
from shardgate_compat.protocol.catalog import CHECKS
from shardgate_engine import Engine
from shardgate_engine.pipe import PipelineEngine
from tests.compat.faults import after
from tests.compat.running import assert_passes, first_failure, job, results

BOTH = ("pipeline", "pipeline-clipping")


def test_a_pipeline_section_makes_both_checks_usual():
    assert all(CHECKS[name].usual(job(deepspeed={"pipeline": {}}).setup) for name in BOTH)
    assert not any(CHECKS[name].usual(job().setup) for name in BOTH)


def test_the_layers_depend_on_their_arguments_alone():
    def flat(seed):
        model = torch.nn.Sequential(*pipeline_layers(2, seed, tied=False))
        return torch.nn.utils.parameters_to_vector(model.parameters())

    assert torch.equal(flat(1), flat(1))
    assert not torch.equal(flat(1), flat(2))


def test_our_engine_passes(libraries):
    assert_passes(results(libraries, job("reference", BOTH, zero=0, accumulate=4)))


def test_two_replicas_in_bf16_pass_at_the_highest_stage_that_a_pipeline_takes(libraries):
    found = results(libraries, job("deepspeed", "pipeline", zero=3, world=4, precision="bf16"))
    assert_passes(found)
    assert found[0].engagement == "deepspeed ZeRO-1 pipeline of 2 stages, 2 replicas, in bf16"
    assert "zero_optimization" in [change.key for change in found[0].adjustments]


def test_one_rank_is_unchecked(libraries):
    assert {result.status for result in results(libraries, job("reference", BOTH, world=1))} == {"unchecked"}


def test_deepspeed_clips_by_the_first_stage_alone(libraries):
    found = first_failure(libraries, job("deepspeed", "pipeline-clipping", zero=0))
    assert (found.status, found.cause) == ("fault", "clip-factor")
    assert found.reason.endswith("The norm that was used is that of stage 0 alone.")


def first_stage_divides_again():
    if dist.get_rank() == 0:
        after(PipelineEngine, "_reduced_gradients", lambda _, grads: {u: g / 4 for u, g in grads.items()})


def ties_are_not_reduced():
    PipelineEngine._reduced_gradients = Engine._reduced_gradients


def last_copy_of_a_tie_drifts():
    if dist.get_rank() == 1:
        after(
            PipelineEngine,
            "_reduced_gradients",
            lambda _, grads: {u: g * 2 if u.kind.tie else g for u, g in grads.items()},
        )


def the_loss_is_a_sum():
    after(PipelineEngine, "train_batch", lambda _, loss: 4 * loss)


def each_stage_has_its_own_norm():
    Engine._global_norm = lambda _, grads: math.hypot(*(grad.norm() for grad in grads.values()))


def a_tie_counts_twice():
    def norm(engine, grads):
        return math.sqrt(engine.grid.world.stack(sum(grad.square().sum() for grad in grads.values())).sum())

    Engine._global_norm = norm


@pytest.mark.parametrize(
    ("check", "fault", "words"),
    [
        (
            "pipeline",
            first_stage_divides_again,
            "Stage 0's gradient is 4.00 times too small, the accumulation",
        ),
        ("pipeline", the_loss_is_a_sum, "not the mean over the batch"),
        ("pipeline", ties_are_not_reduced, "wrong in model.0.weight."),
        ("pipeline", last_copy_of_a_tie_drifts, "ranks 0 and 1 hold different values of model.0.weight"),
        ("pipeline-clipping", each_stage_has_its_own_norm, "Each stage is clipped by a factor of its own."),
        ("pipeline-clipping", a_tie_counts_twice, "counts the tied layer twice"),
        ("pipeline-clipping", first_stage_divides_again, "It follows from the gradient"),
    ],
)
def test_a_seeded_fault_is_named(libraries, check, fault, words):
    found = first_failure(libraries, job("reference", check, zero=0, accumulate=4), fault)
    assert found.status == "fault"
    assert words in found.reason
