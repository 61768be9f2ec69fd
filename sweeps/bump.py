"""Replays bump check over every release tag of a git clone. DeepSpeed's findings are known, and compared.

python sweeps/bump.py CLONE [--sizes]

The clone may be bare, and is not changed. With --sizes, each step is also held against what changed.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from shardgate_matrix.bump.check import check_survey
from shardgate_matrix.bump.survey import survey_project

DEEPSPEED = {("v0.18.0", "places"): "version.txt:1 says 0.17.7"}
STEP_RULE = ("version", "step", "tag")
#: Pictures and data take time to check out. A name with no dot may be a link to a folder.
SOURCES = ("*", "!*.*", "*.py", "*.pyi", "*.toml", "*.cfg", "*.txt", "*.in")


def git(folder: Path, *arguments: str | Path) -> None:
    subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    parser.add_argument("--sizes", action="store_true")
    options = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    found: dict[tuple[str, str], str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        git(tree, "clone", "--shared", "--no-checkout", options.clone.resolve(), ".")
        git(tree, "sparse-checkout", "set", "--no-cone", *SOURCES)
        git(tree, "checkout", "--force", "HEAD")
        project = survey_project(tree)
        # Every past release is on the index.
        skip = ("index",) if options.sizes else ("index", "api", "dependencies", "python")
        for tag in sorted(project.history.tags, key=lambda tag: tag.version):
            git(tree, "checkout", "--force", "--detach", tag.commit)
            survey = survey_project(tree)
            survey = replace(survey, settings=replace(survey.settings, skip=skip))
            for result in check_survey(survey, str(tag.version)).results:
                counts[result.check, result.status] += 1
                if result.status != "pass":
                    print(
                        tag.name, result.check, result.status, result.reason, *result.details[:1], flush=True
                    )
                    # The first releases computed their version, so `places` may be unchecked.
                    if result.check in STEP_RULE or (result.check, result.status) == ("places", "fault"):
                        found[tag.name, result.check] = result.reason
    print(f"\n{project.manifest.name}: {len(project.history.tags)} release tags")
    for (check, status), count in sorted(counts.items()):
        print(f"{check:14}{status:11}{count}")
    if project.manifest.name != "deepspeed":
        return 0 if counts else 1
    known = found.keys() == DEEPSPEED.keys() and all(said in found[key] for key, said in DEEPSPEED.items())
    print("As expected." if known else "NOT as expected.")
    return 0 if known else 1


if __name__ == "__main__":
    sys.exit(main())
