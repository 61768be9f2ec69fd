"""Runs one example of a hunt among jobs: writes `job` out with its settings, and checks it as a command."""

from __future__ import annotations

import dataclasses
import pprint
import tempfile
from pathlib import Path

from shardgate_compat.hunt.messages import JOB_SCRIPT, Answer, Example, Script, launch_words
from shardgate_compat.protocol import Judged, Plan, Result
from shardgate_compat.ranks import Launcher
from shardgate_compat.worker.commands import run_command

#: A wrong gradient shows in each of these, so only the first that fails is kept.
_ONE_CAUSE = ("gradients", "loss", "clipping", "optimizer", "agreement")


def run_job(example: Example, plan: Plan, launcher: Launcher) -> Answer:
    code = JOB_SCRIPT.read_text(encoding="utf-8").partition("\n\n")[2]
    settings = pprint.pformat(example.settings, width=100).replace("\n", "\n" + " " * 27)
    code = code.replace("SETTINGS: dict[str, Any] = {}", f"SETTINGS: dict[str, Any] = {settings}")
    job = dataclasses.replace(example.job, model="job", command=launch_words(example.job.world, "job.py"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(code, encoding="utf-8")
        events = run_command(0, job, dataclasses.replace(plan, directory=folder), launcher)
        results = [event.result for event in events if isinstance(event, Judged)]
    faults = [result for result in results if result.status == "fault"]
    echoes = [result for result in faults if result.check in _ONE_CAUSE][1:]
    first, *others = (
        [result for result in faults if result not in echoes]
        or [result for result in results if result.status == "unchecked"][:1]
        or results[:1]
        or [
            Result(job.checks[0], job.subject, job.model, job.world, "unchecked", "The check does not apply.")
        ]
    )
    return Answer(first, Script(code) if faults else Script(), tuple(others))
