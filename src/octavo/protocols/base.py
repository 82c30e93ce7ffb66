"""What a protocol provides (endpoints, parsers, writers and error formats), and what the handler gives it."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from octavo.admission.context import RequestContext
from octavo.config.server_settings import ServerSettings
from octavo.core.errors import InvalidRequestError
from octavo.engine.input_processor import InputProcessor, ProcessedInput, Task
from octavo.engine.inputs import GenerationInput, PoolingInput
from octavo.engine.output_processor import RequestState
from octavo.engine.transcription import TranscriptionInput
from octavo.protocols.body import UnknownFields, convert, unread_names
from octavo.protocols.errors import ErrorFormatter, HttpError
from octavo.protocols.response_store import ResponseStore
from octavo.text.prompts import LoadImages, PromptEncoder
from octavo.text.tokenizer import Tokenizer

JSON = "application/json"
SSE = "text/event-stream"
FORM = "multipart/form-data"
_BILLING_HEADER = "x-anthropic-billing-header:"
CAP_HEADER = "x-octavo-max-tokens"

_MAX_LENGTH = 1 << 48  # above every rate limit, and small enough to multiply
_Body = TypeVar("_Body", bound=msgspec.Struct)


class ServerState(Protocol):
    """What parsers and writers use of the server."""

    settings: ServerSettings
    unknown_fields: UnknownFields
    response_store: ResponseStore

    def count_tool_parse(self, route: str, *, streaming: bool, has_calls: bool) -> None: ...


class ModelTraits(Protocol):
    """What parsers and writers use of the model."""

    tokenizer: Tokenizer
    prompts: PromptEncoder
    template: str | None
    context: int


@dataclass(slots=True)
class ApiCall:
    """One HTTP request, as a protocol sees it. The fields of its body are in `ctx.fields`."""

    server: ServerState
    ctx: RequestContext
    model: ModelTraits
    model_name: str  # of the model or the LoRA adapter
    body_size: int
    created: int  # in Unix time
    load_seconds: float = 0.0  # spent waiting for the model to load
    save: Callable[[], None] | None = None  # set by a writer to store its response, which may block
    load_images: LoadImages | None = None  # for a `TokenizerEndpoint` to pass on

    def parse_body(self, schema: type[_Body], unsupported: Mapping[str, tuple[Any, ...]] | None = None) -> _Body:
        """`unsupported` maps fields that would change the result to their harmless values. Others are rejected."""
        fields, unsupported = self.ctx.fields, unsupported or {}
        for name, value in fields.items():
            if name in unsupported and name not in schema.__struct_fields__ and value not in unsupported[name]:
                raise InvalidRequestError(f"{name} is not supported by this server: leave it out", name)
        body = convert(fields, schema)
        self.server.unknown_fields.note(name for name in unread_names(fields, body) if name not in unsupported)
        return body


class ResponseWriter:
    """Writes one response. Subclasses override `full_response` and, if they can stream, `chunk` and `end_stream`.

    The output must depend only on the call and the tokens, with no random ids. After a failover, another replica
    rebuilds the writer's state by having it write the same chunks again.
    """

    media_type = JSON  # of `full_response`

    def __init__(self, call: ApiCall, processed: ProcessedInput, *, streaming: bool = False) -> None:
        self.streaming = streaming
        self.stream_interval = call.server.settings.stream_interval
        self._call = call
        self._processed = processed
        self._choices = processed.states
        self._tokenizer = call.model.tokenizer

    def full_response(self) -> bytes:
        """The body, once every choice has finished."""
        raise NotImplementedError

    def chunk(self, choice: RequestState) -> bytes:
        """The stream's events for what is new in a choice."""
        raise NotImplementedError

    def progress(self) -> bytes:
        """The stream's events for what is new in a transcription, which has no choices."""
        raise NotImplementedError

    def end_stream(self, failure: HttpError | None) -> bytes:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    input: GenerationInput | PoolingInput | TranscriptionInput | None  # None only loads or unloads the model
    make_writer: Callable[[ProcessedInput], ResponseWriter]
    keep_alive: float | None = None  # seconds for which the model then stays loaded while idle
    lora: tuple[str, str] | None = None  # an adapter that a field other than `model` names, and that field


@dataclass(frozen=True)
class LengthFields:
    """Where a body gives the length of its output. A gateway reads these without parsing the rest.

    A dot in a name leads into a nested object.
    """

    names: tuple[str, ...] = ()  # in order of precedence; empty for embeddings and scores
    choices: str = "n"

    def requested_max_tokens(self, fields: dict[str, Any]) -> int | None:
        return next((length for _, _, length in self._given(fields)), None)

    def requested_choices(self, fields: dict[str, Any]) -> int:
        """For each prompt."""
        parent, name = _locate(fields, self.choices)
        return max(1, lenient_int(parent.get(name)) or 1)

    def cap(self, fields: dict[str, Any], limit: int) -> bool:
        """Lower the requested length to `limit`, and return whether it was higher."""
        over = [(parent, name) for parent, name, length in self._given(fields) if length > limit]
        for parent, name in over:
            parent[name] = limit
        return bool(over)

    def with_max_tokens(self, fields: dict[str, Any], length: int) -> dict[str, Any]:
        """The update to `fields` that requests `length`, under the name that most servers know."""
        path = self.names[-1]
        parent, name = _locate(fields, path)
        return {name: length} if name == path else {path.partition(".")[0]: parent | {name: length}}

    def _given(self, fields: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, int]]:
        for path in self.names:
            parent, name = _locate(fields, path)
            if (length := lenient_int(parent.get(name))) is not None and length >= 0:
                yield parent, name, length


