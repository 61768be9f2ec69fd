"""Takes chance out of the script's models, and refuses one that is too large."""

from __future__ import annotations

import weakref

from torch import Tensor, nn

from shardgate_compat.command.process import Process
from shardgate_compat.models.dropout import dropout_off

#: How many parameters a script may build, in all of its models.
MAX_BUILT = 200_000_000


def fit_models(process: Process) -> None:
    # Never left: the process ends inside it.
    vars(process)["_dropout"] = off = dropout_off()
    off.__enter__()
    process.changed("dropout", "off, so that runs can be compared")
    built: weakref.WeakKeyDictionary[nn.Module, dict[str, int]] = weakref.WeakKeyDictionary()
    total = [0]

    def count(module: nn.Module, name: str, parameter: Tensor | None) -> None:
        """A parameter is registered before it is filled, and so before it takes any memory."""
        if parameter is not None and not parameter.is_meta and name not in built.setdefault(module, {}):
            built[module][name] = parameter.numel()
            total[0] += parameter.numel()
            if total[0] > MAX_BUILT:
                process.decline(
                    f"The script builds a model of over {MAX_BUILT:,} parameters, which is too large. "
                    "Pass it the arguments of a smaller one."
                )

    nn.modules.module.register_module_parameter_registration_hook(count)
