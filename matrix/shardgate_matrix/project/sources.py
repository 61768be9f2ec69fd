"""A repository's files as text, and what its Python files import."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from shardgate_compat.protocol import BadInput
from shardgate_matrix.common.files import read_text
from shardgate_matrix.common.git import source_files

#: What is shipped comes first, then what the project's tests run, then the rest.
PROPER, TEST, EXAMPLE = range(3)
_ASIDE = {
    TEST: re.compile(r"((unit|integration)_?)?tests?|testing"),
    EXAMPLE: re.compile(
        r"bench(mark(s|ing)?)?|docs?|examples?|demos?|tutorials?|notebooks?|third_party|vendor"
    ),
}
_MAX_BYTES = 256 * 1024
_IMPORT = re.compile(
    r"\n(?P<indent>[ \t]*)(?:from (?P<package>\w+)[\w.]* import\b|import (?P<modules>[\w., ]+)\t*(?:[#;]|$))",
    re.MULTILINE,
)
_IMPORT_OR_SKIP = re.compile(r"""importorskip\(\s*["'](\w+)""")


def remoteness(file: Path) -> int:
    folders = [name.lower().strip("_") for name in file.parent.parts]
    return max((kind for kind, names in _ASIDE.items() if any(map(names.fullmatch, folders))), default=PROPER)


def texts_of(*suffixes: str) -> dict[Path, str]:
    """Of the working directory. Of equals, those nearest the top come first."""
    texts = {}
    for file in sorted(source_files(Path(), *suffixes), key=lambda file: (remoteness(file), len(file.parts))):
        with contextlib.suppress(BadInput):
            if str(file).isprintable() and file.is_file():
                texts[file] = read_text(file, limit=_MAX_BYTES)
    return texts


def imports_in(texts: Iterable[str], *, unconditional: bool = False) -> set[str]:
    """Top-level modules. Parsing a large repository would take a minute, so these are found by pattern."""
    found: set[str] = set()
    for text in texts:
        for match in _IMPORT.finditer(f"\n{text}"):
            if not (unconditional and match["indent"]):
                found.update(re.findall(r"(?:^|,)\s*(\w+)", match["package"] or match["modules"]))
        if not unconditional:
            found.update(_IMPORT_OR_SKIP.findall(text))
    return found
