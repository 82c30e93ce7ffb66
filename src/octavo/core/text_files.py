"""Opens a user's text file, however an editor saved it."""

import codecs
import io
from typing import TextIO

from octavo.core.errors import StartupError


def open_text(path: str) -> TextIO:
    """Any line ending reads as a newline, and a byte that is not UTF-8 as half of a surrogate pair."""
    try:
        file = open(path, "rb")  # noqa: SIM115 (the wrapper closes it)
        start = file.peek(2)[:2]
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}): check the path") from None
    if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return io.TextIOWrapper(file, "utf-16", errors="replace")
    if start.count(0) == 1:
        return io.TextIOWrapper(file, "utf-16-le" if start[0] else "utf-16-be", errors="replace")
    return io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape")
