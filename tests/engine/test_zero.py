"""Gradients at every stage, against float64 truth."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, product

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from shardgate_engine import gradients, placement, unit
from shardgate_engine.placement import Placement

from .toys import DTYPES, Toy, assert_equal, examples, masters, running, start, tokens

STEPS, RATE = 2, 2.0**-3
NAMES = [name for name, _ in Toy().named_parameters() if name != "head.bias"]


@dataclass(frozen=True)
class Case:
    stage: int = 2
    precision: str = "fp32"
    accumulation: int = 2
    model: dict = field(default_factory=dict)
    zero: dict = field(default_factory=dict)
    top: dict = field(default_factory=dict)
    routes: tuple = ((0, 1, 2),)
    calls: str = "direct"
    alignment: int = 1  # a GPU's layout has gaps between parameters

    def batch(self, step, rank, micro):
        return tokens(step, rank, micro), self.routes[(step * 5 + rank + micro * 3) % len(self.routes)]


@st.composite
def cases(draw):
    model = {
        "width": draw(st.integers(3, 8)),
        "tied": draw(st.booleans()),
        "frozen": draw(st.lists(st.sampled_from(NAMES), max_size=4)),
        "reentrant": draw(st.sampled_from([None, True, False])),
    }
    sizes = [param.numel() for param in Toy(**model).parameters() if param.requires_grad]
    edges = {*sizes, *accumulate(sizes), *accumulate(reversed(sizes))}
    beside = st.sampled_from(sorted({max(edge + off, 1) for edge in edges for off in (-1, 0, 1)}))
    threshold = st.just(0) | beside | st.just(10**9)
    zero = {
        "reduce_bucket_size": beside | st.just(5e8),
        "reduce_scatter": st.booleans(),
        "contiguous_gradients": st.booleans(),
        "stage3_param_persistence_threshold": st.just(0) | beside,
        "stage3_model_persistence_threshold": threshold,
        "stage3_prefetch_bucket_size": threshold,
        "stage3_max_live_parameters": threshold,
    }
    top = {
        "prescale_gradients": st.booleans(),
        "gradient_predivide_factor": st.sampled_from([1, 2, 3]),
        "communication_data_type": st.just("fp32"),
        "data_types": st.just({"grad_accum_dtype": "fp32"}),
    }
    return Case(
        stage=draw(st.sampled_from([3, 2, 1, 0, 3])),
        precision=draw(st.sampled_from(list(DTYPES))),
        accumulation=draw(st.integers(1, 3)),
        model=model,
        zero=draw(st.fixed_dictionaries(zero)),
        top=draw(st.fixed_dictionaries({}, optional=top)),
        routes=draw(st.lists(st.lists(st.integers(0, 2), max_size=4), min_size=1, max_size=4)),
        calls=draw(st.sampled_from(["direct", "accelerate", "trainer"])),
        alignment=draw(st.sampled_from([1, 8])),
    )


def observe(case):
    placement.Placement = lambda **fields: Placement(**{**fields, "alignment": case.alignment})
    model = Toy(**case.model, seed=dist.get_rank())  # the engine must make the ranks agree
    top = {**case.top, "gradient_accumulation_steps": case.accumulation}
    engine = start(model, case.stage, case.precision, case.zero, lr=RATE, **top)
    steps = []
    for step in range(STEPS):
        before = masters(model)
        for micro in range(case.accumulation):
            last = micro == case.accumulation - 1
            if case.calls != "direct":
                engine.set_gradient_accumulation_boundary(last)
            loss = engine(*case.batch(step, dist.get_rank(), micro))
            if case.calls == "trainer":
                engine.backward(loss / case.accumulation, scale_wrt_gas=False)
            else:
                engine.backward(loss)
            if last or case.calls == "direct":
                engine.step()
        after = masters(model)
        assert_equal(
            running(model), {name: value.to(DTYPES[case.precision]) for name, value in after.items()}
        )
        steps.append((before, after, engine.get_global_grad_norm()))
    return steps


def plain_gradient(case, world, step, weights, dtype):
    model = Toy(**{**case.model, "reentrant": None})
    for name, param in model.named_parameters():
        param.data = weights[name].to(DTYPES[case.precision]).to(dtype)
    for rank, micro in product(range(world), range(case.accumulation)):
        (model(*case.batch(step, rank, micro)) * 128 / world / case.accumulation).backward()
    return {
        name: torch.zeros(param.shape).double() if param.grad is None else param.grad.double() / 128
        for name, param in model.named_parameters()
    }


def judge(case, by_rank):
    for other in by_rank[1:]:
        assert_equal(other, by_rank[0])
    dtype = DTYPES[case.precision]
    for step, (before, after, norm) in enumerate(by_rank[0]):
        truth = plain_gradient(case, len(by_rank), step, before, torch.float64)
        noisy = plain_gradient(case, len(by_rank), step, before, dtype)
        seen = {name: (before[name].double() - after[name].double()) / RATE for name in truth}
        whole = torch.cat([value.flatten() for value in truth.values()])
        for name, true in truth.items():
            # The floor: plain torch's own error, a rounding of the gradients, and one of the fp32 weights.
            floor = (noisy[name] - true).norm() + torch.finfo(dtype).eps * whole.abs().max()
            floor += torch.finfo(torch.float32).eps * before[name].double().norm() / RATE
            assert (seen[name] - true).norm() <= 4 * floor, (name, step, case)
            if not true.any():
                assert not seen[name].any(), (name, step, case)
        assert norm == pytest.approx(
            torch.cat([each.flatten() for each in seen.values()]).norm().item(), rel=1e-4
        )


def observe_all(listed):
    return [observe(case) for case in listed]


def check(launcher, listed, world):
    for case, *by_rank in zip(listed, *launcher.run(observe_all, listed, world=world), strict=True):
        judge(case, by_rank)


@pytest.mark.parametrize("world", [1, 2, 3, 4])
@examples(4)
@given(listed=st.tuples(*[cases()] * 4))
def test_the_update_is_the_mean_of_the_micro_batch_gradients(launcher, world, listed):
    check(launcher, listed, world)


def test_ranks_may_run_different_layers_in_different_orders(launcher):
    base = Case(
        routes=((2, 0, 2), (), (1,), (0, 1, 2)), zero={"reduce_bucket_size": 40, "max_live_parameters": 0}
    )
    variants = product(range(4), (None, True, False))
    check(launcher, [replace(base, stage=stage, model={"reentrant": mode}) for stage, mode in variants], 3)


def observe_with_fault(fault):
    if fault == "scale":
        gradients.averaging_factors = lambda config, ranks: (1.0, 1.001 / ranks)
    elif fault == "dropped rank":
        gradients.averaging_factors = lambda config, ranks: (float(dist.get_rank() == 0), 1 / ranks)
    else:
        own = unit.Unit.own
        unit.Unit.own = lambda self, full: own(self, full.roll(1) if hasattr(self, "master") else full)
    return observe(Case(zero={"reduce_scatter": False}))


@pytest.mark.parametrize("fault", ["scale", "dropped rank", "off by one"])
def test_the_comparison_can_fail(launcher, fault):
    by_rank = launcher.run(observe_with_fault, fault)
    with pytest.raises(AssertionError, match=r"embed\.weight"):
        judge(Case(), by_rank)
