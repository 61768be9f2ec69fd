"""Changes some tokens of a batch, and sees whether others notice that must not.

It asks only for hidden states by row and position, so it holds for attention, convolutions and recurrences
alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardgate_compat.command.order import Leak
from shardgate_compat.observe.fingerprints import tensors_in
from shardgate_compat.observe.products import product_eps
from shardgate_compat.observe.torch_weights import plain_name
from shardgate_compat.observe.weights import whole

States = list[tuple[str, Tensor]]


def find_leaks(called: nn.Module, args: Any, kwargs: dict[str, Any], model: nn.Module) -> Iterator[Leak]:
    ids = kwargs.get("input_ids", args[0] if args else None)
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.dtype != torch.long or ids.min() == ids.max():
        return
    config = getattr(model, "config", None)

    def run(tokens: Tensor) -> States:
        given = (
            (args, kwargs | {"input_ids": tokens}) if "input_ids" in kwargs else ((tokens, *args[1:]), kwargs)
        )
        return _states(model, ids.shape, lambda: called(*given[0], **given[1]))

    mask: Any = kwargs.get("attention_mask")
    flat_mask = isinstance(mask, Tensor) and mask.shape == ids.shape
    real: Tensor = mask != 0 if flat_mask else torch.ones_like(ids, dtype=torch.bool)
    documents = (_starts(ids, kwargs) & real).cumsum(1)
    first = real & (documents == documents.masked_fill(~real, ids.shape[1]).amin(1, keepdim=True))
    early = real & (real.cumsum(1) <= real.sum(1, keepdim=True) // 2)
    trials: dict[Any, tuple[Tensor, Tensor]] = {
        "documents": (first, real & ~first),
        "padding": (~real, real),
        "future": (real & ~early, early),
    }
    # Some heads look for special tokens, so those stay, and no token is brought in that the batch lacks.
    special = [getattr(config, f"{name}_token_id", None) for name in ("eos", "image", "video")]
    fixed = torch.isin(
        ids, torch.tensor([each for each in special if isinstance(each, int)], dtype=torch.long)
    )
    pool = ids[real & ~fixed].unique()
    plain = run(ids)
    if not plain or len(pool) < 2:
        return
    others = pool[(torch.searchsorted(pool, ids.contiguous()) + 1) % len(pool)]
    for kind, (changed, watched) in trials.items():
        if (changed := changed & ~(fixed & real)).any() and watched.any():
            change, tolerance, layer = _compare(plain, run(torch.where(changed, others, ids)), watched)
            yield Leak(kind, change, tolerance, layer, masked=flat_mask and bool(real.all()))
    labels = kwargs.get("labels")
    trains_all = isinstance(labels, Tensor) and labels.shape == ids.shape and bool((labels[:, 1:] >= 0).all())
    if trains_all and real.all() and first.all() and (ids[:, 1:-2] == (special[0] or -1)).any():
        yield Leak("unmarked")


def _starts(ids: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """Where the batch says that a new document starts."""
    starts = torch.zeros_like(ids, dtype=torch.bool)
    mask, positions, lengths = (
        kwargs.get(key) for key in ("attention_mask", "position_ids", "cu_seq_lens_q")
    )
    if isinstance(positions, Tensor) and positions.shape == ids.shape:
        starts[:, 1:] |= (positions[:, 1:] <= positions[:, :-1]) & (positions[:, 1:] == positions.min())
    if isinstance(lengths, Tensor):
        starts.view(-1)[lengths[lengths < ids.numel()].long()] = True
    for numbers in (mask, kwargs.get("seq_idx")):
        if isinstance(numbers, Tensor) and numbers.shape == ids.shape:
            starts[:, 1:] |= numbers[:, 1:] != numbers[:, :-1]
    if isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[-2:] == (ids.shape[1],) * 2:
        own, previous = mask[:, 0].diagonal(0, 1, 2), mask[:, 0].diagonal(-1, 1, 2)
        starts[:, 1:] |= previous != own[:, 1:]
    return starts


def _states(model: nn.Module, shape: torch.Size, run: Callable[[], Any]) -> States:
    """Each module's output that has a vector for every token, in the order in which they are made."""
    names = {module: plain_name(name) for name, module in model.named_modules()}
    states: States = []

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        state = next(tensors_in(output), torch.empty(0))
        by_token = state.dim() == 3 and state.shape[:2] == shape
        if by_token and module in names and state.is_floating_point():
            # A projection mixes no tokens: if it is the first to change, the layer that calls it has.
            name = names[module].rpartition(".")[0] if isinstance(module, nn.Linear) else names[module]
            states.append((name or names[module], whole(state)[..., :256].clone()))

    with nn.modules.module.register_module_forward_hook(keep), torch.random.fork_rng(devices=[]):
        run()
    return states


def _compare(plain: States, changed: States, watched: Tensor) -> tuple[float, float, str]:
    watched = watched.cpu()
    # Experts see other groups of tokens, so sums may round otherwise. A leak is far larger than that.
    eps = max(product_eps(watched.device), *(torch.finfo(state.dtype).eps for _, state in plain))
    tolerance = eps**0.75
    changes = [
        (
            name,
            float(
                ((one - other)[watched].float().norm(dim=-1) / one[watched].float().norm(dim=-1))
                .nan_to_num()
                .max()
            ),
        )
        for (name, one), (_, other) in zip(plain, changed, strict=False)
    ]
    if changes[-1][1] == 0:
        return 0.0, tolerance, ""
    layer, change = next(((name, each) for name, each in changes if each > tolerance), changes[-1])
    return change, tolerance, layer
