"""Trains on gradients that are chosen to the bit, so that fp32's tolerance holds in any precision."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardgate_compat.checks.engine.scenarios import engines
from shardgate_compat.libraries.readers import reader_of
from shardgate_compat.protocol import Job
from shardgate_compat.protocol.verdict import Verdict

SIZES = (40, 7, 33, 21)
ACCUMULATE = 4
#: Kernels take betas in fp32, where 1 - 0.999 is off by about a tenth of this.
_TOLERANCE = 1e-4

MakeOptimizer = Callable[[Any], torch.optim.Optimizer]


@dataclass(frozen=True)
class Update:
    """One rank's account of a step. The weights are the master ones, and flat."""

    before: Tensor
    after: Tensor
    lr: float
    next_lr: float
    #: As it reached the model in the backward pass.
    loss_scale: float
    #: How often the optimizer was stepped during set-up, which DeepSpeed does to allocate its state.
    primed: int


def exact_gradients(job: Job, steps: int) -> Tensor:
    """By [step][rank][micro-batch]. Each element comes from one rank, so even bf16 holds every sum."""
    generator = torch.Generator().manual_seed(job.seed)
    values = torch.randint(-2, 3, (steps, job.world, ACCUMULATE, sum(SIZES)), generator=generator)
    mine = torch.arange(sum(SIZES)) % job.world == torch.arange(job.world).view(-1, 1, 1)
    return (values * mine * job.world * ACCUMULATE).double()


def config_for(job: Job, **keys: Any) -> dict[str, Any]:
    """The job's precision and ZeRO section, with buckets that fill and parameters that stage 3 shards."""
    zero = engines.zero_of(job) | {"reduce_bucket_size": 64, "stage3_param_persistence_threshold": 0}
    zero.pop("param_persistence_threshold", None)
    return engines.plain_config(zero, job.setup.precision, gradient_accumulation_steps=ACCUMULATE, **keys)


class _Layer(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.arange(1, size + 1) / 256)

    def forward(self, gradient: Tensor) -> Tensor:
        return (self.weight.float() * gradient).sum()


class DictatedModel(nn.Module):
    """Its gradient is its input."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(_Layer, sizes))
        self.sizes, self.upstream = sizes, 0.0

    def forward(self, gradient: Tensor, idle: Collection[int] = ()) -> Tensor:
        parts = enumerate(zip(self.layers, gradient.split(self.sizes), strict=True))
        terms = torch.stack([layer(part) for index, (layer, part) in parts if index not in idle])
        terms.register_hook(lambda grad: setattr(self, "upstream", float(grad[0])))
        return terms.sum()


class Training:
    """Inside a rank. Every rank must make each call."""

    def __init__(self, job: Job, config: dict[str, Any], make_optimizer: MakeOptimizer) -> None:
        self._device = engines.device_of(job)
        self.model = DictatedModel(SIZES).to(self._device)
        self._optimizer = make_optimizer(self.model.parameters())
        primed: list[None] = []
        with self._optimizer.register_step_pre_hook(lambda *_: primed.append(None)):
            self.engine = engines.start_engine(job, self.model, config, self._optimizer)
        self._primed, self._weights = len(primed), reader_of(self.engine)

    def weights(self) -> tuple[Tensor, Tensor]:
        """The master weights, and those that run."""
        read = self._weights.read()
        return torch.cat(list(read.master.values())).double(), torch.cat(list(read.running.values()))

    def step(self, gradients: Tensor, idle: Collection[int] = ()) -> Update:
        """`gradients` is by [rank][micro-batch]. The layers in `idle` do not run on this rank."""
        before, lr = self.weights()[0], self._lr()
        for gradient in gradients[dist.get_rank()]:
            self.engine.backward(self.engine(gradient.to(self._device, torch.float32), idle))
            self.engine.step()
        loss_scale = self.model.upstream * ACCUMULATE
        return Update(before, self.weights()[0], lr, self._lr(), loss_scale, self._primed)

    def _lr(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])


def train(job: Job, config: dict[str, Any], make_optimizer: MakeOptimizer, gradients: Tensor) -> list[Update]:
    """The body of a rank."""
    training = Training(job, config, make_optimizer)
    return [training.step(of_step) for of_step in gradients]


class Replay:
    """The same optimizer in float64. It must have no weight decay, so that its updates need no weights."""

    def __init__(self, make_optimizer: MakeOptimizer, primed: int) -> None:
        self._update = torch.zeros(sum(SIZES), dtype=torch.float64)
        self._optimizer = make_optimizer([self._update])
        for _ in range(primed):
            self._step(torch.zeros_like(self._update), 0.0)

    def compare(self, gradients: Tensor, ranks: Sequence[Update], what: str, cause: str) -> Verdict:
        """Take the step that `ranks` took on these gradients, and judge theirs."""
        self._step(gradients.mean((0, 1)), ranks[0].lr)
        true, size = self._update, float(self._update.abs().max())
        seen = torch.stack([step.after - step.before for step in ranks])
        gaps = ((seen - true) / size).abs().nan_to_num(nan=1e30, posinf=1e30)
        error = float(gaps.max())
        tolerance = _TOLERANCE + torch.finfo(torch.float32).eps * float(ranks[0].before.abs().max()) / size
        if error <= tolerance:
            return Verdict("pass", error=error, tolerance=tolerance)
        rank, index = divmod(int(gaps.argmax()), len(true))
        reason = (
            f"{what}: {int((gaps[rank] > tolerance).sum())} of {len(true)} weights moved wrongly. "
            f"Weight {index} moved by {seen[rank, index]:.6g} where it should by {true[index]:.6g}."
        )
        return Verdict("fault", reason, cause, error, tolerance)

    def _step(self, gradient: Tensor, lr: float) -> None:
        self._update.zero_().grad = gradient
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()


def judge_updates(
    make_optimizer: MakeOptimizer, gradients: Tensor, what: str, cause: str, ranks: list[list[Update]]
) -> Verdict:
    """The first wrong step's verdict, or else that of the step that came closest. `what` takes its number."""
    replay = Replay(make_optimizer, ranks[0][0].primed)
    verdicts = [
        replay.compare(gradients[index], steps, what.format(index + 1), cause)
        for index, steps in enumerate(zip(*ranks, strict=True))
    ]
    closest = max(verdicts, key=lambda verdict: verdict.error or 0.0)
    return next((verdict for verdict in verdicts if verdict.status == "fault"), closest)
