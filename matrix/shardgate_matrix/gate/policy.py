"""What ``[tool.shardgate.gate]`` demands, held to its keys."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Literal, get_args

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from shardgate_compat.protocol.catalog import CHECKS, COMMAND, COMMAND_CHECKS, SUBJECTS
from shardgate_matrix.config.document import Document, Remarks
from shardgate_matrix.config.schema import (
    FLAG,
    POSITIVE,
    Kind,
    Section,
    matching,
    one_of,
    several,
    to_json,
    validated,
    whole,
)
from shardgate_matrix.gate.waivers import NARROWED, Waiver
from shardgate_matrix.project.keys import DAY, ITEMS, TABLE

Part = Literal["matrix", "audit", "bump"]
PARTS: tuple[Part, ...] = get_args(Part)

_GATE = (*TABLE, "gate")
_MOST_WAIVERS = 500


@dataclass(frozen=True)
class Policy:
    require: tuple[Part, ...] = PARTS
    #: No digest sees a branch that moves, or a new release of a library that no cell pins.
    max_age_days: int = 30
    same_commit: bool = False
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


def _tables(value: Any) -> list[Any]:
    if not isinstance(value, list) or len(value) > _MOST_WAIVERS:
        raise ValueError
    if not all(isinstance(each, dict) for each in value):
        raise ValueError
    return value


_SCHEMA = Section(
    {
        "require": _some(one_of(*PARTS)),
        "max-age-days": whole(1, 3650),
        "same-commit": FLAG,
        "waivers": Kind(f"up to {_MOST_WAIVERS} tables, each under [[tool.shardgate.gate.waivers]]", _tables),
    }
)
_NEEDED = {
    # The project's own tests are left out: pytest has xfail, which names the very test.
    "check": _some(one_of(*CHECKS | COMMAND_CHECKS), "the name of one of shardgate's checks"),
    "subject": one_of(*SUBJECTS, COMMAND),
    "model": matching("the name of a model, or a command", r".*\S.*"),
    "versions": _some(Kind('a package and a range, such as "transformers>=5.0,<5.28"', _range)),
    "reason": _words("a sentence that says why a release may go out with this fault"),
    "expires": DAY,
}
_WAIVER = Section(
    {
        **_NEEDED,
        "fault": _words("the sentence with which the gate reports the fault"),
        "cause": _words('the cause that the gate reports, such as "scale"'),
        "scale": POSITIVE,
        "exception": _words('a class, or a class and its message: "TypeError: no such argument"'),
        "config": _some(ITEMS["configs"]),
        "profile": _some(ITEMS["profiles"]),
        "max-error": POSITIVE,
    }
)


def json_schema() -> dict[str, Any]:
    return to_json(_SCHEMA, waivers={"type": "array", "items": to_json(_WAIVER, *_NEEDED)})


def read_policy(document: Document) -> Policy:
    """Raises one `BadInput` for all that is wrong with the table."""
    remarks = Remarks()
    table = validated(document, _SCHEMA, remarks, _GATE, document.get(*_GATE) or {})
    written = []
    for index, entry in enumerate(table.get("waivers", ())):
        key = (*_GATE, "waivers", str(index))
        keys = validated(document, _WAIVER, remarks, key, entry)
        for name in _NEEDED.keys() - entry.keys():
            remarks.error(document, (*key, name), f"is missing. It must be {_NEEDED[name].wanted}.")
        if not entry.keys() & {"fault", "cause"}:
            remarks.error(document, (*key, "fault"), "is missing. Name the fault with it, or with cause.")
        elif (
            "fault" not in entry
            and (narrower := NARROWED.get(keys.get("cause", "")))
            and narrower not in entry
        ):
            remarks.error(
                document, (*key, narrower), f"is missing. Without it, any {keys['cause']} fault is waived."
            )
        written.append((str(document.place(key)), keys))
    remarks.errors.sort(key=lambda error: error[1])
    remarks.raise_errors()
    return Policy(
        require=tuple(part for part in PARTS if part in table.get("require", PARTS)),
        max_age_days=table.get("max-age-days", Policy.max_age_days),
        same_commit=table.get("same-commit", Policy.same_commit),
        waivers=tuple(_waiver(place, keys) for place, keys in written),
    )


def _waiver(place: str, keys: dict[str, Any]) -> Waiver:
    return Waiver(
        place=place,
        checks=keys["check"],
        subject=keys["subject"],
        model=keys["model"],
        fault=keys.get("fault", ""),
        versions=keys["versions"],
        reason=keys["reason"],
        expires=date.fromisoformat(keys["expires"]),
        configs=tuple(str(Path(config)) for config in keys.get("config", ())),
        profiles=keys.get("profile", ()),
        max_error=keys.get("max-error"),
        cause=keys.get("cause", ""),
        scale=keys.get("scale"),
        exception=keys.get("exception", ""),
    )
