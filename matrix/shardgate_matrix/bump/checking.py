"""Runs every check of a version."""

from __future__ import annotations

from pathlib import Path

from shardgate_matrix.bump.results import BumpReport, BumpResult

__all__ = ["check_version"]


def check_version(folder: Path, version: str | None = None) -> BumpReport:
    """Not built yet."""
    return BumpReport("", version or "", "", "", (BumpResult("version", "unchecked", "Not built yet."),))
