"""From a file to a spectrogram, and the rules and the alignment that work on tokens, against Transformers."""

import io
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor, WhisperTimeStampLogitsProcessor
from transformers.models.whisper import generation_whisper

from octavo.core.errors import EngineError, InvalidRequestError
from octavo.core.request import TranscriptRules
from octavo.engine.alignment import align
from octavo.media import temporary
from octavo.media.audio import decode_audio
from octavo.media.spectrogram import Spectrogram, voice_activity
from octavo.sampling.transcript import allowed_tokens
from tests.audio.recordings import FORMATS, RATE, SENTENCE, encoded, noise, silence, speech, wav
from tests.deploy.helpers import needs

TONE = (8000 * np.sin(np.arange(2 * RATE) * 2 * np.pi * 440 / RATE)).astype(np.int16)


def decoded(data, max_seconds=1000):
    return np.concatenate(list(decode_audio(io.BytesIO(data), max_seconds)))


def spectrogram_of(data, mel_bins=80):
    spectrogram = Spectrogram(mel_bins, 3000)
    spectrogram.compute(decode_audio(io.BytesIO(data), 1000))
    return spectrogram


def activity_of(data):
    spectrogram = spectrogram_of(data)
    activity = voice_activity(spectrogram.window(0)[: spectrogram.frames])
    spectrogram.close()
    return activity


@pytest.mark.parametrize("extension", FORMATS)
def test_each_format_keeps_the_pitch_and_the_length(extension):
    samples = decoded(encoded(TONE, *FORMATS[extension]))
    assert len(samples) == pytest.approx(len(TONE), abs=800)
    assert np.abs(np.fft.rfft(samples[4000 : 4000 + RATE])).argmax() == 440


