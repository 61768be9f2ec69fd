"""An optimizer holds each parameter that gets a gradient, once, and none is cut off."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from shardgate_compat.checks.command.case import Case
from shardgate_compat.checks.command.verdicts import fault, warning
from shardgate_compat.command.recording import Rank, Recording
from shardgate_compat.observe.events import Backward, Model, Optimizer, Step
from shardgate_compat.observe.fingerprints import differing
from shardgate_compat.observe.layers import Ran
from shardgate_compat.protocol.verdict import Verdict, some

_DETACHED = "Look for detach(), .data, item() or a new tensor between that layer and the loss."
_OWN_UPDATE = "The script updates it by its own means, as from a master copy, which shardgate cannot follow."


def check(case: Case) -> Iterator[Verdict]:
    # Only in a split model do the ranks hold different parameters.
    ranks = case.run.ranks if case.run.dimensions else case.run.ranks[:1]
    for rank in ranks:
        yield from _of_rank(rank)
    yield from _without_gradient(case.run)
    yield Verdict("pass")


def _with_gradient(rank: Rank) -> set[str]:
    """A term may be multiplied by zero until its turn comes, as a discriminator's is."""
    names = set()
    for backward in rank.of(Backward):
        # A template's sketches are empty.
        names |= {name for name, sketch in backward.gradient.items() if sketch.any() or not sketch.numel()}
    return names


def _of_rank(rank: Rank) -> Iterator[Verdict]:
    optimizers, steps = rank.of(Optimizer), [window.step for window in rank.windows]
    reached = _with_gradient(rank)
    stepped = {name for step in steps for name in step.options}
    for optimizer in optimizers:
        if twice := [name for name, count in Counter(optimizer.holds).items() if count > 1]:
            reason = f"The optimizer holds {some(twice)} twice, and so steps it twice."
            yield fault(reason, "twice", "Pass each parameter once.", optimizer.place)
    yield from _stepped_by_two(rank)
    for model in rank.of(Model):
        left = [name for name in model.trainable if name in reached - stepped]
        if not left:
            continue
        if not model.training and not stepped.intersection(model.trainable) and stepped:
            reason = f"Gradients are computed for {some(left)}, in a model that nothing trains."
            fix = "Call requires_grad_(False) on it."
            yield Verdict("pass", reason, "unused-gradients", impact="cost", fix=fix)
        elif moved := [name for name in differing(steps[0].before, steps[-1].after) if name in left]:
            reason = f"No optimizer holds {some(moved)}, and yet it changes. {_OWN_UPDATE}"
            yield Verdict("unchecked", reason, "own-update", place=steps[0].place)
        else:
            yield from _left_out(left, optimizers, everything=not stepped, place=steps[0].place)


def _stepped_by_two(rank: Rank) -> Iterator[Verdict]:
    for earlier, later in pairwise(rank.windows):
        is_one_gradient = earlier.passes and later.passes and earlier.passes[-1] is later.passes[-1]
        if not is_one_gradient or earlier.step.optimizer == later.step.optimizer:
            continue
        got = later.step.gradient
        if both := [name for name in got if name in earlier.step.options and got[name].sketch.any()]:
            reason = f"Two optimizers hold {some(both)}, and both step it on one gradient."
            fix = "Give each parameter to one. Look for tied weights."
            yield fault(reason, "twice", fix, later.step.place)


def _without_gradient(run: Recording) -> Iterator[Verdict]:
    """Only layers that have run count, so that an expert or a head which these batches miss does not."""
    reached = frozenset().union(*(backward.reached for backward in run.of(Backward)))
    # A script may set gradients itself, such as those of torch.autograd.grad.
    reached |= {name for step in run.of(Step) for name, got in step.gradient.items() if got.sketch.any()}
    layers = {name: ran for ran in run.of(Ran) for name in ran.names}
    steps = {window.step.optimizer: window.step for window in reversed(run.ranks[0].windows)}
    for step in steps.values():
        ran = {name: layers.get(name[: name.rfind(".") + 1]) for name in step.options if name not in reached}
        # BERT's pooler runs whether or not anything reads it.
        idle = [name for name, layer in ran.items() if layer and "pooler." not in name]
        if cut := [name for name, layer in ran.items() if layer and layer.is_cut]:
            reason = f"No gradient reaches {some(cut)}: a reentrant checkpoint's inputs need none."
            fix = "Checkpoint with use_reentrant=False, or call enable_input_require_grads() on the model."
            yield fault(reason, "cut-off", fix, step.place)
        elif idle and reached.isdisjoint(step.options):
            reason = f"No gradient reaches any parameter of the optimizer that holds {some(idle)}."
            yield fault(reason, "detached", _DETACHED, step.place)
        elif idle:
            reason = f"The optimizer holds {some(idle)}, whose layer runs and never gets a gradient."
            fix = f"{_DETACHED} If it is frozen on purpose, call requires_grad_(False)."
            yield warning(reason, "no-gradient", fix, step.place)


def _left_out(
    names: list[str], optimizers: list[Optimizer], *, everything: bool, place: str
) -> Iterator[Verdict]:
    for optimizer in optimizers:
        if idle := [name for name in names if name in optimizer.holds]:
            reason = f"The optimizer that holds {some(idle)} never steps."
            yield fault(reason, "never-steps", "Call step and zero_grad on each optimizer.", optimizer.place)
            names = [name for name in names if name not in idle]
    place = optimizers[-1].place if optimizers else place
    if names and everything:
        reason = "The optimizer holds other tensors than the parameters that run, so nothing is trained."
        fix = "Build the optimizer after the model is wrapped, sharded or replaced."
        yield fault(reason, "stale", fix, place)
    elif names:
        fix = (
            "Build the optimizer from all parameters once the model is complete, or freeze these "
            "with requires_grad_(False)."
        )
        yield fault(f"No optimizer holds {some(names)}, although it gets a gradient.", "missing", fix, place)
