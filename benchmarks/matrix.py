"""What a cell costs under `shardgate matrix run`, and under plain tox with pip and torchrun.

    ./run nox -s benchmark_matrix

Both run the same checks on the versions that are installed here, and must give the same verdicts. Both find
their packages on disk: pip has a folder of wheels and no index, and shardgate has built one other cell with
these releases. Exits with 1 if a new cell costs more than a fifth of tox's CPU time.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

GOAL = 5
ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / "examples" / "ds_config.json"
PINS = {
    name: version(name).partition("+")[0] for name in ("torch", "transformers", "accelerate", "deepspeed")
}
REQUIREMENTS = [f"{name}=={pin}" for name, pin in PINS.items()]

TOX = f"""
[testenv:cell]
package = skip
deps =
    {(chr(10) + "    ").join([*REQUIREMENTS, "shardgate"])}
set_env =
    PIP_NO_INDEX = 1
    PIP_FIND_LINKS = {{tox_root}}/wheels
commands = torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m shardgate_matrix check {{posargs}}
"""


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float  # of the command and every process under it

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.wall + other.wall, self.cpu + other.cpu)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(folder: Path, *arguments: str) -> Cost:
    env = {**os.environ, "SHARDGATE_CACHE": str(folder / "cache"), "DS_BUILD_OPS": "0"}
    wall, cpu = time.perf_counter(), cpu_seconds()
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=folder, env=env, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return Cost(time.perf_counter() - wall, cpu_seconds() - cpu)


def ours(folder: Path, only: str, extra: str, *options: str) -> Cost:
    """`extra` is a small package that makes this cell differ from those before it."""
    lines = ["[tool.shardgate]", f'configs = "{CONFIG}"', 'via = "trainer"', f'with = "{extra}"']
    lines += [f'only = "{only}"'] if only else []
    lines += ["[tool.shardgate.packages]", *(f'{name} = "{pin}"' for name, pin in PINS.items())]
    (folder / "pyproject.toml").write_text("\n".join(lines))
    return timed(folder, "shardgate_matrix", "matrix", "run", "--json", "ours.json", *options)


def verdicts(file: Path) -> list[tuple[str, str, str]]:
    return [
        (each["check"], each["variant"], each["status"]) for each in json.loads(file.read_text())["results"]
    ]


def show(name: str, cost: Cost, peer: Cost | None = None) -> None:
    ratios = (
        f"   tox takes {peer.wall / cost.wall:.1f} and {peer.cpu / cost.cpu:.1f} times that" if peer else ""
    )
    print(f"  {name:36} wall {cost.wall:6.1f}   CPU {cost.cpu:6.1f}{ratios}", flush=True)


def compare(folder: Path, set_up: Cost, only: str, extra: str) -> float:
    check = [str(CONFIG), "--via", "trainer", "--json", "theirs.json", *(["--only", only] if only else [])]
    theirs = timed(folder, "tox", "run", "-c", "tox.ini", "-e", "cell", "--", *check)
    new = ours(folder, only, extra)
    if verdicts(folder / "ours.json") != verdicts(folder / "theirs.json"):
        sys.exit("The two did not run the same checks.")
    print(f"{only or 'The usual checks'}: {len(verdicts(folder / 'ours.json'))} results")
    show("tox, new environment", set_up + theirs)
    show("tox, environment kept", theirs)
    show("shardgate, new cell", new, set_up + theirs)
    show("shardgate, nothing changed", ours(folder, only, extra), theirs)
    return (set_up + theirs).cpu / new.cpu


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tox.ini").write_text(TOX)
        timed(folder, "virtualenv", "pip")
        timed(folder, "uv", "build", "--wheel", "--out-dir", "wheels", str(ROOT))
        fetch = ["pip/bin/pip", "wheel", "--quiet", "--wheel-dir", "wheels", *REQUIREMENTS]
        own_wheel = next((folder / "wheels").glob("shardgate-*"))
        subprocess.run([*fetch, own_wheel], cwd=folder, env={**os.environ, "DS_BUILD_OPS": "0"}, check=True)
        print(f"Seconds for a cell with {', '.join(REQUIREMENTS)}")
        show("shardgate, first cell, gradients", ours(folder, "gradients", "six==1.15.0"))
        set_up = timed(folder, "tox", "run", "-c", "tox.ini", "-e", "cell", "--notest")
        ratios = [
            compare(folder, set_up, *case) for case in (("gradients", "six==1.16.0"), ("", "six==1.17.0"))
        ]
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[1]:.1f} over the last five minutes")
    return 0 if min(ratios) >= GOAL else 1


if __name__ == "__main__":
    sys.exit(main())
