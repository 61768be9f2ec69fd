import pytest

from tests.matrix.matrix.helpers import Stack


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """Makes an empty folder the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield Stack(tmp_path_factory.mktemp("stack"), monkeypatch)


@pytest.fixture
def stack(shared_stack, empty_folder):
    shared_stack.ran()
    return shared_stack
