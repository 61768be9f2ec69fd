"""Importing this imports all that a rank of a command needs of ours, so that its forks need not."""

import importlib
import pkgutil

from shardgate_compat import libraries

for module in pkgutil.walk_packages(libraries.__path__, f"{libraries.__name__}."):
    importlib.import_module(module.name)
importlib.import_module("shardgate_compat.run.startup")
