"""Sharded checkpoints. docs/engine/checkpoints.md describes the format."""

from .export import export_safetensors
from .store import CheckpointError

__all__ = ["CheckpointError", "export_safetensors"]
