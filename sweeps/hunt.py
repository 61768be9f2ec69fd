"""With no hint, a hunt finds two known faults of DeepSpeed 0.20.3, and nothing in the reference engine.

python sweeps/hunt.py [--seconds 600] [--seed 0] [--out FOLDER]. The two hunts run at the same time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def shortcomings(theirs: dict[str, Any], ours: dict[str, Any]) -> Iterator[str]:
    causes = [result for result in theirs["results"] if result["status"] == "fault"]
    if not any(each["precision"] == "fp16" and "the loss scale" in each["reason"] for each in causes):
        yield "The fp16 fault was not found."
    if not any(each["check"] == "pipeline-clipping" and each["precision"] == "fp32" for each in causes):
        yield "The pipeline's clipping fault was not found."
    yield from (
        f"{each['script']}: {each['script_detail']}" for each in causes if not each["script_confirmed"]
    )
    if ours["status"] != "pass":
        yield f"The hunt on the reference engine ended as {ours['status']}."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", default="600")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--out", type=Path, help="Where the scripts and JSON go. Default: a new folder.")
    options = parser.parse_args()
    out = options.out or Path(tempfile.mkdtemp(prefix="hunt-"))
    out.mkdir(parents=True, exist_ok=True)
    common = ["--seconds", options.seconds, "--seed", options.seed, "--scripts", str(out)]
    reports = {subject: out / f"{subject}.json" for subject in ("deepspeed", "reference")}
    hunts = []
    for subject, report in reports.items():
        report.unlink(missing_ok=True)
        command = [sys.executable, "-m", "shardgate_matrix", "hunt", "--via", subject, "--json", str(report)]
        hunts.append(subprocess.Popen([*command, *common], stdout=subprocess.PIPE, text=True))
    for hunt in hunts:
        print(hunt.communicate()[0])
    problems = list(shortcomings(*(json.loads(report.read_text()) for report in reports.values())))
    print(
        "\n".join(problems) or "Both faults were found, every script fails as described, and ours has none."
    )
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
