"""One run of the checks among several that differ in their versions, as upgrade and bisect make them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cells import CellUnavailable
from shardgate_matrix.cells.locks import Lock
from shardgate_matrix.check.report import Report
from shardgate_matrix.check.request import Request
from shardgate_matrix.check.run import cell_for, check_in, not_run


@dataclass(frozen=True)
class Attempt:
    report: Report
    #: Everything in the environment. Empty if it could not be built.
    installed: dict[str, str] = field(default_factory=dict)
    #: Why these versions do not take the request, such as a model that is younger than they are.
    refusal: str = ""


def with_requirements(request: Request, requirements: Sequence[str]) -> Request:
    return replace(request, options=replace(request.options, requirements=tuple(requirements)))


def with_lock(request: Request, lock: Lock) -> Request:
    return replace(request, lock=lock, options=replace(request.options, lock=lock.path))


def attempt(request: Request, needs: Sequence[str], progress: Callable[[str], None]) -> Attempt:
    """Versions that cannot be built, or that refuse the request, leave every check unchecked."""
    if request.options.is_out_of_time:
        return Attempt(not_run(request, "The --total-deadline had passed before this could run."))
    try:
        cell = cell_for(request, needs, progress)
    except CellUnavailable as error:
        return Attempt(not_run(request, str(error)))
    try:
        return Attempt(check_in(cell, request, progress), cell.versions)
    except BadInput as error:
        return Attempt(not_run(request, str(error)), cell.versions, str(error))


def differences(one: Attempt, other: Attempt, named: Collection[str] = ()) -> dict[str, tuple[str, str]]:
    """The two versions of each package that both have, or that is `named`, where they differ."""
    if not (one.installed and other.installed):
        return {}
    # A built cell holds its own setuptools, only for pkg_resources.
    names = (one.installed.keys() & other.installed.keys()) - {"setuptools"} | set(named)
    pairs = {name: (one.installed.get(name, "none"), other.installed.get(name, "none")) for name in names}
    return {name: pair for name, pair in sorted(pairs.items()) if pair[0] != pair[1]}
