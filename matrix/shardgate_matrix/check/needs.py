"""What a command needs of its environment."""

from __future__ import annotations

from collections.abc import Sequence

from packaging.utils import canonicalize_name

from shardgate_compat.protocol.catalog import LIBRARIES
from shardgate_compat.protocol.imports import PROGRAMS, Footprint, footprint

#: These are fetched for a command that imports them, installed or not. Any other module's name may belong
#: to a stranger's package on the index.
FRAMEWORKS = tuple(
    dict.fromkeys([*LIBRARIES, "peft", "datasets", "pytorch-lightning", "diffusers", *PROGRAMS.values()])
)


def modules_of(command: Sequence[str]) -> tuple[str, ...]:
    """The top-level modules that it imports from outside. Empty only if there is no command."""
    return modules_read(footprint(command, ".")) if command else ()


def modules_read(found: Footprint) -> tuple[str, ...]:
    return tuple(sorted({"torch", *(name.partition(".")[0] for name in found.imports)}))


def frameworks_in(modules: Sequence[str]) -> tuple[str, ...]:
    names: set[str] = set(map(canonicalize_name, modules))
    # Trainer cannot run without it, but transformers declares it only as an extra.
    names |= {"accelerate"} if "transformers" in names else set()
    return tuple(name for name in FRAMEWORKS if name in names)
