"""Importing this lets an old DeepSpeed be imported on a CPU. It goes first in a launcher's `preload`."""

from shardgate_compat.libraries.deepspeed.shims import start_without_intel
from shardgate_compat.patches import when_imported

when_imported("deepspeed.accelerator", start_without_intel)
