"""``python -m shardgate_compat.hunt.worker PLAN ANSWERS``: runs examples in a cell until it is stopped.

PLAN says what to import. Examples come through the named pipe `ORDERS` beside it. ANSWERS gains a
`Ready` line, then an `Answer` line for each example, or a line with ``refused`` for bad input.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from shardgate_compat.hunt.messages import ORDERS, Answer, Example, Ready
from shardgate_compat.protocol import BadInput, Plan, from_data, to_data
from shardgate_compat.worker.kernels import PrivateKernels
from shardgate_compat.worker.main import import_libraries


def serve(plan: Plan, orders: Path) -> Iterator[Ready | Answer]:
    started, obstacles, modules = import_libraries(plan)
    from shardgate_compat.checks.bench import label
    from shardgate_compat.hunt.examples import run_example
    from shardgate_compat.hunt.jobs import run_job
    from shardgate_compat.models import load_specimen
    from shardgate_compat.worker.jobs import missing_device

    sizes = tuple(
        ()
        if index in obstacles or job.command
        else tuple(load_specimen(job.model, job.seed, plan.directory).trainable_sizes())
        for index, job in enumerate(plan.jobs)
    )
    blocked = tuple(label(plan.jobs[i], plan.jobs[i].checks[0], verdict) for i, verdict in obstacles.items())
    with PrivateKernels.from_this_process(modules) as launcher, orders.open(encoding="utf-8") as lines:
        yield Ready(started, sizes, blocked)
        for line in lines:
            example = from_data(Example, json.loads(line))
            if verdict := missing_device(example.job, plan):
                yield Answer(label(example.job, example.job.checks[0], verdict))
            else:
                yield (run_job if example.job.command else run_example)(example, plan, launcher)


def main(plan_path: str, answers_path: str) -> None:
    plan = from_data(Plan, json.loads(Path(plan_path).read_text(encoding="utf-8")))
    with Path(answers_path).open("a", encoding="utf-8", buffering=1) as answers:
        try:
            for message in serve(plan, Path(plan_path).with_name(ORDERS)):
                answers.write(json.dumps(to_data(message)) + "\n")
        except BadInput as error:
            answers.write(json.dumps({"refused": str(error)}) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
