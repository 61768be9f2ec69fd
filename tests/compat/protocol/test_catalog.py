from shardgate_compat.protocol.catalog import CHECKS, COMMAND_CHECKS


def test_a_check_has_one_summary_for_commands_and_configs():
    shared = CHECKS.keys() & COMMAND_CHECKS.keys()
    assert shared and all(CHECKS[name].summary == COMMAND_CHECKS[name] for name in shared)
