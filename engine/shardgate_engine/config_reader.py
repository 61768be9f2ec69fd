"""Getting values out of a config, with errors that name the key."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 1 << 20


class ConfigError(ValueError):
    """The config is wrong, or asks for arithmetic that this engine does not implement."""


class Reader:
    """Typed look-ups by dotted path. It collects the errors, so that all are reported at once."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.raw = raw
        self.errors: list[str] = []

    def get(self, path: str) -> Any:
        parent, _, key = path.rpartition(".")
        section = self.section(parent) if parent else self.raw
        return section.get(key, section.get(key.removeprefix("stage3_")))

    def checked(self, path: str, default: Any, valid: bool, expected: str) -> Any:
        value = self.get(path)
        if value is not None and not valid:
            advice = "Fill it in first, as transformers does" if value == "auto" else f"Write {expected}"
            self.errors.append(f"{path} is {value!r}. {advice}.")
        return value if valid else default

    def section(self, path: str) -> Mapping[str, Any]:
        return dict(self.checked(path, {}, isinstance(self.get(path), Mapping), "an object"))

    def flag(self, path: str, default: bool = False) -> bool:
        return bool(self.checked(path, default, self.get(path) in (True, False), "true or false"))

    def number(self, path: str, default: float, least: float = 0) -> float:
        value = self.get(path)
        valid = type(value) in (int, float) and least <= value < math.inf
        return float(self.checked(path, default, valid, f"a number of at least {least}, without quotes"))

    def count(self, path: str, default: int, least: int = 0) -> int:
        value = self.get(path)
        valid = type(value) in (int, float) and value >= least and value % 1 == 0
        return int(self.checked(path, default, valid, f"a whole number of at least {least}, without quotes"))

    def choice(
        self, path: str, options: Mapping[Any, Any], default: Any = None, *, any_case: bool = False
    ) -> Any:
        value = self.get(path)
        if any_case and isinstance(value, str):
            value = value.lower()
        valid = isinstance(value, str | int | float) and value in options
        self.checked(path, None, valid, "one of " + ", ".join(map(str, options)))
        return options[value] if valid else default


def load_file(path: Path) -> Mapping[str, Any]:
    import hjson

    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES} bytes")
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        raw = hjson.loads(text, object_pairs_hook=_without_repeats)
    except (OSError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read as a config: {error}") from None
    if not isinstance(raw, dict):
        raise ConfigError(f"{path} must hold an object, such as {{}}.")
    return raw


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} stands twice")
        found[key] = value
    return found
