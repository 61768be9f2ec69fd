"""Lets cells share files: with the environment whose versions they keep, and bytecode with each other.

To keep a package, a new cell starts with a placeholder for it: its metadata alone. uv then takes it for
installed, whether or not an index offers it, and replaces or removes it only if it must. The files of
the placeholders that survive are linked in afterwards.
"""

from __future__ import annotations

import csv
import os
import re
import shutil
from pathlib import Path

from shardgate_matrix.cells.environments import Installed

_MARK = "PLACEHOLDER"
#: These keep a package's libraries outside site-packages, where its RECORD does not list them.
_SYSTEM_INSTALLERS = ("conda", "debian", "dpkg", "rpm")
#: A script's opening line, in the plain form and in the one for long paths.
_SHEBANG = re.compile(rb"#!(/bin/sh\n'''exec' .*\n' '''|.*python.*)\n")
_OWN_PYTHON = b"""#!/bin/sh\n'''exec' "$(dirname -- "$0")/python" "$0" "$@"\n' '''\n"""


def can_lend(package: Installed) -> bool:
    installer = package.metadata / "INSTALLER"
    by_system = installer.is_file() and installer.read_text(errors="replace").strip() in _SYSTEM_INSTALLERS
    return (package.metadata / "RECORD").is_file() and not by_system


def is_compiled(package: Installed | None) -> bool:
    wheel = package and package.metadata / "WHEEL"
    return bool(wheel and wheel.is_file() and b"-none-any" not in wheel.read_bytes())


def record(package: Installed) -> list[list[str]]:
    """Path, hash and size of each of its files but bytecode."""
    with (package.metadata / "RECORD").open(newline="", encoding="utf-8") as lines:
        return [row for row in csv.reader(lines) if row and "__pycache__" not in row[0]]


def add_placeholder(package: Installed, site: Path) -> None:
    folder = site / package.metadata.name
    folder.mkdir()
    shutil.copyfile(package.metadata / "METADATA", folder / "METADATA")
    (folder / _MARK).touch()
    (folder / "RECORD").write_text("".join(f"{folder.name}/{n},,\n" for n in ("METADATA", _MARK, "RECORD")))


def is_placeholder(package: Installed) -> bool:
    return (package.metadata / _MARK).exists()


def borrow(package: Installed, cell: Path, site: Path) -> None:
    """Replace the placeholder for `package` with its files."""
    shutil.rmtree(site / package.metadata.name)
    lender, scripts, inside = str(package.metadata.parent), str(cell / "bin"), f"{cell}{os.sep}"
    made = set()
    # Strings, because for torch's 12,000 files pathlib takes longer than the linking.
    for name, *_ in record(package):
        source, target = os.path.normpath(f"{lender}/{name}"), os.path.normpath(f"{site}/{name}")
        if name.startswith("/") or not target.startswith(inside):
            continue
        folder = target.rpartition("/")[0]
        if folder not in made:
            Path(folder).mkdir(parents=True, exist_ok=True)
            made.add(folder)
        if folder != scripts or not _rewrite_script(Path(source), Path(target)):
            _link(source, target)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except (FileExistsError, FileNotFoundError):
        pass  # Two packages may ship one file, and slim images delete tests and headers.
    except OSError:
        # Another file system, or another user's file.
        Path(target).symlink_to(source)


def _rewrite_script(source: Path, target: Path) -> bool:
    """Make a script such as torchrun start the cell's Python, and not the lender's."""
    if target.exists() or not source.is_file():
        return True
    content = source.read_bytes()
    if shebang := _SHEBANG.match(content):
        target.write_bytes(_OWN_PYTHON + content[shebang.end() :])
        target.chmod(0o755)
    return shebang is not None


def bytecode_entry(package: Installed) -> str:
    """The name of the package's folder in the store."""
    # Files that are links to the same download have the same time, and so can use the same bytecode.
    extracted = (package.metadata / "METADATA").stat().st_mtime_ns
    return f"{package.name}-{package.version}-{extracted:x}"


def share_bytecode(package: Installed, store: Path, lender: Installed | None) -> None:
    """Make each of the package's ``__pycache__`` folders a link to one that other cells use too.

    Nothing is compiled ahead: the first import of a module does that, once for all cells. Python checks
    bytecode against the time and size of its source, so what is shared can be stale but never wrong.
    """
    site = package.metadata.parent
    shared = store / bytecode_entry(package)
    sources = (name for name, *_ in record(package) if name.endswith(".py") and name[0] not in "./")
    for folder in {name.rpartition("/")[0] for name in sources} - {""}:
        link = site / folder / "__pycache__"
        if os.path.lexists(link) or not link.parent.is_dir():
            continue
        if lender and (compiled := lender.metadata.parent / folder / "__pycache__").is_dir():
            link.symlink_to(compiled)
        else:
            (shared / folder / "__pycache__").mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(shared / folder / "__pycache__", link.parent))
