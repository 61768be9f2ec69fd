"""Fits transformers' Trainer, and so TRL's: two short epochs, each with a short last window."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Mapping, Sized
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardgate_compat.command import guard
from shardgate_compat.command.events import Framework, Logged, LossInputs, Planned, Promises
from shardgate_compat.command.harness import Harness
from shardgate_compat.command.traced import Scaled
from shardgate_compat.libraries.torch.data import first_rows
from shardgate_compat.libraries.transformers import schedule, tracing
from shardgate_compat.libraries.transformers.documented import (
    Scorer,
    documented_loss,
    generation_of,
    promised_loss,
    shift_smoothed_labels,
)
from shardgate_compat.observe.places import users_line
from shardgate_compat.observe.steps import RECORDED
from shardgate_compat.patches import around, when_imported

STEPS = 4
#: The steps after which the first epoch ends, and that lie inside the second.
_EPOCH_END, _MID_EPOCH = 2, 3
_PROMISES = Promises(
    counts_labels=True,
    scale_fix="Trainer expects a loss that is divided by num_items_in_batch. For one that is a plain mean, "
    "set trainer.model_accepts_loss_kwargs = False.",
    steps_each_batch=True,
    logs_loss=True,
    trains_last_window=True,
    resumes_data=True,
    steps_to_resume=STEPS,
)
_CAPS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "warmup_steps": 1,
    "max_length": 256,
    "max_seq_length": 256,
    "max_prompt_length": 128,
    "max_completion_length": 16,
    "max_new_tokens": 16,
}
_OFF: dict[str, Any] = {
    **dict.fromkeys(("push_to_hub", "eval_on_start", "auto_find_batch_size"), False),
    **dict.fromkeys(("resume_from_checkpoint", "save_total_limit", "evaluation_strategy"), None),
    **{"use_vllm": False, "torch_compile": False, "report_to": "none"},
}
_GPU_ONLY = ("tf32", "use_liger_kernel", "activation_offloading")
_SILENT = {
    "logging_strategy": "steps",
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "disable_tqdm": True,
}
#: How many rows TRL gets to tokenize and pack.
_PREPARED = 256
_EVALUATED = 8


def fit_trainer(harness: Harness) -> None:
    patch = harness.process.patch
    real: dict[str, Any] = {}
    when_imported("transformers.trainer", lambda module: _cut_data(harness, module.Trainer))

    @patch("transformers.training_args:TrainingArguments.__post_init__", needed_by=("loss", "resume"))
    def settle(original: Any, args: Any) -> None:
        real.update(schedule.real_arguments(args))
        tracing.note_arguments(harness, args)
        _fit_arguments(harness, args)
        tracing.follow_step_size(harness, args)
        original(args)

    @patch("transformers.trainer:Trainer.train", needed_by=("gradients", "loss", "last-window", "resume"))
    def train(
        original: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        real.update(max_steps=trainer.args.max_steps, num_train_epochs=trainer.args.num_train_epochs)
        harness.player.play = partial(
            schedule.play, harness.player, trainer, real, trainer.train_dataset, trainer.lr_scheduler
        )
        by_epochs, harness.budget.steps = trainer.args.max_steps <= 0, STEPS
        harness.held_out.read_given(trainer.train_dataset, trainer.eval_dataset)
        harness.checkpoints.keeps_files = False
        _shorten(harness, trainer)
        _watch(harness, trainer, by_epochs)
        _evaluate_at_the_end(trainer)
        return original(trainer, _checkpoint_to_resume(harness, trainer.args), *args, **kwargs)

    @patch("transformers.trainer:Trainer._load_best_model")
    def keep_last(*_: Any) -> None:
        """Only the last step was evaluated, so it is the best."""

    @patch("transformers.trainer:Trainer.create_model_card")
    def no_card(*_: Any, **__: Any) -> None:
        """It would ask the hub about the model."""


def _fit_arguments(harness: Harness, args: Any) -> None:
    def change(key: str, value: Any, kind: str = "changed") -> None:
        if getattr(args, key, None) not in (None, value, False, []) and getattr(args, key) != "no":
            harness.process.changed(key, f"{value}, from {getattr(args, key)}", kind)
        if hasattr(args, key):
            setattr(args, key, value)

    # A few micro-batches stay as they are, so that a wrong factor is the job's own.
    caps = _CAPS | {"gradient_accumulation_steps": 4 if args.gradient_accumulation_steps <= 4 else 2}
    if hasattr(args, "num_generations"):
        caps |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
        span = _steps_per_generation(harness, args, caps["gradient_accumulation_steps"])
        change("steps_per_generation", span)
        # A batch of generations lasts for two steps at most.
        caps["num_iterations"] = 1 if span and span > 1 else 2
        change("generation_batch_size", None)
        change("per_device_train_batch_size", 4, "capped")
        change("num_generations", 4 if args.num_generations > 2 else 2, "capped")
    if getattr(args, "sync_ref_model", False):
        caps["ref_model_sync_steps"] = 1
    for key, most in caps.items():
        if (getattr(args, key, None) or 0) > most:
            change(key, most, "capped")
    evaluates = (getattr(args, "evaluation_strategy", None) or getattr(args, "eval_strategy", "no")) != "no"
    for key, value in _OFF.items():
        change(key, value)
    if evaluates and (_needs_metric(args) or harness.spec.purpose == "train"):
        harness.process.changed("evaluation", "once, after the last step", "capped")
        args.eval_strategy, args.eval_steps = "steps", 1
    else:
        change("eval_strategy", "no")
        change("load_best_model_at_end", False)
    vars(args).update(_SILENT)
    if harness.spec.device == "cpu":
        args.use_cpu, args.ddp_backend = True, None
        for key in _GPU_ONLY:
            change(key, False, "not exercised")
        args.dataloader_pin_memory = False
        name = getattr(args.optim, "value", args.optim)
        if (
            "adamw" in name
            and name != "adamw_torch"
            and any(w in name for w in ("fused", "bit", "paged", "bnb"))
        ):
            change("optim", "adamw_torch")
    if harness.spec.alone:
        args.gradient_accumulation_steps, harness.repeater.batch_is_step = 1, True
    if args.save_strategy != "no":
        # A job is broken off only where the real one may be: not inside an epoch, or a batch of generations.
        whole = args.save_strategy == "epoch" or hasattr(args, "num_generations")
        change("save_strategy", "steps")
        change("save_steps", _EPOCH_END if whole else _MID_EPOCH)
    if (
        harness.spec.purpose != "resume"
        and args.output_dir
        and any(Path(args.output_dir).glob("checkpoint-*"))
    ):
        harness.process.changed(
            "output_dir", "starts empty, so that no checkpoint of the real job is resumed"
        )
        for checkpoint in Path(args.output_dir).glob("checkpoint-*"):
            guard.hide(checkpoint)


def _checkpoint_to_resume(harness: Harness, args: Any) -> str | None:
    """The job may name its folder anew at each launch, as after the time, so each run notes its own."""
    noted, own = harness.spec.scratch / "checkpoints", Path(args.output_dir, f"checkpoint-{args.save_steps}")
    if harness.spec.purpose != "resume":
        with noted.open("a") as file:
            print(own.absolute(), file=file)
        return None
    return next(filter(os.path.exists, [str(own), *noted.read_text().splitlines()]), str(own))


def _needs_metric(args: Any) -> bool:
    """As early stopping, a schedule that waits for a plateau and the choice of a best model do."""
    return bool(
        args.load_best_model_at_end or args.metric_for_best_model or "plateau" in args.lr_scheduler_type
    )


def _evaluate_at_the_end(trainer: Any) -> None:
    """A metric may fail on a few rows and a random model, so it is only computed if the training needs it."""
    from transformers import TrainerCallback

    metrics = trainer.compute_metrics

    class Once(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_evaluate = state.global_step >= state.max_steps
            trainer.compute_metrics = metrics if _needs_metric(args) else None

        def on_train_end(self, *_: Any, **__: Any) -> None:
            trainer.compute_metrics = metrics

    if getattr(trainer.args, "eval_strategy", "no") != "no":
        trainer.add_callback(Once())


def _steps_per_generation(harness: Harness, args: Any, most: int) -> int | None:
    """A batch of generations stays smaller than a step, as large, or larger."""
    rows = args.per_device_train_batch_size * (harness.spec.program.ranks or 1)
    given = (
        getattr(args, "steps_per_generation", 0) or (getattr(args, "generation_batch_size", 0) or 0) / rows
    )
    real = args.gradient_accumulation_steps
    if given in (0, real) or harness.spec.alone:
        return None
    return 1 if given < real else 2 * min(real, most)


def _cut_data(harness: Harness, base: Any) -> None:
    fitted: set[type] = set()

    def build(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(KeyError, TypeError):
            harness.player.trainer_factor *= max(len(kwargs["train_dataset"]) / _PREPARED, 1)
        held_out = kwargs.get("eval_dataset")
        harness.held_out.read_given(kwargs.get("train_dataset"), held_out)
        # Its last batch stays short, if it is.
        evaluated = _EVALUATED + (
            len(held_out) % 4 if isinstance(held_out, Sized) and not isinstance(held_out, dict) else 0
        )
        for key, count in (("train_dataset", _PREPARED), ("eval_dataset", evaluated)):
            if key in kwargs:
                kwargs[key] = first_rows(kwargs[key], count)
        original(trainer, *args, **kwargs)

    def new(kind: Any, *_: Any, **__: Any) -> Any:
        """A subclass may go through all of the data before it calls Trainer's own ``__init__``."""
        if kind not in fitted:
            fitted.add(kind)
            around(kind, "__init__")(build)
        return object.__new__(kind)

    base.__new__ = new


