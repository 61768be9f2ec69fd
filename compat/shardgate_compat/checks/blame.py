"""Tells a library's fault from our own failure, and from what this machine lacks."""

from __future__ import annotations

import re
from pathlib import Path

from shardgate_compat.protocol.crash import read_crash
from shardgate_compat.protocol.verdict import INTERNAL, Verdict
from shardgate_compat.ranks import RanksFailed

#: Errors that say what is wrong with this machine, whether they come at import or in a run.
_MACHINE = re.compile(
    "|".join(
        (
            # Drivers, toolkits and their versions
            r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs are available|no CUDA-capable device",
            r"CUDA version .*(does not match|mismatches)|compiled with different CUDA|no kernel image",
            r"driver version is insufficient|driver on your system is too old|unsupported toolchain",
            r"forward compatibility was attempted|CUDA driver initialization failed|CUDA unknown error",
            r"cannot open shared object file|version `GLIBC\w*_[\d.]+' not found",
            # Compilers
            r"CUDA_HOME|\bnvcc\b|Ninja is required|Unable to JIT load|Error building extension",
            r"Failed to find C compiler|No working C\+\+ compiler",
            # Precisions
            r"(does not|doesn't) support (bf16|bfloat16)|bf16 mixed precision requires",
            r"Type (bf16|fp16) is not supported",
            # The network, and what other jobs hold
            r"ncclSystemError|unhandled system error|have NCCL built in|Duplicate GPU detected",
            r"busy or unavailable|uncorrectable ECC|CUBLAS_STATUS_ALLOC_FAILED",
            r"No space left on device|[Cc]annot allocate memory|out of memory",
        )
    )
)
#: What a run may ask for and not find. At import, a missing module is the release's fault.
_LACKS = re.compile(
    r"No module named|not implemented for '(Half|BFloat16)'|Unsupported (Half|BFloat16)"
    r"|This op had not been implemented on CPU|needs a non-CPU accelerator"
)


def blame(failed: RanksFailed) -> Verdict:
    """A library's crash or hang on valid input is a fault. Ours, or this machine's, leaves it unchecked."""
    worst, stacks = failed.worst, str(failed)
    summary = worst.summary[0].upper() + worst.summary[1:].rstrip(".")
    if worst.kind == "hung" and any("cpp_extension.py" in each.traceback for each in failed.outcomes):
        return Verdict("unchecked", f"A kernel did not finish compiling. {summary}.", stacks=stacks)
    # NCCL's watchdog and the CUDA runtime abort the process, and say why only in its output.
    said = worst.output[-4000:] if worst.signal == "SIGABRT" else worst.message
    if worst.signal == "SIGKILL" or blames_machine(said) or _LACKS.search(worst.message):
        return Verdict("unchecked", f"This machine lacks something. {summary}.", stacks=stacks)
    if worst.kind == "raised" and raised_by_us(worst.traceback):
        return Verdict(
            "unchecked", f"shardgate could not drive this release. {summary}.", INTERNAL, stacks=stacks
        )
    hung = worst.kind == "hung"
    crash = read_crash(
        "" if hung else worst.exception or worst.signal or "exit", worst.message, worst.traceback
    )
    return Verdict("fault", f"{summary}.", "hang" if hung else "crash", stacks=stacks, crash=crash)


def blames_machine(message: str) -> bool:
    return bool(_MACHINE.search(message))


def raised_by_us(traceback: str) -> bool:
    """Whether the innermost frame is in this package. The engine is a subject, and so is not "us"."""
    files = re.findall(r'File "([^"]+)"', traceback)
    return not files or Path(__file__).parents[1] in Path(files[-1]).parents
