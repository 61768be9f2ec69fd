"""Stops `matrix run` at random moments, and looks for a process, a held lock or damaged evidence.

python sweeps/interrupts.py [RUNS]. Each run builds a new cell beside the local torch, and trains in it.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from shardgate_matrix.matrix.evidence import read_folder

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)
MARK = "SHARDGATE_INTERRUPTED"
#: How long the helpers of a killed run may take to notice.
GRACE = 10


def start(folder: Path, number: int) -> subprocess.Popen:
    """`number` picks a small package of its own, so that the cell is a new one."""
    lines = ["[tool.shardgate]", 'via = "reference"', 'only = "gradients"', f"seed = {number}"]
    lines += [f'with = ["six==1.{10 + number % 8}.0", "idna==3.{number // 8 % 10 + 1}"]']
    lines += ["[tool.shardgate.packages]", 'torch = "2.13.0"']
    (folder / "pyproject.toml").write_text("\n".join(lines))
    variables = {MARK: str(folder), "SHARDGATE_CACHE": str(folder / "cache")}
    return subprocess.Popen(
        [sys.executable, "-m", "shardgate_matrix", "matrix", "run"],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: [signal.signal(each, signal.SIG_DFL) for each in SIGNALS[:-1]],
    )


def survivors(folder: Path) -> list[psutil.Process]:
    return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(MARK) == str(folder)]


def leftovers(folder: Path) -> Iterator[str]:
    end = time.monotonic() + GRACE
    while (alive := survivors(folder)) and time.monotonic() < end:
        time.sleep(0.05)
    yield from (f"process {each.pid} is alive" for each in alive)
    for file in folder.rglob("*.lock"):
        try:
            with FileLock(file, timeout=0):
                pass
        except Timeout:
            yield f"{file} is held"
    yield from read_folder(folder / ".shardgate" / "evidence").unreadable.values()


def whole_run(folder: Path, number: int) -> float:
    began, run = time.monotonic(), start(folder, number)
    output = run.communicate()[0]
    if run.returncode:
        sys.exit(f"A run that was left alone exits with {run.returncode}:\n{output}")
    return time.monotonic() - began


def main(runs: int) -> int:
    draw, problems, stopped, number = random.Random(0), [], 0, 1
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        whole_run(folder, 0)
        seconds = whole_run(folder, 1)
        while stopped < runs:
            number += 1
            run, moment, how = start(folder, number), draw.uniform(0, seconds), draw.choice(SIGNALS)
            time.sleep(moment)
            if run.poll() is None:
                stopped += 1
                # A terminal signals the whole group, and a supervisor the one process.
                draw.choice([os.kill, os.killpg])(run.pid, how)
            output = run.communicate(timeout=60)[0]
            found = [*leftovers(folder), *([output] if "Traceback" in output and moment > 0.5 else [])]
            problems += (f"{how.name} after {moment:.2f} s: {each}" for each in found)
            if stopped % 10 == 0:
                whole_run(folder, number)  # It must be able to go on from what was left.
    print(*problems, f"{stopped} runs of {seconds:.1f} s interrupted: {len(problems)} problems", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 50))
