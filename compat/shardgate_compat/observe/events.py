"""What the hooks see on one rank, in the order in which it happens. A `place` is a line of the user's."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from shardgate_compat.observe.fingerprints import Fingerprints
from shardgate_compat.observe.parts import Part
from shardgate_compat.observe.sketches import Summaries
from shardgate_compat.observe.weights import Weights
from shardgate_compat.protocol.verdict import Verdict

Kind = Literal["tensor", "expert", "context", "sequence", "pipeline"]


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model with something to train has run for the first time."""

    rank: int
    world: int
    title: str
    #: Such as "DDP" or "DeepSpeed ZeRO-2". Empty for a plain module.
    wrapper: str
    #: The ZeRO stage, or the one that shards as much.
    stage: int
    trainable: tuple[str, ...]
    training: bool
    #: Whether its class says that it predicts the next token.
    causal: bool
    #: The dtypes in which a wrapper sums and sends gradients.
    sums: tuple[torch.dtype, ...]
    #: Of the frozen weights too.
    start: Fingerprints
    #: The files of its frozen weights, if an experiment may need them.
    weights: tuple[Path, ...]
    #: The name of the function of torch's own by which DDP sends gradients, if the script has set one.
    hook: str
    #: Of its modules, other than torch's own layers.
    classes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dimension:
    """This rank and some others split the model or the sequence between them."""

    kind: Kind
    ranks: tuple[int, ...]
    #: Whether they hold different parameters, and not parts of the same ones.
    apart: bool = False


@dataclass(frozen=True)
class Exchange:
    """A forward pass has sent activations to other ranks."""

    place: str
    #: Whether it only added them up, as a layer may do with its statistics.
    sums: bool
    ranks: tuple[int, ...]
    #: The last dimension of what was sent.
    width: int


@dataclass(frozen=True)
class Term:
    """One reduction that the loss is a sum of."""

    kind: Literal["mean", "sum", "other"]
    #: What it is multiplied by, without the loss scale.
    coefficient: float
    #: For a cross entropy, how many labels it is over.
    labels: float | None = None
    #: For a sum, how many elements count in it. Otherwise 1.
    elements: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Backward:
    place: str
    #: The sketch of what autograd gave each parameter in this one call, before any reduction over ranks or
    #: micro-batches, and times `scale`.
    gradient: Weights
    #: For those of which this rank got only a part. In a `Recording` they have been added up.
    parts: dict[str, Part] = field(default_factory=dict)
    gradient_dtypes: frozenset[torch.dtype]
    scale: float
    loss: float
    terms: tuple[Term, ...]
    #: The coarsest dtype that a layer gave out.
    dtype: torch.dtype
    #: Whether the user's code called it, and not a framework that may divide the loss first.
    direct: bool
    #: The epoch and the batch in it, if a DataLoader gave the samples.
    batch: tuple[int, int] | None
    #: Digests of the model's inputs, and of torch's random state.
    inputs: str
    random: str
    #: A digest of each of the first rows of the model's first input.
    rows: tuple[str, ...]
    #: Whether that state moved during the pass.
    draws: bool
    #: Whether the model read token ids.
    tokens: bool
    #: Whether the forward pass gathered activations from other ranks.
    gathers: bool
    #: Whether the pass before went through a part of the same graph. It is then no micro-batch of its own.
    is_shared: bool = False
    #: The precision of fp32 matrix products if they keep fewer bits, as with TF32.
    product_eps: float = 0.0

    @property
    def reached(self) -> frozenset[str]:
        return frozenset(self.gradient)

    @property
    def eps(self) -> float:
        """The precision in which the pass was computed."""
        return max(torch.finfo(self.dtype).eps, self.product_eps)


@dataclass(frozen=True, kw_only=True)
class Step:
    """An optimizer has stepped."""

    place: str
    #: Counts the optimizers in the order of their first steps.
    optimizer: int
    #: Its `id`.
    identity: int
    kind: str
    #: The options of the group that holds each parameter.
    options: dict[str, dict[str, Any]]
    before: Fingerprints
    after: Fingerprints
    #: The weights that run in the place of master weights, and the masters in the dtype of those.
    running: Fingerprints = field(default_factory=dict)
    rounded: Fingerprints = field(default_factory=dict)
    #: A `Recording` has instead the names of those that differ.
    lagging: tuple[str, ...] = ()
    #: A sum over the optimizer's state before the step, the same in whatever order a load left its keys.
    state: float
    #: The same after the step.
    state_after: float
    time: float
    #: The norm to which an engine clips by itself. None if no engine stepped.
    engine_clip: float | None
    #: What the optimizer got. Of ranks that all have the whole of it, only the first tells.
    gradient: Summaries
    #: The files of the weights that ran, if an experiment may need them.
    weights: tuple[Path, ...]
    #: If the gradient changed after the last backward pass: what it was, and by what this rank's part grew.
    unedited: Summaries | None = None
    factor: float = 1.0
    #: How the update compares with that of copies of the optimizer. Empty if no copy can be made.
    updates: tuple[Verdict, ...] = ()


@dataclass(frozen=True)
class Optimizer:
    """An optimizer exists when the first step is taken."""

    place: str
    holds: tuple[str, ...]


@dataclass(frozen=True)
class Resumed:
    """A watched rank begins to record again."""

    #: How many have ever stepped on it.
    optimizers: int


@dataclass(frozen=True)
class Overflow:
    """A loss scaler has dropped the step."""


@dataclass(frozen=True)
class Joined:
    """A block of torch's ``join()`` has ended, in which ranks may take different numbers of steps."""


@dataclass(frozen=True)
class Cleared:
    place: str


@dataclass(frozen=True)
class Clipped:
    place: str
    limit: float
    #: The norm that the call found. None if it clips by value.
    norm: float | None
    names: tuple[str, ...]
    #: Whether it was also given gradients of tensors that are not watched.
    has_others: bool = False
    #: If `norm` is of this rank's shards alone, and the order by which a `Recording` has put those together.
    part: Part | None = None
    order: float = 2.0


@dataclass(frozen=True)
class Scheduler:
    """A learning-rate scheduler was built, or has advanced."""

    place: str
    number: int
    advanced: bool
    #: The `id` of its optimizer.
    target: int
    #: Whether its optimizer holds any parameter that runs. Not known when it is built.
    attached: bool = True
    #: Whether accelerate advanced it, which it does once for each rank.
    by_accelerate: bool = False


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """A DataLoader is iterated."""

    number: int
    place: str
    dataset: str
    #: The data set's length, and what this rank draws from it, by batch. None for an iterable one.
    size: int | None
    order: list[list[int]] | None
    #: How many batches it has on this rank. 0 if that is not known.
    batches: int
    #: Tells whether the ranks hold one data set or each its own.
    content: str
    shuffles: bool
    #: Whether the samplers are of kinds that draw each sample once.
    exhaustive: bool
    workers: int
    #: Whether it was started with gradients on.
    has_gradients: bool
    #: If a library's sampler splits the data between ranks: it pads each share to a multiple of this. Else 0.
    share_unit: int


@dataclass(frozen=True)
class Batch:
    epoch: int
    index: int
    digest: str
    #: The pickled samples, as the collate function got them. Only for the first steps.
    samples: bytes | None
    #: Whether the loader put them together, so that those of several batches can be joined.
    joinable: bool


@dataclass(frozen=True)
class EpochEnd:
    epoch: int
    #: Whether we ended it early.
    cut: bool
