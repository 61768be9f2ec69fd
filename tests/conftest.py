import os
import signal

import pytest

from shardgate_compat.ranks import Launcher
from shardgate_compat.ranks.system import ONE_THREAD

# Truth runs in pytest's own processes, whose idle threads would spin on the cores that the ranks need.
os.environ.update(ONE_THREAD)

# A shell's background job and nohup ignore these, and so would the processes that tests stop with them.
for number, handler in ((signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, signal.SIG_DFL)):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, handler)

# torch.optim imports torch._dynamo on first use, which would cost every rank seconds.
PRELOAD = ("torch", "torch.distributed", "torch._dynamo", "shardgate_engine")

#: `./run tests` leaves these out, and .ci/run runs them after it. Each of their tests checks a whole job.
SLOW = (
    *(
        f"tests/compat/command/test_{name}.py"
        for name in ("cuda", "drift", "healthy", "launchers", "mistakes")
    ),
    *(f"tests/compat/command/test_{name}.py" for name in ("steps", "unnoticed", "verdicts")),
    *(f"tests/compat/command/test_{name}.py" for name in ("evaluation", "own_ways", "schedules", "sizes")),
    *("tests/matrix/check/test_launch.py", "tests/matrix/compare/test_cli.py", "tests/matrix/hunt/"),
    "tests/compat/watch/test_jobs.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW):
            item.add_marker("slow")


@pytest.fixture(scope="session")
def launcher():
    """Runs a module-level function on fresh ranks: `launcher.run(fn, *args, world=2)`."""
    with Launcher(preload=PRELOAD) as launcher:
        yield launcher
