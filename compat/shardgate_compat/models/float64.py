"""Runs a model in float64 although it was not written for that."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class InFloat64(TorchFunctionMode):
    """Surrounds the forward pass of a model whose weights are float64.

    Models upcast norms and softmaxes to fp32 for accuracy, which here would be a downcast: with `widen`
    they get float64. The grouped kernel for experts has no float64, and is computed group by group.
    """

    def __init__(self, widen: bool = True) -> None:
        super().__init__()
        self._widen = widen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("_grouped_mm", "grouped_mm") and args[1].dim() > args[0].dim():
            func = _by_group
        if self._widen:
            if func in (torch.full, torch.tensor) and args and type(args[-1]) is float:
                kwargs = {"dtype": torch.float64} | kwargs
            func = Tensor.double if func is Tensor.float else func
            args = [torch.float64 if arg is torch.float32 else arg for arg in args]
            kwargs = {k: torch.float64 if v is torch.float32 else v for k, v in kwargs.items()}
        return func(*args, **kwargs)


def _by_group(
    rows: Tensor, matrices: Tensor, offs: Tensor, bias: None = None, out_dtype: Any = None
) -> Tensor:
    """Each matrix takes the rows up to its offset. Rows past the last belong to none."""
    ends = [0, *offs.tolist()]
    products = [
        rows[start:end] @ matrix for (start, end), matrix in zip(pairwise(ends), matrices, strict=True)
    ]
    return torch.cat([*products, rows.new_zeros(len(rows) - ends[-1], matrices.shape[-1])])
