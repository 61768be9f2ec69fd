"""The time of an audit beside pytest's own collection, and of merging reports beside parsing them.

python benchmarks/audit.py [FOLDER]. FOLDER is a project with a `tests` folder, by default this one.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPORTS = 20
AUDIT = ["-m", "shardgate_matrix", "audit", "--no-advise"]
PARSE = "import sys, xml.etree.ElementTree as tree; [tree.parse(file).getroot().tag for file in sys.argv[1:]]"


def seconds(folder: Path, *arguments: str) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode == 2 and arguments[: len(AUDIT)] == tuple(AUDIT):
        sys.exit(done.stderr)
    return time.perf_counter() - start


def write_reports(folder: Path, tests: int) -> list[str]:
    """Shards of one run, in which every tenth test skips."""
    skip = '<skipped type="pytest.skip" message="needs 8 GPUs">tests/test_a.py:3: needs 8 GPUs</skipped>'
    for shard in range(REPORTS):
        cases = (
            f'<testcase classname="tests.test_{n // 500}" name="test[{n}]">'
            f"{'' if n % 10 else skip}</testcase>"
            for n in range(shard, tests, REPORTS)
        )
        text = f"<testsuites><testsuite>{''.join(cases)}</testsuite></testsuites>"
        (folder / f"{shard}.xml").write_text(text)
    return [f"{shard}.xml" for shard in range(REPORTS)]


def main(project: Path) -> None:
    collection = seconds(project, "-m", "pytest", "--collect-only", "-q", "tests")
    print(f"pytest collects in {collection:.1f} s")
    for profiles in ("cpu", "cpu,2xV100,8xH100"):
        taken = seconds(project, *AUDIT, "tests", "--profile", profiles)
        each = taken / collection / (len(profiles.split(",")) + 1)  # The audit adds a large machine.
        print(
            f"  the audit of {profiles}: {taken:.1f} s, {each:.2f} collections for each profile", flush=True
        )
    for tests in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as name:
            files = write_reports(folder := Path(name), tests)
            taken, parsing = seconds(folder, *AUDIT, "--junit", "."), seconds(folder, "-c", PARSE, *files)
        print(
            f"{tests:,} tests in {REPORTS} reports: {taken:.1f} s, {taken / parsing:.1f} times parsing them"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[1])
