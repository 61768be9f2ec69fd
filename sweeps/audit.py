"""Holds the prediction for this machine against a real run of somebody's suite.

python sweeps/audit.py [FOLDER] [--profile 1xH100] [--junit FILE]

FOLDER is an unpacked project with a `tests` folder. Without --junit its tests are run, which may take long.
Without FOLDER, the suite is one test behind each guard that transformers and accelerate offer.
"""

import argparse
import importlib
import inspect
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

GOAL = 0.99


def guarded_suite() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="audit-"))
    (folder / "tests").mkdir()
    for module in ("transformers.testing_utils", "accelerate.test_utils.testing"):
        text = f"import {module} as guards\n"
        for name, guard in vars(importlib.import_module(module)).items():
            if name.startswith("require_") and list(inspect.signature(guard).parameters) == ["test_case"]:
                text += f"@guards.{name}\ndef test_{name}():\n    pass\n"
        (folder / f"tests/test_{module.partition('.')[0]}.py").write_text(text)
    return folder


def states(folder: Path, *options: str) -> dict[str, dict]:
    command = [sys.executable, "-m", "shardgate_matrix", "audit", "tests", "--no-advise", "--json", "-"]
    done = subprocess.run([*command, *options], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    return {row["test"]: row["answers"][0] for row in json.loads(done.stdout)["rows"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--profile", default="cpu", help="what this machine is")
    parser.add_argument("--junit", type=Path)
    options = parser.parse_args()
    folder, profile = options.folder or guarded_suite(), options.profile
    report = (options.junit or Path(tempfile.mkdtemp(prefix="audit-"), "run.xml")).resolve()
    if not options.junit:
        subprocess.run([sys.executable, "-m", "pytest", "-q", "tests", f"--junitxml={report}"], cwd=folder)
    predicted = states(folder, "--profile", profile)
    observed = states(folder, "--profile", profile, "--junit", f"{profile}={report}")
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
