"""The time of one check, beside that of its imports, with the usual fine-tuning packages installed.

python benchmarks/check_time.py [ROUNDS]. Exits with 1 if a check takes more than GOAL times as long.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

GOAL = 2.5
CONFIG = Path(__file__).resolve().parents[1] / "examples" / "ds_config.json"
#: Libraries import these when they find them, and so they bear on the time even where no check uses them.
USUAL = ("datasets", "lightning", "pandas", "peft", "sklearn", "trl", "wandb")
#: The imports that each set of subjects needs.
IMPORTS = {
    "reference,deepspeed": "import torch, deepspeed",
    "trainer": "import torch, deepspeed; from transformers import Trainer",
}


def seconds(rounds: int, *commands: list[str]) -> list[float]:
    """Each command's median. They take turns, so that a change of load falls on all."""

    def once(arguments: list[str]) -> float:
        start = time.perf_counter()
        environment = {**os.environ, "DS_ACCELERATOR": "cpu"}
        subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
        return time.perf_counter() - start

    taken = [[once(command) for command in commands] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*taken, strict=True)]


def main(rounds: int) -> int:
    if missing := [name for name in USUAL if not importlib.util.find_spec(name)]:
        sys.exit(f"Not installed: {', '.join(missing)}. Install the dependency group `jobs`.")
    shardgate, ratios = ["-m", "shardgate_matrix"], []
    print(f"--help: {seconds(rounds, [*shardgate, '--help'])[0]:.2f} s")
    for via, imports in IMPORTS.items():
        bare, check = seconds(rounds, ["-c", imports], [*shardgate, "check", str(CONFIG), "--via", via])
        ratios.append(check / bare)
        print(f"--via {via}: {check:.2f} s, {check / bare:.2f} times the imports ({bare:.2f} s)")
    return int(max(ratios) > GOAL)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 5))
