"""Finds or downloads a model, and reads its config and weights."""

from octavo.loader.checkpoint import Checkpoint
from octavo.loader.speculation import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
