"""Whisper's three programs on the engine, against Transformers."""

import numpy as np
import pytest

from octavo.config.settings import EngineSettings
from octavo.core.media import MediaItem
from octavo.core.request import Request
from octavo.distributed import open_executor
from octavo.engine.core import EngineCore
from octavo.loader import open_checkpoint
from tests.support.whisper import IDS, whisper_logprobs

PROMPT = (IDS["startoftranscript"], IDS["en"], IDS["transcribe"])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("auto", 0.3)])
def test_windows_in_one_batch_get_transformers_logprobs(tiny_whisper, dtype, tolerance):
    settings = EngineSettings(model=str(tiny_whisper), dtype=dtype, device="cpu", threads=1, max_num_batched_tokens=200)
    checkpoint = open_checkpoint(settings)
    length = checkpoint.config.encoder_length
    spectrograms = np.random.default_rng(0).standard_normal((2, 600, 80), np.float32)
    requests = [
        Request(str(index), (0,) * length + PROMPT, 20, logprobs=5, media=(MediaItem(0, length, bytes([index]), data),))
        for index, data in enumerate(spectrograms)
    ]
    engine = EngineCore(open_executor(checkpoint, settings), settings)
    results = engine.run(requests)
    engine.close()
    for spectrogram, events in zip(spectrograms, results.values(), strict=True):
        assert events[-1].finish.reason == "length"
        tokens = [token for event in events for token in event.token_ids]
        expected = whisper_logprobs(tiny_whisper, spectrogram, [*PROMPT, *tokens[:-1]])[len(PROMPT) - 1 :]
        for row, got in zip(expected, (each for event in events for each in event.logprobs or ()), strict=True):
            np.testing.assert_allclose(got.top_logprobs, row[list(got.top_ids)], atol=tolerance)


def test_the_kv_cache_does_not_grow_with_the_number_of_windows(tiny_whisper):
    settings = EngineSettings(model=str(tiny_whisper), device="cpu", threads=1)
    checkpoint = open_checkpoint(settings)
    engine, length = EngineCore(open_executor(checkpoint, settings), settings), checkpoint.config.encoder_length
    cached = []
    for window in (*range(8), 7):
        audio = MediaItem(0, length, bytes([window]), np.full((600, 80), window / 8, np.float32))
        (events,) = engine.run([Request("", (0,) * length + PROMPT, 1, media=(audio,))]).values()
        cached.append(events[0].cached_tokens)
    touched = engine._scheduler.kv_cache.pool._num_touched * settings.block_size
    engine.close()
    assert cached == [0] * 8 + [length]  # a retry still finds its audio
    assert touched < 4 * length
