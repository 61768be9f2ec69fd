"""Stands in for Slurm and MPI, installed or not: reads what they are asked for, and sets what they would set.

In a shell script, ``srun`` and ``mpirun`` run their command once, since it may only prepare something. If it
turns out to train, `startup` hands it over to be run on several ranks. ``uv run`` and its like
just run their command.
"""

from __future__ import annotations

import os
import pickle
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shardgate_compat.command.guard.programs import become, put_on_path
from shardgate_compat.command.spec import (
    GPUS_VARIABLE,
    WORLD,
    LauncherName,
    Program,
    added_variables,
    load_spec,
)
from shardgate_compat.protocol.prefixes import RUNNERS, read_prefixes

#: Names the pickled `Program` of the ``srun`` or ``mpirun`` that a process runs under.
TASK_VARIABLE = "SHARDGATE_TASK"
LAUNCHERS: dict[str, LauncherName] = {"srun": "slurm", "mpirun": "mpi", "mpiexec": "mpi"}
_JOB_ID = "1"
_HOST = "localhost"

#: Any other option takes one value.
_FLAGS = {
    *("-l", "--label", "-u", "--unbuffered", "-v", "--verbose", "-K", "--kill-on-bad-exit", "-O", "-Q", "-q"),
    *("--exclusive", "--overlap", "--exact", "--overcommit", "--pty", "--quiet", "--parsable", "--requeue"),
    *("--no-requeue", "--no-container-mount-home", "--container-writable", "--allow-run-as-root"),
    *("--oversubscribe", "--tag-output", "--report-bindings", "--display-map", "--use-hwthread-cpus"),
    *("-genvall", "-envall", "--prepend-rank", "-prepend-rank"),
}
_TWO_VALUES = {"-mca", "--mca", "--prtemca", "-env", "-genv", "--env"}
#: The next option, or surely the command, also after a flag that is not listed above.
_NO_VALUE = re.compile(r"-.*|(\S*/)?(python[\d.]*|torchrun|accelerate|deepspeed|bash|sh)")
_SHORT_NAMES = {
    "-n": "--ntasks",
    "-N": "--nodes",
    "-c": "--cpus-per-task",
    "-J": "--job-name",
    "-a": "--array",
}
_DIRECTIVE = re.compile(r"^#SBATCH[ \t]+([^#\r\n]*)", re.MULTILINE)
_MAX_SCRIPT_BYTES = 1 << 20


def install(scratch: Path) -> None:
    programs = (*LAUNCHERS, "sbatch", "scontrol", "nvidia-smi", *RUNNERS)
    put_on_path(scratch / "cluster", __name__, {name: f"main({name!r}, sys.argv[1:])" for name in programs})


def main(name: str, arguments: Sequence[str]) -> None:
    if name == "nvidia-smi":
        _describe_gpus(arguments)
    elif name in RUNNERS:
        typed = read_prefixes([name, *arguments])
        if typed.runner:  # Its other commands would install what the check's environment has.
            os.chdir(typed.directory)
            os.environ.update(typed.variables)
            become(typed.words)
    elif name == "scontrol":
        if "hostname" in " ".join(arguments):
            print(_HOST)
    else:
        program = unwrap(Program((name, *arguments), str(Path.cwd()), added_variables()))
        if not program.words:
            return
        os.environ.update(program.variables)
        if program.ranks:
            spec, _ = load_spec()
            task = spec.folder / f"task-{os.getpid()}"
            task.write_bytes(pickle.dumps(program))
            os.environ[TASK_VARIABLE] = str(task)
        become(program.words)


