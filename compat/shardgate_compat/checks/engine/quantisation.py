"""After quantisation for ZeRO-Inference, every weight is within half a step of its own group."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine.scenarios import engines, rounding
from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict


@dataclass(frozen=True)
class _Case:
    layer: type[nn.Linear] | type[nn.Embedding]
    shape: tuple[int, int]
    bits: int
    size: int
    dim: int
    #: The groups' spreads are powers of two from the first up to the second.
    exponents: tuple[int, int] = (-4, 3)

    def __str__(self) -> str:
        rows, columns = self.shape
        return f"{rows} x {columns} at {self.bits} bits, in groups of {self.size} along dimension {self.dim}"

    def groups(self, weight: Tensor) -> Tensor:
        """One group a row."""
        return weight.movedim(self.dim, -1).reshape(-1, self.size)

    def weight(self, seed: int) -> Tensor:
        """Groups differ in spread and offset, so that a mix-up is far out. One is constant."""
        generator = torch.Generator().manual_seed(seed)
        count = self.shape[0] * self.shape[1] // self.size
        spreads = 2.0 ** torch.randint(*self.exponents, (count, 1), generator=generator)
        order = torch.rand(count, self.size, generator=generator).argsort(1)
        values = (order + torch.rand(count, self.size, generator=generator)) / self.size
        groups = spreads * (values + torch.randn(count, 1, generator=generator))
        groups[1] = 0.25
        return groups.view(-1, self.shape[self.dim]).movedim(-1, self.dim).contiguous().half()


_VARIANTS = {
    "uneven shapes": tuple(
        _Case(layer, shape, bits, size, dim)
        for bits in (4, 8)
        for layer, shape, size, dim in (
            (nn.Linear, (7, 60), 20, 1),
            (nn.Linear, (96, 12), 32, 0),
            (nn.Embedding, (5, 36), 36, 1),
        )
    ),
    # DeepSpeed has a kernel of its own for groups of a multiple of 8 along the rows.
    "768 x 768 in 32 and 48 groups a row": tuple(
        _Case(nn.Embedding, (768, 768), bits, size, 1) for bits in (4, 8) for size in (24, 16)
    ),
    "narrow groups": (_Case(nn.Linear, (7, 60), 8, 20, 1, exponents=(-10, -6)),),
}


def check(bench: Bench) -> Iterator[Result]:
    # DeepSpeed quantises nothing else.
    half = bench.with_setup(precision="fp16")
    for variant, cases in _VARIANTS.items():
        decide = partial(_decide, bench.job, cases)
        yield half.scenario("quantisation", variant, _restore, cases, decide=decide)


class _Model(nn.Module):
    """Returns the weights that its layers compute with."""

    def __init__(self, cases: tuple[_Case, ...], seed: int) -> None:
        super().__init__()
        self.cases = cases
        for index, case in enumerate(cases):
            rows, columns = case.shape
            layer = (
                nn.Linear(columns, rows, bias=False)
                if case.layer is nn.Linear
                else nn.Embedding(rows, columns)
            )
            layer.weight = nn.Parameter(case.weight(seed))
            self.add_module(f"layer{index}_", layer)

    def forward(self, device: torch.device) -> list[Tensor]:
        return [
            layer(torch.eye(case.shape[1], dtype=torch.half, device=device)).T
            if case.layer is nn.Linear
            else layer(torch.arange(case.shape[0], device=device))
            for case, layer in zip(self.cases, self.children(), strict=True)
        ]


def _restore(job: Job, cases: tuple[_Case, ...]) -> list[Tensor]:
    # DeepSpeed collects garbage after every layer, which is slow with all that was imported in sight.
    gc.freeze()
    rules = {
        f"layer{index}_": {"num_bits": c.bits, "group_size": c.size, "group_dim": c.dim, "symmetric": False}
        for index, c in enumerate(cases)
    }
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    config = engines.plain_config(zero, "fp16", weight_quantization={"post_init_quant": rules})
    device = engines.device_of(job)
    model: nn.Module = _Model(cases, job.seed).to(device)
    if engines.is_deepspeed(job):
        model = _quantised_by_deepspeed(job, model, config)
    engine = engines.start_engine(job, model, config)
    try:
        with torch.no_grad():
            return [weight.cpu() for weight in engine.module.eval()(device)]
    except ValueError as error:
        if "not been implemented on CPU" not in str(error):
            raise
        raise Unchecked("DeepSpeed restores these groups with a CUDA kernel: use --device cuda.") from None


def _quantised_by_deepspeed(job: Job, model: nn.Module, config: dict[str, object]) -> nn.Module:
    try:
        from deepspeed.inference.quantization.quantization import _init_group_wise_weight_quantization
    except ImportError as error:
        raise Unchecked(f"This release's weight quantisation cannot be imported: {error}") from None
    library = engines.library_of(job)
    library.init_distributed()
    library.zero.Init(module=model, config_dict_or_path=config)
    quantised: nn.Module = _init_group_wise_weight_quantization(model, config)
    return quantised


def _decide(job: Job, cases: tuple[_Case, ...], ranks: list[list[Tensor]]) -> Verdict:
    verdicts = [
        _judge(case, case.weight(job.seed), restored)
        for weights in ranks
        for case, restored in zip(cases, weights, strict=True)
    ]
    return max(verdicts, key=lambda verdict: (verdict.error or 0) / (verdict.tolerance or 1))


def _judge(case: _Case, weight: Tensor, restored: Tensor) -> Verdict:
    """The error and the tolerance are in steps."""
    if torch.equal(weight, restored):
        raise Unchecked(f"A weight of {case} came back unchanged: it was not quantised.")
    groups, got = case.groups(weight).double(), case.groups(restored).double()
    spread = groups.amax(1, keepdim=True) - groups.amin(1, keepdim=True)
    step = spread / (2**case.bits - 1)
    # In fp16, five roundings are relative to the spread: its own, the scale's, the subtraction, the product
    # and the quotient. The last addition's is relative to the weight.
    unit, least = rounding.roundoff(torch.half), torch.finfo(torch.half).smallest_normal
    bound = step / 2 + unit * (5 * spread + groups.abs() + step + 2 * least)
    gap = (got - groups).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    group, index = divmod(int((gap / bound).argmax()), case.size)
    size = float(step[group]) or float(bound[group, index])
    error, tolerance = float(gap[group, index]) / size, float(bound[group, index]) / size
    if error <= tolerance:
        return Verdict("pass", error=error, tolerance=tolerance)
    wrong = (gap > bound).any(1)
    reason = (
        f"In a weight of {case}, {int(wrong.sum())} of {len(wrong)} groups are out. In group {group}, which "
        f"spans {float(spread[group]):.3g}, {groups[group, index]:.5g} came back as {got[group, index]:.5g}: "
        f"{error:.3g} steps away."
    )
    fix = None
    if flat := bool((got[wrong].amax(1) == got[wrong].amin(1)).all()):
        reason += " Each of those groups came back as a single value."
        fix = "Leave layers with such narrow groups out of weight_quantization."
    return Verdict("fault", reason, "collapsed" if flat else "values", error, tolerance, fix=fix)
