"""Has Linux refuse the writes that were not redirected, through Landlock."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterable

# These system calls have the same numbers on every architecture that torch runs on.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
#: The first version of Landlock that knows each right: write, remove and make; move; truncate.
_RIGHTS = {1: 0b1_1111_1111_0010, 2: 1 << 13, 3: 1 << 14}


def allow_writes_only_in(folders: Iterable[str]) -> bool:
    """Binds this thread and all that it starts, for good. False if the kernel cannot do it."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None, use_errno=True)

    def call(*args: int | bytes) -> int:
        return int(libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in args)))

    version = call(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    rights = sum(right for since, right in _RIGHTS.items() if version >= since)
    if not rights or (rules := call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)) < 0:
        return False
    try:
        for folder in folders:
            handle = os.open(folder, os.O_PATH)
            call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
            os.close(handle)
        libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        # E2BIG: sixteen ancestors have done this already.
        return call(_RESTRICT_SELF, rules, 0) == 0 or ctypes.get_errno() == errno.E2BIG
    finally:
        os.close(rules)
