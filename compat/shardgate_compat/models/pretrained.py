"""transformers models by ``model_type``, class name, hub id or folder. No weights are downloaded."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import configuration_auto, modeling_auto

from shardgate_compat.models import media, shrink, tasks
from shardgate_compat.models.roles import Role
from shardgate_compat.models.specimen import MAX_PARAMETERS, Specimen, UnknownModel, loss_of, make_checkable
from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.catalog import MINIATURES
from shardgate_compat.protocol.verdict import Unchecked

_CLASSES = 3
_MAX_CONFIG_BYTES = 4 << 20
#: Some architectures tie their numbers together in ways of their own. Then more of them stay as they are.
_KEPT = [
    frozenset(roles)
    for roles in (
        (),
        shrink.DEPTHS,
        (Role.TABLE, Role.TOKEN),
        (Role.HEAD_WIDTH, Role.HEADS, Role.SHARED_HEADS),
        (Role.IMAGE, Role.PER_IMAGE),
        (Role.POSITIONS,),
    )
]

#: The heads that we have samples and a loss for. A bare model_type gets the first that it has.
_HEADS: dict[str, Callable[[Any], tasks.Task]] = {
    "SEQ_TO_SEQ_CAUSAL_LM": lambda c: tasks.sequence_to_sequence(c.vocab_size),
    "SPEECH_SEQ_2_SEQ": lambda c: tasks.sequence_to_sequence(c.vocab_size),
    "MASKED_LM": lambda c: tasks.token_labelling("masked language model", c.vocab_size, c.vocab_size),
    "CAUSAL_LM": lambda c: tasks.causal_lm(c.vocab_size),
    "IMAGE_TEXT_TO_TEXT": lambda c: tasks.causal_lm(c.vocab_size),
    "IMAGE_CLASSIFICATION": lambda c: tasks.image_classification(
        (c.num_channels, *[getattr(c, "image_size", 32)] * 2), c.num_labels
    ),
    "SEQUENCE_CLASSIFICATION": lambda c: tasks.sequence_classification(
        c.vocab_size, c.num_labels, c.eos_token_id if getattr(c, "is_encoder_decoder", False) else None
    ),
    "TOKEN_CLASSIFICATION": lambda c: tasks.token_labelling("token classifier", c.vocab_size, c.num_labels),
    "QUESTION_ANSWERING": lambda c: tasks.question_answering(c.vocab_size),
    "MULTIPLE_CHOICE": lambda c: tasks.multiple_choice(c.vocab_size),
}


def from_name(name: str, directory: str) -> Specimen:
    path = Path(directory, name)
    heads = _heads()
    if name in configuration_auto.CONFIG_MAPPING_NAMES and not (path / "config.json").is_file():
        return _miniature(name, {"model_type": name}, None)
    if name in heads:
        return _miniature(name, {"model_type": heads[name][0]}, name)
    if not path.exists() and "/" not in name and name[:1].isupper() and hasattr(transformers, name):
        raise UnknownModel(f"--model {name} has no loss that shardgate knows. {_nearest(name)}")
    saved = _read_config(path if path.exists() else _download_config(name), name)
    return _miniature(name, saved, next((a for a in saved.get("architectures") or () if a in heads), None))


def from_instance(model: nn.Module) -> Specimen | None:
    """A specimen of the user's instance as it is, if it is or wraps (as PEFT does) a head that we know."""
    heads = _heads()
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    known = next((base.__name__ for base in type(inner).__mro__ if base.__name__ in heads), None)
    if known is None:
        return None
    config: Any = inner.config
    text = config if hasattr(config, "vocab_size") else config.get_text_config()
    hidden = getattr(text, "hidden_size", shrink.WIDTH)
    theirs = type(inner).forward.__module__.startswith("transformers.")
    task = _HEADS[head := heads[known][1]](text)
    try:
        task = media.with_media(inner, task)
    except Unchecked:
        # It also trains on text alone. Results name the parts that got no gradient.
        if head != "CAUSAL_LM":
            raise
    return Specimen(model, task, hidden, from_transformers=theirs)


