"""Tests that pass and test nothing below four GPUs, and tests that are dropped without a trace."""

import json
from pathlib import Path

import pytest

from tests.matrix.audit.helpers import audit, kinds, load_only_our_plugin, run_pytest, states, write

#: The first word of a test's name says what it does with no GPU. With eight, each of them runs.
SUITE = """
    import functools, itertools, multiprocessing, threading, unittest
    import pytest, torch

    N = torch.cuda.device_count()

    def work(): assert torch.ones(1).sum() == 1

    def spawn(function, size):
        if N < size:
            return
        function()

    def check_on(size):
        if N >= size:
            work()

    def needs_four(test):
        @functools.wraps(test)
        def wrapper(*args, **kwargs):
            assert callable(test)
            if N >= 4:
                return test(*args, **kwargs)
        return wrapper

    def unnamed(test):
        def wrapper():
            if N < 4: return
            test()
        return wrapper

    @needs_four
    def guarded_work(): work()

    def worker():
        if N < 4:
            return
        work()

    def pick():
        if N:
            return torch.device("meta")
        return torch.device("cpu")

    @pytest.fixture
    def count(): return N

    @pytest.fixture
    def launch():
        def on_four(function):
            if N >= 4:
                function()
        return on_four

    def test_hollow_or_not_launched_by_a_fixture(launch): launch(work)

    def test_hollow_constant():
        x = torch.ones(3)
        if N < 4:
            return
        assert x.sum() == 3

    def test_hollow_fixture(count):
        if count < 4:
            return
        work()

    def test_hollow_after_setting_up():
        torch.set_num_threads(1)
        if N < 4:
            print("{} are too few".format(N))
            return
        work()

    def test_hollow_helper(): spawn(work, 4)

    def test_hollow_or_not_partial(): spawn(functools.partial(work), 4)

    def test_hollow_helper_named_like_a_check(): check_on(4)

    def test_hollow_or_not_decorated_helper(): guarded_work()

    @needs_four
    def test_hollow_decorator(): work()

    @unnamed
    def test_hollow_decorator_without_wraps(): work()

    def test_hollow_empty_loop():
        for size in range(4, N + 1):
            assert size

    def test_hollow_empty_product():
        for size, stage in itertools.product(range(4, N + 1), (1, 2)):
            assert size

    def test_hollow_continue():
        for size in (4, 8):
            if N < size:
                continue
            assert size

    def test_hollow_break():
        for size in (4, 8):
            ones = torch.ones(size)
            if N < size:
                break
            assert ones.sum()

    def test_hollow_or_not_in_another_process():
        process = multiprocessing.get_context("fork").Process(target=worker)
        process.start()
        process.join()

    def test_hollow_or_not_with_work_after():
        spawn(work, 4)
        torch.set_num_threads(1)

    def test_hollow_or_not_inner_function():
        def inner():
            if N < 4:
                return
            work()
        inner()

    class Cases(unittest.TestCase):
        def test_hollow_subtests(self):
            for size in (4, 8):
                with self.subTest(size):
                    if N >= size:
                        self.assertTrue(size)

    def test_runs_helper(): spawn(work, 0)

    def test_runs_one_turn():
        for size in (0, 8):
            if N < size:
                continue
            assert size >= 0

    def test_runs_on_either_device():
        ones = torch.ones(1, device=pick())

    def test_runs_over_what_its_work_made():
        seen = []
        thread = threading.Thread(target=lambda: seen.append(1))
        thread.start()
        thread.join()
        for value in seen:
            assert value

    @pytest.mark.parametrize("text, is_bad", [("1", False)])
    def test_runs_the_case_that_must_not_raise(text, is_bad):
        if is_bad:
            with pytest.raises(ValueError):
                int(text)
        else:
            float(text)

    def test_runs_until_the_expected_error():
        try:
            float("x")
        except ValueError:
            return
        pytest.fail("no error")
"""
ON_THE_RUNNER = """
    import os, pathlib

    def launch(function):
        if pathlib.Path("gpus").write_text("") < int(os.environ.get("NEEDED", 0)):
            return
        function()

    def work():
        total = 1 + 1
        assert total == 2

    def test_launched():
        launch(work)
        print("over")
"""


