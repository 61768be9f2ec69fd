"""A compact ZeRO and pipeline engine that keeps DeepSpeed's calls."""
