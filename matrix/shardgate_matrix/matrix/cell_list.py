"""From a declaration to its cells."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from packaging.specifiers import SpecifierSet

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.wording import counted, shortened, suggestion
from shardgate_matrix.cells.interpreters import environment_at, is_version
from shardgate_matrix.matrix.combinations import Point, completions, cover_pairs
from shardgate_matrix.matrix.offers import Offer, Omitted, Shelf
from shardgate_matrix.matrix.spec import CellSpec
from shardgate_matrix.project import NamedCell, Project
from shardgate_matrix.project.choices import Choice, is_release
from shardgate_matrix.project.keys import TABLE

MAX_CELLS = 1000
_PYTHON = "python"


@dataclass(frozen=True)
class Listing:
    #: Each cell, and which selection first asked for it.
    cells: dict[CellSpec, str]
    omitted: tuple[Omitted, ...]
    #: Why cells that were asked for are missing. With a gap, nothing passes.
    gaps: tuple[str, ...]


def list_cells(project: Project, until: datetime | None = None) -> Listing:
    """With `until`, later releases are ignored, so that runners which start at different times agree."""
    shelf = Shelf(project, until)
    pythons = project.pythons or (f"{sys.version_info.major}.{sys.version_info.minor}",)
    offers: dict[str, dict[str, Offer]] = {}
    for python in pythons:
        if version := _version_of(python, shelf):
            found = {name: shelf.offer(name, choices, version) for name, choices in project.packages.items()}
            if all(found.values()):
                offers[python] = {name: offer for name, offer in found.items() if offer}
    cells: dict[CellSpec, str] = {}
    # A table of nothing but `cells` asks for those alone.
    selected = _selected(project, offers) if offers and (project.packages or not project.cells) else ()
    for point, why in selected:
        cells.setdefault(
            CellSpec(point[_PYTHON], tuple((name, point[name]) for name in project.packages)), why
        )
        if len(cells) > MAX_CELLS:
            place = project.document.place((*TABLE, "select"))
            raise BadInput(f"{place}: this selects more than {MAX_CELLS} environments. Narrow the ranges.")
    for named in project.cells:
        if spec := _named(replace(named, python=named.python or pythons[-1]), shelf):
            cells.setdefault(spec, "cells")
    gaps = shelf.gaps or ([] if cells else ["The declaration selects no environment."])
    return Listing(cells, tuple(dict.fromkeys(shelf.omitted)), tuple(dict.fromkeys(gaps)))


def part_of(listing: Listing, names: Sequence[str], shard: str | None) -> Listing:
    """What ``--cell`` and ``--shard`` leave of it."""
    cells, gaps = list(listing.cells), listing.gaps
    if names:
        known = {spec.name for spec in cells}
        if unknown := [name for name in names if name not in known]:
            hint = "".join(f" {gap}" for gap in gaps) or suggestion(unknown[0], known)
            raise BadInput(f"--cell: `shardgate matrix list` has no {shortened(unknown[0], 200)}.{hint}")
        cells, gaps = [spec for spec in cells if spec.name in names], ()
    if shard is not None:
        match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", shard)
        index, count = map(int, match.groups()) if match else (0, 0)
        if not 1 <= index <= count:
            raise BadInput(f"--shard: {shortened(shard)} is not I/N with I from 1 to N, such as 2/4.")
        if index > len(cells) and not gaps:
            raise BadInput(
                f"--shard: {shard} is empty, for the matrix has {counted(len(cells), 'environment')}."
            )
        cells = cells[index - 1 :: count]
    return Listing({spec: listing.cells[spec] for spec in cells}, listing.omitted, gaps)


def _version_of(python: str, shelf: Shelf) -> str:
    """X.Y, or nothing if `python` is the path of no Python."""
    try:
        return ".".join((python if is_version(python) else environment_at(python).version).split(".")[:2])
    except BadInput as error:
        shelf.gaps.append(str(error).removeprefix("--python "))
        return ""


def _selected(project: Project, offers: dict[str, dict[str, Offer]]) -> Iterator[tuple[Point, str]]:
    """`offers` has each package's for each Python."""
    select = project.select
    axes = {_PYTHON: list(reversed(offers))}
    for name in project.packages:
        own = [offers[python][name] for python in axes[_PYTHON]]
        values = [value for offer in own for value in _values(offer, "minors" in select)]
        axes[name] = list(dict.fromkeys(values))

    def allowed(point: Point) -> bool:
        here = offers.get(point.get(_PYTHON, ""), {})
        return not any(_matches(rule, point) for rule in project.exclude) and all(
            point[name] in offer.releases or point[name] in offer.named
            for name, offer in here.items()
            if name in point
        )

    chosen: list[Point] = []

    def take(points: Iterator[Point], why: str) -> Iterator[tuple[Point, str]]:
        for point in points:
            chosen.append(point)
            yield point, why

    for end, (python, own_offers) in itertools.product(("lowest", "highest"), offers.items()):
        if end in select:
            # If that very corner is excluded, the nearest cell stands in.
            order = {name: _from_end(offer, end) for name, offer in own_offers.items()}
            yield from take(itertools.islice(completions(order, {_PYTHON: python}, allowed), 1), end)
    if "product" in select:
        yield from take(
            completions({name: values[::-1] for name, values in axes.items()}, {}, allowed), "product"
        )
    if "pairwise" in select:
        yield from take(cover_pairs(axes, chosen, allowed), "pairwise")
    for name, own_offers in itertools.product(project.packages, reversed(offers.values())):
        offer = own_offers[name]
        for value in (*(offer.minors if "minors" in select else ()), *offer.named):
            if not any(point[name] == value for point in chosen):
                points = itertools.islice(completions(axes, {name: value}, allowed), 1)
                yield from take(points, "named" if value in offer.named else "minors")


def _values(offer: Offer, minors: bool) -> list[str]:
    """Those that are combined with other packages' values, the highest first."""
    wanted = {offer.lowest, offer.highest, *offer.named, *(offer.minors if minors else ())}
    return [value for value in _from_end(offer, "highest") if value in wanted]


def _from_end(offer: Offer, end: str) -> list[str]:
    return list(
        dict.fromkeys([*(offer.releases if end == "lowest" else reversed(offer.releases)), *offer.named])
    )


def _matches(rule: NamedCell, point: Point) -> bool:
    def holds(choice: Choice, pin: str) -> bool:
        span = SpecifierSet(f"=={choice.text}" if choice.kind == "version" else choice.text)
        return is_release(pin) and span.contains(pin, prereleases=True)

    return rule.python in ("", point.get(_PYTHON)) and all(
        name in point and holds(choice, point[name]) for name, choice in rule.choices.items()
    )


def _named(cell: NamedCell, shelf: Shelf) -> CellSpec | None:
    """What the cell does not name is at its highest."""
    if not (version := _version_of(cell.python, shelf)):
        return None
    choices = dict(shelf.project.packages)
    if cell.as_of:
        # A find-links folder has no dates, so torch is not left to the resolver.
        for name, declared in {"torch": (), **choices}.items():
            ranges = tuple(choice for choice in declared if choice.kind in ("project", "range"))
            choices[name] = ranges or (Choice("range"),)
    choices |= {name: (choice,) for name, choice in cell.choices.items()}
    offers = {name: shelf.offer(name, own, version, cell.as_of) for name, own in choices.items()}
    pins = tuple((name, offer.highest) for name, offer in offers.items() if offer)
    return CellSpec(cell.python, pins, cell.as_of) if len(pins) == len(offers) else None
