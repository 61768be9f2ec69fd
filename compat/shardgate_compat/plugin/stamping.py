"""Notes what a pytest run rests on, so that its record or JUnit report can serve as evidence."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import platform
import sys
import tempfile
from pathlib import Path
from typing import Any

import pytest
from packaging.utils import canonicalize_name

from shardgate_compat.plugin import READS_VARIABLE
from shardgate_compat.protocol import BadInput, Reads, from_data, to_data
from shardgate_compat.stamp import XML_COMMENT, Stamp, time_now
from shardgate_compat.stamp.inputs import reads_from
from shardgate_compat.stamp.installed import installed_in
from shardgate_compat.stamp.reads import records_in, start_log
from shardgate_compat.stamp.snapshot import Snapshot

_WORKER_KEY = "shardgate_reads"
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class Stamper:
    """A pytest plugin. Under xdist, each worker hands what it has read to the controller."""

    def __init__(self, config: pytest.Config, root: Path, *, logs_reads: bool) -> None:
        self._config, self._root, self._of_workers = config, root, Reads()
        # Some packages put the copies that they vendor on the path.
        folders = (Path(folder) for folder in sys.path if Path(folder).name != "_vendor")
        self._installed = installed_in(folder for folder in folders if folder.absolute() != root)
        self._snapshot: Snapshot | None = None
        self._commit, self._dirty = "", False
        self._reads_file = os.environ.get(READS_VARIABLE)
        self._log: Path | None = None
        if logs_reads:
            descriptor, name = tempfile.mkstemp(prefix="shardgate-reads-")
            os.close(descriptor)
            self._log = log = Path(name)
            config.add_cleanup(lambda: log.unlink(missing_ok=True))
            start_log(log)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if not hasattr(self._config, "workerinput") and not self._reads_file:
            with contextlib.suppress(BadInput):  # Where git fails there is no stamp, and so no evidence.
                snapshot = Snapshot(self._root)
                self._commit, self._dirty = snapshot.tree.git.revision()
                self._snapshot = snapshot

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        """xdist's workers have started, and a pytest that a test starts must not answer for this one."""
        os.environ.pop(READS_VARIABLE, None)

    def pytest_sessionfinish(self) -> None:
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output[_WORKER_KEY] = to_data(self._reads())
        elif self._reads_file:
            Path(self._reads_file).write_text(json.dumps(to_data(self._reads())), encoding="utf-8")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {})
        self._of_workers = self._of_workers.joined(from_data(Reads, output.get(_WORKER_KEY, {})))

    def stamp(self) -> Stamp | None:
        if not self._snapshot:
            return None
        return Stamp(
            # Tests start other programs and use native code, whose reads no log has.
            files=self._snapshot.files(self._reads(), whole=True),
            time=time_now(),
            python=platform.python_version(),
            versions=_versions(list(self._installed)),
            gpus=_gpus(),
            commit=self._commit,
            dirty=self._dirty,
            checkout=self._snapshot.tree.identity,
            installed=self._installed,
        )

    @staticmethod
    def comment(stamp: Stamp) -> str:
        """For XML, in which a comment may not hold two hyphens in a row."""
        return XML_COMMENT + json.dumps(to_data(stamp)).replace("--", "-\\u002d")

    def _reads(self) -> Reads:
        if not (self._log and self._log.exists()):
            return self._of_workers
        return reads_from(records_in([self._log]), self._root).joined(self._of_workers)


def _versions(folders: list[str]) -> dict[str, str]:
    versions: dict[str, str] = {}
    for package in importlib.metadata.distributions(path=folders):
        metadata = package.metadata
        if "Name" in metadata and "Version" in metadata:
            versions.setdefault(canonicalize_name(metadata["Name"]), metadata["Version"])
    return versions


def _gpus() -> tuple[str, ...]:
    if "torch" not in sys.modules and not any(map(os.path.exists, _GPU_DEVICES)):
        return ()
    try:
        import torch

        return tuple(str(torch.cuda.get_device_name(index)) for index in range(torch.cuda.device_count()))
    except Exception:  # No torch, or a driver that fails. Either way the suite had no GPU.
        return ()