def _shorten(harness: Harness, trainer: Any) -> None:
    args = trainer.args
    if harness.tracer:
        harness.tracer.note_samples(trainer.train_dataset)
    repeats = args.max_steps <= 0 and args.num_train_epochs > 1
    args.max_steps = STEPS
    rows = args.train_batch_size * args.world_size // schedule.ranks_per_batch(trainer)
    if hasattr(args, "num_generations"):
        # Only a job that asks for several epochs gets two.
        if repeats and not harness.spec.alone:
            uses = args.num_generations * getattr(args, "num_iterations", 1)
            prompts = _EPOCH_END * args.gradient_accumulation_steps * rows // uses
            trainer.train_dataset = first_rows(trainer.train_dataset, prompts)
    elif hasattr(trainer.train_dataset, "__len__"):
        batches = args.gradient_accumulation_steps + 1 + harness.repeater.batch_is_step
        scaled = Scaled(step_samples=rows * args.gradient_accumulation_steps, samples=batches * rows)
        trainer.train_dataset = first_rows(trainer.train_dataset, tracing.samples_to_keep(harness, scaled))
        steps = math.ceil(len(trainer.train_dataset) / rows / args.gradient_accumulation_steps)
        args.max_steps, args.num_train_epochs = -1, math.ceil(STEPS / max(steps, 1))
    harness.process.changed("steps", f"{STEPS}, on the first rows of the data", "capped")


