"""Adds to a finding what is known of it: the fix, the reports and the releases. It changes no verdict."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any

import yaml
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from shardgate_compat.protocol import Result, from_data
from shardgate_compat.protocol.catalog import COMMAND
from shardgate_compat.protocol.results import Traits
from shardgate_matrix.check.identity import stopped
from shardgate_matrix.config import TrainingConfig


@dataclass(frozen=True)
class KnownFault:
    """An entry of known_faults.yaml, whose head says what the fields mean."""

    what: str
    package: str
    versions: str
    checks: tuple[str, ...]
    releases: str
    fixed_in: str = ""
    fix: str = ""
    links: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()
    subjects: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    frameworks: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    wrappers: tuple[str, ...] = ()
    parallelism: tuple[str, ...] = ()
    optimizers: tuple[str, ...] = ()
    stages: tuple[int, ...] = ()
    offload: bool = False
    precision: str = ""
    message: str = ""

    def explains(self, result: Result, version: str, zero: Mapping[str, Any]) -> bool:
        try:
            release = Version(Version(version).public)
        except InvalidVersion:
            return False
        return (
            SpecifierSet(self.versions).contains(release, prereleases=True)
            and result.check in self.checks
            and (result.cause in self.causes if self.causes else not stopped(result))
            and result.subject in (self.subjects or (result.subject,))
            # shardgate's own engine shares no code with any library.
            and result.subject != "reference"
            and self._fits_job(result)
            and (not self.stages or zero.get("stage") in self.stages)
            and (not self.offload or (zero.get("offload_optimizer") or {}).get("device", "none") != "none")
            and self.precision in ("", result.precision)
            and self.message in (result.crash.message if result.crash else "")
        )

    def _fits_job(self, result: Result) -> bool:
        traits = result.traits or Traits()
        # A command stands in the place of the model's name.
        models = traits.classes if result.subject == COMMAND else (result.model, *traits.classes)
        # A loop of the user's own may import transformers too.
        needs_trainer = result.subject == COMMAND and "trainer" in self.subjects
        frameworks = self.frameworks or (("*Trainer",) if needs_trainer else ())
        return (
            _any_matches(models, self.models)
            and _any_matches([traits.framework], frameworks)
            and _any_matches(traits.settings, self.settings)
            and _any_matches([traits.wrapper], self.wrappers)
            and _any_matches(traits.parallelism, self.parallelism)
            and _any_matches(traits.optimizers, self.optimizers)
        )

    @property
    def advice(self) -> str:
        return " ".join(
            filter(None, [self.fixed_in and f"Upgrade to {self.package} {self.fixed_in}.", self.fix])
        )


def _any_matches(names: Iterable[str], patterns: tuple[str, ...]) -> bool:
    """With no patterns, anything does. Case is ignored."""
    pairs = itertools.product(names, patterns)
    return not patterns or any(fnmatchcase(name.lower(), pattern.lower()) for name, pattern in pairs)


@functools.cache
def known_faults() -> tuple[KnownFault, ...]:
    text = files(__package__).joinpath("known_faults.yaml").read_text(encoding="utf-8")
    return tuple(from_data(KnownFault, entry) for entry in yaml.safe_load(text))


def with_known(result: Result, versions: Mapping[str, str], config: TrainingConfig) -> Result:
    """`versions` are those of the libraries that ran. The table's fix, being more particular, wins."""
    if not result.impact:
        return result
    zero = {}
    if config.backend == "deepspeed":
        zero = {"stage": 0, **config.deepspeed.get("zero_optimization", {})}
    for known in known_faults():
        if known.explains(result, versions.get(known.package, ""), zero):
            return replace(
                result,
                fix=known.advice or result.fix,
                links=tuple(dict.fromkeys((*result.links, *known.links))),
                releases=f"{known.package} {known.releases}",
            )
    return result
