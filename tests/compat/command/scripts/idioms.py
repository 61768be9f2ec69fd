"""Each line of IDIOMS runs on a machine with GPUs and NCCL, and is not False there. It prints the others."""

# ruff: noqa: F401, E501
import copy
import os
from concurrent.futures import ThreadPoolExecutor

import flash_attn
import torch
import torch.distributed as dist
from flash_attn.ops.triton.layer_norm import layer_norm_fn, rms_norm_fn
from safetensors.torch import load_file, save_file
from torch import nn
from torch.cuda import Stream
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel
from torch.utils.checkpoint import checkpoint

IDIOMS = """
x.cuda().add_(1).sum() == 8 and x.sum() == 4
x.to(gpu).add_(1).sum() == 8 and x.sum() == 4
(y := x.cuda()).cuda() is y and y.to(gpu) is y and y.to(y.device) is y
(y := x.cuda() * 1).cpu().add_(1).sum() == 8 and y.to("cpu").add_(1).sum() == 8 and y.sum() == 4
(y := x.cuda().cpu()).cpu() is y
linear.weight.to(gpu) is linear.weight
linear.weight.data.to(gpu).data_ptr() == linear.weight.data_ptr()
x.cuda().is_cuda and linear.weight.is_cuda and not x.is_cuda and not x.cuda().cpu().is_cuda
(linear(x).sum().backward(), linear.bias.grad.to(gpu).zero_()) and linear.bias.grad.sum() == 0
(y := copy.deepcopy(linear)).bias.data.cuda().zero_().sum() == y.bias.abs().sum()
ThreadPoolExecutor().submit(lambda: x.cuda()).result().is_cuda
x.to(rank).get_device() == rank
x.to(device=0).to(gpu, torch.half).dtype == torch.half
x.pin_memory().cuda(0, non_blocking=True)
torch.empty(2, pin_memory=True)
torch.tensor([1], device=torch.cuda.current_device()).is_cuda
linear.to(0).to(device=0).to("cuda", torch.float32).cuda(0).to_empty(device="cuda")
nn.DataParallel(linear, device_ids=[0, 1])(x)
x.type(torch.cuda.LongTensor).dtype == x.type("torch.cuda.LongTensor").dtype == torch.long
torch.cuda.FloatTensor([1.0])
torch.set_default_tensor_type("torch.cuda.FloatTensor")
within(gpu, lambda: nn.Linear(2, 2))
within(torch.cuda.device(0)) and within(torch.cuda.nvtx.range("a")) and within(torch.cuda.stream(Stream()))
torch.cuda.nvtx.range("a")(lambda: 3)() == 3
torch.rand(2, device=gpu, generator=torch.Generator(device=gpu).manual_seed(0))
isinstance(torch.Generator("cuda"), torch.Generator) and isinstance(torch.default_generator, torch.Generator)
within(torch.random.fork_rng(devices=[gpu]), draw) == draw()
(state := torch.cuda.get_rng_state(gpu), draw())[1] == (torch.cuda.set_rng_state(state), draw())[1]
(states := torch.cuda.get_rng_state_all(), draw())[1] == (torch.cuda.set_rng_state_all(states), draw())[1]
torch.cuda.initial_seed() + len(torch.cuda.random.get_rng_state())
torch.cuda.get_device_capability(device=0) >= (8, 0) and torch.cuda.get_device_properties(device=0).name
torch.cuda.memory.max_memory_allocated() + torch.cuda.memory_stats()["active_bytes.all.peak"] == 0
torch.accelerator.max_memory_allocated() + torch.cuda.utilization() + torch.cuda.max_memory_cached() == 0
torch.cuda.memory._record_memory_history()
torch.cuda.is_current_stream_capturing() is False
torch.cuda.nccl.version() >= (2, 10) and torch.version.cuda >= "11" and torch.backends.cudnn.version() > 0
Stream().record_event().query() and torch.cuda.current_stream().wait_stream(Stream())
torch.cuda.Event(enable_timing=True).elapsed_time(torch.cuda.Event()) >= 0
torch.accelerator.current_accelerator().type == "cuda" and torch.get_device_module().device_count() == 2
autocast(lambda: linear(x).dtype) == torch.float16 and not torch.is_autocast_enabled("cuda")
within(torch.cuda.amp.autocast(dtype=torch.bfloat16), lambda: torch.get_autocast_dtype("cuda")) == torch.bfloat16
autocast(torch.is_autocast_enabled)
autocast(lambda: within(torch.cuda.amp.autocast(enabled=False), lambda: linear(x).dtype)) == torch.float32
autocast(lambda: {f(linear(x)).dtype for f in (nn.LayerNorm(2), nn.Softmax(1), torch.exp, torch.sum)}) == {x.dtype}
autocast(lambda: nn.LSTM(2, 2).cuda()(x[None].cuda()))
autocast(lambda: checkpoint(block, x, use_reentrant=False)).backward()
torch.cuda.amp.GradScaler().is_enabled() and torch.amp.GradScaler(device="cuda").is_enabled()
not torch.optim.AdamW(linear.parameters(), capturable=True).defaults["capturable"]
within(sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), lambda: F.scaled_dot_product_attention(q, q, q))
flex_attention.flex_attention(q, q, q, block_mask=causal()).allclose(attended, atol=1e-5)
flex_attention.flex_attention(q, q, q, lambda score, b, h, i, j: score + i - j).sum().backward()
flash_attn.flash_attn_func(*[q.transpose(1, 2)] * 3, 0.0, None, True).transpose(1, 2).allclose(attended, atol=1e-5)
layer_norm_fn(q, q[0, 0, 0], q[0, 0, 1], q).allclose(F.layer_norm(2 * q, [16], *q[0, 0, :2], 1e-6), atol=1e-5)
rms_norm_fn(q, q[0, 0, 0], None).allclose(F.rms_norm(q, [16], q[0, 0, 0], 1e-6), atol=1e-5)
(save_file({"a": x}, f"{rank}.st"), load_file(f"{rank}.st", device="cuda"))
dist.get_backend() == "nccl" and dist.is_torchelastic_launched() and os.environ["TORCHELASTIC_RESTART_COUNT"]
dist.new_group(backend="nccl", pg_options=dist.ProcessGroupNCCL.Options(is_high_priority_stream=True))
dist.reduce_scatter_tensor(y := torch.zeros(2), x.flatten(), async_op=True).get_future().wait() or y.sum() == 4
dist.all_gather_into_tensor(y := torch.zeros(2, 2), torch.full([2], 1.0 * rank)) or y[1].sum() == 2
dist.reduce_scatter_tensor(y := torch.zeros(2), x.flatten(), dist._make_nccl_premul_sum(0.25)) or y.sum() == 1
dist.all_reduce(x, op=dist._make_nccl_premul_sum(0.25)) or x.sum() == 2
normalises_as_one_batch()
"""

