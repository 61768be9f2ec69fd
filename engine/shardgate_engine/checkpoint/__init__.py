"""Sharded checkpoints. docs/engine-checkpoints.md describes the format."""

from .store import CheckpointError, export_safetensors

__all__ = ["CheckpointError", "export_safetensors"]
