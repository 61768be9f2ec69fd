import pytest


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """Makes an empty folder the working directory."""
    monkeypatch.chdir(tmp_path)
