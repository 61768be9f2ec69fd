"""A compact ZeRO and pipeline engine that keeps DeepSpeed's calls. See docs/engine/usage.md."""

from . import checkpointing, pipe, tensor_parallel, utils, zero
from .checkpoint import CheckpointError, export_safetensors
from .comm import init_distributed
from .config import ConfigError
from .engine import Engine
from .pipe import PipelineModule
from .start import add_config_arguments, initialize

__all__ = [
    "CheckpointError",
    "ConfigError",
    "Engine",
    "PipelineModule",
    "add_config_arguments",
    "checkpointing",
    "export_safetensors",
    "init_distributed",
    "initialize",
    "pipe",
    "tensor_parallel",
    "utils",
    "zero",
]
