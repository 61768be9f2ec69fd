"""Watches DataLoaders: what each epoch draws, and which batch a backward pass belongs to."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from shardgate_compat.observe.events import Batch, Epoch, EpochEnd
from shardgate_compat.observe.fingerprints import digest
from shardgate_compat.observe.generators import undrawn
from shardgate_compat.observe.journal import Journal, pickled
from shardgate_compat.observe.places import users_line
from shardgate_compat.patches import Patcher

#: How much of an epoch's order is recorded.
MAX_BATCHES = 20_000
_DRAWN_BATCHES = 1024
_NEEDED_BY = ("samples", "shuffling", "last-window", "resume", "evaluation")
_EXHAUSTIVE = (
    *("BatchSampler", "BatchSamplerShard", "DistributedSampler", "LengthGroupedSampler"),
    *("RandomSampler", "SeedableRandomSampler", "SequentialSampler"),
)
_SHUFFLING = ("RandomSampler", "SeedableRandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


@dataclass
class Iteration:
    number: int
    loader: Any
    #: Whether it was started with gradients on, as those for evaluation are not.
    trains: bool
    fetched: int = 0
    used: int = 0
    epoch: Epoch | None = None


@dataclass(frozen=True)
class Unmasked:
    """A batch has labels for the tokens that its samples had masked."""


@dataclass(frozen=True)
class _Collated:
    """Carries the samples out of a loader's worker, beside the batch that was made of them."""

    samples: bytes | None
    batch: Any
    unmasks: bool


@dataclass(frozen=True)
class _Collate:
    original: Callable[[Any], Any]

    def __call__(self, samples: Any) -> _Collated:
        pickled, (labels, masked) = _pickled(samples), _count_labels(samples)
        batch = self.original(samples)
        # A collator may add or mask a token or two in each row by itself.
        is_masked = masked > 0 and masked > 2 * len(samples)
        return _Collated(
            pickled, batch, is_masked and _count_labels([batch])[0] >= labels + masked - len(samples)
        )


