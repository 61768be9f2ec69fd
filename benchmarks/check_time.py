"""The time of one check on the reference engine and DeepSpeed, beside that of importing their libraries.

python benchmarks/check_time.py [ROUNDS]. Exits with 1 if the check takes more than twice as long.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

GOAL = 2
CONFIG = Path(__file__).resolve().parents[1] / "examples" / "ds_config.json"
COMMANDS = {
    "import": ["-c", "import torch, deepspeed"],
    "check": ["-m", "shardgate_matrix", "check", str(CONFIG), "--via", "reference,deepspeed"],
    "--help": ["-m", "shardgate_matrix", "--help"],
}


def seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    environment = {**os.environ, "DS_ACCELERATOR": "cpu"}
    subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def main(rounds: int) -> int:
    taken = [{name: seconds(arguments) for name, arguments in COMMANDS.items()} for _ in range(rounds)]
    medians = {name: statistics.median(each[name] for each in taken) for name in COMMANDS}
    for name, median in medians.items():
        print(f"{name:7} {median:5.2f} s, {median / medians['import']:.2f} times the import")
    return int(medians["check"] > GOAL * medians["import"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 5))
