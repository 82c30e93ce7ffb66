"""Reads a model's small files, with clear errors for missing files and Git LFS pointers."""

import json
from pathlib import Path
from typing import Any

from octavo.core.errors import StartupError

_LFS_POINTER = b"version https://git-lfs"


def check_not_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(_LFS_POINTER):
        raise StartupError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in {path.parent}")


def in_hub_cache(path: Path) -> bool:
    """Such a file is named after its content, so it may be deleted but is never rewritten."""
    folder = path.resolve().parent
    return folder.name == "blobs" and folder.parent.name.startswith("models--")


def read_bytes(path: Path) -> bytes:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise read_error(path, error) from None
    check_not_lfs_pointer(path, raw)
    return raw


def read_json(path: Path) -> dict[str, Any]:
    return dict(_read(path, dict, "object"))


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_json_list(path: Path) -> list[Any]:
    return list(_read(path, list, "list"))


def _read(path: Path, kind: type, name: str) -> Any:
    """Read a JSON file in UTF-8 or UTF-16, with or without a byte order mark."""
    raw = read_bytes(path)
    try:
        content = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON ({error}): fix it or download it again") from None
    if not isinstance(content, kind):
        raise StartupError(f"{path} must hold a JSON {name}: fix it or download it again")
    return content


def read_error(path: Path, error: OSError) -> StartupError:
    if isinstance(error, FileNotFoundError):
        return StartupError(f"{path} is missing: copy or download the whole model")
    return StartupError(f"{path} cannot be read ({error.strerror}): check the file and its permissions")
