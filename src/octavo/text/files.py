"""Reads a model folder's text files, however an editor saved them."""

import json
from pathlib import Path
from typing import Any

from octavo.checkpoints.files import read_json, refuse_lfs_pointer, unreadable
from octavo.core.errors import StartupError


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    refuse_lfs_pointer(path, raw)
    try:
        text = raw.decode(json.detect_encoding(raw))  # by a byte order mark, or by where the zeros are
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not text ({error}): save it as UTF-8, or download it again") from None
    return text.replace("\r\n", "\n")


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
