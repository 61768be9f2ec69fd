"""What the worker asks of a command's processes: the program, how it is fitted, and any experiment."""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from shardgate_compat.command.guard.mirror import View
from shardgate_compat.command.traced import Lead
from shardgate_compat.protocol import Device

if TYPE_CHECKING:
    from shardgate_compat.command.guard.monitor import Confinement
    from shardgate_compat.observe.targets import Source

#: Names the pickled `RunSpec` for the processes that the command starts by itself.
SPEC_VARIABLE = "SHARDGATE_SPEC"
#: How many GPUs the script is told that there are, and the process that the worker forked for this rank.
GPUS_VARIABLE, RANK_PID_VARIABLE = "SHARDGATE_GPUS", "SHARDGATE_RANK_PID"
#: The file in a run's folder that says why a rank could not be confined.
UNPROTECTED = "unprotected"
MINIATURES = "miniatures"
#: In an argument, stands for the number of the rank, as it does for torchrun.
RANK_MACRO = "${local_rank}"
#: The ranks that a command gets unless ``--world`` says otherwise.
WORLD = 2
#: The most that it gets for a mesh of several dimensions.
MAX_WORLD = 8
#: The purposes for which each process trains as if it were the only one.
ALONE = ("reference", "packing")
#: Decides the variables that tell a rank who it is. "plain" sets only RANK, WORLD_SIZE and their like.
LauncherName = Literal["plain", "torchrun", "slurm", "mpi"]
#: The change that gives a miniature other widths than the real model's, which a script may have written out.
NARROW = "width of a miniature"
TOO_LARGE = "The job is too large"


@dataclass(frozen=True)
class Fit:
    """How a job is changed to fit, alike in all of its runs."""

    #: The roles of the script's own numbers that are capped. See `sizes`.
    caps: frozenset[str] = frozenset()
    #: The `Undoable` changes that are not made.
    without: frozenset[str] = frozenset()
    #: A job that is expected to compute for longer is refused.
    seconds: float = float("inf")


@dataclass(frozen=True)
class Program:
    words: tuple[str, ...]
    directory: str
    #: What is added to the environment.
    variables: dict[str, str] = field(default_factory=dict)
    #: How many ranks a launcher starts, as it is written. 0 with no launcher.
    ranks: int = 0
    launcher: LauncherName = "plain"


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """Imports no torch when it is unpickled, for not every Python that a command starts trains."""

    program: Program
    #: This run's own folder, with its journal and its `Experiment`.
    folder: Path
    #: The folder of all of this command's runs. It lies in the launcher's, which stays writable.
    scratch: Path
    device: Device
    seed: int
    #: How many GPUs the script is told that there are.
    gpus: int
    #: "train" runs the job. "reference" is one process that accumulates nothing where a framework does the
    #: accumulating, and "echo" the job again: both end after the `Experiment`. "resume" goes on from the
    #: checkpoint of a run, and "packing" only tries the first forward pass. "unsplit" repeats the first
    #: steps without model parallelism, and "trace" repeats them to compare with another side.
    purpose: Literal["train", "reference", "echo", "resume", "packing", "unsplit", "trace"] = "train"
    fit: Fit = Fit()
    #: The variables that ``env -u`` takes out of the environment.
    unset: tuple[str, ...] = ()
    #: The installed packages that the command starts. Their sizes count as the job's own.
    packages: frozenset[str] = frozenset()
    #: The most ranks that one dimension of a mesh gets.
    widest: int = WORLD
    #: The dimensions that the job splits its model along, by kind and by their ranks with rank 0.
    dimensions: tuple[tuple[str, tuple[int, ...]], ...] = ()
    #: The kinds of those that stay on in this run. None for the job as it is.
    keeps: frozenset[str] | None = None
    #: None if the user has chosen to run without.
    confinement: Confinement | None = None

    @property
    def alone(self) -> bool:
        return self.purpose in ALONE

    @property
    def mirror(self) -> Path:
        """The same for all runs, so that a path which one of them has worked out holds in the next."""
        return self.scratch / "fs"

    @property
    def miniatures(self) -> Path:
        """Where a traced run keeps the weights of its miniatures."""
        return self.scratch / MINIATURES

    @property
    def view(self) -> View:
        return View(str(self.mirror), (str(self.scratch.parent),))


def load_spec() -> tuple[RunSpec, dict[str, str]]:
    """In one of the command's processes: the spec, and the environment that its rank began with."""
    spec, inherited = pickle.loads(Path(os.environ[SPEC_VARIABLE]).read_bytes())
    return spec, inherited


def added_variables(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Those that the command has set since its rank began."""
    _, inherited = load_spec()
    return {name: value for name, value in variables.items() if inherited.get(name) != value}


@dataclass(frozen=True)
class Experiment:
    """By step: the weights to start from, and the samples of every micro-batch or the loss's inputs."""

    #: Each step's are in files, of which a later one overrides an earlier. With none, the job keeps its own.
    weights: tuple[tuple[Path, ...], ...]
    #: Pickled lists of samples, which are joined. They replace the batches of data sets of this class.
    samples: tuple[tuple[bytes, ...], ...] = ()
    dataset: str = ""
    #: What Trainer's ``compute_loss`` was given. If there are any, the documented loss replaces its own.
    inputs: tuple[tuple[Any, ...], ...] = ()
    #: By what share of itself each weight is moved at random, to show what rounding does. That loss is then
    #: computed in fp32, as the job's own is.
    jitter: float = 0.0
    #: The parameters whose gradients are kept whole, and not as sketches.
    whole: frozenset[str] = frozenset()
    #: If not 0, after how many steps the run ends.
    steps: int = 0
    #: If not 0, how many batches each loader has at most.
    epoch_batches: int = 0
    #: torch's random state for each forward pass on `inputs`, if the job has dropout to draw again.
    random_states: tuple[Any, ...] = ()
    #: Whether every sample gets the same noise.
    steady: bool = False
    #: Where the model reads the tokens that it predicts, for the run that tries its first forward pass.
    source: Source | None = None
    #: To resume: folders of the files that earlier runs had left, and the arguments to add.
    left: tuple[Path, ...] = ()
    arguments: tuple[str, ...] = ()
    #: What a traced run follows.
    lead: Lead = field(default_factory=Lead)
    #: By rank, the pickled samples that replace each batch of each epoch.
    batches: tuple[dict[tuple[int, int], bytes], ...] = ()
