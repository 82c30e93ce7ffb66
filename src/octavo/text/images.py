"""Puts images into a prompt.

While a chat is rearranged and rendered, each image is a reference: a piece of text with a secret and the image's index.
The template gets image parts in their place, and writes its marker for each. The markers then become references again,
and at last those become the model's own text and placeholder tokens.
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from octavo.core.errors import InvalidRequestError, StartupError
from octavo.core.media import MediaItem, ProcessedImage
from octavo.text.tokenizer import Tokenizer

_SECRET = f"i{secrets.token_hex(16)}"
IMAGE_REFERENCE = re.compile(rf"{_SECRET}(\d+)i")


def image_reference(index: int) -> str:
    return f"{_SECRET}{index}i"


class PlacedImage(NamedTuple):
    """An image's tokens in a prompt, with the text around its tiles."""

    start: int
    end: int
    tiles: tuple[MediaItem, ...]

    def moved(self, distance: int) -> "PlacedImage":
        tiles = tuple(replace(tile, start=tile.start + distance) for tile in self.tiles)
        return PlacedImage(self.start + distance, self.end + distance, tiles)


class ImageTokens:
    """A model's tokens for images. A tile is tokenized as one placeholder, which `expand` then repeats."""

    def __init__(self, tokenizer: Tokenizer, marker: str, placeholder_id: int) -> None:
        self.marker, self.placeholder_id = marker, placeholder_id
        self._tokenizer = tokenizer
        self._placeholder = tokenizer.backend.id_to_token(placeholder_id) or ""
        if self._placeholder not in tokenizer.added_vocab:
            raise StartupError(
                f"the model's image token, {placeholder_id}, is not an added token of the tokenizer: use the model's "
                "own tokenizer, or add --language-model-only"
            )
        self.reserved = {self._placeholder, *(token for token in tokenizer.added_vocab if token in marker)}

    def with_references(self, text: str, indices: Sequence[int]) -> str | None:
        """Replace the markers. None unless there is one for each index."""
        first, *others = text.split(self.marker)
        if len(others) != len(indices):
            return None
        return first + "".join(image_reference(index) + after for index, after in zip(indices, others, strict=True))

    def with_markers(self, text: str) -> str:
        return IMAGE_REFERENCE.sub(lambda _: self.marker, text)

    def with_tiles(self, text: str, images: Sequence[ProcessedImage]) -> str:
        return IMAGE_REFERENCE.sub(lambda match: self._text_of(images[int(match[1])]), text)

    def insert_tiles(self, ids: Sequence[int], images: Sequence[ProcessedImage]) -> list[int]:
        """As `with_tiles`, for token ids. They may have markers, or all the placeholders that a processor gives."""
        lengths = [tile.length for image in images for tile in _tiles(image)]
        if ids.count(self.placeholder_id) == sum(lengths):
            result, done = list[int](), 0
            for length in lengths:
                at = ids.index(self.placeholder_id, done)
                if list(ids[at : at + length]) != [self.placeholder_id] * length:
                    raise self.mismatch(len(images))
                result += ids[done : at + 1]
                done = at + length
            return [*result, *ids[done:]]
        marker, result, done = self._encode(self.marker), [], 0
        starts = [at for at, id in enumerate(ids) if id == marker[0] and list(ids[at : at + len(marker)]) == marker]
        if len(starts) != len(images):
            raise self.mismatch(len(images))
        for at, image in zip(starts, images, strict=True):
            result += [*ids[done:at], *self._encode(self._text_of(image))]
            done = at + len(marker)
        return [*result, *ids[done:]]

    def expand(self, ids: Sequence[int], images: Sequence[ProcessedImage]) -> tuple[list[int], list[PlacedImage]]:
        """`images` are in the order of the prompt."""
        if ids.count(self.placeholder_id) != sum(len(_tiles(image)) for image in images):
            raise self.mismatch(len(images))
        expanded, placed, done = list[int](), [], 0
        for image in images:
            tiles = []
            for tile in _tiles(image):
                at = ids.index(self.placeholder_id, done)
                expanded += ids[done:at]
                tiles.append(replace(tile, start=len(expanded)))
                expanded += [self.placeholder_id] * tile.length
                done = at + 1
            texts = self._text_of(image).split(self._placeholder)
            before, after = len(self._encode(texts[0])), len(self._encode(texts[-1]))
            placed.append(PlacedImage(max(tiles[0].start - before, 0), tiles[-1].end + after, tuple(tiles)))
        return [*expanded, *ids[done:]], placed

    def mismatch(self, num_images: int) -> InvalidRequestError:
        return InvalidRequestError(
            f"the prompt must have {self.marker} once for each image, and there are {num_images}: check it", "prompt"
        )

    def _text_of(self, image: ProcessedImage) -> str:
        return "".join(part if isinstance(part, str) else self._placeholder for part in image)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def in_prompt_order(text: str, images: Sequence[ProcessedImage]) -> list[ProcessedImage]:
    return [images[int(index)] for index in IMAGE_REFERENCE.findall(text)]


def count_repeats(images: Sequence[ProcessedImage]) -> int:
    """How many tokens `ImageTokens.expand` adds."""
    return sum(tile.length - 1 for image in images for tile in _tiles(image))


def expand_position(position: int, images: Sequence[PlacedImage]) -> int:
    """Where a position is after `ImageTokens.expand`."""
    for tile in (tile for image in images for tile in image.tiles):
        position += tile.length - 1 if tile.start < position else 0
    return position


def _tiles(image: ProcessedImage) -> list[MediaItem]:
    return [part for part in image if isinstance(part, MediaItem)]
