"""Makes one run choose the experts that another chose.

Where two experts' scores are nearly tied, rounding decides between them, and the gradient jumps. That is no
fault. So a run's top-k choices are recorded, and its float64 reference is given them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def recording_choices(choices: list[Tensor]) -> AbstractContextManager[None]:
    """Appends the indices that each ``topk`` returns."""

    def record(scores: Tensor, dim: int, found: Any) -> Any:
        choices.append(found.indices.to("cpu", copy=True))
        return found

    return _after_topk(record)


def repeating_choices(choices: Sequence[Tensor]) -> AbstractContextManager[None]:
    """Each ``topk`` returns the next of `choices`, and its own scores there. Past the last, it chooses."""
    left = iter(choices)

    def repeat(scores: Tensor, dim: int, found: Any) -> Any:
        chosen = next(left, None)
        if chosen is None or chosen.shape != found.indices.shape:
            return found
        chosen = chosen.to(scores.device)
        return type(found)((scores.gather(dim, chosen), chosen))

    return _after_topk(repeat)


@contextlib.contextmanager
def _after_topk(then: Callable[[Tensor, int, Any], Any]) -> Iterator[None]:
    original = torch.topk

    def topk(input: Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
        return then(input, dim, original(input, k, dim, *args, **kwargs))

    with mock.patch.object(torch, "topk", topk), mock.patch.object(Tensor, "topk", topk):
        yield
