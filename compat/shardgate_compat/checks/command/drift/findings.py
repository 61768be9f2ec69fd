"""The two things that a stage can find."""

from __future__ import annotations

from dataclasses import replace

from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.protocol.verdict import Verdict

_FIX = "If it is meant, accept it. If not, undo it, or set what changed yourself."


def change(stage: str, reason: str, figures: Verdict | None = None) -> Verdict:
    blank = figures or Verdict("fault")
    return replace(blank, status="fault", reason=reason, cause=stage, effect=CHANGES_THE_MODEL, fix=_FIX)


def warning(cause: str, reason: str, effect: str) -> Verdict:
    return Verdict("pass", reason, cause, impact="design", effect=effect)
