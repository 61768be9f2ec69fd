"""Tells the worker each process's arguments and variables, so that it can mask the secrets among them.

A launch script or the job may fetch a secret from anywhere, and then only that process has seen it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

from shardgate_compat.observe.journal import Journal
from shardgate_compat.patches import around
from shardgate_compat.protocol.secrets.names import MENTION


@dataclass(frozen=True)
class Given:
    words: tuple[str, ...]
    variables: dict[str, str]


def record_given(journal: Journal) -> None:
    journal.write(Given(tuple(sys.orig_argv), dict(os.environ)))

    @around(os, "putenv")
    def putenv(original: Callable[[bytes, bytes], None], name: bytes, value: bytes) -> None:
        original(name, value)
        if MENTION.search(os.fsdecode(name)):
            journal.write(Given((), {os.fsdecode(name): os.fsdecode(value)}))
