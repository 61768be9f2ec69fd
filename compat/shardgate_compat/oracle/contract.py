"""What each subject promises: the weight that every micro-batch's mean loss gets in a step."""

from __future__ import annotations

import torch
from torch import Tensor

from shardgate_compat.subjects.trial import Trial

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


def promises(trial: Trial) -> tuple[str, ...]:
    """The weightings that are right for this trial. With equal label counts they are all the same."""
    if trial.job.subject != "trainer" or not trial.ragged:
        return (MEAN_OF_MEANS,)
    specimen = trial.specimen
    if not (specimen.task.causal and specimen.from_transformers):
        # Trainer leaves it to such a model whether it divides by the count that it is offered.
        return (TOKEN_MEAN, MEAN_OF_MEANS, RANK_MEANS)
    if trial.job.setup.trainer.get("average_tokens_across_devices") is False:
        return (RANK_MEANS,)
    return (TOKEN_MEAN,)


def share(trial: Trial, micro_batches: int) -> float:
    """In a short last window accelerate still divides by the accumulation count. Trainer does not."""
    return micro_batches / trial.job.setup.accumulate if trial.job.subject == "accelerate" else 1.0
