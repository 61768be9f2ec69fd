"""Compares a subject's vector with truth, within a tolerance that is measured from a rounded copy."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shardgate_compat.oracle.layout import Layout
from shardgate_compat.protocol import Status, TensorError
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent

#: How many noise floors an error may come to.
MARGIN = 8.0
#: Above this floor a real fault could pass for noise.
WORST_FLOOR = 0.05
_LISTED_TENSORS = 12


@dataclass(frozen=True)
class Noise:
    #: For each tensor, the norm of the error that rounding alone causes.
    floors: Tensor
    #: How far from 1 rounding alone can put the fitted scale.
    scale: float


def distance(one: Tensor, other: Tensor) -> float:
    """Between two tensors that should be copies of each other, relative to the larger."""
    one, other = one.nan_to_num().double(), other.nan_to_num().double()
    if torch.equal(one, other):
        return 0.0
    return float((one - other).norm() / one.norm().maximum(other.norm()))


def measure_noise(
    layout: Layout, truth: Tensor, rounded: Tensor, terms: Tensor, rounded_terms: Tensor, unit: float
) -> Noise:
    """`truth` is the sum of the rows of `terms`. `unit` is the error of one rounding in the subject."""
    slips = rounded_terms - terms
    measured = torch.maximum(layout.norms(rounded - truth), layout.norms(slips))
    # A small tensor's error can be small by luck, and its terms can cancel. So no tensor is held to less
    # than the relative error of the whole, taken of its terms, or to less than one average element's error.
    sizes = layout.norms(terms)
    relative = max(float(measured.norm() / sizes.norm()), unit)
    element = relative * float(sizes.norm()) / math.sqrt(len(truth))
    floors = torch.maximum(measured, relative * sizes).clamp(min=element)
    # Most noise is at right angles to truth, which makes the scale far sharper than the error. One whole
    # rounding is allowed besides, because a factor such as 1/3 is itself rounded, alike for all elements.
    along = torch.cat([slips @ truth, ((rounded - truth) @ truth).view(1)]) / truth.dot(truth)
    return Noise(floors, max(unit, 1e-6) + MARGIN / 2 * float(along.norm()))


@dataclass(frozen=True)
class Comparison:
    layout: Layout
    observed: Tensor
    truth: Tensor
    noise: Noise

    def __post_init__(self) -> None:
        if not self.truth.norm() > 0 or not self.truth.isfinite().all():
            raise Unchecked("The true value is zero or not finite, so there is nothing to compare with.")
        if not (floor := self.tolerance / MARGIN) <= WORST_FLOOR:
            raise Unchecked(
                f"Rounding alone errs by {percent(floor)} in this precision, above the "
                f"{percent(WORST_FLOOR)} at which a fault can be told from noise. "
                "Try another --seed, or --precision fp32."
            )

    @classmethod
    def of(cls, layout: Layout, observed: Tensor, truth: Tensor, rounded: Tensor, unit: float) -> Comparison:
        """For a `truth` that is not known as a sum of terms."""
        noise = measure_noise(layout, truth, rounded, truth[None], rounded[None], unit)
        return cls(layout, observed, truth, noise)

    @property
    def error(self) -> float:
        return float((self.observed - self.truth).norm() / self.truth.norm())

    @property
    def tolerance(self) -> float:
        return MARGIN * float(self.noise.floors.norm() / self.truth.norm())

    @property
    def scale(self) -> float:
        """The one factor that best turns truth into what was observed."""
        return float(self.observed.dot(self.truth) / self.truth.dot(self.truth))

    @property
    def excess(self) -> float:
        """How many times its tolerance the worst figure is. Above 1 is a fault."""
        if not self.observed.isfinite().all():
            return math.inf
        return max(float(self.tensor_excess(self.truth).max()), abs(self.scale - 1) / self.noise.scale)

    def tensor_excess(self, candidate: Tensor, stretch: float = 1.0) -> Tensor:
        """Each tensor's distance from `candidate`, in tolerances that are `stretch` times as wide."""
        excess = self.layout.norms(self.observed - candidate) / (MARGIN * stretch * self.noise.floors)
        return excess.nan_to_num(nan=math.inf, posinf=math.inf)

    @property
    def is_multiple(self) -> bool:
        """Whether one factor on truth explains what was observed."""
        return self.fits(self.scale * self.truth)

    def fits(self, candidate: Tensor) -> bool:
        stretch = max(1.0, float(candidate.norm() / self.truth.norm()))
        return bool(self.tensor_excess(candidate, stretch).max() <= 1)

    def verdict(self) -> Verdict:
        """The status and the figures. The error is above the tolerance exactly when it is a fault."""
        status: Status = "fault" if self.excess > 1 else "pass"
        error, tolerance = self.error, self.tolerance
        tensors = self._worst_tensors() if status == "fault" else ()
        if status == "fault" and error <= tolerance:
            error, tolerance = abs(self.scale - 1), self.noise.scale
            if error <= tolerance:
                error, tolerance = tensors[0].error, tensors[0].tolerance
        return Verdict(status, error=error, tolerance=tolerance, scale=self.scale, tensors=tensors)

    def _worst_tensors(self) -> tuple[TensorError, ...]:
        excess = self.tensor_excess(self.truth)
        allowed = MARGIN * self.noise.floors / torch.maximum(self.layout.norms(self.truth), self.noise.floors)
        return tuple(
            TensorError(self.layout.names[i], min(float(excess[i] * allowed[i]), 1e30), float(allowed[i]))
            for i in excess.argsort(descending=True)[:_LISTED_TENSORS].tolist()
        )
