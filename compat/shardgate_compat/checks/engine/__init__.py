"""Checks of what a ZeRO or pipeline engine promises."""
