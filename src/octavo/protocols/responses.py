"""Parses requests of OpenAI's Responses API."""

from functools import cache, partial
from typing import Annotated, Any, Literal

import msgspec

from octavo.core.errors import InvalidRequestError
from octavo.engine.input_processor import ProcessedInput
from octavo.engine.inputs import ChatInput
from octavo.protocols.base import (
    JSON,
    SSE,
    ApiCall,
    ApiProtocol,
    InferenceEndpoint,
    LengthFields,
    ParsedRequest,
    ResponseWriter,
)
from octavo.protocols.errors import HttpError
from octavo.protocols.parsing import (
    CHAT_ONLY_FIELDS,
    GRAMMAR_FIELDS,
    ToolChoice,
    VllmFields,
    non_null,
    parse_tool_config,
    reject_unless,
    thinking_variables,
)
from octavo.protocols.response_store import StoredResponse
from octavo.protocols.responses_items import ResponseTools, added_tools, convert_items, is_hosted, resolve_references
from octavo.protocols.responses_writer import ResponsesWriter, format_error, response_of_item, stream_error
from octavo.text.messages import Message, dump_json
from octavo.text.template_profile import ReasoningEffort
from octavo.text.tokenizer import require_text

_LOGPROBS = "message.output_text.logprobs"
_UNSUPPORTED = CHAT_ONLY_FIELDS | {
    **dict.fromkeys(("conversation", "messages", "moderation", "prompt"), ()),
    "background": (False,),
}

Metadata = Annotated[
    dict[Annotated[str, msgspec.Meta(max_length=64)], Annotated[str, msgspec.Meta(max_length=512)]],
    msgspec.Meta(max_length=16),
]


class ResponsesFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None  # a schema is enforced either way

    def requested(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else {}
        if self.schema is None:
            raise InvalidRequestError("text.format needs a schema for this type", "text.format")
        return {"json": self.schema}


class ResponsesText(msgspec.Struct):
    format: ResponsesFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None  # has no effect: only OpenAI's models are trained for it


class ResponsesReasoning(msgspec.Struct):
    effort: ReasoningEffort | None = None
    context: str | None = None  # has no effect: the chat template decides which earlier reasoning is shown
    mode: str | None = None


class ResponsesBody(VllmFields, kw_only=True):
    input: str | list[Any] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: Metadata = msgspec.field(default_factory=dict)
    user: Any = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    stop: str | list[str] | None = None
    tools: list[Any] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: ResponsesText = msgspec.field(default_factory=ResponsesText)
    reasoning: ResponsesReasoning = msgspec.field(default_factory=ResponsesReasoning)
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Any = None  # accepted and ignored, since it only saves context

    @property
    def format(self) -> ResponsesFormat:
        return self.text.format or ResponsesFormat()

    def echo(self, processed: ProcessedInput) -> dict[str, Any]:
        """The settings, as a response repeats them."""
        names = ("instructions", "previous_response_id", "store", "metadata", "max_output_tokens", "top_logprobs")
        settings = {name: getattr(self, name) for name in (*names, "tool_choice", "parallel_tool_calls")}
        settings["tools"] = [tool for tool in self.tools if not is_hosted(tool)]
        output_format = non_null(self.format, *self.format.__struct_fields__)
        settings["text"] = {"format": output_format} | non_null(self.text, "verbosity")
        for name, value in settings.items():
            dump_json(value, name)
        if self.max_output_tokens:
            settings["max_output_tokens"] = processed.max_tokens
        params = processed.params
        effective = {"temperature": params.temperature, "top_p": params.top_p, "truncation": self.truncation}
        return settings | effective | {"background": False, "reasoning": {"effort": self.reasoning.effort}}


def parse_response(call: ApiCall) -> ParsedRequest:
    body = call.parse_body(ResponsesBody, _UNSUPPORTED)
    reject_unless(body.reasoning.mode, ("standard",), "reasoning.mode")
    history, added = _history(call, body)
    tools = ResponseTools(body.tools, added)
    functions, tool_choice = tools.to_openai(body.tool_choice)
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    chat = ChatInput(
        messages=instructions + history,
        tools=functions,
        tool_config=parse_tool_config(functions, tool_choice, body.parallel_tool_calls),
        template_kwargs=thinking_variables(body.reasoning.effort) | (body.chat_template_kwargs or {}),
    )
    logprobs = body.top_logprobs if _LOGPROBS in body.include or body.top_logprobs else None
    source = body.to_input(
        chat,
        body.format.requested(),
        "text.format",
        max_tokens=body.max_output_tokens,
        stop=body.stop,
        logprobs=logprobs,
    )
    source.fit_context = body.truncation == "auto"

    def make_writer(processed: ProcessedInput) -> ResponseWriter:
        if logprobs is not None and (config := processed.parser_config) and config.needs_parsing:
            param = "top_logprobs" if body.top_logprobs else "include"
            raise InvalidRequestError(f"{param} cannot give logprobs with tools or reasoning here: use chat", param)
        store = partial(_store, call, history, added) if body.store else None
        return ResponsesWriter(call, processed, tools, body.echo(processed), store, streaming=body.stream)

    return ParsedRequest(source, make_writer)


def _history(call: ApiCall, body: ResponsesBody) -> tuple[list[Message], list[Any]]:
    """The conversation without its instructions, which apply to one response only, and the tools that it adds."""
    stored = partial(call.server.response_store.get, call.ctx.tenant.owner, since=call.ctx.tenant.since)

    @cache
    def outputs(response_id: str) -> dict[str, Any]:
        return {item["id"]: item for item in msgspec.json.decode(stored(response_id, "input").response)["output"]}

    def look_up(id: str, param: str) -> object:
        if (item := outputs(response_of_item(id)).get(id)) is None:
            raise HttpError(404, f"there is no item `{id[:100]}`: send the item itself", param)
        return item

    if isinstance(body.input, str):
        items = [{"role": "user", "content": require_text(body.input, "input")}]
    else:
        items = resolve_references(body.input, look_up)
    previous = body.previous_response_id
    earlier = stored(previous, "previous_response_id") if previous else StoredResponse(b"{}", b"[]", b"[]")
    if not (messages := convert_items(items, msgspec.json.decode(earlier.messages))):
        raise InvalidRequestError("input must be a string, or a list of at least one message", "input")
    return messages, msgspec.json.decode(earlier.tools) + added_tools(items)


def _store(call: ApiCall, history: list[Message], tools: list[Any], response: dict[str, Any]) -> None:
    stored = StoredResponse(*map(msgspec.json.encode, (response, convert_items(response["output"], history), tools)))
    call.save = partial(call.server.response_store.put, call.ctx.tenant.owner, response["id"], stored)


PROTOCOL = ApiProtocol(
    endpoints=(
        InferenceEndpoint(
            path="/v1/responses",
            summary="Answer a conversation, or continue a stored one",
            body=ResponsesBody,
            response_types={JSON: dict, SSE: dict},
            parse=parse_response,
            param_names={"messages": "input", ".function": ""},
            lengths=LengthFields(("max_output_tokens",)),
        ),
    ),
    error=format_error,
    stream_error=stream_error,
    third_parties_serve_it=True,
    slow_fields=("tools", "text.format", *GRAMMAR_FIELDS, "previous_response_id", "input.tools", "input.id"),
)
