"""A backward pass gives the gradient of what its forward pass computed, from the current weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from shardgate_compat.command.recording import Recording
from shardgate_compat.command.replay import Replay
from shardgate_compat.observe.events import Backward
from shardgate_compat.observe.weights import Weights
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.oracle.layout import Layout
from shardgate_compat.oracle.tolerance import Comparison
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent, some

#: A backward of the script's own may round a few times more than autograd's.
_LEAST = 2.0**-20


def against_float64(run: Recording) -> Iterator[Verdict]:
    replays, failures = run.of(Replay), []
    for replay in replays:
        try:
            yield from (replace(verdict, place=replay.place) for verdict in _findings(run, replay))
        except Unchecked as unchecked:
            failures.append(str(unchecked))
    if failures or not replays:
        what = "The model was" if len(failures) == len(replays) else "One kind of pass was"
        why = failures[0] if failures else "no pass calls a model and then backward"
        yield Verdict("pass", notes=(f"{what} not replayed in float64, because {why}.",))


def _findings(run: Recording, replay: Replay) -> Iterator[Verdict]:
    if replay.stale:
        reason = (
            f"After a step, autocast still uses its old copy of {some(replay.stale)}, so "
            "the forward pass does not see what was learnt."
        )
        fix = "Put autocast around the forward pass and the loss only, and leave it before the step."
        yield Verdict("fault", reason, "stale-weights", effect=CHANGES_THE_MODEL, fix=fix)
        return
    if not (replay.observed and replay.plain and replay.exact):
        raise Unchecked(replay.failure)
    passes = run.ranks[0].of(Backward)
    unit = max(replay.eps / 2, _LEAST, *(backward.product_eps for backward in passes))
    if replay.scaled and all(backward.scale == 1 for backward in passes):
        lost = _compare(replay.plain, replay.exact, replay.scaled, unit)
        if lost.excess > 1:
            reason = (
                "The gradient underflows in fp16, and the loss is not scaled. "
                f"{_distance(lost.verdict())} With a loss scale it is right."
            )
            fix = "Use torch.amp.GradScaler, or bf16."
            yield replace(lost.verdict(), reason=reason, cause="underflow", effect=CHANGES_THE_MODEL, fix=fix)
            return
    seen = _compare(replay.observed, replay.exact, replay.plain, unit)
    # One factor on everything, from a hook such as DeepSpeed's, is for the weighting to judge.
    by_hook = not replay.functions or run.steps[0][0].step.engine_clip is not None
    if seen.excess > 1 and not (by_hook and seen.is_multiple):
        yield _wrong_backward(replay, seen.verdict())


def _wrong_backward(replay: Replay, verdict: Verdict) -> Verdict:
    if replay.redraws:
        reason = (
            "Activation checkpointing draws other random numbers, such as dropout's mask, when it repeats "
            f"the forward pass. {_distance(verdict)}"
        )
        fix = "Leave preserve_rng_state on, and draw only from torch's default generator inside a checkpoint."
        return replace(verdict, reason=reason, cause="redrawn", effect=CHANGES_THE_MODEL, fix=fix)
    suspect = "A hook, a checkpoint that computes something else the second time, or an edit of .data"
    if replay.functions:
        suspect = f"The backward of {' or '.join(replay.functions)}"
    reason = f"{suspect} gives a gradient that is not the forward pass's derivative. {_distance(verdict)}"
    fix = "Test it with torch.autograd.gradcheck, unless that is meant, as in a straight-through estimator."
    return replace(verdict, status="pass", reason=reason, cause="backward", impact="design", fix=fix)


def _distance(verdict: Verdict) -> str:
    worst = verdict.tensors[0]
    return f"In {worst.name} it is {percent(worst.error)} from that of a replay in float64."


def _compare(observed: Weights, exact: Weights, plain: Weights, unit: float) -> Comparison:
    layout = Layout.like(exact)
    seen, truth, rounded = map(layout.flatten, (observed, exact, plain))
    try:
        return Comparison.of(layout, seen, truth, rounded, unit)
    except Unchecked:
        raise Unchecked("its gradient is zero, not finite or mostly rounding") from None
