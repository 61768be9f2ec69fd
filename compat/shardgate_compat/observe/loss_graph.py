"""Walks the part of an autograd graph that computes the loss, and finds functions that are misused there."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

#: A layer's product with its weights. The first one below the loss is a *head*: it gives the logits.
PRODUCT = re.compile(r"(Addmm|Mm|Bmm|Convolution)Backward\d|.*Linear.*")
_RESHAPING = re.compile(
    r"(View|UnsafeView|ReshapeAlias|Clone|ToCopy|Alias|Slice|Select|Permute|Transpose|Squeeze|Unsqueeze)Backward\d"
)
_ELEMENTWISE_LOSS = re.compile(r"(MseLoss|SmoothL1Loss|HuberLoss)Backward\d")
_FROM_LOGITS = ("LogSoftmaxBackward0", "BinaryCrossEntropyWithLogitsBackward0")
_PROBABILITIES = ("SoftmaxBackward0", "SigmoidBackward0")
#: Enough for a loss that is computed in a hundred chunks.
_MAX_NODES = 1024


@dataclass(frozen=True)
class Misuse:
    kind: Literal["broadcast", "probabilities", "not-log"]
    place: str
    #: For a broadcast, the shape of the prediction and that of the result.
    shapes: tuple[tuple[int, ...], ...] = ()


def below(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def walk(start: Any, ends: Callable[[Any], object], most: int = _MAX_NODES) -> dict[Any, Any]:
    """The nodes from `start` down to those that `ends` accepts, nearest first, each with the one above it."""
    above, waiting = {start: None}, [start]
    while waiting and len(above) < most:
        node = waiting.pop(0)
        if ends(node):
            continue
        for child in below(node):
            if child not in above:
                above[child] = node
                waiting.append(child)
    return above


class Retained:
    """Tells the passes that go through one graph, as several tasks' do. It keeps no node alive."""

    def __init__(self) -> None:
        self._was_retained = False

    def is_shared(self, loss: Any, *, retains: bool) -> bool:
        was_retained, self._was_retained = self._was_retained, retains
        if loss.grad_fn is None or not (retains or was_retained):
            return False
        nodes = [node for node in walk(loss.grad_fn, lambda node: False) if below(node)]
        is_shared = any("shardgate" in node.metadata for node in nodes)
        for node in nodes:
            node.metadata["shardgate"] = True
        return is_shared


def wrong_inputs(above: dict[Any, Any], place: str) -> Iterator[Misuse]:
    """Functions that expect logits or log-probabilities, and get something else."""
    for node in above:
        if node.name() in _FROM_LOGITS and _source(node).name() in _PROBABILITIES:
            yield Misuse("probabilities", place)
        # With no reduction, nll_loss is a way to pick one value from each row.
        elif node.name().startswith("NllLoss") and node._saved_reduction:
            source = _source(node).name()
            if source in _PROBABILITIES or PRODUCT.fullmatch(source):
                yield Misuse("not-log", place)


def _source(node: Any) -> Any:
    node = below(node)[0]
    while _RESHAPING.fullmatch(node.name()):
        node = below(node)[0]
    return node


def watch_broadcasts(above: dict[Any, Any], place: str, tell: Callable[[Misuse], None]) -> Iterator[Any]:
    """The handles of hooks that tell if each sample's prediction meets every sample's target."""

    def watch(node: Any, other: Tensor | None = None) -> Any:
        def compare(operands: tuple[Tensor | None, ...], results: tuple[Tensor | None, ...]) -> None:
            own, result = next((one for one in operands if one is not None), None), results[0]
            if own is None or result is None or not _is_all_pairs(own, result):
                return
            if other is None or other.numel() == own.numel():
                tell(Misuse("broadcast", place, (tuple(own.shape), tuple(result.shape))))

        return node.register_hook(compare)

    for node, parent in above.items():
        if parent is None or len(below(node)) != 1:
            continue
        name, path = node.name(), f"{_name(above[parent])} {_name(parent)}"
        # Whoever adds a dimension to the prediction by hand may want all pairs.
        by_hand = below(node)[0].name() == "UnsqueezeBackward0"
        if name == "ExpandBackward0" and _ELEMENTWISE_LOSS.fullmatch(parent.name()):
            yield watch(node)
        elif name in ("SubBackward0", "RsubBackward0") and not by_hand:
            if re.fullmatch(r"(Mean|Sum) (Pow|Abs)", path):
                # l1_loss expands its operands first.
                yield watch(below(node)[0] if below(node)[0].name() == "ExpandBackward0" else node)
        elif name == "MulBackward0" and not by_hand and re.search(r"(Mean|Sum)( Neg)?$", path):
            factor = "other" if node.next_functions[0][0] else "self"
            if not is_recomputed(node, factor):
                yield watch(node, getattr(node, f"_saved_{factor}"))


def is_recomputed(node: Any, saved: str) -> bool:
    """Under activation checkpointing a saved tensor can be read only once, and backward needs that."""
    return bool(getattr(getattr(node, f"_raw_saved_{saved}"), "unpack_hook", None))


def _name(node: Any) -> str:
    return str(node.name()).partition("Backward")[0] if node else ""


def _is_all_pairs(own: Tensor, result: Tensor) -> bool:
    """As (N, 1) against (N) gives (N, N)."""
    if result.dim() < 2 or result.shape[0] < 2:
        return False
    samples, rest = result.shape[0], result.shape[2:]
    return result.shape[1] == samples and own.shape in ((samples, 1, *rest), (samples, *rest))