def _classes_with(head: str) -> dict[str, str | tuple[str, ...]]:
    """By model_type. Older releases lack some heads."""
    return getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES", {})


def _heads() -> dict[str, tuple[str, str]]:
    """Each class's model_type and head, in the order of `_HEADS`."""
    found: dict[str, tuple[str, str]] = {}
    for head in _HEADS:
        for model_type, names in _classes_with(head).items():
            for name in (names,) if isinstance(names, str) else names:
                found.setdefault(name, (model_type, head))
    return found


def _miniature(name: str, saved: dict[str, Any], class_name: str | None) -> Specimen:
    model_type = saved.get("model_type")
    if not isinstance(model_type, str) or model_type not in configuration_auto.CONFIG_MAPPING_NAMES:
        raise UnknownModel(
            f"--model {name}: transformers {transformers.__version__} has no model_type {model_type!r}. "
            "For a model with code of its own, use module:factory."
        )
    class_name = class_name or _default_head(model_type)
    if class_name is None:
        raise UnknownModel(
            f"--model {name} has no head with a loss that shardgate knows. Use module:factory."
        )
    failures = []
    for keep, fill in itertools.product(_KEPT, (False, True)):
        try:
            return _tried(_build(getattr(transformers, class_name), model_type, saved, keep, fill))
        except Exception as error:
            failures.append(error)
    if refusals := [each for each in failures if isinstance(each, Unchecked)]:
        raise refusals[0]
    raise Unchecked(
        f"{class_name} could not be shrunk to a miniature ({type(failures[0]).__name__}: {failures[0]}). "
        "Build a small one yourself and name it as module:factory."
    )


def _tried(model: nn.Module) -> Specimen:
    specimen = from_instance(make_checkable(model))
    assert specimen is not None
    loss_of(specimen.build()(**specimen.task.sample(2, torch.Generator().manual_seed(0), True)))
    return specimen


def _default_head(model_type: str) -> str | None:
    for head in _HEADS:
        if names := _classes_with(head).get(model_type):
            return str(names if isinstance(names, str) else names[0])
    return None


def _build(
    model_class: Any, model_type: str, saved: dict[str, Any], keep: frozenset[Role], fill: bool
) -> nn.Module:
    config_class = configuration_auto.CONFIG_MAPPING[model_type]
    real = config_class.from_dict(dict(saved)).to_dict()
    small = shrink.shrink(shrink.filled(real) if fill else real, keep)
    # A span head's two outputs are its start and its end.
    classes = 2 if "QuestionAnswering" in model_class.__name__ else _CLASSES
    config = config_class.from_dict({**small, "num_labels": classes})
    if hasattr(config, "text_config") and model_class.config_class is type(config.text_config):
        config = config.text_config
    config.use_cache = config.get_text_config(decoder=True).use_cache = False
    # The grouped kernels for experts have no float64.
    with contextlib.suppress(AttributeError):
        config._experts_implementation = "eager"
    with torch.device("meta"):
        size = sum(p.numel() for p in model_class(config).parameters())
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    model: nn.Module = model_class(config)
    return model


def _download_config(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise BadInput(f"--model {name}: there is no such folder.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        raise UnknownModel(
            f"--model {name} is no built-in model, folder, or model_type or class of transformers "
            f"{transformers.__version__}, and the hub gave no config.json for it ({type(error).__name__}). "
            + _nearest(name)
        ) from None


def _read_config(path: Path, name: str) -> dict[str, Any]:
    path = path / "config.json" if path.is_dir() else path
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_CONFIG_BYTES >> 20} MiB")
        saved = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"--model {name}: cannot read {path}: {error}") from None
    if not isinstance(saved, dict):
        raise BadInput(f"--model {name}: {path} does not hold a JSON object.")
    return saved


def _nearest(name: str) -> str:
    names = [*MINIATURES, *configuration_auto.CONFIG_MAPPING_NAMES, *_heads()]
    close = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {close[0]}?" if close else "Try llama, or module:factory for your own code."
