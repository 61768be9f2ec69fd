"""Gives images and sound to the transformers models that take them.

Each family wants them in a form of its own, which only its processor knows, and a miniature has none. So the
usual forms are tried, and the first is kept with which the model runs and its output depends on them.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn

from shardgate_compat.models import tasks
from shardgate_compat.models.dropout import dropout_off
from shardgate_compat.models.roles import Role, role_of
from shardgate_compat.models.specimen import loss_of
from shardgate_compat.models.tasks import IGNORED, Batch, Task
from shardgate_compat.protocol.verdict import Unchecked

_GRID = 4
_FRAMES = 64
_WAVE = 4000
_MOST_TOKENS = 300
#: Where a model is told which tokens stand for the image.
_MARKS = ("mm_token_type_ids", "token_type_ids")
#: What is the same in every form, for a model that takes it.
_ALWAYS = {
    "qformer_input_ids": torch.arange(_GRID),
    "image_merge_sizes": torch.tensor(1),
    "target_sizes": torch.tensor([_GRID, _GRID]),
}


@dataclass(frozen=True)
class Form:
    """One sample's image or sound: the argument and its shape, and what describes it."""

    argument: str
    shape: tuple[int, ...]
    beside: dict[str, Tensor] = field(default_factory=dict)
    #: For a model that takes the patches of all samples as one list: what makes that of a batch.
    join: Callable[[Batch], Batch] | None = None


