"""What NCCL does and gloo does not, and the batch norm that is built on it."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardgate_compat.patches import around


def fit_collectives() -> None:
    def gather(original: Any, output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """NCCL fills an output of any shape, such as a stack. gloo takes only a concatenation."""
        if output_tensor.shape[1:] != input_tensor.shape[1:]:
            output_tensor = output_tensor.view(-1, *input_tensor.shape[1:])
        return original(output_tensor, input_tensor, *args, **kwargs)

    for name in ("all_gather_into_tensor", "all_gather_single"):
        around(dist, name)(gather)

    for name in ("all_reduce", "reduce_scatter_tensor", "reduce_scatter_single"):
        around(dist, name)(_multiply_first)

    @around(dist.Work, "get_future")
    def get_future(original: Any, work: Any) -> Any:
        try:
            return original(work)
        except RuntimeError:  # gloo's reduce-scatter has none.
            work.wait()
            done: Any = torch.futures.Future()
            done.set_result([])
            return done

    around(torch.nn.SyncBatchNorm, "forward")(_normalise_across_ranks)
    # All that it does is to refuse a CPU.
    around(torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle")(lambda *_: None)


def _multiply_first(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Only NCCL can multiply by a factor as it sums. FSDP2 asks for that when it is given a divisor."""
    if not any(_is_weighted_sum(value) for value in (*args, *kwargs.values())):
        return original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    _, factor = given["op"].__getstate__()
    if "input" in given:
        given["input"] = given["input"] * factor
    else:
        given["tensor"].mul_(factor)
    return original(**(given | {"op": dist.ReduceOp.SUM}))


def _is_weighted_sum(value: Any) -> bool:
    return bool(type(value).__name__ == "ReduceOp" and value == dist.ReduceOp.PREMUL_SUM)


class _SumOfRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
        context.group, total = group, tensor.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _SumOfRanks.apply(gradient, context.group), None  # type: ignore[no-untyped-call]


def _normalise_across_ranks(original: Any, layer: Any, input: Tensor) -> Any:
    if not (layer.training and dist.is_initialized()):
        return original(layer, input)
    layer._check_input_dim(input)
    # In float64, a variance can be taken from the sum of squares.
    values = input.double().movedim(1, -1)
    rows = values.reshape(-1, values.shape[-1])
    own = torch.cat([rows.sum(0), rows.square().sum(0), rows.new_full([1], len(rows))])
    total = _SumOfRanks.apply(own, layer.process_group)  # type: ignore[no-untyped-call]
    count = total[-1].detach()
    mean, mean_square = (total[:-1] / count).chunk(2)
    variance = mean_square - mean.square()
    if layer.track_running_stats:
        layer.num_batches_tracked.add_(1)
        share = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        for running, seen in (
            (layer.running_mean, mean),
            (layer.running_var, variance * count / (count - 1)),
        ):
            running.lerp_(seen.detach().to(running.dtype), share)
    output = (values - mean) * (variance + layer.eps).rsqrt()
    if layer.weight is not None:
        output = output * layer.weight
    if layer.bias is not None:
        output = output + layer.bias
    return output.movedim(-1, 1).to(input.dtype).contiguous()
