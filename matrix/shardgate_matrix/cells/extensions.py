"""Takes the packages that add subjects or checks into a cell, where they are not installed."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from shardgate_compat.protocol.extensions import declared


def stage_extensions(folder: Path) -> None:
    """Link each one's top-level package into `folder`, with metadata that holds only our entry points.

    Installing it instead could move a version under test.
    """
    for point in declared():
        assert point.dist is not None
        spec = importlib.util.find_spec(point.module.partition(".")[0])
        assert spec is not None  # The catalog has imported it.
        source = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).absolute()
        link = folder / (spec.name if source.is_dir() else source.name)
        if not link.exists():
            link.symlink_to(source)
        metadata = folder / f"{point.dist.name.replace('-', '_')}-{point.dist.version}.dist-info"
        metadata.mkdir(exist_ok=True)
        (metadata / "METADATA").write_text(f"Name: {point.dist.name}\nVersion: {point.dist.version}\n")
        with (metadata / "entry_points.txt").open("a", encoding="utf-8") as file:
            file.write(f"[{point.group}]\n{point.name} = {point.value}\n")
