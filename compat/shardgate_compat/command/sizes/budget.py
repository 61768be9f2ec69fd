"""Adds up what a job is about to cost, and ends the run before it takes too much memory or time.

Work is counted and not timed, so that a job is scaled alike on every machine and under any load.
"""

from __future__ import annotations

import argparse
import gc
import math
import os
import re
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from shardgate_compat.command.events import TooLarge, Undoable
from shardgate_compat.command.process import Process
from shardgate_compat.command.sizes import roles
from shardgate_compat.command.sizes.memory import machine_memory, watch_memory
from shardgate_compat.command.spec import TOO_LARGE
from shardgate_compat.observe.events import Backward, Step
from shardgate_compat.observe.products import cpu_autocast_dtype
from shardgate_compat.patches import around

_GIB = 1 << 30
#: Above any of these, a job is scaled down.
_EASY_PARAMETERS, _EASY_BYTES, _EASY_SECONDS, _EASY_MICRO_BATCHES = 30_000_000, 1.5 * _GIB, 4, 64
#: What a rank may take while its job could be smaller: with no caps yet, or with one taken back.
_TRIAL_BYTES = 2 * _GIB
#: A model that cannot be made smaller than this is refused.
_MOST_PARAMETERS = 200_000_000
#: A model of this size is not what makes its job slow.
_SMALL_PARAMETERS = 1_000_000
#: In fp32: the weight, its gradient, Adam's two moments, and the recorder's copies.
_BYTES_A_PARAMETER = 24
#: What is kept of a layer's output until the backward pass, with the activation that follows it.
_BYTES_AN_OUTPUT = 12
#: Multiplications in a second of a fast core, and as many as a call of the smallest layer costs in time.
_SPEED, _CALL = 40e9, 200_000
#: How much slower most CPUs are in 16 bits. A scaled job multiplies in fp32.
_HALF_PRECISION = 8
#: The fewest steps in which a job can be judged.
_FEWEST_STEPS = 4
_NO_SIZE = re.compile(r"seed|port|rank|workers|epoch|warm|iter|log")


