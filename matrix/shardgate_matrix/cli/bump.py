"""``shardgate bump``."""

from shardgate_compat.protocol import BadInput


def command() -> int:
    """Not built yet."""
    raise BadInput("shardgate bump is not built yet.")