dist.init_process_group("nccl")
rank, gpu = dist.get_rank(), torch.device("cuda", 0)
q = torch.randn(1, 2, 16, 16, device=gpu, requires_grad=True)
attended = F.scaled_dot_product_attention(q, q, q, is_causal=True)


def within(context, then=lambda: True):
    with context:
        return then()


def autocast(then):
    return within(torch.autocast("cuda"), then)


def draw():
    return torch.rand(1, device=gpu).item()


def block(hidden):
    return (linear(hidden).softmax(-1) * torch.arange(2, device="cuda")).sum()


def causal():
    return flex_attention.create_block_mask(lambda b, h, i, j: i >= j, None, None, 16, 16, device="cuda")


def normalises_as_one_batch():
    images, weights = torch.randn(2, 5, 3, 4, generator=torch.Generator().manual_seed(0))
    mine = slice(2, None) if rank else slice(2)
    found = []
    for layer, rows in ((nn.BatchNorm1d(3), slice(None)), (nn.SyncBatchNorm(3), mine)):
        leaf = images.clone().requires_grad_()
        output = layer.cuda()(leaf[rows])
        found.append(
            [*torch.autograd.grad(output, leaf, weights[rows]), layer.running_mean, layer.running_var]
        )
        found[-1][0] = found[-1][0][mine]
    torch.testing.assert_close(*found)


wrong = []
for line in IDIOMS.strip().splitlines():
    x, linear = torch.ones(2, 2), nn.Linear(2, 2).cuda()
    try:
        value = eval(compile(line, __file__, "eval"))
        if isinstance(value, (bool, torch.BoolTensor)) and not value:
            wrong.append(line)
    except Exception as error:
        wrong.append(f"{line}: {error!r}"[:400])
print("\n".join(wrong) or "All idioms hold.")