def test_recordings_that_were_joined_or_cut_short_are_read():
    first, second = encoded(TONE, *FORMATS["mp3"]), encoded(TONE, "mp3", "libmp3lame", 22_050, "mono")
    assert len(decoded(first + second)) == pytest.approx(2 * len(TONE), rel=0.1)
    for extension in ("wav", "mp3", "webm"):
        data = encoded(TONE, *FORMATS[extension])
        assert len(decoded(data[: len(data) * 3 // 4 + 1])) == pytest.approx(len(TONE) * 3 / 4, rel=0.2)


def test_a_playlist_does_not_open_the_file_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "own.mp3").write_bytes(encoded(TONE, *FORMATS["mp3"]))
    monkeypatch.chdir(tmp_path)
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{tmp_path}/own.mp3\n#EXT-X-ENDLIST\n"
    for playlist in ("ffconcat version 1.0\nfile own.mp3\n", hls):
        with pytest.raises(InvalidRequestError, match="not in a supported format"):
            decoded(playlist.encode())


def test_tags_that_are_not_utf8_are_ignored():
    data = encoded(TONE, *FORMATS["wav"])
    assert b"Lavf" in data  # the name of the program that wrote it
    assert np.array_equal(decoded(data.replace(b"Lavf", b"\xe9\xff\xfe\xe8")), decoded(data))


def test_bad_files_are_refused_with_the_cause():
    for data, cause in (
        (b"", "not in a supported format"),
        (encoded(TONE, "aiff", "pcm_s16be", RATE, "mono"), "not in a supported format"),
        (encoded(TONE, *FORMATS["m4a"])[:2000], "header is damaged"),
        (wav(silence(0)), "holds no sound"),
        (wav(TONE[:5], rate=2), "sample rate of 2 Hz"),
        (wav(silence(4)), "longer than 3 s"),
    ):
        with pytest.raises(InvalidRequestError, match=cause):
            decoded(data, max_seconds=3)


@pytest.mark.parametrize("extension", FORMATS)
def test_a_damaged_file_is_read_or_refused(extension):
    whole, random = encoded(TONE[:4000], *FORMATS[extension]), np.random.default_rng(0)
    for _ in range(60):
        data = np.frombuffer(whole, np.uint8).copy()
        data[(len(data) ** random.random(4)).astype(int) - 1] = random.integers(256, size=4)
        try:
            assert np.abs(decoded(data.tobytes())).max() <= 1
        except InvalidRequestError as error:
            assert error.param == "file"


@pytest.mark.parametrize(("samples", "mel_bins"), [(100, 80), (50_001, 128), (480_000, 80), (700_077, 80)])
def test_the_spectrogram_is_transformers(samples, mel_bins):
    sound = noise(44, slope=2)[:samples] * np.linspace(0, 1, samples) ** 8  # its maximum is in the last window
    options = {"truncation": False, "padding": "longest"} if samples > 480_000 else {}
    extractor = WhisperFeatureExtractor(mel_bins)
    expected = extractor(sound.astype(np.int16) / 32768, sampling_rate=RATE, **options).input_features[0].T
    spectrogram = spectrogram_of(wav(sound), mel_bins)
    got = np.concatenate([spectrogram.window(start) for start in (0, 3000)])
    spectrogram.close()
    np.testing.assert_allclose(got[: len(expected)], expected, atol=2e-3)
    assert not got[len(expected) :].any()


def test_a_long_recording_takes_no_more_memory_and_gives_back_its_disk(monkeypatch):
    data = wav(silence(300))  # whose samples or spectrogram would take 10 MB or more
    tracemalloc.start()
    spectrogram = spectrogram_of(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (spectrogram.frames, peak < 6e6) == (30_000, True)
    monkeypatch.setattr(temporary, "MAX_TEMPORARY_BYTES", 5_000_000)
    with pytest.raises(EngineError, match="all their disk"):
        activity_of(wav(TONE))
    spectrogram.close()
    activity_of(wav(TONE))


@pytest.mark.parametrize("slope", [0, 1, 2])
def test_noise_is_not_speech(slope):
    hiss = noise(20, slope=slope)
    seconds = np.arange(len(hiss)) / RATE
    hum = 3000 * np.sign(np.sin(seconds * 2 * np.pi * 100))
    for sound in (hiss, hiss * (seconds % 2 < 0.3), hiss * (seconds % 0.7 < 0.01), hiss * np.sin(seconds), hiss + hum):
        assert not activity_of(wav(sound)).any()
    assert not activity_of(encoded(hiss[: 5 * RATE], *FORMATS["ogg"])).any()


@needs("espeak-ng")
@pytest.mark.parametrize("voice", ["en-us", "en-us+f3", "en-us+whisper"])
def test_quiet_and_noisy_speech_is_speech(voice):
    spoken = speech(SENTENCE, voice)
    for sound in (spoken // 100, spoken // 4 + noise(10, spoken.std() / 8, slope=1)[: len(spoken)]):
        assert activity_of(wav(sound)).mean() > 0.2


def test_the_timestamp_rules_are_transformers():
    end, first, size, random = 5, 8, 20, np.random.default_rng(0)
    config = SimpleNamespace(no_timestamps_token_id=first - 1, eos_token_id=end, max_initial_timestamp_index=3)
    processor = WhisperTimeStampLogitsProcessor(config, begin_index=0, _detect_timestamp_from_logprob=False)
    rules = TranscriptRules((), np.array([first - 1]), np.array([first - 1]), end, first, 3)
    for _ in range(50):
        output = []
        while end not in output and end + 1 not in output:
            expected = processor(torch.tensor([output], dtype=torch.long), torch.zeros(1, size))[0].isfinite().numpy()
            assert allowed_tokens(rules, output, size).tolist() == expected.tolist(), output
            output.append(int(random.choice(np.flatnonzero(expected))))


def test_the_alignment_is_transformers():
    queries, keys = (torch.randn(rows, 3, 8, generator=torch.Generator().manual_seed(rows)) for rows in (12, 90))
    weights = (torch.einsum("qhd,khd->hqk", queries, keys) / 8**0.5).softmax(-1)[..., :70]
    weights = (weights - weights.mean(1, keepdim=True)) / weights.std(1, keepdim=True, unbiased=False)
    costs = -generation_whisper._median_filter(weights, 7).mean(0).numpy()
    rows, columns = generation_whisper._dynamic_time_warping(costs)
    expected = columns[np.diff(rows, prepend=-1) > 0]
    assert align(queries.flatten(1).numpy(), keys.flatten(1).numpy(), 8, 70).tolist() == expected.tolist()


def test_an_upload_that_is_closed_while_it_is_decoded_prints_nothing(capfd):
    class Closing(io.BytesIO):
        def read(self, size):
            with self:
                return super().read(size)

    with pytest.raises(InvalidRequestError):
        list(decode_audio(Closing(encoded(noise(10), *FORMATS["m4a"])), 60))
    assert not capfd.readouterr().err
