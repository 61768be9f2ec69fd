"""Changes some tokens of a batch, and sees whether others notice that must not.

It asks only for hidden states by row and position, so it holds for attention, convolutions and recurrences
alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardgate_compat.command.events import Leak, Reach
from shardgate_compat.observe.fingerprints import tensors_in
from shardgate_compat.observe.products import product_eps
from shardgate_compat.observe.targets import Source
from shardgate_compat.observe.torch_weights import plain_name
from shardgate_compat.observe.weights import gathered, whole

States = list[tuple[str, Tensor]]
#: A change that is this small beside the largest is rounding.
_FAINT = 1e-3


def find_leaks(
    called: nn.Module, args: Any, kwargs: dict[str, Any], model: nn.Module, source: Source | None
) -> Iterator[Leak | Reach]:
    """`source` says where the model reads the tokens that it predicts, if it does."""
    ids = kwargs.get("input_ids", args[0] if args else None)
    source, config = source or Source(), getattr(model, "config", None)
    if isinstance(ids, Tensor) and ids.dim() == 2 and ids.dtype == torch.long:

        def run(tokens: Tensor) -> States:
            if "input_ids" in kwargs:
                return _states(model, tokens, lambda: called(*args, **kwargs | {"input_ids": tokens}))
            return _states(model, tokens, lambda: called(tokens, *args[1:], **kwargs))

        yield from _try(run, ids, kwargs, config, source if source.embedding is None else None)
    if source.embedding is not None:
        yield from _try_embedding(lambda: called(*args, **kwargs), model, source)


def _try_embedding(call: Callable[[], Any], model: nn.Module, source: Source) -> Iterator[Leak | Reach]:
    """A decoder's tokens are changed where it looks them up, for the model may make them from the labels."""
    given: list[Tensor] = []

    def run(tokens: Tensor | None) -> States:
        def swap(module: nn.Module, inputs: Any) -> Any:
            if isinstance(module, nn.Embedding) and inputs:
                given.append(inputs[0])
                if tokens is not None and len(given) - 1 == source.embedding:
                    return tokens, *inputs[1:]
            return None

        given.clear()
        with nn.modules.module.register_module_forward_pre_hook(swap):
            return _states(model, torch.empty(0) if tokens is None else tokens, call)

    run(None)
    if (ids := next(iter(given[source.embedding :]), None)) is not None and ids.dim() == 2:
        yield from _try(run, ids, {}, getattr(model, "config", None), source)


def _try(
    run: Callable[[Tensor], States], ids: Tensor, kwargs: dict[str, Any], config: Any, source: Source | None
) -> Iterator[Leak | Reach]:
    """With no `source` these are not the tokens that are predicted, and may see each other."""
    mask: Any = kwargs.get("attention_mask")
    flat_mask = isinstance(mask, Tensor) and mask.shape == ids.shape
    real: Tensor = mask != 0 if flat_mask else torch.ones_like(ids, dtype=torch.bool)
    documents = (_starts(ids, kwargs) & real).cumsum(1)
    first = real & (documents == documents.masked_fill(~real, ids.shape[1]).amin(1, keepdim=True))
    trials: dict[Any, tuple[Tensor, Tensor]] = {"documents": (first, real & ~first), "padding": (~real, real)}
    if source:
        time = 0 if source.time_first else 1
        early = real & (real.cumsum(time) <= real.sum(time, keepdim=True) // 2)
        trials["future"] = real & ~early, early
    # Some heads look for special tokens, so those stay, and no token is brought in that the batch lacks.
    fixed = torch.isin(ids, ids.new_tensor(_tokens_of(config, "eos", "image", "video")))
    pool = ids[real & ~fixed].unique()
    if len(pool) < 2 or not (plain := run(ids)):
        return
    others = pool[(torch.searchsorted(pool, ids.contiguous()) + 1) % len(pool)]
    for kind, (changed, watched) in trials.items():
        if (changed := changed & ~(fixed & real)).any() and watched.any():
            change, tolerance, layer = _compare(plain, run(torch.where(changed, others, ids)), watched)
            yield Leak(kind, change, tolerance, layer, masked=flat_mask and bool(real.all()))
    if source:
        yield from _reach(run, plain, ids, others.where(real & ~fixed, ids))
    labels = kwargs.get("labels")
    trains_all = isinstance(labels, Tensor) and labels.shape == ids.shape and bool((labels[:, 1:] >= 0).all())
    ends_inside = torch.isin(ids[:, 1:-2], ids.new_tensor(_tokens_of(config, "eos"))).any()
    if trains_all and real.all() and first.all() and ends_inside:
        yield Leak("unmarked")


def _tokens_of(config: Any, *kinds: str) -> list[int]:
    """A config may have several of one kind, as Llama 3 has to end a text."""
    tokens: list[object] = []
    for kind in kinds:
        given = getattr(config, f"{kind}_token_id", None)
        tokens += given if isinstance(given, (list, tuple)) else [given]
    return [token for token in tokens if isinstance(token, int)]


def _reach(run: Callable[[Tensor], States], plain: States, ids: Tensor, others: Tensor) -> Iterator[Reach]:
    """One token is changed. It need not be known which axis is time, for only that one spreads a change."""
    places = (ids != others).nonzero()
    # Whichever axis it is, a position must lie before the token and one after it.
    for token in places[(places[:, 0] >= (len(ids) > 2)) & (places[:, 1] >= (ids.shape[1] > 2))][:1]:
        changed = ids.clone()
        changed[tuple(token)] = others[tuple(token)]
        before, after = plain[-1][1].float(), run(changed)[-1][1].float()
        change = (before - after).norm(dim=-1)
        distances = ((change > _FAINT * change.max()).nonzero() - token.cpu()).sum(1)
        if len(distances):
            first, last = int(distances.min()), int(distances.max())
            yield Reach(lag=max(first, 0), is_causal=0 <= first < last)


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


def _states(model: nn.Module, tokens: Tensor, run: Callable[[], Any]) -> States:
    """Each module's output that has a vector for every token, in the order in which they are made.

    They end where the tokens' embedding looks up others, as for a decoder or a head for later tokens.
    """
    names = {module: plain_name(name) for name, module in model.named_modules()}
    states: States = []
    embeddings: set[nn.Module] = set()

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(module, nn.Embedding) and inputs:
            if inputs[0].shape == tokens.shape and (gathered(inputs[0]) == tokens).all():
                embeddings.add(module)
            elif module in embeddings:
                names.clear()
        state = next(tensors_in(output), torch.empty(0))
        by_token = state.dim() == 3 and state.shape[:2] == tokens.shape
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
    layer, change = next(((name, size) for name, size in changes if size > tolerance), changes[-1])
    return change, tolerance, layer
