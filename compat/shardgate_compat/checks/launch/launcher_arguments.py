"""A script's arguments reach every rank byte for byte, through the subject's own launcher on this machine."""

from __future__ import annotations

import dataclasses
import importlib
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from shardgate_compat.checks.bench import Bench
from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.catalog import SUBJECTS
from shardgate_compat.protocol.verdict import Verdict

_PROCESSES = 2
_LOOPBACK = "127.0.0.1"
_LAUNCHERS = {
    "torchrun": "torch.distributed.run",
    "accelerate launch": "accelerate.commands.launch",
    "deepspeed": "deepspeed.launcher.runner",
}
_ARGUMENTS = (
    *("--prompt", "two words", "--title=three more words", "", " padded ", "tab\tand\nnewline"),
    *('{"lr": 0.1, "betas": [0.9, 0.99]}', '"quoted"', "it's", "back\\slash", "$UNSET", "*", "a;b", "-1"),
    os.fsdecode("café 漢".encode()),
)
_SCRIPT = """
import json, os, sys
with open(f"{__file__}.{os.environ['RANK']}", "w") as file:
    json.dump(sys.argv[1:], file)
"""
_ONE_MACHINE = "The launcher ran on one machine. What pdsh, MPI or Slurm do to arguments is not seen."


def check(bench: Bench) -> Iterator[Result]:
    packages = SUBJECTS[bench.job.subject].packages
    name = next((name for name, module in _LAUNCHERS.items() if module.split(".")[0] in packages), "torchrun")
    result = bench.scenario(
        "launcher-arguments", name, _launch, name, decide=partial(_decide, name), world=1, join=False
    )
    yield dataclasses.replace(result, notes=(_ONE_MACHINE,))


def _launch(job: Job, name: str) -> tuple[object, list[list[str] | None]]:
    """The launcher's exit status, and what each of its processes received.

    It runs in this process, which has its library imported and is ended at the deadline with its children.
    """
    folder = Path(tempfile.mkdtemp())
    script = folder / "script.py"
    script.write_text(_SCRIPT, encoding="utf-8")
    sys.argv = [name, *_options(name, folder, os.environ["MASTER_PORT"]), str(script), *_ARGUMENTS]
    # torchrun reads options from PET_ variables, and on a cluster those name other machines.
    for variable in [
        key for key in os.environ if key.startswith("PET_") or key.endswith(("RANK", "WORLD_SIZE"))
    ]:
        del os.environ[variable]
    os.environ["LOCAL_SIZE"] = str(_PROCESSES)
    status: object = 0
    try:
        importlib.import_module(_LAUNCHERS[name]).main()
    except SystemExit as ended:
        status = ended.code
    files = [Path(f"{script}.{rank}") for rank in range(_PROCESSES)]
    return status, [json.loads(file.read_text(encoding="utf-8")) if file.exists() else None for file in files]


def _options(name: str, folder: Path, port: str) -> list[str]:
    """Each launcher is kept from its default files, which may name other machines."""
    meeting = [f"--master_addr={_LOOPBACK}", f"--master_port={port}"]
    if name == "torchrun":
        return ["--nnodes=1", f"--nproc_per_node={_PROCESSES}", *meeting]
    if name == "deepspeed":
        return [f"--hostfile={folder / 'none'}", f"--num_gpus={_PROCESSES}", "--no_local_rank", *meeting]
    config = {
        "compute_environment": "LOCAL_MACHINE",
        # The only kind that starts several processes without MPI. Ours touch no GPU.
        "distributed_type": "MULTI_GPU",
        "mixed_precision": "no",
        "use_cpu": False,
        "num_processes": _PROCESSES,
        "main_process_ip": _LOOPBACK,
        "main_process_port": int(port),
    }
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return [f"--config_file={folder / 'config.json'}"]


def _decide(name: str, launches: list[tuple[object, list[list[str] | None]]]) -> Verdict:
    for status, ranks in launches:
        for rank, received in enumerate(ranks):
            if received is None:
                reason = f"{name} ended with status {status}, and rank {rank} never ran the script."
                return Verdict("fault", reason, "crash")
            for given, got in itertools.zip_longest(_ARGUMENTS, received):
                if given != got:
                    wanted, found = ("nothing" if each is None else ascii(each) for each in (given, got))
                    reason = f"{name} was given {wanted}, and rank {rank} got {found}."
                    return Verdict(
                        "fault", reason, "arguments", fix="Put such values in a file, and pass its path."
                    )
    return Verdict("pass")
