import subprocess
import sys

from shardgate_matrix.common.scratch import scratch_folder

HOLDER = """
import pathlib, sys
from shardgate_matrix.common.scratch import scratch_folder
with scratch_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "half").touch()
    print(flush=True)
    input()
"""


def test_a_folder_is_kept_while_its_run_lives_and_removed_by_the_next_after_a_kill(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        with scratch_folder(tmp_path):
            assert len(list(tmp_path.glob("*/half"))) == 1
        holder.kill()
        holder.wait()
    with scratch_folder(tmp_path) as folder:
        assert list(tmp_path.iterdir()) == [folder]
    assert list(tmp_path.iterdir()) == []
