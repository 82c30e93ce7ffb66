"""Parses requests of Ollama's API."""

import math
import re
from collections import OrderedDict
from functools import partial
from itertools import islice
from typing import Any, Literal

import msgspec

from octavo.core.errors import InvalidRequestError
from octavo.engine.inputs import ChatInput, EmbeddingInput, GenerationInput, ImagePrompt, InfillInput, PromptSource
from octavo.engine.pooling import PoolingParams
from octavo.engine.sampling_params import StructuredOutputsParams
from octavo.protocols.base import JSON, ApiCall, ApiProtocol, InferenceEndpoint, LengthFields, ParsedRequest
from octavo.protocols.ollama_writer import (
    OllamaChatWriter,
    OllamaGenerateWriter,
    OllamaRawWriter,
    embed_response,
    embeddings_response,
    format_error,
    stream_error,
)
from octavo.protocols.parsing import (
    FORMAT_FIELDS,
    as_function,
    ends_with_assistant,
    non_null,
    num_logprobs,
    parse_nested,
    parse_tool_config,
    reject_unless,
    thinking_variables,
)
from octavo.protocols.writing import PoolingWriter
from octavo.text.messages import Message, image_part, require_function, text_part
from octavo.text.template_profile import ReasoningEffort
from octavo.text.tokenizer import require_text

_SAME_NAMES = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "seed", "stop")
_OPTION_NAMES = {name: f"options.{name}" for name in _SAME_NAMES} | {"repetition_penalty": "options.repeat_penalty"}

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_AMOUNT = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"[-+]?(?:{_AMOUNT.pattern}){{1,8}}")
_FOREVER = 100 * 365 * 24 * 3600  # and anything longer


class OllamaOptions(msgspec.Struct):
    """Options for loading a model, such as `num_ctx`, are ignored: the server's flags decide those."""

    num_predict: int | None = None  # below 0 is no limit
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    mirostat: int | None = None
    typical_p: float | None = None
    tfs_z: float | None = None
    grammar: str | None = None

    def sampling(self) -> dict[str, Any]:
        for name, harmless in (("mirostat", 0), ("typical_p", 1), ("tfs_z", 1), ("grammar", "")):
            reject_unless(getattr(self, name), (harmless,), f"options.{name}")
        values = non_null(self, *_SAME_NAMES)
        if self.repeat_last_n == 0:
            values |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        elif self.repeat_penalty is not None:
            values["repetition_penalty"] = self.repeat_penalty
        if self.num_predict is not None:
            values["max_tokens"] = None if self.num_predict < 0 else self.num_predict
        return values


class OllamaBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    keep_alive: float | str | None = None
    options: OllamaOptions = msgspec.field(default_factory=OllamaOptions)

    def keep_alive_seconds(self) -> float | None:
        return None if self.keep_alive is None else parse_duration(self.keep_alive)


def parse_duration(duration: float | str) -> float:
    """A number of seconds, or a text such as "1h30m". A negative duration means forever."""
    if not isinstance(duration, str):
        seconds = duration
    elif re.fullmatch(f"[-+]?{_NUMBER}", duration):
        seconds = float(duration)
    elif _DURATION.fullmatch(duration):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _AMOUNT.findall(duration))
        seconds *= -1 if duration.startswith("-") else 1
    else:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise InvalidRequestError('keep_alive must be seconds, or a duration such as "5m" or "1h30m"', "keep_alive")
    return seconds if 0 <= seconds < _FOREVER else math.inf


_MAX_CALLS_SEARCHED = 128  # for each tool result, so that a long chat does not take quadratic time


class _Message(msgspec.Struct):
    role: str
    content: str = ""
    thinking: str | None = None
    images: list[str] = []
    tool_calls: list[Any] = []
    tool_name: str | None = None
    tool_call_id: str | None = None


