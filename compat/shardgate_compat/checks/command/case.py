"""A job under check: its run and, for a command, the experiments that several checks share."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from shardgate_compat.checks.command.reduction import StepComparison, read_steps
from shardgate_compat.checks.command.reruns import without_dropout
from shardgate_compat.checks.command.split import Split
from shardgate_compat.checks.command.unsplit import Unsplit
from shardgate_compat.command import guard
from shardgate_compat.command.events import Framework, Promises, Stopped, Undoable
from shardgate_compat.command.recording import Recording
from shardgate_compat.command.saved import Saved, load_saved
from shardgate_compat.command.sizes.roles import LOOP
from shardgate_compat.command.spec import Experiment
from shardgate_compat.observe.steps import RECORDED
from shardgate_compat.observe.targets import Targets, main_targets
from shardgate_compat.run.runs import Runs

#: Seconds by which the time of a file may lag the clock.
_TICK = 0.01


class NotApplicable(Exception):
    """The job never does what this check is about. It is not for what our run did not reach.

    A second sentence says how to make the check apply, and is then shown without --verbose.
    """


class Case:
    """What one recording tells. The checks that ask for no more also judge templates and watched jobs."""

    def __init__(self, run: Recording) -> None:
        self.run = run

    @property
    def promises(self) -> Promises:
        return self.framework.promises if self.framework else Promises()

    @property
    def framework(self) -> Framework | None:
        return next(iter(self.run.of(Framework)), None)

    @property
    def generates(self) -> bool:
        """Whether the job trains on what its model generates."""
        return bool(self.framework and self.framework.generates)

    @property
    def lacks_ranks(self) -> bool:
        """Whether the job asks for several ranks, and had one."""
        return False

    @property
    def stopped(self) -> bool:
        """Whether we ended the run before the script did."""
        return bool(self.run.of(Stopped)) or Undoable(LOOP) in self.run.events

    @cached_property
    def comparisons(self) -> list[StepComparison]:
        return read_steps(self.run, is_local=self.run.is_local)

    @property
    def weighed(self) -> list[StepComparison]:
        """The steps in which each rank has whole backward passes of its own."""
        return [] if self.run.dimensions else self.comparisons


class CommandCase(Case):
    """A command that we launch ourselves, and so can run again."""

    def __init__(self, runs: Runs) -> None:
        super().__init__(runs.train())
        self.runs = runs

    @property
    def lacks_ranks(self) -> bool:
        return len(self.run.ranks) == 1 and self.runs.shrinkage > 1

    @cached_property
    def saved(self) -> list[Saved]:
        """What was saved before any training, such as a base model, is none of its results."""
        runs, start = self.runs, self.run.ranks[0].windows[0].step.time - _TICK
        files = [file for file in guard.written(runs.trained) if file.stat().st_mtime > start]
        if not files:
            return []
        return runs.launcher.run(load_saved, files, world=1, join=False, deadline=runs.deadline)[0]

    def shown(self, saved: Path) -> str:
        return self.runs.place(guard.shown(self.runs.trained, saved))

    @cached_property
    def compared(self) -> Recording:
        """The run that `comparisons` are of."""
        return without_dropout(self.runs, self.run, RECORDED) if self.run.dimensions else self.run

    @cached_property
    def _unsplit(self) -> Unsplit | None:
        return Unsplit(self.runs, self.compared) if self.run.dimensions else None

    @property
    def whole_run(self) -> Recording:
        """A run in which each rank has whole rows and whole logits."""
        return self._unsplit.run if self._unsplit else self.run

    @cached_property
    def main_targets(self) -> list[Targets]:
        return main_targets(self.whole_run.of(Targets))

    @cached_property
    def probed(self) -> Recording:
        """A run that tries the first forward pass again, with some tokens changed."""
        source = self.main_targets[0].source if self.main_targets else None
        return self.runs.again("packing", Experiment(weights=(), source=source))

    @cached_property
    def comparisons(self) -> list[StepComparison]:
        return self._unsplit.comparisons if self._unsplit else super().comparisons

    @property
    def weighed(self) -> list[StepComparison]:
        return self._unsplit.own_comparisons if self._unsplit else self.comparisons

    @cached_property
    def split(self) -> Split:
        if self._unsplit:
            return Split(self.runs, self._unsplit.run, self._unsplit.own_comparisons, self.run.loaders)
        return Split(self.runs, self.run, self.comparisons, self.run.loaders)
