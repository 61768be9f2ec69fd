"""The subjects and checks by name, for the planner outside a cell and the worker inside. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shardgate_compat.protocol import Backend, Setup, extensions

#: The built-in models, which need torch alone.
MINIATURES = ("miniature", "idle-layer", "with-logits", "mlp")
#: What ends the name of a model that is wrapped in LoRA.
LORA = "+lora"
#: The libraries under test, each after those that it builds on.
LIBRARIES = ("torch", "transformers", "accelerate", "deepspeed")


@dataclass(frozen=True)
class SubjectEntry:
    summary: str
    #: Where its code is.
    module: str
    #: The backends of the configs that it is run for when no subject is named.
    fits: tuple[Backend, ...]
    #: What it needs besides torch.
    packages: tuple[str, ...] = ()
    #: Whether it runs on the backend that the config names.
    follows_backend: bool = False
    default_model: str = "miniature"
    #: The subject that it is a variety of. That one's checks run on it too.
    like: str = ""
    #: The module with DeepSpeed's calls (``initialize``, ``zero``, ``pipe``), if it drives one directly.
    engine: str = ""
    #: Whether a config's optimizer is one of DeepSpeed's compiled kernels.
    compiled_optimizers: bool = True
    #: Whether it takes a bucket size with no DeepSpeed config.
    takes_bucket: bool = False
    #: Whether it is a Trainer: it takes ``trainer.*`` arguments, builds the optimizer and the schedule from
    #: them, logs one loss a step, and saves tied weights only for transformers' own models.
    is_trainer: bool = False
    #: Whether it promises the mean over all of a step's tokens, not the mean of the micro-batches' means.
    token_mean: bool = False
    #: Whether it divides an epoch's short last window by the whole accumulation count.
    underweights_last_window: bool = False
    #: Whether it advances the script's scheduler once for each rank in every step.
    schedules_per_rank: bool = False


def always(setup: Setup) -> bool:
    return True


def on_request(setup: Setup) -> bool:
    """For a check that no config bears on: it runs with ``--only NAME`` or ``--only all``."""
    return False


def _has_pipeline(setup: Setup) -> bool:
    """with a `pipeline` section"""
    return "pipeline" in setup.deepspeed


def _names_communication_type(setup: Setup) -> bool:
    """with `communication_data_type`"""
    return bool(setup.deepspeed.get("communication_data_type"))


def _is_stage_3(setup: Setup) -> bool:
    """at stage 3"""
    return bool(setup.deepspeed.get("zero_optimization", {}).get("stage") == 3)


@dataclass(frozen=True)
class CheckEntry:
    summary: str
    #: Where its code is.
    module: str
    #: The subjects that it means anything for. Empty for all.
    subjects: tuple[str, ...] = ()
    #: Whether it bears on this config, and so runs when no check is named. The docs quote its docstring.
    usual: Callable[[Setup], bool] = always
    #: What it needs besides the subject's own packages.
    packages: tuple[str, ...] = ()

    def covers(self, subject: str) -> bool:
        like = SUBJECTS[subject].like if subject in SUBJECTS else ""
        return not self.subjects or subject in self.subjects or like in self.subjects


#: The module of the checks that are a row in its table, and have no module of their own.
TRIALS = "shardgate_compat.checks.configs.table"
_ANY: tuple[Backend, ...] = ("ddp", "deepspeed", "fsdp")
_ENGINES = ("reference", "deepspeed")

_WITH_LOADER = ("accelerate", "trainer")

SUBJECTS = {
    "reference": SubjectEntry(
        "shardgate's own engine",
        "shardgate_compat.templates.reference",
        ("deepspeed",),
        engine="shardgate_engine",
        compiled_optimizers=False,
    ),
    "ddp": SubjectEntry(
        "torch's DistributedDataParallel", "shardgate_compat.templates.ddp", ("ddp",), takes_bucket=True
    ),
    "fsdp2": SubjectEntry("torch's fully_shard", "shardgate_compat.templates.fsdp2", ("fsdp",)),
    "accelerate": SubjectEntry(
        "a training loop under Accelerator",
        "shardgate_compat.templates.accelerate",
        _ANY,
        packages=("accelerate",),
        follows_backend=True,
        underweights_last_window=True,
        schedules_per_rank=True,
    ),
    "trainer": SubjectEntry(
        "transformers' Trainer",
        "shardgate_compat.templates.trainer",
        _ANY,
        packages=("transformers", "accelerate"),
        follows_backend=True,
        default_model="llama",
        is_trainer=True,
        token_mean=True,
    ),
    "deepspeed": SubjectEntry(
        "DeepSpeed, called directly",
        "shardgate_compat.templates.deepspeed",
        ("deepspeed",),
        packages=("deepspeed",),
        engine="deepspeed",
    ),
}

#: The subject of a user's own command.
COMMAND = "command"
#: The subject that starts a Trainer script with a config, and checks that command.
LAUNCH = "launch"
#: The check that compares two runs of a command, and its causes in the order in which things happen.
DRIFT = "drift"
STAGES = ("settings", "weights", "data", "forward", "loss", "gradient", "optimizer", "update", "saved")
#: What must hold for a command. Each runs wherever it applies.
COMMAND_CHECKS = {
    "gradients": "The optimizer gets the gradient of the step's samples, however they are split.",
    "loss": "The loss that the framework reports is the one that it trains on.",
    "clipping": "The whole, unscaled gradient is clipped once a step, by its norm over all ranks.",
    "optimizer": "Each step moves the weights as the job's optimizer would in float64.",
    "lr": "The schedule advances once a step, after the optimizer, alike on all ranks, and fits the job.",
    "agreement": "All ranks start from the same weights, and have the same weights after each step.",
    "ownership": "An optimizer holds each parameter that gets a gradient, once, and none is cut off.",
    "samples": "Ranks and loader workers see different samples, and an epoch trains each once.",
    "shuffling": "A loader that shuffles does so anew in each epoch.",
    "randomness": "Ranks, loader workers and epochs do not repeat each other's noise or augmentation.",
    "modes": "Trained layers run in training mode, and an evaluation has no dropout and changes nothing.",
    "last-window": "An epoch's short last accumulation window is trained, and weighted rightly.",
    "packing": "No token is influenced by another document in its row, by padding or by the future.",
    "targets": "A prediction's target is the token after the last that it sees. The loss fits its inputs.",
    "evaluation": "Each held-out sample counts once on any number of ranks, and is not trained on.",
    "saved-weights": "What the script saves holds every trained tensor, whole, with its trained values.",
    "resume": "A resumed run has the samples, rates and weights of the unbroken one.",
}

CHECKS = {
    "gradients": CheckEntry(COMMAND_CHECKS["gradients"], TRIALS),
    "loss": CheckEntry(COMMAND_CHECKS["loss"], TRIALS),
    "clipping": CheckEntry(COMMAND_CHECKS["clipping"], TRIALS),
    "optimizer": CheckEntry(COMMAND_CHECKS["optimizer"], TRIALS),
    "lr": CheckEntry(COMMAND_CHECKS["lr"], TRIALS),
    "agreement": CheckEntry(COMMAND_CHECKS["agreement"], TRIALS),
    "ownership": CheckEntry(COMMAND_CHECKS["ownership"], TRIALS),
    "samples": CheckEntry(COMMAND_CHECKS["samples"], TRIALS, subjects=_WITH_LOADER),
    "together": CheckEntry(
        "The packages import, and take a step together.",
        TRIALS,
        usual=on_request,
    ),
    "last-window": CheckEntry(COMMAND_CHECKS["last-window"], TRIALS, subjects=_WITH_LOADER, usual=on_request),
    "first-label": CheckEntry(
        "A causal model's first label, which is never predicted, is not counted either.",
        TRIALS,
        subjects=("trainer",),
        usual=on_request,
    ),
    "model-shapes": CheckEntry(
        "Gradients are right for a layer that runs on some steps only, and with logits beside the loss.",
        TRIALS,
        usual=on_request,
    ),
    "groups": CheckEntry(
        "Empty and wholly frozen parameter groups train, with a scheduler too.",
        TRIALS,
        subjects=("reference", "ddp", "fsdp2", "deepspeed"),
        usual=on_request,
    ),
    "schedules": CheckEntry(
        "Every common warm-up schedule gives each group its own rate, whichever the config names.",
        TRIALS,
        subjects=("reference", "trainer", "deepspeed"),
        usual=on_request,
    ),
    "resume": CheckEntry(
        COMMAND_CHECKS["resume"],
        "shardgate_compat.checks.configs.resuming",
        subjects=("reference", "accelerate", "trainer", "deepspeed"),
        usual=on_request,
    ),
    "accessor": CheckEntry(
        "safe_get_full_fp32_param returns the parameter that it was asked for.",
        TRIALS,
        subjects=("deepspeed",),
        usual=on_request,
    ),
    "gather-metrics": CheckEntry(
        "gather_for_metrics returns every evaluated sample once, with and without drop_last.",
        "shardgate_compat.checks.launch.gather_metrics",
        subjects=("accelerate",),
        usual=on_request,
    ),
    "pipeline": CheckEntry(
        "Every stage of a pipeline gets the true gradient, and train_batch returns the true loss.",
        "shardgate_compat.checks.engine.pipeline",
        subjects=_ENGINES,
        usual=_has_pipeline,
    ),
    "pipeline-clipping": CheckEntry(
        "A pipeline clips by the norm over all its stages, in which a tied layer counts once.",
        "shardgate_compat.checks.engine.pipeline_clipping",
        subjects=_ENGINES,
        usual=_has_pipeline,
    ),
    "reduce-scatter": CheckEntry(
        "A mean over ranks is exact on integers, and within a derived bound in fp32, bf16 and fp16.",
        "shardgate_compat.checks.engine.reduce_scatter",
        subjects=("reference", "ddp", "fsdp2", "deepspeed"),
        usual=_names_communication_type,
    ),
    "persistence": CheckEntry(
        "zero.Init keeps whole the parameters that both thresholds allow, and offloads none of those.",
        "shardgate_compat.checks.engine.persistence",
        subjects=_ENGINES,
        usual=_is_stage_3,
    ),
    "growth": CheckEntry(
        "No state grows with the step count, and a pipeline's timers can be read on every rank.",
        "shardgate_compat.checks.engine.growth",
        subjects=_ENGINES,
        usual=on_request,
    ),
    "process-group": CheckEntry(
        "Whoever initialises first, there is one default process group, and it keeps the user's timeout.",
        "shardgate_compat.checks.launch.process_group",
        subjects=("reference", "accelerate", "deepspeed"),
        usual=on_request,
    ),
    "overflow": CheckEntry(
        "An fp16 step that overflows is skipped on all ranks, and the loss scale backs off and grows again.",
        "shardgate_compat.checks.engine.overflow",
        subjects=_ENGINES,
        usual=on_request,
    ),
    "fp32-state": CheckEntry(
        "Beside a 16-bit model, master weights, moments and, if asked, gradient sums are as exact as fp32.",
        "shardgate_compat.checks.engine.fp32_state",
        subjects=_ENGINES,
        usual=on_request,
    ),
    "reported-norm": CheckEntry(
        "The gradient norm that is reported is the true one, before clipping.",
        TRIALS,
        subjects=("reference", "trainer", "deepspeed"),
        usual=on_request,
    ),
    "broadcast": CheckEntry(
        "Ranks that build the model from different seeds all start from rank 0's weights.",
        TRIALS,
        subjects=("reference", "ddp", "deepspeed"),
        usual=on_request,
    ),
    "uneven-ranks": CheckEntry(
        "A layer that runs on some ranks only gets the mean over all ranks of its gradient.",
        "shardgate_compat.checks.engine.uneven_ranks",
        subjects=_ENGINES,
        usual=on_request,
    ),
    "weight-edits": CheckEntry(
        "What one rank writes into a weight under GatheredParameters reaches every rank.",
        "shardgate_compat.checks.engine.weight_edits",
        subjects=_ENGINES,
        usual=on_request,
    ),
    "persistence-offload": CheckEntry(
        "As persistence, with parameters offloaded whether or not the config offloads them.",
        "shardgate_compat.checks.engine.persistence_offload",
        subjects=_ENGINES,
        usual=on_request,
    ),
    "shuffling": CheckEntry(
        COMMAND_CHECKS["shuffling"],
        TRIALS,
        subjects=("trainer",),
        usual=on_request,
    ),
    "inference": CheckEntry(
        "Under ZeRO-3, each rank generates from its own prompt what one process would, and none hangs.",
        "shardgate_compat.checks.engine.inference",
        subjects=_ENGINES,
        usual=on_request,
        packages=("transformers", "accelerate"),
    ),
    "quantisation": CheckEntry(
        "A weight quantised to 4 or 8 bits is within half a step of its own group.",
        "shardgate_compat.checks.engine.quantisation",
        subjects=_ENGINES,
        usual=on_request,
    ),
    "attention-masks": CheckEntry(
        "Boolean, integer and additive attention masks agree, and padding changes no logit.",
        "shardgate_compat.checks.engine.attention_masks",
        subjects=_ENGINES,
        usual=on_request,
        packages=("transformers", "accelerate"),
    ),
    "launcher-arguments": CheckEntry(
        "torchrun, accelerate launch and deepspeed hand every rank a script's arguments byte for byte.",
        "shardgate_compat.checks.launch.launcher_arguments",
        subjects=("reference", "ddp", "fsdp2", "accelerate", "deepspeed"),
        usual=on_request,
    ),
}

# Only Trainer can be taken after: the others have checks that call their library, and not their loop.
SUBJECTS |= extensions.added(
    extensions.SUBJECT_GROUP, SubjectEntry, SUBJECTS, {"trainer": SUBJECTS["trainer"]}
)
CHECKS |= extensions.added(extensions.CHECK_GROUP, CheckEntry, CHECKS)


def packages_needed(
    subject: str, backend: Backend, model: str, checks: Iterable[str] = ()
) -> tuple[str, ...]:
    """The distributions without which this job cannot run."""
    entry = SUBJECTS[subject]
    needed = ["torch", *entry.packages, *(name for check in checks for name in CHECKS[check].packages)]
    if entry.follows_backend and backend == "deepspeed":
        needed.append("deepspeed")
    if model.endswith(LORA):
        needed += ["transformers", "peft"]
    elif model not in MINIATURES and ":" not in model:
        needed.append("transformers")
    return tuple(dict.fromkeys(needed))
