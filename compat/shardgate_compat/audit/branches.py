"""Lets one process stand for many profiles, until the suite asks something that they answer differently.

Then it forks, once for each answer. So what comes before that question is done once, and profiles that
the suite cannot tell apart cost nothing more.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from shardgate_compat.audit.record import Profile

T = TypeVar("T", bound=Hashable)


class Branches:
    def __init__(self, profiles: Sequence[Profile]) -> None:
        #: Those that this process still stands for, by their place in the order.
        self.profiles = dict(enumerate(profiles))
        #: The modules that were being imported when a question was asked.
        self.askers: set[str] = set()
        self._process = os.getpid()

    @property
    def is_ours(self) -> bool:
        """False in a process that the suite forked."""
        return os.getpid() == self._process

    def ask(self, question: Callable[[Profile], T]) -> T:
        self._note_askers()
        groups: dict[T, dict[int, Profile]] = {}
        for index, profile in self.profiles.items():
            groups.setdefault(question(profile), {})[index] = profile
        *first, last = groups
        for answer in first:
            if self._becomes_child():
                self.profiles = groups[answer]
                return answer
        self.profiles = groups[last]
        return last

    def _becomes_child(self) -> bool:
        """The parent waits for the child. Where it cannot fork, the caller runs those profiles again."""
        on_main = threading.current_thread() is threading.main_thread()
        if sys.platform != "linux" or not on_main or not self.is_ours:
            return False
        if child := os.fork():
            os.waitpid(child, 0)
            return False
        self._process = os.getpid()
        return True

    def _note_askers(self) -> None:
        frame = sys._getframe().f_back
        while frame:
            if frame.f_code.co_name == "<module>":
                self.askers.add(frame.f_globals.get("__name__", ""))
            frame = frame.f_back
