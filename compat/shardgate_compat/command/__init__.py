"""Runs a user's own training command."""
