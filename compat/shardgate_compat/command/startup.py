"""Sets up one Python process of a command, whether it is forked by the worker or started by the command."""

from __future__ import annotations

import os
import pickle
import sys
from pathlib import Path
from typing import Any

from shardgate_compat.command import guard
from shardgate_compat.command.launchers import intercept_launchers
from shardgate_compat.command.order import ORDER_VARIABLE, RANK_MACRO, Handover, Order, Program, Shim
from shardgate_compat.command.process import Process
from shardgate_compat.command.programs import run_program
from shardgate_compat.patches import around, when_imported
from shardgate_compat.shims import install_shims

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
#: What makes a script think that it is part of a larger job, or is ours to set.
_DROPPED = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "PYTHONSAFEPATH")
_OURS = (*_RANK_VARIABLES, "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "TMPDIR", ORDER_VARIABLE, "PYTHONPATH")
_START = "import shardgate_compat.command.startup as startup\nstartup.start_child()\n"


class _Shims(set[str]):
    def __init__(self, process: Process) -> None:
        self._process = process

    def add(self, name: str) -> None:
        self._process.tell(Shim(name))


def run_rank(order: Order) -> None:
    """The body of a forked rank."""
    program, rank = order.program, os.environ["RANK"]
    os.environ.update(SHARDGATE_PORT=os.environ["MASTER_PORT"], SHARDGATE_GPUS=str(order.gpus))
    os.environ.update({name: value for name, value in program.variables.items() if name not in _OURS})
    for name in list(os.environ):
        if name.startswith(_DROPPED) or (name in _RANK_VARIABLES and not program.ranks):
            del os.environ[name]
    os.environ["TMPDIR"] = str(order.scratch / "t")
    Path(os.environ["TMPDIR"]).mkdir(exist_ok=True)
    site = order.folder / f"site-{rank}"
    site.mkdir()
    (site / "sitecustomize.py").write_text(_START)
    paths = [
        site,
        program.variables.get("PYTHONPATH"),
        Path(__file__).parents[2],
        os.environ.get("PYTHONPATH"),
    ]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    os.environ |= {"TORCHDYNAMO_DISABLE": "1", "TOKENIZERS_PARALLELISM": "false", "MPLBACKEND": "Agg"}
    (site / "order").write_bytes(pickle.dumps((order, dict(os.environ))))
    os.environ[ORDER_VARIABLE] = str(site / "order")
    os.chdir(program.directory)
    os.environ["PWD"] = program.directory
    _install(Process(order), dict(os.environ), child=False)
    run_program([word.replace(RANK_MACRO, rank) for word in program.words])


def start_child() -> None:
    """Called by ``sitecustomize`` in every interpreter that the command starts."""
    order, inherited = pickle.loads(Path(os.environ[ORDER_VARIABLE]).read_bytes())
    _install(Process(order), inherited, child=True)


def _install(process: Process, inherited: dict[str, str], child: bool) -> None:
    order = process.order
    sys.dont_write_bytecode = True
    guard.protect(order.mirror, order.scratch.parent, process.changed)
    if order.device == "cpu":
        install_shims(_Shims(process))
    process.seed(int(os.environ.get("RANK", 0)))
    if not order.program.ranks:
        intercept_launchers(inherited, lambda program: process.stop(Handover(program)))
    started = dict(os.environ)

    def with_torch(torch: Any) -> None:
        from shardgate_compat.command.fit import fit
        from shardgate_compat.command.pilot import Pilot

        fit(Pilot(process))
        if child and "RANK" not in started and sys.orig_argv[1:2] != ["-c"]:
            # A shell has started the job itself. From here on, forks of the worker can run it.
            @around(torch.optim.Optimizer, "__init__")
            def hand_over(*_: Any, **__: Any) -> None:
                added = {name: value for name, value in started.items() if inherited.get(name) != value}
                process.stop(Handover(Program(tuple(sys.orig_argv), directory, added)))

    directory = str(Path.cwd())
    when_imported("torch", with_torch)
