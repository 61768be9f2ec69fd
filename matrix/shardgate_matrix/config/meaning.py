"""What a config of either kind asks for, before it is scaled down."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from shardgate_compat.protocol import Adjustment, Backend, Precision


@dataclass(frozen=True)
class Batch:
    """total = micro x accumulate x ranks. None is a figure that the config leaves open."""

    total: int | None = None
    micro: int | None = None
    accumulate: int | None = None
    ranks: int | None = None


@dataclass(frozen=True)
class TrainingConfig:
    backend: Backend
    #: None if there is no config to name one.
    precision: Precision | Literal["auto"] | None
    batch: Batch = field(default_factory=Batch)
    #: As in `Setup`. Empty if the backend is another, or if all is left to the defaults.
    deepspeed: dict[str, Any] = field(default_factory=dict)
    fsdp: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)
    #: Whether the user chose the backend. If not, every subject fits.
    names_backend: bool = True
    #: Whether the DeepSpeed config is Hjson and not strict JSON.
    is_hjson: bool = False
    warnings: tuple[str, ...] = ()
    adjustments: tuple[Adjustment, ...] = ()
    #: Keys that bear on what is computed and that the run leaves out. They keep it from passing.
    gaps: tuple[Adjustment, ...] = ()
    #: The same, for the subjects that run on accelerate alone.
    accelerate_gaps: tuple[Adjustment, ...] = ()
    #: Keys that only the `launch` subject runs. Without it they are gaps.
    for_launch: tuple[Adjustment, ...] = ()
    #: For that subject: the sections that were taken out of `deepspeed`, and the accelerate config.
    launched: dict[str, Any] = field(default_factory=dict)
    accelerate: dict[str, Any] = field(default_factory=dict)
