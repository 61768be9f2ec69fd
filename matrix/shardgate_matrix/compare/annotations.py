"""New faults as the workflow commands with which GitHub marks a file and a line."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from shardgate_compat.protocol.secrets import masked
from shardgate_matrix.check.display import accepted_items
from shardgate_matrix.check.findings import causes, place
from shardgate_matrix.compare.display import culprit_sentence
from shardgate_matrix.compare.upgrade import Upgrade


def annotations_of(upgrade: Upgrade) -> Iterator[str]:
    for first, *_ in causes(upgrade.faults("new"), "fault"):
        file, _, line = first.place.rpartition(":")
        text = " ".join(filter(None, [first.reason, first.fix]))
        yield _command(f"New fault in {place(first)}", text, file, line)
    for item in accepted_items(upgrade.candidate):
        yield f"::notice title=Accepted::{_escaped(item)}\n"


def culprit_annotations(upgrade: Upgrade) -> Iterator[str]:
    for culprit in upgrade.culprits:
        if culprit.package:
            text = f"{culprit_sentence(culprit)} {culprit.fault.reason}"
            yield _command(f"{culprit.package} {culprit.after}", text, culprit.file, str(culprit.line))


def _command(title: str, text: str, file: str, line: str) -> str:
    keys = {"title": title}
    if file:
        keys |= {"file": os.path.relpath(file, os.environ.get("GITHUB_WORKSPACE")), "line": line}
    joined = ",".join(f"{key}={_escaped(value, ':,')}" for key, value in keys.items())
    return f"::error {joined}::{_escaped(text)}\n"


def _escaped(text: str, more: str = "") -> str:
    return re.sub(rf"[%\x00-\x1f{more}]", lambda found: f"%{ord(found[0]):02X}", masked(text))
