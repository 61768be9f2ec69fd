"""The pipeline example. The others need a pretrained model, and run in proofs.py."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples" / "engine"


def run_example(name, *args):
    sys.argv = [name, *map(str, args)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / name))
    return output.getvalue()


def test_the_pipeline_example_learns(launcher):
    output = launcher.run(run_example, "pipeline.py", join=False)[0]
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert "stage 1 |" in output and last < first / 10
