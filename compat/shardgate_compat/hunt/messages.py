"""What the search and its worker say to each other, as JSON lines. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardgate_compat.protocol import Job, Result, Started

#: The checks that a hunt runs, by whether the example is a pipeline and whether it is clipped.
HUNTED = {
    (False, False): "gradients",
    (False, True): "clipping",
    (True, False): "pipeline",
    (True, True): "pipeline-clipping",
}

#: The named pipe, beside the plan, through which examples come.
ORDERS = "orders"
JOB_SCRIPT = Path(__file__).with_name("job.py")


def launch_words(world: int, script: str) -> tuple[str, ...]:
    return ("torchrun", "--nproc-per-node", str(world), script)


@dataclass(frozen=True)
class Example:
    """One probe, whose job has one check, or one run of `JOB_SCRIPT`."""

    job: Job
    calls: Literal["direct", "boundaries", "prescaled"] = "direct"
    #: For a clipping check, whether the limit is above the gradient's norm and not below it.
    loose: bool = False
    #: For a pipeline, whether its first and last layer are one.
    tied: bool = False
    #: For `JOB_SCRIPT`.
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Ready:
    """The worker's first line."""

    started: Started = field(default_factory=lambda: Started({}, ""))
    #: For each job of the plan: the sizes of its model's trained parameters.
    sizes: tuple[tuple[int, ...], ...] = ()
    #: The results of the jobs that cannot start.
    obstacles: tuple[Result, ...] = ()


@dataclass(frozen=True)
class Script:
    """The code of a standalone script, without its docstring."""

    code: str = ""
    #: Why there is no code.
    missing: str = ""
    #: The error and scale that it should print. None where the fault is not a wrong update.
    error: float | None = None
    scale: float | None = None


@dataclass(frozen=True)
class Answer:
    result: Result
    script: Script = field(default_factory=Script)
    #: The faults that a job has in other checks.
    others: tuple[Result, ...] = ()
