"""What the formats share in showing users' text."""

from __future__ import annotations

from shardgate_matrix.common.terminal import safe

__all__ = ["safe_lines"]


def safe_lines(text: str) -> str:
    """With its line breaks, and all else that is invisible, or that XML forbids, written as an escape."""
    return "\n".join(map(safe, text.split("\n")))
