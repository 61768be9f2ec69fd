import re
from pathlib import Path

import pytest

from shardgate_compat.command.guard.syscalls import SYSCALLS

HEADERS = {"x86_64": "x86_64-linux-gnu/asm/unistd_64.h", "aarch64": "asm-generic/unistd.h"}


@pytest.mark.parametrize("machine", HEADERS)
def test_the_numbers_are_the_kernels(machine):
    header = Path("/usr/include", HEADERS[machine])
    if not header.exists():
        pytest.skip(f"There is no {header}.")
    numbers = {
        name: int(n) for name, n in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", header.read_text())
    }
    numbers.setdefault("newfstatat", numbers.get("fstatat"))
    assert {call.name: getattr(call, machine) for call in SYSCALLS} == {
        call.name: numbers.get(call.name) for call in SYSCALLS
    }
