"""Stops runs at random moments, and looks for a process, a held lock, a changed file or damaged evidence.

python sweeps/interrupts.py [RUNS]. RUNS checks of a command are stopped, and as many of `matrix run`.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from shardgate_matrix.matrix.evidence import read_folder

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)
MARK = "SHARDGATE_INTERRUPTED"
#: How long the helpers of a killed run may take to notice.
GRACE = 10
SCRIPT = Path(__file__).parents[1] / "examples" / "train.py"


def command(folder: Path, number: int) -> str:
    """A job on two ranks, which would overwrite a file of the user's."""
    if not number:
        (folder / "train.py").write_text(SCRIPT.read_text())
        (folder / "model.pt").write_text("kept")
    return f"check --seed {number} -- python train.py --output model.pt"


def matrix(folder: Path, number: int) -> str:
    """`number` picks a small package of its own, so that a new cell is built beside the local torch."""
    lines = ["[tool.shardgate]", 'via = "reference"', 'only = "gradients"', f"seed = {number}"]
    lines += [f'with = ["six==1.{10 + number % 8}.0", "idna==3.{number // 8 % 10 + 1}"]']
    lines += ["[tool.shardgate.packages]", 'torch = "2.13.0"']
    (folder / "pyproject.toml").write_text("\n".join(lines))
    return "matrix run"


def start(folder: Path, words: str) -> subprocess.Popen:
    variables = {MARK: str(folder), "SHARDGATE_CACHE": str(folder / "cache")}
    return subprocess.Popen(
        [sys.executable, "-m", "shardgate_matrix", *words.split()],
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


def users_files(folder: Path) -> dict[str, bytes | bool]:
    ours = ("cache", ".shardgate", "pyproject.toml")
    return {
        each.name: each.is_dir() or each.read_bytes() for each in folder.iterdir() if each.name not in ours
    }


def whole_run(folder: Path, words: str) -> float:
    began, run = time.monotonic(), start(folder, words)
    output = run.communicate()[0]
    if run.returncode:
        sys.exit(f"A run that was left alone exits with {run.returncode}:\n{output}")
    return time.monotonic() - began


def interrupt(job: Callable[[Path, int], str], runs: int) -> bool:
    draw, problems, stopped, number = random.Random(0), [], 0, 1
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words, before = job(folder, 0), users_files(folder)
        whole_run(folder, words)
        seconds = whole_run(folder, job(folder, 1))
        while stopped < runs:
            number += 1
            words = job(folder, number)
            run, moment, how = start(folder, words), draw.uniform(0, seconds), draw.choice(SIGNALS)
            time.sleep(moment)
            if run.poll() is None:
                stopped += 1
                # A terminal signals the whole group, and a supervisor the one process.
                draw.choice([os.kill, os.killpg])(run.pid, how)
            output = run.communicate(timeout=60)[0]
            found = [*leftovers(folder), *([output] if "Traceback" in output and moment > 0.5 else [])]
            found += ["a file of the user's changed"] * (users_files(folder) != before)
            problems += (f"{how.name} after {moment:.2f} s: {each}" for each in found)
            if stopped % 10 == 0:
                whole_run(folder, words)  # It must be able to go on from what was left.
    print(
        *problems,
        f"{job.__name__}: {stopped} runs of {seconds:.1f} s interrupted: {len(problems)} problems",
        sep="\n",
    )
    return bool(problems)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 50
    sys.exit(max(interrupt(job, count) for job in (command, matrix)))
