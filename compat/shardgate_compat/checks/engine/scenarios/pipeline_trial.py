"""A pipeline to train: its layers, its samples and its loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardgate_compat.checks.engine.scenarios.engines import library_of, start_engine, zero_of
from shardgate_compat.models import tasks
from shardgate_compat.models.miniatures import WithLoss
from shardgate_compat.models.specimen import Specimen
from shardgate_compat.protocol import Adjustment, Job
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.templates.deepspeed_config import deepspeed_config
from shardgate_compat.templates.recipe import plain_recipe
from shardgate_compat.templates.supplies import Supplies
from shardgate_compat.templates.trial import Trial, with_setup

#: The gradient is read from the weights, so a step must be far larger than their rounding.
_LR = 0.25
TIE = "ends"
WIDTH, LAYERS_A_STAGE = 13, 3


def pipeline_layers(stages: int, seed: int, tied: bool) -> list[nn.Module]:
    """Three layers a stage, with values that every precision holds.

    With `tied` the first layer is also the last, as an embedding is.
    """
    generator = torch.Generator().manual_seed(seed)
    layers: list[nn.Module] = []
    for _ in range(stages):
        middle = nn.Sequential(nn.Linear(WIDTH, 17), nn.Tanh(), nn.Linear(17, WIDTH))
        layers += [nn.Linear(WIDTH, WIDTH, bias=False), middle, nn.Linear(WIDTH, WIDTH, bias=False)]
    for parameter in nn.Sequential(*layers).parameters():
        values = parameter.shape[-1] ** -0.5 * torch.randn(parameter.shape, generator=generator)
        parameter.data = values.bfloat16().half().float()
    if tied:
        layers[-1] = layers[0]
    return layers


@dataclass(frozen=True, kw_only=True)
class PipelineTrial(Trial):
    """Its job's world is the number of replicas of the pipeline."""

    stages: int = 2
    tied: bool = False

    @property
    def specimen(self) -> Specimen:
        layers = pipeline_layers(self.stages, self.job.seed, self.tied)
        task = tasks.regression((WIDTH,), (WIDTH,))
        return Specimen(WithLoss(nn.Sequential(*layers), task), task, WIDTH)


def pipeline_trial(job: Job, *, tied: bool = False) -> PipelineTrial:
    """From four ranks on, an even number holds two replicas, so that gradients are also reduced."""
    if job.world < 2:
        raise Unchecked("A pipeline needs two ranks or more. Add --world 2.")
    replicas = 2 if job.world >= 4 and job.world % 2 == 0 else 1
    zero, changes = zero_of(job), []
    if zero["stage"] > 1:
        zero = {"stage": 1}
        changes.append(Adjustment("zero_optimization", "changed", "plain stage 1, the most a pipeline takes"))
    if zero.pop("round_robin_gradients", False):
        detail = "in a pipeline, whose master weights could then not be read"
        changes.append(Adjustment("zero_optimization.round_robin_gradients", "not exercised", detail))
    job = with_setup(job, deepspeed=job.setup.deepspeed | {"zero_optimization": zero})
    return PipelineTrial(
        job=dataclasses.replace(job, world=replicas),
        directory=".",
        variant="tied layers" if tied else "separate layers",
        recipe=dataclasses.replace(plain_recipe(_LR), adjustments=tuple(changes)),
        steps=2,
        ragged=False,
        stages=job.world // replicas,
        tied=tied,
    )


def stage_of(name: str) -> int:
    """The first stage that holds the parameter of this name."""
    return int(name.split(".")[1]) // LAYERS_A_STAGE


def start_pipeline(trial: PipelineTrial, model: nn.Module, config: dict[str, Any], lr: float) -> Any:
    """Collective: the engine for a copy of the trial's model, with plain SGD."""
    library = library_of(trial.job)
    library.init_distributed()
    layers: list[Any] = list(cast(nn.Sequential, model.get_submodule("model")))
    first = layers[0].state_dict()
    if trial.tied:
        layers[0] = layers[-1] = library.pipe.TiedLayerSpec(TIE, nn.Linear, WIDTH, WIDTH, bias=False)
    module = library.PipelineModule(
        layers,
        num_stages=trial.stages,
        loss_fn=squared_error,
        partition_method="uniform",
        activation_checkpoint_interval=config.get("pipeline", {}).get("activation_checkpoint_interval", 0),
    )
    for layer in module.tied_modules.values():
        layer.load_state_dict(first)
    return start_engine(trial.job, module, config, torch.optim.SGD(module.parameters(), lr=lr))


def squared_error(output: Tensor, labels: Tensor) -> Tensor:
    return functional.mse_loss(output.float(), labels.float())


def train(trial: PipelineTrial, supplies: Supplies, observe: Callable[[Any], object] = id) -> Any:
    """`observe` gets the engine before the first step, and after each."""
    config = deepspeed_config(trial, supplies.adjustments)
    engine = start_pipeline(trial, supplies.model, config, trial.recipe.options["lr"])
    observe(engine)
    for window in supplies.steps():
        loss = engine.train_batch((batch["inputs"], batch["labels"]) for batch in window)
        supplies.log([loss.item()])
        observe(engine)
    return engine
