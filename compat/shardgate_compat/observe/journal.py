"""A file of events for each process, so that what was seen survives a crash. Imports no torch."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from pathlib import Path


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, event: object) -> None:
        with (self.folder / f"{os.getpid()}.events").open("ab") as file:
            pickle.dump(event, file)

    def read(self) -> list[list[object]]:
        """The events of each process."""
        return [list(_events(path)) for path in sorted(self.folder.glob("*.events"))]


def _events(path: Path) -> Iterator[object]:
    with path.open("rb") as file:
        while True:
            try:
                yield pickle.load(file)
            except (EOFError, pickle.UnpicklingError):  # The process may have been killed in mid-write.
                return
