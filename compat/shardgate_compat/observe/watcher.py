"""Watches any training loop from inside a rank, through hooks on torch, and writes down what it sees."""

from __future__ import annotations

import contextlib
import os
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardgate_compat.observe.controls import tensors_of, watch_controls
from shardgate_compat.observe.copies import Later, number, sent, to_host
from shardgate_compat.observe.dimensions import along, dimensions_of, watch_sequences
from shardgate_compat.observe.draws import DrawWatcher
from shardgate_compat.observe.events import (
    Backward,
    Dimension,
    Exchange,
    Joined,
    Model,
    Optimizer,
    Overflow,
    Step,
)
from shardgate_compat.observe.fingerprints import digest, fingerprints, tensors_in
from shardgate_compat.observe.journal import Journal
from shardgate_compat.observe.loaders import Loaders
from shardgate_compat.observe.loss_graph import Retained
from shardgate_compat.observe.losses import Terms
from shardgate_compat.observe.models import Found, Models
from shardgate_compat.observe.modes import ModeWatcher
from shardgate_compat.observe.places import caller, is_users, users_line
from shardgate_compat.observe.products import product_eps
from shardgate_compat.observe.steps import RECORDED, Steps
from shardgate_compat.observe.updates import Updates
from shardgate_compat.observe.weights import Snapshot, Weights, local
from shardgate_compat.observe.wrappers import WRAPPINGS, hook_of, sum_dtypes, title_of, wrapper_of
from shardgate_compat.patches import Patcher, always, around
from shardgate_compat.protocol.verdict import Unchecked

_FSDP2_PARAMETER = "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam"
#: Of each micro-batch, to compare the ranks' samples by.
_ROWS = 16
_STEPS_IN_BACKWARD = (
    "An optimizer steps inside the backward pass, before the whole gradient exists. Turn that off to check "
    "the rest of the job."
)


def rank_and_world() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def stages_of(schedule: Any) -> list[Any]:
    return list(getattr(schedule, "_stages", None) or [schedule._stage])


@dataclass
class _Forward:
    """What has run since the last backward pass."""

    inputs: str = ""
    random: str = ""
    rows: tuple[str, ...] = ()
    tokens: bool = False
    dtypes: set[torch.dtype] = field(default_factory=set)
    gathers: bool = False
    is_shared: bool = False
    scale: Later[float] = lambda: 1.0
    #: What DeepSpeed multiplies the gradient by on its way into the model.
    damping: Later[float] = lambda: 1.0


