"""Runs the checks on releases of one package, to find where a fault came in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from shardgate_compat.protocol import BadInput, Result
from shardgate_compat.protocol.catalog import CHECKS, COMMAND, COMMAND_CHECKS, DRIFT, packages_needed
from shardgate_compat.protocol.wording import listed, shortened
from shardgate_matrix.cells.interpreters import version_of
from shardgate_matrix.cells.wants import parse_wants
from shardgate_matrix.check.findings import place
from shardgate_matrix.check.identity import compare, stopped
from shardgate_matrix.check.request import Request, narrowed
from shardgate_matrix.check.run import needs_for, not_run
from shardgate_matrix.common.scratch import scratch_folder
from shardgate_matrix.compare.attempts import Attempt, attempt, with_requirements
from shardgate_matrix.compare.boundaries import Side, Trail, boundaries, narrow, trails
from shardgate_matrix.compare.drift import following, leading
from shardgate_matrix.compare.history import Bisection, Candidate
from shardgate_matrix.index.releases import IndexUnavailable, Release, list_releases


@dataclass
class _Runs:
    """The releases from the good end to the bad one, and what has been run on them."""

    request: Request
    package: str
    releases: list[Release]
    progress: Callable[[str], None]
    done: dict[Version, Attempt] = field(default_factory=dict)

    def run(self, release: Release, like: Sequence[Result] = ()) -> tuple[Result, ...]:
        """Run only what gave the results `like`, or else everything."""
        version = release.version
        request = with_requirements(
            self.request, [f"{self.package}=={version}", *self.request.options.requirements]
        )
        if self.request.side and release is not self.releases[0]:
            if self.releases[0].version not in self.done:
                self.run(self.releases[0])
            request = following(request, self.request)
        elif self.request.side and version in self.done:  # The good end has led, with all checks.
            return self.done[version].report.results
        # The environment is that of the whole request, so that narrowing changes no version.
        self.done[version] = attempt(
            narrowed(request, like),
            needs_for(request),
            lambda doing: self.progress(f"{self.package} {version}: {doing}"),
        )
        return self.done[version].report.results

    def outcome(self, trail: Trail | None = None) -> Bisection:
        good, bad = self.releases[0].version, self.releases[-1].version
        steps = [Candidate(release, self.done.get(release.version)) for release in self.releases]
        steps.sort(key=lambda step: step.release.version)
        report = self.done[bad].report
        others = [r for r in report.results if r.status == "fault" and trail and r.cause != trail.fault.cause]
        return Bisection(self.package, good, bad, tuple(steps), report, trail, others=tuple(others))


def run_bisect(
    request: Request, package: str, good: str, bad: str, *, scan: bool, progress: Callable[[str], None]
) -> Bisection:
    """`good` may be the later release, to find a fix. With `scan`, every release between the two is run."""
    package, first, last = _read_arguments(request, package, good, bad)
    try:
        releases = releases_between(package, first, last, version_of(request.options.python))
    except IndexUnavailable as error:
        return Bisection(package, first, last, (), not_run(request, str(error)), obstacle=str(error))
    with scratch_folder() as scratch:
        runs = _Runs(leading(request, scratch / "trace"), package, releases, progress)
        return _scan(runs) if scan else _search(runs)


def _search(runs: _Runs) -> Bisection:
    good, bad = runs.releases[0], runs.releases[-1]
    at_bad = runs.run(bad)
    if refusal := runs.done[bad.version].refusal:
        raise BadInput(refusal)
    faults = _faults(runs, at_bad)
    if not faults:
        return replace(runs.outcome(), obstacle=_no_fault(f"{runs.package} {bad.version}", at_bad))
    # Most often the good end lacks the first fault, and the others need not be run there.
    at_good = runs.run(good, faults[:1])
    trail = _first_trail(runs, at_good, at_bad)
    if trail is None and narrowed(runs.request, faults) != narrowed(runs.request, faults[:1]):
        at_good = runs.run(good, faults)
        trail = _first_trail(runs, at_good, at_bad)
    if trail is None:
        return replace(runs.outcome(), obstacle=_not_good(f"{runs.package} {good.version}", at_good, at_bad))
    usable = [good, *(release for release in runs.releases[1:-1] if not release.unusable), bad]

    def side_at(position: int) -> Side:
        side = trail.side_of(runs.run(usable[position], [trail.fault]))
        runs.progress(f"{runs.package} {usable[position].version} is {side}")
        return side

    runs.progress(f"Following the fault in {place(trail.fault)}")
    low, high = narrow(len(usable), side_at)
    last_good, first_bad = usable[low].version, usable[high].version
    if high - low > 1 and runs.request.options.is_out_of_time:
        reason = f"The --total-deadline has passed. To go on, pass --good {last_good} --bad {first_bad}."
        return replace(runs.outcome(trail), obstacle=reason)
    report = runs.done[first_bad].report
    return replace(runs.outcome(trail), report=report, last_good=last_good, first_bad=first_bad)


def _scan(runs: _Runs) -> Bisection:
    good, bad = runs.releases[0], runs.releases[-1]
    at_bad, at_good = runs.run(bad), runs.run(good)
    if all(runs.done[end.version].refusal for end in (good, bad)):
        raise BadInput(runs.done[bad.version].refusal)
    # Either end may be the one with the fault. If the two agree, there is none to follow.
    trail = _first_trail(runs, at_good, at_bad) or _first_trail(runs, at_bad, at_good)
    for release in runs.releases[1:-1]:
        if not release.unusable:
            runs.run(release, [trail.fault] if trail else [])
    outcome = replace(runs.outcome(trail), is_scan=True)
    changes = boundaries([outcome.results_of(step) for step in outcome.steps])
    outcome = replace(outcome, boundaries=tuple(changes))
    versions = [step.release.version for step in outcome.steps]
    if good.version < bad.version:
        onsets = [
            (versions[boundary.before], versions[boundary.after]) for boundary in changes if boundary.new
        ]
    else:
        onsets = [
            (versions[boundary.after], versions[boundary.before])
            for boundary in reversed(changes)
            if boundary.ended
        ]
    if not onsets:
        return outcome
    last_good, first_bad = onsets[0]
    return replace(outcome, report=runs.done[first_bad].report, last_good=last_good, first_bad=first_bad)


def _faults(runs: _Runs, results: Sequence[Result]) -> list[Result]:
    """The plainest first: in a subject that uses the package, in the earliest check, in the least code."""

    def rank(fault: Result) -> tuple[int, ...]:
        if fault.subject == COMMAND:
            return ([*COMMAND_CHECKS, DRIFT].index(fault.check),)
        checks = [fault.check] if fault.check in CHECKS else []
        needed = packages_needed(fault.subject, runs.request.config.backend, fault.model, checks)
        return runs.package not in needed, [*CHECKS, DRIFT].index(fault.check), len(needed)

    return sorted((result for result in results if result.status == "fault"), key=rank)


def _first_trail(runs: _Runs, at_good: Sequence[Result], at_bad: Sequence[Result]) -> Trail | None:
    order = _faults(runs, at_bad)
    return min(
        trails(at_good, at_bad),
        key=lambda trail: (trail.healthy.status != "pass", order.index(trail.fault)),
        default=None,
    )


def _no_fault(name: str, results: Sequence[Result]) -> str:
    if reasons := [result.reason for result in results if result.status == "unchecked"]:
        return f"The bad end, {name}, shows no fault, and was not fully checked: {reasons[0]}"
    return f"The bad end, {name}, passes every check. Give the command or config that shows the fault."


def _not_good(name: str, at_good: Sequence[Result], at_bad: Sequence[Result]) -> str:
    faults = [compared for compared in compare(at_good, at_bad) if compared.result.status == "fault"]
    hidden = next((compared for compared in faults if compared.change == "new"), None)
    if hidden is None:
        return f"The good end, {name}, has the same faults as the bad end. Name another release with --good."
    if hidden.before is None:
        return f"The good end, {name}, has no run of {place(hidden.result)}."
    how = "fails before it could show the fault" if stopped(hidden.before) else "could not be checked"
    return f"The good end, {name}, {how}: {hidden.before.reason}"


def _read_arguments(request: Request, package: str, good: str, bad: str) -> tuple[str, Version, Version]:
    errors, versions = [], []
    try:
        package = canonicalize_name(package, validate=True)
    except InvalidName:
        errors.append(f"PACKAGE: {shortened(package)!r} is not the name of a package, such as transformers.")
    for option, text in (("--good", good), ("--bad", bad)):
        try:
            versions.append(Version(Version(text).public))
        except (InvalidVersion, ValueError):
            errors.append(f"{option}: {shortened(text)!r} is not a version, such as 4.57.6.")
    if len(versions) == 2 and versions[0] == versions[1]:
        errors.append(f"--good and --bad are both {versions[0]}.")
    if any(want.name == package for want in parse_wants(request.options.requirements)):
        errors.append(f"--with names {package}, whose version bisect chooses. Leave it out.")
    if errors:
        raise BadInput("\n".join(errors))
    return package, versions[0], versions[1]


def releases_between(package: str, good: Version, bad: Version, python: str) -> list[Release]:
    """From `good` to `bad`. Pre-releases take part only if an end is one."""
    releases = list_releases(package, python)
    if not releases:
        raise BadInput(f"PACKAGE: no index has a package called {package}.")
    versions = [release.version for release in releases]
    errors = []
    for option, end in (("--good", good), ("--bad", bad)):
        if end not in versions:
            near = [*[v for v in versions if v < end][-1:], *[v for v in versions if v > end][:1]]
            errors.append(
                f"{option}: {package} has no release {shortened(str(end))}. Nearest: {listed(near)}."
            )
    if errors:
        raise BadInput("\n".join(errors))
    low, high = sorted((good, bad))
    early = good.is_prerelease or bad.is_prerelease
    chosen = [r for r in releases if low <= r.version <= high and (early or not r.version.is_prerelease)]
    return chosen if good < bad else chosen[::-1]
