"""What a package's choices come to on one Python, given the releases that exist."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from shardgate_compat.protocol.catalog import LIBRARIES
from shardgate_matrix.index.catalogue import Known, known_releases
from shardgate_matrix.index.releases import Release
from shardgate_matrix.project import Project
from shardgate_matrix.project.choices import Choice
from shardgate_matrix.project.dependencies import declared_range


@dataclass(frozen=True)
class Omitted:
    package: str
    version: str
    reason: str


@dataclass(frozen=True)
class Offer:
    #: The releases in its ranges and the versions that are named, oldest first.
    releases: tuple[str, ...]
    #: What is named one by one, and so runs whatever is selected.
    named: tuple[str, ...]

    @property
    def lowest(self) -> str:
        return (self.releases or self.named)[0]

    @property
    def highest(self) -> str:
        return self.releases[-1] if self.releases else self.named[0]

    @property
    def minors(self) -> tuple[str, ...]:
        return tuple({Version(release).release[:2]: release for release in self.releases}.values())


@dataclass(frozen=True)
class Shelf:
    """Makes offers, and collects what it has to say about them."""

    project: Project
    until: datetime | None
    omitted: list[Omitted] = field(default_factory=list)
    #: Why cells that were asked for are missing.
    gaps: list[str] = field(default_factory=list)
    _known: dict[tuple[str, str], Known] = field(default_factory=dict)

    def offer(self, name: str, choices: Sequence[Choice], python: str, as_of: str = "") -> Offer | None:
        """None if there is nothing to run. What is named is never left out: if it is broken, it shows."""
        releases, named = set(), []
        for choice in choices:
            if choice.kind in ("version", "source"):
                named.append(choice.text)
                releases |= {choice.text} if choice.kind == "version" else set()
            elif choice.kind == "pre":
                named += self._pre_release(name, python)
            elif choice.kind == "range":
                releases |= self._in_range(name, SpecifierSet(choice.text), python, as_of)
            else:
                span = declared_range(self.project.dependencies[name], python)
                releases |= self._in_range(name, span, python, as_of)
        return Offer(tuple(sorted(releases, key=Version)), tuple(named)) if releases or named else None

    def _releases(self, name: str, python: str) -> tuple[Release, ...]:
        if (name, python) not in self._known:
            self._known[name, python] = known = known_releases(name, python, self.until)
            self.gaps.extend(filter(None, [known.gap]))
        return self._known[name, python].releases

    def _in_range(self, name: str, span: SpecifierSet, python: str, as_of: str) -> set[str]:
        floor, found = _supported(name), set()
        # A local label, as in torch==2.5.1+cu121, names a build of a release.
        public = SpecifierSet(",".join(str(specifier).partition("+")[0] for specifier in span))
        is_pinned = any(specifier.operator == "==" for specifier in public)
        for release in self._releases(name, python):
            version, day = release.version, release.uploaded.date().isoformat() if release.uploaded else ""
            if not public.contains(version, prereleases=bool(public.prereleases)):
                continue
            if as_of and not "" < day <= as_of:
                continue
            too_old = not (is_pinned or as_of or floor.contains(version, prereleases=True))
            if reason := f"shardgate supports {name}{floor}" if too_old else release.unusable:
                self.omitted.append(Omitted(name, str(version), reason))
            else:
                found.add(str(version))
        if not found and not self._known[name, python].gap:
            when = f" that is dated {as_of} or earlier" if as_of else ""
            self.gaps.append(f"There is no usable release of {name}{span} for Python {python}{when}.")
        return found

    def _pre_release(self, name: str, python: str) -> list[str]:
        usable = [release.version for release in self._releases(name, python) if not release.unusable]
        if usable and usable[-1].is_prerelease:
            return [str(usable[-1])]
        if usable:
            self.omitted.append(Omitted(name, "pre", f"no pre-release is newer than {usable[-1]}"))
        elif not self._known[name, python].gap:
            self.gaps.append(f"There is no usable release of {name} for Python {python}.")
        return []


def _supported(name: str) -> SpecifierSet:
    """The range that shardgate declares for a library under test. An open range starts there."""
    own = map(Requirement, importlib.metadata.requires("shardgate") or ()) if name in LIBRARIES else ()
    return next((requirement.specifier for requirement in own if requirement.name == name), SpecifierSet())
