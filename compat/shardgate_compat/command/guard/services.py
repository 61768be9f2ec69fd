"""Turns off experiment trackers, telemetry, the Hugging Face Hub's writes and `pip install`."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from typing import Any

from shardgate_compat.command.guard.replacing import Replacements
from shardgate_compat.patches import around, when_imported

_HUB_SETTINGS = ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET")  # Xet transfers from native code.
_ENVIRONMENT = {
    **dict.fromkeys(_HUB_SETTINGS, "1"),
    "DO_NOT_TRACK": "1",
    "GIT_OPTIONAL_LOCKS": "0",  # Or `git status` rewrites the index.
    "UV_NO_SYNC": "1",  # Or `uv run` installs the project.
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}
_HUB_WRITES = (
    *("create_repo", "delete_repo", "move_repo", "update_repo_settings", "super_squash_history"),
    *("create_branch", "delete_branch", "create_tag", "delete_tag", "create_commit", "preupload_lfs_files"),
    *("upload_file", "upload_folder", "upload_large_folder", "delete_file", "delete_files", "delete_folder"),
    *("create_bucket", "batch_bucket_files", "sync_bucket"),
)
_DATASETS = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")


def turn_off(scratch: Path, replacements: Replacements, note: Callable[[str, str], None]) -> None:
    note = cache(note)
    mlruns = (scratch / "mlruns").as_uri()
    os.environ.update(_ENVIRONMENT, MLFLOW_TRACKING_URI=mlruns)

    def skipped(key: str, detail: str, answer: object) -> Callable[..., Any]:
        def skip(*_: Any, **__: Any) -> object:
            note(key, detail)
            return answer

        return skip

    def wandb(module: Any) -> None:
        def init(original: Any, *args: Any, **kwargs: Any) -> Any:
            note("wandb", "logging is off")
            return original(*args, **kwargs | {"mode": "disabled"})

        replacements.add(module, "init", init)
        replacements.add(module, "login", skipped("wandb", "logging is off", True))
        replacements.add(module, "sweep", skipped("wandb", "logging is off", "sweep"))

    def mlflow(module: Any) -> None:
        def resolve(*_: Any, **__: Any) -> str:
            note("mlflow", "runs were logged to a temporary folder")
            return mlruns

        replacements.add(module, "_resolve_tracking_uri", resolve)
        replacements.add(module, "get_tracking_uri", resolve)

    def hub(module: Any) -> None:
        def pretend(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            note("hub", "nothing was uploaded")
            return _hub_answer(module, original, args, kwargs)

        vars(module.constants).update(dict.fromkeys(_HUB_SETTINGS, True))
        for name in _HUB_WRITES:
            around(module.HfApi, name)(pretend)
            replacements.add(module, name, pretend)

    def cards(module: Any) -> None:
        @around(module.RepoCard, "load")
        def _(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(cls, *args, **kwargs)
            except Exception:  # push_to_hub reads the card of a repository that was never created.
                return cls("---\n{}\n---\n")

    def datasets(module: Any) -> None:
        module.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        for name in _DATASETS:
            around(getattr(module, name, None), "push_to_hub")(skipped("hub", "nothing was uploaded", None))

    def pip(command: str, module: Any) -> None:
        around(getattr(module, command), "main")(skipped("pip", "nothing was installed or removed", 0))

    when_imported("wandb", wandb)
    when_imported("mlflow.tracking._tracking_service.utils", mlflow)
    when_imported("huggingface_hub.hf_api", hub)
    when_imported("huggingface_hub.repocard", cards)
    when_imported("datasets", datasets)
    for name in ("install", "uninstall"):
        when_imported(f"pip._internal.commands.{name}", partial(pip, f"{name.title()}Command"))


def _hub_answer(hub: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
    name = given.get("repo_id") or given.get("bucket_id") or "model"
    repository = name if "/" in name else f"user/{name}"
    url = f"{hub.constants.ENDPOINT}/{repository}"
    if function.__name__ == "create_repo":
        return hub.RepoUrl(url)
    if function.__name__ == "create_bucket":
        return sys.modules["huggingface_hub"].BucketUrl(f"{hub.constants.ENDPOINT}/buckets/{repository}")
    commit = hub.CommitInfo(
        commit_url=f"{url}/commit/{'0' * 40}", commit_message="", commit_description="", oid="0" * 40
    )
    if not given.get("run_as_future"):
        return commit
    future: Future[Any] = Future()
    future.set_result(commit)
    return future
