"""Downloads the files of one commit of a repository into the Hugging Face cache, with progress and resuming."""

import fcntl
import hashlib
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from octavo.core.errors import StartupError
from octavo.core.io_utils import BYTES, progress

if TYPE_CHECKING:
    from octavo.loader.hub import DownloadOptions

_SHA256 = re.compile(r"[0-9a-f]{64}")  # the ETag of a file in Git LFS or Xet
_MAX_HTTP_BYTES = 50 * 10**9  # the hub serves larger files only through Xet


@contextmanager
def open_repository(model: str, options: "DownloadOptions", ref: Path | None = None) -> Iterator["HubRepository"]:
    """Turns the hub's errors into `StartupError`. On success, `ref` or else the branch points to the new files."""
    from huggingface_hub import errors

    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        yield (repository := HubRepository(model, options))
        if options.revision != repository.commit:
            _write_ref(ref or options.ref_file(model), repository.commit)
    except StartupError:
        raise
    except errors.GatedRepoError:
        raise StartupError(f"{model} is gated: accept its terms on its Hugging Face page, then {log_in}") from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{model} has no branch, tag or commit {options.revision}: check the revision") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(
            f"{model} is neither a folder nor a model on Hugging Face: check the spelling, "
            f"or if it is private, {log_in}"
        ) from None
    except errors.OfflineModeIsEnabled:
        raise StartupError(f"{model} must be downloaded, but HF_HUB_OFFLINE is set: unset it") from None
    except Exception as error:  # huggingface_hub does not wrap its HTTP library's errors
        reason = " ".join(str(error).split()) or type(error).__name__
        raise StartupError(
            f"{model} is not a folder, and could not be downloaded to {options.cache} ({reason}): "
            "check the name, the network and the free disk space"
        ) from error


def _write_ref(path: Path, commit: str) -> None:
    """Write the ref atomically. huggingface_hub writes it only for files that are fetched by branch name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    temporary.write_text(commit)
    temporary.replace(path)


class HubRepository:
    def __init__(self, model: str, options: "DownloadOptions") -> None:
        from huggingface_hub import HfApi
        from huggingface_hub.hf_api import RepoFile

        self.model, self._options = model, options
        # Pin the commit, in case the branch moves during the download.
        self.commit = str(HfApi().model_info(model, revision=options.revision, token=options.token).sha)
        listing = HfApi().list_repo_tree(model, recursive=True, revision=self.commit, token=options.token)
        files = [entry for entry in listing if isinstance(entry, RepoFile)]
        self.sizes = {file.path: file.size for file in files}
        self.folder = options.repository(model) / "snapshots" / self.commit
        # The cache names a large file by its checksum.
        self._blobs = {
            file.path: options.repository(model) / "blobs" / file.lfs.sha256
            for file in files
            if file.lfs and _SHA256.fullmatch(file.lfs.sha256)
        }

    def fetch(self, name: str, advance: Callable[[int], object] = lambda _: None) -> None:
        from huggingface_hub import hf_hub_download

        options, file_progress = self._options, _FileProgress(advance)
        if (blob := self._blobs.get(name)) and not (blob.exists() or (self.folder / name).exists()):
            resumes = options.resumable or _partial(blob).exists()
            if resumes and self.sizes[name] <= _MAX_HTTP_BYTES:
                self._fetch_blob(name, blob, file_progress)
        hf_hub_download(
            self.model,
            name,
            revision=self.commit,
            token=options.token,
            cache_dir=options.cache,
            tqdm_class=file_progress.bar_class(),
        )
        file_progress.advance_to(self.sizes[name])

    def fetch_large(self, names: Sequence[str]) -> None:
        """Checks the free disk space first, and reports progress."""
        self._check_disk(sum(map(self._missing_bytes, names)))
        total, done, report = sum(self.sizes[name] for name in names), 0, self._options.on_progress

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if report:
                report(done, total)

        with ExitStack() as stack:
            step = advance if report else stack.enter_context(progress(total, f"Downloading {self.model}", BYTES))
            for name in names:
                self.fetch(name, step)

    def _missing_bytes(self, name: str) -> int:
        blob = self._blobs.get(name)
        copies = [self.folder / name, *((blob, _partial(blob)) if blob else ())]
        return max(self.sizes[name] - max(path.stat().st_size if path.exists() else 0 for path in copies), 0)

    def _check_disk(self, needed: int) -> None:
        cache = self._options.cache.absolute()
        free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
        if needed > free:
            raise StartupError(
                f"{self.model} needs {needed / 1e9:.2f} GB of disk, but {cache} has {free / 1e9:.2f} GB free: remove "
                "a model with `octavo rm`, or choose another disk with HF_HOME or --download-dir"
            )

    def _fetch_blob(self, name: str, blob: Path, file_progress: "_FileProgress") -> None:
        """huggingface_hub discards a file that was interrupted. This keeps it, and continues from its end."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        partial, size, token = _partial(blob), self.sizes[name], self._options.token
        url = hf_hub_url(self.model, name, revision=self.commit)
        location, headers = get_hf_file_metadata(url, token=token).location, build_hf_headers(token=token)
        if urlsplit(location).netloc != urlsplit(url).netloc:  # a CDN's address is signed, and must not get the token
            headers.pop("authorization", None)
        blob.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if blob.exists():  # another process finished it during the wait
                return partial.unlink(missing_ok=True)
            if (start := file.seek(0, 2)) < size:
                bar = file_progress.bar_class()
                http_get(location, file, resume_size=start, headers=headers, expected_size=size, tqdm_class=bar)
            file.flush()
            if _sha256(partial) != blob.name:
                partial.unlink()
                raise StartupError(f"{name} of {self.model} was damaged during its download: try again")
            partial.replace(blob)


def _partial(blob: Path) -> Path:
    return blob.with_suffix(".octavo.incomplete")


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


class _FileProgress:
    """Reports one file's progress. huggingface_hub may use several bars for a file, so this follows the furthest."""

    def __init__(self, advance: Callable[[int], object]) -> None:
        self._advance = advance
        self._position = 0

    def advance_to(self, position: int) -> None:
        if position > self._position:
            self._advance(position - self._position)
            self._position = position

    def bar_class(self) -> Any:
        from tqdm import tqdm

        advance_to = self.advance_to

        class HiddenBar(tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": True})

            def update(self, n: int = 1) -> None:
                self.n += n
                advance_to(self.n)

        return HiddenBar
