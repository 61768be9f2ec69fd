"""The float64 reference: the same model on the same samples, in one process, with plain torch.

The same computation also runs in the subject's precision. Its error is what rounding alone does.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardgate_compat.models.dropout import dropout_off
from shardgate_compat.models.float64 import InFloat64
from shardgate_compat.models.routing import repeating_choices
from shardgate_compat.models.specimen import Specimen, enter_step, loss_of
from shardgate_compat.models.tasks import TARGETS, Batch, place
from shardgate_compat.observe.products import CoarseProducts
from shardgate_compat.oracle.expectation import Arithmetic
from shardgate_compat.oracle.layout import Layout
from shardgate_compat.protocol.verdict import Unchecked

_KEPT_BYTES = 512 << 20
_NONE = "The float64 reference could not be computed"


@dataclass(frozen=True)
class Evaluation:
    """The mean loss of one micro-batch and its gradient, as a flat float64 vector."""

    loss: float
    gradient: Tensor
    #: The parameters that the loss depends on.
    used: frozenset[str]
    #: The precision of the loss itself.
    dtype: torch.dtype
    #: The part of it that is the experts' balancing loss, if the model adds one.
    balancing: Evaluation | None = None

    def plus(self, factor: float, term: Evaluation | None) -> Evaluation:
        if term is None:
            return self
        loss, gradient = self.loss + factor * term.loss, self.gradient + factor * term.gradient
        return dataclasses.replace(self, loss=loss, gradient=gradient)


def gradients_of(evaluations: list[Evaluation]) -> Tensor:
    return torch.stack([evaluation.gradient for evaluation in evaluations])


class Truth:
    def __init__(self, specimen: Specimen, smoothing: float = 0.0) -> None:
        self.specimen = specimen
        self.layout = Layout.of(specimen.template)
        self.initial = self.layout.flatten(dict(specimen.template.named_parameters()))
        self._smoothing = smoothing
        self._models: dict[tuple[torch.dtype, str], nn.Module] = {}
        self._kept: dict[Any, Evaluation] = {}
        self._widen = True
        #: Whether the model adds a balancing loss for its experts to the standard loss.
        self.balances = False
        #: Why truth uses the model's own loss and not the standard one. Empty if it does not.
        self.own_loss = "" if specimen.task.loss else "The model's own loss is taken as the true one."
        try:
            with dropout_off():
                self._calibrate()
        except Unchecked:
            raise
        except Exception as error:
            why = f"{type(error).__name__}: {error}"
            raise Unchecked(
                f"{_NONE}: the model fails in one process, in float64 ({why}). "
                "Tensors that it makes must take the dtype of its inputs or weights."
            ) from None

    def evaluate(
        self,
        weights: Tensor,
        batches: list[Batch],
        step: int,
        arithmetic: Arithmetic | None = None,
        choices: Sequence[Sequence[Tensor]] = (),
    ) -> list[Evaluation]:
        """Each micro-batch at these weights, in float64 or in `arithmetic`, with its `choices` of experts."""
        place_key = (_digest(weights), self.specimen.phase(step), arithmetic)
        model = None
        found = []
        if len(self._kept) * weights.nbytes > _KEPT_BYTES:
            self._kept.clear()
        for batch, chosen in zip(batches, choices or [()] * len(batches), strict=True):
            key = (place_key, *map(_digest, (*batch.values(), *chosen)))
            if key not in self._kept:
                model = model or self._model(weights, step, arithmetic)
                try:
                    self._kept[key] = self._evaluate(model, batch, arithmetic, chosen)
                except Exception as error:
                    dtype = str(arithmetic.compute if arithmetic else torch.float64).removeprefix("torch.")
                    why = f"{type(error).__name__}: {error}"
                    raise Unchecked(f"The model fails in one process, in {dtype} ({why}).") from None
            found.append(self._kept[key])
        return found

    def _calibrate(self) -> None:
        """Make sure that truth repeats, and find out whether the model's loss is the standard one."""
        task = self.specimen.task
        batch = place(task.sample(3, torch.Generator().manual_seed(1), True), "cpu", torch.float64)
        model = self._model(self.initial, 0, None)
        try:
            first = self._forward(model, batch, None, own=True).item()
        except RuntimeError:
            # Some models mix in fp32 tensors of their own making. The floor allows for the rounding.
            self._widen = False
            first = self._forward(model, batch, None, own=True).item()
        if not math.isfinite(first):
            raise Unchecked(f"{_NONE}: the model's loss is {first} in float64.")
        if self._forward(model, batch, None, own=True).item() != first:
            raise Unchecked(
                f"{_NONE}: the same batch gave two losses. Turn the model's randomness off, and any "
                "state that its forward pass changes, such as spectral_norm's."
            )
        if task.loss is not None:
            standard = self._forward(model, batch, None, own=False, smoothing=0.0).item()
            with torch.no_grad(), InFloat64(self._widen):
                output = model(**batch)
            if (
                isinstance(output, Mapping)
                and output.get("aux_loss") is not None
                and not math.isclose(first, standard)
            ):
                self.balances = True
                self.own_loss = "The model adds a balancing loss for its experts, which is taken as true."
            elif not math.isclose(first, standard, rel_tol=1e-5):
                self.own_loss = (
                    f"The model's loss is {first:.5g} where the standard loss of a {task.name} is "
                    f"{standard:.5g}, so its own is taken as the true one."
                )
        if self._smoothing and self.own_loss:
            raise Unchecked(f"There is no float64 reference for label smoothing. {self.own_loss}")

    def _model(self, weights: Tensor, step: int, arithmetic: Arithmetic | None) -> nn.Module:
        dtype, device = _storage(arithmetic)
        if (dtype, device) not in self._models:
            self._models[dtype, device] = self.specimen.build().to(device, dtype)
        model = self._models[dtype, device]
        with torch.no_grad():
            for parameter, value in zip(model.parameters(), self.layout.split(weights).values(), strict=True):
                parameter.copy_(value)
        enter_step(model, step)
        return model

    def _evaluate(
        self, model: nn.Module, batch: Batch, arithmetic: Arithmetic | None, choices: Sequence[Tensor]
    ) -> Evaluation:
        def differentiate(own: bool) -> Evaluation:
            eps = arithmetic.product_eps if arithmetic else 0.0
            products: Any = CoarseProducts(eps) if eps else contextlib.nullcontext()
            with dropout_off(), repeating_choices(choices), products:
                return self._differentiate(model, batch, arithmetic, own)

        # The rounded run must round as the subject does, and the subject is handed the model's own loss.
        whole = differentiate(bool(self.own_loss) or (arithmetic is not None and not self._smoothing))
        if arithmetic is None and self.balances:
            return dataclasses.replace(whole, balancing=whole.plus(-1, differentiate(own=False)))
        return whole

    def _differentiate(
        self, model: nn.Module, batch: Batch, arithmetic: Arithmetic | None, own: bool
    ) -> Evaluation:
        dtype, device = _storage(arithmetic)
        loss = self._forward(model, place(batch, device, dtype), arithmetic, own, self._smoothing)
        scale = arithmetic.loss_scale if arithmetic else 1.0
        model.zero_grad()
        (loss.double() * scale).backward()
        gradients = {name: p.grad for name, p in model.named_parameters()}
        used = frozenset(name for name, gradient in gradients.items() if gradient is not None)
        return Evaluation(loss.item(), self.layout.flatten(gradients) / scale, used, loss.dtype)

    def _forward(
        self, model: nn.Module, batch: Batch, arithmetic: Arithmetic | None, own: bool, smoothing: float = 0.0
    ) -> Tensor:
        context: Any = contextlib.nullcontext()
        if arithmetic is None:
            context = InFloat64(self._widen)
        elif arithmetic.autocast:
            context = torch.autocast(arithmetic.device, arithmetic.compute)
        with context:
            if own or self.specimen.task.loss is None:
                return loss_of(model(**batch))
            output = model(**{key: value for key, value in batch.items() if key not in TARGETS})
        return self.specimen.task.loss(output, batch, smoothing)


def _storage(arithmetic: Arithmetic | None) -> tuple[torch.dtype, str]:
    if arithmetic is None:
        return torch.float64, "cpu"
    return torch.float32 if arithmetic.autocast else arithmetic.compute, arithmetic.device


def _digest(tensor: Tensor) -> tuple[torch.Size, bytes]:
    data = bytearray(tensor.nbytes)
    torch.frombuffer(data, dtype=tensor.dtype).copy_(tensor.flatten())
    return tensor.shape, hashlib.blake2b(data, digest_size=16).digest()
