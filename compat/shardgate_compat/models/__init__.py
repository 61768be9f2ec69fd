"""Every form of ``--model``, turned into a specimen."""

from __future__ import annotations

import functools

import torch

from shardgate_compat.models import generated, miniatures, tasks, user
from shardgate_compat.models.specimen import Specimen, make_checkable
from shardgate_compat.protocol import BadInput, shapes
from shardgate_compat.protocol.catalog import LORA, MINIATURES


# Ranks that are forked after the first call inherit the cache, and so neither download nor build.
@functools.cache
def load_specimen(name: str, seed: int, directory: str) -> Specimen:
    """The same specimen in every process, for the same arguments."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        specimen = _specimen(name, directory)
        make_checkable(specimen.template)
    return specimen


def _specimen(name: str, directory: str) -> Specimen:
    if name.endswith(LORA):
        from shardgate_compat.models.lora import with_lora

        return with_lora(_specimen(name.removesuffix(LORA), directory))
    if name == "mlp":
        return user.from_module(miniatures.perceptron(), name)
    if name in MINIATURES:
        model = miniatures.LanguageModel(idle=name == "idle-layer", logits=name == "with-logits")
        return Specimen(model, tasks.causal_lm(miniatures.VOCABULARY), miniatures.WIDTH)
    if name.startswith(shapes.PREFIX):
        return generated.from_shape(shapes.parse_shape(name))
    if ":" in name:
        return user.from_factory(name, directory)
    if name.endswith(".py"):
        raise BadInput(f"--model {name}: name the function that builds the model too, as {name}:FACTORY.")
    from shardgate_compat.models import pretrained

    return pretrained.from_name(name, directory)
