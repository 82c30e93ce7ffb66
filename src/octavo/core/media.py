"""Images and audio in a prompt. An encoder's output takes the place of their placeholder tokens' embeddings."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray

from octavo.core.batch import Floats


@dataclass(frozen=True, slots=True)
class MediaItem:
    """One input of the encoder: an image, a tile of one, or a window of audio."""

    start: int  # the position of its first placeholder token
    length: int  # how many consecutive placeholders it has
    digest: bytes  # of `data`. All items have the same placeholders, so the caches tell them apart by this
    data: NDArray[Any] = field(compare=False, repr=False)  # pixels or a spectrogram
    grid: tuple[int, int] | None = None  # the rows and columns of its tokens, for a model with M-RoPE
    bidirectional: bool = False  # its tokens see each other both ways, so they must run in one step

    @property
    def end(self) -> int:
        return self.start + self.length


# What replaces an image's marker in a prompt: texts, and tiles whose `start` is still 0.
ProcessedImage = tuple[str | MediaItem, ...]


class MediaEncoder(Protocol):
    cache_bytes: int  # of recent outputs that are worth keeping

    def encode(self, data: NDArray[Any], /) -> Generator[None, None, Floats]:
        """Returns a row for each placeholder. It yields often, so that steps can run in between.

        Only the latest call may be continued. It may raise `DeviceMemoryError`.
        """

    def close(self) -> None: ...
