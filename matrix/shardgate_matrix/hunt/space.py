"""What a hunt varies. A case is a dict of the knobs that are turned away from the plainest job."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardgate_compat.hunt.messages import HUNTED, Example
from shardgate_compat.hunt.settings import (
    SETTINGS,
    STAGE,
    applies,
    changed,
    in_effect,
    value_at,
    without_idle_keys,
)
from shardgate_compat.protocol import Job
from shardgate_compat.protocol.catalog import SUBJECTS
from shardgate_compat.protocol.shapes import LIMITS, Shape

Case = Mapping[str, Any]

PIPELINE, CLIPPING, CALLS, PRECISION = "pipeline", "clipping", "calls", "precision"
MODEL, SHAPE, TIED = "model", "model.", "model.tied"
#: These choose which of a library's code runs at all.
PATHS = (PIPELINE, PRECISION, STAGE)


@dataclass(frozen=True)
class Space:
    """The cases of one subject."""

    #: As planned. Its checks are those that may be run.
    job: Job
    #: Whether the job is the user's config, which most cases then stay near.
    near: bool
    #: Those that the user named. Empty if any will do.
    worlds: tuple[int, ...]
    models: Mapping[str, tuple[int, ...]]
    #: The knobs that the user's options hold still.
    pinned: frozenset[str]

    @property
    def on_deepspeed(self) -> bool:
        entry = SUBJECTS[self.job.subject]
        return (self.job.setup.backend if entry.follows_backend else entry.fits[0]) == "deepspeed"

    def plainest(self, knob: str) -> Any:
        """The value of a knob that a case leaves out."""
        setup = self.job.setup
        if knob.startswith(SHAPE):
            return getattr(Shape(), knob.removeprefix(SHAPE))
        own = {
            "world": min(self.worlds, default=1),
            "accumulate": setup.accumulate if "accumulate" in self.pinned else 1,
            "micro_batch": setup.micro_batch if "micro_batch" in self.pinned else 1,
            PRECISION: setup.precision,
            CALLS: "direct",
            PIPELINE: False,
            STAGE: value_at(setup.deepspeed, STAGE) or 0,
        }
        return own[knob] if knob in own else in_effect(setup.deepspeed, knob) if knob in SETTINGS else None

    def value(self, case: Case, knob: str) -> Any:
        return case.get(knob, self.plainest(knob))

    def features(self, case: Case) -> frozenset[str]:
        """Its knobs, less the sizes of its model, which two ways of shrinking seldom leave alike."""
        return frozenset(case) - {"model.width", "model.depth", "model.vocabulary"}

    def narrowed(self, check: str) -> Space:
        """Where a failure of this check is shrunk."""
        return self

    def simpler(self, case: Case, knob: str) -> list[Any]:
        """Values to try in place of the case's, short of leaving the knob out."""
        value = case[knob]
        if knob == "world":
            return [world for world in sorted(self.worlds or range(2, value)) if world < value]
        if knob in ("accumulate", "micro_batch") or knob.removeprefix(SHAPE) in LIMITS:
            return list(range(self.plainest(knob) + 1, value)[:2])
        if knob == STAGE:
            return list(range(value))
        values = SETTINGS[knob].values if knob in SETTINGS else ()
        return list(values[: values.index(value)]) if value in values else []

    def tidy(self, case: Case) -> Case | None:
        """Without the knobs that do nothing. None if the case is not one that may be run."""
        kept = {
            knob: value
            for knob, value in case.items()
            if value != self.plainest(knob)
            and not any(f"{knob}.".startswith(f"{pin}.") for pin in self.pinned)
        }
        piped = kept.get(PIPELINE, False)
        if piped or MODEL in kept:
            kept = {
                knob: v for knob, v in kept.items() if not knob.startswith(SHAPE) or (piped and knob == TIED)
            }
        if piped:
            kept = {knob: value for knob, value in kept.items() if knob not in (CALLS, MODEL)}
        if self.on_deepspeed:
            config, precision = self._config(kept), self.value(kept, PRECISION)
            kept = {k: v for k, v in kept.items() if k not in SETTINGS or applies(k, config, precision)}
        if piped and (self.value(kept, "world") < 2 or self.value(kept, STAGE) > 1):
            return None
        return dict(sorted(kept.items())) if _check(kept) in self.job.checks else None

    def example(self, case: Case) -> Example:
        shape = {knob.removeprefix(SHAPE): value for knob, value in case.items() if knob.startswith(SHAPE)}
        fields = {name: self.value(case, name) for name in (PRECISION, "accumulate", "micro_batch")}
        job = dataclasses.replace(
            self.job,
            model=case.get(MODEL) or Shape(**shape).name,
            world=self.value(case, "world"),
            checks=(_check(case),),
            setup=dataclasses.replace(self.job.setup, deepspeed=self._config(case), **fields),
        )
        return Example(job, self.value(case, CALLS), case.get(CLIPPING) == "above", case.get(TIED, False))

    def _config(self, case: Case) -> dict[str, Any]:
        config = changed(self.job.setup.deepspeed, config_keys(case))
        is_moved = self.on_deepspeed and (STAGE in case or PRECISION in case)
        return without_idle_keys(config, self.value(case, PRECISION)) if is_moved else config


def config_keys(case: Case) -> dict[str, Any]:
    return {knob: value for knob, value in case.items() if knob == STAGE or knob in SETTINGS}


def key_of(case: Case) -> str:
    return json.dumps(case, sort_keys=True)


def _check(case: Case) -> str:
    return HUNTED[PIPELINE in case, CLIPPING in case]
