"""The ways to average a step: the weight that each micro-batch's mean loss gets."""

from __future__ import annotations

import torch
from torch import Tensor

MEAN_OF_MEANS = "mean-of-means"
RANK_MEANS = "mean-of-rank-means"
TOKEN_MEAN = "token-mean"

#: How each reads in a diagnosis.
WEIGHTINGS = {
    MEAN_OF_MEANS: "a mean of means: micro-batches are weighted equally, not by token count",
    TOKEN_MEAN: "a token mean: micro-batches are weighted by token count, not equally",
    # Last, because on one rank it is the token mean.
    RANK_MEANS: "a mean of means over the ranks: each divides by its own token count, not by the total",
}


def weighting(name: str, counts: Tensor) -> Tensor:
    """The weights by [rank, micro-batch], given each micro-batch's number of labels."""
    if name == TOKEN_MEAN:
        return counts / counts.sum()
    if name == RANK_MEANS:
        return counts / counts.sum(dim=1, keepdim=True) / len(counts)
    return torch.full_like(counts, 1 / counts.numel())
