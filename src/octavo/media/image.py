"""Decodes an image file to upright RGB pixels, with limits on its size and on the time that it takes.

The message of each `InvalidRequestError` continues a sentence that begins with "image 2" or the like.
"""

import io
import time
from contextlib import suppress

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base

from octavo.core.cancellation import check_cancelled
from octavo.core.errors import InvalidRequestError

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # resizing takes memory in proportion to the longer side
MAX_DECODE_SECONDS = 10.0  # of CPU time

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # a phone's MPO opens as a JPEG. Pillow's other decoders are never used
_MAX_PROGRESSIVE_SCANS = 100  # each may be a few bytes long, and yet passes over all the pixels
_START_OF_SCAN = b"\xff\xda"
_BLOCK_BYTES = 4096  # that a decoder gets between two checks of the time
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(data: bytes) -> Image.Image:
    """Of an animation, the first frame."""
    try:
        image = Image.open(_TimedFile(data), formats=_FORMATS)
        _check_pixels(image)
        if image.info.get("progressive") and _count_scans(data) > _MAX_PROGRESSIVE_SCANS:
            raise InvalidRequestError(f"is a JPEG with more than {_MAX_PROGRESSIVE_SCANS} scans: save it again")
        image.decodermaxblock = _BLOCK_BYTES
        image.load()
        return to_rgb(_upright(image))
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError("is not a PNG, JPEG, WebP or GIF file: convert it to one of those") from None
    except Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except Exception as error:  # decoders raise many types
        raise InvalidRequestError(f"is damaged ({str(error)[:100]!a}): send the whole file, or save it again") from None


def to_rgb(image: Image.Image) -> Image.Image:
    """Transparent pixels are shown on white, as in vLLM."""
    _check_pixels(image)
    if image.mode.startswith("I;16"):  # `convert` would clip the values instead of scaling them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba, background = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    background.paste(rgba, mask=rgba)
    return background


def _upright(image: Image.Image) -> Image.Image:
    orientation = None
    with suppress(Exception):  # viewers show a photo whose EXIF data is damaged
        orientation = _UPRIGHT.get(image.getexif().get(Base.Orientation, 1))
    return image if orientation is None else image.transpose(orientation)


def _count_scans(data: bytes) -> int:
    """With an allowance for metadata and for the video that a phone appends, which hold the marker by chance."""
    return data.count(_START_OF_SCAN) - len(data) // (1 << 15)


def _check_pixels(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise _too_many_pixels()
    if max(image.size) > MAX_SIDE:
        raise InvalidRequestError(f"has a side of more than {MAX_SIDE} pixels: scale it down")
    if not image.width * image.height:
        raise InvalidRequestError("has no pixels: send another")


def _too_many_pixels() -> InvalidRequestError:
    return InvalidRequestError(f"has more than {MAX_PIXELS} pixels: scale it down")


class _TimedFile(io.BytesIO):
    """A decoder cannot be interrupted, except when it reads."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._deadline = time.thread_time() + MAX_DECODE_SECONDS

    def read(self, size: int | None = -1, /) -> bytes:
        check_cancelled()
        if time.thread_time() > self._deadline:
            raise InvalidRequestError(f"takes more than {MAX_DECODE_SECONDS:g} s to decode: save it again, or smaller")
        return super().read(size)
