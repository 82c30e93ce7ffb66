"""Forms, images and audio files are read, or refused with a message."""

import asyncio
import io

import numpy as np
from PIL import Image
from starlette.requests import Request

from octavo.media.audio import decode_audio
from octavo.media.image import decode_image
from octavo.server.forms import read_form
from tests.audio import recordings
from tests.fuzz.target import Target, encoded

_FORM = (
    "multipart/form-data; charset=utf-8; boundary=edge\n"
    '--edge\r\nContent-Disposition: form-data; name="model"\r\n\r\nwhisper\r\n'
    '--edge\r\nContent-Disposition: form-data; name="file"; filename="é.wav"\r\nContent-Type: audio/wav\r\n\r\n'
    "RIFF\r\n--ed\r\n--edge--\r\n"
)


def read_upload(data, folder):
    """The first line is the content type, and the rest is the body."""
    content_type, _, body = data.partition(b"\n")
    starts = iter(range(0, len(body) + 7, 7))

    async def receive():
        start = next(starts)
        return {"type": "http.request", "body": body[start : start + 7], "more_body": start < len(body)}

    async def read():
        request = Request({"type": "http", "headers": [(b"content-type", content_type)]}, receive)
        async with read_form(None, request, 1 << 20, "send less") as (form, file):
            assert await file.read() in body
            for name, value in form.multi_items():
                (name + (value if isinstance(value, str) else value.filename)).encode()  # it can be logged and sent

    asyncio.run(read())


def read_image(data, folder):
    image = decode_image(data)
    assert image.mode == "RGB" and min(image.size) > 0


def _images(folder):
    picture, exif = (
        Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)),
        Image.Exif(),
    )
    exif[0x0112] = 6  # turned by a quarter

    def saved_as(format, mode, **options):
        picture.convert(mode).save(file := io.BytesIO(), format, **options)
        return file.getvalue()

    return [
        saved_as("PNG", "P", transparency=0),
        saved_as("PNG", "RGBA", exif=exif),
        saved_as("JPEG", "RGB", exif=exif, progressive=True),
        saved_as("JPEG", "CMYK"),
        saved_as("WEBP", "RGBA", exif=exif),
        saved_as("GIF", "P", save_all=True, append_images=[picture.rotate(180)]),
    ]


def read_audio(data, folder):
    for block in decode_audio(io.BytesIO(data), 10):
        assert block.ndim == 1 and (np.abs(block) <= 1).all()


def _recordings(folder):
    return [recordings.encoded(recordings.syllables(0.02), *each) for each in recordings.FORMATS.values()]


TARGETS = {
    "form": Target(read_upload, encoded(_FORM)),
    "image": Target(read_image, _images),
    "audio": Target(read_audio, _recordings),
}
