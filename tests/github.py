"""A stand-in for GitHub's runner, which runs the actions' own scripts. Each job has a folder of its own.

Python and shardgate are the ones here, so their set-up is not tried.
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


def git(folder, *arguments):
    identity = ["-c", "user.name=sample", "-c", "user.email=sample@example.invalid"]
    command = ["git", *identity, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


class Runner:
    """`origin` is the repository, with the branch main. `comment` is the last that was posted."""

    def __init__(self, home, event="pull_request", repository="own/sample"):
        self.home, self.event, self.repository = home, event, repository
        self.origin, self.artifacts = home / "origin", home / "artifacts"
        self.artifacts.mkdir()
        (home / "posted").touch()
        (home / "gh").write_text(f'#!/bin/sh\ncase "$*" in *body=@*) cp comment.md {home}/posted; esac\n')
        (home / "gh").chmod(0o755)

    @property
    def comment(self):
        return (self.home / "posted").read_text()

    def merge(self, branch):
        """Make the commit that GitHub checks out for a pull request."""
        self.head = git(self.origin, "rev-parse", branch)
        git(self.origin, "checkout", "-B", "merge", "main")
        git(self.origin, "merge", "--no-ff", "--message=merge", branch)

    def run(self, file, inputs=(), matrix=None, depth=1):
        """The first exit status that is not 0, and the log with the summary."""
        action = yaml.safe_load((ROOT / file).read_text())
        job = Path(tempfile.mkdtemp(dir=self.home))
        if file == "action.yml":
            git(job, "clone", *([f"--depth={depth}"] if depth else []), self.origin.as_uri(), "work")
            (job / "shardgate").mkdir()
            (job / "shardgate/env").symlink_to(sys.prefix)
        (job / "summary").touch()
        inputs = {name: given.get("default", "") for name, given in action.get("inputs", {}).items()} | dict(
            inputs
        )
        context = {f"inputs.{name}": value for name, value in inputs.items()} | {
            "runner.temp": str(job),
            "github.token": "none",
            "github.event.pull_request.number": "7",
            "github.event.pull_request.head.sha": self.head,
            "toJSON(matrix)": json.dumps(matrix, indent=2),
            "toJSON(inputs)": json.dumps(inputs),
        }
        status, log = 0, ""
        for step in action["runs"]["steps"]:
            if self._is_due(step.get("if", ""), status, context) and step.get("id") != "install":
                failure, said = self._step(step, job, (ROOT / file).parent, context)
                status, log = status or failure, log + said
        return status, log + (job / "summary").read_text()

    def _is_due(self, condition, status, context):
        if condition.startswith("always()"):
            return "steps.start.outputs.report" in context
        # The only other condition is that the pull request is not a fork's.
        return not status and (not condition or self.repository == "own/sample")

    def _step(self, step, job, action_folder, context):
        def filled(text):
            return re.sub(r"\$\{\{ (.+?) \}\}", lambda found: context.get(found[1], ""), text)

        if "upload-artifact" in step.get("uses", ""):
            shutil.copy(filled(step["with"]["path"]), self.artifacts)
        elif "download-artifact" in step.get("uses", ""):
            shutil.copytree(self.artifacts, filled(step["with"]["path"]), symlinks=True)
        if "uses" in step:
            return 0, ""
        (job / "output").write_text("")
        variables = {
            "CI": "true",
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(action_folder),
            "GITHUB_BASE_REF": "main",
            "GITHUB_EVENT_NAME": self.event,
            "GITHUB_JOB": "shardgate",
            "GITHUB_OUTPUT": str(job / "output"),
            "GITHUB_REPOSITORY": "own/sample",
            "GITHUB_STEP_SUMMARY": str(job / "summary"),
            "GITHUB_WORKFLOW_REF": "own/sample/.github/workflows/training.yml@refs/pull/7/merge",
            "GITHUB_WORKSPACE": str(job / "work"),
            "PATH": os.pathsep.join([str(self.home), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "RUNNER_TEMP": str(job),
            "SHARDGATE_CACHE": str(job / "cache"),
        }
        variables |= {name: filled(value) for name, value in step.get("env", {}).items()}
        (job / "work").mkdir(exist_ok=True)
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", step["run"]],
            cwd=job / "work" / filled(step.get("working-directory", ".")),
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            text=True,
        )
        for line in (job / "output").read_text().splitlines():
            name, _, value = line.partition("=")
            context[f"steps.{step['id']}.outputs.{name}"] = value
        return done.returncode, done.stdout