class Watcher:
    """A rank only sketches its own shards, which takes no collective, and reads no result before `later`."""

    #: Whether this is the real job, which must be neither changed nor slowed down.
    is_live = False
    #: Whether each pass's own gradient, modes and draws are recorded. A template's are known beforehand.
    looks_inside = True

    def __init__(
        self, journal: Journal, patch: Patcher, decline: Callable[[str], object], folder: Path
    ) -> None:
        """`decline` is told why the run cannot be watched. An exception might be caught by the script.

        Weights are stored in `folder`.
        """
        self.journal, self.patch, self._decline, self._folder = journal, patch, decline, folder
        self.wrappings = dict(WRAPPINGS)
        self.models = Models(lambda top: self.wrappings[wrapper_of(top)], patch.hook)
        self.models.takes_gradients = self.looks_inside
        updates = Updates(is_live=self.is_live, reports=lambda: self._reports)
        self.steps = Steps(
            self.models, updates, taken=self._stepped, store=self._store_running, guard=patch.hook
        )
        #: Called before the outermost forward pass with gradients, and with each `Backward` and `Step`.
        self.before_forward: list[Callable[[nn.Module, Any, Any], None]] = []
        self.listeners: list[Callable[[Backward | Step], None]] = []
        self._optimizers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._forward, self._retained = _Forward(), Retained()
        self._depth = 0
        self._product_eps = 0.0
        self._told: set[Dimension | Exchange] = set()
        patch.around(torch.autograd, "backward")(self._backward)
        patch.around(torch.autograd, "grad")(self._grad)
        patch("torch.optim:Optimizer.add_param_group", needed_by=("ownership",))(self._add_group)
        watch_controls(journal, patch, self.models, self.steps, self.later)
        self._watch_scalers()
        watch_sequences(patch, self.note)
        patch("torch.distributed.algorithms.join:Join.__exit__")(self._join)
        self._watch_schedules()
        self.watch_engine("shardgate_engine.engine:Engine", scaler_of=lambda engine: engine)
        patch("shardgate_engine.fetch:Fetcher.stand_in")(self._lend)
        patch(f"{_FSDP2_PARAMETER}.init_unsharded_param")(self._unshard)
        if not self.is_live:
            self._watch_forward()

    def _watch_forward(self) -> None:
        """Not in a live job: ``torch.compile`` would trace these hooks, and they read tensors at once."""
        self.loaders = Loaders(self.journal, self.patch)
        around(nn.Module, "_call_impl")(self._call)
        nn.modules.module.register_module_forward_hook(self._after_layer)
        if not self.looks_inside:
            return
        self.draws = DrawWatcher(self.journal, self.patch, lambda: rank_and_world()[0])
        self._modes = ModeWatcher(self.journal, self.models, self.draws)
        self.before_forward.append(lambda module, args, kwargs: self.draws.before_forward(args, kwargs))
        for name in ("all_gather", "all_gather_into_tensor"):
            around(dist, name)(self._gather)
        for name in (
            "all_reduce",
            "reduce_scatter",
            "reduce_scatter_tensor",
            "all_to_all",
            "all_to_all_single",
        ):
            around(dist, name)(self._exchange)

    def later(self, event: Later[object]) -> None:
        """Writes an event that reads copies from a GPU, unless it turns out as None."""
        for copies in sent():
            copies.synchronize()
        if (made := event()) is not None:
            self.journal.write(made)
        if isinstance(made, (Backward, Step)):
            for listener in self.listeners:
                listener(made)

    def note(self, event: Dimension | Exchange) -> None:
        if event not in self._told and len(event.ranks) > 1:
            self._told.add(event)
            if isinstance(event, Dimension) and self.steps.stored_steps:
                self.steps.stored_steps = max(self.steps.stored_steps, RECORDED)
            self.journal.write(event)

    @property
    def _reports(self) -> bool:
        """Whether this rank's whole tensors are needed."""
        return not rank_and_world()[0] or any(getattr(each, "apart", False) for each in self._told)

    def _store(self, weights: Weights) -> tuple[Path, ...]:
        if not (weights and self._reports and self.steps.stored_steps):
            return ()
        path = self._folder / f"weights-{uuid.uuid4().hex}"
        torch.save(weights, path)
        return (path,)

    def _store_running(self) -> tuple[Path, ...]:
        """Collective."""
        return self._store(self.models.read().running)

    def _unshard(self, original: Any, parameter: Any, *args: Any, **kwargs: Any) -> None:
        """A pipeline's pass includes the forward passes, before which FSDP2 has no tensor to hook."""
        is_new = not hasattr(parameter, "_unsharded_param")
        original(parameter, *args, **kwargs)
        if is_new and self.models.taken:
            self.models.hook()

    def _join(self, original: Any, *args: Any) -> Any:
        self.journal.write(Joined())
        return original(*args)

    def _lend(self, original: Any, fetcher: Any, slot: Any) -> Any:
        """At stage 3 our own engine hands a layer its weights only as it asks for them."""
        self.models.hook_stand_in(slot.param, stand_in := original(fetcher, slot))
        return stand_in

    @always
    def _add_group(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.setdefault(optimizer, users_line())

    def _call(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            is_top = self._depth == 1 and not _is_dry_run([args, kwargs])
            if is_top and torch.is_grad_enabled():
                self._begin_forward(module, args, kwargs)
            is_watched = is_top and self.looks_inside
            with self._modes.calling(module) if is_watched else contextlib.nullcontext():
                output = original(module, *args, **kwargs)
            if is_top and torch.is_grad_enabled():
                self._meet(module)  # A lazy layer has its parameters only now.
            return output
        finally:
            self._depth -= 1

    def _meet(self, module: nn.Module, stage: int | None = None) -> None:
        try:
            if found := self.models.meet(module, stage, is_top=self.is_live):
                self._announce(found)
        except Unchecked as unchecked:
            self._decline(str(unchecked))

    def _begin_forward(self, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        self._meet(module)
        if not self._forward.inputs:
            given = [each for each in tensors_in([args, kwargs]) if each.dim()]
            ids = kwargs.get("input_ids", given[0] if given else None)
            self._forward.inputs, self._forward.random = digest(given), digest(torch.get_rng_state())
            if given and given[0].layout == torch.strided:
                self._forward.rows = tuple(map(digest, local(given[0])[:_ROWS]))
            self._forward.tokens = isinstance(ids, Tensor) and ids.dim() == 2 and ids.dtype == torch.long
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
        read = self.models.read(frozen=True) if self.looks_inside and not self.is_live else Snapshot({}, {})
        for dimension in (*dimensions_of(found.inner), *found.wrapping.dimensions(found.inner)):
            self.note(dimension)
        trainable = set(found.trainable)
        kinds = {type(module) for module in top.modules()}
        classes = sorted(kind.__name__ for kind in kinds if not kind.__module__.startswith("torch.nn."))
        model = Model(
            rank=rank,
            world=world,
            title=title_of(found.inner),
            wrapper=wrapper,
            stage=stage,
            trainable=found.trainable,
            training=found.inner.training,
            causal=any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in classes),
            sums=sum_dtypes(top),
            start=fingerprints(read.master),
            weights=self._store({name: w for name, w in read.running.items() if name not in trainable}),
            hook=hook_of(top),
            classes=tuple(classes),
        )
        self.journal.write(model)

    def _after_layer(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.is_grad_enabled() and isinstance(output, Tensor) and output.is_floating_point():
            self._forward.dtypes.add(output.dtype)

    def _gather(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrappers gather flat buffers, and frameworks counts and metrics."""
        sent: Any = args[1] if args[1:] else kwargs.get("tensor", kwargs.get("input_tensor"))
        if sent.dim() > 1 and sent.is_floating_point():
            self._forward.gathers |= bool(self._forward.dtypes)
        return original(*args, **kwargs)

    def _exchange(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        sent = next(tensors_in([args, kwargs]))
        if self._depth and self.models.taken is None and sent.dim() > 1 and sent.is_floating_point():
            groups = (value for value in (*args, *kwargs.values()) if isinstance(value, dist.ProcessGroup))
            ranks = along("tensor", next(groups, None)).ranks
            self.note(Exchange(users_line(), original.__name__ == "all_reduce", ranks, sent.shape[-1]))
        return original(*args, **kwargs)

    def _watch_schedules(self) -> None:
        def step(original: Any, schedule: Any, *args: Any, **kwargs: Any) -> Any:
            """Some schedules never call backward, so the whole of a step counts as one pass."""
            if not schedule._has_backward:
                return original(schedule, *args, **kwargs)
            for stage in stages_of(schedule):
                self.note(along("pipeline", stage.group, apart=True))
                self._meet(stage.submod, stage.stage_index)
            # A check compares with a run of its own, in which the loss is divided instead.
            if self.is_live and getattr(schedule, "scale_grads", False):
                self._forward.scale = number(schedule._n_microbatches)
            with self._pass(torch.zeros(())):
                return original(schedule, *args, **kwargs)

        for kind in ("PipelineScheduleSingle", "PipelineScheduleMulti"):
            self.patch(f"torch.distributed.pipelining.schedules:{kind}.step")(step)

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        # Reentrant checkpointing runs a pass inside the pass.
        inside = self.models.taken is not None or self.steps.is_stepping
        loss = next(tensors_in(tensors))
        if not inside:
            retains = bool(args[1] if args[1:] else kwargs.get("retain_graph"))
            self._forward.is_shared = self._retained.is_shared(loss, retains=retains)
        with contextlib.nullcontext() if inside or loss.is_meta else self._pass(loss):
            self._depth += 1
            try:
                original(tensors, *args, **kwargs)
            finally:
                self._depth -= 1

    def _grad(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A custom backward may compute weights' gradients by it. They count when it returns them."""
        taken = self.models.taken
        if torch._C._current_graph_task_id() >= 0:
            self.models.taken = None
        try:
            return original(*args, **kwargs)
        finally:
            self.models.taken = taken

    @contextlib.contextmanager
    def _pass(self, loss: Tensor) -> Iterator[None]:
        held = [tensor for optimizer in self._optimizers for tensor in tensors_of(optimizer)]
        forward, terms = self._forward, Terms(loss, self.patch.hook)
        try:
            with self.models.taking(held) as taken:
                yield
        finally:
            self._forward = _Forward()
            terms.unhook()
        if not taken.sketches:
            return
        self.steps.note_gradients(held)
        if self.steps.recording and not self.is_live:
            self._product_eps = product_eps(loss.device, *(model.top for model in self.models.found))
        random = digest(torch.get_rng_state())
        event = Backward(
            place=users_line(),
            gradient={name: to_host(sketch) for name, sketch in taken.sketches.items()},
            parts=taken.parts,
            gradient_dtypes=frozenset(taken.dtypes),
            scale=1.0,
            loss=0.0,
            terms=(),
            dtype=max(forward.dtypes | taken.dtypes, key=lambda dtype: torch.finfo(dtype).eps),
            direct=is_users(caller(beyond="torch/")),
            batch=None if self.is_live else self.loaders.take(),
            inputs=forward.inputs,
            random=random,
            rows=forward.rows,
            draws=random != forward.random,
            tokens=forward.tokens,
            gathers=forward.gathers,
            is_shared=forward.is_shared,
            product_eps=self._product_eps,
        )
        if self.looks_inside and not self.is_live:
            self.draws.after_backward()
        total = number(local(loss.detach()).double().sum())

        def with_numbers() -> Backward:
            scale = forward.scale()
            return replace(
                event, scale=scale, loss=total() / scale, terms=terms.read(scale / forward.damping())
            )

        self.later(with_numbers)

    def _stepped(self, describe: Later[Step | None]) -> None:
        if self.models.taken is not None:
            self._decline(_STEPS_IN_BACKWARD)
        if sum(self.steps.counts.values()) == 1:
            for optimizer, place in self._optimizers.items():
                self.journal.write(Optimizer(place, self.models.names_of(tensors_of(optimizer))))
        if not self.is_live:
            self.loaders.recording = self.steps.recording
        reports = self._reports

        def without_repeats() -> Step | None:
            step = describe()
            if step is None or reports or not all(weight.part.is_whole for weight in step.after.values()):
                return step
            return replace(step, gradient={}, unedited=None)

        self.later(without_repeats)

    def _watch_scalers(self) -> None:
        def scale(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
            scaled = original(scaler, *args, **kwargs)
            self._forward.scale = _scale_of(scaler)
            return scaled

        for kind in ("torch.amp:GradScaler", "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler"):
            self.patch(f"{kind}.scale")(scale)
            self.patch(f"{kind}.update")(self._update_scaler)

    def _update_scaler(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        before = _scale_of(scaler)
        original(scaler, *args, **kwargs)
        after = _scale_of(scaler)
        self.later(lambda: Overflow() if after() < before() else None)

    def note_damping(self, gradient: Tensor, damped: Tensor) -> None:
        """An engine has scaled the gradient of the model's output."""
        before, after = (number(tensor.detach().double().norm()) for tensor in (gradient, damped))
        earlier = self._forward.damping
        self._forward.damping = lambda: after() / before() if before() else earlier()

    def watch_engine(self, kind: str, scaler_of: Callable[[Any], Any]) -> None:
        """For a class with the calls of DeepSpeed's engine. `scaler_of` finds what has its loss scale."""

        @self.patch(f"{kind}.backward", needed_by=("gradients",))
        def backward(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
            scaler = scaler_of(engine)
            self._forward.scale = number(
                getattr(scaler, "loss_scale", None) or getattr(scaler, "cur_scale", 1)
            )
            return original(engine, *args, **kwargs)

        @self.patch(f"{kind}.step", needed_by=("gradients", "clipping", "optimizer", "agreement"))
        @always
        def step(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
            if not engine.is_gradient_accumulation_boundary():
                return original(engine, *args, **kwargs)
            skipped, is_on = engine.skipped_steps, self.steps.is_on
            with self.steps.of_engine(
                float(engine.gradient_clipping()), float(getattr(engine.optimizer, "loss_scale", None) or 1)
            ):
                value = original(engine, *args, **kwargs)
            if is_on and engine.skipped_steps > skipped:
                self.journal.write(Overflow())
            return value


def _is_dry_run(given: Any) -> bool:
    """A script may export its model, or count its operations, on tensors that have no values."""
    is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return is_fake or any(tensor.is_meta for tensor in tensors_in(given))


def _scale_of(scaler: Any) -> Later[float]:
    """Its ``get_scale`` would wait for the GPU."""
    return number(1.0 if getattr(scaler, "_scale", None) is None else scaler._scale)