def convert_messages(raw: list[Any]) -> list[Message]:
    """To OpenAI's format. Ollama's tool calls need no ids, but some templates do, so missing ones are filled in."""
    messages = []
    unanswered: OrderedDict[str, str] = OrderedDict()  # the tool of each call, by its id
    for index, each in enumerate(raw):
        message = parse_nested(each, _Message, param := f"messages[{index}]")
        content = _content(message.content, message.images)
        converted: Message = {"role": message.role.lower(), "content": content, "thinking": message.thinking}
        if message.tool_calls:
            converted["tool_calls"] = calls = [
                _call(call, f"call_{index}_{position}", f"{param}.tool_calls[{position}]")
                for position, call in enumerate(message.tool_calls)
            ]
            unanswered = OrderedDict((call["id"], call["function"]["name"]) for call in calls)
        elif converted["role"] == "tool":
            oldest = islice(unanswered.items(), _MAX_CALLS_SEARCHED)
            matching = (id for id, name in oldest if message.tool_name in (None, "", name))
            id = message.tool_call_id or next(matching, f"call_{index}")
            converted |= {"tool_call_id": id, "name": unanswered.pop(id, message.tool_name)}
        messages.append(converted)
    return messages


def _content(text: str, images: list[str]) -> str | list[Any]:
    """As in Ollama, images go before the text."""
    return (
        [*(image_part(_data_url(image)) for image in images), *([text_part(text)] if text else [])] if images else text
    )


def _data_url(image: str) -> str:
    return image if image.startswith("data:") else f"data:;base64,{image}"


def _call(call: Any, default_id: str, param: str) -> dict[str, Any]:
    function = require_function(call, param)
    return as_function(str(call.get("id") or default_id), name=function["name"], arguments=function.get("arguments"))


_UNSUPPORTED: dict[str, tuple[Any, ...]] = FORMAT_FIELDS | {
    **dict.fromkeys(("suffix", "template"), ("",)),
    **dict.fromkeys(("images", "tools"), ([],)),
    **dict.fromkeys(("width", "height", "steps"), (0,)),
}


class _GenerationBody(OllamaBody, kw_only=True):
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | ReasoningEffort | None = None
    truncate: bool = False
    shift: bool = False  # has no effect: an answer ends where the context does, and says "length"
    logprobs: bool = False
    top_logprobs: int = 0

    def to_input(self, prompt: PromptSource) -> GenerationInput:
        requested: dict[str, Any] = {"json": self.format} if isinstance(self.format, dict) else {"json_object": True}
        sampling = self.options.sampling() | {
            "structured_outputs": None if self.format == "" else StructuredOutputsParams(**requested),
            "logprobs": num_logprobs(self.logprobs, self.top_logprobs),
        }
        return GenerationInput(
            prompts=[prompt],
            sampling=sampling,
            add_special_tokens=not isinstance(prompt, ChatInput),
            penalty_window=max(self.options.repeat_last_n or 0, 0),
            fit_context=self.truncate,
            format_field="format",
            logprobs_field="top_logprobs",
        )

    def chat(self, messages: list[Any], tools: list[Any] | None = None) -> ChatInput:
        think = self.think
        variables = thinking_variables(think) if isinstance(think, str) else thinking_variables(enabled=think)
        continued = ends_with_assistant(messages)
        return ChatInput(
            messages=messages,
            tools=tools,
            tool_config=parse_tool_config(tools),
            template_kwargs=variables,
            add_generation_prompt=not continued,
            continue_final_message=continued,
        )


class OllamaChatBody(_GenerationBody, kw_only=True):
    messages: list[Any] | None = None
    tools: list[Any] | None = None


