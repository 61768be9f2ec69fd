"""Sets up one Python process of a command, whether it is forked by the worker or started by the command."""

from __future__ import annotations

import os
import pickle
import sys
from pathlib import Path
from typing import Any

from shardgate_compat.command import cluster, guard
from shardgate_compat.command.events import Handover, Shim
from shardgate_compat.command.guard import kernel, shell
from shardgate_compat.command.guard.mirror import Use
from shardgate_compat.command.process import Process
from shardgate_compat.command.programs import python_arguments, run_program
from shardgate_compat.command.sizes.entries import Caps, cap_sizes
from shardgate_compat.command.spec import (
    GPUS_VARIABLE,
    RANK_MACRO,
    RANK_PID_VARIABLE,
    SPEC_VARIABLE,
    UNPROTECTED,
    Program,
    RunSpec,
    added_variables,
    load_spec,
)
from shardgate_compat.libraries import LIBRARIES, install_shims
from shardgate_compat.patches import around, around_aliases, when_imported
from shardgate_compat.stamp.reads import LOG_NAME, start_log

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_MEETING_VARIABLES = ("MASTER_ADDR", "MASTER_PORT")
#: What a script would inherit from a job that shardgate itself runs in.
_DROPPED = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "PYTHONSAFEPATH")
_OURS = (
    *(*_RANK_VARIABLES, *_MEETING_VARIABLES, SPEC_VARIABLE, cluster.TASK_VARIABLE),
    *("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "TMPDIR", "PYTHONPATH"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
)
_START = "import shardgate_compat.run.startup as startup\nstartup.start_child()\n"


class _Shims(set[str]):
    def __init__(self, process: Process) -> None:
        self._process = process

    def add(self, name: str) -> None:
        self._process.tell(Shim(name))


def run_rank(spec: RunSpec) -> None:
    """The body of a forked rank."""
    program = spec.program
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    site = spec.folder / f"site-{rank}"
    site.mkdir()
    (site / "sitecustomize.py").write_text(_START)
    _set_variables(spec, rank, world, site)
    os.chdir(spec.view.locate(program.directory, Use.EDIT))
    os.environ["PWD"] = str(Path.cwd())
    process = Process(spec)
    if spec.confinement:
        _confine(process, site)
    guard.move_homes(spec.view)
    guard.redirect(spec.view, process.changed)
    cluster.install(spec.scratch)
    shell.install(spec.view, site)
    (site / "spec").write_bytes(pickle.dumps((spec, dict(os.environ))))
    caps = _install(process)
    if python_arguments(program.words) is None and spec.device == "cpu":
        # A shell script may count these. Each Python that it starts hides them again.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(spec.gpus)))
    run_program([word.replace(RANK_MACRO, str(rank)) for word in program.words], caps.arguments)


def start_child() -> None:
    """Called by ``sitecustomize`` in every interpreter that the command starts."""
    spec, _ = load_spec()
    process = Process(spec, is_child=True)
    if spec.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if spec.confinement and spec.confinement.records_reads:
        start_log(spec.scratch / LOG_NAME)
    guard.redirect(spec.view, process.changed)
    _install(process)
    if not spec.program.ranks and sys.orig_argv[1:2] != ["-c"]:
        _hand_over_when_it_trains(process)


def _set_variables(spec: RunSpec, rank: int, world: int, site: Path) -> None:
    program = spec.program
    os.environ["SHARDGATE_PORT"] = os.environ["MASTER_PORT"]
    os.environ["SHARDGATE_INTERFACE"] = os.environ.get("GLOO_SOCKET_IFNAME", "")
    for name in list(os.environ):
        is_unset = name in spec.unset and name not in _OURS
        if name.startswith(_DROPPED) or name in _RANK_VARIABLES or is_unset:
            del os.environ[name]
    os.environ.update({name: value for name, value in program.variables.items() if name not in _OURS})
    if spec.device == "cuda" and "CUDA_VISIBLE_DEVICES" in program.variables:  # Others may use the rest.
        os.environ["CUDA_VISIBLE_DEVICES"] = program.variables["CUDA_VISIBLE_DEVICES"]
    if program.ranks:
        os.environ.update(cluster.rank_variables(program.launcher, rank, world))
    else:
        for name in _MEETING_VARIABLES:
            if name not in program.variables:
                del os.environ[name]
    (spec.scratch / "t").mkdir(exist_ok=True)
    paths = [
        site,
        program.variables.get("PYTHONPATH"),
        Path(__file__).parents[2],
        os.environ.get("PYTHONPATH"),
    ]
    os.environ |= {
        GPUS_VARIABLE: str(spec.gpus),
        SPEC_VARIABLE: str(site / "spec"),
        RANK_PID_VARIABLE: str(os.getpid()),
        "TMPDIR": str(spec.scratch / "t"),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "TORCHDYNAMO_DISABLE": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "MPLBACKEND": "Agg",
    }
    # The variable comes too late for what a library marked for compiling when the fork server imported it.
    dynamo: Any = sys.modules.get("torch._dynamo.config")
    if dynamo:
        dynamo.disable = True


def _confine(process: Process, site: Path) -> None:
    confinement = process.spec.confinement
    assert confinement is not None
    # It is opened first, for if the monitor cannot answer, nothing can be opened for writing afterwards.
    with (process.spec.folder / UNPROTECTED).open("a") as refusals:
        try:
            kernel.confine(confinement, process.spec.view.writable)
            kernel.prove(confinement.canary, site / "proof")
        except kernel.Unprotected as reason:
            print(reason, file=refusals, flush=True)
            os._exit(1)


def _install(process: Process) -> Caps:
    spec, caps = process.spec, Caps(process)
    if spec.fit.caps:
        cap_sizes(process, caps)
    if spec.device == "cpu":
        install_shims(_Shims(process))
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
    process.seed(next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), 0))
    # A task of Slurm or MPI may itself be a launcher, one to a host.
    if not spec.program.ranks or spec.program.launcher in cluster.LAUNCHERS.values():
        for library in LIBRARIES:
            if library.intercept:
                library.intercept(process)

    def with_torch(torch: Any) -> None:
        from shardgate_compat.command.harness import Harness

        harness = Harness(process, caps)
        for library in LIBRARIES:
            if library.observe:
                library.observe(harness.watcher)
            if library.fit:
                library.fit(harness)

    when_imported("torch", with_torch)
    return caps


