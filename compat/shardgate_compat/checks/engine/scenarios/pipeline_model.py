"""The pipeline's layers and data. The function needs torch alone, so a standalone script can quote it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

WIDTH = 13
LAYERS_A_STAGE = 3


def layers_and_data(
    stages: int, samples: int, seed: int = 0, tied: bool = False
) -> tuple[list[nn.Module], Tensor, Tensor]:
    """Three layers a stage, inputs and labels, for a mean squared error. Every precision holds the values.

    With `tied` the first layer is also the last, as an embedding is.
    """
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(*shape, generator=generator)).bfloat16().half().float()

    layers: list[nn.Module] = []
    for _ in range(stages):
        middle = nn.Sequential(nn.Linear(13, 17), nn.Tanh(), nn.Linear(17, 13))
        layers += [nn.Linear(13, 13, bias=False), middle, nn.Linear(13, 13, bias=False)]
    for parameter in nn.Sequential(*layers).parameters():
        parameter.data = draw(*parameter.shape, scale=parameter.shape[-1] ** -0.5)
    if tied:
        layers[-1] = layers[0]
    inputs, labels = draw(samples, 2, 13).unbind(1)
    return layers, inputs, labels
