"""Checks every model class of transformers under Trainer with accumulation, and writes docs/classes.md.

python -m sweeps.classes [--again STATUS]

Results are kept in .shardgate/classes-VERSION.json as they come, so a sweep that was stopped goes on.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import textwrap
from collections import defaultdict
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


def page(kinds, found):
    lines = [
        "# Model classes under Trainer",
        "",
        f"Every class of these kinds in transformers {transformers.__version__} was checked on a CPU, as a "
        f"miniature of its default config: `shardgate {CHECK} --model CLASS`. `./run nox -s sweep_classes` "
        "writes this page. A class of two kinds counts for the first.",
        "",
        "| Kind | Classes | Pass | Fault | Unchecked |",
        "| --- | --- | --- | --- | --- |",
    ]
    for kind in KINDS:
        statuses = [found[name]["status"] for name in kinds if kinds[name] == kind]
        counts = [len(statuses), *map(statuses.count, ("pass", "fault", "unchecked"))]
        lines.append(f"| {kind} | {' | '.join(map(str, counts))} |")
    groups = defaultdict(list)
    for name in kinds:
        if (result := found[name])["status"] == "fault":
            groups[result["reason"].split(". ")[0].rstrip("."), tuple(result["links"])].append(name)
    for (reason, links), names in sorted(groups.items(), key=lambda each: -len(each[1])):
        reports = "".join(f" [Report]({link})." for link in links)
        lines += [
            "",
            f"## Fault: {reason}",
            "",
            f"See [the known faults](faults.md).{reports}",
            "",
            ", ".join(names),
        ]
    lines += [
        "",
        "## Unchecked",
        "",
        "No miniature of these ran, or no usual form of an image or a sound fitted it.",
    ]
    lines += ["", ", ".join(name for name in kinds if found[name]["status"] == "unchecked")]
    wrapper = textwrap.TextWrapper(120, break_on_hyphens=False, break_long_words=False)
    return "".join(f"{line if line.startswith(('|', '#')) else wrapper.fill(line)}\n" for line in lines)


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
    write_atomic(Path("docs/classes.md"), page(kinds, found))
    shares = [
        statistics.mean(
            found[name]["status"] != "unchecked" for name in kinds if (kinds[name] == "Causal") == causal
        )
        for causal in (True, False)
    ]
    print("With a verdict: {:.1%} of the causal classes, and {:.1%} of the rest.".format(*shares))
    return int(any(share < goal for share, goal in zip(shares, GOALS, strict=True)))


if __name__ == "__main__":
    sys.exit(main())
