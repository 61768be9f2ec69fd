"""Runs a user's own training command, unmodified: fitted to this machine, guarded and watched.

`runs` starts it from the worker. In each of its processes, `startup` installs `guard`, `fit`, the hooks of
`shardgate_compat.observe` and the `pilot`, which ends the run or steers it to answer one question.
"""
