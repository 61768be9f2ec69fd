"""The entry point. Every user's pytest loads it, so it stays light and is idle until it meets a marker."""

from __future__ import annotations  # An old pytest, which lacks some of these types, must still start.

import contextlib
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from shardgate_compat.plugin import READS_VARIABLE
from shardgate_compat.plugin.deferred import per_rank
from shardgate_compat.ranks_marker import SIGNATURE, WORLD_PARAMETER, default_deadline, read_marker, world_of

_RUNNER, _RECORDER, _STAMPER = "shardgate-ranks", "shardgate-audit", "shardgate-stamp"

_REMARKS = {
    ("ranks_fallback", "cpu"): "asked for GPUs and ran on CPU ranks.",
    ("ranks_start", "spawn"): "ran on spawned ranks, which is slow: a fork needs Linux, and imports that "
    "start neither a thread nor CUDA.",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("shardgate")
    deadline = "seconds after which a test's ranks count as hung, unless its marker says otherwise"
    group.addoption("--ranks-deadline", metavar="SECONDS", help=deadline)
    group.addoption(
        "--ranks-require-gpus",
        action="store_true",
        help="fail a test that has too few GPUs, instead of skipping it or running it on CPU ranks",
    )
    group.addoption(
        "--audit-record",
        metavar="PATH",
        help="write what each test did for `shardgate audit`, to a file that ends in .audit or into a folder",
    )
    group.addoption("--audit-job", metavar="NAME", help="the job or profile that the record is of")
    group.addoption("--audit-code", metavar="DIGEST", help="set by shardgate: what the job was asked to do")
    parser.addini("ranks_deadline", f"{deadline} (default: 60)", default="60")
    parser.addini("ranks_preload", "more modules to import once, before ranks are forked", type="args")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _start_stamping(early_config, early_config.known_args_namespace)


def _start_stamping(config: pytest.Config, options: Any) -> None:
    """Only if the run may become evidence. A JUnit report can in a project that uses shardgate."""
    logs_reads = bool(getattr(options, "audit_record", None) or os.environ.get(READS_VARIABLE))
    if config.pluginmanager.has_plugin(_STAMPER) or not (logs_reads or getattr(options, "xmlpath", None)):
        return
    here = config.invocation_params.dir.resolve()
    files = (folder / "pyproject.toml" for folder in (here, *here.parents))
    pyproject = next(filter(os.path.isfile, files), None)
    if logs_reads or (pyproject and b"tool.shardgate" in pyproject.read_bytes()):
        from shardgate_compat.plugin.stamping import Stamper

        stamper = Stamper(config, pyproject.parent if pyproject else here, logs_reads=logs_reads)
        config.pluginmanager.register(stamper, _STAMPER)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{SIGNATURE}: run the test on ranks, once for each world size.")
    default_deadline(config)  # A bad one stops the run now.
    _start_stamping(config, config.option)  # If a conftest.py has only now loaded this plugin.
    if config.getoption("audit_record"):
        from shardgate_compat.audit.recorder import RunRecorder

        config.pluginmanager.register(RunRecorder(config), _RECORDER)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if ranks := read_marker(metafunc.definition):
        worlds = list(dict.fromkeys(ranks.worlds))
        metafunc.fixturenames.append(WORLD_PARAMETER)
        metafunc.parametrize(WORLD_PARAMETER, worlds, ids=[f"world{world}" for world in worlds])


# Registered after pytest's own plugins, this runs once skip markers are settled, before fixtures are made.
def pytest_runtest_setup(item: pytest.Item) -> None:
    if ranks := read_marker(item):
        from shardgate_compat.plugin.runner import Runner

        runner = item.config.pluginmanager.get_plugin(_RUNNER)
        if runner is None:
            runner = Runner(item.session)
            item.config.pluginmanager.register(runner, _RUNNER)
        runner.prepare(item, ranks)


# The outermost, because any other plugin may still change the exit status.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> Generator[None, Any, None]:
    outcome = yield
    status = int(pytest.ExitCode.INTERNAL_ERROR if outcome.excinfo else session.exitstatus)
    plugins, stamp = session.config.pluginmanager, None
    if stamper := plugins.get_plugin(_STAMPER):
        stamp = stamper.stamp()
    if recorder := plugins.get_plugin(_RECORDER):
        recorder.write(status, stamp)
    # JUnit has no place for a stamp, nor for the status of a run that is red with no failed test.
    comments = [f"pytest exit status {status}"] if status else []
    if stamper and stamp:
        comments.append(stamper.comment(stamp))
    for plugin in plugins.get_plugins() if comments else ():
        if type(plugin).__name__ == "LogXML" and (report := Path(plugin.logfile)).is_file():
            with contextlib.suppress(OSError), report.open("a", encoding="utf-8") as stream:
                stream.writelines(f"<!-- {comment} -->" for comment in comments)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    # Read from the reports, because under xdist this process ran none of the tests.
    reports = [
        report
        for outcome in ("passed", "failed", "xfailed", "xpassed")
        for report in terminalreporter.stats.get(outcome, ())
    ]
    for recorded, remark in _REMARKS.items():
        if count := sum(recorded in getattr(report, "user_properties", ()) for report in reports):
            terminalreporter.write_line(f"{count} test{'s' if count > 1 else ''} {remark}", yellow=True)


@pytest.fixture
def world_size(request: pytest.FixtureRequest) -> int:
    """How many ranks run this test."""
    return world_of(request.node)


@pytest.fixture
def rank(request: pytest.FixtureRequest) -> Any:
    """The number of the rank that runs this test."""
    world_of(request.node)
    return per_rank(_rank)()


@pytest.fixture
def rank_device(request: pytest.FixtureRequest) -> Any:
    """The `torch.device` of the rank that runs this test."""
    world_of(request.node)
    return per_rank(_rank_device)(dict(request.node.user_properties)["ranks_device"])


def _rank() -> int:
    return int(os.environ["RANK"])


def _rank_device(kind: str) -> object:
    import torch

    return torch.device("cuda", _rank()) if kind == "cuda" else torch.device("cpu")
