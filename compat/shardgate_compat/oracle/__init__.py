"""Decides what a subject should have computed, how far it may be off, and why it is further."""
