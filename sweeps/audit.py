"""Holds the `cpu` prediction for somebody's suite against a real run of it.

python sweeps/audit.py FOLDER [--junit FILE]

FOLDER is an unpacked project with a `tests` folder. Without --junit its tests are run, which may take long.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

GOAL = 0.99


def states(folder: Path, *options: str) -> dict[str, dict]:
    command = [sys.executable, "-m", "shardgate_matrix", "audit", "tests", "--no-advise", "--json", "-"]
    done = subprocess.run([*command, *options], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    return {row["test"]: row["answers"][0] for row in json.loads(done.stdout)["rows"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--junit", type=Path)
    options = parser.parse_args()
    report = (options.junit or Path(tempfile.mkdtemp(prefix="audit-"), "cpu.xml")).resolve()
    if not options.junit:
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "tests", f"--junitxml={report}"], cwd=options.folder
        )
    predicted, observed = states(options.folder), states(options.folder, "--junit", f"cpu={report}")
    pairs: Counter[tuple[str, str]] = Counter()
    for test, guess in predicted.items():
        seen = observed.get(test, {"state": "absent"})["state"]
        pairs[guess["state"], seen] += 1
        if guess["state"] != seen:
            print(f"{test}: predicted {guess['state']}, really {seen}. {guess['reason']}")
    for (guess, seen), count in pairs.most_common():
        print(f"{count:5} predicted {guess}, really {seen}")
    # A test whose set-up fails here shows nothing either way. A prediction of unknown counts as wrong.
    judged = sum(count for (_, seen), count in pairs.items() if seen != "unknown")
    right = sum(count for (guess, seen), count in pairs.items() if guess == seen != "unknown")
    print(f"{right} of {judged} agree: {right / judged:.1%}")
    return int(right < GOAL * judged or pairs["runs", "skipped"] > 0)


if __name__ == "__main__":
    sys.exit(main())
