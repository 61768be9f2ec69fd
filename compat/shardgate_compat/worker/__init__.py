"""The process that runs a plan inside an environment."""
