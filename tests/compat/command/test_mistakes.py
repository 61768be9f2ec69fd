"""Each seeded mistake is caught by its check, with its cause and the user's own line."""

import pytest

from tests.compat.command.mistakes import MISTAKES


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_caught_and_named(check_command, tmp_path, name):
    mistake = MISTAKES[name]
    results = check_command(mistake.command, only=[mistake.check], edits=mistake.edits, resume=mistake.resume)
    assert not mistake.missed(tmp_path, results)
