"""Checks that watch a short training run."""
