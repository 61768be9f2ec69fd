"""Run a function on N fresh ranks, and get back each rank's value or the reason why not.

    with Launcher(preload=("torch",)) as launcher:
        values = launcher.run(fn, *args, world=2)

Importing this package does not import torch. Three kinds of process take part:

- the caller (`launcher`) writes the call into a folder and reads the ranks' files from it (`folder`);
- the server (`server`, `supervisor`) imports the libraries once, starts ranks, keeps the deadline and cleans
  up. It has a session of its own, so it outlives a killed caller for long enough to do that;
- a rank (`rank`) runs one call and is never reused.
"""

from shardgate_compat.ranks.connection import LauncherError
from shardgate_compat.ranks.launcher import Launcher
from shardgate_compat.ranks.outcomes import Outcome, RanksFailed

__all__ = ["Launcher", "LauncherError", "Outcome", "RanksFailed"]
