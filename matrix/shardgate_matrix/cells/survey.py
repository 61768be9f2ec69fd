"""Describes the interpreter that runs it. Other interpreters run it as a script: standard library only."""

from __future__ import annotations

import json
import platform
import sys
import sysconfig
from pathlib import Path
from typing import Any


def _name_and_version(folder: Path) -> tuple[str, str] | None:
    # importlib.metadata parses each whole README as well, which takes twenty times as long.
    file = folder / ("METADATA" if folder.suffix == ".dist-info" else "PKG-INFO")
    found: dict[str, str] = {}
    try:
        with (file if folder.is_dir() else folder).open(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                key, _, value = line.partition(":")
                if key in ("Name", "Version"):
                    found[key] = value.strip()
                if len(found) == 2:
                    return found["Name"], found["Version"]
    except OSError:
        pass  # An interrupted pip leaves folders with no metadata, and they are no distribution.
    return None


def distributions(paths: list[str]) -> list[tuple[str, str, str]]:
    """Name, version and metadata folder of what is installed, in the order of import."""
    return [
        (*named, str(folder))
        for path in paths
        for folder in sorted(Path(path).glob("[!~]*-info"))
        if folder.suffix in (".dist-info", ".egg-info") and (named := _name_and_version(folder))
    ]


def describe(paths: list[str]) -> dict[str, Any]:
    return {
        "version": platform.python_version(),
        "abi": f"{sys.implementation.cache_tag}{sys.abiflags}-{sysconfig.get_platform()}",
        "base": sys.base_prefix,
        "distributions": distributions(paths),
    }


if __name__ == "__main__":
    print(json.dumps(describe(sys.path)))
