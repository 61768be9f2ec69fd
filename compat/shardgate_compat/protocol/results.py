"""A verdict, labelled with the run that it is about."""

from __future__ import annotations

from dataclasses import dataclass

from shardgate_compat.protocol.plan import Adjustment, Device, Job, Precision
from shardgate_compat.protocol.verdict import Verdict


@dataclass(frozen=True)
class _Label:
    check: str
    subject: str
    model: str
    world: int


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a command's run has shown the job to be made of. Known faults are matched on these."""

    #: The classes in the model, other than torch's own layers.
    classes: tuple[str, ...] = ()
    #: What runs the loop, such as "SFTTrainer", and those of its settings that a known fault depends on.
    framework: str = ""
    settings: tuple[str, ...] = ()
    #: Such as "FSDP2" or "DeepSpeed ZeRO-2".
    wrapper: str = ""
    #: How the model or the sequence is split, such as "tensor".
    parallelism: tuple[str, ...] = ()
    optimizers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Result(Verdict, _Label):
    """Its fields begin with the label's: ``Result(check, subject, model, world, status, reason)``."""

    #: Which run of the check this is, such as "ragged label counts". Empty if the check has only one.
    variant: str = ""
    #: If the variant names a size, which differs between releases, what such variants have in common.
    variant_kind: str = ""
    adjustments: tuple[Adjustment, ...] = ()
    shims: tuple[str, ...] = ()
    #: The proof that the subject really ran as asked, such as "2 ranks, bf16, DeepSpeed ZeRO-2 ...".
    engagement: str = ""
    #: Only of a command's findings.
    traits: Traits | None = None
    precision: Precision = "fp32"
    device: Device = "cpu"
    #: The releases that have it, if it is a known fault.
    releases: str = ""
    #: The ``--accept`` or the waiver that covers it, in words. A worker never sets it.
    accepted: str = ""

    @property
    def is_blocking(self) -> bool:
        """Whether it keeps a run from passing."""
        return self.status != "pass" and not self.accepted

    def __post_init__(self) -> None:
        if self.status == "unchecked":
            object.__setattr__(self, "impact", None)
        elif self.status == "fault" and self.impact is None:
            object.__setattr__(self, "impact", "result")


def unchecked(job: Job, check: str, reason: str) -> Result:
    precision = job.setup.precision
    return Result(
        check, job.subject, job.model, job.world, "unchecked", reason, precision=precision, device=job.device
    )
