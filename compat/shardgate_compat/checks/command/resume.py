"""A resumed run has the samples, rates and weights of the unbroken one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, takewhile

import torch
from torch import Tensor

from shardgate_compat.checks.command.case import Case, CommandCase
from shardgate_compat.checks.command.epochs import cut_steps
from shardgate_compat.checks.command.reduction import position
from shardgate_compat.checks.command.resuming import Resume, resumes
from shardgate_compat.checks.command.schedules import played
from shardgate_compat.checks.command.verdicts import fault
from shardgate_compat.command.checkpoints import DrawnOrder, Saving
from shardgate_compat.command.events import Framework, Shortened, Stopped
from shardgate_compat.command.player import is_by_epoch
from shardgate_compat.command.recording import Recording, Window
from shardgate_compat.observe.controls import Metric
from shardgate_compat.observe.events import Backward, Batch, Epoch, EpochEnd
from shardgate_compat.observe.fingerprints import Fingerprints, differing
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.oracle.repeats import Update, judge_repeat
from shardgate_compat.protocol.verdict import Unchecked, Verdict, some

#: One step as the ranks of the unbroken run saw it, and as those of the resumed run did.
_Pair = tuple[tuple[Window, ...], tuple[Window, ...]]
#: A gradient below this share of the usual size is within a hundred roundings of zero in fp32.
_ONLY_ROUNDING = 1e-5
_LOST = {
    "weights": ("weights", "Save the whole model, and load it before the first step."),
    "optimizer": ("optimizer's state", "Save and load optimizer.state_dict()."),
    "schedule": ("learning-rate schedule", "Save and load scheduler.state_dict(), before the first step."),
    "data": ("position in the data", "Save the epoch and the batch, and skip to them in the same order."),
    "random": ("random state", "Save and load each rank's torch.get_rng_state()."),
    "state": (
        "values that it saves",
        "Load all that the checkpoint holds, such as an average of the weights.",
    ),
}
_SOMETHING_ELSE = (
    "Save and load all else that training changes and a step uses, such as a teacher, a reference model or "
    "a running statistic."
)


def check(case: CommandCase) -> Iterator[Verdict]:
    for resume in resumes(case):
        if resume.resumed.failure:
            yield _did_not_resume(case, resume.resumed)
            return
        verdicts = list(compare(resume))
        lost = {verdict.cause for verdict in verdicts}
        for verdict in verdicts:
            if resume.is_second:
                verdict = replace(verdict, reason=verdict.reason.replace("A resume", "A second resume"))
            if verdict.status == "fault" and _may_be_meant(case, resume, verdict.cause, lost):
                verdict = replace(verdict, status="pass", impact="design", effect="")
            yield verdict
        if not case.framework and not resume.is_second:
            typed = case.runs.job.resume or resume.way.words
            yield Verdict("pass", notes=(f"It was resumed with {' '.join(typed) or 'no other arguments'}.",))
        if lost - {"", "random"}:
            return


def _may_be_meant(case: CommandCase, resume: Resume, cause: str, lost: set[str]) -> bool:
    if case.framework:
        return cause in ("data", "random") and not case.promises.resumes_data
    if not resume.way.is_declared and "optimizer" in lost and lost & {"data", "random"}:
        return True  # It may be a new job that starts from old weights.
    # Other draws train as well. Few scripts try to repeat them, and those save the generator's state.
    own = [saving for saving in resume.unbroken.of(Saving) if saving.by_script]
    saved = (tensor for saving in own for tensor in saving.tensors.values())
    if case.runs.job.resume or any(tensor.sample.dtype == torch.uint8 for tensor in saved):
        return False
    return cause == "random" or (cause == "data" and not resume.unbroken.of(Epoch))


def compare(resume: Resume) -> Iterator[Verdict]:
    steps, first = resume.unbroken.steps, resume.resumed.steps[0][0]
    start = _start(resume)
    later = _comparable(resume, start)
    lost: dict[str, Verdict] = {}
    if names := _other_weights(steps[start][0], first):
        detail = f" of {some(names)}"
        if not differing({name: steps[0][0].step.before[name] for name in names}, first.step.before):
            detail += ", which start from their initial values again"
        lost["weights"] = _lost("weights", first, detail)
    updates, stepped = _Updates(resume), set()
    for unbroken, resumed in later:
        # The state that is loaded is a copy. After a step it is only as repeatable as the kernels are.
        is_loaded = unbroken[0].step.optimizer not in stepped
        for what in _differences(resume, unbroken, resumed):
            if what != "optimizer" or is_loaded or not (updates.reordered or updates.second_run):
                lost[what] = _lost(what, resumed[0])
        stepped.add(unbroken[0].step.optimizer)
        if lost:
            break
        verdict = updates.judge(unbroken, resumed)
        yield verdict
        if verdict.status == "fault":
            return
    if "data" not in lost and _loses_epochs(resume, start):
        lost["data"] = _lost("data", first)
    if "data" not in lost and _loses_schedule(resume, start, later):
        lost["schedule"] = _lost("schedule", first)
    if not lost and (names := _other_saved(resume, start, later)):
        lost["state"] = _lost("state", first, f" as {some(names)}")
    cuts = cut_steps(resume.unbroken.ranks[0])
    is_after_cut = not resume.has_short_epochs and any(cut <= start for cut in cuts)
    for cause, verdict in lost.items():
        if is_after_cut and cause in ("data", "schedule"):
            reason = (
                "It saves only after an epoch that was cut short, which may mislead it. Make it save sooner."
            )
            verdict = Verdict("unchecked", reason)
        yield verdict


def _start(resume: Resume) -> int:
    """It goes on from the step whose weights it has, or else from the one that leaves as many to take."""
    steps, resumed = resume.unbroken.steps, resume.resumed.steps
    matching = [index for index in range(1, len(steps)) if not _other_weights(steps[index][0], resumed[0][0])]
    if matching and resume.saved_at not in matching:
        return matching[-1]
    return resume.saved_at or max(len(steps) - len(resumed), min(1, len(steps) - 1))


def _comparable(resume: Resume, start: int) -> list[_Pair]:
    """The steps of both runs, until we end an epoch in only one of them."""
    unbroken, resumed = resume.unbroken, resume.resumed
    cuts = {index - start for index in cut_steps(unbroken.ranks[0])} ^ set(cut_steps(resumed.ranks[0]))
    count = min((index for index in cuts if index > 0), default=None)
    return list(zip(unbroken.steps[start:], resumed.steps, strict=False))[:count]


def _differences(
    resume: Resume, unbroken_step: tuple[Window, ...], resumed_step: tuple[Window, ...]
) -> list[str]:
    pairs = list(zip(unbroken_step, resumed_step, strict=True))
    lost = [what for what in _LOST if any(_differs(what, *pair) for pair in pairs)]
    unbroken = resume.unbroken
    if "data" in lost:
        # The same samples gave other inputs, or it is the random state that picks the samples.
        same_samples = _has_same_samples(resume, unbroken_step, resumed_step)
        is_drawn = unbroken.of(DrawnOrder) or (
            not unbroken.of(Epoch) and "random" in lost and _draws(unbroken)
        )
        if same_samples or is_drawn:
            return [*(what for what in lost if what not in ("data", "random")), "random"]
    has_effect = _draws(unbroken) and any(
        differing(wanted.step.after, seen.step.after) for wanted, seen in pairs
    )
    return [what for what in lost if what != "random" or has_effect]


def _loses_epochs(resume: Resume, start: int) -> bool:
    """Whether it was saved between two epochs, and then takes another number of steps to the end."""
    runs = (resume.unbroken, resume.resumed)
    if any(isinstance(event, (Stopped, Shortened)) for run in runs for event in run.events):
        return False
    return _is_between_epochs(resume, start) and len(runs[0].steps) - start != len(runs[1].steps)


def _is_between_epochs(resume: Resume, start: int) -> bool:
    window = resume.unbroken.steps[start][0]
    if not (resume.saved_at and window.of(EpochEnd) and window.passes):
        return False
    batch = window.passes[0].batch
    return batch is not None and batch[1] == 0


def _loses_schedule(resume: Resume, start: int, later: Sequence[_Pair]) -> bool:
    """The optimizer's state holds the rate, so a lost scheduler shows only once the rate has to change."""
    if resume.unbroken.of(Metric):
        return False
    wanted = [rates for rates, _ in groupby(_rates(unbroken[0]) for unbroken, _ in later)]
    taken = [rates for rates, _ in groupby(_rates(resumed[0]) for _, resumed in later)]
    if _disagree(wanted, taken):
        return True
    if not _is_between_epochs(resume, start):
        return False
    for whole, rest in zip(played(resume.unbroken), played(resume.resumed), strict=False):
        # Both end at the job's last step, so they are lined up from there.
        if is_by_epoch(whole.rates, whole.epochs) and _disagree(whole.rates[:0:-1], rest.rates[:0:-1]):
            return True
    return False


