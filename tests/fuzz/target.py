"""What is fuzzed: a function of bytes, with sound inputs to start from."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from octavo.core.errors import InvalidRequestError, StartupError


class Unsuitable(Exception):
    """The input describes no file that the target could write."""


@dataclass(frozen=True)
class Target:
    read: Callable[[bytes, Path], object]  # may write in the folder
    seeds: Callable[[Path], list[bytes]]

    def accepts(self, data, folder):
        """Any error but a refusal is a fault."""
        try:
            self.read(data, folder)
        except (StartupError, InvalidRequestError, Unsuitable):
            return False
        return True


def encoded(*seeds):
    return lambda folder: [(seed if isinstance(seed, str) else json.dumps(seed)).encode() for seed in seeds]


def saved(data, path):
    path.unlink(missing_ok=True)  # an earlier input may still be mapped
    path.write_bytes(data)
    return path
