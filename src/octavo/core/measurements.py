"""Keeps what a start has measured on this processor, so that later starts need not measure it again."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import TypeVar

from octavo.core import platform

_T = TypeVar("_T")

VERSION = 3  # raise when a value or the way it is measured changes, so that it is measured again


def _path(key: tuple[object, ...]) -> Path:
    name = hashlib.sha256(repr((VERSION, platform.processor_name(), *key)).encode()).hexdigest()[:16]
    return platform.cache_root() / "tuning" / f"{name}.json"


def read(key: tuple[object, ...], kind: type[_T]) -> _T | None:
    """None if there is no such measurement, or if its file is damaged."""
    import msgspec  # the engine imports this module, and runs on a GPU without msgspec

    try:
        return msgspec.json.decode(_path(key).read_bytes(), type=kind)
    except (OSError, ValueError):
        return None


def write(key: tuple[object, ...], value: object) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):  # it is then measured again at the next start
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(value))
