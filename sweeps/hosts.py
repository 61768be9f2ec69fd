"""Runs the checks under torchrun on two hosts, which are network namespaces. Needs Linux, root and iproute2.

python sweeps/hosts.py [CASE ..]
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ADDRESSES = ("10.213.0.1", "10.213.0.2")
INTERFACE = "link0"

MODELS = """
import os, signal, time, torch

class Model(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))

    def forward(self, x):
        y = super().forward(x)
        return self.spoil(y) if torch.distributed.is_initialized() and torch.distributed.get_rank() else y

class Deaf(Model):
    def spoil(self, y):
        return y.detach() + 0 * y

class Stuck(Model):
    def spoil(self, y):
        time.sleep(600)

class Lost(Model):
    def spoil(self, y):
        os.kill(WORKER, signal.SIGKILL)

WORKER = os.getpid()
"""


@dataclass(frozen=True)
class Case:
    arguments: str
    #: That of every process.
    status: int
    #: Part of the reason of some result.
    reason: str = ""
    ranks: tuple[int, int] = (1, 1)
    #: More arguments, for the second host alone.
    second: str = ""


DDP = "--via ddp --only gradients"
CASES = {
    "healthy": Case(
        "--via deepspeed,trainer --only gradients --set zero_optimization.stage=3", 0, ranks=(2, 1)
    ),
    "fault": Case(f"{DDP} --model models:Deaf", 1, "Rank 1 is missing"),
    "hang": Case(f"{DDP} --model models:Stuck --deadline 20", 1, "hung"),
    "lost-host": Case(f"{DDP} --model models:Lost", 3, "connection to rank 1 was lost"),
    "other-options": Case(DDP, 3, "Rank 1 differs from rank 0", second="--seed 1"),
    "no-shared-folder": Case("--via reference --only resume", 3, "share no folder"),
}


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    names = [f"shardgate-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add {INTERFACE} netns {names[0]} type veth peer name {INTERFACE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev {INTERFACE}")
            ip(f"-n {name} link set {INTERFACE} up")
            ip(f"-n {name} link set lo up")
        yield names


def start(host: str, node: int, case: Case, folder: Path) -> subprocess.Popen[bytes]:
    python = shlex.quote(sys.executable)
    check = f"{python} -m shardgate_matrix check {case.arguments} {case.second * node} --json out.json"
    # torchrun's own exit status says only whether all were 0.
    rank = f'trap : TERM; {check}; status=$?; echo $status > "status-$RANK"; exit $status'
    torchrun = (
        f"{python} -m torch.distributed.run --nnodes 2 --node-rank {node} "
        f"--nproc-per-node {case.ranks[node]} --master-addr {ADDRESSES[0]} "
        f"--no-python sh -c {shlex.quote(rank)}"
    )
    # `ip netns exec` gives a command its own mounts, so the hosts do not see each other's temporary files.
    command = ["ip", "netns", "exec", host, "sh", "-c", f'mount -t tmpfs none "$TMPDIR" && exec {torchrun}']
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": INTERFACE, "TMPDIR": str(folder / "tmp")}
    return subprocess.Popen(command, cwd=folder, env=variables)


def holds(name: str, case: Case) -> bool:
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "tmp").mkdir()
        (folder / "models.py").write_text(MODELS)
        for process in [start(host, node, case, folder) for node, host in enumerate(hosts)]:
            process.wait()
        statuses = [int(file.read_text()) for file in sorted(folder.glob("status-*"))]
        report = folder / "out.json"
        results = json.loads(report.read_text())["results"] if report.exists() else []
    world = sum(case.ranks)
    is_right = statuses == [case.status] * world and any(
        case.reason in result["reason"] and result["world"] == world for result in results
    )
    print(f"{name}: the ranks exited with {statuses}: {'right' if is_right else 'WRONG'}\n", flush=True)
    return is_right


def main(names: list[str]) -> int:
    if unknown := set(names) - CASES.keys():
        sys.exit(f"There is no case {min(unknown)}. Choose from {', '.join(CASES)}.")
    wrong = [name for name in names or CASES if not holds(name, CASES[name])]
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
