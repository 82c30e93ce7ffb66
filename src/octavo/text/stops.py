"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Releases text as soon as it cannot be the start of a stop string.

    The string that is completed first wins, and of those that end together the longest, so the outcome does not
    depend on where the text was cut into pieces.
    """

    __slots__ = ("_held", "_keep_match", "_stops", "match")

    def __init__(self, stops: Sequence[str], keep_match: bool) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""
        self.match: str | None = None

    def push(self, piece: str, armed: bool = True) -> str:
        """The text that may now be shown. A stop string that ends in a piece that is not `armed` is plain text."""
        seen = len(self._held)
        text = self._held + piece
        matches = []
        safe = len(text)
        for stop in self._stops:
            if stop[0] not in text:
                continue
            if armed and (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0:
                matches.append((start + len(stop), start, stop))
            safe = min(safe, start_of_partial(text, stop))
        if matches:
            end, start, self.match = min(matches)
            self._held = ""
            return text[: end if self._keep_match else start]
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest unfinished `stop` at the end of `text` begins; the end of `text` if there is none."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
