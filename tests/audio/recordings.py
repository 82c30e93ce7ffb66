"""Speech from espeak-ng, and audio files from PyAV."""

import io
import re
import subprocess
import wave
from functools import cache

import av
import numpy as np

RATE = 16_000
SENTENCE = "The weather is very nice today, and we are going to the park."
STORY = (
    "Good morning, everyone. Today we will talk about the history of the city. It was founded many years ago, near a "
    "large river. The first people built small houses and worked in the fields. Later they opened a market, and the "
    "town began to grow. A railway station was added in the last century. Many families came from other countries to "
    "find work. They brought their music, their food and their languages. Now the city has three universities and a "
    "famous museum. Next week we will visit the old library together. Please remember to bring your books. Thank you "
    "very much for listening, and have a good day."
)
# By extension: FFmpeg's container and codec, and a sample rate and channels that are usual for it.
FORMATS = {
    "wav": ("wav", "pcm_s24le", 44_100, "stereo"),
    "mp3": ("mp3", "libmp3lame", 44_100, "stereo"),
    "m4a": ("ipod", "aac", 44_100, "mono"),
    "ogg": ("ogg", "libopus", 48_000, "mono"),
    "flac": ("flac", "flac", 8_000, "mono"),
    "webm": ("webm", "libopus", 48_000, "stereo"),
}


@cache
def speech(text, voice="en-us"):
    """16-bit samples at `RATE`."""
    spoken = subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text], capture_output=True, check=True)
    resampler = av.AudioResampler("s16", "mono", RATE)
    with av.open(io.BytesIO(spoken.stdout)) as container:
        frames = [out for frame in (*container.decode(audio=0), None) for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.int16)


def noise(seconds, level=1000, slope=0.0, seed=0):
    """White, or with a `slope` of 1 pink, and with 2 brown."""
    spectrum = np.fft.rfft(np.random.default_rng(seed).standard_normal(int(seconds * RATE)))
    samples = np.fft.irfft(spectrum * np.fft.rfftfreq(int(seconds * RATE), 1 / RATE).clip(20) ** (-slope / 2))
    return (samples * level / samples.std()).astype(np.int16)


def syllables(seconds, pitch=130):
    """A buzz that comes and goes, which passes for speech until a model hears it."""
    times = np.arange(int(seconds * RATE)) / RATE
    return (8000 * (times * pitch % 1 - 0.5) * (times % 0.5 < 0.3)).astype(np.int16)


def wav(*parts, rate=RATE):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.concatenate(parts).astype("<i2").tobytes())
    return file.getvalue()


def encoded(samples, container, codec, rate, layout):
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
    frame.sample_rate, frame.pts = RATE, 0
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def words_of(text):
    return re.findall(r"[\w']+", text.lower())
