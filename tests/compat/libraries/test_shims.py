import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from shardgate_compat.libraries import install_shims


def first_gather_when_the_second_has_started():
    import deepspeed.comm

    install_shims(set())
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


def prepared_by_accelerate(fsdp, precision):
    import accelerate

    used = set()
    install_shims(used)
    accelerator = accelerate.Accelerator(
        mixed_precision=precision,
        fsdp_plugin=accelerate.FullyShardedDataParallelPlugin(fsdp_version=2) if fsdp else None,
        kwargs_handlers=[accelerate.GradScalerKwargs(init_scale=32.0)],
    )
    return (
        accelerator.distributed_type.value,
        accelerator.scaler and accelerator.scaler.get_scale(),
        used - {"accelerate-cpu-ranks"},
    )


@pytest.mark.parametrize(
    ("fsdp", "precision", "expected"),
    [
        (False, "no", ("MULTI_CPU", None, set())),
        (True, "no", ("FSDP", None, {"accelerate-fsdp"})),
        (False, "fp16", ("MULTI_CPU", 32.0, {"accelerate-fp16"})),
    ],
)
def test_a_shim_acts_only_when_the_script_asks_for_what_it_provides(libraries, fsdp, precision, expected):
    assert libraries.run(prepared_by_accelerate, fsdp, precision) == [expected] * 2


def test_shims_wait_for_their_library(tmp_path):
    code = """
import sys
from shardgate_compat.libraries import install_shims
install_shims(used := set())
assert "torch" not in sys.modules
import torch
torch.save(torch.ones(1), "saved")
assert not used
torch.load("saved", map_location="cpu:0")
assert used == {"numbered-cpu"}
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
