import functools

import pytest
import torch
import torch.distributed as dist

from shardgate_compat.checks.engine.scenarios import rounding
from shardgate_compat.checks.engine.scenarios.reductions import Route, gradients
from shardgate_compat.protocol.catalog import CHECKS
from shardgate_engine import gradients as engine_gradients
from shardgate_engine.comm import Group
from tests.compat.faults import after
from tests.compat.running import assert_passes, first_failure, job, results

WIRES = (torch.float32, torch.bfloat16, torch.float16)


def ring_mean(terms, wire, divide_first=False):
    if divide_first:
        return functools.reduce(torch.add, terms.to(wire) * (1 / len(terms))).double()
    return (functools.reduce(torch.add, terms.to(wire)) * (1 / len(terms))).double()


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("ranks", [2, 3, 7, 64])
def test_the_bound_holds_whether_the_division_comes_first_or_last(wire, ranks):
    generator = torch.Generator().manual_seed(ranks)
    sizes = 2.0 ** torch.randint(-26, 5, (5000,), generator=generator)
    terms = (sizes * torch.randn(ranks, 5000, generator=generator)).double()
    bound = rounding.error_bound(terms, wire, torch.float32)
    for divide_first in (False, True):
        share = ((ring_mean(terms, wire, divide_first) - terms.mean(0)).abs() / bound).max()
        # On two ranks the bound is tight, except that sending fp32 as fp32 rounds nothing.
        is_tight = ranks == 2 and not divide_first and wire != torch.float32
        assert 0.5 * is_tight < share <= 1


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("ranks", rounding.CLUSTERS)
def test_the_typical_error_is_that_of_a_simulated_ring(wire, ranks):
    terms = torch.randn(ranks, 2000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    error = (ring_mean(terms, wire) - terms.mean(0)).norm() / terms.mean(0).norm()
    assert error == pytest.approx(rounding.typical_error(wire, ranks), rel=0.1)


@pytest.mark.parametrize("ranks", [2, 3, 16, 24, 64])
def test_bf16_adds_the_integers_exactly(ranks):
    terms = gradients(Route("bf16", "bf16"), ranks, 0)["integers"]
    assert 0 < terms.abs().sum(0).max() <= 256


def test_it_is_usual_with_a_communication_dtype():
    usual = CHECKS["reduce-scatter"].usual
    assert usual(job(deepspeed={"communication_data_type": "bf16"}).setup)
    assert not usual(job().setup)


@pytest.mark.parametrize(("subject", "world"), [("ddp", 3), ("reference", 3), ("fsdp2", 2), ("deepspeed", 2)])
def test_healthy_subjects_pass_and_forecast_their_own_dtype(libraries, subject, world):
    config = {"communication_data_type": "bf16"}
    found = results(libraries, job(subject, "reduce-scatter", world=world, deepspeed=config))
    assert_passes(found)
    assert len(found) == 3
    assert found[0].notes[-1] == (
        "Computed, not measured: a ring that adds in bf16 typically errs by 0.96% at 64 ranks (at most 28%) "
        "and 3.8% at 1,024 ranks (with no digit guaranteed)."
    )
    assert any("overflows above 1,024 at 64 ranks" in note for note in found[0].notes) == (subject == "ddp")


def on_sums(change):
    after(Group, "reduce_scatter", lambda _, wait: lambda: change(wait()))


def rounds_to_bf16():
    on_sums(lambda total: total.bfloat16().to(total.dtype))


def saturates():
    on_sums(lambda total: total.clamp(-65504, 65504))


def does_not_divide():
    engine_gradients.averaging_factors = lambda config, ranks: (1.0, 1.0)


def always_divides_last():
    engine_gradients.averaging_factors = lambda config, ranks: (1.0, 1 / ranks)


def loses_the_end_of_a_full_bucket():
    def lose(bucket, flat):
        if bucket.config.zero.reduce_bucket_size == bucket.unit.numel == 64:
            flat[63] = 0
        return flat

    after(engine_gradients.Bucket, "take", lose)


def collectives_lose_their_last_element():
    def lossy(original, output, *args, **kwargs):
        work = original(output, *args, **kwargs)
        output[-1] = 0
        return work

    for name in ("reduce_scatter_tensor", "reduce_scatter_single"):
        if hasattr(dist, name):
            setattr(dist, name, functools.partial(lossy, getattr(dist, name)))


FP16 = {"communication_data_type": "fp16"}


@pytest.mark.parametrize(
    ("subject", "fault", "setup", "words"),
    [
        ("reference", rounds_to_bf16, {}, "The mean of floats sent in fp32"),
        ("reference", does_not_divide, {}, "2.00 times too large, the number of ranks"),
        ("reference", loses_the_end_of_a_full_bucket, {}, "with a bucket of 64 elements is wrong"),
        ("reference", saturates, {"deepspeed": FP16}, "values near the limit"),
        (
            "reference",
            always_divides_last,
            {"zero": 0, "deepspeed": {**FP16, "prescale_gradients": True}},
            "although the config divides them before the sum",
        ),
        ("ddp", collectives_lose_their_last_element, {}, "The mean of integers"),
        ("fsdp2", collectives_lose_their_last_element, {}, "The mean of integers"),
    ],
)
def test_a_seeded_fault_is_named(libraries, subject, fault, setup, words):
    found = first_failure(libraries, job(subject, "reduce-scatter", **setup), fault)
    assert found.status == "fault"
    assert words in found.reason
