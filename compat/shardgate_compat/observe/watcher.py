"""Watches any training loop from inside a rank, through hooks on torch, and writes down what it sees."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardgate_compat.observe.controls import tensors_of, watch_controls
from shardgate_compat.observe.events import Backward, Model, Optimizer, Overflow, Step
from shardgate_compat.observe.fingerprints import digest, fingerprints, tensors_in
from shardgate_compat.observe.journal import Journal
from shardgate_compat.observe.loaders import Loaders
from shardgate_compat.observe.losses import Terms
from shardgate_compat.observe.models import Found, Models
from shardgate_compat.observe.places import caller, is_users, users_line
from shardgate_compat.observe.readers import wrapper_of
from shardgate_compat.observe.steps import Steps
from shardgate_compat.patches import around, when_imported
from shardgate_compat.protocol.verdict import Unchecked


def rank_and_world() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@dataclass
class _Forward:
    """What has run since the last backward pass."""

    inputs: str = ""
    tokens: Tensor | None = None
    dtypes: set[torch.dtype] = field(default_factory=set)
    gathers: bool = False
    scale: float = 1.0
    #: What DeepSpeed multiplies the gradient by on its way into the model.
    damping: float = 1.0


class Watcher:
    def __init__(self, journal: Journal, decline: Callable[[str], object]) -> None:
        """`decline` is told why the run cannot be watched. An exception might be caught by the script."""
        self._decline = decline
        self.journal, self.models, self.loaders = journal, Models(), Loaders(journal)
        self.steps = Steps(self.models, self._stepped)
        #: Called before the outermost forward pass with gradients, and with each `Backward` and `Step`.
        self.before_forward: list[Callable[[nn.Module, Any, Any], None]] = []
        self.listeners: list[Callable[[Backward | Step], None]] = []
        self._optimizers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._forward = _Forward()
        self._depth = 0
        around(nn.Module, "_call_impl")(self._call)
        nn.modules.module.register_module_forward_hook(self._after_layer)
        around(torch.autograd, "backward")(self._backward)
        around(torch.optim.Optimizer, "add_param_group")(self._add_group)
        watch_controls(journal, self.models, self.steps.counts)
        self._watch_scalers()
        for name in ("all_gather", "all_gather_into_tensor"):
            around(dist, name)(self._gather)
        when_imported("deepspeed.runtime.engine", lambda it: self._watch_engine(it.DeepSpeedEngine))
        when_imported("shardgate_engine.engine", lambda it: self._watch_engine(it.Engine))
        when_imported("shardgate_engine.fetch", lambda it: around(it.Fetcher, "stand_in")(self._lend))

    def _lend(self, original: Any, fetcher: Any, slot: Any) -> Any:
        """At stage 3 our own engine hands a layer its weights only as it asks for them."""
        self.models.hook_stand_in(slot.param, stand_in := original(fetcher, slot))
        return stand_in

    def _add_group(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.setdefault(optimizer, users_line())

    def _call(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            if self._depth == 1 and torch.is_grad_enabled():
                self._begin_forward(module, args, kwargs)
            return original(module, *args, **kwargs)
        finally:
            self._depth -= 1

    def _begin_forward(self, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        try:
            if found := self.models.meet(module):
                self._announce(found)
        except Unchecked as unchecked:
            self._decline(str(unchecked))
        if not self._forward.inputs:
            given = [each for each in tensors_in([args, kwargs]) if each.dim()]
            ids = kwargs.get("input_ids", given[0] if given else None)
            self._forward.inputs = digest(given)
            if isinstance(ids, Tensor) and ids.dim() == 2 and ids.dtype == torch.long:
                self._forward.tokens = ids
        for callback in self.before_forward:
            callback(module, args, kwargs)

    def _announce(self, found: Found) -> None:
        rank, world = rank_and_world()
        top: Any = found.top
        wrapper = next(filter(None, map(wrapper_of, top.modules())), "")
        stage = 3 if wrapper.startswith("FSDP") else 0
        if wrapper in ("DeepSpeed", "reference"):
            stage = int(top.zero_optimization_stage())
            wrapper += f" ZeRO-{stage}"
        read = self.models.read(frozen=True)
        placed = [p for p in top.parameters() if hasattr(p, "placements")]
        splits = any(len(p.placements) > 1 and "tp" in (p.device_mesh.mesh_dim_names or ()) for p in placed)
        splits |= bool(placed and wrapper != "FSDP2") or (getattr(found.inner, "_tp_size", 0) or 0) > 1
        self.journal.write(
            Model(
                rank,
                world,
                type(found.inner).__name__,
                wrapper,
                stage,
                found.trainable,
                found.inner.training,
                any(type(each).__name__.endswith(("ForCausalLM", "LMHeadModel")) for each in top.modules()),
                splits,
                _sums(top),
                fingerprints(read.master),
                {} if rank else read.running,
            )
        )

    def _after_layer(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            self.models.hook(module)
            if isinstance(output, Tensor) and output.is_floating_point():
                self._forward.dtypes.add(output.dtype)

    def _gather(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrappers gather flat buffers, and frameworks counts and metrics."""
        sent: Any = args[1] if args[1:] else kwargs.get("tensor", kwargs.get("input_tensor"))
        if sent.dim() > 1 and sent.is_floating_point():
            self._forward.gathers |= bool(self._forward.dtypes)
        return original(*args, **kwargs)

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self.models.gradient is not None:  # Reentrant checkpointing runs a pass inside the pass.
            return original(tensors, *args, **kwargs)  # type: ignore[no-any-return]
        held = [tensor for optimizer in self._optimizers for tensor in tensors_of(optimizer)]
        self.models.hook_loose(held)
        loss, forward, recording = next(tensors_in(tensors)), self._forward, self.steps.recording
        terms = Terms(loss)
        gradient = self.models.gradient = {}
        self._depth += 1
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._depth -= 1
            self.models.gradient, self._forward = None, _Forward()
        if not gradient:
            return None
        if recording:
            self.steps.left = {
                tensor: tensor.grad.detach().clone() for tensor in held if tensor.grad is not None
            }
        event = Backward(
            users_line(),
            gradient if recording else None,
            frozenset(gradient),
            forward.scale,
            float(loss.detach().double().sum()) / forward.scale,
            terms.read(forward.scale / forward.damping),
            max(
                forward.dtypes | {each.dtype for each in gradient.values()},
                key=lambda it: torch.finfo(it).eps,
            ),
            is_users(caller(beyond="torch/")),
            self.loaders.take(),
            forward.inputs,
            digest(torch.get_rng_state()),
            forward.tokens is not None,
            _predicts_next(forward.tokens, terms.targets),
            forward.gathers,
        )
        return self._tell(event)

    def _stepped(self, step: Step) -> None:
        if sum(self.steps.counts.values()) == 1:
            for optimizer, place in self._optimizers.items():
                self.journal.write(Optimizer(place, self.models.names_of(tensors_of(optimizer))))
        self.loaders.recording = self.steps.recording
        self._tell(replace(step, gradient=None, weights={}, unedited=None) if rank_and_world()[0] else step)

    def _tell(self, event: Backward | Step) -> None:
        self.journal.write(event)
        for listener in self.listeners:
            listener(event)

    def _watch_scalers(self) -> None:
        def scale(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
            scaled = original(scaler, *args, **kwargs)
            self._forward.scale = float(scaler.get_scale())
            return scaled

        def update(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
            before = scaler.get_scale()
            original(scaler, *args, **kwargs)
            if scaler.get_scale() < before:
                self.journal.write(Overflow())

        def watch(kind: Any) -> None:
            around(kind, "scale")(scale)
            around(kind, "update")(update)

        watch(torch.amp.GradScaler)
        when_imported("torch.distributed.fsdp.sharded_grad_scaler", lambda it: watch(it.ShardedGradScaler))

    def _watch_engine(self, kind: Any) -> None:
        @around(kind, "backward")
        def backward(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
            holder = engine if wrapper_of(engine) == "reference" else engine.optimizer
            self._forward.scale = float(
                getattr(holder, "loss_scale", None) or getattr(holder, "cur_scale", 1)
            )
            return original(engine, *args, **kwargs)

        @around(kind, "_backward_prologue_per_tensor")
        def damp(original: Any, engine: Any, gradient: Tensor | None) -> Any:
            damped = original(engine, gradient)
            if gradient is not None and gradient.numel() > 1 and gradient.any():
                self._forward.damping = float(damped.double().norm() / gradient.double().norm())
            return damped

        @around(kind, "step")
        def step(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.models.found or not engine.is_gradient_accumulation_boundary():
                return original(engine, *args, **kwargs)
            skipped = engine.skipped_steps
            with self.steps.of_engine(float(engine.gradient_clipping())):
                value = original(engine, *args, **kwargs)
            if engine.skipped_steps > skipped:
                self.journal.write(Overflow())
            return value


def _sums(top: Any) -> tuple[torch.dtype, ...]:
    """Only those that may be coarser than the layers' own."""
    named = [getattr(top, "communication_data_type", None)]
    named.append(getattr(getattr(top, "mixed_precision", None), "reduce_dtype", None))
    if hasattr(top, "_get_fsdp_state"):
        named.append(top._get_fsdp_state()._mp_policy.reduce_dtype)
    if any("16_compress" in getattr(hook, "__name__", "") for hook, _ in getattr(top, "_comm_hooks", ())):
        named.append(torch.bfloat16)
    return tuple(each for each in named if isinstance(each, torch.dtype))


def _predicts_next(tokens: Tensor | None, targets: Tensor | None) -> bool:
    if tokens is None or targets is None or targets.numel() not in (tokens.numel(), tokens[:, 1:].numel()):
        return False
    wanted = targets.reshape(len(tokens), -1)[:, : tokens.shape[1] - 1]
    return bool(wanted.ge(0).sum() > 4 and (wanted == tokens[:, 1:])[wanted >= 0].all())
