"""Looks for false alarms in commands: healthy scripts across loops, losses, precisions and ranks must pass.

python -m sweeps.commands [PART OF A COMMAND]
"""

import itertools
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from shardgate_compat.worker.kernels import PrivateKernels
from shardgate_compat.worker.preload import cell_environment, lazy_modules
from tests.compat.command.running import PRELOAD, TWO, alarms, check_command


def commands():
    draw, one = random.Random(0), "python"
    loops = itertools.product(
        [
            f"{one} loop.py",
            *(f"{TWO} loop.py --wrap {wrap}" for wrap in ("ddp", "fsdp1", "fsdp2", "by-hand")),
        ],
        ["float32", "bfloat16", "float16"],
        ["tokens", "squares", "penalty", "noisy", "contrastive"],
    )
    # FSDP1 needs a scaler of its own, which the script lacks.
    for start, precision, loss in draw.sample(
        [each for each in loops if "fsdp1" not in each[0] or each[1] != "float16"], 52
    ):
        optimizer = draw.choice(["AdamW", "SGD", "RMSprop", "Adagrad", "NAdam"])
        rest = (
            f"--optimizer {optimizer} --accumulate "
            f"{draw.choice([1, 2, 3])}{' --no-loader' * (draw.random() < 0.2)}"
        )
        yield f"{start} --precision {precision} --loss {loss} {rest}"
    for start, accumulate, precision in [
        (one, 1, "no"),
        (one, 4, "bf16"),
        (TWO, 2, "no"),
        (TWO, 3, "bf16"),
        (TWO, 1, "fp16"),
    ]:
        yield f"{start} accelerated.py {accumulate} {precision}"
    for engine, stage in itertools.product(["deepspeed", "shardgate_engine"], range(4)):
        # DeepSpeed's stage 0 in fp16 really is wrong: see docs/faults.md.
        for precision in ["fp32", "bf16" if stage in (0, 3) else "fp16"]:
            yield f"{TWO} engine.py {engine} {stage} {precision}"
    for kind, devices, precision in itertools.product(
        ["trainer", "fabric"], [1, 8], ["32-true", "bf16-mixed"]
    ):
        yield f"{one} lit.py {kind} {devices} {precision}"
    yield f"{one} gan.py"
    for job in ("trainer --saves epoch", "packed", "sft --lora", "dpo", "kto", "reward", "grpo", "rloo"):
        yield f"{TWO} tuned.py {job}"
        yield f"{one} tuned.py {job} --bf16"
    for job in ("sft --experts", "sft --stage 3 --saves epoch", "trainer --stage 2 --bf16", "dpo --lora"):
        yield f"{TWO} tuned.py {job}"
    for ranks, options in [
        *((2, f"meshed.py --{it}") for it in ("tp 2 --sequence", "tp 2 --bf16", "cp 2", "pp 2")),
        *((2, f"meshed.py --pp 2 --schedule {it}") for it in ("GPipe", "InterleavedZeroBubble")),
        *((4, f"meshed.py --{it}") for it in ("replicas 2", "tp 2", "pp 2", "cp 2 --tp 2")),
        (8, "meshed.py --pp 2 --tp 2"),
        *((2, f"planned.py transformers {it}") for it in ("tp=2", "tp=2 ep=2")),
        *((2, f"planned.py accelerate {it}") for it in ("tp=2", "cp=2")),
        (4, "planned.py accelerate dp_replicate=2 dp_shard=2"),
        *((2, f"planned.py {it}") for it in ("autotp stage=2", "ulysses stage=3")),
        (2, "experts.py 1"),
    ]:
        yield f"torchrun --nproc-per-node {ranks} {options}"


def main(wanted: str = "") -> int:
    os.environ.update(cell_environment("cpu"))
    statuses, warnings, runs = Counter(), Counter(), 0
    with PrivateKernels(preload=[*PRELOAD, *lazy_modules(["torch", "deepspeed"])]) as launcher:
        for command in (each for each in commands() if any(part in each for part in wanted.split("|"))):
            started, runs = time.monotonic(), runs + 1
            with tempfile.TemporaryDirectory() as folder:
                results = check_command(launcher, Path(folder), command)
            statuses.update(result.status for result in results.values())
            found = [f"{result.check} ({result.cause})" for result in results.values() if result.impact]
            warnings.update(found)
            print(f"{time.monotonic() - started:4.1f} s  {command}  {' '.join(found)}", flush=True)
            for alarm, check in {alarm: check for check, alarm in alarms(results).items()}.items():
                print(f"  ALARM {check} {alarm}", flush=True)
    print(f"{runs} runs, {statuses.total()} results: {dict(statuses)}. Warnings: {dict(warnings)}")
    return int(set(statuses) != {"pass"})


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
