"""Runs a user's command from the worker: as it is, and again for each experiment."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import re
import shutil
import sys
from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardgate_compat.command import guard
from shardgate_compat.command.events import Asked, Handover, Resize, Shortened, Stopped, TooLarge, Undoable
from shardgate_compat.command.given import Given
from shardgate_compat.command.guard.monitor import Monitor
from shardgate_compat.command.programs import parse_command, python_arguments, started_packages
from shardgate_compat.command.recording import Recording
from shardgate_compat.command.saved import holds_tensors
from shardgate_compat.command.sizes import roles
from shardgate_compat.command.spec import (
    ALONE,
    MAX_WORLD,
    MINIATURES,
    NARROW,
    UNPROTECTED,
    WORLD,
    Experiment,
    Fit,
    Program,
    RunSpec,
)
from shardgate_compat.libraries import LIBRARIES
from shardgate_compat.observe.evaluations import Evaluated
from shardgate_compat.observe.events import Backward, Model
from shardgate_compat.observe.journal import Journal
from shardgate_compat.protocol import Adjustment, Job, Plan
from shardgate_compat.protocol.catalog import COMMAND
from shardgate_compat.protocol.prefixes import read_prefixes
from shardgate_compat.protocol.proxy import ProxyFolder
from shardgate_compat.protocol.secrets import remember
from shardgate_compat.ranks import Launcher, Outcome, RanksFailed
from shardgate_compat.run.failures import describe_failure, last_lines, last_output
from shardgate_compat.run.fitting import scaled_sizes, without_culprit
from shardgate_compat.run.startup import run_rank

#: Launchers may start launchers, as ``trl`` does ``accelerate launch``.
_MAX_HANDOVERS = 4
#: A trial without one of our caps is ended once it has taken this many times what it was expected to.
_OVERRUN = 6
_NEEDS_RANKS = re.compile(
    r"^The command failed with .*(Assertion|ZeroDivision|[Mm]esh|world|ranks|devices|GPUs|divisible)"
)
_OWN_PIPELINE = (
    "The ranks hold different layers, in a way that shardgate cannot turn off to compare with, such as the "
    "pipeline engine of DeepSpeed or of shardgate."
)
_UNPROTECTED = (
    "The command was not started, because this machine cannot protect your files from it: {}. "
    "To run it anyway, pass --unprotected, or for a matrix set unprotected = true in [tool.shardgate]."
)
_NO_MODULE = "The command calls no torch.nn.Module that has something to train, so its steps were not seen."
_ALONE = (
    "Its launcher started {} processes, and each trained alone: they joined no process group of torch's. "
    "Take the rank and the world size from the variables that this launcher sets."
)


class Runs:
    def __init__(
        self, job: Job, plan: Plan, launcher: Launcher, scratch: Path, fit: Fit | None = None
    ) -> None:
        self.job, self.launcher, self.scratch, self.deadline = job, launcher, scratch.resolve(), plan.deadline
        self._directory = Path(plan.directory).resolve()
        self._numbers = itertools.count()
        #: The files as a shell script left them for the job, and as the job left them.
        self._prepared: Path | None = None
        self.trained = self.scratch / "trained"
        self.side, self.miniatures = plan.side, self.scratch / MINIATURES
        self.fit = fit or Fit(seconds=plan.deadline)
        #: The ranks that the job's mesh has turned out to need, and its dimensions.
        self._needed = 0
        self._dimensions: tuple[tuple[str, tuple[int, ...]], ...] = ()
        #: The ranks that it asks its framework for.
        self._asked = 0
        self._program = parse_command(job.command, str(self._directory))
        self.adjustments: list[Adjustment] = []
        self._confines, self._may_be_unprotected = True, plan.unprotected or job.subject != COMMAND
        self._records_reads = plan.records_reads
        #: If the plan records reads: the paths that the job's processes opened or looked for, and the
        #: folders that each program listed. `touched` is None where the kernel cannot tell.
        self.touched: set[str] | None = set() if plan.records_reads and sys.platform == "linux" else None
        self.listed: set[tuple[str, str]] = set()

    def train(self) -> Recording:
        """The job itself."""
        recording = self._train()
        if len(recording.ranks) == 1 and self.job.world > 1 and not self._program.ranks:
            self._program = replace(self._program, ranks=self.job.world)
            recording = self._train()
        if not recording.ranks and _NEEDS_RANKS.search(recording.failure) and self.shrinkage > 1:
            recording = self._try_caps(recording, {roles.RANKS})
        before = self._follow_miniature(recording)
        recording = self._grow(before)
        if recording.failure != before.failure:
            recording = self._follow_miniature(recording)
        if self._ends_too_soon(recording):
            recording = self._train(replace(self.fit, caps=self.fit.caps | roles.LATE))
        fit, recording, undone = without_culprit(recording, self.fit, self._train)
        self.fit = replace(fit, caps=self.fit.caps) if undone else fit
        self.adjustments += [*scaled_sizes(recording), *undone]
        self._asked = max((asked.ranks for asked in recording.of(Asked)), default=0)
        (self.scratch / "fs").rename(self.trained)
        self.adjustments += (replace(made, key=self.place(made.key)) for made in recording.of(Adjustment))
        if (proxy := ProxyFolder.find()) and proxy.dropped.exists():
            self._note("network", "only downloads were sent, and other requests were dropped")
        if self._program.ranks not in (0, self.world):
            self.adjustments.append(
                Adjustment("ranks", "capped", f"{self.world}, from {self._program.ranks}")
            )
        self._dimensions = tuple((each.kind, each.ranks) for each in recording.dimensions)
        return recording

    def _train(self, fit: Fit | None = None) -> Recording:
        """Follows launchers to the job, and caps its sizes for as long as it proves too large."""
        self.fit, launchers = fit or self.fit, 0
        while True:
            recording = self._run("train", None, self._prepared)
            if too_large := recording.of(TooLarge):
                self.fit = replace(self.fit, caps=self.fit.caps.union(*(event.roles for event in too_large)))
            elif not (handovers := recording.of(Handover)):
                return recording
            elif (launchers := launchers + 1) == _MAX_HANDOVERS:
                return replace(recording, failure="Its launchers start each other without end.")
            else:
                self._follow(handovers[0].program, recording)

    def _try_caps(self, failed: Recording, caps: Set[str]) -> Recording:
        """With these roles capped too, unless the job then fails as it did."""
        usual, capped = self.fit, self._train(replace(self.fit, caps=self.fit.caps | caps))
        if capped.failure != failed.failure:
            return capped
        self.fit = usual
        return failed

    def _follow_miniature(self, recording: Recording) -> Recording:
        """A script may give a hub model's config sizes of its own, which then do not fit the miniature's."""
        is_unbuilt = bool(recording.failure) and not recording.ranks
        has_miniature = Undoable(NARROW) in recording.of(Undoable)
        if is_unbuilt and has_miniature and not self.fit.caps >= roles.MODEL:
            return self._try_caps(recording, roles.MODEL)
        return recording

    def _ends_too_soon(self, recording: Recording) -> bool:
        """Whether we ended a run that was yet to evaluate, or to save any weights."""
        if recording.failure or self.fit.caps >= roles.LATE:
            return False
        if any(event.may_evaluate for event in recording.of(Shortened)) and not recording.of(Evaluated):
            return True
        start = recording.ranks[0].windows[0].step.time
        written = [file for file in guard.written(self.scratch / "fs") if file.stat().st_mtime > start]
        return any(event.may_save for event in recording.of(Shortened)) and not holds_tensors(written)

    def again(
        self, purpose: Any, experiment: Experiment | None = None, keeps: frozenset[str] = frozenset()
    ) -> Recording:
        """Only a resumed run splits the model as the job does. Others do in the ways that `keeps` names."""
        if purpose == "resume":
            return self._run(purpose, experiment, self._prepared if experiment else self.trained)
        recording = self._run(purpose, experiment, self._prepared, keeps)
        if purpose in ALONE and self.world > 1 and not recording.ranks:
            # The script insists on its ranks, so each of them does the whole of the work.
            recording = self._run(purpose, experiment, self._prepared, keeps, copies=True)
        return recording

    def traced(self, experiment: Experiment, ranks: int = 0) -> Recording:
        """The job's first steps, split as the job is. `ranks` is another number of them."""
        usual, self._needed = self._needed, ranks if ranks not in (0, self.world) else self._needed
        try:
            return self._run("trace", experiment, self._prepared)
        finally:
            self._needed = usual

    @property
    def shrinkage(self) -> float:
        """How many of the job's ranks each of ours stands for."""
        return max(self._program.ranks, self._asked, 1) / self.world

    def _grow(self, recording: Recording) -> Recording:
        """Adds ranks while a mesh asks for them, the script fails without, or none are left for the data."""
        tried, most = {self.world}, min(self._program.ranks, MAX_WORLD)
        best = self._needed, recording
        while True:
            asked = next((each.ranks for each in recording.of(Resize)), 0)
            wants = (
                recording.dimensions and len(recording.loaders) == 1
                if recording.ranks
                else _NEEDS_RANKS.search(recording.failure)
            )
            ranks = asked or (min(2 * self.world, most) if wants and not self.job.world else 0)
            if not ranks or ranks in tried:
                break
            tried.add(ranks)
            self._needed = ranks
            recording = self._train()
            is_further = recording.ranks or best[1].of(Resize) or recording.failure != best[1].failure
            if not recording.failure or (best[1].failure and is_further):
                best = self._needed, recording
        self._needed, chosen = best
        if chosen is recording or chosen.failure:
            return chosen
        return self._train()  # The files that it left are needed too.

    def place(self, place: str) -> str:
        """As the user knows it."""
        place = place.removeprefix(f"{self.scratch}/fs")
        return place.removeprefix(f"{self._directory}/")

    def _follow(self, program: Program, recording: Recording) -> None:
        # What a launcher has written is there for the job. A script that starts itself will write it again.
        arguments = python_arguments(self._program.words)
        if arguments is None or arguments != python_arguments(program.words):
            self._prepared = (self.scratch / "fs").rename(self.scratch / f"prepared-{next(self._numbers)}")
        self._program = replace(program, variables=self._program.variables | program.variables)
        self.adjustments += recording.of(Adjustment)

    @property
    def world(self) -> int:
        return self._needed or self.job.world or min(self._program.ranks or 1, WORLD)

    def _run(
        self,
        purpose: Any,
        experiment: Experiment | None,
        base: Path | None,
        keeps: frozenset[str] | None = None,
        copies: bool = False,
    ) -> Recording:
        folder = self.scratch / f"run-{next(self._numbers)}"
        folder.mkdir()
        (folder / "experiment").write_bytes(pickle.dumps(experiment))
        alone = purpose in ALONE and not copies
        program = self._program
        if purpose == "resume":
            added = experiment.arguments if experiment else self.job.resume
            program = replace(program, words=(*program.words, *added))
        gpus = 1 if alone else self._needed or self.job.world or WORLD
        spec = RunSpec(
            program=program,
            folder=folder,
            scratch=self.scratch,
            device=self.job.device,
            seed=self.job.seed,
            gpus=gpus,
            purpose=purpose,
            fit=self.fit,
            unset=tuple(read_prefixes(self.job.command).unset),
            packages=self._packages(),
            widest=max(self.job.world, WORLD),
            dimensions=self._dimensions,
            keeps=keeps,
        )
        shutil.rmtree(spec.mirror, ignore_errors=True)
        guard.make_mirror(spec.mirror, self._directory, base=base)
        if self.side and self.side.overlay and base is None:
            guard.lay_over(spec.mirror, Path(self.side.overlay), self.side.absent)
        for left in experiment.left if experiment else ():
            guard.lay_over(spec.mirror, left, ())
        if self.trained.exists() and base != self.trained:
            guard.keep_downloads(self.trained, spec.mirror)
        world = self.world if program.ranks and not alone else 1
        failed, outputs = self._launch(spec, world)
        recording = Recording.read(Journal(folder).read())
        refusals = (folder / UNPROTECTED).read_text().splitlines() if (folder / UNPROTECTED).exists() else []
        with contextlib.suppress(OSError):
            shutil.rmtree(folder)
        if not refusals:
            return self._explain(recording, failed, outputs, world)
        if not self._may_be_unprotected:
            return replace(recording, failure=_UNPROTECTED.format(refusals[0]))
        self._confines, self.touched = False, None
        self._note("protection", f"none from the kernel: {refusals[0]}")
        return self._run(purpose, experiment, base, keeps, copies)

    def _packages(self) -> frozenset[str]:
        """Libraries that we know are scaled down by their own files."""
        if not self.fit.caps:
            return frozenset()
        started = started_packages(read_prefixes(self.job.command).words) | started_packages(
            self._program.words
        )
        return frozenset(started - {package for library in LIBRARIES for package in library.preloads})

    def _launch(self, spec: RunSpec, world: int) -> tuple[Outcome | None, list[str]]:
        """The rank that failed first, if one did, and what each rank printed."""
        outputs: list[str] = []
        proxy = ProxyFolder.find()
        monitor = Monitor(spec.view, proxy.port if proxy else 0, self._note)
        records_reads = self._records_reads and spec.purpose == "train"
        try:
            with monitor.running(records_reads=records_reads) as confinement:
                self.launcher.run(
                    run_rank,
                    replace(spec, confinement=confinement if self._confines else None),
                    world=world,
                    deadline=min(self.deadline, _OVERRUN * self.fit.seconds),
                    device=self.job.device,
                    join=False,
                    on_output=lambda _, text: outputs.append(text),
                )
        except RanksFailed as error:
            return error.worst, outputs
        finally:
            if self.touched is not None:
                self.touched |= monitor.touched
                self.listed |= monitor.listed
        return None, outputs

    def _note(self, key: str, detail: str) -> None:
        self.adjustments.append(Adjustment(key, "changed", detail))

    def _explain(
        self, recording: Recording, failed: Outcome | None, outputs: Sequence[str], world: int
    ) -> Recording:
        for given in recording.of(Given):
            remember(given.words, variables=given.variables)
        output = last_output(failed) if failed else last_lines(outputs[0])
        recording = replace(recording, output=output.replace(f"{self.scratch}/fs", ""))
        stops = recording.of(Stopped)
        if declined := [stop for stop in stops if stop.reason]:
            return replace(recording, failure=declined[0].reason, place=declined[0].place)
        if resizes := recording.of(Resize):
            return replace(
                recording, failure=f"Its mesh needs {resizes[0].ranks} ranks, and it has {self.world}."
            )
        if (
            not recording.dimensions
            and len({frozenset(rank.models[0].start) for rank in recording.ranks}) > 1
        ):
            return replace(recording, failure=_OWN_PIPELINE, ranks=())
        if failed and not stops and (roles.LOOP in self.fit.caps or not _ran_out(recording, failed)):
            failure, place = describe_failure(failed)
            return replace(recording, failure=failure, place=place)
        if not recording.steps:
            passes = recording.of(Backward)
            if passes and not recording.ranks:
                return replace(recording, failure=_NO_MODULE, place=passes[0].place)
            what = (
                f"calls backward {len(passes)} times, but no optimizer steps" if passes else "trains nothing"
            )
            return replace(recording, failure=f"The command {what}.", place=passes[0].place if passes else "")
        if len(recording.ranks) < recording.of(Model)[0].world:
            return replace(recording, failure="Some of its ranks trained nothing.")
        if len(recording.ranks) < world:
            return replace(recording, failure=_ALONE.format(world))
        return recording


def _ran_out(recording: Recording, failed: Outcome) -> bool:
    """Whether it only failed for want of the batches that we held back."""
    cut = any(each.key == "epochs" for each in recording.of(Adjustment))
    return cut and failed.exception in ("StopIteration", "ZeroDivisionError")
