"""Speech to text with Whisper: cuts a recording into windows, and reads each window's tokens as timed segments.

A window is one engine request. Its prompt is the audio's placeholders, any prompt of the caller's, and the start token.
The language and the task are its first output tokens, so the same request detects the language and silence. The next
window starts where the last complete segment ended.
"""

import hashlib
import itertools
import math
import re
import secrets
import string
import zlib
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.core.batch import Floats
from octavo.core.cancellation import check_cancelled
from octavo.core.errors import InvalidRequestError, StartupError, UnsuitableModelError
from octavo.core.media import MediaItem
from octavo.core.request import OutputConstraints, TranscriptRules
from octavo.engine.alignment import align
from octavo.engine.output_processor import RequestState, ResolvedParams
from octavo.engine.sampling_params import GREEDY_BELOW, SamplingParams
from octavo.media.audio import require_pyav
from octavo.media.spectrogram import FRAME_RATE, Spectrogram, voice_activity
from octavo.models.config_dict import ConfigDict
from octavo.models.whisper import WhisperConfig
from octavo.text.prompts import Prompt
from octavo.text.tokenizer import Tokenizer, require_text

_FRAMES_PER_POSITION = 2  # of the encoder. A timestamp counts these positions
TOKENS_PER_SECOND = FRAME_RATE // _FRAMES_PER_POSITION  # what audio counts as in a prompt

# In frames. Whisper invents text for a long pause and misplaces what follows it, so it is never shown one.
_MAX_PAUSE, _MARGIN = 5 * FRAME_RATE, FRAME_RATE // 2
_TOP_LOGPROBS = 8  # the token for no speech is among them whenever it is at all likely
# A window holds no speech if that token is likely and the text is not, or if it is very likely and the text is short.
_NO_SPEECH, _LOW_LOGPROB = 0.6, -1.0
_SURELY_NO_SPEECH, _FEW_TOKENS = 0.7, 8
# A text that repeats itself, faster than anyone speaks, is a loop. It is decoded again at a higher temperature.
_MAX_COMPRESSION_RATIO, _MAX_TOKENS_PER_SECOND = 2.4, 7
_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)

_MULTILINGUAL_VOCABULARY = 51865
_WITHOUT_SPACES = frozenset({"zh", "ja", "th", "lo", "my", "yue"})
_PUNCTUATION = string.whitespace + "\"'.,!?:;()[]{}-¿¡“”«»…。、，！？："
_INSIDE_SPECIAL_TOKEN = re.compile(r"(?<=<)(?=\|)")
_NO_TEXT = SamplingParams(detokenize=False)

AudioTask = Literal["transcribe", "translate"]


@dataclass(kw_only=True)
class TranscriptionInput:
    task: AudioTask = "transcribe"
    language: str | None = None  # None detects it
    prompt: str = ""
    timestamps: bool = False  # a recording of several windows has them anyway
    words: bool = False
    temperature: float = 0.0
    seed: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # further fields of `SamplingConfig`
    priority: int = 0


class Word(NamedTuple):
    word: str
    start: float
    end: float


class Segment(NamedTuple):
    """The fields are OpenAI's. Times are in seconds, and the last four describe the segment's whole window."""

    id: int
    seek: int  # the window's first frame
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class WindowRequest(NamedTuple):
    state: RequestState
    audio: MediaItem
    aux_hidden_states: bool


class _Window(NamedTuple):
    start: int
    frames: int  # of the recording, after which the window holds only padding or silence
    features: Floats
    activity: NDArray[np.bool_]


