"""The verdict as JUnit XML. What could not be checked is an error, for a skip would look green."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree import ElementTree

from shardgate_matrix.common.terminal import safe
from shardgate_matrix.gate.formats.text import safe_lines
from shardgate_matrix.gate.verdict import Blocker, CellVerdict, PartVerdict, Verdict

__all__ = ["as_junit"]

_TAGS = {"fault": "failure", "unchecked": "error", "waived": "skipped", "not required": "skipped"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


@dataclass(frozen=True)
class _Case:
    name: str
    status: str
    #: The first is the message.
    lines: tuple[str, ...]


def as_junit(verdict: Verdict) -> str:
    root = ElementTree.Element("testsuites", name="shardgate")
    for part in verdict.parts:
        name = f"shardgate.{part.part}"
        suite = ElementTree.SubElement(
            root, "testsuite", name=name, timestamp=f"{verdict.checkout.now:%Y-%m-%dT%H:%M:%S}"
        )
        for case in _cases(verdict, part):
            element = ElementTree.SubElement(suite, "testcase", classname=name, name=safe(case.name))
            if case.status != "pass":
                outcome = ElementTree.SubElement(element, _TAGS[case.status], message=safe(case.lines[0]))
                outcome.text = safe_lines("\n".join(filter(None, case.lines)))
    for group in (root, *root):
        for attribute, tag in {"tests": "testcase", **_COUNTS}.items():
            group.set(attribute, str(len(list(group.iter(tag)))))
    ElementTree.indent(root)
    # ASCII, so that no reader can guess the encoding wrong.
    return str(ElementTree.tostring(root, "us-ascii", xml_declaration=True), "ascii") + "\n"


def _cases(verdict: Verdict, part: PartVerdict) -> Iterator[_Case]:
    """The part as a whole, whose name never changes, and then each cell, finding or check."""
    blockers = [each for each in verdict.blockers if each.part == part.part]
    lines = (f"{each.title}: {each.reason} {each.remedy}".strip() for each in blockers)
    yield _Case("verdict", part.status, (part.summary, *lines))
    if part.part == "matrix":
        yield from (_cell(verdict, cell) for cell in verdict.cells)
    elif part.part == "audit":
        yield from map(_finding, blockers)
    elif verdict.bump:
        yield from (_Case(r.check, r.status, (r.reason, *r.details)) for r in verdict.bump.results)


def _cell(verdict: Verdict, cell: CellVerdict) -> _Case:
    lines: list[str] = []
    for fault in (verdict.faults[number - 1] for number in cell.faults):
        own = (
            s
            for s in fault.sightings
            if (s.evidence.unit.cell, s.evidence.unit.profile) == (cell.spec.name, cell.profile)
        )
        seen, waiver = next(own), fault.waiver
        lines += [
            f"Fault {fault.number}: {fault.where}: {seen.result.reason}",
            f"Waived until {waiver.expires}: {waiver.reason}" if waiver else "",
            f"Repeat: {seen.repeat}",
            seen.result.stacks,
        ]
    ordered = (*cell.gaps, *lines) if cell.status == "unchecked" else (*lines, *cell.gaps)
    return _Case(f"{cell.spec.name} on {cell.profile}", cell.status, ordered)


def _finding(blocker: Blocker) -> _Case:
    name = f"{blocker.title}: {blocker.details[0] if blocker.details else blocker.reason}"
    return _Case(name, blocker.status, (blocker.reason, blocker.remedy, *blocker.details))