def _disagree(left: Sequence[object], right: Sequence[object]) -> bool:
    """As far as both go."""
    return any(mine != theirs for mine, theirs in zip(left, right, strict=False))


def _other_saved(resume: Resume, start: int, later: Sequence[_Pair]) -> list[str]:
    """What has a weight's shape and is saved with other values, although the steps had the same bits."""
    exact = list(takewhile(lambda pair: not differing(pair[0][0].step.after, pair[1][0].step.after), later))
    shapes = {weight.shape for weight in resume.unbroken.model.start.values()} - {(), (1,)}

    def saved(run: Recording, steps: int) -> Fingerprints:
        found = {}
        for saving in run.of(Saving):
            for name, tensor in saving.tensors.items():
                if saving.steps == steps and name and tensor.shape in shapes:
                    found[name] = tensor
        return found

    for steps in range(1, len(exact) + 1):
        if names := differing(saved(resume.unbroken, start + steps), saved(resume.resumed, steps)):
            return names
    return []


def _did_not_resume(case: Case, resumed: Recording) -> Verdict:
    is_idle = not resumed.steps and "trains nothing" in resumed.failure
    if is_idle and (begun := [found for found in resumed.of(Framework) if found.promises.resumes_data]):
        reason = "A resumed run ends without a step, where the unbroken one goes on."
        return fault(reason, "data", fix=None, place=begun[0].place)
    if case.framework or not is_idle:
        reason = f"On resuming: {resumed.failure}"
        return Verdict("unchecked", reason, stacks=resumed.output, place=resumed.place)
    return Verdict("unchecked", "The resumed run takes no step. Name an earlier checkpoint in --resume-args.")


