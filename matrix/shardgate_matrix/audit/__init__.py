"""Finds the tests that run on no GPU configuration. `run` has the steps, and what the gate calls."""
