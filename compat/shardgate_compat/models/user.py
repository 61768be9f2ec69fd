"""The user's own model, named as ``module:factory``."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor, nn

from shardgate_compat.models import tasks
from shardgate_compat.models.miniatures import WithLoss
from shardgate_compat.models.specimen import MAX_PARAMETERS, Specimen
from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.verdict import Unchecked

_RETURNS = "a torch.nn.Module, or (model, samples) where samples is a dict of tensors with a row a sample"


def from_factory(name: str, directory: str) -> Specimen:
    made = _call_factory(name, directory)
    model, samples = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise BadInput(f"--model {name} returned {type(model).__name__}. Return {_RETURNS}.")
    size = sum(p.numel() for p in model.parameters())
    if size > MAX_PARAMETERS:
        raise BadInput(
            f"--model {name} has {size:,} parameters and the limit is {MAX_PARAMETERS:,}. "
            "Return the same architecture, narrower and with fewer layers."
        )
    if not any(p.requires_grad for p in model.parameters()):
        raise BadInput(f"--model {name} has no parameter that requires a gradient.")
    model.cpu()
    known = _known_to_transformers(model)
    if samples is None:
        return known or from_module(model, name)
    task = _given_samples(samples, name)
    if known and known.task.causal and task.per_token:
        # Its labels are shifted, and Trainer promises it the mean over all tokens.
        return dataclasses.replace(
            known, task=dataclasses.replace(known.task, sample=task.sample, given=True)
        )
    model.register_forward_hook(_name_the_loss)
    return Specimen(model, task, _hidden(model))


def _known_to_transformers(model: nn.Module) -> Specimen | None:
    if not any(base.__name__ == "PreTrainedModel" for each in model.modules() for base in type(each).__mro__):
        return None
    from shardgate_compat.models import pretrained

    return pretrained.from_instance(model)


def from_module(model: nn.Module, name: str) -> Specimen:
    """Work out the samples for a plain module from its first layer and what it returns."""
    first = next((m for m in model.modules() if isinstance(m, (nn.Embedding, nn.Linear))), None)
    if isinstance(first, nn.Embedding) and "labels" in inspect.signature(model.forward).parameters:
        language = tasks.causal_lm(first.num_embeddings)
        model.register_forward_hook(_name_the_loss)
        task = tasks.Task("model", language.sample, loss=None, per_token=True)
        return Specimen(model, task, _hidden(model))
    try:
        task = _guess_task(model, first)
    except Exception as error:
        raise BadInput(
            f"--model {name}: cannot tell what the model takes ({error}). "
            "Return (model, samples), where model(**samples) gives the loss."
        ) from None
    return Specimen(WithLoss(model, task), task, _hidden(model))


@torch.no_grad()
def _guess_task(model: nn.Module, first: nn.Module | None) -> tasks.Task:
    if isinstance(first, nn.Linear):
        outputs = model.float()(torch.zeros(2, first.in_features))
        return tasks.regression((first.in_features,), tuple(outputs.shape[1:]))
    if not isinstance(first, nn.Embedding):
        raise ValueError("it has no Embedding or Linear layer")
    logits = model(torch.zeros(2, tasks.LENGTH, dtype=torch.long))
    if logits.dim() == 2:
        return tasks.sequence_classification(first.num_embeddings, logits.shape[-1])
    if logits.shape[-1] == first.num_embeddings:
        return tasks.causal_lm(first.num_embeddings)
    return tasks.token_labelling("token classifier", first.num_embeddings, logits.shape[-1])


def _call_factory(name: str, directory: str) -> Any:
    source, _, attribute = name.rpartition(":")
    root = Path(directory).resolve()
    if source.endswith(".py"):
        root, source = (root / source).parent, Path(source).stem
    # Last on the path, so that a folder of configs called deepspeed/ cannot shadow the library.
    sys.path.extend(str(path) for path in (root, root / "src") if str(path) not in sys.path)
    try:
        factory = getattr(importlib.import_module(source), attribute, None)
        if callable(factory):
            return factory()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError):
            if f"{source}.".startswith(f"{error.name}."):
                raise BadInput(f"--model {name}: there is no module {source} in {root}.") from None
            raise Unchecked(
                f"{name} needs {error.name}, which is not installed. Add it with --with."
            ) from None
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.startswith(str(root))]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise BadInput(f"--model {name} raised {type(error).__name__}{place}: {error}") from None
    raise BadInput(f"--model {name}: {source} has no function or class called {attribute}.")


def _given_samples(samples: Any, name: str) -> tasks.Task:
    tensors = isinstance(samples, Mapping) and all(
        isinstance(v, Tensor) and v.dim() for v in samples.values()
    )
    if not tensors or len(rows := {len(v) for v in samples.values()}) != 1 or min(rows) < 2:
        raise BadInput(
            f"--model {name} must return {_RETURNS}, and the same number of rows (2 or more) in each."
        )
    held = tasks.place(dict(samples), "cpu", torch.float32)

    def sample(count: int, generator: Generator, ragged: bool) -> tasks.Batch:
        order = torch.cat(
            [torch.randperm(min(rows), generator=generator) for _ in range(count // min(rows) + 1)]
        )
        return tasks.select(held, tuple(order[:count].tolist()))

    labels = held.get("labels")
    per_token = labels is not None and labels.dim() == 2 and not labels.is_floating_point()
    return tasks.Task("model", sample, loss=None, per_token=per_token, given=True)


def _name_the_loss(module: nn.Module, arguments: Any, output: Any) -> Any:
    """Trainer cannot take a bare tensor. A hook fixes that and leaves the signature, which Trainer reads."""
    return {"loss": output} if isinstance(output, Tensor) else output


def _hidden(model: nn.Module) -> int:
    widths = sorted(p.shape[-1] for p in model.parameters() if p.dim() == 2)
    return widths[len(widths) // 2] if widths else 8
