"""Whether the checks catch a fault. Only a verdict that the healthy subject does not get is a catch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardgate_compat.protocol import Job, Result
from tests.compat.running import stream

from .editing import BrokenPatch
from .table import Fault


@dataclass(frozen=True)
class Outcome:
    catch: Result | None
    #: What was no pass and yet no catch, each with the reason.
    doubts: tuple[str, ...]


def _strictly(result: Result) -> str:
    """A seeded fault that only costs time or memory is caught by a warning."""
    return "fault" if result.impact == "cost" else result.status


class Judge:
    def __init__(self, launcher, deadline: float) -> None:
        self.launcher, self.deadline = launcher, deadline
        self.controls: dict[tuple[str, str], str] = {}

    def outcome(self, fault: Fault, job: Job) -> Outcome:
        """Runs the job's checks in order, as far as the first catch."""
        doubts = []
        for result in self._failures(job, fault.patch):
            if not (doubt := self._doubt(fault, job, result)):
                return Outcome(result, tuple(doubts))
            doubts.append(f"{result.check}, {doubt}: {result.reason}")
        return Outcome(None, tuple(doubts))

    def _failures(self, job: Job, patch) -> Iterator[Result]:
        return (
            r for r in stream(self.launcher, job, patch, deadline=self.deadline) if _strictly(r) != "pass"
        )

    def _doubt(self, fault: Fault, job: Job, result: Result) -> str:
        if BrokenPatch.__name__ in result.reason + result.stacks:
            return "the patch is broken"
        if result.status == "unchecked":
            return "unchecked"
        if result.cause in ("crash", "hang") and not fault.crashes:
            return f"a {result.cause} that the fault is not meant to cause"
        if (status := self._healthy(replace(job, checks=(result.check,)), result.variant)) != "pass":
            return f"{status} without the fault too"
        return ""

    def _healthy(self, job: Job, variant: str) -> str:
        key = (repr(job), variant)
        if key not in self.controls:
            # A check may report only its worst run, so its name need not come back.
            statuses = []
            for result in stream(self.launcher, job, deadline=self.deadline):
                if result.variant == variant:
                    statuses = [_strictly(result)]
                    break
                statuses.append(_strictly(result))
            self.controls[key] = next((status for status in statuses if status != "pass"), "pass")
        return self.controls[key]
