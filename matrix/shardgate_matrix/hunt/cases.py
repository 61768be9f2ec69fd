"""Draws the cases of a space, with hypothesis."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from shardgate_compat import strategies
from shardgate_compat.hunt.settings import BUCKET, STAGE
from shardgate_compat.protocol.catalog import CHECKS, SUBJECTS
from shardgate_matrix.hunt.jobs import JobSpace
from shardgate_matrix.hunt.space import (
    CALLS,
    CLIPPING,
    MODEL,
    PATHS,
    PIPELINE,
    PRECISION,
    SHAPE,
    Case,
    Space,
    key_of,
)

#: Hypothesis draws near-copies in a row, so only some of each batch are taken.
_BATCH, _TAKEN = 100, 18
#: Ranks cost time, and most faults of reduction show on two.
_WORLDS = (2, 1, 2, 3, 2, 4, 2, 3)


def cases(space: Space, start: int) -> Iterator[Case]:
    """New cases, the same for the same `start`, until there are no more. The user's config comes first.

    With no config to stay near, the next is always on the path through the library that was tried least.
    """
    order = random.Random(start)
    if isinstance(space, JobSpace):
        yield from space.draw(order)
        return
    first = [case for case in map(space.tidy, _as_written(space)) if case is not None]
    yield from first
    seen = set(map(key_of, first))
    tried: Counter[object] = Counter()
    pool: list[Case] = []
    while True:
        drawn = map(space.tidy, _draw(_cases(space), order.getrandbits(64)))
        new = {key_of(case): case for case in drawn if case is not None and key_of(case) not in seen}
        seen.update(new)
        pool = [*order.sample(list(new.values()), len(new)), *pool][: 10 * _BATCH]
        if not pool:
            return
        for _ in range(min(_TAKEN, len(pool))):
            case = pool[0] if space.near else min(pool, key=lambda case: tried[_path(case)])
            pool.remove(case)
            tried[_path(case)] += 1
            yield case


def _path(case: Case) -> object:
    return *(case.get(knob) for knob in PATHS), case.get(CLIPPING) == "below"


def _as_written(space: Space) -> list[Case]:
    job = space.job
    case = {"world": job.world, "accumulate": job.setup.accumulate, "micro_batch": job.setup.micro_batch}
    models: list[Case] = [{MODEL: name} for name in space.models] or [{"model.depth": 1}]
    return [{**case, **model} for model in models] if space.near else []


def _draw(strategy: st.SearchStrategy[Case], start: int) -> list[Case]:
    """Hypothesis only draws. Its shrinker takes hundreds of runs, and here each run is a launch of ranks."""
    drawn: list[Case] = []

    @seed(start)
    @settings(
        max_examples=_BATCH,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def collect(case: Case) -> None:
        drawn.append(case)

    collect()
    return drawn


@st.composite
def _cases(draw: st.DrawFn, space: Space) -> Case:
    job, setup = space.job, space.job.setup
    can_pipe = CHECKS[PIPELINE].covers(job.subject)
    case: dict[str, Any] = {
        PIPELINE: can_pipe and draw(strategies.one_in(3)),
        CLIPPING: draw(st.sampled_from((None, "below", None, "below", "above"))),
        PRECISION: draw(strategies.varied(setup.precision, strategies.PRECISIONS, space.near)),
        "world": draw(st.sampled_from(space.worlds or _WORLDS)),
        "accumulate": draw(st.sampled_from((1, 2, 3, 4))),
        "micro_batch": draw(st.sampled_from((1, 2, 3))),
    }
    if space.models:
        case[MODEL] = draw(st.sampled_from(list(space.models)))
        sizes = space.models[case[MODEL]]
    else:
        shape = draw(strategies.models())
        case |= {SHAPE + name: value for name, value in shape.features().items()}
        sizes = shape.sizes
    if can_pipe:
        case[CALLS] = draw(st.sampled_from(("direct", "direct", "boundaries", "prescaled")))
    if space.on_deepspeed:
        precision = setup.precision if PRECISION in space.pinned else case[PRECISION]
        stages: tuple[int, ...] = strategies.STAGES[:2] if case[PIPELINE] else strategies.STAGES
        stages = (space.plainest(STAGE),) if STAGE in space.pinned else stages
        case |= draw(strategies.config_changes(setup.deepspeed, precision, sizes, space.near, stages))
    elif SUBJECTS[job.subject].takes_bucket and draw(st.booleans()):
        case[BUCKET] = draw(strategies.bucket_sizes(sizes))
    return case
