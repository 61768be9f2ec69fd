"""``shardgate audit``."""

from shardgate_compat.protocol import BadInput


def command() -> int:
    """Not built yet."""
    raise BadInput("shardgate audit is not built yet.")
