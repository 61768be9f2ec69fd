"""Cutting a model into units."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

from torch import Tensor, nn

from .comm import WORTH_SENDING, Group
from .config import Config, ConfigError, Quantization
from .grid import Grid
from .placement import Placer
from .quantization import QuantizedUnit
from .unit import Kind, Unit, shape_of, split_of


def plan_units(
    module: nn.Module, trained: Collection[Tensor], config: Config, grid: Grid
) -> list[tuple[Kind, list[nn.Parameter]]]:
    """Group parameters of one kind, in the model's order, up to `reduce_bucket_size` elements.

    A parameter is never split between units. One that is gathered for each use shares its unit only
    with its own block, or a few small ones in a row, so that a gather brings what is about to run.
    """
    placer = Placer(config.zero, grid.data.size, grid.device)
    plan: list[tuple[Kind, list[nn.Parameter]]] = []
    filling: dict[tuple[Kind, str], tuple[list[nn.Parameter], int]] = {}
    blocks = _joined_blocks(module, min(WORTH_SENDING, config.zero.max_live_parameters // 4))
    for name, param in module.named_parameters():
        numel = shape_of(param).numel()
        tie, stages = getattr(param, "_tie", (None, 1))
        rule = _quantization(name, param, config)
        if rule and param in trained:
            raise ConfigError(f"weight_quantization matches {name}, which is trained. Freeze it first.")
        kind = Kind(
            placement=placer.place(numel, may_persist=rule is None),
            dtype=config.dtype if config.dtype and param.is_floating_point() else param.dtype,
            trained=param in trained,
            copies=stages * grid.tensor.size // split_of(param).size,
            tie=tie,
            quantization=rule,
        )
        key = (kind, "" if kind.placement.persistent else blocks[name])
        members, size = filling.get(key, ([], 0))
        if not members or size + numel > config.zero.reduce_bucket_size:
            members, size = [], 0
            plan.append((kind, members))
        members.append(param)
        filling[key] = (members, size + numel)
    return plan


def _quantization(name: str, param: Tensor, config: Config) -> Quantization | None:
    """The first rule whose key is part of the layer's name. Only matrices are quantised."""
    shape, layer = shape_of(param), name.rpartition(".")[0]
    fits = len(shape) > 1 and shape.numel() and param.is_floating_point()
    return next((rule for key, rule in config.quantization.items() if fits and key in layer), None)


def _joined_blocks(module: nn.Module, most: int) -> dict[str, str]:
    """Each parameter's block. Neighbours that together have at most `most` elements count as one."""
    of_module, of_parameter = dict(_blocks(module, "", None)), {}
    sizes: Counter[str] = Counter()
    for name, param in module.named_parameters():
        of_parameter[name] = of_module[name.rpartition(".")[0]]
        sizes[of_parameter[name]] += shape_of(param).numel()
    joined, first, total = {}, "", most + 1
    for block, size in sizes.items():
        first, total = (first, total + size) if total + size <= most else (block, size)
        joined[block] = first
    return {name: joined[block] for name, block in of_parameter.items()}


def _blocks(module: nn.Module, name: str, block: str | None) -> Iterator[tuple[str, str]]:
    """Each module's block: the outermost entry of a layer list that holds it, or else itself."""
    yield name, block or name
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for key, child in module.named_children():
        path = f"{name}.{key}" if name else key
        yield from _blocks(child, path, block or (path if is_list else None))


def build_units(module: nn.Module, trained: Collection[Tensor], config: Config, grid: Grid) -> list[Unit]:
    """Collective: move the model into units, one at a time. Every replica starts from the first one."""
    for name, param in module.named_parameters():
        if param.is_meta:
            raise ValueError(f"{name} is on the meta device and has no values. Build it under zero.Init.")
        vars(param).pop("_placement", None)  # zero.Init's part is over
    for buffer in module.buffers():
        dtype = config.buffer_dtype if buffer.is_floating_point() else None
        buffer.data = grid.data.broadcast(buffer.data.to(grid.device, dtype))
    owners = grid.data if config.zero.stage else Group()
    plan = plan_units(module, trained, config, grid)
    return [
        (QuantizedUnit if kind.quantization else Unit)(params, kind, grid.data, owners)
        for kind, params in plan
    ]
