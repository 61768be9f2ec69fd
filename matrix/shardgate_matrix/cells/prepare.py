"""From what the user asked for to a cell."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name

from shardgate_compat.protocol.wording import some
from shardgate_matrix.cells.build import build, resolve
from shardgate_matrix.cells.cache import Cache, CacheEntry, default_cache, digest, installed_in, site_packages
from shardgate_matrix.cells.cell import Cell, CellUnavailable
from shardgate_matrix.cells.companions import providers
from shardgate_matrix.cells.environments import Environment, local_environment
from shardgate_matrix.cells.installer import Installer, download_cache, pip_sources
from shardgate_matrix.cells.interpreters import (
    check_supported,
    environment_at,
    find_version,
    has_version,
    is_version,
)
from shardgate_matrix.cells.locks import Lock, is_for_gpus
from shardgate_matrix.cells.sources import Sources, fingerprint, redact
from shardgate_matrix.cells.versions import BuildSpec
from shardgate_matrix.cells.wants import Want, parse_wants
from shardgate_matrix.common.scratch import scratch_folder

#: For how many seconds a requirement of each kind is taken to mean what it meant last time.
_LIFETIMES = {"exact": math.inf, "local": math.inf, "range": 600, "url": 0}


@dataclass(frozen=True)
class _Request:
    wants: tuple[Want, ...]
    needs: tuple[str, ...]
    baseline: Environment
    #: A version is looked for only if a cell must be built.
    interpreter: Environment | str
    sources: Sources
    as_of: str
    is_whole: bool
    lock: Lock | None

    @property
    def locked(self) -> tuple[Want, ...]:
        named = {want.name for want in self.wants}
        entries = self.lock.packages if self.lock else {}
        return tuple(entry.want for name, entry in entries.items() if name not in named)

    @property
    def key(self) -> str:
        python = self.interpreter
        return digest(
            [
                sorted([want.line, str(want.marker), want.digest] for want in self.wants),
                self.needs,
                str(self.baseline.python.parent),
                python if isinstance(python, str) else [python.base, python.version],
                fingerprint(self.sources, [want.name for want in self.wants if want.name]),
                *([self.as_of] if self.as_of else []),
                *(sorted(self.baseline.versions.items()) if self.is_whole else []),
                *(want.line + want.digest for want in self.locked),
            ]
        )

    @property
    def title(self) -> str:
        python = [f"Python {self.interpreter}"] if isinstance(self.interpreter, str) else []
        lock = [f"the versions in {self.lock.path}"] if self.lock else []
        return redact(", ".join([*(want.line.removeprefix("-e ") for want in self.wants), *lock, *python]))


def prepare_cell(
    requirements: Sequence[str],
    *,
    python: str | None,
    needs: Sequence[str],
    progress: Callable[[str], None],
    as_of: str = "",
    modules: Sequence[str] = (),
    lock: Lock | None = None,
) -> Cell:
    """An environment with `requirements` and `needs`, and otherwise the local versions where they fit.

    With no requirements, the local environment or the one at the path `python` is used as it is. Nothing
    is added to it, so the checks that need what it lacks come out unchecked, and the others still run.
    With the day `as_of`, what is not named is the newest of that day, and no local version is kept.
    `modules` are what the user's own code imports: their packages are needed too, and all others that fit
    come along. The versions in `lock` take the place of the local ones.

    Raises `BadInput` for a malformed requirement or `python`, and `CellUnavailable` if it cannot be built.
    """
    request = _request(requirements, python, needs, as_of, modules, lock)
    if isinstance(request, Cell):
        return request
    cache = default_cache()
    with cache.in_use():
        return _find_or_build(request, cache, progress)


def obstacle_to_cell(
    requirements: Sequence[str],
    *,
    python: str | None,
    needs: Sequence[str],
    as_of: str,
    modules: Sequence[str],
) -> str:
    """Why `prepare_cell` would find no versions that fit, in the resolver's words. Empty if it would."""
    request, cache = _request(requirements, python, needs, as_of, modules, None), default_cache()
    if isinstance(request, Cell) or _recall(request, cache):
        return ""
    try:
        with cache.in_use(), scratch_folder() as scratch:
            installer = Installer(scratch, download_cache(cache.root), lambda _: None)
            resolve(_spec_of(request), scratch / "cell", cache, installer)
    except (CellUnavailable, OSError) as error:
        return str(error)
    return ""


def _request(
    requirements: Sequence[str],
    python: str | None,
    needs: Sequence[str],
    as_of: str,
    modules: Sequence[str],
    lock: Lock | None,
) -> _Request | Cell:
    """A cell, if there is nothing to build."""
    wants = parse_wants(requirements)
    baseline = local = local_environment()
    interpreter: Environment | str = local
    if python is not None and is_version(python):
        check_supported(python, python)
        interpreter = local if has_version(local, python) else python
    elif python is not None:
        interpreter = environment_at(python)
        # A bare interpreter has no versions worth keeping.
        baseline = interpreter if "torch" in interpreter.packages else local
    if not (wants or lock) and isinstance(interpreter, Environment):
        return Cell(
            interpreter.python, interpreter.versions, local=interpreter is local, sites=interpreter.sites
        )
    names = {*map(canonicalize_name, needs), *providers(modules, baseline.packages)}
    if lock:
        locked = {name: entry.want for name, entry in lock.packages.items()}
        names |= locked.keys() & set(map(canonicalize_name, modules))
        kept = {
            name: p
            for name, p in baseline.packages.items()
            if name not in locked or _meets(locked[name], p.version)
        }
        baseline = replace(baseline, packages=kept)
        settled = {want.name for want in wants}
        if "torch" in kept.keys() & locked.keys() and locked["torch"].kind == "range":
            settled.add("torch")  # A range is no reason to download another one.
        # What is needed must be had as it is locked. The rest may give way, which is then said.
        wants += tuple(locked[name] for name in sorted(names & locked.keys() - settled))
    if as_of:
        named = baseline.packages.keys() & {want.name for want in wants}
        baseline = replace(baseline, packages={name: baseline.packages[name] for name in named})
    return _Request(
        wants, tuple(sorted(names)), baseline, interpreter, pip_sources(), as_of, bool(modules), lock
    )


