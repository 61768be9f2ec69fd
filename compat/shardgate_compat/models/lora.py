"""Wraps any specimen in PEFT's LoRA, as a fine-tuning script would."""

from __future__ import annotations

from dataclasses import replace

import peft
from torch import nn

from shardgate_compat.models.specimen import Specimen
from shardgate_compat.protocol.verdict import Unchecked


def with_lora(specimen: Specimen) -> Specimen:
    model = specimen.template
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    # Subclasses are left out: their owners, such as nn.MultiheadAttention, use the weight and not the layer.
    layers = [
        name
        for name, layer in model.named_modules()
        if type(layer).__name__ in (nn.Linear.__name__, "Conv1D") and layer is not head
    ]
    if not layers:
        raise Unchecked("The model has no linear layer for LoRA to adapt.")
    kind = "CAUSAL_LM" if specimen.task.causal and hasattr(model, "prepare_inputs_for_generation") else None
    config = peft.LoraConfig(task_type=kind, r=4, target_modules=layers)
    return replace(specimen, template=peft.get_peft_model(model, config))
