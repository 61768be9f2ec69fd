"""Runs the steps of the GitHub Actions example on a sample project, with a stand-in for the runner.

Each job gets a clone of its own, as deep as it asks for, an empty cell cache and a runner's variables. Only
artifacts pass between jobs. Python and shardgate are the ones here, so their set-up is not tried.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[1]
JOBS = yaml.safe_load((ROOT / "examples/github/shardgate.yml").read_text())["jobs"]
PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "shardgate-workflow-sample"
version = "{version}"

[tool.hatch.build.targets.wheel]
packages = ["sample"]

[tool.shardgate]
configs = "ds_config.json"
via = "trainer"
models = "llama"
only = "gradients"
packages = {{ transformers = {releases} }}
"""
HEALTHY = {"version": "0.1.1", "releases": ["4.57.6", "5.27.1"], "test": "assert 1"}
#: What differs from the healthy project, the gate's exit status, and what its summary must say.
CASES = [
    ({}, 0, "PASS"),
    ({"releases": ["4.45.2"]}, 1, "mean of means"),
    ({"releases": ["5.27.1"], "test": "assert not 1"}, 1, "1 test failed"),
    ({"releases": ["5.27.1"], "version": "0.1.3"}, 1, "Version number"),
]


def git(folder, *arguments):
    identity = ["-c", "user.name=sample", "-c", "user.email=sample@example.invalid"]
    subprocess.run(["git", *identity, *map(str, arguments)], cwd=folder, check=True, capture_output=True)


def commit(origin, version, releases, test):
    (origin / "pyproject.toml").write_text(PYPROJECT.format(version=version, releases=json.dumps(releases)))
    (origin / "test_sample.py").write_text(f"def test_sample():\n    {test}\n")
    git(origin, "add", ".")
    git(origin, "commit", "--message", version)


def make_project(origin, changes):
    (origin / "sample").mkdir(parents=True)
    (origin / "sample/__init__.py").touch()
    shutil.copy(ROOT / "examples/ds_config.json", origin)
    git(origin, "init")
    commit(origin, **HEALTHY | {"version": "0.1.0"})
    git(origin, "tag", "v0.1.0")
    commit(origin, **HEALTHY | changes)


def run_job(name, folder, context):
    """Returns the first exit status that is not 0, and the job's own folder."""
    home = Path(tempfile.mkdtemp(prefix=name, dir=folder))
    work, artifacts, status = home / "work", folder / "artifacts", 0
    runner = {
        **os.environ,
        "CI": "true",
        "GITHUB_ACTIONS": "true",
        "GITHUB_OUTPUT": str(home / "output"),
        "GITHUB_STEP_SUMMARY": str(home / "summary"),
        "SHARDGATE_CACHE": str(home / "cache"),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    for step in JOBS[name]["steps"]:
        action, given, script = step.get("uses", ""), step.get("with", {}), step.get("run", "")
        if status and "if" not in step:
            continue
        if "checkout" in action:
            depth = [] if given.get("fetch-depth") == 0 else ["--depth=1", "--no-tags"]
            git(home, "clone", *depth, (folder / "origin").as_uri(), work)
        elif "upload-artifact" in action and given["name"].startswith("evidence-"):
            shutil.copytree(work / given["path"], artifacts, dirs_exist_ok=True)
        elif "download-artifact" in action:
            shutil.copytree(artifacts, work / given["path"])
        elif script and not script.startswith("pip install"):
            own = {
                key: re.sub(r"\$\{\{ (\S+) \}\}", lambda found: context[found[1]], value)
                for key, value in step.get("env", {}).items()
            }
            command = ["bash", "-e", "-c", script]
            status = subprocess.run(command, cwd=work, env=runner | own, stdin=subprocess.DEVNULL).returncode
    return status, home


def run_workflow(folder):
    """The gate's exit status and summary. No other job may fail, whatever is wrong with the project."""
    status, home = run_job("list", folder, {})
    assert status == 0, "The job list failed."
    outputs = dict(line.split("=", 1) for line in (home / "output").read_text().splitlines())
    needs = {f"needs.list.outputs.{key}": value for key, value in outputs.items()}
    rows = [("cell", row) for row in json.loads(outputs["matrix"])["include"]]
    rows += [("tests", {"profile": each}) for each in JOBS["tests"]["strategy"]["matrix"]["profile"]]
    for name, row in rows:
        status, _ = run_job(name, folder, needs | {f"matrix.{key}": value for key, value in row.items()})
        assert status == 0, f"The job {name} failed for {row}."
    status, home = run_job("gate", folder, needs)
    assert (home / "work/report.html").is_file(), "The gate left no report."
    return status, (home / "summary").read_text()


def main():
    wrong = 0
    for changes, wanted, words in CASES:
        with tempfile.TemporaryDirectory() as name:
            make_project(Path(name, "origin"), changes)
            status, summary = run_workflow(Path(name))
        is_right = status == wanted and words in summary
        wrong += not is_right
        print(f"{'right' if is_right else 'WRONG'}: {changes or 'healthy'} gives {status}", flush=True)
        print("" if is_right else summary)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
