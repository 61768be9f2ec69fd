"""check under a real torchrun on this host. sweeps/hosts.py does the same across two."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("empty_folder")

MODELS = """
import torch

class Sound(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))

    def forward(self, x):
        y = super().forward(x)
        return self.spoil(y) if torch.distributed.is_initialized() and torch.distributed.get_rank() else y

    def spoil(self, y):
        return y

class Deaf(Sound):
    def spoil(self, y):
        return y.detach() + 0 * y

class Broken(Sound):
    def spoil(self, y):
        raise ValueError("only here")
"""


def test_rank_0_reports_and_every_process_exits_with_the_verdict():
    Path("m.py").write_text(MODELS)
    check = "check --via ddp --only gradients --model m:Broken,m:Deaf,m:Sound --json -"
    python = shlex.quote(sys.executable)
    rank = f"trap : TERM; {python} -m shardgate_matrix {check}; s=$?; echo $s >$RANK; exit $s"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "--no-python", "sh", "-c", rank], capture_output=True, text=True
    )
    assert [Path(name).read_text() for name in "01"] == ["1\n", "1\n"], done.stderr
    data = json.loads(done.stdout)
    reasons = {result["model"]: result["reason"] for result in reversed(data["results"])}
    assert reasons == {
        "m:Broken": "Rank 1 raised ValueError: only here.",
        "m:Deaf": "Rank 1 is missing from the gradient.",
        "m:Sound": "",
    }
    assert data["notes"] == ["The ranks were torchrun's, on 1 node."]


@pytest.mark.parametrize(
    ("world", "arguments", "message"),
    [("2", ["--world", "3"], "torchrun started 2 ranks"), ("64", [], "up to 16"), ("", [], "Unset it")],
)
def test_ranks_that_do_not_fit_the_request_are_bad_input(world, arguments, message, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "RANK": "0", "GROUP_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("WORLD_SIZE", world)
    command = [sys.executable, "-m", "shardgate_matrix", "check", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr
