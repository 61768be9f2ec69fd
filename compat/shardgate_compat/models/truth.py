"""Truth: the same model on the same samples, in one process, in float64, with plain torch.

Beside it runs the twin: the same computation in the subject's precision. Its error is the noise floor.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardgate_compat.models.specimen import Specimen, enter_step, loss_of
from shardgate_compat.models.tasks import TARGETS, Batch, place
from shardgate_compat.oracle.expectation import Arithmetic
from shardgate_compat.oracle.layout import Layout
from shardgate_compat.protocol.verdict import Unchecked

_KEPT_BYTES = 512 << 20


@dataclass(frozen=True)
class Evaluation:
    """The mean loss of one micro-batch and its gradient, as a flat float64 vector."""

    loss: float
    gradient: Tensor
    #: The parameters that the loss depends on.
    used: frozenset[str]
    #: The precision of the loss itself.
    dtype: torch.dtype


def gradients_of(evaluations: list[Evaluation]) -> Tensor:
    return torch.stack([evaluation.gradient for evaluation in evaluations])


class _StayInFloat64(TorchFunctionMode):
    """Models upcast norms and softmaxes to fp32 for accuracy. In float64 that would be a downcast."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.float:
            func = Tensor.double
        args = [torch.float64 if arg is torch.float32 else arg for arg in args]
        kwargs = {k: torch.float64 if v is torch.float32 else v for k, v in (kwargs or {}).items()}
        return func(*args, **kwargs)


class Truth:
    def __init__(self, specimen: Specimen, smoothing: float = 0.0) -> None:
        self.specimen = specimen
        self.layout = Layout.of(specimen.template)
        self.initial = self.layout.flatten(dict(specimen.template.named_parameters()))
        self._smoothing = smoothing
        self._models: dict[tuple[torch.dtype, str], nn.Module] = {}
        self._kept: dict[Any, Evaluation] = {}
        self._widen = True
        #: Why truth uses the model's own loss and not the standard one. Empty if it does not.
        self.own_loss = "" if specimen.task.loss else "The model's own loss is taken as the true one."
        try:
            self._calibrate()
        except Unchecked:
            raise
        except Exception as error:
            why = f"{type(error).__name__}: {error}"
            raise Unchecked(
                f"There is no truth: the model fails in one process, in float64 ({why}). "
                "Tensors that it makes must take the dtype of its inputs or weights."
            ) from None

    def evaluate(
        self, weights: Tensor, batches: list[Batch], step: int, arithmetic: Arithmetic | None = None
    ) -> list[Evaluation]:
        """Truth for each micro-batch at these weights, or with `arithmetic` the twin."""
        place_key = (_digest(weights), self.specimen.phase(step), arithmetic)
        model = None
        found = []
        if len(self._kept) * weights.nbytes > _KEPT_BYTES:
            self._kept.clear()
        for batch in batches:
            key = (place_key, *map(_digest, batch.values()))
            if key not in self._kept:
                model = model or self._model(weights, step, arithmetic)
                try:
                    self._kept[key] = self._differentiate(model, batch, arithmetic)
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
            raise Unchecked(f"There is no truth: the model's loss is {first} in float64.")
        if self._forward(model, batch, None, own=True).item() != first:
            raise Unchecked(
                "There is no truth: the same batch gave two losses. Turn the model's randomness off, and any "
                "state that its forward pass changes, such as spectral_norm's."
            )
        if task.loss is not None:
            standard = self._forward(model, batch, None, own=False, smoothing=0.0).item()
            if not math.isclose(first, standard, rel_tol=1e-5):
                self.own_loss = (
                    f"The model's loss is {first:.5g} where the standard loss of a {task.name} is "
                    f"{standard:.5g}, so its own is taken as the true one."
                )
        if self._smoothing and self.own_loss:
            raise Unchecked(f"There is no truth for label smoothing. {self.own_loss}")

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

    def _differentiate(self, model: nn.Module, batch: Batch, arithmetic: Arithmetic | None) -> Evaluation:
        dtype, device = _storage(arithmetic)
        # The twin rounds as the subject does, and the subject is handed the model's own loss.
        own = bool(self.own_loss) or (arithmetic is not None and not self._smoothing)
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
        if arithmetic is None and self._widen:
            context = _StayInFloat64()
        elif arithmetic is not None and arithmetic.autocast:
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