def _locate(fields: dict[str, Any], path: str) -> tuple[dict[str, Any], str]:
    """The object that holds a field, and the field's name in it."""
    section, _, name = path.rpartition(".")
    parent = fields.get(section) if section else fields
    return parent if isinstance(parent, dict) else {}, name


def requested_model(fields: dict[str, Any]) -> str | None:
    """None if the body names no model. Hugging Face's clients then send the server's URL in its place."""
    name = fields.get("model")
    return name if name and isinstance(name, str) and not name.startswith(("http://", "https://")) else None


def without_billing_header(system: Any) -> Any:
    """Claude Code begins its `system` with a line of metadata that changes in each request, and so defeats caching."""
    if isinstance(system, str) and system.startswith(_BILLING_HEADER):
        return system.partition("\n")[2]
    first = system[0] if isinstance(system, list) and system else None
    if isinstance(first, dict) and isinstance(text := first.get("text"), str) and text.startswith(_BILLING_HEADER):
        rest = without_billing_header(text)
        return [first | {"text": rest}, *system[1:]] if rest else system[1:]
    return system


def lenient_int(value: object) -> int | None:
    """Also accepts floats and numeric strings, as servers do."""
    try:
        number = int(float(value)) if isinstance(value, float | str) else value
    except (ValueError, OverflowError):
        return None
    return min(int(number), _MAX_LENGTH) if isinstance(number, int) else None


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    path: str
    summary: str
    body: Any = None  # a type, or a tuple of alternatives. This and the next are for the OpenAPI document
    response_types: dict[str, Any] = field(default_factory=lambda: {JSON: dict})  # by media type
    methods: tuple[str, ...] = ("POST",)
    # Shared code names fields as OpenAI's chat does. This maps those names to the endpoint's own, in errors. A key
    # that starts with a dot replaces a part of a name.
    param_names: Mapping[str, str] = field(default_factory=dict)
    rewrite_error: Callable[[InvalidRequestError], Exception] = lambda error: error

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequestError as error:
            if (old := error.param) is not None:
                names, message = self.param_names, str(error)
                parts = (old.replace(part, names[part]) for part in names if part.startswith(".") and part in old)
                error.param = names.get(old) or next(parts, old)
                error.args = (error.param + message[len(old) :] if message.startswith(old) else message,)
            raise self.rewrite_error(error) from None


@dataclass(frozen=True, kw_only=True)
class InferenceEndpoint(Endpoint):
    """Runs the model, subject to rate limits and queues. `parse` may be called on any thread."""

    parse: Callable[[ApiCall], ParsedRequest]
    tasks: tuple[Task, ...] = ("generate",)  # the kinds of model that can serve it, in order of preference
    streams: bool = False  # the default, if the body has no `stream`
    lengths: LengthFields = LengthFields()

    @property
    def generates(self) -> bool:
        """Whether it generates tokens, rather than embeddings or scores."""
        return "generate" in self.tasks

    @property
    def takes_audio(self) -> bool:
        """If so, its body is a form with a file, and not JSON."""
        return "transcribe" in self.tasks


@dataclass(frozen=True, kw_only=True)
class TokenizerEndpoint(Endpoint):
    """Uses only a model's tokenizer. `handle` runs on a worker thread, and returns data to encode as JSON."""

    handle: Callable[[ApiCall, InputProcessor], object]
    tasks: tuple[Task, ...] = ()  # as for an `InferenceEndpoint`; empty if any model will do


@dataclass(frozen=True, kw_only=True)
class HttpEndpoint(Endpoint):
    """An ordinary route. Its functions take the server as their first argument."""

    handle: Callable[[Any, Request], Awaitable[Response]]
    methods: tuple[str, ...] = ("GET",)
    # Fields of the JSON response that a gateway fills in itself, though a replica writes the rest.
    own_fields: Callable[[Any], dict[str, Any]] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class ApiProtocol:
    endpoints: tuple[Endpoint, ...]
    error: ErrorFormatter
    stream_error: Callable[[HttpError], bytes]  # ends a stream that has no `ResponseWriter`, as in a gateway
    stream_type: str = f"{SSE}; charset=utf-8"
    keep_alive: bytes = b": keep-alive\n\n"
    # Fields that may compile a grammar or read a stored response, which is slow however small the body is. A dot
    # leads into a nested object, or into each object of a list.
    slow_fields: tuple[str, ...] = ()
    needs_json_type: bool = True  # if not, only browsers have to send Content-Type: application/json
    third_parties_serve_it: bool = False  # whether a replica that is not octavo can be expected to serve it
