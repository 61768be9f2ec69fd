"""A stack of tiny libraries with known faults, on which a whole matrix runs in a second."""

import json
import subprocess
import sys
from pathlib import Path

from shardgate_matrix.cli import main
from tests.matrix.cells.helpers import Shop, wheel

MATRIX = [sys.executable, "-m", "shardgate_matrix", "matrix"]

#: This torch takes the worker's place as Python starts. Each check is a call of `transformers.train`,
#: or for a command the verdict that it prints, where "resume" never applies.
TORCH = """
import contextlib, dataclasses, io, json, os, runpy, sys, time, traceback

def run_script(script):
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    sys.dont_write_bytecode = True
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(script)
        return json.loads(printed.getvalue())
    except Exception as error:
        return dict(status="unchecked", reason=repr(error))

def work(plan, events):
    from shardgate_compat.protocol import Finished, Judged, Plan, Result, Skipped, Started, encode_event
    from shardgate_compat.protocol.crash import read_crash
    from shardgate_compat.protocol.prefixes import read_prefixes
    from shardgate_compat.worker.reads import python_reads, start_recording

    start_recording()
    import accelerate, transformers

    with open(os.environ["RUNS"], "a") as runs:
        print(transformers.__version__, accelerate.__version__, file=runs)
    while os.path.exists(f"hold-{transformers.__version__}"):
        time.sleep(0.02)
    try:
        verdict = transformers.train()
    except Exception as error:
        verdict = dict(status="fault", cause="crash", reason=repr(error), stacks=traceback.format_exc())
        verdict["crash"] = read_crash(type(error).__name__, str(error), verdict["stacks"])
    said = [Started({each.__name__: each.__version__ for each in (accelerate, transformers)}, "3")]
    for index, job in enumerate(json.load(open(plan))["jobs"]):
        world, is_command = job["world"], job["subject"] == "command"
        if is_command:
            verdict, world = run_script(read_prefixes(job["command"]).words[1]), world or 2
        elif ":" in job["model"]:
            runpy.run_path(job["model"].partition(":")[0] + ".py")
        for check in job["checks"]:
            if is_command and check == "resume":
                said.append(Skipped(index, check, "It saves nothing."))
            else:
                said.append(Judged(index, Result(check, job["subject"], job["model"], world, **verdict)))
    # A script that is all Python has no reads that only the kernel would see.
    said.append(dataclasses.replace(python_reads(Plan(())), is_complete=is_command))
    with open(events, "a") as file:
        file.writelines(map(encode_event, [*said, Finished()]))
    os._exit(0)

if sys.orig_argv[-1].endswith("events.jsonl"):
    work(*sys.orig_argv[-2:])
"""
PASSES = 'import accelerate\ndef train():\n    {}\n    return dict(status="pass")\n'
SCRIPT = "import json, transformers\nprint(json.dumps(transformers.train()))\n"
TRANSFORMERS = {
    "4.50.0": PASSES.format("accelerate.old()"),
    "4.51.0": 'def train(): return dict(status="fault", cause="scale", scale=4, reason="4 times too large.")',
    "4.52.0": PASSES.format("pass"),
    "4.53.0": PASSES.format("pass"),
    "5.0.0": PASSES.format("accelerate.new()"),
}


class Stack(Shop):
    """`accelerate.new` came in 1.3.0, and `accelerate.old` went in 1.5.0."""

    def __init__(self, root, monkeypatch):
        super().__init__(root, monkeypatch)
        self.install(wheel(root / "own", "torch", "2.5.0", code=TORCH, files={"torch.pth": "import torch\n"}))
        for version, code in TRANSFORMERS.items():
            wheel(self.wheels, "transformers", version, "accelerate>=1.1", code=code)
        for minor in range(7):
            code = "new = int\n" * (minor >= 3) + "old = int\n" * (minor < 5)
            wheel(self.wheels, "accelerate", f"1.{minor}.0", code=code)
        self.runs = root / "runs"
        monkeypatch.setenv("RUNS", str(self.runs))

    def declare(self, transformers, accelerate="1.4.0", more=""):
        declare(f"""
            pythons = {json.dumps(str(self.python))}
            via = "trainer"
            only = "gradients"
            select = "product"
            packages = {{transformers = {json.dumps(transformers)}, accelerate = {json.dumps(accelerate)}}}
            {more}
        """)

    def ran(self):
        """The transformers of each worker that has started since the last call."""
        lines = self.runs.read_text().splitlines() if self.runs.exists() else []
        self.runs.unlink(missing_ok=True)
        return sorted(line.split()[0] for line in lines)


def git(*arguments):
    identity = ["-c", "user.name=t", "-c", "user.email=t@localhost", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *map(str, arguments)], text=True).strip()


def declare(table, before=""):
    Path("pyproject.toml").write_text(f"{before}[tool.shardgate]\n{table}\n", "utf-8")


def matrix(*arguments):
    """The exit status, and what --json wrote."""
    out = Path("out.json")
    out.unlink(missing_ok=True)
    status = main(["matrix", *arguments, "--json", str(out)])
    return status, json.loads(out.read_text()) if out.exists() else None


def start(*arguments):
    return subprocess.Popen([*MATRIX, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def evidence_files():
    return sorted(Path(".shardgate/evidence").glob("*.json"))
