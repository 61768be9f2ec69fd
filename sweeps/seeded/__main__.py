"""Runs the checks on each seeded fault until one catches it. Exits 1 if any fault is missed.

python -m sweeps.seeded [FAULT ...] [--only CHECK,..]
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from shardgate_compat.protocol import Job, Plan
from shardgate_compat.protocol.catalog import LIBRARIES
from shardgate_compat.ranks import Launcher
from shardgate_compat.worker.main import import_libraries, prepare_environment
from shardgate_matrix.check.options import Options
from shardgate_matrix.check.plan import make_plan
from shardgate_matrix.check.request import make_request

from .catchers import CATCHERS


def job_of(fault, only: list[str]) -> Job:
    """What ``shardgate check CONFIG --only all`` plans for the fault's setup, its known catcher first."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "ds_config.json")
        config.write_text(json.dumps(fault.config), encoding="utf-8")
        options = Options(
            config if fault.config else None,
            via=(fault.subject,),
            models=(fault.model,),
            worlds=(str(fault.world),),
            only=("all",),
            accumulate=fault.accumulate,
        )
        (job,) = make_plan(make_request(options), LIBRARIES).plan.jobs
    first = [check for check in job.checks if fault.name in CATCHERS.get(check, ())]
    rest = [check for check in job.checks if check not in first and (check in only or not only)]
    return replace(job, checks=(*first, *rest))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help="by default, all")
    parser.add_argument("--only", default="", help="the checks to try if a fault's known catcher misses it")
    parser.add_argument("--deadline", type=float, default=60, help="seconds until a launch counts as a hang")
    arguments = parser.parse_args()
    prepare_environment("cpu")  # before the faults import torch
    from .judging import Judge
    from .table import FAULTS

    known = {fault.name: fault for fault in FAULTS}
    if unknown := [name for name in arguments.faults if name not in known]:
        parser.error(f"no such fault: {', '.join(unknown)}")
    faults = [known[name] for name in arguments.faults or known]
    jobs = [job_of(fault, arguments.only.replace(",", " ").split()) for fault in faults]
    _, obstacles, modules = import_libraries(Plan(tuple(jobs)))
    if obstacles:
        sys.exit(next(iter(obstacles.values())).reason)
    caught = 0
    with Launcher.from_this_process(modules) as launcher:
        judge = Judge(launcher, arguments.deadline)
        for fault, job in zip(faults, jobs, strict=True):
            outcome = judge.outcome(fault, job)
            caught += outcome.catch is not None
            check, sentence = (outcome.catch.check, outcome.catch.reason) if outcome.catch else ("MISSED", "")
            row = f"{fault.name:44} {check:18} {sentence}"
            print(row, *(f"    not counted: {doubt}" for doubt in outcome.doubts), sep="\n", flush=True)
    print(f"{caught} of {len(faults)} seeded faults were caught.")
    return int(caught < len(faults))


if __name__ == "__main__":
    sys.exit(main())
