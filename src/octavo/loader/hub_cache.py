"""Lists and removes the models in the Hugging Face cache."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from octavo.core.errors import StartupError
from octavo.loader.hub import (
    ADAPTER_FILES,
    DownloadOptions,
    cached_ggufs,
    cached_snapshot,
    first_missing_file,
    holds_eagle3,
)
from octavo.loader.hub_names import DEFAULT_TAG, HubName, find_tag, parse_hub_name


class CachedModel(NamedTuple):
    name: HubName
    format: Literal["safetensors", "gguf", "adapter", "eagle3"]
    path: Path  # the snapshot's folder, or the first part of a GGUF file
    size: int
    modified: float
    is_default: bool = False  # whether it is the GGUF file that a name with no tag means


def list_models(download_dir: str | None) -> list[CachedModel]:
    """Those whose download is complete, by name. octavo may not support them all."""
    options, models = DownloadOptions(weights=True, download_dir=download_dir), list[CachedModel]()
    for folder in sorted(options.cache.glob("models--*")):
        name = parse_hub_name(folder.name.removeprefix("models--").replace("--", "/"))
        with suppress(OSError, ValueError):  # another process may be removing it
            models += _models_of(name.repository, options) if name else ()
    return models


def _models_of(repository: str, options: DownloadOptions) -> list[CachedModel]:
    ggufs = cached_ggufs(repository, options)
    default = find_tag(_file_names(ggufs), DEFAULT_TAG)
    models = [
        CachedModel(HubName(repository, tag), "gguf", parts[0], *_size_and_time(parts), tag == default)
        for tag, parts in sorted(ggufs.items())
    ]
    if snapshot := cached_snapshot(repository, options):
        files = [path for path in snapshot.rglob("*") if path.is_file() and path.suffix != ".gguf"]
        if not first_missing_file(snapshot, replace(options, tokenizer=False)) and holds_eagle3(snapshot):
            models.append(CachedModel(HubName(repository), "eagle3", snapshot, *_size_and_time(files)))
        elif not first_missing_file(snapshot, options):
            models.append(CachedModel(HubName(repository), "safetensors", snapshot, *_size_and_time(files)))
        elif all((snapshot / name).exists() for name in ADAPTER_FILES):
            models.append(CachedModel(HubName(repository), "adapter", snapshot, *_size_and_time(files)))
    return models


def _size_and_time(files: list[Path]) -> tuple[int, float]:
    stats = [file.stat() for file in files]
    return sum(stat.st_size for stat in stats), max(stat.st_mtime for stat in stats)


def _file_names(ggufs: dict[str, list[Path]]) -> dict[str, list[str]]:
    return {tag: [part.name for part in parts] for tag, parts in ggufs.items()}


def remove_model(name: HubName, download_dir: str | None) -> Path:
    """Remove one GGUF model, or with no tag all of a repository but its GGUF models. Returns the file or the folder."""
    options = DownloadOptions(weights=True, download_dir=download_dir)
    folder, ggufs = options.repository(name.repository), cached_ggufs(name.repository, options)
    tag = name.tag and find_tag(_file_names(ggufs), name.tag)
    if not (tag if name.tag else folder.is_dir()):
        raise StartupError(f"{name} is not in {options.cache}: `octavo list` shows what is")
    files = [path for path in folder.glob("snapshots/**/*") if not path.is_dir()]
    # Older snapshots may hold the same file. A GGUF file that is no model, such as a projector, stays with the models.
    gguf_names = {file.name for file in files if ggufs and file.suffix == ".gguf"}
    names = {part.name for part in ggufs[tag]} if tag else {file.name for file in files} - gguf_names
    if ggufs and not names:
        raise StartupError(f"{name} has only GGUF files here: name one, such as {name}:{min(ggufs)}")
    links = [file for file in files if file.name in names]
    kept = {_blob_of(file) for file in files if file.name not in names}
    try:
        blobs = {blob for blob in map(_blob_of, links) if blob not in kept and blob.parent == folder / "blobs"}
        for link in links:
            link.unlink()
        if kept:
            _delete(options.cache, blobs=frozenset(blobs))
        else:
            _delete(options.cache, repos=frozenset([folder]))
    except OSError as error:
        raise StartupError(f"{error.filename} cannot be removed ({error.strerror}): check its permissions") from None
    return ggufs[tag][0] if tag else folder


def _blob_of(file: Path) -> Path:
    """Follows one link only, since a blob may in turn link to a store that several repositories share."""
    return Path(os.path.normpath(file.parent / file.readlink())) if file.is_symlink() else file


def _delete(cache: Path, **paths: frozenset[Path]) -> None:
    """The library also frees what nothing else uses in that shared store."""
    from huggingface_hub import scan_cache_dir

    replace(scan_cache_dir(cache).delete_revisions(), **paths).execute()  # type: ignore[arg-type]
    if left := [path for group in paths.values() for path in group if path.exists()]:  # it only logs its failures
        raise StartupError(f"{left[0]} cannot be removed: check its permissions")
