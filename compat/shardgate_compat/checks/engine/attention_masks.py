"""Boolean, integer and additive attention masks agree, and padding changes no logit."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine.scenarios import engines, language_model
from shardgate_compat.oracle.tolerance import Comparison
from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent

#: A whole row, one padded on the left and one on the right. 1 is a real token.
_MASK = ((1, 1, 1, 1, 1, 1), (0, 0, 1, 1, 1, 1), (1, 1, 1, 0, 0, 0))
_ROWS, _LENGTH, _HEADS, _HEAD = len(_MASK), len(_MASK[0]), 2, 8
#: The layers that ``replace_with_kernel_inject`` puts in place of a model's own.
_INJECTED = ("BloomSelfAttention", "DeepSpeedSelfAttention")

Outputs = dict[str, Tensor]


def check(bench: Bench) -> Iterator[Result]:
    model, decide = language_model.MODEL, partial(_decide_logits, bench.job)
    yield bench.scenario("attention-masks", "under ZeRO-3", _logits, decide=decide, model=model)
    for layer in _INJECTED if engines.is_deepspeed(bench.job) else ():
        decide = partial(_decide_layer, bench.job, layer)
        yield bench.scenario(
            "attention-masks", layer, _attend, layer, decide=decide, world=1, precision="fp32"
        )


def _real() -> Tensor:
    return torch.tensor(_MASK, dtype=torch.bool)


def _forms(dtype: torch.dtype, device: torch.device, *, causal: bool) -> dict[str, Tensor]:
    real = _real().to(device)
    allowed = real[:, None, None, :]
    if causal:
        allowed = allowed.expand(-1, 1, _LENGTH, -1).tril()
    additive = torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)
    return {"an integer": real.long(), "a boolean": real, "an additive": additive}


def _tokens(model: Any, job: Job) -> Tensor:
    return language_model.prompt(model, _ROWS * _LENGTH, job.seed).view(_ROWS, _LENGTH)


@torch.no_grad()
def _logits(job: Job) -> Outputs:
    model, _alive = language_model.sharded_model(job)
    device = engines.device_of(job)
    # Rotary positions are relative. From position ids, transformers would work out a mask of its own.
    run = partial(model, _tokens(model, job).to(device), use_cache=False)
    forms = _forms(model.dtype, device, causal=True)
    return {form: run(attention_mask=mask).logits.cpu()[_real()] for form, mask in forms.items()}


def _decide_logits(job: Job, ranks: list[Outputs]) -> Verdict:
    def unpadded(model: Any) -> Tensor:
        rows = [row[real] for row, real in zip(_tokens(model, job), _real(), strict=True)]
        return torch.cat([model(row[None].to(model.device)).logits[0] for row in rows])

    first = language_model.compare_logits(job, ranks[0]["an integer"], unpadded)
    seen = [
        (form, dataclasses.replace(first, observed=logits.flatten().double()))
        for outputs in ranks
        for form, logits in outputs.items()
    ]
    return _verdict("the logits are", seen)


def _projections(job: Job) -> Tensor:
    """Query, key and value by [row, position, which of the three, head, element]."""
    generator = torch.Generator().manual_seed(job.seed)
    return torch.randn(_ROWS, _LENGTH, 3, _HEADS, _HEAD, generator=generator)


@torch.no_grad()
def _attend(job: Job, name: str) -> Outputs:
    try:
        return _attend_injected(job, name)
    except (ImportError, NotImplementedError):
        raise Unchecked(f"This release has no {name} that runs on this device.") from None


def _attend_injected(job: Job, name: str) -> Outputs:
    package = "deepspeed.ops.transformer.inference"
    config = importlib.import_module(f"{package}.config").DeepSpeedInferenceConfig(
        hidden_size=_HEADS * _HEAD, heads=_HEADS, dtype=torch.float32, triangular_masking=False
    )
    kind = getattr(importlib.import_module(f"{package}.ds_attention"), name, None)
    if kind is None:
        raise NotImplementedError
    layer, device, bloom = kind(config), engines.device_of(job), name == "BloomSelfAttention"
    forms = _forms(torch.float32, device, causal=False)
    projections = _projections(job).to(device)
    given: dict[str, object] = dict.fromkeys(("layer_past", "alibi", "token_idx", "position_ids"))
    given["is_prompt"] = True
    if bloom:
        # It keeps each head's three projections together, and BLOOM has no additive mask for it.
        projections = projections.transpose(2, 3)
        given["alibi"] = torch.zeros(1, device=device)
        del forms["an additive"]
    else:
        workspace = importlib.import_module(f"{package}.op_binding.workspace").WorkspaceOp(config)
        workspace.allocate_workspace(_HEADS * _HEAD, _HEADS, _LENGTH, _ROWS, 1, 1, False, 0, _LENGTH, 1)
    taken = inspect.signature(layer.compute_attention).parameters
    attend = partial(layer.compute_attention, **{key: value for key, value in given.items() if key in taken})
    return {
        form: attend(projections.flatten(2).clone(), mask)[0].cpu()[_real()] for form, mask in forms.items()
    }


def _decide_layer(job: Job, name: str, ranks: list[Outputs]) -> Verdict:
    def unpadded(dtype: torch.dtype) -> Tensor:
        rows = [row[real].to(dtype) for row, real in zip(_projections(job), _real(), strict=True)]
        heads = [functional.scaled_dot_product_attention(*row.permute(1, 2, 0, 3).unbind()) for row in rows]
        return torch.cat([by_head.transpose(0, 1).flatten(1) for by_head in heads])

    truth, rounded = unpadded(torch.float64), unpadded(torch.float32)
    seen = [
        (form, language_model.compare(output, truth, rounded, "output")) for form, output in ranks[0].items()
    ]
    return _verdict(f"the output of {name} is", seen)


def _verdict(what: str, seen: list[tuple[str, Comparison]]) -> Verdict:
    form, worst = max(seen, key=lambda pair: pair[1].excess)
    if worst.excess <= 1:
        return worst.verdict()
    wrong = {name for name, comparison in seen if comparison.excess > 1}
    right = [name for name in dict(seen) if name not in wrong]
    reason = f"With {form} mask, {what} {percent(worst.error)} from what the rows give without padding."
    if right:
        reason += f" With {' or '.join(right)} mask there is no such error."
    cause, fix = (
        ("mask-type", f"Pass {right[0]} mask.") if right else ("padding", "Batch rows of one length.")
    )
    return dataclasses.replace(worst.verdict(), cause=cause, reason=reason, fix=fix)
