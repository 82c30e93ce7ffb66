"""OpenAI's transcriptions and translations, with vLLM's sampling fields."""

import html
import math
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from octavo.core.errors import InvalidRequestError
from octavo.engine.input_processor import ProcessedInput
from octavo.engine.transcription import AudioTask, Segment, TranscriptionInput
from octavo.protocols.base import JSON, SSE, ApiCall, InferenceEndpoint, ParsedRequest, ResponseWriter
from octavo.protocols.errors import HttpError
from octavo.protocols.openai_writer import DONE, encode, stream_error

_TEXT = "text/plain; charset=utf-8"
_MEDIA_TYPES = {"json": JSON, "verbose_json": JSON, "text": _TEXT, "srt": _TEXT, "vtt": "text/vtt; charset=utf-8"}
# Fields of vLLM's and OpenAI's that would change the result, with the values that would not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("max_completion_tokens", "hotwords", "include", "known_speaker_names"), ()),
    "use_beam_search": ("false", "False", "0"),
    "n": ("1",),
    "to_language": ("en",),
}

_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]


class AudioBody(msgspec.Struct, kw_only=True):
    file: Annotated[str, msgspec.Meta(extra_json_schema={"format": "binary"})]  # once parsed, the file's name
    model: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = []
    stream: bool = False
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] = 0.0
    seed: int | None = None
    top_p: Annotated[float, msgspec.Meta(gt=1e-30, le=1)] = 1.0
    top_k: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] = 0
    min_p: _Share = 0.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(gt=1e-30, lt=1e30)] = 1.0
    # These change nothing: usage is always reported, and audio is always cut into windows.
    stream_include_usage: Any = None
    stream_continuous_usage_stats: Any = None
    chunking_strategy: Any = None


_SAMPLING = ("top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


def _parse(task: AudioTask, call: ApiCall) -> ParsedRequest:
    body = call.parse_body(AudioBody, _UNSUPPORTED)
    words, plain = "word" in body.timestamp_granularities, body.response_format in ("json", "text")
    if words and body.response_format != "verbose_json":
        raise InvalidRequestError("word times need the response_format verbose_json", "timestamp_granularities")
    if body.stream and not plain:
        raise InvalidRequestError("stream needs the response_format json or text: change one of them", "stream")
    source = TranscriptionInput(
        task=task,
        language=body.language,
        prompt=body.prompt,
        timestamps=not plain,
        words=words,
        temperature=body.temperature,
        seed=body.seed,
        sampling={name: getattr(body, name) for name in _SAMPLING},
    )
    return ParsedRequest(source, partial(TranscriptWriter, call, body, task))


class TranscriptWriter(ResponseWriter):
    """A stream's events have both OpenAI's fields and vLLM's, so that the clients of either can read them."""

    def __init__(self, call: ApiCall, body: AudioBody, task: str, processed: ProcessedInput) -> None:
        super().__init__(call, processed, streaming=body.stream)
        assert processed.transcription
        self.media_type = _MEDIA_TYPES[body.response_format]
        self._body, self._task, self._transcription = body, task, processed.transcription
        self._written = 0  # segments

    def full_response(self) -> bytes:
        transcription, kind = self._transcription, self._body.response_format
        segments = transcription.segments
        if kind == "text":
            return f"{self._text()}\n".encode()
        if kind == "srt":
            return "".join(f"{each.id + 1}\n{_cue(each, ',', _srt_text(each.text))}" for each in segments).encode()
        if kind == "vtt":
            cues = (_cue(each, ".", html.escape(each.text, quote=False)) for each in segments)
            return ("WEBVTT\n\n" + "".join(cues)).encode()
        content: dict[str, Any] = {"text": self._text(), "usage": self._usage()}
        if kind == "verbose_json":
            content |= {"task": self._task, "language": transcription.language or ""}
            content |= {"duration": transcription.spectrogram.seconds, "segments": [s._asdict() for s in segments]}
            if "word" in self._body.timestamp_granularities:
                content["words"] = [word._asdict() for word in transcription.words]
        return encode(content)

    def progress(self) -> bytes:
        new = self._transcription.segments[self._written :]
        self._written += len(new)
        texts = (each.text.rstrip() if each.id else each.text.strip() for each in new)
        return b"".join(self._event({"type": "transcript.text.delta", "delta": text}, text, None) for text in texts)

    def end_stream(self, failure: HttpError | None) -> bytes:
        if failure:
            return stream_error(failure)
        prompt, output = self._transcription.prompt_tokens, self._transcription.output_tokens
        usage = {"type": "tokens", "input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output}
        usage |= {"prompt_tokens": prompt, "completion_tokens": output}
        return self._event({"type": "transcript.text.done", "text": self._text(), "usage": usage}, "", "stop") + DONE

    def _text(self) -> str:
        return "".join(segment.text.rstrip() for segment in self._transcription.segments).lstrip()

    def _usage(self) -> dict[str, Any]:
        return {"type": "duration", "seconds": math.ceil(self._transcription.spectrogram.seconds)}

    def _event(self, fields: dict[str, Any], text: str, finish_reason: str | None) -> bytes:
        call, kind = self._call, "transcription" if self._task == "transcribe" else "translation"
        chunk = {"id": f"trsc-{call.ctx.id}", "object": f"{kind}.chunk", "created": call.created}
        chunk |= {"model": call.model_name, "choices": [{"delta": {"content": text}, "finish_reason": finish_reason}]}
        return b"data: %b\n\n" % encode(fields | chunk)


def _cue(segment: Segment, decimal_mark: str, text: str) -> str:
    """The text goes on one line, since an empty line would end the cue."""

    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}\n{' '.join(text.split())}\n\n"


def _srt_text(text: str) -> str:
    """SubRip has no escapes, and an arrow would read as a line of times."""
    return text.replace("-->", "-- >")


_ROUTES: tuple[tuple[str, AudioTask, str], ...] = (
    ("/v1/audio/transcriptions", "transcribe", "Write down the speech in an audio file"),
    ("/v1/audio/translations", "translate", "Translate the speech in an audio file into English"),
)
ENDPOINTS = tuple(
    InferenceEndpoint(
        path=path,
        summary=summary,
        body=AudioBody,
        response_types={JSON: dict, "text/plain": str, "text/vtt": str, SSE: dict},
        parse=partial(_parse, task),
        tasks=("transcribe",),
    )
    for path, task, summary in _ROUTES
)
