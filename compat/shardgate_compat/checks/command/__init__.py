"""The checks of a user's own command.

Each has ``check(case)``, which yields a verdict for every cause that it finds, and a pass only for what it
has tested. It raises `NotApplicable` if the job never does the thing, and `Unchecked` if it cannot tell.
"""
