import pytest

from shardgate_compat.protocol.catalog import CHECKS, SUBJECTS
from shardgate_compat.ranks import Launcher
from shardgate_compat.worker.preload import cell_environment, lazy_modules


@pytest.fixture(scope="session")
def libraries():
    """A launcher that has imported every subject and check, as a cell's worker would have."""
    modules = [entry.module for entry in (*SUBJECTS.values(), *CHECKS.values())]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cell_environment("cpu").items():
            patch.setenv(name, value)
        models = ["transformers.models.llama.modeling_llama", "shardgate_compat.models.pretrained"]
        with Launcher(preload=[*modules, *models, *lazy_modules(["torch", "deepspeed"])]) as launcher:
            yield launcher
