"""Each kind of finding beside its innocent twin, in one real suite."""

from pathlib import Path

import pytest

from tests.matrix.audit.helpers import audit, kinds, states, write

SUITE = {
    "tests/test_skips.py": """
        import os, socket, sys, unittest
        import pytest

        spent = (n for n in range(2))
        list(spent)

        @pytest.mark.skipif(sys.platform != "plan9", reason="needs Plan 9")
        def test_marked(): assert True

        @pytest.mark.skipif(sys.platform == "plan9", reason="not on Plan 9")
        def test_marked_twin(): assert True

        @pytest.mark.parametrize("n", list(spent))
        def test_empty(n): assert n

        @pytest.mark.parametrize("n", [1])
        def test_empty_twin(n): assert n

        @pytest.fixture
        def cluster():
            if not os.environ.get("NO_SUCH_CLUSTER"):
                pytest.skip("needs a cluster")

        def test_fixture(cluster): assert True

        def require(name):
            if name not in sys.modules:
                pytest.skip(f"needs {name}")

        def test_helper():
            require("no_such_module")
            assert True

        def test_helper_twin():
            require("sys")
            assert True

        @pytest.mark.xfail(run=False, reason="it hangs")
        def test_xfail(): assert False

        @pytest.mark.xfail(reason="it fails")
        def test_xfail_twin(): assert False

        class Cases(unittest.TestCase):
            @unittest.skipUnless(False, "switched off")
            def test_decorated(self): self.assertTrue(True)

            def test_inside(self):
                self.skipTest("later")

            def test_twin(self): self.assertTrue(True)
    """,
    "tests/test_hollow.py": """
        import os
        import pytest

        def check(n): assert n

        def test_returns():
            if not os.environ.get("NO_SUCH_CLUSTER"):
                return
            assert 1 == 1

        def test_wrapped():
            if os.environ.get("NO_SUCH_CLUSTER"):
                assert 1 == 1

        def test_returns_twin():
            if os.environ.get("NO_SUCH_CLUSTER"):
                return
            assert 1 == 1

        def test_returns_after_its_work_twin():
            assert 1 == 1
            if not os.environ.get("NO_SUCH_CLUSTER"):
                return
            assert 2 == 2

        def test_only_must_not_crash_twin():
            if os.environ.get("NO_SUCH_CLUSTER"):
                pytest.skip("not on a cluster")
            result = sorted([2, 1])

        def test_raises_twin():
            with pytest.raises(ValueError):
                int("x")

        def test_helper_twin():
            check(1)
    """,
    "tests/test_module.py": """
        import pytest
        pytest.importorskip("no_such_module")
        def test_one(): assert True
    """,
    "tests/test_module_twin.py": """
        import pytest
        pytest.importorskip("json")
        def test_one(): assert True
    """,
    "tests/test_lost.py": """
        def test_twice(): assert 1
        def test_twice(): assert 2

        class TestInit:
            def __init__(self): pass
            def test_one(self): assert True

        class Misnamed:
            def test_one(self): assert True

        class Mixin:
            def test_one(self): assert True

        class TestTwin(Mixin): pass
    """,
    "tests/checks.py": "def test_one(): assert True",
    "tests/helpers_twin.py": "def check(): assert True",
    "tests/test_stale.py": """
        import pytest
        from packaging.version import Version

        @pytest.mark.skipif(Version(pytest.__version__) >= Version("3.0"), reason="broken in 3")
        def test_ceiling(): assert True

        @pytest.mark.skipif(Version(pytest.__version__) < Version("3.0"), reason="needs 3")
        def test_floor_twin(): assert True
    """,
    "tests/test_text.py": """
        import pytest

        @pytest.mark.skipif(pytest.__version__ < "10.0", reason="needs 10")
        def test_one(): assert True
    """,
    "tests/test_parts.py": """
        import pytest
        major, minor = 2, 0

        def test_one():
            assert not (major >= 1 and minor >= 8)
    """,
    "tests/test_parts_twin.py": """
        major, minor = 2, 0

        def test_one():
            assert (major, minor) >= (1, 8) and (major > 1 or (major >= 1 and minor >= 8))
    """,
}
#: The kind of each, and words on the line that it must name.
FINDINGS = {
    "test_skips.py::test_marked": ("skipped-everywhere", "def test_marked"),
    "test_skips.py::test_empty": ("empty-parameters", "def test_empty"),
    "test_skips.py::test_fixture": ("skipped-everywhere", "needs a cluster"),
    "test_skips.py::test_helper": ("skipped-everywhere", "needs {name}"),
    "test_skips.py::test_xfail": ("skipped-everywhere", "def test_xfail"),
    "test_skips.py::Cases::test_decorated": ("skipped-everywhere", "def test_decorated"),
    "test_skips.py::Cases::test_inside": ("skipped-everywhere", "later"),
    "test_hollow.py::test_returns": ("passed-without-running", "if not os.environ"),
    "test_hollow.py::test_wrapped": ("passed-without-running", "if os.environ"),
    "test_module.py": ("module-skipped", "importorskip"),
    "test_lost.py::test_twice": ("never-collected", "assert 1"),
    "test_lost.py::TestInit": ("never-collected", "class TestInit"),
    "test_lost.py::Misnamed": ("never-collected", "class Misnamed"),
    "checks.py": ("never-collected", "def test_one"),
    "test_stale.py::test_ceiling": ("stale-version", "def test_ceiling"),
    "test_text.py": ("version-comparison", '"10.0"'),
    "test_parts.py": ("version-comparison", "minor >= 8"),
}


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(tmp_path_factory.mktemp("suite"))
        write(SUITE)
        return Path.cwd(), audit()


