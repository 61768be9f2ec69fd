"""`zero.Init`: building a model that no rank ever holds whole.

A parameter is sharded soon after it is registered. Any torch function that touches it later makes it
whole again for a while, so initialisers and loaders need no change and draw the same random numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from .comm import Group, init_distributed, local_device
from .config import ConfigSource, read_config
from .placement import Placer
from .unit import Kind, Unit, make_whole, slot_of

# Questions that an empty parameter answers as well as a whole one.
_NEED_NO_VALUES = (
    "dtype",
    "device",
    "is_meta",
    "requires_grad",
    "requires_grad_",
    "grad",
    "grad_fn",
    "is_leaf",
)


@contextmanager
def Init(
    module: nn.Module | None = None,
    *,
    config_dict_or_path: ConfigSource | None = None,
    config: ConfigSource | None = None,
    enabled: bool = True,
    dtype: torch.dtype | None = None,
) -> Iterator[None]:
    """Collective: shard parameters as they are made. All ranks run the same code; rank 0's values win."""
    if not enabled:
        yield
        return
    settings = read_config(config_dict_or_path or config or {"zero_optimization": {"stage": 3}})
    init_distributed()
    world = Group.world()
    sharder = _Sharder(Placer(settings.zero, world.size, local_device()), world, dtype)
    with (
        hooks.register_module_parameter_registration_hook(lambda _, __, param: sharder.adopt([param])),
        # A copied layer brings parameters that were never registered.
        hooks.register_module_module_registration_hook(lambda _, __, child: sharder.adopt_all(child)),
        sharder,
    ):
        sharder.adopt_all(module)
        yield
    sharder.shard(list(sharder.whole))


class _Sharder(TorchFunctionMode):
    def __init__(self, placer: Placer, world: Group, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.placer, self.world, self.dtype = placer, world, dtype
        self.whole: dict[nn.Parameter, None] = {}  # oldest first
        self.views: Any = WeakIdKeyDictionary()  # a parameter stays whole while a view of it is alive
        self.busy = False

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "__self__", func), "__name__", "")
        if self.busy or name in _NEED_NO_VALUES:
            return func(*args, **kwargs or {})
        touched = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if closed := [each for each in touched if isinstance(each, nn.Parameter) and _is_ours(each)]:
            with self._working():
                self._make_room(touched)
                for param in closed:
                    make_whole(param)
                    self.whole[param] = None
        result = func(*args, **kwargs or {})
        owners = [each if each in self.whole else self.views.get(each) for each in touched]
        for owner in (each for each in owners if each is not None):
            for view in tree_leaves(result):
                if isinstance(view, Tensor) and view is not owner and _share_memory(view, owner):
                    self.views[view] = owner
        return result

    def adopt_all(self, module: nn.Module | None) -> None:
        self.adopt(module.parameters() if module is not None else ())

    def adopt(self, params: Iterable[nn.Parameter]) -> None:
        with self._working():
            for param in params:
                if hasattr(param, "_placement") or param.is_meta or nn.parameter.is_lazy(param):
                    continue
                placement = vars(param)["_placement"] = self.placer.place(param.numel())
                if not placement.persistent:
                    self._make_room(())
                    self.whole[param] = None

    def shard(self, params: list[nn.Parameter]) -> None:
        for param in params:
            del self.whole[param]
            dtype = self.dtype if self.dtype and param.is_floating_point() else param.dtype
            Unit([param], Kind(vars(param)["_placement"], dtype), self.world, self.world)

    def _make_room(self, needed: Iterable[Tensor]) -> None:
        """Shard all but the newest, which a layer's constructor is likely to come back to."""
        kept = {*needed, *self.views.values()}
        self.shard([param for param in list(self.whole)[:-1] if param not in kept])

    @contextmanager
    def _working(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False


def _is_ours(param: nn.Parameter) -> bool:
    """Sharded by `Init`, and not yet taken over by an engine."""
    return slot_of(param) is not None and hasattr(param, "_placement")


def _share_memory(one: Tensor, other: Tensor) -> bool:
    dense = one.layout == other.layout == torch.strided
    return dense and one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