def _other_weights(unbroken: Window, resumed: Window) -> list[str]:
    return differing(unbroken.step.before, resumed.step.before)


def _draws(run: Recording) -> bool:
    """Whether each micro-batch draws random numbers, and not only each epoch's loader."""
    passes = run.ranks[0].of(Backward)
    moves_each_time = len({backward.random for backward in passes}) == len(passes)
    return moves_each_time or any(backward.draws for backward in passes)


class _Updates:
    """Holds a resumed step to the unbroken run's bits, unless a second unbroken run has other bits too."""

    def __init__(self, resume: Resume) -> None:
        self._repeat, self._steps = resume.repeat, resume.unbroken.steps
        passes = self._steps[0][0].passes
        self.reordered = passes[0].eps if passes and len(self._steps[0]) > 2 else 0.0

    @cached_property
    def second_run(self) -> list[tuple[Window, ...]]:
        """Its steps. Empty if it repeats the first exactly."""
        run = self._repeat()
        if run.failure or len(run.steps) != len(self._steps):
            raise Unchecked(
                "The resumed run gives other weights, and the job could not be repeated to see whether it "
                f"is deterministic. {run.failure}".strip()
            )
        for again, first in zip(run.steps, self._steps, strict=True):
            for mine, theirs in zip(again, first, strict=True):
                if differing(mine.step.after, theirs.step.after) or mine.step.state != theirs.step.state:
                    return run.steps
        return []

    def judge(self, unbroken: tuple[Window, ...], resumed: tuple[Window, ...]) -> Verdict:
        verdicts = [Verdict("pass", error=0.0, tolerance=0.0)]
        for rank, (wanted, seen) in enumerate(zip(unbroken, resumed, strict=True)):
            if not (names := differing(wanted.step.after, seen.step.after)):
                continue
            verdict = Verdict("fault")
            if self.second_run or self.reordered:
                again = (self.second_run or self._steps)[position(unbroken, self._steps)]
                verdict = judge_repeat(
                    self._update(seen), self._update(wanted), self._update(again[rank]), self.reordered
                )
            if verdict.status == "fault":
                names = [tensor.name for tensor in verdict.tensors[:1]] or names
                reason = f"A resumed step gives other weights than the unbroken run's, in {some(names)}."
                verdict = replace(verdict, reason=reason, cause="values", fix=_SOMETHING_ELSE)
                return replace(verdict, effect=CHANGES_THE_MODEL, place=seen.step.place)
            verdicts.append(verdict)
        return max(verdicts, key=lambda verdict: verdict.error or 0.0)

    def _update(self, window: Window) -> Update:
        before, after = (
            {name: weights[name].sample * self._steered.get(name, 1) for name in window.step.after}
            for weights in (window.step.before, window.step.after)
        )
        return before, after

    @cached_property
    def _steered(self) -> dict[str, Tensor]:
        """False where the gradient is only rounding, as in a key's bias. Adam makes a step of that."""
        largest: dict[str, Tensor] = {}
        for step in (window.step for ranks in self._steps for window in ranks):
            for name, gradient in step.gradient.items():
                size = gradient.sample.abs().double()
                largest[name] = torch.maximum(size, largest.get(name, size))
        if not largest:
            return {}
        floor = _ONLY_ROUNDING * torch.cat(list(largest.values())).square().mean().sqrt()
        return {name: (size == 0) | (size > floor) for name, size in largest.items()}


