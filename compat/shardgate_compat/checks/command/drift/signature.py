"""A side that has no partner, as in a matrix, leaves a few figures by which others can be compared with it.

Nothing leads it. So its weights follow from their names, and its samples come in the data set's order.
"""

from __future__ import annotations

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from shardgate_compat.checks.command.case import CommandCase
from shardgate_compat.checks.command.drift.saved import saved_files
from shardgate_compat.checks.command.drift.start import STANDARD_ERRORS, origin_of
from shardgate_compat.checks.command.drift.trace import Trace, first_weights, orders_in, trace_of
from shardgate_compat.checks.command.drift.updates import OPTIONS
from shardgate_compat.command.spec import Experiment
from shardgate_compat.command.traced import TRACED_STEPS, Lead
from shardgate_compat.observe.fingerprints import Fingerprint
from shardgate_compat.oracle.tolerance import MARGIN
from shardgate_compat.protocol.verdict import PREMISE, Figure, Unchecked, Verdict, percent

#: How many numbers stand for a tensor.
_NUMBERS = 4
#: The relative error that each stage has at least, where it is not that of one rounding. Adam gives a full
#: step for a tiny gradient, and so makes much of its rounding.
_LEAST_NOISE = {"data": 1e-12, "update": 1e-3}
#: By stage and name.
_Measures = dict[tuple[str, str], Tensor]


def sign(case: CommandCase) -> Verdict:
    start = _common_start(case)
    trace = trace_of(case, start)
    eps = max(step.eps for step in trace.steps)
    own, jittered = _measures(trace), _measures(trace_of(case, replace(start, jitter=eps)))
    figures = [*_premises(case, trace), *_facts(case, trace), *_distributions(trace)]
    for stage in dict.fromkeys(stage for stage, _ in own):
        tensors = {key[1]: (own[key], jittered.get(key, own[key])) for key in own if key[0] == stage}
        figures += _figures(stage, tensors, eps)
    return Verdict("pass", "Its first steps were recorded, to compare with.", signature=tuple(figures))


def _common_start(case: CommandCase) -> Experiment:
    weights = {
        name: _derived(name, weight, case.runs.job.seed)
        for name, weight in first_weights(case.run).items()
        if weight.sample.is_floating_point()
    }
    file = case.runs.scratch / "derived"
    torch.save(weights, file)
    orders, sizes = orders_in(case.run)
    # Samples are numbered anew as they first come up. Those that a sampler repeats are still repeated.
    for epoch in zip(*orders, strict=False):
        numbers: dict[int, int] = {}
        for turn in zip(*epoch, strict=False):
            for batch in turn:
                batch[:] = [numbers.setdefault(index, len(numbers)) for index in batch]
    return Experiment(weights=((file,),) * 2 * TRACED_STEPS, lead=Lead(orders=orders, sizes=sizes))


def _derived(name: str, weight: Fingerprint, seed: int) -> Tensor:
    noise = _uniform(weight.shape, seed + zlib.crc32(name.encode()))
    if len(weight.shape) > 1:
        return (noise / math.sqrt(math.prod(weight.shape[1:]))).to(weight.sample.dtype)
    centre = 0 if "bias" in name else 1  # Any other vector is taken for a norm's scale.
    return (noise / 8 + centre).to(weight.sample.dtype)


def _uniform(shape: tuple[int, ...], seed: int) -> Tensor:
    """With a variance of 1. Unlike torch's other distributions, it is the same on every processor."""
    return (2 * torch.rand(shape, generator=torch.Generator().manual_seed(seed)) - 1) * math.sqrt(3)


def _premises(case: CommandCase, trace: Trace) -> Iterator[Figure]:
    def premise(otherwise: str, value: object) -> Figure:
        return Figure(stage=PREMISE, name=otherwise, text=str(zlib.crc32(str(value).encode())))

    yield premise(
        "The parameters have other names or shapes",
        sorted((name, weight.shape) for name, weight in trace.start.items()),
    )
    if trace.has_bystander:
        digests = sorted(weight.digest for weight in trace.start.values())
        yield premise("A model that is not trained, such as a teacher, starts from other weights", digests)
    if trace.generates:
        inputs = [
            step.forward.inputs.get("input_ids", torch.empty(0)) for step in trace.steps if step.forward
        ]
        yield premise("The model generated other text", [ids.tolist() for ids in inputs])
    if trace.draws or case.runs.job.device != "cpu":
        yield premise("The job draws random numbers, on another kind of device", case.runs.job.device)