class _Decoded(NamedTuple):
    state: RequestState
    tokens: list[int]  # without the opening and the end token
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Transcriber:
    """What all of a model's transcriptions share. Thread-safe."""

    def __init__(self, config: WhisperConfig, generation_config: dict[str, Any], tokenizer: Tokenizer) -> None:
        require_pyav()
        self.config, self.tokenizer = config, tokenizer
        self.window_frames = config.audio_positions * _FRAMES_PER_POSITION
        self.request_ids = map(str, itertools.count())
        generation, special = ConfigDict(generation_config), tokenizer.added_vocab
        self.ids = {name[2:-2]: id for name, id in special.items() if name.startswith("<|") and id < config.vocab_size}
        self.ids.setdefault("nospeech", self.ids.get("nocaptions", -1))
        for name in ("endoftext", "startoftranscript", "startofprev", "translate", "transcribe", "notimestamps"):
            if name not in self.ids:
                raise StartupError(f"the tokenizer has no token <|{name}|>: give Whisper's own with --tokenizer")
        self.languages: dict[str, int] = {}  # empty if the model knows only English
        if generation.get_bool("is_multilingual", config.vocab_size >= _MULTILINGUAL_VOCABULARY):
            among = range(self.ids["startoftranscript"] + 1, self.ids["translate"])
            self.languages = {code: id for code, id in self.ids.items() if id in among}
        self.first_timestamp = self.ids["notimestamps"] + 1
        self._max_first_timestamp = generation.get_int("max_initial_timestamp_index", TOKENS_PER_SECOND, minimum=0)
        self._suppressed, self._suppressed_at_first = (
            [id for id in generation.get_list(key, []) if type(id) is int and 0 <= id < config.vocab_size]
            for key in ("suppress_tokens", "begin_suppress_tokens")
        )

    def language(self, params: TranscriptionInput) -> str | None:
        """The code of the spoken language, or None if it must be detected. A region, as in en-US, is ignored."""
        code = re.split("[-_]", params.language or "auto")[0].lower()
        if not self.languages:
            if params.task == "translate" or code not in ("auto", "en"):
                raise UnsuitableModelError("this model only transcribes English: name a multilingual one", "model")
            return "en"
        if code != "auto" and code not in self.languages:
            known = ", ".join(sorted(self.languages))
            raise InvalidRequestError(f"language must be left out, or be one of the codes {known}", "language")
        return None if code == "auto" else code

    def prompt_ids(self, text: str) -> tuple[int, ...]:
        """The decoder's prompt. A long text keeps its end, and special tokens in it are only text."""
        limit, start = self.config.learned_positions // 2 - 1, self.ids["startoftranscript"]
        if not (text := require_text(text, "prompt").strip()):
            return (start,)
        pieces = _INSIDE_SPECIAL_TOKEN.split(f" {text}")[-limit:]
        ids = [id for piece in pieces for id in self.tokenizer.encode(piece, False, token_limit=limit, from_end=True)]
        return self.ids["startofprev"], *ids[-limit:], start

    def rules(self, language: str | None, task: str, timestamps: bool) -> TranscriptRules:
        opening: list[tuple[int, ...]] = []
        if self.languages:
            opening += (self.languages[language],) if language else tuple(self.languages.values()), (self.ids[task],)
        if not timestamps:
            opening.append((self.ids["notimestamps"],))
        suppressed = self._suppressed + [self.ids["notimestamps"]] * timestamps
        return TranscriptRules(
            tuple(opening),
            np.array(suppressed, np.int32),
            np.array(suppressed + self._suppressed_at_first, np.int32),
            self.ids["endoftext"],
            self.first_timestamp if timestamps else 0,
            self._max_first_timestamp,
        )

    def text_bytes(self, tokens: list[int]) -> bytes:
        return b"".join(self.tokenizer.token_bytes[token] for token in tokens if token < self.ids["endoftext"])


