"""``shardgate upgrade`` and ``shardgate bisect``: the same check under several versions."""