class OllamaGenerateBody(_GenerationBody, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    context: list[int] | None = None
    raw: bool = False
    images: list[str] = msgspec.field(default_factory=list)


class OllamaEmbedBody(OllamaBody, kw_only=True):
    input: str | list[str] = ""
    truncate: bool | None = None  # of a long text: true keeps its start, false rejects it, and None embeds it in chunks
    dimensions: int | None = None


class OllamaEmbeddingsBody(OllamaBody, kw_only=True):
    prompt: str = ""


def parse_chat(call: ApiCall) -> ParsedRequest:
    """With no messages, it only loads or unloads the model."""
    body = call.parse_body(OllamaChatBody, _UNSUPPORTED | {"prompt": ("",), "system": ("",)})
    source = body.to_input(body.chat(convert_messages(body.messages), body.tools)) if body.messages else None
    keep_alive = body.keep_alive_seconds()
    make_writer = partial(OllamaChatWriter, call, streaming=body.stream, unloads=keep_alive == 0)
    return ParsedRequest(source, make_writer, keep_alive)


def parse_generate(call: ApiCall) -> ParsedRequest:
    """With no prompt, it only loads or unloads the model."""
    body = call.parse_body(OllamaGenerateBody, _UNSUPPORTED | {"messages": ([],)})
    if body.raw and (extra := next((name for name in ("system", "context", "think") if getattr(body, name)), None)):
        raise InvalidRequestError(f"{extra} cannot be used with raw: leave it out, or set raw to false", extra)
    if body.suffix and body.system:
        raise InvalidRequestError("system cannot be used with suffix: leave it out", "system")
    if body.suffix and body.images:
        raise InvalidRequestError("images cannot be used with suffix: leave them out", "images")
    source = None
    if body.prompt or body.suffix or body.images:
        source = body.to_input(_generate_prompt(body, has_template=bool(call.model.template)))
        source.prefix_token_ids = body.context or ()
    keep_alive = body.keep_alive_seconds()
    writer = OllamaRawWriter if body.raw else OllamaGenerateWriter
    return ParsedRequest(source, partial(writer, call, streaming=body.stream, unloads=keep_alive == 0), keep_alive)


def _generate_prompt(body: OllamaGenerateBody, has_template: bool) -> PromptSource:
    if body.suffix:
        return InfillInput(body.prompt, body.suffix)
    if body.raw or not (has_template or body.system):
        return ImagePrompt(body.prompt, list(map(_data_url, body.images))) if body.images else body.prompt
    messages: list[Message] = (
        [{"role": "system", "content": require_text(body.system, "system")}] if body.system else []
    )
    return body.chat(
        [*messages, {"role": "user", "content": _content(require_text(body.prompt, "prompt"), body.images)}]
    )


def parse_embed(call: ApiCall) -> ParsedRequest:
    body = call.parse_body(OllamaEmbedBody, {"prompt": ("",)})
    params = PoolingParams(body.dimensions or None, True, -1 if body.truncate else None)
    source = _embedding_input(body.input, params, chunked=body.truncate is None)
    return ParsedRequest(source, partial(PoolingWriter, call, partial(embed_response, call)), body.keep_alive_seconds())


def parse_embeddings(call: ApiCall) -> ParsedRequest:
    body = call.parse_body(OllamaEmbeddingsBody, {"input": ("", [])})
    source = _embedding_input(body.prompt, PoolingParams(use_activation=False), chunked=True)
    return ParsedRequest(source, partial(PoolingWriter, call, embeddings_response), body.keep_alive_seconds())


def _embedding_input(texts: str | list[str], params: PoolingParams, *, chunked: bool) -> EmbeddingInput | None:
    """With no text, the model is only loaded."""
    inputs = [texts] if isinstance(texts, str) else texts
    return EmbeddingInput(inputs=inputs, params=params, chunked=chunked) if texts else None


def _rewrite_embed_error(error: InvalidRequestError) -> Exception:
    error.args = (str(error).replace("truncate_prompt_tokens to -1", "truncate to true in /api/embed"),)
    return error


_NDJSON = "application/x-ndjson"
_LENGTHS = LengthFields(("options.num_predict",))

PROTOCOL = ApiProtocol(
    endpoints=(
        InferenceEndpoint(
            path="/api/chat",
            summary="Answer a conversation, in Ollama's format",
            body=OllamaChatBody,
            response_types={JSON: dict, _NDJSON: dict},
            parse=parse_chat,
            param_names=_OPTION_NAMES,
            streams=True,
            lengths=_LENGTHS,
        ),
        InferenceEndpoint(
            path="/api/generate",
            summary="Answer a prompt, in Ollama's format",
            body=OllamaGenerateBody,
            response_types={JSON: dict, _NDJSON: dict},
            parse=parse_generate,
            param_names=_OPTION_NAMES | {"messages": "prompt", "multi_modal_data": "images"},
            streams=True,
            lengths=_LENGTHS,
        ),
        InferenceEndpoint(
            path="/api/embed",
            summary="Turn texts into unit vectors",
            body=OllamaEmbedBody,
            parse=parse_embed,
            tasks=("embed",),
            rewrite_error=_rewrite_embed_error,
        ),
        InferenceEndpoint(
            path="/api/embeddings",
            summary="Turn one text into a vector, which is not normalized",
            body=OllamaEmbeddingsBody,
            parse=parse_embeddings,
            tasks=("embed",),
            param_names={"input": "prompt"},
            rewrite_error=_rewrite_embed_error,
        ),
    ),
    error=format_error,
    stream_error=stream_error,
    stream_type=_NDJSON,
    keep_alive=b" ",  # clients parse every line, even an empty one, but JSON may begin with spaces
    slow_fields=("tools", "format"),
    needs_json_type=False,
)
