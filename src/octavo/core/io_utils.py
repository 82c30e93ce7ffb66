"""Opens users' text files, and shows progress bars and sizes."""

import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from octavo.core.errors import StartupError

BYTES = "B"

_LOG_FORMAT = "{desc}: {percentage:.0f}% ({n_fmt}/{total_fmt}{unit}, {elapsed_s:.1f} s)"
_LOG_INTERVAL = 5.0  # seconds


def open_text(path: str) -> TextIO:
    """Open a UTF-8 or UTF-16 file. Invalid UTF-8 is read as lone surrogates, so that a caller can name the line."""
    try:
        file = open(path, "rb")  # noqa: SIM115 (the wrapper closes it)
        encoding = json.detect_encoding(file.peek(4))
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}): check the path") from None
    return io.TextIOWrapper(file, encoding, errors="surrogateescape" if "utf-8" in encoding else "replace")


@contextmanager
def progress(total: int, label: str, unit: str) -> Iterator[Callable[[int], object]]:
    """Show a progress bar on standard error, and yield the function that advances it."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # tqdm's monitor thread would outlive the bar

    style: dict[str, Any] = {"dynamic_ncols": True}
    if not sys.stderr.isatty():
        style = {"file": _LogLines(), "position": 0, "bar_format": _LOG_FORMAT, "mininterval": _LOG_INTERVAL}
    suffix = unit if unit == BYTES else f" {unit}"  # 21MB, but 21 tensors
    with Bar(total=total, desc=label, unit=suffix, unit_scale=unit == BYTES, miniters=1, **style) as bar:
        yield bar.update


class _LogLines(io.TextIOBase):
    """Prints each redraw of a bar as a whole line, because log collectors wait for the newline."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


def format_size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{max(size, 0) / 1e6:.1f} MB"
