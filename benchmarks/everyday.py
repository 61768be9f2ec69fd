"""The commands that do not train, on a small and a large generated project, each beside a peer.

python benchmarks/everyday.py. Times are CPU seconds, with those of child processes, so that a busy machine
changes them little. No index is asked and no environment is built.
"""

import os
import resource
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

#: How many modules each project has. Every fifth comes with a training script, a config and a file of tests.
SMALL, LARGE = 5, 200
PARSE = "import ast, pathlib\nfor file in pathlib.Path().rglob('*.py'): ast.parse(file.read_bytes())"
PEERS = {
    "starting Python": ["-c", "pass"],
    "parsing the code": ["-c", PARSE],
    "pytest collecting": ["-m", "pytest", "--collect-only", "-q", "tests"],
}
#: In the order in which they run: `init` needs a project with no table, and `gate` needs evidence.
BEFORE_TABLE = {
    "--help": "starting Python",
    "schema": "starting Python",
    "cache": "starting Python",
    "init --dry-run": "parsing the code",
    **dict.fromkeys(("bump check", "bump next", "bump apply --dry-run"), "parsing the code"),
}
WITH_EVIDENCE = {
    "validate CONFIGS": "starting Python",
    "matrix list": "starting Python",
    "matrix show": "starting Python",
    "matrix run": "starting Python",
    "audit --no-advise": "pytest collecting",
    "gate": "pytest collecting",
    "report": "pytest collecting",
}
PYPROJECT = '[project]\nname = "toy"\nversion = "1.0.1"\n[tool.pytest.ini_options]\npythonpath = "."\n'
TABLE = '[tool.shardgate]\npytest = "tests"\nbump.skip = ["index"]\n'
METHOD = (
    "    def step{0}(self, x, rate=0.1):\n" + "        x = self.last = max(x * rate, self.size) + 1\n" * 2
)
METHOD += "        return x\n"
CLASS = "class Layer{0}:\n    size = 4\n" + "".join(map(METHOD.format, range(10)))
SCRIPT = "import argparse\nfrom toy.m{0} import Layer0\nargparse.ArgumentParser().add_argument('data')\n"
LOOP = "def main(model, optimizer):\n    model().backward()\n    optimizer.step()\nmain()\n"
TEST = "def test_{1}():\n    from toy.m{0} import Layer0\n    assert Layer0().step0({1}) > 0\n"
CONFIG = '{"zero_optimization": {"stage": 2}, "bf16": {"enabled": true}, "gradient_clipping": 1.0}\n'


def write_project(root: Path, modules: int) -> None:
    """A release, and one change to the package since."""
    files = {"pyproject.toml": PYPROJECT, ".gitignore": ".shardgate\n__pycache__\n", "toy/__init__.py": ""}
    classes = "".join(map(CLASS.format, range(3)))
    for number in range(modules):
        files[f"toy/m{number}.py"] = classes
    for number in range(0, modules, 5):
        files[f"examples/train{number}.py"] = SCRIPT.format(number) + classes + LOOP
        files[f"configs/ds{number}.json"] = CONFIG
        files[f"tests/test_m{number}.py"] = "".join(TEST.format(number, case) for case in range(25))
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    git = ["git", "-C", str(root), "-c", "user.name=Toy", "-c", "user.email=toy@example.com"]
    for arguments in ("init -q", "add .", "commit -qm Release", "tag v1.0.0"):
        subprocess.run([*git, *arguments.split()], check=True)
    (root / "toy/__init__.py").write_text("def added(): ...\n")


def cpu_seconds(root: Path, arguments: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    variables = {**os.environ, "SHARDGATE_CACHE": str(root.parent / "cache")}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=root, env=variables, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{shlex.join(arguments)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(root: Path) -> dict[str, float]:
    configs = " ".join(f"configs/{file.name}" for file in root.glob("configs/*"))

    def shardgate(command: str) -> float:
        return cpu_seconds(root, ["-m", "shardgate_matrix", *command.replace("CONFIGS", configs).split()])

    times = {name: cpu_seconds(root, arguments) for name, arguments in PEERS.items()}
    for command in BEFORE_TABLE:
        (root / "pyproject.toml").write_text(PYPROJECT + (TABLE if command.startswith("bump") else ""))
        times[command] = shardgate(command)
    # These run the project's tests. What is timed below finds that nothing has changed since.
    shardgate("matrix run")
    shardgate("audit --run --no-advise")
    for command in WITH_EVIDENCE:
        times[command] = shardgate(command)
    return times


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_project(Path(scratch, "small"), SMALL)
        write_project(Path(scratch, "large"), LARGE)
        small, large = measure(Path(scratch, "small")), measure(Path(scratch, "large"))
    print(f"{'':22}{f'{SMALL} modules':>17}{f'{LARGE} modules':>17}")
    for peer in PEERS:
        print(f"{peer:22}{small[peer]:7.2f} s{large[peer]:15.2f} s")
    for command, peer in (BEFORE_TABLE | WITH_EVIDENCE).items():
        figures = (
            f"{times[command]:7.2f} s {times[command] / times[peer]:6.1f}x" for times in (small, large)
        )
        print(f"{command:22}{''.join(figures)}  {peer}")


if __name__ == "__main__":
    main()
