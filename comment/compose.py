"""Prints one comment from the reports in a folder: compose.py FOLDER MARK COMMIT.

The jobs that wrote them ran the pull request's code, so a report may be forged. It is only ever text.
This runs on the runner's own Python: standard library only.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path

#: A comment takes 65,536 characters.
_ROOM = 60_000
_MOST_REPORTS = 100
#: A mention, a bot's /command, or a character reference that could spell either.
_ORDER = re.compile(r"(?<![A-Za-z0-9])@(?=\w)|^[ \t]*/(?=\w)|&(?=#|commat;|sol;)", re.MULTILINE)
_ZERO_WIDTH_SPACE = "\u200b"


def compose(folder: Path, mark: str, commit: str) -> str:
    # A link could lead to a file of this job.
    files = [file for file in sorted(folder.glob("*.md")) if file.is_file() and not file.is_symlink()]
    reports = sorted(_read(file, _ROOM // len(files)) for file in files[:_MOST_REPORTS])
    if not reports:
        reports = ["## shardgate: UNCHECKED\n\nNo job left a report. The logs say why."]
    # The verdicts come first, where a report that is cut off inside a fold cannot hide them.
    verdicts = "\n".join(map(_verdict, reports)) if len(reports) > 1 else ""
    body = "\n\n".join([f"For commit {commit}.", verdicts, *reports])
    return f"{mark}\n" + _ORDER.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", body)[: _ROOM + 5_000]


def _read(file: Path, room: int) -> str:
    with file.open(encoding="utf-8", errors="replace") as stream:
        text = stream.read(room)
        return f"{text}\n\nThe rest is in the job's summary." if stream.read(1) else text


def _verdict(report: str) -> str:
    """A report's first line names its job."""
    job = report.partition("\n")[0][:200]
    status = re.search(r"(?m)^## shardgate: (\w+)", report)
    return f"- {job}: **{status[1] if status else 'UNCHECKED'}**"


if __name__ == "__main__":
    sys.stdout.buffer.write(compose(Path(sys.argv[1]), *sys.argv[2:]).encode())
