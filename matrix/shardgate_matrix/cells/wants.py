"""What ``--with`` names: a requirement, a URL, or a local folder or archive."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cells.sources import local_path, redact

PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_ARCHIVES = (".whl", ".tar.gz", ".zip")


@dataclass(frozen=True)
class Want:
    #: As a line of a requirements file.
    line: str
    #: An "exact" version and a "local" path mean the same tomorrow. A "range" or a "url" may not.
    kind: Literal["exact", "range", "url", "local"]
    #: Empty for a bare path or URL.
    name: str = ""
    specifier: SpecifierSet = field(default_factory=SpecifierSet)
    marker: Marker | None = None
    #: For a local path, a digest of whatever must be installed again if it changes.
    digest: str = ""

    def allows(self, version: str) -> bool:
        return not self.specifier or self.specifier.contains(version, prereleases=True)

    def applies_to(self, python: str) -> bool:
        """Whether its marker, if any, holds for this version of Python."""
        values = {"python_full_version": python, "python_version": ".".join(python.split(".")[:2])}
        return self.marker is None or self.marker.evaluate(values)


def parse_wants(requirements: Sequence[str]) -> tuple[Want, ...]:
    """Raises one `BadInput` for all that are malformed."""
    wants, errors = [], []
    for text in dict.fromkeys(text.strip() for text in requirements):
        try:
            wants.append(_parse(text))
        except (OSError, ValueError) as error:
            errors.append(redact(f"--with {text!r}: {error}"))
    if errors:
        raise BadInput("\n".join(errors))
    return tuple(wants)


def _parse(text: str) -> Want:
    if not text.isprintable():
        raise ValueError("give one requirement, on one line, to each --with.")
    if re.match(r"[a-z+]+://", text):
        path = local_path(text)
        return _local(path) if path else Want(text, "url")
    if text.startswith((".", "/", "~")) or (re.fullmatch(r"[^@;]*(/[^@;]*|\.whl|\.tar\.gz|\.zip)", text)):
        return _local(Path(text).expanduser())
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise ValueError(
            "this is not a requirement. Write NAME==VERSION, a range such as 'NAME>=4,<5', "
            "'NAME @ URL' or ./FOLDER."
        ) from None
    name, marker = canonicalize_name(requirement.name), requirement.marker
    requirement.name, requirement.marker = name, None
    if requirement.url is None:
        exact = any(s.operator in ("==", "===") and "*" not in s.version for s in requirement.specifier)
        return Want(str(requirement), "exact" if exact else "range", name, requirement.specifier, marker)
    if "://" not in requirement.url and not requirement.url.startswith(("file:", ".", "/")):
        raise ValueError(f"after @ comes a URL. For a version, write {name}=={requirement.url}.")
    if path := local_path(requirement.url if ":" in requirement.url else f"file:{requirement.url}"):
        local = _local(path, f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else "")
        return Want(local.line, "local", name, marker=marker, digest=local.digest)
    return Want(str(requirement), "url", name, marker=marker)


def _local(path: Path, extras: str = "") -> Want:
    if not extras and not path.exists() and (split := re.fullmatch(r"(.+)(\[[\w,.-]+\])", str(path))):
        path, extras = Path(split[1]), split[2]
    path = path.resolve()
    if path.is_dir():
        files = [path / name for name in sorted(PROJECT_FILES) if (path / name).is_file()]
        if not files:
            raise ValueError(f"{path} has no pyproject.toml or setup.py, so it cannot be installed.")
        # Editable, so that a cached cell never runs yesterday's code.
        return Want(f"-e {path.as_uri()}{extras}", "local", digest=files_digest(files))
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    if not path.name.endswith(_ARCHIVES):
        raise ValueError(f"{path} is not a project's folder, a wheel or a source archive.")
    return Want(path.as_uri() + extras, "local", digest=files_digest([path]))


def files_digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
