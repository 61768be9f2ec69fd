"""Faults of the kinds that sharded-training libraries ship, as patches that a rank applies to itself."""