def _facts(case: CommandCase, trace: Trace) -> Iterator[Figure]:
    """What must be exactly the same. Counts are of elements, which fusing parameters does not change."""
    facts = {
        ("settings", name): repr(setting.value)
        for name, setting in trace.settings.items()
        if setting.is_hidden
    }
    sizes = {name: math.prod(weight.shape) for name, weight in trace.start.items()}
    facts["weights", "The number of parameters"] = f"{sum(sizes.values()):,}"
    if trace.samples:
        facts["data", "The number of samples"] = f"{trace.samples.size:,}"
    causes = sorted({step.fault.cause for step in trace.steps if step.fault})
    facts["gradient", "The fault in the gradient that the optimizer gets"] = " and ".join(causes) or "none"
    options = {name: group for step in trace.steps for name, group in step.step.options.items()}
    for key in ("lr", *OPTIONS):
        counts: Counter[str] = Counter()
        for name, group in options.items():
            if key in group:
                counts["trained" if key == "lr" else str(group[key])] += sizes.get(name, 0)
        if counts:
            told = ", ".join(f"{value} for {count:,}" for value, count in sorted(counts.items()))
            facts["optimizer", f"The parameters' {'use' if key == 'lr' else key}"] = told
    for number, window in enumerate(case.run.ranks[0].windows, 1):
        rates = {f"{group['lr'] or 0:.5g}" for group in window.step.options.values()}
        facts["update", f"The learning rate in step {number}"] = " and ".join(sorted(rates))
    for path, file in saved_files(case).items():
        facts["saved", f"The size of {path}"] = f"{sum(size for size in file.sizes.values() if size > 1):,}"
    return (Figure(stage=stage, name=name, text=text) for (stage, name), text in facts.items())


def _distributions(trace: Trace) -> Iterator[Figure]:
    """Of the job's own first weights, which the derived ones replace."""
    for name, weight in trace.start.items():
        values = weight.sample.double()
        if len(values) >= STANDARD_ERRORS:
            mean, spread = float(values.mean()), float(values.std())
            allowed = STANDARD_ERRORS * spread / math.sqrt(len(values)) + 1e-2 * abs(mean)
            title = f"The distribution of {name}"
            yield Figure(stage="weights", name=title, numbers=(mean / 2, spread), tolerance=allowed)
            if spread and len(weight.shape) > 1:
                is_drawn = origin_of(trace, weight) == "drawn"
                text = "random" if is_drawn else "from a checkpoint"
                yield Figure(stage="weights", name=f"The start of {name}", text=text)


def _measures(trace: Trace) -> _Measures:
    parts: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
    rows = trace.samples.rows if trace.samples else []
    for row in rows:
        for name, value in row.items():
            numbers = torch.as_tensor(list(value.encode(errors="replace")) if type(value) is str else value)
            parts["data", f"{name or 'The content'} of the first {len(rows)} samples"].append(numbers)
    for traced in trace.steps:
        if traced.forward and not trace.generates:
            for name, tensor in traced.forward.inputs.items():
                if tensor.dim():
                    parts["data", f"The model's input {name}"].append(tensor)
    if first := trace.steps[0].forward:
        for name, (shape, sample) in first.layers.items():
            parts["forward", f"The output of {name or 'the model'} {list(shape)}"].append(sample)
    parts["loss", "The loss"].append(torch.tensor([step.loss for step in trace.steps]))
    norms = [math.hypot(*(got.norms[2] for got in step.step.gradient.values())) for step in trace.steps]
    parts["update", "The norm of the gradient after clipping"].append(torch.tensor(norms))
    measures = {key: torch.cat([part.flatten().double() for part in own]) for key, own in parts.items()}
    # A parameter may lack a gradient in some steps, so the steps are added up.
    for traced in trace.steps:
        step = traced.step
        for name, gradient in traced.gradient.items():
            # Less the decay, since an engine's master weights stay the job's own.
            decay = (step.options[name]["lr"] or 0) * (step.options[name].get("weight_decay") or 0)
            moved = step.after[name].sample.double() - (1 - decay) * step.before[name].sample.double()
            for stage, tensor in (("gradient", gradient.flatten().double()), ("update", moved)):
                key = stage, f"The {stage} of {name}"
                measures[key] = measures.get(key, 0) + tensor
    return measures


def _figures(stage: str, tensors: dict[str, tuple[Tensor, Tensor]], eps: float) -> Iterator[Figure]:
    """`tensors` has each one from the run, and from the run whose weights were moved by one rounding."""
    finite = {name: pair for name, pair in tensors.items() if pair[0].isfinite().all()}
    sizes = {name: float(own.norm()) for name, (own, _) in finite.items()}
    noises = {
        name: float((own - other).norm()) if own.shape == other.shape else sizes[name]
        for name, (own, other) in finite.items()
    }
    whole = math.hypot(*sizes.values())
    noise = math.hypot(*noises.values()) / (whole or 1)
    if stage == "gradient" and (not whole or len(finite) < len(tensors)):
        raise Unchecked("The gradient is zero or not finite, so there is nothing to compare.")
    # Rounding stays far below the root of its own size.
    if (stage == "data" and noise) or (stage == "gradient" and not noise < 2 * math.sqrt(eps)):
        reason = f"The job does not repeat itself: in the stage {stage}, two runs differ by {percent(noise)}."
        raise Unchecked(reason, "not-repeatable")
    element = whole / math.sqrt(sum(len(own) for own, _ in finite.values()) or 1)
    for name, (own, _) in finite.items():
        least = _LEAST_NOISE.get(stage, eps) if own.equal(own.round()) or stage != "data" else eps
        allowed = MARGIN * max(noises[name], max(noise, least) * max(sizes[name], element))
        numbers = _uniform((_NUMBERS, len(own)), 0).double() @ own / math.sqrt(_NUMBERS)
        yield Figure(
            stage=stage, name=name, numbers=tuple(numbers.tolist()), size=sizes[name], tolerance=allowed
        )
