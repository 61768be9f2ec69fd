"""What `upgrade`, `bisect` and `diff` share for the check `drift`: the two sides, and what a fix explains."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from shardgate_compat.protocol import Result, Side
from shardgate_compat.protocol.catalog import DRIFT
from shardgate_matrix.check.request import Request

#: By check, the stages in which its fix shows.
_SHOWS_IN = {
    "gradients": ("loss", "gradient"),
    "last-window": ("loss", "gradient"),
    "clipping": ("update",),
    "optimizer": ("update",),
    "lr": ("update",),
    "ownership": ("optimizer",),
    "packing": ("forward",),
    "saved-weights": ("saved",),
}
#: In multiples of a fault's error. The fix of a small fault must not cover a much larger change beside it.
_MOST_CHANGE = 2


def leading(request: Request, folder: Path) -> Request:
    """The side that runs first, and leaves its trace in `folder`."""
    lead = replace(request, side=Side(str(folder), leads=True))
    return lead if lead.compares else request


def following(request: Request, lead: Request) -> Request:
    return replace(request, side=Side(lead.side.folder, leads=False)) if lead.side else request


def with_drift(request: Request) -> Request:
    """It is compared whatever else --only names. Checks that are left to us include drift anyway."""
    if not request.checks or DRIFT in request.checks:
        return request
    return replace(request, checks=(*request.checks, DRIFT))


def explained(results: Iterable[Result], fixed: Sequence[Result]) -> Iterator[Result]:
    """A change that a fixed fault explains is that fix, and so a warning."""
    for result in results:
        fixes = [fault for fault in fixed if _explains(fault, result)]
        if fixes:
            reason = f"{result.reason} That is the fix of a fault in {fixes[0].check}."
            result = replace(result, status="pass", impact="design", reason=reason, fix=None)
        yield result


def _explains(fault: Result, change: Result) -> bool:
    if (change.check, change.status) != (DRIFT, "fault"):
        return False
    if change.cause not in _SHOWS_IN.get(fault.check, ()):
        return False
    if not (fault.error and change.error):
        return True
    return change.error <= _MOST_CHANGE * fault.error / min(1.0, fault.scale or 1.0)


def drift_sentences(results: Iterable[Result]) -> list[str]:
    """Whether the job computes the same thing. It leads what is said of a comparison."""
    own = [result for result in results if result.check == DRIFT]
    if changes := [result for result in own if result.status == "fault"]:
        return [f"No. It first differs in the stage {changes[0].cause}. {changes[0].reason}"]
    if any(result.status == "unchecked" for result in own):
        return ["Not known: the two sides could not be compared."]
    said = (f"{'Yes, but for a warning' if result.impact else 'Yes'}: {result.reason}" for result in own)
    return list(dict.fromkeys(said))
