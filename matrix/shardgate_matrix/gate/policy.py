"""What ``[tool.shardgate.gate]`` demands, held to its keys."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, Literal, get_args

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from shardgate_compat.protocol.catalog import CHECKS, COMMAND, COMMAND_CHECKS, DRIFT, LAUNCH, SUBJECTS
from shardgate_matrix.check.waivers import Waiver
from shardgate_matrix.common.files import nearest_project, read_text
from shardgate_matrix.config.document import Document, Remarks
from shardgate_matrix.config.schema import (
    FLAG,
    POSITIVE,
    Kind,
    Section,
    matching,
    one_of,
    read_table,
    several,
    tables,
)
from shardgate_matrix.matrix.freshness import DAYS, MAX_AGE_DAYS
from shardgate_matrix.project.keys import DAY, ITEMS, TABLE
from shardgate_matrix.project.toml import MAX_BYTES, parse_toml

Part = Literal["matrix", "audit", "bump"]
PARTS: tuple[Part, ...] = get_args(Part)

_GATE = (*TABLE, "gate")
_MOST_WAIVERS = 500
#: Causes that are too wide to waive without this other key.
NARROWED = {"scale": "scale", "crash": "exception", "import": "exception"}
_SENTENCE = (
    "names its fault by a sentence, which is no longer read. "
    "Delete this waiver, and `shardgate gate` prints the one to put in its place."
)


@dataclass(frozen=True)
class Policy:
    require: tuple[Part, ...] = PARTS
    max_age_days: int = MAX_AGE_DAYS
    same_commit: bool = False
    block_on_drift: bool = False
    waivers: tuple[Waiver, ...] = ()


def _some(item: Kind, wanted: str = "") -> Kind:
    """One value, or a list of at least one."""

    def read(value: Any) -> tuple[Any, ...]:
        if value == []:
            raise ValueError
        return tuple(dict.fromkeys(map(item.read, value if isinstance(value, list) else [value])))

    return Kind(f"{wanted or item.wanted}, or a list of them", read, json=several(item).json)


def _words(wanted: str) -> Kind:
    def read(value: Any) -> str:
        if not isinstance(value, str) or not any(map(str.isalpha, value)):
            raise ValueError
        return " ".join(value.split())

    return Kind(wanted, read)


def _range(value: Any) -> str:
    found = Requirement(value if isinstance(value, str) else "")
    if not found.specifier or found.marker or found.extras:
        raise ValueError
    return f"{canonicalize_name(found.name)}{','.join(sorted(map(str, found.specifier), reverse=True))}"


_NEEDED = {
    # The project's own tests are left out: pytest has xfail, which names the very test.
    "check": _some(one_of(*CHECKS | COMMAND_CHECKS, DRIFT), "the name of one of shardgate's checks"),
    "subject": one_of(*SUBJECTS, LAUNCH, COMMAND),
    "model": matching("the name of a model, or a command", r".*\S.*"),
    "cause": _words('the cause that the gate reports, such as "scale", or "unchecked"'),
    "versions": _some(Kind('a package and a range, such as "transformers>=5.0,<5.28"', _range)),
    "reason": _words("a sentence that says why a release may go out with this fault"),
    "expires": DAY,
}
_WAIVER = Section(
    {
        **_NEEDED,
        "scale": POSITIVE,
        "exception": _words('a class, or a class and its message: "TypeError: no such argument"'),
        "config": _some(ITEMS["configs"]),
        "profile": _some(ITEMS["profiles"]),
        "max-error": POSITIVE,
    },
    required=tuple(_NEEDED),
)
_WAIVERS = f"up to {_MOST_WAIVERS} tables, each under [[tool.shardgate.gate.waivers]]"
SCHEMA = Section(
    {
        "require": _some(one_of(*PARTS)),
        "max-age-days": DAYS,
        "same-commit": FLAG,
        "block-on-drift": FLAG,
        "waivers": tables(_WAIVER, _WAIVERS, _MOST_WAIVERS),
    }
)
#: The keys of a waiver whose fields have other names.
_FIELDS = {"check": "checks", "config": "configs", "profile": "profiles", "max-error": "max_error"}


def read_policy(document: Document) -> Policy:
    """Raises one `BadInput` for all that is wrong with the table."""
    remarks = Remarks()
    table = read_table(document, SCHEMA, remarks, _GATE)
    waivers = {(*_GATE, "waivers", str(i)): keys for i, keys in enumerate(table.get("waivers", ()))}
    for at, keys in waivers.items():
        if (*at, "fault") in document.places:
            remarks.error(document, at, _SENTENCE)
        narrower = NARROWED.get(keys.get("cause"))
        if narrower and (*at, narrower) not in document.places:
            problem = f"is missing. Without it, any {keys['cause']} fault is waived."
            remarks.error(document, (*at, narrower), problem)
    remarks.raise_errors()
    return Policy(
        require=tuple(part for part in PARTS if part in table.get("require", PARTS)),
        max_age_days=table.get("max-age-days", Policy.max_age_days),
        same_commit=table.get("same-commit", Policy.same_commit),
        block_on_drift=table.get("block-on-drift", Policy.block_on_drift),
        waivers=tuple(_waiver(str(document.place(at)), keys) for at, keys in waivers.items()),
    )


def waivers_here() -> tuple[Waiver, ...]:
    """Those of the nearest project, for a check that is started in the working directory."""
    here = Path.cwd()
    if (root := nearest_project(here)) is None:
        return ()
    file = Path(os.path.relpath(root / "pyproject.toml"))
    text = read_text(file, limit=MAX_BYTES)
    # What is wrong with a project that has no waivers is no reason to refuse a check.
    if "shardgate" not in text or "waivers" not in text:
        return ()
    return tuple(
        replace(waiver, configs=tuple(os.path.relpath(root / config) for config in waiver.configs))
        for waiver in read_policy(parse_toml(text, str(file))).waivers
        # In another folder the same words start another script.
        if waiver.subject != COMMAND or root == here
    )


def _waiver(place: str, keys: dict[str, Any]) -> Waiver:
    keys["expires"] = date.fromisoformat(keys["expires"])
    keys["config"] = tuple(str(Path(config)) for config in keys.get("config", ()))
    return Waiver(place=place, **{_FIELDS.get(name, name): value for name, value in keys.items()})