@pytest.mark.parametrize("test", FINDINGS)
def test_each_finding_has_its_kind_and_its_line(audited, test):
    folder, report = audited
    (found,) = [each for each in report["findings"] if each["test"].partition("[")[0] == f"tests/{test}"]
    line = (folder / found["file"]).read_text().splitlines()[found["line"] - 1]
    assert found["kind"] == FINDINGS[test][0] and FINDINGS[test][1] in line and found["reason"]


def test_no_twin_is_a_finding(audited):
    _, report = audited
    assert {test.partition("[")[0] for test in kinds(report)} == {f"tests/{test}" for test in FINDINGS}
    assert [state for test, state in states(report).items() if "twin" in test.lower()] == [["runs"]] * 14
    assert (report["exit"], report["status"], report["gaps"]) == (1, "fault", [])


def test_many_skips_with_one_cause_read_as_one(empty_folder):
    many = """
        import pytest
        @pytest.mark.parametrize("n", range(300))
        def test_many(n): pytest.skip(f"needs {n} GPUs")
    """
    write({"test_many.py": many})
    report = audit()
    assert [cause["count"] for cause in report["causes"]] == [300] and len(report["text"]) < 2000


def test_what_cannot_be_decided_is_unknown_and_never_passes(empty_folder):
    guarded = """
        import pytest, random
        def test_one():
            if random.random() < 2:
                pytest.skip("by chance")
            assert True
    """
    write({"test_chance.py": guarded})
    report = audit()
    assert (report["exit"], report["findings"]) == (3, []) and "test_chance.py:3" in report["gaps"][0]


def test_no_test_body_runs(empty_folder):
    busy = """
        import pathlib, pytest
        def test_one():
            if pathlib.Path("touched").write_text("x"):
                pytest.skip("no")
            assert True
    """
    write({"test_busy.py": busy})
    assert audit()["exit"] == 3 and not Path("touched").exists()


@pytest.mark.parametrize("files", [{}, {"test_a.py": "import no_such_module"}, {"conftest.py": "exit(0)"}])
def test_a_suite_that_gives_no_test_never_passes(empty_folder, files):
    write(files)
    assert audit()["exit"] == 3
