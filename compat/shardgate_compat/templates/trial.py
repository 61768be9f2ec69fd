"""One short training run of a config: what is sent to the ranks."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from shardgate_compat.models import load_specimen
from shardgate_compat.models.specimen import Specimen
from shardgate_compat.models.tasks import Batch
from shardgate_compat.oracle.expectation import Arithmetic
from shardgate_compat.oracle.locate import Circumstances
from shardgate_compat.oracle.recipe import Recipe
from shardgate_compat.protocol import Backend, Job, Setup
from shardgate_compat.protocol.catalog import SUBJECTS, SubjectEntry
from shardgate_compat.templates.recipe import STEPS, own_recipe

#: How a script drives a DeepSpeed engine: `step` after every micro-batch; boundaries set by hand, as
#: accelerate does; or that, with a loss that is already divided, as Trainer does.
Calls = Literal["direct", "boundaries", "prescaled"]
IdleGroup = Literal["empty", "frozen", "frozen-last", "scheduled"]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
#: Large enough to matter if it is not undone, and small enough that a miniature does not overflow.
LOSS_SCALE = 1024.0


@dataclass(frozen=True)
class Break:
    """A checkpoint in the middle of a run. One trial saves it and goes on, and another starts from it."""

    folder: str
    after: int
    resume: bool


@dataclass(frozen=True, kw_only=True)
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
    #: How many times the `steps` go through the samples.
    epochs: int = 1
    #: How many micro-batches an epoch's last step lacks. Only for subjects with a data loader.
    shortfall: int = 0
    #: Whether each row's first label is left in, as when a script passes ``labels=input_ids``.
    first_label: bool = False
    #: A group with nothing to train that the optimizer also gets. "scheduled" is an empty one, with a
    #: scheduler that is built before the engine is.
    idle_group: IdleGroup | None = None
    checkpoint: Break | None = None
    #: Whether each rank but the first builds other weights, as when the ranks have different seeds.
    own_weights: bool = False

    @property
    def subject(self) -> SubjectEntry:
        return SUBJECTS[self.job.subject]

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
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.job.setup, self.backend, self.job.device)

    @property
    def circumstances(self) -> Circumstances:
        frozen = frozenset(
            name for name, p in self.specimen.template.named_parameters() if not p.requires_grad
        )
        bucket = self.thresholds.get("reduce_bucket_size")
        return Circumstances(
            self.job.world, self.job.setup.accumulate, self.arithmetic.loss_scale, self.stage, bucket, frozen
        )

    @property
    def size(self) -> int:
        """The number of samples."""
        setup = self.job.setup
        micro_batches = self.steps // self.epochs * setup.accumulate - self.shortfall
        return micro_batches * self.job.world * setup.micro_batch

    @property
    def first_step(self) -> int:
        """How many steps were taken before this trial starts."""
        return self.checkpoint.after if self.checkpoint and self.checkpoint.resume else 0

    def saves_after(self, steps: int) -> bool:
        return self.checkpoint is not None and not self.checkpoint.resume and self.checkpoint.after == steps

    def samples(self) -> Batch:
        # Drawn a step at a time, so that a shorter trial has the same first steps and truth is reused.
        generator = torch.Generator().manual_seed(self.job.seed)
        count = self.job.world * self.job.setup.accumulate * self.job.setup.micro_batch
        steps = [self.specimen.task.sample(count, generator, self.ragged) for _ in range(self.steps)]
        samples = {key: torch.cat([step[key] for step in steps])[: self.size] for key in steps[0]}
        if self.first_label:
            samples["labels"][:, 0] = samples["input_ids"][:, 0]
        return samples

    def windows(self) -> list[list[list[tuple[int, ...]]]]:
        """The samples by [step][rank][micro-batch], as a data loader that does not shuffle deals them out."""
        rows = torch.arange(self.size).repeat(self.epochs)
        by_step = rows.view(self.steps, self.job.setup.accumulate, self.job.world, -1).transpose(1, 2)
        return [[list(map(tuple, rank)) for rank in step] for step in by_step.tolist()]


def arithmetic_of(setup: Setup, backend: Backend, device: str) -> Arithmetic:
    """Under DDP a 16-bit precision means autocast. The other backends cast the weights."""
    dtype = DTYPES[setup.precision]
    autocast = backend == "ddp" and dtype != torch.float32
    sums, scale = [torch.float32 if autocast else dtype], LOSS_SCALE
    if backend == "deepspeed":
        config, known = setup.deepspeed, DTYPES | {"bfp16": torch.bfloat16}
        named = (config.get("communication_data_type"), config.get("data_types", {}).get("grad_accum_dtype"))
        sums += [known[name] for name in named if name in known]
        scale = min(scale, written_scale(config))
    return Arithmetic(dtype, autocast, tuple(sums), scale if dtype == torch.float16 else 1.0, device)


def written_scale(config: dict[str, Any]) -> float:
    fp16 = {key: value for key, value in config.get("fp16", {}).items() if value != "auto"}
    return float(fp16.get("loss_scale") or 2.0 ** min(fp16.get("initial_scale_power", 16), 64))


def with_setup(job: Job, **changes: Any) -> Job:
    return replace(job, setup=replace(job.setup, **changes))


def trainer_arguments(job: Job) -> dict[str, Any]:
    """The user's, if the subject takes them."""
    return job.setup.trainer if SUBJECTS[job.subject].is_trainer else {}


def backend_of(job: Job) -> Backend:
    entry = SUBJECTS[job.subject]
    return job.setup.backend if entry.follows_backend else entry.fits[0]


def own_training(job: Job, directory: str) -> Trial:
    """With the config's own optimizer, clipping and schedule."""
    subject = SUBJECTS[job.subject]
    config = job.setup.deepspeed if backend_of(job) == "deepspeed" else {}
    is_scheduled = subject.is_trainer or not (subject.engine or "optimizer" in config)
    trainer = job.setup.trainer if subject.is_trainer else None
    recipe = own_recipe(config, trainer, "linear" if is_scheduled else "constant")
    # Trainer's promise for ragged counts is a separate one, and is checked apart.
    ragged = not subject.token_mean or load_specimen(job.model, job.seed, directory).task.given
    variant = f"with {recipe.title}"
    return Trial(job=job, directory=directory, variant=variant, recipe=recipe, steps=STEPS, ragged=ragged)
