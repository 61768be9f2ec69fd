"""Cuts a config's stacks of layers down to one layer of each kind."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from shardgate_compat.models.roles import Role, role_of

_FEWEST = 2
#: A setting with more values than this tells the layers' places, and not their kinds.
_KINDS = 5


def fewer_layers(section: dict[str, Any]) -> dict[str, Any]:
    """The settings of one section of a config that change, with their new values."""
    depths = {k: v for k, v in section.items() if role_of(k) is Role.DEPTH and type(v) is int and v > 0}
    changed = {
        key: _within_two(role_of(key), value)
        for key, value in section.items()
        if role_of(key) in (Role.PERIOD, Role.SOME_LAYERS, Role.LAYER)
        or (role_of(key) is Role.DEPTH and not depths)
    }
    # Where a setting could belong to either of two stacks, it belongs to the deeper.
    for depth in sorted(set(depths.values())):
        traits = dict(_traits(section, depth))
        kept = _one_of_each(list(traits.values()), depth)
        changed |= {key: len(kept) for key, value in depths.items() if value == depth}
        changed |= {key: _for_kept(key, section[key], trait, kept) for key, trait in traits.items()}
    return changed


def _traits(section: dict[str, Any], depth: int) -> Iterator[tuple[str, list[Any]]]:
    """Each setting that can tell layers apart, with what it says of each layer."""
    for key, value in section.items():
        role = role_of(key)
        if role is Role.SOME_LAYERS and type(value) is int and 0 < value <= depth:
            yield key, [(depth - 1 - i if "shared" in key else i) < value for i in range(depth)]
        elif isinstance(value, dict) and "layer" in key and value and all(str(i).isdigit() for i in value):
            by_number = {int(i): each for i, each in value.items()}
            yield key, [by_number.get(i) for i in range(depth)]
        elif _names_layers(key, value) and max(value) < depth:
            yield key, [i in value for i in range(depth)]
        elif isinstance(value, (list, tuple, str)) and len(value) == depth and _is_per_layer(key, value):
            yield key, list(value)


def _is_per_layer(key: str, value: Any) -> bool:
    if isinstance(value, str):
        return key.endswith("pattern")
    return "layer" in key or (len(value) > 4 and role_of(key) is not Role.TOKEN and "conv" not in key)


def _names_layers(key: str, value: Any) -> bool:
    about_layers = "layer" in key or role_of(key) is Role.LAYER
    numbers = isinstance(value, (list, tuple)) and value and all(type(i) is int and i >= 0 for i in value)
    return bool(about_layers and numbers and list(value) == sorted(set(value)))


def _one_of_each(traits: list[list[Any]], depth: int) -> list[int]:
    kept = {0}
    for trait in traits:
        if len(kinds := set(map(repr, trait))) <= _KINDS:
            kept |= {list(map(repr, trait)).index(kind) for kind in kinds}
    return sorted(kept if len(kept) >= _FEWEST else range(min(depth, _FEWEST)))


def _for_kept(key: str, value: Any, trait: list[Any], kept: list[int]) -> Any:
    left = [trait[i] for i in kept]
    if isinstance(value, int):
        return sum(left)
    if isinstance(value, dict):
        return {str(i): each for i, each in enumerate(left) if each is not None}
    if _names_layers(key, value):
        return [i for i, named in enumerate(left) if named]
    if "source" in key:  # Each layer names the one whose keys and values it takes.
        return [bisect_right(kept, source) - 1 for source in left]
    return "".join(left) if isinstance(value, str) else left


def _within_two(role: Role, value: Any) -> Any:
    """A rule for which layers differ, or the number of a layer, that makes sense with only two."""
    if isinstance(value, (list, tuple)):
        return [_within_two(Role.LAYER, each) for each in value]
    if type(value) is not int:
        return value
    return max(-_FEWEST, min(value, _FEWEST if role is Role.PERIOD else 1))
