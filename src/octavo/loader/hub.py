"""Resolves a model name to a folder: a local one, one in the Hugging Face cache, or a new download.

The cache is searched directly, because importing `huggingface_hub` takes a good part of a second.
"""

import logging
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from octavo.core.errors import StartupError
from octavo.loader.config import PROCESSOR_FILES, read_config
from octavo.loader.files import read_json
from octavo.loader.hub_names import DEFAULT_TAG, HubName, choose_gguf, find_tag, gguf_models, parse_hub_name
from octavo.loader.hub_repository import HubRepository, open_repository
from octavo.loader.pooling import MODULES_FILE, SENTENCE_BERT_FILE, SENTENCE_TRANSFORMERS_FILE
from octavo.loader.quantized import SIDE_FILES
from octavo.loader.safetensors import INDEX_FILE, consolidated_names, shard_names
from octavo.models.draft_heads import is_eagle3

logger = logging.getLogger(__name__)

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_COMMIT = re.compile(r"[0-9a-f]{40}")
# Moving the main branch to a snapshot with only a GGUF file would hide its safetensors from every program.
_GGUF_BRANCH = "octavo-gguf"


@dataclass(frozen=True, kw_only=True)
class DownloadOptions:
    """Which of a repository's files are needed, and where to find them."""

    weights: bool
    config: bool = True
    tokenizer: bool = True
    revision: str | None = None
    download_dir: str | None = None
    token: str | None = field(default=None, repr=False)
    overrides: dict[str, Any] | None = None  # of config.json, which is checked before the weights are fetched
    runner: str = "auto"
    resumable: bool = False  # fetch large files over plain HTTP, which can resume but may be slower than Xet
    # Gets the folder with config.json (None for a GGUF file) and the weights' size, and raises to refuse them.
    before_weights: Callable[[Path | None, int], object] | None = None
    on_progress: Callable[[int, int], object] | None = None  # gets the bytes done and in all, in place of a bar

    @property
    def cache(self) -> Path:
        variables = os.environ
        home = variables.get("HF_HOME") or os.path.join(variables.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
        default = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
        return Path(os.path.expandvars(os.path.expanduser(self.download_dir or default)))

    def repository(self, model: str) -> Path:
        return self.cache / f"models--{model.replace('/', '--')}"

    def ref_file(self, model: str) -> Path:
        """The file in which the cache stores the commit of the branch or tag."""
        return self.repository(model) / "refs" / (self.revision or "main")


def resolve_model(model: str, **kwargs: Any) -> Path:
    """Return the model's folder, given `DownloadOptions`. The network is used only if a needed file is missing."""
    options, path = DownloadOptions(**kwargs), Path(os.path.expanduser(model))
    if os.path.isdir(path):
        if options.revision:
            logger.info("%s is a folder, so the revision %s has no effect", model, options.revision)
        return path
    if os.path.exists(path):
        raise StartupError(
            f"{model} is a file: give a .gguf file, or the folder that holds config.json and the weights"
        )
    if not _HUB_NAME.fullmatch(model):
        raise StartupError(f"there is no folder {model}, and that is not a Hugging Face name such as owner/model")
    snapshot = cached_snapshot(model, options)
    missing = first_missing_file(snapshot, options) if snapshot else None
    if snapshot and not missing:
        return snapshot

    try:
        with open_repository(model, options) as repository:
            return _download_model(repository, options)
    except StartupError as error:
        raise type(error)(f"{error} (the cached copy lacks {missing})" if missing else str(error)) from None


def gguf_name(model: str) -> HubName | None:
    """None unless the name chooses a GGUF file on the hub."""
    name = parse_hub_name(model)
    return name if name and name.tag and "/" in name.repository and not os.path.exists(model) else None


def resolve_gguf(name: HubName, **kwargs: Any) -> Path:
    """Return the file's path, or that of its first part. The network is used only if it is missing."""
    options = DownloadOptions(**kwargs)
    if path := _cached_gguf(name, options):
        return path
    return _download_gguf(name, options)


def resolve_adapter(path: str, **kwargs: Any) -> str:
    """Return the folder of an adapter that is named as owner/adapter. Any other path is returned as it is."""
    if os.path.exists(path) or "/" not in path or not _HUB_NAME.fullmatch(path):
        return path
    options = DownloadOptions(weights=True, **kwargs)
    if (snapshot := cached_snapshot(path, options)) and all((snapshot / name).exists() for name in ADAPTER_FILES):
        return str(snapshot)
    with open_repository(path, options) as repository:
        return str(_download_adapter(repository))


def needs_download(model: str, **kwargs: Any) -> bool:
    if name := gguf_name(model):
        return not _cached_gguf(name, DownloadOptions(**kwargs))
    if os.path.exists(os.path.expanduser(model)) or not _HUB_NAME.fullmatch(model):
        return False
    options = DownloadOptions(**kwargs)
    snapshot = cached_snapshot(model, options)
    return not snapshot or bool(first_missing_file(snapshot, options))


def cached_ggufs(model: str, options: DownloadOptions) -> dict[str, list[Path]]:
    """The parts of each complete GGUF model, by tag. Each may have been fetched at a different commit."""
    branches = [options] if options.revision else [options, replace(options, revision=_GGUF_BRANCH)]
    if all(each.ref_file(model).exists() for each in branches):
        branches.sort(key=lambda each: each.ref_file(model).stat().st_mtime)
    current = [cached_snapshot(model, each) for each in branches]
    older = [] if options.revision else sorted(options.repository(model).glob("snapshots/*"), key=os.path.getmtime)
    models: dict[str, list[Path]] = {}
    for snapshot in filter(None, [*older, *current]):
        files = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf") if path.exists()]
        models |= {tag: [snapshot / part for part in parts] for tag, parts in gguf_models(files).items()}
    return models


def _cached_gguf(name: HubName, options: DownloadOptions) -> Path | None:
    models = cached_ggufs(name.repository, options)
    tag = find_tag({tag: list(map(str, parts)) for tag, parts in models.items()}, name.tag or DEFAULT_TAG)
    return models[tag][0] if tag else None


def cached_snapshot(model: str, options: DownloadOptions) -> Path | None:
    revision = options.revision or "main"
    if not _REVISION.fullmatch(revision):
        raise StartupError(f"the revision {revision!r} is not the name of a branch, tag or commit: check it")
    try:
        commit = revision if _COMMIT.fullmatch(revision) else options.ref_file(model).read_text().strip()
    except OSError:
        return None
    snapshot = options.repository(model) / "snapshots" / commit
    return snapshot if snapshot.is_dir() else None


def tokenizer_file(present: Collection[str]) -> str:
    """Older BERT models have only a list of their tokens."""
    return "vocab.txt" if "vocab.txt" in present and "tokenizer.json" not in present else "tokenizer.json"


def first_missing_file(snapshot: Path, options: DownloadOptions) -> str | None:
    present = [path.name for path in snapshot.iterdir() if path.exists()]
    needed = ["config.json"] * options.config + [tokenizer_file(present)] * options.tokenizer
    try:
        needed += shard_names(snapshot, present) if options.weights else ()
    except StartupError:
        return "its safetensors files"
    return next((name for name in needed if name not in present), None)


def holds_eagle3(folder: Path) -> bool:
    try:
        return is_eagle3(read_json(folder / "config.json"))
    except StartupError:  # it is reported when the config is read
        return False


_SMALL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX_FILE,
    SENTENCE_BERT_FILE,
    SENTENCE_TRANSFORMERS_FILE,
    MODULES_FILE,
    *PROCESSOR_FILES,
    *SIDE_FILES,
)
_MODULE_FILES = ("_Pooling/config.json", "_Dense/config.json", "_Dense/model.safetensors")
_TEMPLATES = "additional_chat_templates/"


