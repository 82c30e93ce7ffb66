"""whisper-tiny in float32, through OpenAI's client, against Transformers."""

import re

import numpy as np
import pytest
import torch
from transformers import WhisperProcessor

from octavo.loader.hub import resolve_model
from tests.audio.recordings import FORMATS, RATE, SENTENCE, STORY, encoded, noise, silence, speech, wav, words_of
from tests.deploy.helpers import needs
from tests.server.helpers import serving
from tests.support.whisper import transformers_whisper

pytestmark = needs("espeak-ng")

MODEL = "openai/whisper-tiny"
GERMAN = ("Guten Morgen, heute ist das Wetter sehr schön.", "de")
THANKS = "Thank you very much for listening."


@pytest.fixture(scope="module")
def server():
    with serving(MODEL, engine={"dtype": "float32"}) as running:
        yield running


@pytest.fixture(scope="module")
def transformers():
    folder = resolve_model(MODEL, weights=True)
    model, processor = transformers_whisper(folder), WhisperProcessor.from_pretrained(folder)

    def generate(samples, prompt=None, **options):
        long = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        inputs = processor(samples / 32768, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **long)
        prompt_ids = torch.tensor(processor.get_prompt_ids(prompt)) if prompt else None
        return model.generate(**inputs, prompt_ids=prompt_ids, **{"task": "transcribe"} | options)

    generate.decode = lambda tokens: processor.decode(tokens, skip_special_tokens=True).strip()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, its threads would mostly wait for each other
    yield generate
    torch.set_num_threads(threads)


def transcribe(server, data, response_format="verbose_json", **options):
    return server.openai.audio.transcriptions.create(model=MODEL, file=data, response_format=response_format, **options)


def test_a_short_file_gives_transformers_text(server, transformers):
    spoken, prompt = speech(SENTENCE), "We talk about the weather."
    answer = transcribe(server, wav(spoken), "json", language="en", prompt=prompt)
    assert answer.text == transformers.decode(transformers(spoken, prompt, language="en")[0])
    assert (answer.usage.type, answer.usage.seconds) == ("duration", -(-len(spoken) // RATE))


@pytest.mark.filterwarnings("ignore:deprecated")
def test_it_detects_the_language_and_translates(server, transformers):
    spoken = speech(*GERMAN)
    answer = server.openai.audio.translations.create(model=MODEL, file=wav(spoken), response_format="verbose_json")
    assert (answer.language, answer.duration) == ("de", len(spoken) / RATE)
    assert answer.text == transformers.decode(transformers(spoken, task="translate", return_timestamps=True)[0])


def test_a_long_file_gives_transformers_tokens_and_times(server, transformers):
    spoken = speech(STORY)
    answer = transcribe(server, wav(spoken), timestamp_granularities=["word", "segment"])
    options = {"return_timestamps": True, "return_segments": True, "return_token_timestamps": True}
    (expected,) = transformers(spoken, **options)["segments"]
    assert (answer.language, len({segment.seek for segment in answer.segments})) == ("en", 2)
    words = iter(answer.words)
    for got, wanted in zip(answer.segments, expected, strict=True):
        tokens, ends = wanted["tokens"].tolist(), wanted["token_timestamps"].numpy()
        assert got.tokens in (tokens, tokens[:-1])  # Transformers adds the time that opens an incomplete segment
        times = float(wanted["start"]), min(float(wanted["end"]), answer.duration)
        assert (got.start, got.end) == pytest.approx(times, abs=0.011)
        for text in words_of(got.text):
            word = next(words)
            assert (word.word.lower(), got.start <= word.start <= word.end <= got.end) == (text, True)
            assert np.abs(ends.clip(got.start, got.end) - word.end).min() < 0.011
    assert len(set(words_of(answer.text)) & set(words_of(STORY))) > 0.85 * len(set(words_of(STORY)))

    events = list(transcribe(server, wav(spoken), "json", stream=True))
    assert [event.type for event in events] == ["transcript.text.delta"] * len(expected) + ["transcript.text.done"]
    assert "".join(event.delta for event in events[:-1]) == events[-1].text == answer.text


def test_subtitles(server):
    data = encoded(speech(THANKS), *FORMATS["m4a"])
    cue = r"00:00:00{0}000 --> 00:00:0[12]{0}\d\d\d\nThank you very much for listening\.\n\n"
    assert re.fullmatch("1\n" + cue.format(","), transcribe(server, data, "srt"))
    assert re.fullmatch("WEBVTT\n\n" + cue.format(r"\."), transcribe(server, data, "vtt"))
    assert transcribe(server, data, "text") == f"{THANKS}\n"


def test_silence_noise_and_beeps_give_no_text(server):
    seconds = np.arange(10 * RATE) / RATE
    beeps = 8000 * np.sin(seconds * 2765) * (seconds % 1 < 0.4)
    for sound in (silence(0.001), silence(70), noise(40, slope=1), noise(10) * (seconds % 2 < 0.3), beeps):
        assert transcribe(server, wav(sound), "json").text == ""
    answer = transcribe(server, wav(silence(3)), timestamp_granularities=["word"])
    assert (answer.text, answer.segments, answer.words) == ("", [], [])


def test_a_long_pause_gets_no_text_and_what_follows_keeps_its_time(server):
    thanks = speech(THANKS)
    sound = np.concatenate([silence(12), thanks, silence(65), thanks, silence(40)])
    answer = transcribe(server, wav(sound // 2 + noise(125, 30)[: len(sound)]), timestamp_granularities=["word"])
    assert words_of(answer.text) == 2 * words_of(THANKS)
    starts = [12, 12 + len(thanks) / RATE + 65]
    assert [segment.start for segment in answer.segments] == pytest.approx(starts, abs=0.6)
    assert [word.start for word in answer.words if word.word == "Thank"] == pytest.approx(starts, abs=0.2)