class Transcription:
    """One recording. Compute its `spectrogram`, and then run each of `requests` to its end before taking the next."""

    def __init__(self, transcriber: Transcriber, params: TranscriptionInput) -> None:
        self._model, self._params = transcriber, params
        self.language = transcriber.language(params)
        self._prompt_ids = transcriber.prompt_ids(params.prompt)
        self._temperature = params.temperature if params.temperature >= GREEDY_BELOW else 0.0
        self._seed = params.seed if params.seed is not None else secrets.randbits(63) if self._temperature else 0
        self.spectrogram = Spectrogram(transcriber.config.mel_bins, transcriber.window_frames)
        self.segments: list[Segment] = []
        self.words: list[Word] = []
        self.output_tokens = 0

    @property
    def prompt_tokens(self) -> int:
        """What a tenant is charged for the audio and the prompt, however many windows they take."""
        return math.ceil(self.spectrogram.seconds * TOKENS_PER_SECOND) + len(self._prompt_ids) - 1

    def requests(self) -> Iterator[WindowRequest]:
        """Each step takes milliseconds of computing, or longer in a long silence."""
        seek = 0
        while window := self._next_window(seek):
            decoded, consumed = (yield from self._decode(window)), window.frames
            if self._is_speech(decoded):
                if self.language is None:
                    detected = decoded.state.token_ids[0]
                    self.language = next(code for code, id in self._model.languages.items() if id == detected)
                consumed = self._add_segments(window, decoded)
            seek = window.start + max(consumed, _MARGIN)

    def _next_window(self, seek: int) -> _Window | None:
        """Skips a long pause at its start, and ends at any later one."""
        while (left := self.spectrogram.frames - seek) > 0:
            check_cancelled()
            features = self.spectrogram.window(seek)
            activity = voice_activity(features[:left])
            active, frames = np.flatnonzero(activity), len(activity)
            if not len(active):
                seek += frames if frames == left else frames - _MARGIN
            elif active[0] > _MAX_PAUSE:
                seek += int(active[0]) - _MARGIN
            else:
                if len(pauses := np.flatnonzero(np.diff(active) > _MAX_PAUSE)):
                    frames = int(active[pauses[0]]) + _MARGIN
                    features[frames:] = self.spectrogram.silence
                return _Window(seek, frames, features, activity[:frames])
        return None

    def _decode(self, window: _Window) -> Generator[WindowRequest, None, _Decoded]:
        model, params, length = self._model, self._params, self._model.config.encoder_length
        audio = MediaItem(0, length, hashlib.sha256(window.features.data).digest(), window.features)
        timestamps = params.timestamps or params.words or self.spectrogram.frames > model.window_frames
        rules, prompt = model.rules(self.language, params.task, timestamps), (0,) * length + self._prompt_ids
        attempts: list[_Decoded] = []
        for temperature in (self._temperature, *(each for each in _RETRY_TEMPERATURES if each > self._temperature)):
            resolved = ResolvedParams(
                sampling={**params.sampling, "temperature": temperature, "first_timestamp": rules.first_timestamp},
                stop_ids=frozenset({rules.end_id}),
                logprobs=_TOP_LOGPROBS,
                priority=params.priority,
                rules=OutputConstraints(model.config.vocab_size, transcript=rules),
            )
            seed, max_tokens = (self._seed + window.start + len(attempts)) % 2**64, model.config.context - len(prompt)
            state = RequestState(next(model.request_ids), 0, Prompt(prompt, None), resolved, max_tokens, seed)
            state.init_detokenizer(model.tokenizer, _NO_TEXT)
            yield WindowRequest(state, audio, params.words)
            attempts.append(decoded := self._read(state, rules, temperature))
            too_fast = len(decoded.tokens) > _MAX_TOKENS_PER_SECOND * window.frames / FRAME_RATE
            if not (too_fast and decoded.compression_ratio > _MAX_COMPRESSION_RATIO and self._is_speech(decoded)):
                return decoded
        return min(attempts, key=lambda attempt: attempt.compression_ratio)

    def _read(self, state: RequestState, rules: TranscriptRules, temperature: float) -> _Decoded:
        opening, first = len(rules.opening), state.logprobs[0]
        tokens = [token for token in state.token_ids[opening:] if token != rules.end_id]
        logprobs, text = [each.logprob for each in state.logprobs[opening:]], self._model.text_bytes(tokens)
        likeliest = dict(zip(first.top_ids, first.top_logprobs, strict=True))
        no_speech_prob = math.exp(likeliest.get(self._model.ids["nospeech"], -math.inf))
        avg_logprob, ratio = sum(logprobs) / max(len(logprobs), 1), len(text) / len(zlib.compress(text))
        return _Decoded(state, tokens, temperature, avg_logprob, ratio, no_speech_prob)

    def _is_speech(self, decoded: _Decoded) -> bool:
        if decoded.no_speech_prob > _SURELY_NO_SPEECH and len(decoded.tokens) <= _FEW_TOKENS:
            return False
        return decoded.no_speech_prob <= _NO_SPEECH or decoded.avg_logprob >= _LOW_LOGPROB

    def _add_segments(self, window: _Window, decoded: _Decoded) -> int:
        """Returns how many frames they cover. An incomplete last segment is left to the next window."""
        tokens, first = decoded.tokens, self._model.first_timestamp
        times = [(token - first) * _FRAMES_PER_POSITION if token >= first else None for token in tokens]
        stops = [at for at in range(1, len(times)) if None not in times[at - 1 : at + 1]]
        consumed = window.frames
        if stops and (times[-1] is None or stops[-1] == len(times) - 1):
            consumed = min(times[stops[-1] - 1] or consumed, consumed)
        elif tokens:
            stops.append(len(times))
        ends = self._token_ends(window, decoded) if self._params.words and tokens else None
        for begin, stop in itertools.pairwise([0, *stops]):
            start, end = times[begin] or 0, min(times[stop - 1] or window.frames, window.frames)
            text = self._model.text_bytes(tokens[begin:stop]).decode(errors="replace")
            if text.strip() and window.activity[max(start - _MARGIN, 0) :].any() and start < end:
                began, ended = (window.start + start) / FRAME_RATE, (window.start + end) / FRAME_RATE
                self.segments.append(
                    Segment(len(self.segments), window.start, began, ended, text, tokens[begin:stop], *decoded[2:])
                )
                self.output_tokens += stop - begin
                if ends is not None:
                    self.words += self._words(window, tokens[begin:stop], ends[begin:stop].clip(start, end).tolist())
        return consumed

    def _token_ends(self, window: _Window, decoded: _Decoded) -> NDArray[np.int32]:
        """In frames. A token's query looks at the audio of the token after it."""
        config, state, states = self._model.config, decoded.state, decoded.state.vector
        assert states is not None
        first = (
            len(state.prompt.token_ids) + len(state.token_ids) - len(decoded.tokens) - (state.finish_reason == "stop")
        )
        if not len(queries := states[first:]):
            return np.zeros(len(decoded.tokens), np.int32)
        positions = max(window.frames // _FRAMES_PER_POSITION, 1)
        ends = align(queries, states[: config.audio_positions], config.heads.size, positions) * _FRAMES_PER_POSITION
        return np.pad(ends, (0, len(decoded.tokens) - len(ends)), "edge")  # a token at the length limit has no query

    def _words(self, window: _Window, tokens: list[int], ends: list[int]) -> Iterator[Word]:
        """A segment's words, without the punctuation around them and the pause before them."""
        spaced = self._params.task == "translate" or self.language not in _WITHOUT_SPACES
        for text, first, last in _split_words([self._model.text_bytes([token]) for token in tokens], spaced):
            start, end = ends[max(first - 1, 0)], ends[last]
            if start < end:
                start += int(window.activity[start:end].argmax())
            yield Word(text, (window.start + start) / FRAME_RATE, (window.start + end) / FRAME_RATE)


def _split_words(pieces: list[bytes], spaced: bool) -> Iterator[tuple[str, int, int]]:
    """Each word, with the indices of its first and last piece. Without spaces, any whole characters are a word."""
    starts = [
        at
        for at, piece in enumerate(pieces)
        if not at or piece.startswith(b" ") or (not spaced and piece and not 0x80 <= piece[0] < 0xC0)
    ]
    for start, stop in itertools.pairwise([*starts, len(pieces)]):
        spoken = [at for at in range(start, stop) if pieces[at].decode(errors="replace").strip(_PUNCTUATION)]
        if word := b"".join(pieces[start:stop]).decode(errors="replace").strip(_PUNCTUATION):
            yield word, spoken[0], spoken[-1]