def download_any(name: HubName, options: DownloadOptions) -> None:
    """Download or update what the name stands for: a model, a GGUF file or a LoRA adapter."""
    if name.tag:
        _download_gguf(name, options)
        return
    with open_repository(name.repository, options) as repository:
        if ADAPTER_FILES[0] in repository.sizes and "config.json" not in repository.sizes:
            _download_adapter(repository)
        else:
            _download_model(repository, options)


def _download_gguf(name: HubName, options: DownloadOptions) -> Path:
    current, ref = cached_snapshot(name.repository, options), None
    if current and not options.revision and any(current.glob("*.safetensors")):
        ref = replace(options, revision=_GGUF_BRANCH).ref_file(name.repository)
    with open_repository(name.repository, options, ref) as repository:
        parts = choose_gguf(name, repository.sizes)
        if options.before_weights:
            options.before_weights(None, sum(repository.sizes[part] for part in parts))
        repository.fetch_large(parts)
    return repository.folder / parts[0]


def _download_adapter(repository: HubRepository) -> Path:
    if missing := [name for name in ADAPTER_FILES if name not in repository.sizes]:
        raise StartupError(f"{repository.model} has no {missing[0]}: choose an adapter that a recent PEFT saved")
    repository.fetch_large(ADAPTER_FILES)
    return repository.folder


def _download_model(repository: HubRepository, options: DownloadOptions) -> Path:
    model, sizes, folder = repository.model, repository.sizes, repository.folder

    def require(name: str) -> str:
        if name in sizes:
            return name
        hint = "choose a model in Transformers' format with safetensors weights"
        if tag := find_tag(gguf_models(sizes), DEFAULT_TAG):
            hint = f"name one of its GGUF files, such as {model}:{tag}"
        elif name == "tokenizer.json":
            hint = "name a copy of the model that has one with --tokenizer"
        raise StartupError(f"{model} has no {name}: {hint}")

    if options.config:
        repository.fetch(require("config.json"))
    for name in sizes:
        if name in _SMALL_FILES or name.startswith(_TEMPLATES) or name.endswith(_MODULE_FILES):
            repository.fetch(name)
    if options.config and holds_eagle3(folder):  # it has no tokenizer, and does not run by itself
        options = replace(options, config=False, tokenizer=False, before_weights=None)
    if options.config:  # reject an unsupported model before its weights are downloaded
        read_config(folder, options.overrides, runner=options.runner)
    # These come last, so that a cache that has them also has the optional files above.
    large = [require(tokenizer_file(sizes))] if options.tokenizer else []
    if options.weights:
        cached = [name for name in sizes if (folder / name).exists()]
        candidates = (name for name in (cached if consolidated_names(cached) else sizes) if "/" not in name)
        large += (shards := list(map(require, shard_names(folder, candidates))))
        if options.before_weights:
            options.before_weights(folder, sum(sizes[name] for name in shards))
    repository.fetch_large(large)
    return folder
