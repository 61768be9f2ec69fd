"""The ways to train that can be checked.

A subject is a module with ``train(trial, recorder)``, written as its library's users would write it,
and a line in `shardgate_compat.protocol.catalog.SUBJECTS`.
"""
