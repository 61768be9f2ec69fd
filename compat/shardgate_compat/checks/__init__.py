"""The checks.

A check is a module with ``check(bench)``, which yields results, and a line in
`shardgate_compat.protocol.catalog.CHECKS`. Checks that ask for the same trial share one run of it.
"""
