"""Reads from a loss's autograd graph which means and sums it adds up, and how much each one counts."""

from __future__ import annotations

import re
from typing import Any, Literal

from torch import Tensor

from shardgate_compat.observe.events import Term

#: The steps between a reduction and the loss. A name with no number is a wrapper's own function.
_ON_THE_WAY = re.compile(
    r"(Add|Sub|Mul|Div|Neg|ToCopy|Clone|View|Squeeze|Unsqueeze|Alias)Backward\d|.*Backward"
)
_MAX_NODES = 64
_REDUCTIONS: dict[int, Literal["mean", "sum"]] = {1: "mean", 2: "sum"}


class Terms:
    """Make it before the backward pass, which fills it in."""

    def __init__(self, loss: Tensor) -> None:
        self._found: list[tuple[Literal["mean", "sum", "other"], float, float | None]] = []
        #: The labels of its cross entropy.
        self.targets: Tensor | None = None
        self._handles: list[Any] = []
        waiting: list[Any] = [loss.grad_fn]
        seen: set[Any] = set()
        while waiting and len(seen) < _MAX_NODES:
            if (node := waiting.pop(0)) is None or node in seen:
                continue
            seen.add(node)
            if _ON_THE_WAY.fullmatch(node.name()):
                waiting += [below for below, _ in node.next_functions]
            else:
                self._watch(node)

    def _watch(self, node: Any) -> None:
        by_name = {"MeanBackward": 1, "SumBackward": 2}.get(node.name()[:-1], 0)
        kind: Any = _REDUCTIONS.get(getattr(node, "_saved_reduction", by_name), "other")

        def arrive(gradients: tuple[Tensor | None, ...]) -> None:
            if gradients[0] is None or gradients[0].numel() != 1:
                return
            labels = None
            if node.name().startswith("NllLoss"):
                self.targets, labels = node._saved_target, float(node._saved_total_weight)
            self._found.append((kind, float(gradients[0].detach()), labels))

        self._handles.append(node.register_prehook(arrive))

    def read(self, scale: float) -> tuple[Term, ...]:
        for handle in self._handles:
            handle.remove()
        return tuple(Term(kind, coefficient / scale, labels) for kind, coefficient, labels in self._found)
