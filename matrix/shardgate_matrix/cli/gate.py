"""``shardgate gate``."""

from shardgate_compat.protocol import BadInput


def command() -> int:
    """Not built yet."""
    raise BadInput("shardgate gate is not built yet.")
