"""Importing this lets an old DeepSpeed be imported on a CPU. It goes first in a launcher's `preload`."""

from shardgate_compat.patches import when_imported
from shardgate_compat.shims.deepspeed import start_without_intel

when_imported("deepspeed.accelerator", start_without_intel)
