"""What a two-rank test costs under the plugin and under torch's MultiProcessTestCase, and what the plugin
costs a run that does not use it. Each figure is a whole `pytest` command, imports included.

    ./run nox -s benchmark_plugin [-- --tests 50]

Exits with 1 if the plugin is less than 20 times faster.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

GOAL = 20

BODY = """
import torch
import torch.distributed as dist

def body(number):
    total = torch.tensor([dist.get_rank() + number])
    dist.all_reduce(total)
    assert total.item() == 2 * number + 1
"""

OURS = "import pytest\npytestmark = pytest.mark.ranks(2)\n"
OUR_TEST = "def test_{0}(): body({0})\n"

THEIRS = """
from torch.testing._internal.common_distributed import MultiProcessTestCase

class TestRanks(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def joined(self, number):
        store = dist.FileStore(self.file_name, 2)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
        body(number)
        dist.destroy_process_group()

"""
THEIR_TEST = "    def test_{0}(self): self.joined({0})\n"


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float  # of pytest and every process under it


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_pytest(file: Path, tests: int, *options: str) -> Cost:
    command = [sys.executable, "-m", "pytest", "-q", file.name, *options]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    wall, cpu = time.perf_counter(), cpu_seconds()
    process = subprocess.run(command, cwd=file.parent, env=env, capture_output=True, text=True)
    if process.returncode or f"{tests} passed" not in process.stdout:
        sys.exit(process.stdout + process.stderr)
    return Cost(time.perf_counter() - wall, cpu_seconds() - cpu)


def write(file: Path, head: str, test: str, tests: int) -> Path:
    file.write_text(head + "".join(test.format(number) for number in range(tests)))
    return file


def compare_launchers(folder: Path, tests: int) -> float:
    our_file = write(folder / "test_ours.py", BODY + OURS, OUR_TEST, tests)
    their_file = write(folder / "test_theirs.py", BODY + THEIRS, THEIR_TEST, tests)
    before = run_pytest(our_file, tests)
    theirs = run_pytest(their_file, tests, "-p", "no:shardgate")
    after = run_pytest(our_file, tests)
    print(f"Seconds for one two-rank test, over {tests} tests")
    for name, cost in (
        ("shardgate, before", before),
        ("MultiProcessTestCase", theirs),
        ("shardgate, after", after),
    ):
        print(f"  {name:22} wall {cost.wall / tests:6.3f}   CPU {cost.cpu / tests:6.3f}")
    wall, cpu = theirs.wall / max(before.wall, after.wall), theirs.cpu / max(before.cpu, after.cpu)
    print(f"  against the slower of our two runs: wall {wall:.1f} times, CPU {cpu:.1f} times", flush=True)
    return wall


def compare_idle(folder: Path, tests: int = 200, rounds: int = 15) -> None:
    file = write(folder / "test_plain.py", "", "def test_{0}(): pass\n", tests)
    pairs = [(run_pytest(file, tests), run_pytest(file, tests, "-p", "no:shardgate")) for _ in range(rounds)]
    # The least, because one run differs from the next by far more than the plugin costs.
    loaded, blocked = (min(cost.cpu for cost in side) for side in zip(*pairs, strict=True))
    print(f"CPU seconds for {tests} empty, unmarked tests, least of {rounds} alternating runs")
    print(f"  with the plugin {loaded:.3f}, without {blocked:.3f}: {loaded / blocked:.2f} times")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=50)
    tests = parser.parse_args().tests
    with tempfile.TemporaryDirectory() as folder:
        ratio = compare_launchers(Path(folder), tests)
        compare_idle(Path(folder))
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[1]:.1f} over the last five minutes")
    return 0 if ratio >= GOAL else 1


if __name__ == "__main__":
    sys.exit(main())