def unwrap(program: Program) -> Program:
    """What a launcher or a batch script runs, on how many ranks. Any other program is returned as it is."""
    name, *arguments = Path(program.words[0]).name, *program.words[1:]
    if name not in (*LAUNCHERS, "sbatch"):
        script = arguments[0] if name in ("bash", "sh") and arguments else program.words[0]
        directives = _directives(Path(program.directory, script))
        return (
            replace(program, variables=_allocation(directives) | program.variables) if directives else program
        )
    pairs, words = _split(arguments)
    options = dict(pairs)
    if name == "sbatch":
        if "--wrap" in options:
            words = ["bash", "-c", options["--wrap"]]
        elif words:
            options = _directives(Path(program.directory, words[0])) | options
            words = words if words[0].endswith(".py") else ["bash", *words]
        variables = program.variables | _allocation(options) | {"SLURM_SUBMIT_DIR": program.directory}
        return replace(program, words=tuple(words), variables=variables)
    if name == "srun":
        ranks = _slurm_tasks(options, program.variables)
        variables = _allocation(options) | program.variables
    else:
        ranks = _mpi_tasks(options)
        variables = program.variables | _exported(pairs)
    variables |= rank_variables(LAUNCHERS[name], 0, 1)
    return Program(tuple(words), program.directory, variables, ranks if ranks > 1 else 0, LAUNCHERS[name])


def rank_variables(launcher: LauncherName, rank: int, world: int) -> dict[str, str]:
    """What the launcher tells a rank, if all of them run on one host."""
    ranks, worlds, others = "RANK LOCAL_RANK", "WORLD_SIZE LOCAL_WORLD_SIZE", {}
    if launcher == "torchrun":
        ranks, worlds = f"{ranks} ROLE_RANK", f"{worlds} ROLE_WORLD_SIZE"
        others = {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"}
        others |= {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}
    elif launcher == "slurm":
        ranks = "SLURM_PROCID SLURM_LOCALID"
        worlds = "SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_TASKS_PER_NODE SLURM_STEP_NUM_TASKS"
        worlds += " SLURM_STEP_TASKS_PER_NODE"
        others = {"SLURM_NODEID": "0", "SLURM_STEP_NODELIST": _HOST, "SLURM_LAUNCH_NODE_IPADDR": "127.0.0.1"}
        others |= dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES"), "1")
    elif launcher == "mpi":  # Open MPI's names, then MPICH's.
        ranks = "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_NODE_RANK"
        worlds = "OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE"
        ranks, worlds = f"{ranks} PMI_RANK MPI_LOCALRANKID", f"{worlds} PMI_SIZE MPI_LOCALNRANKS"
    return dict.fromkeys(ranks.split(), str(rank)) | dict.fromkeys(worlds.split(), str(world)) | others


def take_rank_from_mpi() -> None:
    """For a library that would ask MPI. Our ranks have its variables, and no MPI between them."""
    for rank, world in (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")):
        if world in os.environ:
            os.environ.update(rank_variables("plain", int(os.environ[rank]), int(os.environ[world])))
            return
    if "RANK" not in os.environ:
        os.environ.update(rank_variables("plain", 0, 1))


def _split(arguments: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """The options with their values, and the command that follows them."""
    rest, options = list(arguments), []
    while rest and rest[0].startswith("-"):
        name, attached, value = rest.pop(0).partition("=")
        if name == "--":
            break
        if re.fullmatch(r"-[A-Za-z]\d.*", name):
            name, value = name[:2], name[2:]
        elif name in _TWO_VALUES and rest and "=" not in rest[0]:
            value, rest = "=".join(rest[:2]), rest[2:]
        elif not attached and name not in _FLAGS and rest and not _NO_VALUE.fullmatch(rest[0]):
            value = rest.pop(0)
        options.append((_SHORT_NAMES.get(name, name), value))
    return options, rest


def _directives(script: Path) -> dict[str, str]:
    """The options in a batch script's ``#SBATCH`` lines."""
    try:
        with script.open(errors="replace") as file:
            lines = _DIRECTIVE.findall(file.read(_MAX_SCRIPT_BYTES))
    except OSError:  # Running it will say so.
        return {}
    options: dict[str, str] = {}
    for line in lines:
        try:
            options.update(_split(shlex.split(line))[0])
        except ValueError:  # A stray quote.
            continue
    return options


def _allocation(options: Mapping[str, str]) -> dict[str, str]:
    """What Slurm tells a batch script. The counts are the real ones, so that its launcher asks for those."""
    nodes = _count(options.get("--nodes")) or 1
    gpus = _count(options.get("--gpus-per-node") or options.get("--gres")) or _gpus()
    per_node = _count(options.get("--ntasks-per-node") or options.get("--tasks-per-node"))
    tasks = _count(options.get("--ntasks")) or nodes * per_node
    variables = {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), _JOB_ID),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), _HOST),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(nodes)),
        **dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), str(gpus)),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0"),
        "SLURM_JOB_NAME": options.get("--job-name", "job"),
        "SLURM_CPUS_PER_TASK": options.get("--cpus-per-task", "1"),
        "SLURM_SUBMIT_DIR": ".",
    }
    if tasks:
        variables |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(tasks))
    if per_node:
        variables["SLURM_NTASKS_PER_NODE"] = str(per_node)
    if first := re.match(r"\d+", options.get("--array", "")):
        variables |= {"SLURM_ARRAY_JOB_ID": _JOB_ID, "SLURM_ARRAY_TASK_ID": first[0]}
    return variables


