"""Watches training from inside a rank.

A *pass* is one call of backward, and a *step* one of an optimizer. Each becomes an *event* in the rank's
*journal*. A gradient is recorded as a *sketch*, which is linear, and a weight as a *fingerprint*: a hash and
a sample of its elements. A *shadow* is a copy of the script's optimizer, which shows what a step should do.
"""
