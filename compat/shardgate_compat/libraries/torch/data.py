"""Keeps a loader's many workers from costing time, and cuts a data set short."""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from shardgate_compat.command.process import Process
from shardgate_compat.libraries import LIBRARIES
from shardgate_compat.observe.places import is_users
from shardgate_compat.patches import around


def first_rows(dataset: Any, count: int) -> Any:
    """An iterable data set stays as it is."""
    if isinstance(dataset, dict):
        return type(dataset)({name: first_rows(split, count) for name, split in dataset.items()})
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or len(dataset) <= count:
        return dataset
    if hasattr(dataset, "select"):
        return dataset.select(range(count))
    return dataset[:count] if isinstance(dataset, (list, tuple)) else _First(dataset, range(count))


class _First(Subset[Any]):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


def fit_data(process: Process) -> None:
    @around(DataLoader, "__init__")
    def build(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        # Two are enough to show whether workers repeat each other.
        if loader.num_workers > 2:
            process.changed("num_workers", "2", "capped")
        if loader.persistent_workers:
            process.changed("persistent_workers", "workers start anew in each epoch", "not exercised")
        vars(loader).update(num_workers=min(loader.num_workers, 2), persistent_workers=False)
        if loader.num_workers:  # The first batches come at their real size, which may be 300 MB each.
            loader.prefetch_factor = 1
        if process.spec.device == "cpu":
            loader.pin_memory = False

    @process.patch("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter.__init__")
    def start_workers(original: Any, iterator: Any, loader: Any) -> None:
        """A spawned worker takes seconds to import the libraries. A fork server's starts just as clean."""
        if (loader.multiprocessing_context or multiprocessing).get_start_method() == "spawn":
            packages = [name for library in LIBRARIES for name in library.preloads if name in sys.modules]
            package = sys.modules[type(loader.dataset).__module__.partition(".")[0]]
            if not is_users(getattr(package, "__file__", None) or "<script>"):
                packages.append(package.__name__)
            multiprocessing.set_forkserver_preload(packages)
            loader.multiprocessing_context = "forkserver"
        original(iterator, loader)
