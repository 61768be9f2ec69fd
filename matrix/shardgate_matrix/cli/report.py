"""``shardgate report``."""

from shardgate_compat.protocol import BadInput


def command() -> int:
    """Not built yet."""
    raise BadInput("shardgate report is not built yet.")
