"""Runs a user's command from the worker: as it is, and again for each experiment."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardgate_compat.command import guard
from shardgate_compat.command.order import WORLD, Experiment, Handover, Order, Program, Stopped
from shardgate_compat.command.programs import parse_command, python_arguments
from shardgate_compat.command.recording import Recording
from shardgate_compat.command.startup import run_rank
from shardgate_compat.observe.events import Backward, Model
from shardgate_compat.observe.journal import Journal
from shardgate_compat.observe.places import is_users
from shardgate_compat.protocol import Adjustment, Job, Plan
from shardgate_compat.ranks import Launcher, Outcome, RanksFailed

_OUTPUT_LINES = 25
#: Launchers may start launchers, as ``trl`` does ``accelerate launch``.
_MAX_HANDOVERS = 4
_SHAPES = re.compile(r"shapes cannot be multiplied|must match the size|normalized_shape|is invalid for input")


class Runs:
    def __init__(self, job: Job, plan: Plan, launcher: Launcher, scratch: Path) -> None:
        self.job, self.launcher, self.scratch, self.deadline = job, launcher, scratch.resolve(), plan.deadline
        self._directory = Path(plan.directory).resolve()
        self._numbers = itertools.count()
        #: The files as a shell script left them for the job, and as the job left them.
        self._prepared: Path | None = None
        self.trained = self.scratch / "trained"
        self._wide = False
        self._program = parse_command(job.command, f"{self.scratch}/fs{self._directory}")
        self.adjustments: list[Adjustment] = []

    def train(self) -> Recording:
        """The job itself."""
        for _ in range(_MAX_HANDOVERS):
            recording = self._run("train", None, self._prepared)
            if not (handovers := recording.of(Handover)):
                break
            self._follow(handovers[0].program, recording)
        else:
            return replace(recording, trouble="Its launchers start each other without end.")
        if len(recording.ranks) == 1 and self.job.world > 1 and not self._program.ranks:
            self._program = replace(self._program, ranks=self.job.world)
            recording = self._run("train", None, self._prepared)
        if _SHAPES.search(recording.trouble) and any(
            "miniature" in each.detail for each in recording.of(Adjustment)
        ):
            self._wide = True
            recording = self._run("train", None, self._prepared)
        (self.scratch / "fs").rename(self.trained)
        self.adjustments += recording.of(Adjustment)
        return recording

    def again(self, purpose: Any, experiment: Experiment | None = None) -> Recording:
        return self._run(purpose, experiment, self.trained if purpose == "resume" else self._prepared)

    def place(self, place: str) -> str:
        """As the user knows it."""
        place = place.removeprefix(f"{self.scratch}/fs")
        return place.removeprefix(f"{self._directory}/")

    def _follow(self, program: Program, recording: Recording) -> None:
        if python_arguments(self._program.words) is None:
            self._prepared = (self.scratch / "fs").rename(self.scratch / f"prepared-{next(self._numbers)}")
        self._program = replace(program, variables=self._program.variables | program.variables)
        self.adjustments += recording.of(Adjustment)
        if program.ranks and program.ranks != self._world:
            self.adjustments.append(Adjustment("ranks", "capped", f"{self._world}, from {program.ranks}"))

    @property
    def _world(self) -> int:
        return self.job.world or min(self._program.ranks or 1, WORLD)

    def _run(self, purpose: Any, experiment: Experiment | None, base: Path | None) -> Recording:
        folder = self.scratch / f"run-{next(self._numbers)}"
        folder.mkdir()
        (folder / "experiment").write_bytes(pickle.dumps(experiment))
        alone = purpose in ("reference", "packing")
        program = self._program
        if purpose == "resume":
            program = replace(program, words=(*program.words, *self.job.resume))
        gpus = 1 if alone else self.job.world or WORLD
        order = Order(
            program, folder, self.scratch, self.job.device, self.job.seed, gpus, purpose, self._wide
        )
        shutil.rmtree(order.mirror, ignore_errors=True)
        guard.make_mirror(
            order.mirror, self._directory, base=base, copy_small=python_arguments(program.words) is None
        )
        outputs: list[str] = []
        failed = None
        try:
            self.launcher.run(
                run_rank,
                order,
                world=self._world if program.ranks and not alone else 1,
                deadline=self.deadline,
                device=self.job.device,
                join=False,
                on_output=lambda _, text: outputs.append(text),
            )
        except RanksFailed as error:
            failed = error.worst
        recording = Recording.read(Journal(folder).read())
        with contextlib.suppress(OSError):
            shutil.rmtree(folder)
        return self._explain(recording, failed, outputs)

    def _explain(self, recording: Recording, failed: Outcome | None, outputs: Sequence[str]) -> Recording:
        output = (failed.output + failed.traceback if failed else outputs[0]).replace(
            f"{self.scratch}/fs", ""
        )
        recording = replace(recording, output="\n".join(output.splitlines()[-_OUTPUT_LINES:]))
        stops = recording.of(Stopped)
        if declined := [stop for stop in stops if stop.reason]:
            return replace(recording, trouble=declined[0].reason, place=declined[0].place)
        if failed and not stops and not _ran_out(recording, failed):
            trouble, place = _describe(failed)
            return replace(recording, trouble=trouble, place=place)
        if not recording.steps:
            passes = recording.of(Backward)
            what = (
                f"calls backward {len(passes)} times, but no optimizer steps" if passes else "trains nothing"
            )
            return replace(recording, trouble=f"The command {what}.", place=passes[0].place if passes else "")
        if len(recording.ranks) < recording.of(Model)[0].world:
            return replace(recording, trouble="Some of its ranks trained nothing.")
        return recording


def _ran_out(recording: Recording, failed: Outcome) -> bool:
    """Whether it only failed for want of the batches that we held back."""
    cut = any(each.key == "epochs" for each in recording.of(Adjustment))
    return cut and failed.exception in ("StopIteration", "ZeroDivisionError")


def _describe(failed: Outcome) -> tuple[str, str]:
    """The sentence, and the user's innermost line."""
    text, error = failed.traceback, f"{failed.exception}: {failed.message.strip().partition(chr(10))[0]}"
    if failed.exception in ("CalledProcessError", "ProcessRaisedException"):
        text = failed.output + failed.message
        error = [
            error,
            *re.findall(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", text, re.MULTILINE),
        ][-1]
    frames = re.findall(r'File "([^"]+)", line (\d+)', text.partition("Another thread")[0])
    place = next((f"{file}:{line}" for file, line in reversed(frames) if is_users(file)), "")
    if failed.kind == "hung":
        return f"The command was {failed.message}. If it is only slow, raise --deadline.", place
    if failed.kind != "raised":
        return (
            f"The command's rank {failed.rank} ended early: {failed.message}.",
            place,
        )
    if error.startswith("EOFError: EOF when reading"):
        return "The command waits for input, and a check has none to give.", place
    if error.startswith(("FileNotFoundError", "DatasetNotFoundError")):
        return f"The command lacks a file or its data. {error}", place
    return f"The command failed with {error}", place
