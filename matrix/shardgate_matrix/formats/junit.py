"""JUnit XML. What could not be checked is an error, for a skip would look green."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from xml.etree import ElementTree

from shardgate_matrix.common.terminal import safe, safe_lines

_TAGS = {
    "fault": "failure",
    "unchecked": "error",
    "accepted": "skipped",
    "waived": "skipped",
    "not required": "skipped",
}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


@dataclass(frozen=True)
class JunitCase:
    name: str
    status: str
    #: The first is the message.
    lines: tuple[str, ...]


def junit_xml(suites: Mapping[str, Iterable[JunitCase]], **attributes: str) -> str:
    root = ElementTree.Element("testsuites", name="shardgate")
    for title, cases in suites.items():
        name = safe(f"shardgate.{title}")
        suite = ElementTree.SubElement(root, "testsuite", {"name": name, **attributes})
        for case in cases:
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
