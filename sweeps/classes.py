"""Checks every model class of the installed transformers under Trainer with accumulation, and writes the page.

python -m sweeps.classes [--again STATUS]

Results are kept in .shardgate/classes-VERSION.json as they come, so a sweep that was stopped goes on.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers
from more_itertools import chunked
from transformers.models.auto import modeling_auto

from shardgate_matrix.common.files import write_atomic

KINDS = {
    "Causal": "CAUSAL_LM",
    "Sequence to sequence": "SEQ_TO_SEQ_CAUSAL_LM",
    "Image and text": "IMAGE_TEXT_TO_TEXT",
    "Speech": "SPEECH_SEQ_2_SEQ",
    "Sequence classification": "SEQUENCE_CLASSIFICATION",
}
#: The share of causal classes, and of the rest, that should get a verdict.
GOALS = (0.95, 0.85)
CHECK = "check --via trainer --world 1 --accumulate 4 --only gradients,loss"
KEPT = Path(f".shardgate/classes-{transformers.__version__}.json")


def classes():
    """By kind. A class of two kinds counts for the first."""
    found = {}
    for kind, head in KINDS.items():
        for names in getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES").values():
            found.setdefault(names if isinstance(names, str) else names[0], kind)
    return dict(sorted(found.items()))


def check(names):
    """Each class's worst result."""
    command = [
        sys.executable,
        "-m",
        "shardgate_matrix",
        *CHECK.split(),
        "--json",
        "-",
        "--model",
        ",".join(names),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout and len(names) > 1:
        return {name: check([name])[name] for name in names}
    results = json.loads(done.stdout)["results"] if done.stdout else []
    failed = {"status": "unchecked", "reason": done.stderr[-300:]}
    return {
        name: min(
            (each for each in results if each["model"] == name),
            key=lambda each: ("fault", "unchecked", "pass").index(each["status"]),
            default=failed,
        )
        for name in names
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--again", help="check those with this status again")
    again, kinds = parser.parse_args().again, classes()
    found = json.loads(KEPT.read_text()) if KEPT.exists() else {}
    left = [name for name in kinds if name not in found or found[name]["status"] == again]
    KEPT.parent.mkdir(exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for results in pool.map(check, chunked(left, 25)):
            found |= results
            write_atomic(KEPT, json.dumps(found))
            print(f"{len(found)} of {len(kinds)}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
