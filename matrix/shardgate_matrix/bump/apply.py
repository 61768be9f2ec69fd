"""Which version ``shardgate bump apply`` writes, and what stands against it."""

from __future__ import annotations

from dataclasses import dataclass

from packaging.version import Version

from shardgate_compat.protocol import BadInput
from shardgate_matrix.bump.check import number_results, unreadable
from shardgate_matrix.bump.next import choose
from shardgate_matrix.bump.results import BumpResult
from shardgate_matrix.bump.steps import final_of, parse
from shardgate_matrix.bump.survey import Survey
from shardgate_matrix.common.wording import shortened


@dataclass(frozen=True)
class Target:
    #: As it is to be written. Empty if none can be chosen.
    text: str
    #: Such as "the next development version".
    why: str
    #: The faults of that version, and what could not be checked.
    objections: tuple[BumpResult, ...]


def find_target(survey: Survey, given: str | None, dev: bool) -> Target:
    if survey.stated.computed:
        raise BadInput(unreadable(survey))
    if given is not None:
        if (version := parse(given)) is None or version.local:
            raise BadInput(
                f'"{shortened(given)}" is not a PEP 440 release, such as 1.4.0, 1.4.0rc1 or 1.4.1.dev0.'
            )
        # As it was typed, since a calendar version may have a leading zero.
        return Target(given.strip().lstrip("vV"), "as given", _objections(survey, version))
    choice, stated = choose(survey), survey.version
    doubts = tuple(reason for reason in choice.reasons if reason.status != "pass")
    if choice.version is None or doubts:
        return Target("", "", doubts)
    least, base = choice.version, choice.base
    if dev or (survey.history.own and survey.stated.places):
        version = base.position.development(survey.need(base)) if base else Version(f"{least}.dev0")
        if stated and stated.is_devrelease and stated > version and not _objections(survey, stated):
            version = stated
        return Target(str(version), "the next development version", ())
    # A tree that says 2.0.0.dev0 has made up its mind.
    if stated and not stated.local:
        aim = parse(str(stated).partition(".dev")[0]) if stated.is_devrelease else final_of(stated)
        if aim and aim != least and not _objections(survey, aim):
            return Target(str(aim), f"the release that {stated} leads to", ())
    return Target(str(least), "the least release that is allowed", ())


def _objections(survey: Survey, version: Version) -> tuple[BumpResult, ...]:
    return tuple(result for result in number_results(survey, version) if result.status != "pass")