def _differs(what: str, unbroken: Window, resumed: Window) -> bool:
    if what == "optimizer":
        return unbroken.step.state != resumed.step.state
    if what == "schedule":
        return _rates(unbroken) != _rates(resumed)
    if what == "data":
        return _of_passes(unbroken, "inputs") != _of_passes(resumed, "inputs")
    return what == "random" and _of_passes(unbroken, "random") != _of_passes(resumed, "random")


def _of_passes(window: Window, field: str) -> list[object]:
    return [getattr(backward, field) for backward in window.passes]


def _rates(window: Window) -> list[float]:
    return [group["lr"] for group in window.step.options.values()]


def _has_same_samples(resume: Resume, unbroken: tuple[Window, ...], resumed: tuple[Window, ...]) -> bool:
    fetched = [step[0].of(Batch) for step in (unbroken, resumed)]
    if all(fetched) and len(fetched[0]) != len(fetched[1]):
        # It skips batches, so that counting its backward passes no longer tells which it trains on.
        last = []
        for run, batches in zip((resume.unbroken, resume.resumed), fetched, strict=True):
            orders = {epoch.number: epoch.order for epoch in run.ranks[0].of(Epoch)}
            order = orders.get(batches[-1].epoch) or []
            last.append(order[batches[-1].index :][:1])
        if all(last):
            return last[0] == last[1]
    return _samples(resume.unbroken, unbroken) == _samples(resume.resumed, resumed) != []


def _samples(run: Recording, step: tuple[Window, ...]) -> list[object]:
    """By their numbers where the loader shuffles, and else by content. Empty unless each is known."""
    found: list[object] = []
    for rank, window in zip(run.ranks, step, strict=True):
        orders = {epoch.number: epoch.order for epoch in rank.of(Epoch) if epoch.shuffles}
        for backward in window.passes:
            batch = rank.batches.get(backward.batch)
            order = (orders.get(batch.epoch) or [])[batch.index : batch.index + 1] if batch else []
            found.append(order or (batch and batch.samples))
    return found if all(found) else []


def _lost(cause: str, window: Window, detail: str = "") -> Verdict:
    what, fix = _LOST[cause]
    return fault(f"A resume loses the {what}{detail}.", cause, fix, window.step.place)
