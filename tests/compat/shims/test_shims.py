import time

import torch
import torch.distributed as dist

from shardgate_compat.shims import SHIMS


def first_gather_when_the_second_has_started():
    import deepspeed.comm

    for name in ("deepspeed-no-shm", "deepspeed-ordered-gathers"):
        SHIMS[name].apply(lambda: None)
    deepspeed.comm.init_distributed("gloo")
    first, second = torch.zeros(2), torch.zeros(2)
    time.sleep(0.3 * dist.get_rank())  # Without the shim, rank 0 would look before rank 1 has sent.
    deepspeed.comm.all_gather_into_tensor(first, torch.ones(1), async_op=True)
    last = deepspeed.comm.all_gather_into_tensor(second, torch.ones(1), async_op=True)
    seen = first.tolist()
    last.wait()
    return seen


def test_deepspeeds_gathers_end_in_order(libraries):
    assert libraries.run(first_gather_when_the_second_has_started) == [[1.0, 1.0]] * 2