def _meets(want: Want, version: str) -> bool:
    return want.kind in ("exact", "range") and want.allows(version)


def _find_or_build(request: _Request, cache: Cache, progress: Callable[[str], None]) -> Cell:
    lifetime = min((_LIFETIMES[want.kind] for want in request.wants), default=math.inf)
    oldest = time.time() - lifetime
    answer = _recall(request, cache)
    if answer and answer.time > oldest:
        return _cell(request, cache, answer)
    try:
        with cache.lock(request.key, lambda: progress(f"Waiting for another run to build {request.title}")):
            answer = _recall(request, cache)
            if not (answer and answer.time > oldest):
                answer = _build(request, cache, progress)
            return _cell(request, cache, answer)
    except CellUnavailable as error:
        reason = str(error)
    except OSError as error:
        reason = f"{error}. The cache is {cache.root.parent}; SHARDGATE_CACHE moves it."
    # An old answer to a range still satisfies it. One to a URL may be a commit that a branch has left.
    if answer and lifetime > 0:
        day = time.strftime("%Y-%m-%d", time.localtime(answer.time))
        return _cell(request, cache, answer, f"Newer releases could not be looked up. These are as of {day}.")
    raise CellUnavailable(f"No environment with {request.title} could be built.\n{reason}")


def _recall(request: _Request, cache: Cache) -> CacheEntry | None:
    answer = cache.recall(request.key)
    return answer if answer and answer.baseline == _state(request.baseline, answer.versions) else None


def _state(baseline: Environment, names: Iterable[str]) -> dict[str, str]:
    """What changes if one of these packages is installed, upgraded or installed again in `baseline`."""
    state = {}
    for name in baseline.packages.keys() & set(names):
        package = baseline.packages[name]
        record = package.metadata / "RECORD"
        state[name] = f"{package.version} {record.stat().st_mtime_ns if record.exists() else ''}"
    return state


def _spec_of(request: _Request) -> BuildSpec:
    interpreter = request.interpreter
    if isinstance(interpreter, str):
        interpreter = find_version(interpreter)
    wants = tuple(want for want in request.wants if want.applies_to(interpreter.version))
    return BuildSpec(
        wants,
        request.needs,
        request.baseline,
        interpreter,
        request.sources,
        request.as_of,
        request.is_whole,
        request.locked,
    )


def _build(request: _Request, cache: Cache, progress: Callable[[str], None]) -> CacheEntry:
    progress(f"Building an environment with {request.title}")
    spec = _spec_of(request)
    with cache.building_site() as folder, scratch_folder() as scratch:
        built = build(spec, folder, cache, Installer(scratch, download_cache(cache.root), progress))
        versions = {name: package.version for name, package in installed_in(folder).items()}
        answer = CacheEntry(built.digest, versions, _state(request.baseline, versions), time.time())
        cache.publish(request.key, folder, answer)
    for release in built.releases:
        cache.note_release(release, answer.cell)
    return answer


def _departures(request: _Request, lock: Lock, versions: dict[str, str]) -> Iterator[str]:
    """Where the environment is not what the lock says."""
    swapped = []
    for name, entry in lock.packages.items():
        if name not in versions or entry.want.kind == "url":
            continue
        version = versions[name]
        is_other_build = (
            entry.want.kind == "exact" and "+" in entry.version + version and entry.version != version
        )
        if is_other_build or not entry.want.allows(version):
            swapped.append(f"{name} {version} for {entry.version}")
    if swapped:
        yield f"Swapped in {lock.path}: {', '.join(swapped)}."
    absent = [name for name in lock.packages if name not in versions]
    reason = "they cannot be installed here" if request.is_whole else "no check needs them"
    for names, why in (
        ([name for name in absent if is_for_gpus(name)], "they are for GPUs"),
        ([name for name in absent if not is_for_gpus(name)], reason),
        (lock.local, "they are local, for --with to add"),
    ):
        if names:
            yield f"Left out of {lock.path}, since {why}: {some(names, 30 if request.is_whole else 8)}."


def _cell(request: _Request, cache: Cache, answer: CacheEntry, *notes: str) -> Cell:
    with contextlib.suppress(OSError):  # A cache that cannot be written still serves.
        cache.mark_used(answer.cell)
    # setuptools is there only for pkg_resources, and would be listed every time.
    expected = {"setuptools", *(want.name for want in request.wants)}
    moved = [
        f"{name} from {before} to {answer.versions[name]}"
        for name, before in sorted(request.baseline.versions.items())
        if name not in expected and answer.versions.get(name, before) != before
    ]
    if moved:
        notes = (f"To fit the request, these had to move: {', '.join(moved)}.", *notes)
    notes += tuple(_departures(request, request.lock, answer.versions) if request.lock else ())
    python = cache.python(answer.cell)
    sites = (site_packages(python.parent.parent),)
    return Cell(
        python, answer.versions, notes, is_built=True, sites=sites, baseline_sites=request.baseline.sites
    )
