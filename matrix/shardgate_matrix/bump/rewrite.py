"""Writes a version into every place that states it, or into none."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardgate_compat.protocol import BadInput
from shardgate_matrix.bump.places import Mention
from shardgate_matrix.common.files import require_writable, write_atomic


@dataclass(frozen=True)
class Edit:
    file: Path
    before: str
    after: str


def plan_edits(folder: Path, places: Sequence[Mention], version: str) -> list[Edit]:
    """Only the version's own characters change. Raises `BadInput` if any place cannot be written."""
    edits = []
    for name in dict.fromkeys(place.file for place in places):
        file = folder / name
        if ".." in Path(name).parts:
            raise BadInput(
                f"{name}: is outside the project, so nothing was written. Name its folder in --project."
            )
        require_writable(file)
        try:
            raw = file.read_bytes()
            before = raw.decode()
        except OSError as error:
            raise BadInput(f"{name}: cannot be read: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise BadInput(f"{name}: is not UTF-8, so nothing was written. Save it as UTF-8.") from None
        # As bytes, since text is also split at form feeds and the like.
        lines = [line.decode() for line in raw.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)]
        for place in sorted((each for each in places if each.file == name), key=lambda each: -each.column):
            line = "".join(lines[place.line - 1 : place.line])
            if place.column < 0 or not line.startswith(place.text, place.column):
                raise BadInput(
                    f"{place}: the version is not one plain string, so nothing was written. Make it one."
                )
            lines[place.line - 1] = line[: place.column] + version + line[place.column + len(place.text) :]
        mark = "\ufeff" if raw.startswith(codecs.BOM_UTF8) else ""
        edits.append(Edit(file, before, mark + "".join(lines)))
    return edits


def write_edits(edits: Sequence[Edit]) -> None:
    """After an error or an interruption, the files that were already written are put back."""
    try:
        for edit in edits:
            write_atomic(edit.file, edit.after)
    except BaseException:
        for edit in edits:
            if edit.file.is_file() and edit.file.read_bytes() == edit.after.encode():
                write_atomic(edit.file, edit.before)
        raise
