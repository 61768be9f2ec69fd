"""Turns dropout off, whether a model asks for it by a module or by a call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

#: What every dropout of ``torch.nn`` and ``torch.nn.functional`` comes down to, however it was imported.
_KERNELS = ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")


@contextlib.contextmanager
def dropout_off() -> Iterator[None]:
    """For the whole process, and for attention's dropout too. Models stay in training mode."""
    with contextlib.ExitStack() as stack:
        for name in (*_KERNELS, *(f"{kernel}_" for kernel in _KERNELS)):
            stack.enter_context(mock.patch.object(torch._VF, name, lambda tensor, *_, **__: tensor))
        attention = _without_dropout(functional.scaled_dot_product_attention)
        stack.enter_context(mock.patch.object(functional, "scaled_dot_product_attention", attention))
        yield


def _without_dropout(attention: Callable[..., Any]) -> Callable[..., Any]:
    # Context parallelism puts its own attention in place under this function's name.
    @functools.wraps(attention)
    def attend(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            return attention(*args[:4], 0.0, *args[5:], **kwargs)
        return attention(*args, **(kwargs | {"dropout_p": 0.0}))

    return attend
