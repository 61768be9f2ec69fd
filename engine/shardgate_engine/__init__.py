"""A compact ZeRO and pipeline engine that keeps DeepSpeed's calls."""

from . import utils, zero
from .comm import init_distributed
from .config import ConfigError
from .engine import Engine
from .start import initialize

__all__ = ["ConfigError", "Engine", "init_distributed", "initialize", "utils", "zero"]