def _notable_settings(args: Any) -> tuple[str, ...]:
    sampling = getattr(args, "train_sampling_strategy", None)
    is_set = {
        "accumulation": args.gradient_accumulation_steps > 1,
        "label smoothing": args.label_smoothing_factor > 0,
        "tokens counted by rank": not getattr(args, "average_tokens_across_devices", False),
        "unseeded sampler": not getattr(args.accelerator_config, "use_seedable_sampler", True),
        "group_by_length": sampling == "group_by_length" or getattr(args, "group_by_length", False),
        "batch_rebalance": sampling == "batch_rebalance",
    }
    return tuple(name for name in is_set if is_set[name])


def _watch(harness: Harness, trainer: Any, by_epochs: bool) -> None:
    from transformers import TrainerCallback

    journal, args, promised = harness.process.journal, trainer.args, promised_loss(trainer)
    resumes = args.save_strategy != "no" and not getattr(args, "save_only_model", False)
    journal.write(
        Framework(
            type(trainer).__name__,
            users_line(),
            documented=promised,
            resumes=resumes,
            generates=hasattr(args, "num_generations"),
            promises=_PROMISES,
            settings=_notable_settings(args),
        )
    )
    # A run that undoes a model's split may get FSDP2 in its place.
    if harness.spec.alone or (harness.spec.dimensions and harness.spec.purpose in ("unsplit", "echo")):
        shift_smoothed_labels(trainer)
    if 0 < harness.watcher.steps.stored_steps < RECORDED:
        harness.watcher.steps.stored_steps = RECORDED
    own, calls = trainer.compute_loss, itertools.count()

    def compute_loss(model: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
        if harness.spec.purpose == "reference" and harness.experiment.inputs:
            score = Scorer(model, torch.float32 if harness.experiment.jitter else torch.float64)
            return documented_loss(
                promised, trainer, score, harness.experiment.inputs[harness.watcher.steps.most]
            ).float()
        if (
            promised
            and torch.is_grad_enabled()
            and harness.watcher.steps.recording
            and isinstance(inputs, Mapping)
        ):
            kept = {k: v for k, v in inputs.items() if isinstance(v, (torch.Tensor, int))}
            journal.write(LossInputs(kept | generation_of(trainer, next(calls)), torch.get_rng_state()))
        return own(model, inputs, *rest, **options)

    class Listener(TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            if by_epochs and args.max_steps <= 0:
                journal.write(Planned(trainer.state.max_steps, args.num_train_epochs))

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                journal.write(Logged(float(logs["loss"])))

    trainer.compute_loss = compute_loss
    trainer.add_callback(Listener())

    @around(trainer, "_calculate_rewards")
    def rewards(original: Any, *given: Any, **options: Any) -> Any:
        found = original(trainer, *given, **options)
        if found.nan_to_num().std(0).any():
            return found
        harness.process.changed(
            "rewards", "noise is added where all are equal, as a random model's often are"
        )
        return found + torch.rand(found.shape, generator=torch.Generator().manual_seed(0)).to(found.device)