class Budget:
    def __init__(self, process: Process, steps: int) -> None:
        self._process, self._spec = process, process.spec
        #: How many steps the run is expected to take.
        self.steps = steps
        self._built: weakref.WeakKeyDictionary[nn.Module, dict[str, int]] = weakref.WeakKeyDictionary()
        #: Also counts layers that were dropped since it was last added up.
        self._parameters = 0
        #: Since the last backward pass, and since the last step.
        self._outputs = self._work = 0.0
        self._micro_batches = 0
        self._roles = {
            roles.BATCH,
            roles.ACCUMULATION,
            roles.EVALUATION,
            roles.LENGTH,
            roles.IMAGE,
            *roles.LATE,
        }
        self._input: tuple[int, ...] = ()
        self._memory = machine_memory() / max(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
        if self._spec.fit.without & self._spec.fit.caps:
            self._memory = min(self._memory, _TRIAL_BYTES)
        if self._spec.purpose == "train":
            nn.modules.module.register_module_parameter_registration_hook(self._count)
            nn.modules.module.register_module_forward_pre_hook(self._before_layer)
            around(nn.Module, "to_empty")(self._materialise)
            around(DataLoader, "__iter__")(self._before_loading)
            watch_memory(self._weigh_growth)

    def hear(self, event: Backward | Step) -> None:
        self._outputs, self._input = 0, ()
        self._micro_batches += 1
        if isinstance(event, Backward) and not abs(event.loss) > 0 and self._is_cut_short:
            self._process.decline(
                f"A loss is {event.loss}, as it is if samples are cut off before their labels."
            )
        if isinstance(event, Step):
            self._work = self._micro_batches = 0

    @property
    def _is_cut_short(self) -> bool:
        return self._spec.purpose == "train" and self._process.has_told(Undoable(roles.SHORT))

    def _count(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        """A parameter is registered before it is filled, and so before it takes any memory."""
        if parameter is not None and not parameter.is_meta:
            self._add(module, name, parameter)

    def _materialise(self, original: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                self._add(module, name, parameter)
        return original(model, *args, **kwargs)

    def _add(self, module: nn.Module, name: str, parameter: Tensor) -> None:
        if name in self._built.setdefault(module, {}) or nn.parameter.is_lazy(parameter):
            return
        self._built[module][name] = size = parameter.numel()
        self._parameters += size
        if any(
            self._parameters - size <= most < self._parameters
            for most in (_EASY_PARAMETERS, _MOST_PARAMETERS)
        ):
            gc.collect()
            self._parameters = sum(sum(sizes.values()) for sizes in self._built.values())
        self._weigh()

    def _before_loading(self, original: Any, loader: Any) -> Any:
        """A first batch of images takes seconds and gigabytes. A sample uses each weight once or more."""
        work = 3 * self._parameters * (loader.batch_size or 1)
        if torch.is_grad_enabled() and self.steps * work / _SPEED > _EASY_SECONDS:
            self._start_smaller()
        return original(loader)

    def _before_layer(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        given = inputs[0] if inputs else None
        if isinstance(module, torch.jit.ScriptModule):
            return
        # Not by its attribute, on which a sharded model would gather it.
        weight = dict.get(module._parameters, "weight", vars(module).get("weight"))
        if not isinstance(given, Tensor) or given.is_meta or given.is_nested:
            return
        work = outputs = 0.0
        if (
            isinstance(weight, Tensor)
            and not nn.parameter.is_lazy(weight)
            and weight.dim() > 1
            and given.dim()
        ):
            self._input = self._input or tuple(given.shape)
            if given.is_floating_point():
                positions = given.numel() / max(weight.shape[1] * getattr(module, "groups", 1), 1)
                positions /= math.prod(getattr(module, "stride", ()) if weight.dim() > 2 else ())
                work, outputs = positions * weight.numel(), positions * len(weight)
        if not self._spec.fit.caps and (given.dtype.itemsize == 2 or cpu_autocast_dtype()):
            work *= _HALF_PRECISION
        if torch.is_grad_enabled():  # A backward pass costs twice what the forward pass does.
            self._work += 3 * (work + _CALL)
            self._outputs += outputs
        else:
            self._work += work + _CALL
        self._weigh(outputs)

    def _weigh(self, outputs: float = 0) -> None:
        size = _BYTES_A_PARAMETER * self._parameters + _BYTES_AN_OUTPUT * max(self._outputs, outputs)
        if self._parameters > _SMALL_PARAMETERS:
            self._roles |= roles.MODEL
        is_easy = (
            self._parameters <= _EASY_PARAMETERS
            and size <= _EASY_BYTES
            and self.steps * self._work / _SPEED <= _EASY_SECONDS
            and self._micro_batches <= _EASY_MICRO_BATCHES
        )
        if not is_easy:
            self._start_smaller()
        if self._parameters > _MOST_PARAMETERS:
            self._refuse(f"a check takes up to {_MOST_PARAMETERS:,} parameters")
        if size > self._memory:
            self._refuse(f"a rank needs over {size / _GIB:.1f} GiB, and has {self._memory / _GIB:.1f} here")
        if self._spec.device == "cpu" and _FEWEST_STEPS * self._work / _SPEED > self._spec.fit.seconds:
            self._refuse(f"it would take over the {self._spec.fit.seconds:g} seconds of --deadline")

    def _weigh_growth(self, size: int) -> None:
        """The estimate knows nothing of attention's scores, or of what a script makes outside its layers."""
        if size > _TRIAL_BYTES:
            self._start_smaller()
        if size > max(self._memory, _TRIAL_BYTES):
            self._refuse(f"a rank took {size / _GIB:.1f} GiB, and has {self._memory / _GIB:.1f} here")

    def _start_smaller(self) -> None:
        """Returns only if all is capped that can be."""
        if not self._roles <= self._spec.fit.caps:
            self._process.stop(self._process.handover or TooLarge(frozenset(self._roles)))

    def _refuse(self, why: str) -> None:
        sizes = f"It has built {self._parameters:,} parameters"
        if self._input:
            sizes += f", and a micro-batch has the shape {list(self._input)}"
        advice = "Pass it the arguments of a smaller model or batch"
        if flags := _large_flags():
            advice += f". It has {', '.join(flags)}"
        self._process.decline(f"{TOO_LARGE}, and could not be scaled down enough: {why}. {sizes}. {advice}.")


def _large_flags() -> list[str]:
    """The options that may set a size, with their values."""
    options: dict[str, Any] = dict(re.findall(r"(?<!\S)(-*[\w.-]+)[= ](\d+)(?!\S)", " ".join(sys.argv[1:])))
    for parser in gc.get_objects():
        for action in parser._actions if issubclass(type(parser), argparse.ArgumentParser) else ():
            if action.option_strings and action.default is not None:
                options.setdefault(action.option_strings[-1], action.default)
    flags = []
    for flag, value in options.items():
        is_large = str(value).isdigit() and int(value) > roles.HIDDEN.most and not _NO_SIZE.search(flag)
        if (is_large and not roles.size_of(flag)) or flag.endswith(("model", "arch")):
            flags.append(f"{flag} {value}")
    return flags
