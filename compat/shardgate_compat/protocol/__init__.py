"""The plan that is sent into a cell and the events that come back. Imports no torch.

The worker is started as ``python -m shardgate_compat.worker.main PLAN EVENTS``. PLAN is one JSON document.
EVENTS gains one JSON line an event, so whatever finished survives a worker that is killed.
"""

from __future__ import annotations

import dataclasses
import json
import math
import typing
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

Status = Literal["pass", "fault", "unchecked"]
Precision = Literal["fp32", "bf16", "fp16"]
Backend = Literal["ddp", "deepspeed", "fsdp"]
Device = Literal["cpu", "cuda"]
#: What a finding changes. "result": the weights, the saved files or the reported numbers. "masked": it is
#: wrong, but the optimizer and clipping cancel nearly all of it. Those two are faults. "cost": only time or
#: memory. "design": documented behaviour, or the script's own choice. Those two are warnings on a pass.
Impact = Literal["result", "masked", "cost", "design"]

T = TypeVar("T")


class BadInput(Exception):
    """The user's input is wrong. The message names the cause and the place; the exit status is 2."""


@dataclass(frozen=True)
class Adjustment:
    """One way in which a run differs from what the user wrote."""

    key: str
    kind: Literal["changed", "filled in", "capped", "not exercised"]
    detail: str


@dataclass(frozen=True)
class Setup:
    """What a config means, scaled down to run on one machine."""

    #: What the ``accelerate`` and ``trainer`` subjects run on.
    backend: Backend = "ddp"
    precision: Precision = "fp32"
    accumulate: int = 4
    micro_batch: int = 2
    #: A valid DeepSpeed config. The fields above overrule its batch keys and ``enabled`` flags. Other
    #: ``"auto"`` values stay, because they depend on the model and transformers fills them itself.
    deepspeed: dict[str, Any] = field(default_factory=dict)
    #: accelerate's ``fsdp_config`` section, with its ``fsdp_`` key names.
    fsdp: dict[str, Any] = field(default_factory=dict)
    #: Keyword arguments for ``TrainingArguments``.
    trainer: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """One subject, model and world size. Each of its checks gives at least one result."""

    subject: str
    model: str
    world: int
    checks: tuple[str, ...]
    setup: Setup = field(default_factory=Setup)
    device: Device = "cpu"
    seed: int = 0


@dataclass(frozen=True)
class Plan:
    jobs: tuple[Job, ...]
    #: Where a model's folder or ``module:factory`` is looked for.
    directory: str = "."
    #: Seconds that one launch of ranks may take before it counts as a hang.
    deadline: float = 120.0
    #: Whether the worker is one of several under torchrun, whose ranks the jobs use.
    torchrun: bool = False


@dataclass(frozen=True)
class TensorError:
    """One tensor's distance from truth and what was allowed, both relative to its true norm."""

    name: str
    error: float
    tolerance: float


@dataclass(frozen=True)
class Result:
    check: str
    subject: str
    model: str
    world: int
    status: Status
    #: One or two sentences. Never empty for a fault or an unchecked result.
    reason: str = ""
    #: Which run of the check this is, such as "ragged label counts". Empty if the check has only one.
    variant: str = ""
    #: A short name for the kind of fault, such as "scale" or "mean-of-means", to tell faults apart by.
    cause: str = ""
    error: float | None = None
    tolerance: float | None = None
    scale: float | None = None
    #: Whether the optimizer and clipping hide the fault.
    effect: str = ""
    #: Behaviour that is by design but surprises people, and what else bears on the verdict.
    notes: tuple[str, ...] = ()
    adjustments: tuple[Adjustment, ...] = ()
    shims: tuple[str, ...] = ()
    #: The proof that the subject really ran as asked, such as "2 ranks, bf16, DeepSpeed ZeRO-2 ...".
    engagement: str = ""
    precision: Precision = "fp32"
    device: Device = "cpu"
    #: Each rank's traceback or stack after a crash or hang.
    stacks: str = ""
    #: For a fault, the tensors that are furthest out.
    tensors: tuple[TensorError, ...] = ()
    #: For a fault, the weight that each [rank][micro-batch] got, and the weight it should have got.
    weights: tuple[tuple[float, ...], ...] = ()
    expected_weights: tuple[tuple[float, ...], ...] = ()
    #: None if nothing was found.
    impact: Impact | None = None
    #: What to change.
    fix: str | None = None
    #: Upstream reports.
    links: tuple[str, ...] = ()
    #: The user's own line that it is about, as ``train.py:31``.
    place: str = ""

    def __post_init__(self) -> None:
        if self.status == "fault" and self.impact is None:
            object.__setattr__(self, "impact", "result")


@dataclass(frozen=True)
class Started:
    """The libraries are imported. ``versions`` are those of the modules that were imported."""

    versions: dict[str, str]
    python: str


@dataclass(frozen=True)
class Progress:
    #: An index into ``Plan.jobs``.
    job: int
    doing: str


@dataclass(frozen=True)
class Judged:
    job: int
    result: Result


@dataclass(frozen=True)
class Refused:
    """Bad input that only the cell can see, such as a model that its transformers does not know."""

    message: str


@dataclass(frozen=True)
class Finished:
    """Every job ran. Without this event the worker died, and what has no result is unchecked."""


Event = Started | Progress | Judged | Refused | Finished
_EVENTS: dict[str, type[Event]] = {kind.__name__: kind for kind in typing.get_args(Event)}


def to_data(value: Any) -> Any:
    """A dataclass as plain data that is valid JSON: an infinite or NaN figure becomes null."""
    if dataclasses.is_dataclass(value):
        return {f.name: to_data(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: to_data(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_data(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def from_data(kind: type[T], data: Any) -> T:
    """The reverse of `to_data`. Fields that `kind` does not have are passed over."""
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{name: from_data(hints[name], item) for name, item in data.items() if name in hints})
    if typing.get_origin(kind) is tuple:
        data = tuple(from_data(typing.get_args(kind)[0], item) for item in data)
    return typing.cast(T, data)


def encode_event(event: Event) -> str:
    return json.dumps({"event": type(event).__name__, **to_data(event)}) + "\n"


def decode_event(line: str) -> Event:
    data = json.loads(line)
    return from_data(_EVENTS[data["event"]], data)
