"""The part of ``shardgate audit`` that runs inside the user's pytest process. It imports no torch."""
