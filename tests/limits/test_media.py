"""The limits on forms, images and audio, at their values and just past them."""

import asyncio
import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from octavo.config.settings import EngineSettings
from octavo.core.errors import EngineError, InvalidRequestError
from octavo.media import image_loader, temporary
from octavo.media.audio import decode_audio
from octavo.media.image import decode_image
from octavo.models.encoder import Tile
from tests.audio.recordings import silence, wav
from tests.fuzz.uploads import read_upload


def png(width, height):
    Image.new("1", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def upload(fields, size=1):
    field = '--x\r\nContent-Disposition: form-data; name="a"\r\n\r\n' + "a" * size + "\r\n"
    file = '--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nRIFF\r\n--x--\r\n'
    read_upload(f"multipart/form-data; boundary=x\n{field * fields}{file}".encode(), None)


@pytest.mark.parametrize(
    ("within", "past", "cause"),
    [((65_535, 1), (65_536, 1), "a side"), ((6400, 3240), (10_000, 8001), "80000000 pixels")],
    ids=["side", "ten screenshots"],
)
def test_an_images_size(within, past, cause):
    assert decode_image(png(*within)).size == within
    with pytest.raises(InvalidRequestError, match=cause):
        decode_image(png(*past))


def test_the_resized_pixels_of_a_request(monkeypatch):
    monkeypatch.setattr(image_loader, "MAX_REQUEST_BYTES", 100 * 48)
    encoder = SimpleNamespace(process=lambda image: [Tile(np.asarray(image), 1)])
    loader = image_loader.ImageLoader(encoder, EngineSettings(model="m"))
    assert len(asyncio.run(loader.load([png(4, 4)] * 100, ""))) == 100
    with pytest.raises(InvalidRequestError, match="send fewer"):
        asyncio.run(loader.load([png(4, 4)] * 101, ""))


@pytest.mark.parametrize(("within", "past"), [(1000, 999), (768_000, 768_001)])
def test_the_sample_rate(within, past):
    assert list(decode_audio(io.BytesIO(wav(silence(0.5), rate=within)), 60))
    with pytest.raises(InvalidRequestError, match=f"{past} Hz"):
        list(decode_audio(io.BytesIO(wav(silence(0.5), rate=past)), 60))


def test_a_recordings_length():
    assert sum(map(len, decode_audio(io.BytesIO(wav(silence(600))), 600))) == 600 * 16_000
    with pytest.raises(InvalidRequestError, match="longer than 600 s"):
        list(decode_audio(io.BytesIO(wav(silence(600.001))), 600))


@pytest.mark.parametrize(("within", "past"), [((32,), (33,)), ((1, 65_536), (1, 65_537))], ids=["count", "size"])
def test_a_forms_fields(within, past):
    upload(*within)
    with pytest.raises(InvalidRequestError, match="the form is not valid"):
        upload(*past)


def test_temporary_files_have_room_again_when_one_is_released():
    other = temporary.TemporarySpace()
    other.reserve(temporary.MAX_TEMPORARY_BYTES - 50)
    try:
        with pytest.raises(EngineError, match="try again"):
            upload(0)
    finally:
        other.release()
    upload(0)
