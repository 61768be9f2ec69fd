"""Runs upgrade and bisect over real releases whose faults are known, and compares the answers.

python sweeps/history.py [CASE ..]
"""

import json
import resource
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BERT = "--model BertForSequenceClassification"
LLAMA = "--via trainer --model llama --world 1"


def ends(data: dict[str, Any]) -> object:
    return data["last_good"], data["first_bad"]


def changes(data: dict[str, Any]) -> object:
    return [boundary["after"] for boundary in data["boundaries"]]


def gradients(data: dict[str, Any]) -> object:
    return {r["variant"]: r["change"] for r in data["results"] if r["check"] == "gradients"}


@dataclass(frozen=True)
class Case:
    arguments: str
    answer: Callable[[dict[str, Any]], object]
    expected: object
    status: int = 1


CASES = {
    "bisect-bert": Case(f"bisect transformers --good 4.57.6 --bad 5.27.1 {BERT}", ends, ("4.57.6", "5.0.0")),
    "bisect-zero2": Case(
        "bisect deepspeed --good 0.17.5 --bad 0.18.2 --set zero_optimization.stage=2 --accumulate 4",
        ends,
        ("0.17.5", "0.17.6"),
    ),
    "scan-llama": Case(
        f"bisect transformers --good 4.48.1 --bad 4.45.2 --all {LLAMA}",
        changes,
        ["4.46.1", "4.47.0", "4.47.1", "4.48.0", "4.48.1"],
    ),
    "upgrade-bert": Case(
        f"upgrade transformers==5.27.1 --with transformers==4.57.6 --via trainer {BERT}",
        gradients,
        {"as written": "new"},
    ),
    "upgrade-llama": Case(
        f"upgrade transformers==5.27.1 --with transformers==4.45.2 {LLAMA}",
        gradients,
        {"equal label counts": "unchanged", "ragged label counts": "fixed"},
        status=0,
    ),
}


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def holds(name: str, case: Case) -> bool:
    print(f"$ shardgate {case.arguments}", flush=True)
    start = cpu_seconds()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "answer.json")
        command = [sys.executable, "-m", "shardgate_matrix", *shlex.split(case.arguments), "--json", file]
        status = subprocess.run(command).returncode
        answer = case.answer(json.loads(file.read_text())) if file.exists() else None
    is_right = (status, answer) == (case.status, case.expected)
    verdict = "right" if is_right else f"WRONG, for {case.expected} and exit status {case.status} are known"
    print(
        f"{name}: {answer}, exit status {status}, {cpu_seconds() - start:.0f} s of CPU: {verdict}\n",
        flush=True,
    )
    return is_right


def main(names: list[str]) -> int:
    if unknown := set(names) - CASES.keys():
        sys.exit(f"There is no case {min(unknown)}. Choose from {', '.join(CASES)}.")
    wrong = [name for name in names or CASES if not holds(name, CASES[name])]
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
