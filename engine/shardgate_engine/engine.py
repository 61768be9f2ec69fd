"""The training loop's three calls: forward, backward and step."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from .checkpoint import export, loading, saving
from .checkpoint.store import PathLike
from .config import Config
from .fetch import Fetcher
from .gradients import squared_norm
from .grid import Grid
from .layout import build_units
from .lockstep import Lockstep, Phase
from .loss_scale import LossScale
from .optimizers import Lamb, rebind, trained_parameters
from .unit import Unit, split_of
from .zero import follow_loaded_weights


class Engine(nn.Module):
    """Made by `initialize`. An attribute that it lacks is looked up on the model."""

    takes_whole_batches = False

    def __init__(self, module: nn.Module, config: Config, grid: Grid, optimizer: Optimizer | None) -> None:
        super().__init__()
        self.module, self.settings, self.grid, self.optimizer = module, config, grid, optimizer
        self.config, self.device = config.raw, grid.device
        self.global_rank, self.world_size = grid.world.rank, grid.world.size
        self.local_rank = grid.device.index or 0
        self.lr_scheduler: Any = None
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self.scale = LossScale(config.scaling.initial, config.scaling.hysteresis)
        self._micro_batch, self._accumulation = config.batch_sizes(grid.data.size)
        self._boundary: bool | None = None
        self._applied = False
        self._norm: float | None = None

        sharded = (config.zero.stage > 0 and grid.data.size > 1) or grid.tensor.size > 1
        trained = trained_parameters(optimizer, module, sharded=sharded) if optimizer else set()
        self.units = build_units(module, trained, config, grid)
        self.lockstep = Lockstep(self.units, config, grid)
        gathers = any(unit.full is None for unit in self.units)
        self.fetcher = Fetcher(module, self.lockstep, config.zero) if gathers else None
        follow_loaded_weights(module)
        self.pieces = rebind(optimizer) if optimizer else {}
        if isinstance(optimizer, Lamb):
            optimizer.over_ranks = self._sum_over_pieces

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*self._cast(args), **self._cast(kwargs))

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Collective. Returns the loss, divided by the accumulation count unless `scale_wrt_gas` is off."""
        if not loss.requires_grad:
            raise RuntimeError("The loss has no gradient. Was it computed under torch.no_grad()?")
        lockstep = self.lockstep
        if lockstep.phase is Phase.LOADED_BEFORE_STEP:
            raise RuntimeError(
                "The checkpoint was saved between backward and step. Call engine.step() to finish that "
                "micro-batch, or engine.forget_gradients() to drop what has been accumulated."
            )
        # From stage 2 on, no rank keeps a whole gradient between micro-batches.
        reduce = self.settings.zero.stage >= 2 or self.is_gradient_accumulation_boundary()
        lockstep.unreduced, lockstep.phase = not reduce, Phase.IN_BACKWARD
        with self.fetcher.backward() if self.fetcher else nullcontext(), lockstep.backward(reduce=reduce):
            loss = self._backpropagate(loss, self._accumulation if scale_wrt_gas else 1, retain_graph)
        # A caller who sets the boundary need not call `step` before it.
        lockstep.phase = Phase.BETWEEN_MICRO_BATCHES if self._boundary is False else Phase.BEFORE_STEP
        return loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Collective. Call it after every micro-batch: it updates the weights only on a boundary."""
        self._applied = False
        if self.is_gradient_accumulation_boundary():
            self._update(lr_kwargs or {})
        self.lockstep.phase = Phase.BETWEEN_MICRO_BATCHES
        self.micro_steps += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Never needed. As in DeepSpeed, from stage 2 on it leaves the accumulated gradients alone."""
        if self.settings.zero.stage < 2:
            self.forget_gradients()

    def forget_gradients(self) -> None:
        """Drop what has been accumulated since the last update, at any stage."""
        for unit, bucket in self.lockstep.buckets.items():
            unit.grad = None
            bucket.clear()
        for piece in self.pieces.values():
            piece.grad = None
        self.lockstep.phase = Phase.BETWEEN_MICRO_BATCHES

    def save_checkpoint(
        self, save_dir: PathLike, tag: object = None, client_state: Any = None, save_latest: bool = True
    ) -> bool:
        """Collective. Until it has finished, the checkpoint that was there before stays whole."""
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        saving.save(self, save_dir, name, {} if client_state is None else client_state, latest=save_latest)
        return True

    def load_checkpoint(
        self,
        load_dir: PathLike,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, Any]:
        """Collective. Returns its path and client state, or two Nones if nothing has been saved there."""
        wanted = loading.Wanted(
            strict=load_module_strict,
            optimizer=load_optimizer_states and not load_module_only,
            scheduler=load_lr_scheduler_states and not load_module_only,
            progress=not load_module_only,
        )
        return loading.load(self, load_dir, None if tag in (None, "") else str(tag), wanted)

    def save_16bit_model(self, save_dir: PathLike, save_filename: str = "pytorch_model.bin") -> bool:
        """Collective: the running weights as one file, in torch's format unless it is a .safetensors."""
        export.save_running_weights(self.module, self.grid, Path(save_dir, save_filename))
        return True

    def _cast(self, inputs: Any) -> Any:
        if not self.settings.cast_inputs:
            return inputs
        return tree_map_only(Tensor, lambda each: each.half() if each.is_floating_point() else each, inputs)

    def _backpropagate(self, loss: Tensor, share: int, retain_graph: bool = False) -> Tensor:
        if loss.numel() != 1:
            raise ValueError(f"The loss must be one number, but has the shape {tuple(loss.shape)}.")
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) / share
        for unit in self.units:
            unit.grad_scale = self.loss_scale
        if loss.requires_grad:  # a pipeline's last stage may have nothing to train, nor any before it
            loss.backward(torch.full_like(loss, self.loss_scale), retain_graph=retain_graph)
        return loss

    def _update(self, lr_kwargs: Mapping[str, Any]) -> None:
        if self.optimizer is None:
            raise RuntimeError("This engine has no optimizer. Name one in the config, or pass optimizer=.")
        grads = self._reduced_gradients()
        self._norm = self._global_norm(grads) / self.loss_scale
        overflow = self.settings.skip_overflow and not math.isfinite(self._norm)
        if overflow:
            self.skipped_steps += 1
            if not self.settings.scaling.dynamic:  # no smaller scale will mend it
                warnings.warn("An update was skipped, since its gradient is infinite or NaN.", stacklevel=3)
        else:
            clip = self.settings.clipping
            divisor = self.loss_scale * (max((self._norm + 1e-6) / clip, 1.0) if clip else 1.0)
            for unit, grad in grads.items():
                if divisor != 1:
                    grad.mul_(1 / divisor)
                for slot in unit.slots:
                    self.pieces[slot].grad = slot.piece(grad)
            self.optimizer.step()
            for wait in [unit.publish() for unit in grads]:
                wait()
            if self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs)
        self.forget_gradients()
        self.scale = self.scale.after_step(self.settings.scaling, overflow=overflow)
        self._applied = not overflow
        self.global_steps += 1
        self.global_samples += self.train_batch_size()

    def _reduced_gradients(self) -> dict[Unit, Tensor]:
        """Each trained unit's gradient, in the master weights' precision and still scaled."""
        if self.lockstep.unreduced:
            with self.lockstep.backward(reduce=True):
                self.lockstep.unreduced = False
        grads = {}
        for unit in self.lockstep.buckets:
            grads[unit] = torch.zeros_like(unit.master) if unit.grad is None else unit.grad.to(unit.master)
            unit.grad = None
        return grads

    def _global_norm(self, grads: Mapping[Unit, Tensor]) -> float:
        """The norm over all ranks, in which every weight counts once however many ranks hold it."""
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for unit, grad in grads.items():
            holders = unit.kind.copies * self.grid.data.size // unit.owners.size
            total += squared_norm(grad).to(self.device) / holders
        return math.sqrt(self.grid.world.stack(total).sum())

    def _sum_over_pieces(self, pieces: list[Tensor], sums: Tensor) -> Tensor:
        slots = {piece: slot for slot, piece in self.pieces.items()}
        sums = slots[pieces[0]].unit.owners.all_reduce(sums.to(self.device))()
        split = torch.tensor([split_of(slots[piece].param).size > 1 for piece in pieces], device=self.device)
        return torch.where(split[:, None], self.grid.tensor.all_reduce(sums.clone())(), sums)

    def destroy(self) -> None:
        """Take the engine's hooks off the model."""
        for unit in self.units:
            unit.remove_hooks()

    def is_gradient_accumulation_boundary(self) -> bool:
        counted = (self.micro_steps + 1) % self._accumulation == 0
        return counted if self._boundary is None else self._boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """From now on the caller, and no longer the count of micro-batches, says when to update."""
        self._boundary = is_boundary

    @property
    def loss_scale(self) -> float:
        return self.scale.value

    def get_global_grad_norm(self) -> float | None:
        """The last update's gradient norm, before clipping."""
        return self._norm

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def was_step_applied(self) -> bool:
        return self._applied

    def train_batch_size(self) -> int:
        return self._micro_batch * self._accumulation * self.grid.data.size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation

    def gradient_clipping(self) -> float:
        return self.settings.clipping

    def zero_optimization_stage(self) -> int:
        return self.settings.zero.stage

    def fp16_enabled(self) -> bool:
        return self.settings.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self.settings.dtype == torch.bfloat16

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)
