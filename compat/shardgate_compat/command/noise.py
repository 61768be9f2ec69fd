"""Gives every sample of a batch the same noise, so that it does not matter which batch a sample is in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardgate_compat.patches import around


def steady_noise(is_on: Callable[[], bool]) -> None:
    """While `is_on`, all rows of a draw are alike, and depend on nothing but their shape."""
    draws = {"randn": torch.randn, "rand": torch.rand}

    def repeat_row(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def wrapper(original: Any, *args: Any, **kwargs: Any) -> Tensor:
            drawn: Tensor = original(*args, **kwargs)
            if is_on():
                drawn.data.copy_(draw(drawn.shape[1:], generator=torch.Generator().manual_seed(0)))
            return drawn

        return wrapper

    for name, draw in draws.items():
        around(torch, name)(repeat_row(draw))
        around(torch, f"{name}_like")(repeat_row(draw))

    @around(torch, "randint")
    def middle(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Such as a diffusion model's time step."""
        drawn: Tensor = original(*args, **kwargs)
        bounds = [arg for arg in (*args, kwargs.get("low"), kwargs.get("high")) if isinstance(arg, int)]
        return drawn.fill_(sum(bounds) // 2) if is_on() and bounds else drawn
