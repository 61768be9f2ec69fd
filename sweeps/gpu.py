"""What a machine with one GPU or more can show: healthy jobs pass on it, and faults are caught.

python -m sweeps.gpu [PART|PART]
"""

import argparse
import concurrent.futures as futures
import functools
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shardgate_compat.worker.kernels import PrivateKernels
from shardgate_compat.worker.preload import cell_environment
from tests.compat.command.mistakes import MISTAKES
from tests.compat.command.running import PRELOAD, TWO, alarms, check_command

ZERO = "examples/ds_config.json --via deepspeed,trainer --set zero_optimization.stage="
#: The arguments of `shardgate check`, and the checks that must find a fault: see docs/faults.md.
CONFIGS = {
    f"{ZERO}3": set(),
    f"{ZERO}2 --precision fp16": set(),
    f"{ZERO}1 --precision bf16 --world 1": set(),
    f"{ZERO}0 --precision bf16": set(),
    f"{ZERO}2 --set zero_optimization.offload_optimizer.device=cpu --only gradients,optimizer": set(),
    "examples/accelerate_fsdp2.yaml --world 1,2": set(),
    "examples/accelerate_fsdp2.yaml --set fsdp_config.fsdp_offload_params=true --world 1,2": set(),
    "examples/ds_config.json --via reference --world 1": set(),
    "--via ddp,fsdp2 --precision fp16 --world 1,4": set(),
    "--via accelerate,trainer --precision bf16 --model llama": set(),
    "--via trainer --model llama --set trainer.tf32=true --only gradients,loss,resume": set(),
    "--via trainer --model BertForMaskedLM --only gradients": {"gradients"},
    "-- torchrun --nproc-per-node 8 examples/train.py": set(),
}
COMMANDS = [
    *(f"python loop.py --precision {it}" for it in ("float32", "float16")),
    *(f"{TWO} loop.py --wrap {it}" for it in ("ddp --loss noisy", "fsdp1", "fsdp2 --precision bfloat16")),
    *(f"{TWO} {it}" for it in ("accelerated.py 2 fp16", "engine.py deepspeed 3 bf16", "pieces.py")),
    "torchrun --nproc-per-node 1 engine.py shardgate_engine 3 fp16",
    *(f"python lit.py {it}" for it in ("trainer 2 bf16-mixed", "fabric 1 32-true")),
    *(f"python tuned.py {it}" for it in ("trainer --tf32 --saves epoch", "dpo --bf16", "grpo")),
    *(f"{TWO} tuned.py sft {it}" for it in ("--lora --saves epoch", "--stage 3 --bf16", "--experts")),
    *(f"{TWO} meshed.py {it}" for it in ("--tp 2 --sequence", "--replicas 2")),
    f"{TWO} planned.py transformers tp=2",
]


def config(arguments):
    command = [sys.executable, "-m", "shardgate_matrix", "check", "--device", "cuda", "--json", "-"]
    done = subprocess.run([*command, *shlex.split(arguments)], capture_output=True, text=True)
    if not done.stdout:
        return done.stderr
    wrong = {
        each["reason"]: f"{each['subject']} on {each['world']}, {each['check']}: {each['status']}: "
        f"{each['reason']}\n{each['stacks']}"
        for each in json.loads(done.stdout)["results"]
        if each["status"] != ("fault" if each["check"] in CONFIGS[arguments] else "pass")
    }
    return "\n".join(wrong.values())


@functools.cache
def launcher():
    os.environ.update(cell_environment("cuda"))
    return PrivateKernels(preload=[name for name in PRELOAD if "early" not in name])


def healthy(command):
    with tempfile.TemporaryDirectory() as folder:
        found = alarms(check_command(launcher(), Path(folder), command, device="cuda"))
    return "\n".join(f"{check} {alarm}" for alarm, check in {a: c for c, a in found.items()}.items())


def mistake(name):
    it = MISTAKES[name]
    options = {"only": [it.check], "edits": it.edits, "resume": it.resume, "device": "cuda"}
    with tempfile.TemporaryDirectory() as folder:
        return it.missed(Path(folder), check_command(launcher(), Path(folder), it.command, **options))


def timed(kind, name):
    started = time.monotonic()
    return kind(name), time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="?", default="", help="run only the cases with one of these in them")
    parts = parser.parse_args().parts.split("|")
    # Pipelines and context parallelism send tensors from rank to rank, which needs a GPU for each.
    seeded = [name for name, it in MISTAKES.items() if not {"--pp", "--cp"} & set(it.command.split())]
    cases = [
        (kind, name)
        for kind, names in ((config, CONFIGS), (healthy, COMMANDS), (mistake, seeded))
        for name in names
        if any(part in f"{kind.__name__} {name}" for part in parts)
    ]
    wrong = 0
    with futures.ProcessPoolExecutor(
        max(1, os.cpu_count() // 2), multiprocessing.get_context("spawn")
    ) as pool:
        running = {pool.submit(timed, *case): case for case in cases}
        for done in futures.as_completed(running):
            (kind, name), (trouble, seconds) = running[done], done.result()
            wrong += bool(trouble)
            line = f"{'WRONG' if trouble else 'right'} {seconds:3.0f} s  {kind.__name__} {name}"
            print(f"{line}\n{trouble}".strip(), flush=True)
    print(f"{len(cases) - wrong} of {len(cases)} are right.")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
