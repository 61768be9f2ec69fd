"""Models as users would write them, for ``--model module:factory``."""

import torch
from torch import nn


def language_model():
    return nn.Sequential(nn.Embedding(29, 7), nn.Dropout(0.5), nn.Linear(7, 29))


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv1d(3, 5, 3)
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, left, right):
        return (self.temperature * (self.encoder(left) - self.encoder(right))).tanh().square().mean()


def with_samples():
    return Contrastive(), {"left": torch.randn(9, 3, 6), "right": torch.randn(9, 3, 6)}


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


def noisy():
    return Noisy(3, 3)


class Cancelling(nn.Linear):
    def forward(self, x):
        return (super().forward(x) + 300) - 300


def cancelling():
    return nn.Sequential(Cancelling(3, 3), nn.Linear(3, 2))


def too_large():
    return nn.Linear(3000, 3000)


def broken():
    raise ValueError("no such layer")


def no_model():
    return 3


def no_hint():
    return Contrastive()
