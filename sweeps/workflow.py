"""Runs the example workflow and the action on sample projects, with a stand-in for the runner.

Each job gets a clone of its own, as deep as it asks for, an empty cell cache and a runner's variables. Only
artifacts pass between jobs. Python and shardgate are the ones here, so their set-up is not tried.

python -m sweeps.workflow [action]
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

from sweeps.pull_request import commit_versions
from tests.github import Runner, git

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
#: What a pull request moves, its event and its repository, the action's exit status, and what it must say.
PULL_REQUESTS = [
    ({"tabulate": "0.9.0"}, "pull_request", "fork/sample", 0, "Nothing that the checks use moved"),
    ({"tabulate": "0.9.0"}, "pull_request_target", "fork/sample", 2, "would give that your secrets"),
    ({"transformers": "5.5.4"}, "pull_request", "own/sample", 1, "file=requirements.txt,line=2::"),
]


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


def runner_variables(home):
    return {
        **os.environ,
        "CI": "true",
        "GITHUB_ACTIONS": "true",
        "GITHUB_OUTPUT": str(home / "output"),
        "GITHUB_STEP_SUMMARY": str(home / "summary"),
        "SHARDGATE_CACHE": str(home / "cache"),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }


def variables_of(step, context):
    return {
        key: re.sub(r"\$\{\{ (\S+) \}\}", lambda found: context[found[1]], value)
        for key, value in step.get("env", {}).items()
    }


def run_job(name, folder, context):
    """Returns the first exit status that is not 0, and the job's own folder."""
    home = Path(tempfile.mkdtemp(prefix=name, dir=folder))
    work, artifacts, status = home / "work", folder / "artifacts", 0
    runner = runner_variables(home)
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
            own = variables_of(step, context)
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


def run_action(home, moved, event, repository):
    """The first exit status that is not 0, the log and summary, and whether it commented."""
    runner = Runner(home, event=event, repository=repository)
    commit_versions(runner.origin, "requirements.txt", {})
    git(runner.origin, "checkout", "-b", "pull")
    commit_versions(runner.origin, "requirements.txt", moved)
    runner.merge("pull")
    inputs = {"command": "python \\\n  train.py\n", "arguments": "--only gradients"}
    status, said = runner.run("action.yml", inputs)
    runner.run("comment/action.yml")
    return status, said, "shardgate: " in runner.comment


def main(only_action):
    wrong = 0
    for moved, event, repository, wanted, words in PULL_REQUESTS:
        with tempfile.TemporaryDirectory() as name:
            status, said, commented = run_action(Path(name), moved, event, repository)
        is_right = (status, commented) == (wanted, repository == "own/sample") and words in said
        wrong += not is_right
        print(f"{'right' if is_right else 'WRONG'}: {event} from {repository} gives {status}", flush=True)
        print("" if is_right else said)
    for changes, wanted, words in [] if only_action else CASES:
        with tempfile.TemporaryDirectory() as name:
            make_project(Path(name, "origin"), changes)
            status, summary = run_workflow(Path(name))
        is_right = status == wanted and words in summary
        wrong += not is_right
        print(f"{'right' if is_right else 'WRONG'}: {changes or 'healthy'} gives {status}", flush=True)
        print("" if is_right else summary)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] == ["action"]))