def with_media(model: Any, task: Task) -> Task:
    """`task` with an image or a sound in each sample, if the model takes one beside its text."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    kinds = (("vision_config", _images), ("audio_config", _sounds))
    forms = [
        form
        for part, of in kinds
        if getattr(config, part, True)
        for form in of(config)
        if form.argument in takes
    ]
    if not forms or not task.per_token:
        return task
    if "decoder_input_ids" in takes and not getattr(config, "use_decoder_only_language_model", False):
        task = tasks.sequence_to_sequence(config.get_text_config(decoder=True).vocab_size)
    elif task.name.startswith("sequence-to-sequence"):  # transformers lists those that listen among these.
        task = tasks.causal_lm(config.get_text_config(decoder=True).vocab_size)
    failures = []
    for form in forms:
        form = replace(form, beside={k: v for k, v in (_ALWAYS | form.beside).items() if k in takes})
        hook = form.join and model.register_forward_pre_hook(partial(_join, form.join), with_kwargs=True)
        counts = [2]
        for count in counts:
            candidate = replace(task, sample=_sampler(model, task, form, count))
            if not (failure := _failure(model, candidate, form)):
                return candidate
            failures.append(failure)
            counts += [each for each in _counts_in(failure, config) if each not in counts and len(counts) < 6]
        if hook:
            hook.remove()
    raise Unchecked(
        f"{type(model).__name__} took none of the usual forms of an image or a sound "
        f"({max(failures, key=_is_telling)}). Check the command that trains it, "
        "or give it samples with module:factory."
    )


def _setting(config: Any, *names: str, default: Any = None) -> Any:
    """From the first part of the config that has it."""
    parts = [config, *(each for each in vars(config).values() if hasattr(each, "to_dict"))]
    parts.sort(key=lambda part: part is getattr(config, "text_config", None))
    values = (getattr(part, name, None) for name in names for part in parts)
    value = next((each for each in values if each is not None), default)
    return value[0] if isinstance(value, (list, tuple)) else value


def _images(config: Any) -> Iterator[Form]:
    patch = _setting(config, "patch_size", default=16)
    side = _setting(config, "image_size", "img_size", default=_GRID * patch)
    flat = 3 * patch**2
    size = {"image_sizes": torch.tensor([side, side])}
    grid = {"image_grid_thw": torch.tensor([1, _GRID, _GRID])}
    rows, columns = torch.meshgrid(*[torch.arange(_GRID)] * 2, indexing="ij")
    places = {"image_position_ids": torch.stack([columns.flatten(), rows.flatten()], 1)}
    places |= {
        "spatial_shapes": torch.tensor([_GRID, _GRID]),
        "pixel_attention_mask": torch.ones(_GRID**2) > 0,
    }
    tiles = _setting(config, "max_num_tiles", default=1)
    tiled = {
        "aspect_ratio_ids": torch.tensor([1]),
        "aspect_ratio_mask": torch.ones(1, tiles, dtype=torch.long),
    }
    pooled = {
        "image_token_pooling": torch.arange(_GRID).view(1, -1),
        "image_grids": torch.tensor([1, 1, 0, 0]),
        "image_num_crops": torch.tensor(1),
    }
    frames = _setting(config, "temporal_patch_size", "patch_temporal", default=1)
    patches = _setting(config, "num_position_embeddings", default=_GRID**2)
    yield Form("pixel_values", (3, side, side))
    yield Form("pixel_values", (1, tiles, 3, side, side), tiled)
    yield Form("pixel_values", (3, side, side), size)
    yield Form("pixel_values", (1, 3, side, side), size)
    yield Form("pixel_values", (2, 3, side, side), size)
    yield Form("pixel_values", (1, 3, side, side), {"pixel_attention_mask": torch.tensor([True])})
    yield Form("pixel_values", (_GRID**2, flat * frames), grid, _listed)
    yield Form("pixel_values", (_GRID**2, 3, patch, patch), grid, _listed)
    yield Form("pixel_values", (_GRID**2, flat), places)
    yield Form("pixel_values", (frames, patch, patch, 3))
    yield Form("pixel_values", (3, patch, patch * _GRID**2), {}, _in_a_strip)
    yield Form("pixel_values", (1, patches, flat), pooled, _listed)


def _sounds(config: Any) -> Iterator[Form]:
    bins = _setting(
        config,
        "num_mel_bins",
        "input_feat_per_channel",
        "feature_projection_input_dim",
        "input_dim",
        default=80,
    )
    frames = 2 * _setting(config, "max_source_positions", default=_FRAMES // 2)
    for shape, length in (((bins, frames), frames), ((_FRAMES, bins), _FRAMES), ((bins, 100), 100)):
        heard = torch.ones(length, dtype=torch.long)
        yield Form("input_features", shape, {"feature_attention_mask": heard})
        yield Form("input_features", shape, {"input_features_mask": heard})
    yield Form("input_values", (_WAVE,))
    yield Form("input_values", (1, _WAVE))


def _listed(batch: Batch) -> Batch:
    return {
        name: batch[name].flatten(0, 1) for name in ("pixel_values", "image_token_pooling") if name in batch
    }


def _in_a_strip(batch: Batch) -> Batch:
    return {"pixel_values": torch.cat(list(batch["pixel_values"]), -1)[None]}


def _join(join: Callable[[Batch], Batch], _: nn.Module, args: Any, kwargs: Batch) -> tuple[Any, Batch]:
    return args, kwargs | join(kwargs)


def _sampler(model: Any, task: Task, form: Form, count: int) -> Callable[[int, Generator, bool], Batch]:
    """If the model has a token that stands for the image or the sound, `count` go before the text."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    kind = "image" if form.argument == "pixel_values" else "audio"
    token = _setting(config, f"{kind}_token_id", f"{kind}_token_index")
    ids = [value for key, value in vars(config).items() if role_of(key) is Role.TOKEN]
    special = torch.tensor([each for each in (-1, token, *ids) if type(each) is int])
    marks = next((name for name in _MARKS if name in takes), None)
    listens = "input_ids" not in takes or model.main_input_name.startswith(("input_f", "input_v"))

    def sample(rows: int, generator: Generator, ragged: bool) -> Batch:
        batch = {
            name: tokens.masked_fill(torch.isin(tokens, special), tasks.FIRST_TOKEN)
            for name, tokens in task.sample(rows, generator, ragged).items()
        }
        if listens and not task.causal:
            del batch["input_ids"]
        elif token is not None:
            batch["input_ids"] = nn.functional.pad(batch["input_ids"], (count, 0), value=token)
            if task.causal:
                batch["labels"] = nn.functional.pad(batch["labels"], (count, 0), value=IGNORED)
            if marks:
                batch[marks] = (batch["input_ids"] == token).long()
        if "input_ids" in batch:
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        beside = {name: value.expand(rows, *value.shape).clone() for name, value in form.beside.items()}
        return batch | beside | {form.argument: tasks.floats(form.shape, rows, generator)}

    return sample


def _failure(model: nn.Module, task: Task, form: Form) -> str:
    batch = task.sample(2, Generator().manual_seed(0), False)
    try:
        with torch.no_grad(), dropout_off():
            one, other = (
                loss_of(model(**batch | {form.argument: sign * batch[form.argument]})) for sign in (1, -1)
            )
    except Exception as error:
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return "" if one != other else "the loss does not depend on it"


def _is_telling(failure: str) -> bool:
    """Most failures only say that the form was another family's."""
    return not re.search("unpack|NoneType|tokens", failure)


def _counts_in(failure: str, config: Any) -> list[int]:
    """A model that finds too few tokens for the two samples usually says, last, how many it expected."""
    if not re.search("token|match|broadcast", failure):
        return []
    width = _setting(config.get_text_config(), "hidden_size", default=1)
    last = int([0, *re.findall(r"\d+", failure)][-1])
    counts = [last // 2, last // (2 * width), last, *range(1, _GRID**2 + 1)]
    return [count for count in dict.fromkeys(counts) if 0 < count <= _MOST_TOKENS]
