"""What is said of a finding, in the same words in a terminal, Markdown, a page and JUnit."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.catalog import COMMAND
from shardgate_compat.protocol.verdict import percent
from shardgate_compat.protocol.wording import counted, shortened, some
from shardgate_matrix.check.identity import by_cause, cause_of, clusters, same_cause, stopped
from shardgate_matrix.check.options import Options

#: Checks of a number that is only logged.
_LOGGED = ("loss", "reported-norm", "gather-metrics")
_IMPACTS = {
    "result": "It changes the model that you get, or what is saved or reported of it.",
    "masked": "It barely changes the model that you get: your optimizer and clipping cancel most of it.",
    "cost": "It costs time or memory, and does not change the model that you get.",
    "design": "It is documented, or your own code's choice, but may not be what you expect.",
}
_NO_FIX = "None is known. `shardgate bisect` finds the release that brought it, if an earlier one is right."


def enforced(result: Result, options: Options) -> Result:
    """A warning is a fault under ``--strict``, and so is a cost that its check was named to look for."""
    if result.impact and (
        options.strict or (result.impact == "cost" and result.check in options.named_checks)
    ):
        return replace(result, status="fault")
    return result


def causes(results: Iterable[Result], status: str) -> list[list[Result]]:
    """A group for each fault, or with the status "pass" for each warning. None of them is accepted."""
    return by_cause(result for result in results if result.status == status and not result.accepted)


def accepted_groups(results: Iterable[Result]) -> list[list[Result]]:
    """A group for each finding that is accepted, and for each reason for which an accepted check is open."""
    return clusters((result for result in results if result.accepted), same_cause)


def accept_option(group: Iterable[Result]) -> str:
    """What to type to accept these, and nothing else."""
    return "--accept " + ",".join(dict.fromkeys(f"{result.check}:{cause_of(result)}" for result in group))


def row(run: Result | Job) -> str:
    what = shortened(run.model, 60) if run.subject == COMMAND else f"{run.subject}, {run.model}"
    return f"{what}, {counted(run.world, 'rank')}" if run.world else what


def place(result: Result, *, variant: bool = True) -> str:
    check = f"{result.check} ({result.variant})" if variant and result.variant else result.check
    return f"{row(result)}: {check}" + (f", at {result.place}" if result.place else "")


def account(group: Sequence[Result], *, offer: bool = False) -> dict[str, str]:
    """What follows the first reason, by label: its size, whether it matters, the fix, and who has it.

    `offer` adds how to accept it, where the command at hand can.
    """
    # The project's own tests, and what is unchecked, have no size, impact or known fix.
    if not (group and group[0].subject and group[0].impact):
        return {}
    first = group[0]
    parts = {
        "Size": _size(first),
        "Also in": _others(group),
        "Impact": _impact(group),
        "Fix": next(
            (result.fix for result in group if result.fix),
            _NO_FIX if first.impact in ("result", "masked") else "",
        ),
        "Known in": next((f"{result.releases}." for result in group if result.releases), ""),
        "If intended": accept_option(group) if offer else "",
    }
    return {label: text for label, text in parts.items() if text}


def links_of(group: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(link for result in group for link in result.links))


def tally(results: Sequence[Result]) -> str:
    """Findings by cause, and passes by check or model: never runs."""
    parts = []
    if faults := causes(results, "fault"):
        parts.append(counted(len(faults), "fault"))
    if gaps := {result.reason for result in results if result.status == "unchecked" and not result.accepted}:
        parts.append(f"{counted(len(gaps), 'thing')} could not be checked")
    if warnings := causes(results, "pass"):
        parts.append(counted(len(warnings), "warning"))
    if accepted := accepted_groups(results):
        parts.append(f"{len(accepted)} accepted")
    return ", ".join([*parts, _passes([result for result in results if result.subject])])


def _passes(ran: Sequence[Result]) -> str:
    if not ran:
        return "nothing ran"
    # Subjects have default models of their own, which are not the user's to count.
    jobs = {(result.subject, result.model) for result in ran}
    noun = "model" if len(jobs) > len({result.subject for result in ran}) else "check"
    every = {getattr(result, noun) for result in ran}
    failed = {getattr(result, noun) for result in ran if result.status != "pass" or result.accepted}
    if failed:
        return f"{len(every - failed)} of {counted(len(every), noun)} passed"
    return f"{counted(len(every), noun)} passed"


def _size(result: Result) -> str:
    if not result.error or result.tolerance is None:
        return ""
    if result.tensors or (result.subject == COMMAND and result.check in ("agreement", "loss")):
        return f"{percent(result.error)} off. Rounding explains up to {percent(result.tolerance)}."
    return f"an error of {result.error:.3g}, where {result.tolerance:.3g} is allowed."


def _others(group: Sequence[Result]) -> str:
    first = group[0]
    names = [
        *(result.check for result in group if result.check != first.check),
        *(result.subject for result in group if result.subject != first.subject),
        *(result.model for result in group if result.model != first.model),
        *(f"on {counted(result.world, 'rank')}" for result in group if result.world != first.world),
    ]
    return f"{some(names, 8)}." if names else ""


def _impact(group: Sequence[Result]) -> str:
    if stopped(group[0]):
        return "The run stops, so you get no model."
    # What happens to the weights matters more than what is logged.
    telling = [result for result in group if result.check not in _LOGGED] or group
    said = next(
        (result.effect for result in telling if result.effect), _IMPACTS[telling[0].impact or "result"]
    )
    if len(telling) < len(group):
        said += " The numbers that you log are wrong too."
    return said
