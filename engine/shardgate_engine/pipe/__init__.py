"""Pipeline parallelism."""

from .engine import PipelineEngine
from .module import LayerSpec, PipelineModule, TiedLayerSpec
from .schedules import Action, Schedule, gpipe, interleaved, one_f_one_b

__all__ = [
    "Action",
    "LayerSpec",
    "PipelineEngine",
    "PipelineModule",
    "Schedule",
    "TiedLayerSpec",
    "gpipe",
    "interleaved",
    "one_f_one_b",
]
