"""Data-parallel ranks, loader workers and epochs do not repeat each other's noise or augmentation.

Dropout's masks are not compared between ranks: nearly every job that sets one seed shares them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations

from shardgate_compat.checks.command.case import Case, NotApplicable
from shardgate_compat.checks.command.epochs import trained_epochs
from shardgate_compat.checks.command.verdicts import warning
from shardgate_compat.command.recording import Rank, Recording
from shardgate_compat.observe.draws import Draw, Draws, GpuSeed, Stream
from shardgate_compat.observe.events import Backward, Step
from shardgate_compat.protocol.verdict import Verdict

_BY_RANK = "Once the model is built, seed each rank with the seed plus its data-parallel rank."
_BY_WORKER = (
    "Seed it in worker_init_fn from torch.initial_seed(), which differs by worker and by epoch, and do not "
    "set one fixed seed for each epoch."
)


def check(case: Case) -> Iterator[Verdict]:
    run = case.run
    noise = [_noise(run.ranks[number]) for number in run.loaders]
    streams = [
        stream
        for stream in run.of(Stream)
        if stream.rank in run.loaders
        and any(stream.dataset == seen.dataset for seen in run.ranks[stream.rank].of(Draws))
    ]
    dropout = _by_step(run.ranks[0])
    if not (noise[0] or streams or dropout):
        raise NotApplicable("Neither the training loop nor its DataLoader was seen to draw random numbers.")
    yield from _between_ranks(run, noise)
    states = {place: [(step, draw.state) for step, draw in draws] for place, draws in noise[0].items()}
    for place, drawn in (dropout | states).items():
        yield from _between_steps(place, drawn)
    yield from _in_loaders(run, streams)
    yield Verdict("pass")


def _noise(rank: Rank) -> dict[str, list[tuple[int, Draw]]]:
    """By line, with the step: what most passes draw for each of their samples."""
    weights = {weight.shape for model in rank.models for weight in model.start.values()}
    found: dict[str, list[tuple[int, Draw]]] = {}
    steps = 0
    for event in rank.events:
        if isinstance(event, Step):
            steps += 1
        elif isinstance(event, Draws):
            for draw in event.draws:
                # Ranks must agree on a coin, and on noise for the weights.
                if math.prod(draw.shape) > 1 and draw.shape not in weights:
                    found.setdefault(draw.place, []).append((steps, draw))
    return {place: draws for place, draws in found.items() if len(draws) > max(1, len(rank.of(Backward)) / 4)}


def _by_step(rank: Rank) -> dict[str, list[tuple[int, str]]]:
    """By the line of backward: torch's state after each pass in which the model drew."""
    found: dict[str, list[tuple[int, str]]] = {}
    seen: set[int] = set()
    for number, window in enumerate(rank.windows):
        # Two optimizers may step on one pass.
        if window.passes and (last := window.passes[-1]).draws and id(last) not in seen:
            seen.add(id(last))
            found.setdefault(last.place, []).append((number, last.random))
    return found


def _between_ranks(run: Recording, noise: list[dict[str, list[tuple[int, Draw]]]]) -> Iterator[Verdict]:
    # On the CPU one generator stands in for two, of which the script may have seeded only the GPU's by rank.
    gpus_differ = len({seed for rank in run.ranks for seed in rank.of(GpuSeed)[-1:]}) > 1
    for own, other in combinations(noise, 2):
        for place, draws in own.items():
            same = [mine for mine, theirs in zip(draws, other.get(place, ()), strict=False) if mine == theirs]
            if len(same) > len(draws) / 2 and not (gpus_differ and draws[0][1].by_default_generator):
                reason = "The ranks draw the same noise for their samples, so more ranks add no new draws."
                yield warning(reason, "ranks", _BY_RANK, place)


def _between_steps(place: str, drawn: list[tuple[int, str]]) -> Iterator[Verdict]:
    first: dict[str, int] = {}
    for step, state in drawn:
        if first.setdefault(state, step) != step:
            reason = f"Step {step + 1} draws the same random numbers as step {first[state] + 1}."
            fix = "Seed once, and not for each step or epoch. Give an evaluation a generator of its own."
            yield warning(reason, "steps", fix, place)


def _in_loaders(run: Recording, streams: list[Stream]) -> Iterator[Verdict]:
    place = next((epoch.place for epoch in trained_epochs(run.ranks[0])), "")
    alike: dict[tuple[str, str], list[Stream]] = {}
    for stream in streams:
        alike.setdefault((stream.generator, stream.state), []).append(stream)
    for (generator, _), group in alike.items():
        workers = {(stream.rank, stream.worker) for stream in group}
        ranks = {rank for rank, _ in workers}
        if len(ranks) > 1 and group[0].augments:
            reason = f"The ranks augment their samples with the same random numbers, from {generator}."
            yield warning(reason, "ranks", _BY_RANK, place)
        if len(workers) > len(ranks):
            reason = f"The loader's workers draw the same random numbers, from {generator}."
            yield warning(reason, "workers", _BY_WORKER, place)
        if len(group) > len(workers):
            reason = f"Each epoch loads its samples with the same random numbers, from {generator}."
            yield warning(reason, "epochs", _BY_WORKER, place)
