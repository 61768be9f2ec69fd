"""What a model is trained to do: awkward samples for it, and its standard loss from the logits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

Batch = dict[str, Tensor]
#: Called with a count and a generator; the flag asks for rows that differ in their number of labels.
Sampler = Callable[[int, Generator, bool], Batch]
#: Called with the model's output, the batch and the label smoothing.
Loss = Callable[[Mapping[str, Any], Batch, float], Tensor]

IGNORED = -100
LENGTH = 11
#: Ids below this are left to padding and the other special tokens.
FIRST_TOKEN = 4
TARGETS = ("labels", "start_positions", "end_positions")


@dataclass(frozen=True)
class Task:
    name: str
    sample: Sampler
    #: None where only the model knows its loss.
    loss: Loss | None
    #: Whether there is a label for each token, so that rows can differ in how many count.
    per_token: bool = False
    causal: bool = False
    #: Whether the samples are the user's, whose label counts are what they are.
    given: bool = False

    def count(self, batch: Batch) -> int:
        """How many terms the batch's loss is the mean of."""
        if not self.per_token:
            return len(next(iter(batch.values())))
        return int((batch["labels"][:, int(self.causal) :] != IGNORED).sum())


def select(samples: Batch, rows: tuple[int, ...]) -> Batch:
    return {key: value[list(rows)] for key, value in samples.items()}


def place(batch: Batch, device: torch.device | str, dtype: torch.dtype) -> Batch:
    return {k: v.to(device, dtype if v.is_floating_point() else None) for k, v in batch.items()}


def causal_lm(vocabulary: int) -> Task:
    def sample(count: int, generator: Generator, ragged: bool) -> Batch:
        tokens = _tokens(vocabulary, (count, LENGTH), generator)
        return {"input_ids": tokens, "labels": _mask(tokens, generator, ragged)}

    return Task("causal language model", sample, _next_token_loss, per_token=True, causal=True)


def token_labelling(name: str, vocabulary: int, classes: int) -> Task:
    def sample(count: int, generator: Generator, ragged: bool) -> Batch:
        labels = torch.randint(classes, (count, LENGTH), generator=generator)
        tokens = _tokens(vocabulary, (count, LENGTH), generator)
        return {"input_ids": tokens, "labels": _mask(labels, generator, ragged)}

    return Task(name, sample, _label_loss, per_token=True)


def sequence_to_sequence(vocabulary: int) -> Task:
    def sample(count: int, generator: Generator, ragged: bool) -> Batch:
        source, prompt, target = _tokens(vocabulary, (3, count, LENGTH), generator)
        return {"input_ids": source, "decoder_input_ids": prompt, "labels": _mask(target, generator, ragged)}

    return Task("sequence-to-sequence model", sample, _label_loss, per_token=True)


def sequence_classification(vocabulary: int, classes: int, last_token: int | None = None) -> Task:
    """`last_token` is for encoder-decoders, which classify from their end-of-sequence token."""

    def inputs(count: int, generator: Generator) -> Tensor:
        tokens = _tokens(vocabulary, (count, LENGTH), generator)
        if last_token is not None:
            tokens[:, -1] = last_token
        return tokens

    return _classification("sequence classifier", "input_ids", inputs, classes)


def multiple_choice(vocabulary: int) -> Task:
    def inputs(count: int, generator: Generator) -> Tensor:
        return _tokens(vocabulary, (count, 3, LENGTH), generator)

    return _classification("multiple-choice model", "input_ids", inputs, 3)


def image_classification(shape: tuple[int, ...], classes: int) -> Task:
    return _classification("image classifier", "pixel_values", partial(floats, shape), classes)


def question_answering(vocabulary: int) -> Task:
    def sample(count: int, generator: Generator, ragged: bool) -> Batch:
        start, end = torch.randint(LENGTH, (2, count), generator=generator)
        tokens = _tokens(vocabulary, (count, LENGTH), generator)
        return {"input_ids": tokens, "start_positions": start, "end_positions": end}

    def loss(output: Mapping[str, Any], batch: Batch, smoothing: float) -> Tensor:
        start = functional.cross_entropy(output["start_logits"], batch["start_positions"])
        return (start + functional.cross_entropy(output["end_logits"], batch["end_positions"])) / 2

    return Task("question-answering model", sample, loss)


def regression(inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Task:
    def sample(count: int, generator: Generator, ragged: bool) -> Batch:
        return {"inputs": floats(inputs, count, generator), "labels": floats(outputs, count, generator)}

    def loss(output: Mapping[str, Any], batch: Batch, smoothing: float) -> Tensor:
        return functional.mse_loss(output["logits"], batch["labels"].to(output["logits"].dtype))

    return Task("regression", sample, loss)


def _classification(name: str, key: str, inputs: Callable[[int, Generator], Tensor], classes: int) -> Task:
    def sample(count: int, generator: Generator, ragged: bool) -> Batch:
        labels = torch.randint(classes, (count,), generator=generator)
        return {key: inputs(count, generator), "labels": labels}

    return Task(name, sample, _label_loss)


def _tokens(vocabulary: int, shape: tuple[int, ...], generator: Generator) -> Tensor:
    return torch.randint(min(FIRST_TOKEN, vocabulary // 2), vocabulary, shape, generator=generator)


def floats(shape: tuple[int, ...], count: int, generator: Generator) -> Tensor:
    """Values that every precision holds exactly."""
    return torch.randn(count, *shape, generator=generator).bfloat16().half().float()


def _mask(labels: Tensor, generator: Generator, ragged: bool) -> Tensor:
    """Ignore a prompt at the start of each row.

    The first label is always ignored: a causal model never predicts it, and whether it is counted all
    the same is a question of its own.
    """
    prompts = torch.ones(len(labels), 1, dtype=torch.long)
    if ragged:
        choices = torch.tensor([1, 2, LENGTH // 2, LENGTH - 2, LENGTH - 1])
        prompts = choices[torch.randint(len(choices), prompts.shape, generator=generator)]
    return labels.masked_fill(torch.arange(LENGTH) < prompts, IGNORED)


def _label_loss(output: Mapping[str, Any], batch: Batch, smoothing: float) -> Tensor:
    logits = output["logits"]
    return functional.cross_entropy(
        logits.reshape(-1, logits.shape[-1]), batch["labels"].reshape(-1), label_smoothing=smoothing
    )


def _next_token_loss(output: Mapping[str, Any], batch: Batch, smoothing: float) -> Tensor:
    labels = batch["labels"]
    logits = output["logits"][:, -labels.shape[1] :]  # Those of an image may come first.
    return _label_loss({"logits": logits[:, :-1]}, {"labels": labels[:, 1:]}, smoothing)
