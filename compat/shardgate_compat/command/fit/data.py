"""Keeps a large data set, and a loader's many workers, from costing time."""

from __future__ import annotations

import uuid
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from shardgate_compat.command.process import Process
from shardgate_compat.patches import around, when_imported

MAX_ROWS = 1024


def first_rows(dataset: Any, count: int) -> Any:
    """An iterable data set stays as it is."""
    if isinstance(dataset, dict):
        return type(dataset)({name: first_rows(each, count) for name, each in dataset.items()})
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
        if process.order.device == "cpu":
            loader.pin_memory = False

    def fit_datasets(datasets: Any) -> None:
        capped = []
        # Hashing a tokenizer for the cache takes longer than using it on these few rows.
        datasets.disable_caching()
        for module in (datasets.fingerprint, datasets.arrow_dataset):
            around(module, "update_fingerprint")(lambda *_, **__: uuid.uuid4().hex)

        def load(original: Any, *args: Any, **kwargs: Any) -> Any:
            whole = original(*args, **kwargs)
            splits = whole.values() if isinstance(whole, dict) else [whole]
            if isinstance(whole, list) or all(len(each) <= MAX_ROWS for each in splits):
                return whole
            process.changed("datasets", f"the first {MAX_ROWS} rows of each split", "capped")
            capped.append(True)
            return first_rows(whole, MAX_ROWS)

        around(datasets.DatasetBuilder, "as_dataset")(load)

        @around(datasets.Dataset, "select")
        def select(original: Any, dataset: Any, indices: Any, *args: Any, **kwargs: Any) -> Any:
            if capped and isinstance(indices, range) and indices.stop > len(dataset):
                indices = range(min(len(indices), len(dataset)))
            return original(dataset, indices, *args, **kwargs)

        @around(datasets.Dataset, "train_test_split")
        def split(original: Any, dataset: Any, test_size: Any = None, *args: Any, **kwargs: Any) -> Any:
            too_many = capped and (test_size or 0) > len(dataset) // 2
            return original(dataset, 0.1 if too_many else test_size, *args, **kwargs)

        @around(datasets.Dataset, "map")
        def alone(original: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.pop("num_proc", None):
                process.changed("num_proc", "data sets are prepared in one process", "capped")
            return original(*args, **kwargs)

    when_imported("datasets", fit_datasets)