def _slurm_tasks(options: Mapping[str, str], allocation: Mapping[str, str]) -> int:
    if tasks := _count(options.get("--ntasks")):
        return tasks
    per_node = _count(options.get("--ntasks-per-node") or options.get("--tasks-per-node"))
    nodes = _count(options.get("--nodes"))
    if not per_node and not nodes and "SLURM_NTASKS" in allocation:
        return _count(allocation["SLURM_NTASKS"])
    if not per_node and not nodes and "SLURM_JOB_ID" not in allocation:
        return WORLD  # It is meant for an allocation that the user makes by hand.
    per_node = per_node or _count(allocation.get("SLURM_NTASKS_PER_NODE")) or 1
    return per_node * (nodes or _count(allocation.get("SLURM_NNODES")) or 1)


def _mpi_tasks(options: Mapping[str, str]) -> int:
    """With no count, it fills the hosts."""
    names = ("-np", "--np", "--ntasks", "--n", "--cpus-per-task")  # The last are -n and -c.
    return next((_count(options[name]) for name in names if name in options), WORLD)


def _exported(options: Sequence[tuple[str, str]]) -> dict[str, str]:
    variables = {}
    for option, setting in options:
        name, equals, value = setting.partition("=")
        if equals and option in ("-x", "-env", "-genv", "--env"):
            variables[name] = value
    return variables


def _count(text: str | None) -> int:
    """The last number of "8", "2-4" or "gpu:a100:8". 0 if there is none."""
    found = re.search(r"(?<!\w)\d+$", text or "")
    return int(found[0]) if found else 0


def _gpus() -> int:
    return int(os.environ.get(GPUS_VARIABLE, WORLD))


def _describe_gpus(arguments: Sequence[str]) -> None:
    """Enough of ``nvidia-smi`` for a script to count its GPUs, and to find them idle."""
    line = " ".join(arguments)
    query = re.search(r"--query-gpu[= ](\S+)", line)
    if "--query-compute-apps" in line:
        return
    if query and "noheader" not in line:
        print(query[1].replace(",", ", "))
    for index in range(_gpus()):
        answers = {"index": index, "count": _gpus(), "name": "NVIDIA A100", "gpu_name": "NVIDIA A100"}
        answers |= {"memory.total": 81920, "memory.free": 81920, "compute_cap": "8.0"}
        if query:
            print(*(answers.get(field, 0) for field in query[1].split(",")), sep=", ")
        else:
            print(f"GPU {index}: NVIDIA A100 (UUID: GPU-{index})")