def _hand_over_when_it_trains(process: Process) -> None:
    """A shell has started this Python. If it is the job, forks of the worker can run it from here on."""
    added = added_variables()
    # An mpirun that is called by its full path is the real one.
    ranks = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or 1)
    if task := os.environ.get(cluster.TASK_VARIABLE):
        program = pickle.loads(Path(task).read_bytes())
    elif ranks > 1:
        program = Program(tuple(sys.orig_argv), str(Path.cwd()), added, ranks, "mpi")
    elif "RANK" in os.environ:  # The script starts its ranks by itself.
        return
    else:
        program = Program(tuple(sys.orig_argv), str(Path.cwd()), added)

    process.handover = handover = Handover(program)

    def hand_over(*_: Any, **__: Any) -> None:
        process.stop(handover)

    def exit_or_hand_over(original: Any, status: object = None) -> None:
        if status:
            hand_over()
        original(status)

    def with_torch(torch: Any) -> None:
        around(torch.optim.Optimizer, "__init__")(hand_over)
        if program.ranks:
            around_aliases("torch.distributed", "init_process_group")(hand_over)
            # It may fail only because it is alone, as Lightning does. If not, it fails on its ranks too.
            sys.excepthook = hand_over
            around(sys, "exit")(exit_or_hand_over)

    when_imported("torch", with_torch)
