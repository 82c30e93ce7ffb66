"""Turns a checkpoint and the settings into something that runs steps."""

from octavo.executors.local import open_executor
from octavo.executors.parallel.node import follow

__all__ = ["follow", "open_executor"]
