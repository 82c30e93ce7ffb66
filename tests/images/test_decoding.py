"""Image files as cameras, screenshots and editors save them, and files that must be refused."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from octavo.core.errors import InvalidRequestError
from octavo.media import image as decoding
from octavo.media.image import decode_image
from tests.images.helpers import FERN, MOSS, saved

SMOOTH = FERN.resize((4, 3)).resize((90, 60))


def distance(first, second):
    assert (first.mode, first.size) == ("RGB", second.size)
    return np.abs(np.asarray(first, float) - np.asarray(second.convert("RGB"), float)).mean()


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "P", "L", "LA", "1")),
        *(("JPEG", mode, {"quality": 98}) for mode in ("RGB", "L", "CMYK")),
        ("JPEG", "RGB", {"quality": 98, "progressive": True}),
        ("WEBP", "RGB", {"lossless": True}),
        ("WEBP", "RGBA", {"quality": 98}),
        *((format, "RGB", {"save_all": True, "append_images": [MOSS]}) for format in ("MPO", "GIF", "WEBP", "PNG")),
    ],
)
def test_each_format_and_mode_gives_its_first_frame(format, mode, options):
    source = SMOOTH.convert(mode)
    assert distance(decode_image(saved(source, format, **options)), source) < 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(FERN, format, exif=exif)
    assert distance(decode_image(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file)))) == 0


def test_a_photo_with_damaged_exif_or_an_appended_video_is_still_read():
    assert decode_image(saved(FERN, "JPEG", exif=b"Exif\0\0garbage!")).size == FERN.size
    assert decode_image(saved(FERN, "JPEG", progressive=True) + random.Random(0).randbytes(12 << 20)).size == FERN.size


def test_transparent_pixels_are_white():
    palette = Image.new("P", (2, 2))
    for file in (
        saved(Image.new("RGBA", (2, 2), (9, 9, 9, 0))),
        saved(Image.new("LA", (2, 2))),
        saved(Image.new("RGB", (2, 2)), transparency=(0, 0, 0)),
        saved(palette, transparency=0),
        saved(palette, "GIF", transparency=0),
    ):
        assert decode_image(file).getpixel((0, 0)) == (255, 255, 255)
    assert decode_image(saved(Image.new("RGBA", (2, 2), (255, 0, 0, 128)))).getpixel((0, 0)) == (255, 127, 127)


def test_16_bits_are_scaled_and_not_clipped():
    file = saved(Image.fromarray(np.array([[0, 0x4000, 0xFFFF]], np.uint16)))
    assert np.asarray(decode_image(file))[0, :, 1].tolist() == [0, 0x40, 0xFF]


def claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return saved(FERN)[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(FERN)[33:]


def with_scans(count):
    file = saved(FERN, "JPEG", progressive=True)
    return file[:-2] + file[file.rindex(b"\xff\xda") : -2] * count + file[-2:]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        *((saved(FERN, format), "not a PNG, JPEG, WebP or GIF") for format in ("BMP", "TIFF", "EPS", "ICO")),
        (b"", "not a PNG"),
        (saved(FERN)[:3000], "damaged"),
        (saved(FERN, "JPEG")[:1000], "damaged"),
        (claiming(9000, 9000), "more than 80000000 pixels"),
        (claiming(1 << 20, 1 << 20), "more than 80000000 pixels"),
        (claiming(70_000, 1), "a side of more than 65535"),
        (with_scans(200), "more than 100 scans"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_bad_file_is_refused_with_its_cause(file, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        decode_image(file)


def test_decoding_stops_at_its_time_limit(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_DECODE_SECONDS", -1)
    with pytest.raises(InvalidRequestError, match="to decode"):
        decode_image(saved(FERN))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_with_changed_bytes_is_read_or_refused(format, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1 << 20)
    rng, original, refused = random.Random(0), saved(FERN.resize((12, 8)), format), 0
    for _ in range(200):
        file = bytearray(original)
        for _ in range(3):
            file[rng.randrange(len(file))] = rng.randrange(256)
        try:
            assert decode_image(bytes(file)).mode == "RGB"
        except InvalidRequestError:
            refused += 1
    assert refused
