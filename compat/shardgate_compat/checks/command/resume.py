"""A resumed run has the samples, rates and weights of the unbroken one."""

from __future__ import annotations

from dataclasses import replace

from shardgate_compat.checks.command.case import Case, NotApplicable
from shardgate_compat.command.recording import Recording, Window
from shardgate_compat.observe.events import Epoch
from shardgate_compat.observe.fingerprints import differing
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.protocol.verdict import Unchecked, Verdict, some

_LOST = {
    "weights": ("weights", "Save the whole model, and load it before the first step."),
    "optimizer": ("optimizer's state", "Save and load optimizer.state_dict()."),
    "schedule": ("learning-rate schedule", "Save and load scheduler.state_dict(), before the first step."),
    "data": ("position in the data", "Save the epoch and the batch, and skip to them in the same order."),
    "random": ("random state", "Save and load each rank's torch.get_rng_state()."),
}


def check(case: Case) -> Verdict:
    framework = case.framework
    if not case.runs.job.resume and not (framework and framework.resumes):
        hint = "" if framework else " If it can resume, pass its arguments for that in --resume-args."
        raise NotApplicable(f"The job was not seen to write checkpoints to resume from.{hint}")
    if framework and len(case.run.steps) < 4:
        raise NotApplicable("The job has too few steps to be broken off.")
    resumed = case.runs.again("resume")
    if resumed.trouble:
        if framework or resumed.steps or "trains nothing" not in resumed.trouble:
            return Verdict(
                "unchecked", f"On resuming: {resumed.trouble}", stacks=resumed.output, place=resumed.place
            )
        raise Unchecked("The resumed run takes no step. Make --resume-args name an earlier checkpoint.")
    first, steps = resumed.steps[0], case.run.steps
    # It goes on from the step whose weights it has, or else from the one that leaves as many to take.
    matching = [each for each in steps[1:] if not differing(each[0].step.before, first[0].step.before)]
    unbroken = (
        matching[-1] if matching else steps[max(len(steps) - len(resumed.steps), min(1, len(steps) - 1))]
    )
    later = list(zip(steps[steps.index(unbroken) :], resumed.steps, strict=False))
    if names := differing(unbroken[0].step.before, first[0].step.before):
        fresh = not differing({name: steps[0][0].step.before[name] for name in names}, first[0].step.before)
        return _lost(
            ["weights"],
            f" of {some(names)}" + ", which start from their initial values again" * fresh,
            first[0],
        )
    for one, other in later:
        if lost := [
            what for what in _LOST if any(_differs(what, *pair) for pair in zip(one, other, strict=True))
        ]:
            if "data" in lost and _samples(case.run, one) == _samples(resumed, other) != []:
                # The same samples gave other inputs, so it is their random changes that differ.
                lost = list(dict.fromkeys("random" if what == "data" else what for what in lost))
            moved = any(
                differing(a.step.after, b.step.after) for x, y in later for a, b in zip(x, y, strict=True)
            )
            verdict = _lost(lost, "", other[0])
            # Lightning says that it keeps neither. Without dropout or noise, no result hangs on random state.
            if set(lost) <= {"data", "random"} and (
                (framework and framework.name == "Lightning") or not moved
            ):
                return replace(verdict, status="pass", impact="design", effect="")
            return verdict
        if names := differing(one[0].step.after, other[0].step.after):
            reason = f"A resumed step gives other weights than the unbroken run's, in {some(names)}."
            return Verdict("fault", reason, "values", effect=CHANGES_THE_MODEL, place=other[0].step.place)
    return Verdict("pass", error=0.0, tolerance=0.0)


def _differs(what: str, one: Window, other: Window) -> bool:
    if what == "optimizer":
        return one.step.state != other.step.state
    if what == "schedule":
        return [each["lr"] for each in one.step.options.values()] != [
            each["lr"] for each in other.step.options.values()
        ]
    if what == "data":
        return [each.inputs for each in one.passes] != [each.inputs for each in other.passes]
    return what == "random" and [each.random for each in one.passes] != [each.random for each in other.passes]


def _samples(run: Recording, step: tuple[Window, ...]) -> list[object]:
    """By their numbers where the loader shuffles, and else by content. Empty unless each is known."""
    found: list[object] = []
    for rank, window in zip(run.ranks, step, strict=True):
        orders = {each.number: each.order for each in rank.of(Epoch) if each.shuffles}
        for batch in (rank.batches.get(each.batch) for each in window.passes):
            order = (orders.get(batch.epoch) or [])[batch.index : batch.index + 1] if batch else []
            found.append(order or (batch and batch.samples))
    return found if all(found) else []


def _lost(lost: list[str], detail: str, window: Window) -> Verdict:
    reason = f"A resume loses the {' and the '.join(_LOST[what][0] for what in lost)}{detail}."
    fix = " ".join(_LOST[what][1] for what in lost)
    return Verdict("fault", reason, lost[0], effect=CHANGES_THE_MODEL, fix=fix, place=window.step.place)
