"""What a real job is seen to use: in a shell, in a Python that the shell starts, and in native code."""

import sys
from pathlib import Path

import pytest

from shardgate_matrix.cli import main
from tests.matrix.audit.helpers import write
from tests.matrix.matrix.helpers import declare, git

FILES = {
    "run.sh": """
        rate=$(cat rate.txt)
        for file in shards/*; do :; done
        python prepare.py
        torchrun --nproc-per-node 2 train.py $rate
    """,
    "prepare.py": "import glob, helper\nglob.glob('raw/*')",
    "train.py": """
        import ctypes, os, sys, torch, torch.distributed as dist
        sys.path.insert(0, os.path.join(os.path.dirname(__file__), "lib"))
        layers = __import__("layers")
        ctypes.CDLL(None).fopen(b"native.bin", b"r")
        os.path.exists(os.path.join("configs", "local.json"))
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(layers.WIDTH, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=float(sys.argv[1]))
        for _ in range(4):
            model(torch.randn(2, layers.WIDTH)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        os.makedirs("out", exist_ok=True)
        torch.save(model.state_dict(), "out/model.pt")
    """,
    "rate.txt": "0.1",
    "helper.py": "",
    "lib/layers.py": "WIDTH = 4",
    "native.bin": "",
    "shards/0": "",
    "raw/0": "",
    "unused.py": "",
    ".gitignore": ".shardgate\nbuild\nout\n",
}
USED = ["rate.txt", "helper.py", "lib/layers.py", "native.bin"]
LOOKED_FOR = ["configs/local.json", "shards/1", "raw/1", "numpy.py"]


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere a command rests on the whole project.")
def test_evidence_rests_on_what_the_job_used_in_any_checkout(tmp_path, monkeypatch):
    git("init", "-q", tmp_path / "first")
    monkeypatch.chdir(tmp_path / "first")
    write(FILES)
    declare('commands = "bash run.sh"\nonly = "agreement"\n[tool.shardgate.gate]\nrequire = "matrix"')
    git("add", "."), git("commit", "-qm", "first")
    assert main(["gate"]) == 0
    git("clone", "-q", ".", "../second")
    write({"unused.py": "new = 1", "build/lib.py": "", "report.html": "", "lib/other.py": ""})
    assert main(["gate", "--no-run"]) == 0
    Path(".shardgate").rename("../second/.shardgate")
    monkeypatch.chdir("../second")
    write({"out/model.pt": "Of a real run."})
    for name in (*USED, *LOOKED_FOR):
        assert main(["gate", "--no-run"]) == 0
        write({name: "new"})
        assert main(["gate", "--no-run"]) == 3, name
        write({name: FILES[name]}) if name in USED else Path(name).unlink()
