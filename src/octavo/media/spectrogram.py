"""Whisper's log-mel spectrogram of a whole recording, and where in it someone may be speaking."""

import math
from collections.abc import Iterable
from functools import cache
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from octavo.core.batch import Floats
from octavo.media.audio import SAMPLE_RATE
from octavo.media.temporary import TemporarySpace

FRAME_RATE = 100

_HOP, _FFT_SIZE = SAMPLE_RATE // FRAME_RATE, 400
_HANN = np.hanning(_FFT_SIZE + 1)[:-1].astype(np.float32)
_MIN_POWER = 1e-10
_DYNAMIC_RANGE = 8  # in powers of ten, below the recording's maximum
_BYTES_IN_MEMORY = 2 << 20

# For `voice_activity`. It looks only below about 4 kHz, since codecs make even steady hiss flicker above that.
_BANDS, _SPEECH_BANDS = 8, 6
_SMOOTHING_FRAMES, _ENVELOPE_BINS = 11, 13
_DECIBELS = 40  # in one unit of the scaled spectrogram
# White, pink and brown noise stay below these, and speech that is no louder than such noise exceeds them.
_MIN_PEAK_DECIBELS, _MIN_RIPPLE_DECIBELS = 6.5, 2.4


class Spectrogram:
    """Kept in a temporary file. Each value depends on the recording's maximum, so `compute` must see all of it."""

    def __init__(self, mel_bins: int, window_frames: int) -> None:
        self.seconds = 0.0
        self.frames = 0  # without padding
        self._mel_bins, self._window_frames = mel_bins, window_frames
        self._file, self._space = SpooledTemporaryFile(_BYTES_IN_MEMORY), TemporarySpace()  # noqa: SIM115
        self._maximum = math.log10(_MIN_POWER)

    @property
    def silence(self) -> float:
        """The lowest value that a window can hold."""
        return (max(self._maximum - _DYNAMIC_RANGE, math.log10(_MIN_POWER)) + 4) / 4

    def compute(self, blocks: Iterable[Floats]) -> None:
        """As in Transformers, both ends are reflected, and a short recording is first padded to a window."""
        pending, samples, margin, started = np.zeros(0, np.float32), 0, _FFT_SIZE // 2, False
        for block in blocks:
            pending, samples = np.concatenate([pending, block]), samples + len(block)
            if len(pending) > _FFT_SIZE:
                pending, started = self._write(pending if started else np.pad(pending, (margin, 0), "reflect")), True
        pending = np.pad(pending, (0, max(self._window_frames * _HOP - samples, 0)))
        self._write(np.pad(pending, (0 if started else margin, margin), "reflect")[:-_HOP])
        self.seconds, self.frames = samples / SAMPLE_RATE, samples // _HOP

    def window(self, start: int) -> Floats:
        """[frames, mel bins] from this frame on, scaled as the model takes them. Past the end, they are zeros."""
        out, row_bytes = np.zeros((self._window_frames, self._mel_bins), np.float32), 4 * self._mel_bins
        self._file.seek(start * row_bytes)
        stored = np.frombuffer(self._file.read(out.nbytes), np.float32).reshape(-1, self._mel_bins)
        out[: len(stored)] = (np.maximum(stored, np.float32(self._maximum - _DYNAMIC_RANGE)) + 4) / 4
        return out

    def close(self) -> None:
        self._space.release()
        self._file.close()

    def _write(self, samples: Floats) -> Floats:
        """Store every frame that is complete, and return the samples that later ones need."""
        if len(samples) < _FFT_SIZE:
            return samples
        spectrum = np.fft.rfft(sliding_window_view(samples, _FFT_SIZE)[::_HOP] * _HANN)
        power = (np.square(spectrum.real) + np.square(spectrum.imag)).astype(np.float32, copy=False)
        logs = np.log10(np.maximum(power @ _mel_filters(self._mel_bins), np.float32(_MIN_POWER)))
        self._maximum = max(self._maximum, float(logs.max()))
        self._space.reserve(logs.nbytes)
        with self._space.writing():
            self._file.write(logs.data)
        return samples[len(logs) * _HOP :]


@cache
def _mel_filters(count: int) -> Floats:
    """[frequencies, count]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mel)."""
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(SAMPLE_RATE / 2 / 1000) / step, count + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    left, middle, right = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE)[:, None]
    triangles = np.minimum((hertz - left) / (middle - left), (right - hertz) / (right - middle)).clip(0)
    return np.array(triangles * 2 / (right - left), np.float32)


def voice_activity(frames: Floats) -> NDArray[np.bool_]:
    """For each frame, whether it may be speech, which differs from silence and noise in two ways.

    Its level rises and falls with each syllable, unlike that of hum or hiss. And its spectrum ripples with harmonics
    and formants, unlike that of a click or a gust.
    """
    size = frames.shape[1] // _BANDS
    smooth = _around(np.add, frames[:, : _SPEECH_BANDS * size], _SMOOTHING_FRAMES) * (_DECIBELS / _SMOOTHING_FRAMES)
    levels = smooth.reshape(len(frames), _SPEECH_BANDS, size).mean(2)
    # The morphological opening: what is left of the levels once every peak of under a second is cut off.
    background = _around(np.maximum, _around(np.minimum, levels, FRAME_RATE + 1), FRAME_RATE + 1)
    ripple = smooth.T - _around(np.add, smooth.T, _ENVELOPE_BINS) / _ENVELOPE_BINS
    ripples = np.square(ripple[_ENVELOPE_BINS // 2 : -(_ENVELOPE_BINS // 2)]).mean(0) > _MIN_RIPPLE_DECIBELS**2
    return np.array((levels - background > _MIN_PEAK_DECIBELS).any(1) & _around(np.maximum, ripples, FRAME_RATE + 1))


def _around(operation: np.ufunc, values: NDArray[Any], width: int) -> NDArray[Any]:
    """Reduces the `width` rows that are centered on each row."""
    padded = np.pad(values, [(width // 2, width // 2), *[(0, 0)] * (values.ndim - 1)], "symmetric")
    out = padded[: len(values)].copy("K")
    for offset in range(1, width):
        operation(out, padded[offset : offset + len(values)], out=out)
    return out
