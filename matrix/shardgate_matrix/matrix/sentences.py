"""Reads the sentences of format 1, whose evidence and waivers said in words what is now in fields.

That wording is fixed for good. Nothing here may follow a change to today's.
"""

from __future__ import annotations

import re
from dataclasses import replace

from shardgate_compat.protocol import Crash, Result
from shardgate_compat.protocol.crash import read_crash
from shardgate_compat.protocol.verdict import DROPPED, Verdict

_INTERMITTENT = " It is intermittent: a second run passed."
#: What a reason added about one run or one check, and not about the fault.
_ASIDES = re.compile(
    rf"^It follows from the gradient\. |{re.escape(_INTERMITTENT)}$| It reads \S+ where truth is \S+"
)
_STOP = re.compile(
    r"(?:Rank \d+|(Importing) .+?) (?:raised (\w+)|(hung)|crashed(?=: killed by (\w+))?)(?:: (.*)|\.)?"
)
_FACTOR = re.compile(r" is (\d+(?:\.\d+)?) times too (large|small)| too \w+ \(scale (\d+(?:\.\d+)?)\)")
#: The first that is found in a sentence gives its cause.
_CAUSES = {
    "mean-of-rank-means": "is a mean of means over the ranks",
    "mean-of-means": "is a mean of means:",
    "token-mean": "is a token mean:",
    "scale": _FACTOR.pattern,
    "no-update": "^The weights did not move|never reached the optimizer",
    "missing-rank": "^Ranks? .* missing from the gradient",
    "missing-micro-batch": "^Micro-batch.* missing from the gradient",
    "weights": "^The micro-batches count",
    "stale": "^The gradient still holds",
    "not-finite": "is infinite or NaN in",
    "zeros": "is zero in",
    "phantom": "is not the zero that it should be in",
    "shift": "is shifted by",
    "partial-scale": "times the true one in",
    "values": "^The .* is (wrong|slightly off)\\b",
    "not-clipped": "^The gradient was not clipped",
    "clip-factor": "^A gradient of norm",
    "offloaded": "zero.Init offloaded its shard",
    "threshold": "after zero.Init,",
    "loss": "^The loss is not the mean over the batch",
    "norm": "reports a gradient norm of",
}


def diagnosis(sentence: str) -> str:
    return " ".join(_ASIDES.sub("", sentence).split())


def read_sentence(sentence: str) -> Verdict:
    """The fault that it names. Its cause is empty if the sentence is not known."""
    said = diagnosis(sentence)
    if stop := _STOP.fullmatch(said):
        importing, exception, hung, signal, message = stop.groups("")
        crash = Crash("" if hung else exception or signal or "exit", message.rstrip("."))
        return Verdict("fault", said, "import" if importing else "hang" if hung else "crash", crash=crash)
    cause = next((cause for cause, pattern in _CAUSES.items() if re.search(pattern, said)), "")
    scale = None
    if factor := _FACTOR.search(said):
        scale = float(factor[3] or factor[1])
        scale = 1 / scale if factor[2] == "small" and scale else scale
    step = re.search(r"It starts at step (\d{1,9})", said)
    return Verdict("fault", said, cause, scale=scale, starts_at=int(step[1]) if step else 1)


def with_fields(old: Result) -> Result:
    """A result of format 1, as it would be written today. Its status stays what it was."""
    if re.fullmatch(r"bucket of \d+ elements", old.variant):
        old = replace(old, variant_kind="bucket")
    if old.status != "fault":
        return replace(old, cause=DROPPED) if old.reason.startswith("Not run, because ") else old
    said = read_sentence(old.reason)
    first_rank = re.split(r"\nLast output of rank |\n\nrank \d+ ", old.stacks)[0]
    return replace(
        old,
        scale=said.scale if old.cause == "scale" and old.reason.startswith("It follows ") else old.scale,
        crash=said.crash and read_crash(said.crash.exception, said.crash.message, first_rank),
        starts_at=said.starts_at,
        intermittent=old.reason.endswith(_INTERMITTENT),
        impact="cost" if old.check.startswith("persistence") and not said.crash else "result",
    )