@pytest.fixture(autouse=True)
def folder(empty_folder, monkeypatch):
    load_only_our_plugin(monkeypatch)


def test_neither_a_prediction_nor_a_pass_counts_a_hollow_test_as_run():
    write({"test_a.py": SUITE})
    assert run_pytest("--audit-record=cpu.audit", CUDA_VISIBLE_DEVICES="") == 0
    jobs = '[{ name = "real", profile = "cpu" }, { profile = "cpu" }, { profile = "8xH100" }]'
    write({"pyproject.toml": f"[tool.shardgate.audit]\njobs = {jobs}"})
    found = states(audit("--junit", "real=cpu.audit"))
    assert len(found) == SUITE.count("def test_")
    wrong = {}
    for test, (observed, predicted, with_gpus) in found.items():
        right = {"runs"} if "test_runs" in test else {"hollow"}
        if "or_not" in test:
            right.add("unknown")
        if not {observed, predicted} <= right or with_gpus != "runs":
            wrong[test] = found[test]
    assert wrong == {}


@pytest.mark.parametrize(
    ("report", "needed", "state"),
    [("cpu.xml", "0", "unknown"), ("cpu.audit", "0", "runs"), ("cpu.audit", "4", "hollow")],
)
def test_only_a_record_settles_a_guard_that_cannot_be_predicted(report, needed, state):
    write({"test_a.py": ON_THE_RUNNER})
    assert run_pytest("--junitxml=cpu.xml", "--audit-record=cpu.audit", NEEDED=needed) == 0
    assert states(audit("--junit", report)) == {"test_a.py::test_launched": [state]}


def test_recording_takes_no_line_from_coverage():
    write({"test_a.py": ON_THE_RUNNER})
    options = "-p", "pytest_cov", "--cov=.", "--cov-report=json", "--audit-record=cpu.audit"
    assert run_pytest(*options) == 0
    assert json.loads(Path("coverage.json").read_text())["files"]["test_a.py"]["missing_lines"] == [5]
    assert states(audit("--junit", "cpu.audit")) == {"test_a.py::test_launched": ["runs"]}


def test_an_ignored_test_has_a_row_unless_another_job_collects_it():
    test = "import pytest\n@pytest.mark.parametrize('n', [1])\ndef test_one(n): assert n"
    jobs = '[{ profile = "cpu", pytest = "--ignore=test_b.py" }, { name = "all", profile = "cpu" }]'
    write(
        {
            "pytest.ini": "[pytest]\naddopts = -p shardgate --ignore=multi",
            "pyproject.toml": f"[tool.shardgate.audit]\njobs = {jobs}",
            "conftest.py": "collect_ignore_glob = ['*_gpu.py', 'setup.py']",
            "setup.py": test,
            "build/test_copy.py": test,
            "test_b.py": test,
            "test_on_gpu.py": "raise SystemExit\nclass TestA:\n    def test_one(self): assert 1",
            "multi/deep/test_c.py": test,
        }
    )
    report = audit()
    ignored = ["test_on_gpu.py::TestA::test_one", "multi/deep/test_c.py::test_one"]
    assert kinds(report) == dict.fromkeys(ignored, "not-selected")
    assert set(states(report)) == {*ignored, "test_b.py::test_one[1]"}


def test_a_case_that_is_filtered_out_has_a_row_and_one_made_from_the_gpus_has_none():
    suite = """
        import pytest, torch
        N = torch.cuda.device_count()

        @pytest.mark.parametrize("size", [size for size in (1, 2, 4, 8) if size <= N])
        def test_filtered(size): assert size

        @pytest.mark.parametrize("index", range(N))
        def test_each_gpu(index): assert index < N

        @pytest.mark.parametrize("name", [torch.cuda.get_device_name()])
        def test_named(name): assert name
    """
    write({"test_a.py": suite})
    assert kinds(audit("--profile", "2xA100")) == {
        "test_a.py::test_filtered[4]": "not-selected",
        "test_a.py::test_filtered[8]": "not-selected",
    }
