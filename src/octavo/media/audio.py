"""Decodes an audio file with PyAV, a second at a time, so that memory does not grow with its length."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from os import SEEK_CUR
from typing import IO, TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from octavo.core.batch import Floats
from octavo.core.cancellation import check_cancelled
from octavo.core.errors import InvalidRequestError, StartupError, install_hint

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

SAMPLE_RATE = 16_000

_FORMATS = "wav, mp3, m4a, mp4, ogg, flac or webm"
# FFmpeg's names for those. Many of its other formats, such as playlists, name further files or URLs to open.
_DEMUXERS = "wav,mp3,mov,ogg,flac,matroska"
_RATES = range(1000, 768_001)
# Recordings often start or end inside a packet, so a little damage is skipped, as players do.
_MAX_DAMAGED_PACKETS, _MAX_DAMAGED_SHARE = 2, 0.1


def require_pyav() -> None:
    if find_spec("av") is None:
        raise StartupError(f"speech to text needs the audio extra: {install_hint('audio')}")


def decode_audio(file: IO[bytes], max_seconds: float) -> Iterator[Floats]:
    """Blocks of mono samples at `SAMPLE_RATE`, from the file's first audio stream."""
    import av

    total = 0
    try:
        with _open(file) as container:
            for frame in _resample(_decode(container)):
                if (total := total + frame.samples) > max_seconds * SAMPLE_RATE:
                    raise _invalid(f"is longer than {max_seconds:g} s: split it, or raise --max-audio-seconds")
                yield frame.to_ndarray()[0] * np.float32(2**-15)
    except av.FFmpegError as error:
        raise _invalid(f"cannot be decoded ({error.strerror}): export it again, in mono or stereo") from None
    if not total:
        raise _invalid("holds no sound: it may be empty or cut short, so export it again")


class _Upload:
    """A cancelled request closes its file while a thread may be decoding it, and PyAV would print the exceptions."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        with suppress(ValueError):
            return self._file.read(size)
        return b""

    def seek(self, offset: int, whence: int) -> int:
        with suppress(ValueError):
            return self._file.seek(offset, whence)
        return -1

    def tell(self) -> int:
        return self.seek(0, SEEK_CUR)


def _open(file: IO[bytes]) -> "InputContainer":
    import av

    def refuse(*_: object) -> NoReturn:
        raise _invalid(f"refers to another file: send the audio itself, as {_FORMATS}")

    options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none", "codec_whitelist": _audio_decoders()}
    # Before version 19, which has no such argument, PyAV fails on tags that are not UTF-8.
    tags: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        return cast("InputContainer", av.open(_Upload(file), "r", options=options, io_open=refuse, **tags))
    except (av.FFmpegError, OSError):  # a damaged header can make FFmpeg seek to an impossible offset
        raise _invalid(f"is not in a supported format, or its header is damaged: send {_FORMATS}") from None


@cache
def _audio_decoders() -> str:
    """FFmpeg would otherwise decode a picture of any size to describe a video stream or a cover."""
    import av

    def decodes_audio(name: str) -> bool:
        try:
            return av.Codec(name, "r").type == "audio"
        except ValueError:  # it only encodes
            return False

    return ",".join(filter(decodes_audio, av.codecs_available))


def _decode(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    if not container.streams.audio:
        raise _invalid("has no audio stream: send a recording with sound")
    packets = damaged = 0
    for packets, packet in enumerate(container.demux(container.streams.audio[0]), 1):  # noqa: B007
        check_cancelled()
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            damaged += 1
    if damaged > max(_MAX_DAMAGED_PACKETS, _MAX_DAMAGED_SHARE * packets):
        raise _invalid(f"is damaged ({damaged} of its {packets} packets cannot be decoded): export it again")


def _resample(frames: Iterator["AudioFrame"]) -> Iterator["AudioFrame"]:
    """To 16 bits, as Whisper's training data was. The format can change where two recordings were joined."""
    import av

    for (rate, *_), run in groupby(frames, lambda frame: (frame.sample_rate, frame.format.name, frame.layout.name)):
        if rate not in _RATES:
            raise _invalid(f"has a sample rate of {rate} Hz: it must be from {_RATES[0]} to {_RATES[-1]}")
        fifo, resampler = av.AudioFifo(), av.AudioResampler("s16", "mono", SAMPLE_RATE)
        for frame in run:
            frame.pts = None  # which the FIFO would check for gaps
            fifo.write(frame)
            if fifo.samples >= rate:  # a call for each small frame would cost more than the resampling
                yield from resampler.resample(fifo.read())
        if fifo.samples:
            yield from resampler.resample(fifo.read())
        yield from resampler.resample(None)


def _invalid(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"the audio file {problem}", "file")
