import functools

import pytest

from shardgate_compat.worker.kernels import PrivateKernels
from shardgate_compat.worker.preload import cell_environment, lazy_modules
from tests.compat.command import running


@pytest.fixture(scope="session")
def frameworks():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cell_environment("cpu").items():
            patch.setenv(name, value)
        with PrivateKernels(preload=[*running.PRELOAD, *lazy_modules(["torch", "deepspeed"])]) as launcher:
            yield launcher


@pytest.fixture
def check_command(frameworks, tmp_path):
    """`check_command("python train.py")` runs in `tmp_path`, and gives the results by check."""
    return functools.partial(running.check_command, frameworks, tmp_path)
