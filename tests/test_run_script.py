import shutil
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parents[1]


def test_a_python_without_pip_sets_up_with_uv_or_says_what_is_missing(tmp_path):
    shutil.copy(ROOT / "run", tmp_path)
    code = "import runpy; print(runpy.run_path('run')['uv']())"

    def find(path):
        command = [sys.executable, "-I", "-S", "-c", code]  # -S hides every installed package
        return subprocess.run(command, cwd=tmp_path, env={"PATH": str(path)}, capture_output=True, text=True)

    uv = Path(find_uv_bin())
    assert find(uv.parent).stdout == f"{uv}\n"
    neither = find(tmp_path)
    assert neither.returncode == 1 and "has no pip, and uv is not on PATH" in neither.stderr
