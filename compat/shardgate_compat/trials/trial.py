"""What is sent to the ranks, and what comes back from each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from shardgate_compat.catalog import SUBJECTS
from shardgate_compat.models import load_specimen
from shardgate_compat.models.specimen import Specimen
from shardgate_compat.models.tasks import Batch
from shardgate_compat.protocol import Adjustment, Backend, Job
from shardgate_compat.trials.recipe import Recipe

Weights = dict[str, Tensor]
#: How a script drives a DeepSpeed engine: `step` after every micro-batch; boundaries set by hand, as
#: accelerate does; or that, with a loss that is already divided, as Trainer does.
Calls = Literal["direct", "boundaries", "prescaled"]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
#: Large enough to matter if it is not undone, and small enough that a miniature does not overflow.
LOSS_SCALE = 1024.0


@dataclass(frozen=True)
class Trial:
    job: Job
    directory: str
    #: Names the run in results. No two trials of one job share it.
    variant: str
    recipe: Recipe
    steps: int
    ragged: bool
    calls: Calls = "direct"
    #: Keys of ``zero_optimization`` that are scaled to the model. DDP takes its bucket from here too.
    thresholds: dict[str, int] = field(default_factory=dict)

    @property
    def backend(self) -> Backend:
        return backend_of(self.job)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.job.setup.precision]

    @property
    def specimen(self) -> Specimen:
        return load_specimen(self.job.model, self.job.seed, self.directory)

    @property
    def stage(self) -> int:
        """The ZeRO stage, or the one that shards as much as this backend does."""
        setup = self.job.setup
        if self.backend == "deepspeed":
            return int(setup.deepspeed.get("zero_optimization", {}).get("stage", 0))
        strategies = (setup.fsdp.get(f"fsdp_{key}") for key in ("sharding_strategy", "reshard_after_forward"))
        return 3 if self.backend == "fsdp" and "NO_SHARD" not in strategies else 0

    @property
    def size(self) -> int:
        """The number of samples."""
        return self.steps * self.job.world * self.job.setup.accumulate * self.job.setup.micro_batch

    def samples(self) -> Batch:
        # Drawn a step at a time, so that a shorter trial has the same first steps and truth is reused.
        generator = torch.Generator().manual_seed(self.job.seed)
        steps = [
            self.specimen.task.sample(self.size // self.steps, generator, self.ragged)
            for _ in range(self.steps)
        ]
        return {key: torch.cat([step[key] for step in steps]) for key in steps[0]}

    def windows(self) -> list[list[list[tuple[int, ...]]]]:
        """The samples by [step][rank][micro-batch], dealt out as a data loader that does not shuffle would."""
        rows = torch.arange(self.size).view(self.steps, self.job.setup.accumulate, self.job.world, -1)
        return [[list(map(tuple, rank)) for rank in step] for step in rows.transpose(1, 2).tolist()]


def backend_of(job: Job) -> Backend:
    entry = SUBJECTS[job.subject]
    return job.setup.backend if entry.follows_backend else entry.fits[0]


@dataclass(frozen=True)
class Group:
    """A parameter group as the training script declared it."""

    names: tuple[str, ...]
    lr: float
    weight_decay: float


@dataclass(frozen=True)
class Snapshot:
    """The whole model as one rank sees it."""

    #: What the forward pass uses.
    running: Weights
    #: What the optimizer updates: the fp32 copy where there is one, else the same as `running`.
    master: Weights


@dataclass(frozen=True)
class Step:
    #: The samples of each micro-batch that this rank was fed.
    rows: tuple[tuple[int, ...], ...]
    #: The loss of each micro-batch, or for Trainer the one loss that it logged.
    losses: tuple[float, ...]
    lrs: tuple[float, ...]
    #: The classes of the optimizers that stepped. Empty when the step was skipped.
    stepped: frozenset[str]
    before: Snapshot
    after: Snapshot


@dataclass(frozen=True)
class Observation:
    """One rank's account of a trial."""

    steps: tuple[Step, ...]
    groups: tuple[Group, ...]
    #: Whether the optimizer was stepped during set-up, which DeepSpeed does to allocate its state.
    primed: bool
    #: What the subject says that it ran as, and on how many ranks.
    ran_as: str
    world: int
    #: What the matrix multiplications were seen to produce.
    dtypes: frozenset[torch.dtype]
    devices: frozenset[str]
    #: How many elements this rank's optimizer updated, and how many its parameter shards hold.
    optimized: int
    held: int
    shims: tuple[str, ...]
    adjustments: tuple[Adjustment, ...]
    notes: tuple[str, ...]
