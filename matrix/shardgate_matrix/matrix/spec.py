"""A cell as it is asked for, before anything is built."""

from __future__ import annotations

import re
from dataclasses import dataclass

from shardgate_compat.protocol import Device
from shardgate_matrix.cells.cache import digest
from shardgate_matrix.cells.interpreters import is_version
from shardgate_matrix.cells.sources import redact
from shardgate_matrix.project.choices import is_release, requirement

#: A name is the start of a file's name.
_LONGEST_NAME = 160


def device_of(profile: str) -> Device:
    return "cpu" if profile == "cpu" else "cuda"


@dataclass(frozen=True)
class CellSpec:
    #: A version or a path, as ``--python`` takes it.
    python: str
    #: Each package, and its version, URL or path.
    pins: tuple[tuple[str, str], ...]
    as_of: str = ""

    @property
    def name(self) -> str:
        """The same on every machine, and fit for a file, a shell word and a tox environment."""
        # Not "py3.11", which tox would take for the Python that its own environment must have.
        parts = [f"python{self.python}" if is_version(self.python) else f"env{digest(self.python)[:6]}"]
        parts += (
            name + (pin if is_release(pin) else f".src{digest(redact(pin))[:6]}") for name, pin in self.pins
        )
        parts += [f"asof{self.as_of}"] if self.as_of else []
        name = "-".join(re.sub(r"[^\w.]", "_", part) for part in parts)
        return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 8] + digest(name)[:8]

    @property
    def requirements(self) -> tuple[str, ...]:
        return tuple(requirement(name, pin) for name, pin in self.pins)

    @property
    def labels(self) -> dict[str, str]:
        """What sets it apart, to show."""
        pins = {name: redact(pin) for name, pin in self.pins}
        return {"Python": self.python, **pins, **({"as of": self.as_of} if self.as_of else {})}
