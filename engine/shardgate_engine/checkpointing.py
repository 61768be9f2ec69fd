"""Activation checkpointing, under DeepSpeed's name. torch's own works too, reentrant or not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

__all__ = ["checkpoint"]


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, keep none of its activations, and call it again in the backward pass."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)
