"""The launcher among real processes: how it starts, and that it leaves nothing behind."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

# Each rank starts a child and a daemon, makes a temporary file, and tells the test who is running.
CALLER = """
import os, subprocess, sys, tempfile, time
from shardgate_compat.ranks import Launcher, LauncherError, RanksFailed

def rank(ending):
    child = subprocess.Popen(["sleep", "600"])
    detach = "setsid sleep 600 >/dev/null 2>&1 & echo $!" if ending != "server" else "echo"
    daemon = subprocess.check_output(detach, shell=True, text=True).strip()
    tempfile.mkstemp()
    with open("pids", "a") as pids:
        print(os.getppid(), os.getpid(), child.pid, daemon, file=pids)
    while len(open("pids").readlines()) < 2:
        time.sleep(0.01)
    if ending == "crash":
        os._exit(1)
    if ending != "return":
        time.sleep(600)

if __name__ == "__main__":
    start, ending = sys.argv[1:]
    launcher = Launcher.from_this_process([]) if start == "fork" else Launcher([], spawn=start == "spawn")
    try:
        launcher.run(rank, ending, join=False, deadline=600)
    except (KeyboardInterrupt, LauncherError, RanksFailed) as error:
        print(type(error).__name__)
    ranks = [pid for line in open("pids") for pid in line.split()[1:]]
    if ending != "server":
        print("still running:", [pid for pid in ranks if os.path.exists(f"/proc/{pid}")])
    print(launcher.run(abs, -1, join=False))
"""


def eventually(condition):
    until = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < until
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def script(tmp_path, source, *args):
    """Runs a script with a process group and a TMPDIR of its own, which must end up empty."""
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    (tmp_path / "temp").mkdir()
    (tmp_path / "pids").touch()
    with subprocess.Popen(
        [sys.executable, "script.py", *args],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(tmp_path / "temp"), "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job ignores Ctrl-C, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()
    eventually(lambda: all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
    assert not list((tmp_path / "temp").iterdir())


def output_of(process):
    return process.communicate(timeout=120)[0]


def wait_for_lines(tmp_path, count):
    eventually(lambda: (tmp_path / "pids").read_text().count("\n") == count)


@pytest.mark.parametrize("start", ["server", "fork", "spawn"])
@pytest.mark.parametrize(("ending", "error"), [("return", ""), ("crash", "RanksFailed\n")])
def test_nothing_outlives_a_launch(tmp_path, start, ending, error):
    with script(tmp_path, CALLER, start, ending) as caller:
        assert output_of(caller) == f"{error}still running: []\n[1, 1]\n"


@pytest.mark.parametrize("start", ["server", "fork"])
def test_ctrl_c_ends_the_ranks_and_spares_the_launcher(tmp_path, start):
    with script(tmp_path, CALLER, start, "hang") as caller:
        wait_for_lines(tmp_path, 2)
        os.killpg(caller.pid, signal.SIGINT)
        assert output_of(caller) == "KeyboardInterrupt\nstill running: []\n[1, 1]\n"


@pytest.mark.parametrize("start", ["server", "fork", "spawn"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_killed_caller(tmp_path, start, number):
    with script(tmp_path, CALLER, start, "hang") as caller:
        wait_for_lines(tmp_path, 2)
        os.killpg(caller.pid, number)
        assert caller.wait(60) == -number


def test_a_server_stuck_in_an_import_ends_with_its_caller(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import os, time; print(os.getpid(), file=open('pids', 'a'), flush=True); time.sleep(600)"
    )
    with script(
        tmp_path, "from shardgate_compat.ranks import Launcher; Launcher(['stuck']).method"
    ) as caller:
        wait_for_lines(tmp_path, 1)
        caller.kill()
        assert caller.wait(60) == -signal.SIGKILL


def test_a_killed_server_fails_one_launch(tmp_path):
    with script(tmp_path, CALLER, "server", "server") as caller:
        wait_for_lines(tmp_path, 2)
        os.kill(int((tmp_path / "pids").read_text().split()[0]), signal.SIGKILL)
        assert output_of(caller) == "LauncherError\n[1, 1]\n"


def test_a_server_forked_from_the_caller_has_its_imports_unless_it_has_threads(tmp_path):
    source = """
    import sys, threading, time
    from dataclasses import dataclass
    from shardgate_compat.ranks import Launcher

    @dataclass
    class Answer:
        inherited: bool

    def ask():
        return Answer("colorsys" in sys.modules)

    if __name__ == "__main__":
        import colorsys
        print("torch" in sys.modules)  # still in the buffer at the fork
        for _ in range(2):
            with Launcher.from_this_process([]) as launcher:
                (answer,) = launcher.run(ask, world=1, join=False)
                print(launcher.method, type(answer) is Answer, answer.inherited)
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    """
    with script(tmp_path, source) as caller:
        assert output_of(caller) == "False\nfork True True\nfork True False\n"


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    source = """
    from shardgate_compat.ranks import Launcher, RanksFailed

    def work(): ...

    try:
        Launcher([]).run(work, join=False)
    except RanksFailed as failure:
        print(failure.worst.message)
    """
    with script(tmp_path, source) as caller:
        assert 'if __name__ == "__main__"' in output_of(caller)


def test_a_launcher_outlives_the_thread_that_made_it_and_serves_many(tmp_path):
    source = """
    from concurrent.futures import ThreadPoolExecutor
    from shardgate_compat.ranks import Launcher

    with ThreadPoolExecutor(1) as pool:
        launcher = pool.submit(Launcher, []).result()
        launcher.method
    with ThreadPoolExecutor(4) as pool:
        print(list(pool.map(lambda n: launcher.run(abs, -n, world=1, join=False)[0], range(8))))
    """
    with script(tmp_path, source) as caller:
        assert output_of(caller) == f"{list(range(8))}\n"