class Loaders:
    def __init__(self, journal: Journal, patch: Patcher) -> None:
        self._journal = journal
        self._count = itertools.count()
        self._latest: Iteration | None = None
        #: The last that gave a batch, and the last whose batch a backward pass used.
        self.current: Iteration | None = None
        self.trained: Iteration | None = None
        self._orders: set[int] = set()
        self.recording = True
        #: Whether to end an epoch now, and what to hand out in the place of a batch.
        self.cuts: Callable[[Iteration], bool] = lambda iteration: False
        self.replaces: Callable[[Iteration, Any], Any] = lambda iteration, batch: batch
        #: The indices to draw in the place of the sampler's.
        self.reorders: Callable[[Iteration, list[Any]], list[Any]] = lambda iteration, indices: indices
        for name, wrapper in (
            ("__init__", self._build),
            ("_reset", self._restart),
            ("__next__", self._fetch),
        ):
            patch(f"torch.utils.data.dataloader:_BaseDataLoaderIter.{name}", needed_by=_NEEDED_BY)(wrapper)

    def take(self) -> tuple[int, int] | None:
        """The batch of the next backward pass. Loaders fetch ahead, so the passes are counted."""
        if self._latest is None or self._latest.used >= self._latest.fetched:
            return None
        self._latest.used += 1
        self.trained = self._latest
        return self._latest.number, self._latest.used - 1

    def _build(self, original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(iterator, loader, *args, **kwargs)
        iterator._collate_fn = _Collate(iterator._collate_fn)
        iterator._shardgate = iteration = Iteration(next(self._count), loader, torch.is_grad_enabled())
        if isinstance(loader.dataset, IterableDataset):
            self._announce(iteration, None)
        else:
            iterator._sampler_iter = self._drawn(iteration, iterator._sampler_iter)

    def _restart(self, original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        """A loader with workers starts its sampler a second time, once they are up."""
        original(iterator, loader, *args, **kwargs)
        if not isinstance(loader.dataset, IterableDataset):
            iterator._sampler_iter = self._drawn(iterator._shardgate, iterator._sampler_iter)

    def _drawn(self, iteration: Iteration, indices: Iterator[Any]) -> Iterator[Any]:
        """Reads ahead only when the first index is asked for, which is when a sampler shuffles."""
        first = list(itertools.islice(indices, _read_ahead(iteration.loader)))
        self._announce(
            iteration, [list(each) if isinstance(each, (list, tuple)) else [each] for each in first]
        )
        yield from itertools.chain(self.reorders(iteration, first) if iteration.trains else first, indices)

    def _announce(self, iteration: Iteration, order: list[list[Any]] | None) -> None:
        loader, size, content = iteration.loader, None, ""
        if order and all(isinstance(index, int) for index in order[0]):
            with contextlib.suppress(Exception), undrawn(loader.dataset):
                torch.default_generator.manual_seed(0)
                size, content = len(loader.dataset), content_of(loader.dataset[0])
        samplers = list(_samplers(loader._index_sampler))
        kinds = [type(sampler).__name__ for sampler in samplers]
        shuffles = any(getattr(each, "shuffle", False) is True for each in samplers)
        if order and hash(str(order)) in self._orders:
            shuffles = shuffles or any(_follows_epoch(each, loader.dataset) for each in samplers)
        self._orders.add(hash(str(order)))
        batches = len(order or ())
        if batches == _read_ahead(loader):
            with contextlib.suppress(TypeError):
                batches = len(loader._index_sampler)
        iteration.epoch = epoch = Epoch(
            number=iteration.number,
            place=users_line(),
            dataset=type(loader.dataset).__name__,
            size=size,
            order=order if size else None,
            batches=batches,
            content=content,
            shuffles=shuffles or any(kind in _SHUFFLING for kind in kinds),
            exhaustive=not _is_partial(loader) and all(kind in _EXHAUSTIVE for kind in kinds),
            workers=loader.num_workers,
            has_gradients=iteration.trains,
            share_unit=_share_unit(samplers),
        )
        self._journal.write(epoch)

    def _fetch(self, original: Any, iterator: Any) -> Any:
        iteration: Iteration = iterator._shardgate
        self.current = iteration
        if torch.is_grad_enabled():
            self._latest = iteration
        cut = self.cuts(iteration)
        try:
            if cut:
                raise StopIteration
            collated = original(iterator)
        except StopIteration:
            self._journal.write(EpochEnd(iteration.number, cut))
            raise
        if not isinstance(collated, _Collated):
            return collated
        samples, joinable = collated.samples if self.recording else None, iteration.loader._auto_collation
        self._journal.write(
            Batch(iteration.number, iteration.fetched, digest(collated.batch), samples, joinable)
        )
        if collated.unmasks:
            self._journal.write(Unmasked())
        iteration.fetched += 1
        return self.replaces(iteration, collated.batch)


def _samplers(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)


def _is_partial(loader: Any) -> bool:
    """Whether an epoch is some number of draws, and not each sample once."""
    samplers = _samplers(loader._index_sampler)
    return any(getattr(one, "replacement", 0) or getattr(one, "_num_samples", 0) for one in samplers)


def _read_ahead(loader: Any) -> int:
    """How many batches of indices are recorded. An epoch of draws may be endless, and is not counted."""
    return _DRAWN_BATCHES if _is_partial(loader) else MAX_BATCHES


def _count_labels(samples: Any) -> tuple[int, int]:
    """How many labels count, and how many are masked before the last of those in their row."""
    labels = masked = 0
    for sample in samples if isinstance(samples, list) else ():
        if not isinstance(sample, Mapping):
            break
        with contextlib.suppress(Exception):
            counts = torch.as_tensor(sample["labels"]) != -100
            labels += int(counts.sum())
            masked += int((~counts & counts.flip(-1).cummax(-1).values.flip(-1)).sum())
    return labels, masked


def _share_unit(samplers: list[Any]) -> int:
    for sampler in samplers:
        if type(sampler).__name__ == "BatchSamplerShard":
            return sampler.batch_size or 1
        if type(sampler).__name__ in ("DistributedSampler", "DistributedSamplerWrapper"):
            return 1
    return 0


def _follows_epoch(sampler: Any, dataset: Any) -> bool:
    """Whether a copy of it gives another order when it is told of another epoch."""

    def order(epoch: int) -> str:
        other = copy.deepcopy(sampler, {id(dataset): dataset})
        other.set_epoch(epoch)
        return str(list(itertools.islice(other, MAX_BATCHES)))

    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
        return hasattr(sampler, "set_epoch") and order(0) != order(1)
    return False


def _pickled(samples: Any) -> bytes | None:
    try:
        return pickled(samples)
    except Exception:
        return None


def content_of(sample: Any) -> str:
    return digest(sample) or hashlib.sha1(pickle.dumps(sample), usedforsecurity=False).hexdigest()
