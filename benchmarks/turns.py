"""Timing contenders in turns on the same ranks, so that a slow moment of the machine hits all alike."""

import os
import statistics
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from shardgate_compat.ranks import Launcher
from shardgate_compat.worker.preload import cell_environment


@contextmanager
def launcher(device, modules, variables=()):
    """Gives a function that runs ``body(*arguments, device)`` on two ranks of one thread each.

    On a machine with one GPU it is one rank.
    """
    world = min(2, torch.cuda.device_count()) if device == "cuda" else 2
    with ExitStack() as stack:
        with mock.patch.dict(os.environ, cell_environment(device) | dict(variables)):
            ranks = stack.enter_context(Launcher(preload=("torch._dynamo", *modules)))
        yield lambda *call: ranks.run(
            as_under_torchrun, *call, device, world=world, device=device, deadline=3600
        )


def as_under_torchrun(body, *arguments):
    """Our launcher makes threads wait their turn, which a real job does not."""
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setscheduler(int(thread.name), os.SCHED_OTHER, os.sched_param(0))
    return body(*arguments)


def deepspeed():
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None  # it would compile for minutes
    return deepspeed


def median_seconds(steps, seconds, device):
    """Of each step, over as many rounds as fit in `seconds`, and at least five."""

    def now():
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    times, end, late = {name: [] for name in steps}, now() + seconds, torch.zeros(1, device=device)
    while len(next(iter(times.values()))) < 5 or not late:
        for name, step in steps.items():
            dist.barrier()
            start = now()
            step()
            times[name].append(now() - start)
        dist.broadcast(late.fill_(now() > end), 0)
    # A step is over when the slower rank is.
    slower = torch.tensor(list(times.values()), device=device)
    dist.all_reduce(slower, dist.ReduceOp.MAX)
    return dict(zip(times, map(statistics.median, slower.tolist()), strict=True))


def assert_same_update(before, after):
    """Each contender's change of weights is the first one's. Adam makes noise of a gradient near zero."""
    wanted, *_ = updates = [weights - before for weights in after.values()]
    for name, update in zip(after, updates, strict=True):
        error = float((update - wanted).norm() / wanted.norm())
        assert error < 1e-3, f"{name} computes another update: it is {error:.2g} off"
