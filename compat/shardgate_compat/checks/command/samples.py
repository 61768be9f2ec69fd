"""Ranks and loader workers see different samples, and an epoch trains each once."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from shardgate_compat.checks.command.case import Case, NotApplicable
from shardgate_compat.checks.command.epochs import rows_of, trained_epochs
from shardgate_compat.checks.command.verdicts import fault
from shardgate_compat.command.recording import Rank
from shardgate_compat.observe.draws import Draws
from shardgate_compat.observe.events import Backward, Batch, Epoch
from shardgate_compat.observe.loaders import MAX_BATCHES
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent

_SPLIT = "Give the loader a DistributedSampler, or split an iterable data set or your own batches by rank."
#: How unlikely it must be that ranks which draw their samples at random repeat each other as was seen.
_BY_CHANCE = 1e-6


def check(case: Case) -> Iterator[Verdict]:
    if verdict := _stages_apart(case):
        yield verdict
    ranks = [case.run.ranks[number] for number in case.run.loaders]
    epochs = _first_epochs(ranks)
    if len(case.run.ranks) == 1 and not epochs:
        raise NotApplicable("There is one rank, and no DataLoader.")
    if not (passes := ranks[0].of(Backward)):
        raise Unchecked("No backward pass reached a parameter.")
    place = epochs[0].place if epochs else passes[0].place
    if epochs and epochs[0].workers > 1:
        batches = [batch.digest for batch in ranks[0].of(Batch) if batch.epoch == epochs[0].number]
        if len(batches) > 1 and all(batches) and all(map(str.__eq__, batches[::2], batches[1::2])):
            reason = "The loader's workers give the same batches, so each is trained twice."
            fix = "Split the data set, and seed its random numbers, by torch.utils.data.get_worker_info()."
            yield fault(reason, "workers", fix, place)
    inputs = [[backward.inputs for backward in rank.of(Backward)] for rank in ranks]
    one_dataset = len(epochs) == len(ranks) and len({(epoch.size, epoch.content) for epoch in epochs}) == 1
    # A generator's first input is noise, which ranks may share although they load other samples.
    loaded = [[batch.digest for batch in rank.of(Batch)] for rank in ranks]
    load_apart = all(loaded[0]) and loaded[0] not in loaded[1:]
    if all(inputs[0]) and inputs[0] in inputs[1:] and not (load_apart and _draws_inputs(ranks[0])):
        yield fault("The ranks train on the same samples, so all but one add nothing.", "same", _SPLIT, place)
    elif one_dataset and all(epoch.order and epoch.exhaustive for epoch in epochs):
        yield from _coverage(epochs)
    elif share := _overlap(ranks):
        reason = f"The ranks repeat each other's samples, {percent(share)} of them, while new ones are left."
        fix = "Give each rank a part of its own, and advance through the data by the batches of all ranks."
        yield fault(reason, "overlap", fix, place)
    elif len(ranks) > 1 and not any(inputs[0]):
        raise Unchecked(
            "The ranks' samples cannot be compared: the model is given no tensor, and no DataLoader gives "
            "indices. Pass the model its batch as tensors."
        )
    yield Verdict("pass")


def _draws_inputs(rank: Rank) -> bool:
    return any(event.draws for event in rank.of(Draws))


def _first_epochs(ranks: list[Rank]) -> list[Epoch]:
    return [epoch for rank in ranks for epoch in trained_epochs(rank)[:1]]


def _overlap(ranks: list[Rank]) -> float:
    """The share of rows that a rank trains after another has, by their content. 0 if chance explains it.

    A second epoch repeats rows only once no new ones come, and random draws repeat a rank's own rows too.
    """
    # Several losses may be computed from one batch.
    batches = []
    for rank in ranks:
        batches.append([rows for rows, _ in groupby(backward.rows for backward in rank.of(Backward))])
    in_order: list[tuple[int, str]] = []
    for turn in zip(*batches, strict=False):
        for number, rows in enumerate(turn):
            in_order += [(number, row) for row in rows]
    seen: dict[str, set[int]] = {}
    repeats = too_soon = total = 0
    for number, row in in_order:
        total += 1
        if row not in seen:
            too_soon = repeats
        elif number in seen[row]:
            break
        else:
            repeats += 1
        seen.setdefault(row, set()).add(number)
    return repeats / total if (1 - 1 / len(ranks)) ** too_soon < _BY_CHANCE else 0.0


def _stages_apart(case: Case) -> Verdict | None:
    for dimension in case.run.dimensions:
        if dimension.kind != "pipeline":
            continue
        epochs = _first_epochs([case.run.ranks[number] for number in dimension.ranks])
        is_one_dataset = len({epoch.content for epoch in epochs}) == 1
        if is_one_dataset and any(epoch.order != epochs[0].order for epoch in epochs):
            reason = (
                "The pipeline's stages load different samples, so the labels are not those of the inputs."
            )
            fix = "Pick the samples by the rank in the data-parallel group, and with one seed for all stages."
            return fault(reason, "unshared-batch", fix, epochs[0].place)
    return None


def _coverage(epochs: list[Epoch]) -> Iterator[Verdict]:
    rows = [row for epoch in epochs for row in rows_of(epoch)]
    size, place = epochs[0].size or 0, epochs[0].place
    # To give each rank as many batches, a sampler may repeat or drop up to one batch a rank.
    slack = sum(len((epoch.order or [[]])[0]) for epoch in epochs)
    repeated, missed = len(rows) - len(set(rows)), size - len(set(rows))
    if any(len(epoch.order or ()) >= MAX_BATCHES for epoch in epochs):
        size, missed = len(rows), 0
        yield Verdict("pass", notes=(f"Only an epoch's first {MAX_BATCHES:,} batches were compared.",))
    if repeated >= slack or (repeated and missed):
        reason = f"An epoch of {size} samples trains {repeated} of them more than once"
        fix = (
            _SPLIT if len(rows) > size + slack else "Give the samplers of all ranks the same seed and epoch."
        )
        yield fault(f"{reason}, and {missed} not at all." if missed else f"{reason}.", "repeated", fix, place)
    if size - len(rows) >= slack:
        fix = "Split the data once: a framework that splits it needs no DistributedSampler."
        yield fault(f"An epoch of {size} samples leaves out {missed} of them.", "missed", fix, place)
