"""Looks for false alarms: healthy subjects across seeds, stages, precisions and 1 to 4 ranks must all pass.

python sweeps/healthy.py [RUNS]
"""

import random
import sys
from collections import Counter

from shardgate_compat.protocol import Job, Judged, Plan, Setup
from shardgate_compat.worker.main import run_plan

CHECKS = ("gradients", "loss", "clipping", "optimizer", "lr", "agreement", "ownership")
SUBJECTS = {"reference": 10, "deepspeed": 4, "ddp": 3, "accelerate": 1, "trainer": 1, "fsdp2": 1}
MODELS = {
    "miniature": 6,
    "mlp": 6,
    "idle-layer": 2,
    "llama": 1,
    "gpt2": 1,
    "BertForSequenceClassification": 1,
}


def healthy_job(seed: int) -> Job:
    draw = random.Random(seed)
    (subject,) = draw.choices(list(SUBJECTS), list(SUBJECTS.values()))
    (model,) = draw.choices(list(MODELS), list(MODELS.values()))
    stage, precision = draw.randrange(4), draw.choice(["fp32", "bf16", "fp16"])
    # The two combinations that really are wrong in the pinned releases: see docs/faults.md.
    if subject == "trainer" and model.startswith("Bert"):
        model = "llama"
    if subject == "deepspeed" and (stage, precision) == (0, "fp16"):
        stage = 1
    backend = {"reference": "deepspeed", "deepspeed": "deepspeed", "fsdp2": "fsdp"}.get(subject, "ddp")
    config = {"zero_optimization": {"stage": stage}} if backend == "deepspeed" else {}
    setup = Setup(backend, precision, draw.choice([1, 1, 2, 3]), draw.choice([1, 2, 3]), config)
    return Job(subject, model, 1 + seed % 4, CHECKS, setup, seed=seed)


def main(runs: int) -> int:
    jobs = tuple(map(healthy_job, range(runs)))
    statuses: Counter[str] = Counter()
    closest: dict[tuple[str, str], float] = {}
    for event in run_plan(Plan(jobs)):
        if not isinstance(event, Judged):
            continue
        result = event.result
        statuses[result.status] += 1
        if result.status != "pass":
            print(
                f"{result.status}: {result.check} ({result.variant}) in {jobs[event.job]}\n  {result.reason}",
                flush=True,
            )
        elif result.tolerance and result.error is not None:
            key = (result.check, result.precision)
            closest[key] = max(closest.get(key, 0.0), result.error / result.tolerance)
    for (check, precision), share in sorted(closest.items()):
        print(f"{check:10} {precision}: the largest error is {share:.2f} of its tolerance")
    print(f"{runs} runs, {statuses.total()} results: {dict(statuses)}")
    return int(set(statuses) != {"pass"})


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 200))
