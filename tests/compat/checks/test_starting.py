"""The checks of how a job starts: process-group and launcher-arguments."""

import pytest
import torch.distributed as dist

import shardgate_engine
from tests.compat.faults import after, before
from tests.compat.running import assert_passes, first_failure, job, results


@pytest.mark.parametrize(
    ("subject", "zero", "firsts"),
    [
        ("reference", 2, ["torch", "reference"]),
        ("deepspeed", 2, ["torch", "deepspeed"]),
        ("accelerate", None, ["torch", "accelerate"]),
        ("accelerate", 2, ["torch", "accelerate", "deepspeed"]),
    ],
)
def test_any_may_initialise_first(libraries, subject, zero, firsts):
    found = results(libraries, job(subject, "process-group", zero=zero))
    assert_passes(found)
    assert [result.variant for result in found] == [f"{first} first" for first in firsts]


def deepspeed_makes_the_group_again():
    from deepspeed.comm.torch import TorchBackend

    def again(_):
        store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
        rank, world = dist.get_rank(), dist.get_world_size()
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world)

    before(TorchBackend, "init_process_group", again)


def the_engine_drops_the_timeout():
    original = shardgate_engine.init_distributed
    shardgate_engine.init_distributed = lambda dist_backend=None, timeout=None: original(dist_backend)


def the_step_gives_nan():
    after(shardgate_engine.Engine, "step", lambda engine, _: engine.module.weight.data.fill_(float("nan")))


@pytest.mark.parametrize(
    ("subject", "fault", "cause"),
    [
        ("accelerate", deepspeed_makes_the_group_again, "second-group"),
        ("reference", the_engine_drops_the_timeout, "timeout"),
        ("reference", the_step_gives_nan, "apart"),
    ],
)
def test_a_seeded_process_group_fault_is_named(libraries, subject, fault, cause):
    found = first_failure(libraries, job(subject, "process-group", zero=2), fault)
    assert (found.status, found.cause) == ("fault", cause)


@pytest.mark.parametrize(
    ("subject", "launcher"),
    [("ddp", "torchrun"), ("accelerate", "accelerate launch"), ("deepspeed", "deepspeed")],
)
def test_arguments_arrive_whole(libraries, subject, launcher):
    (found,) = results(libraries, job(subject, "launcher-arguments"))
    assert_passes([found])
    assert found.variant == launcher


def torchrun_splits_at_spaces():
    from torch.distributed import run

    original = run.run

    def split(args):
        args.training_script_args = " ".join(args.training_script_args).split(" ")
        original(args)

    run.run = split


def test_split_arguments_are_a_fault(libraries):
    found = first_failure(libraries, job("ddp", "launcher-arguments"), torchrun_splits_at_spaces)
    assert (found.status, found.reason) == ("fault", "torchrun was given 'two words', and rank 0 got 'two'.")
