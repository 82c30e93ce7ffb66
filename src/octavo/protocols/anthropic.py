"""Parses requests of Anthropic's Messages API."""

from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from octavo.core.errors import ContextLengthError, InvalidRequestError
from octavo.engine.input_processor import InputProcessor
from octavo.engine.inputs import ChatInput
from octavo.protocols.anthropic_writer import MessageWriter, format_error, stream_error
from octavo.protocols.base import (
    JSON,
    SSE,
    ApiCall,
    ApiProtocol,
    InferenceEndpoint,
    LengthFields,
    ParsedRequest,
    TokenizerEndpoint,
    without_billing_header,
)
from octavo.protocols.body import require_countable
from octavo.protocols.parsing import (
    CHAT_ONLY_FIELDS,
    GRAMMAR_FIELDS,
    ToolChoice,
    VllmFields,
    as_function,
    ends_with_assistant,
    hosted_tool_required,
    parse_nested,
    parse_tool_config,
    reject_unless,
    thinking_variables,
    type_of,
)
from octavo.text.messages import (
    Message,
    dump_json,
    image_part,
    joined_if_text,
    require_tool_name,
    text_part,
    tool_reference_text,
)
from octavo.text.template_profile import ReasoningEffort

_CONTENT = ("text", "image", "document", "search_result", "tool_reference")
# Blocks that only Anthropic's servers can use: encrypted reasoning, and the searches that they ran.
_IGNORED = ("redacted_thinking", "server_tool_use", "web_search_tool_result", "tool_search_tool_result")
_BLOCKS = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": (*_CONTENT, "tool_result"),
    "assistant": ("text", "thinking", "tool_use", *_IGNORED),
}
# Type prefixes of the tools that Anthropic runs itself. A date follows each.
_HOSTED = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_")


class _TurnOutput(msgspec.Struct):
    effort: ReasoningEffort | None = None


class _Turn(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Any] = ""
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _TurnOutput | None = None


class _Text(msgspec.Struct):
    text: str


class _Document(msgspec.Struct):
    source: dict[str, Any]
    title: str = ""
    context: str = ""


class _Source(msgspec.Struct):
    data: str = ""
    content: str | list[Any] = []


class _Image(msgspec.Struct):
    source: dict[str, Any]


class _Base64Source(msgspec.Struct):
    data: str


class _UrlSource(msgspec.Struct):
    url: str


class _SearchResult(msgspec.Struct):
    content: list[Any]
    title: str = ""
    source: str = ""


class _ToolReference(msgspec.Struct):
    tool_name: str


class _Thinking(msgspec.Struct):
    thinking: str


class _ToolUse(msgspec.Struct):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(msgspec.Struct):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


class _Tool(msgspec.Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None
    input_examples: list[Any] = []


class _ToolChange(msgspec.Struct):
    name: str = ""
    definition: Any = None


class _MessageConverter:
    """Converts messages and tools to OpenAI's format together, since a system message may change the tools."""

    def __init__(self, system: str | list[Any] | None, turns: list[Any], tools: list[Any]) -> None:
        if not turns:
            raise InvalidRequestError("messages must be a list of at least one message", "messages")
        self.effort: ReasoningEffort | None = None
        self.hosted_tools: set[str] = set()  # the names of those that are left out
        self._tools = [tool for index, raw in enumerate(tools) if (tool := self._tool(raw, f"tools[{index}]"))]
        self._added: dict[str, dict[str, Any]] = {}
        self._removed: set[str] = set()
        self._called: dict[str, str] = {}  # the tool of each call, by its id
        self._messages: list[Message] = []
        if system := without_billing_header(system):
            self._messages.append({"role": "system", "content": list(map(text_part, _texts(system, "system")))})
        read = [parse_nested(raw, _Turn, f"messages[{index}]") for index, raw in enumerate(turns)]
        last_user = max((index for index, turn in enumerate(read) if turn.role == "user"), default=0)
        for index, turn in enumerate(read):
            self._read_turn(turn, f"messages[{index}]", turn.clear_at == "next_user_message" and index < last_user)
        if not self._messages:
            raise InvalidRequestError("messages has no content: send a message of the user", "messages")

    def messages(self) -> list[Message]:
        """Consecutive turns of one role are merged. A tool's result is a message of its own."""
        return [
            each | {"reasoning": "\n".join(each["reasoning"])} if "reasoning" in each else each
            for each in self._messages
        ]

    def tools(self) -> list[dict[str, Any]]:
        tools = [tool for tool in self._tools if tool["function"]["name"] not in self._added]
        return [tool for tool in (*tools, *self._added.values()) if tool["function"]["name"] not in self._removed]

    def _read_turn(self, turn: _Turn, turn_param: str, cleared: bool) -> None:
        self.effort = (turn.output_config and turn.output_config.effort) or self.effort
        if turn.role == "system" and not turn.content:
            return
        for position, block in enumerate(_blocks(turn.content) or [text_part("")]):
            kind = type_of(block, _BLOCKS[turn.role], param := f"{turn_param}.content[{position}]")
            if kind == "tool_result":
                self._add_result(parse_nested(block, _ToolResult, param), param)
            elif kind in ("tool_addition", "tool_removal"):
                self._change_tools(kind, block.get("tool"), f"{param}.tool")
            elif not cleared and kind not in _IGNORED:
                self._add(turn.role, kind, block, param)

    def _add(self, role: str, kind: str, block: object, param: str) -> None:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        message = self._messages[-1]
        if kind == "thinking":
            message.setdefault("reasoning", []).append(parse_nested(block, _Thinking, param).thinking)
        elif kind == "tool_use":
            use = parse_nested(block, _ToolUse, param)
            dump_json(use.input, f"{param}.input")
            self._called[use.id] = require_tool_name(use.name, f"{param}.name")
            message.setdefault("tool_calls", []).append(as_function(use.id, name=use.name, arguments=use.input))
        else:
            message["content"].append(_part(kind, block, param))

    def _add_result(self, result: _ToolResult, param: str) -> None:
        blocks = {f"{param}.content[{position}]": block for position, block in enumerate(_blocks(result.content))}
        content = joined_if_text([_part(type_of(block, _CONTENT, at), block, at) for at, block in blocks.items()])
        if result.is_error:  # templates have no other place for it
            content = f"Error: {content}" if isinstance(content, str) else [text_part("Error: "), *content]
        id = result.tool_use_id
        self._messages.append({"role": "tool", "content": content, "tool_call_id": id, "name": self._called.get(id)})

    def _change_tools(self, kind: str, raw: object, param: str) -> None:
        defines = type_of(raw, ("tool_reference", "tool_definition"), param) == "tool_definition"
        change = parse_nested(raw, _ToolChange, param)
        name = change.name
        if defines and (tool := self._tool(change.definition, f"{param}.definition")):
            self._added[name := tool["function"]["name"]] = tool
        if kind == "tool_removal":
            self._removed.add(name)
        else:
            self._removed.discard(name)

    def _tool(self, raw: object, param: str) -> dict[str, Any] | None:
        if isinstance(raw, dict) and str(raw.get("type")).startswith(_HOSTED):
            self.hosted_tools.add(str(raw.get("name")))
            return None
        type_of(raw, ("custom",), param, default="custom")
        tool = parse_nested(raw, _Tool, param)
        description = tool.description
        if tool.input_examples:
            examples = dump_json(tool.input_examples, f"{param}.input_examples")
            description = f"{description or ''}\nExamples of its arguments: {examples}".lstrip()
        return as_function(name=tool.name, description=description, parameters=tool.input_schema, strict=tool.strict)


def _blocks(content: str | list[Any]) -> list[Any]:
    return [text_part(content)] if isinstance(content, str) else content


def _part(kind: str, block: object, param: str) -> dict[str, Any]:
    if kind != "image":
        return text_part(_text(kind, block, param))
    source = parse_nested(block, _Image, param).source
    if type_of(source, ("base64", "url"), param := f"{param}.source") == "url":
        return image_part(parse_nested(source, _UrlSource, param).url)
    return image_part(f"data:;base64,{parse_nested(source, _Base64Source, param).data}")


def _texts(content: str | list[Any], param: str) -> list[str]:
    return [
        _text(type_of(block, ("text",), f"{param}[{position}]"), block, f"{param}[{position}]")
        for position, block in enumerate(_blocks(content))
    ]


def _text(kind: str, block: object, param: str) -> str:
    if kind == "text":
        return parse_nested(block, _Text, param).text
    if kind == "tool_reference":
        return tool_reference_text(parse_nested(block, _ToolReference, param).tool_name)
    if kind == "search_result":
        result = parse_nested(block, _SearchResult, param)
        lines = [result.title, result.source, *_texts(result.content, f"{param}.content")]
    else:
        document = parse_nested(block, _Document, param)
        type_of(document.source, ("text", "content"), param := f"{param}.source")
        source = parse_nested(document.source, _Source, param)
        lines = [document.title, document.context, source.data, *_texts(source.content, f"{param}.content")]
    return "\n".join(filter(None, lines))


_UNSUPPORTED: dict[str, tuple[Any, ...]] = CHAT_ONLY_FIELDS | {
    **dict.fromkeys(("compaction", "container", "thread"), ()),
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
}
_PARAM_NAMES = {
    "stop": "stop_sequences",
    "thinking_token_budget": "thinking.budget_tokens",
    ".function.parameters": ".input_schema",
    ".function": "",
}


class MessagesToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def to_openai(self) -> ToolChoice:
        return as_function(name=self.name) if self.type == "tool" else "required" if self.type == "any" else self.type


class MessagesThinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    display: str | None = None  # every value except "omitted" returns all the thinking


class MessagesFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class MessagesOutput(msgspec.Struct):
    effort: ReasoningEffort | None = None
    format: MessagesFormat | None = None
    task_budget: Any = None


class CountTokensBody(VllmFields, kw_only=True):
    messages: list[Any]
    system: str | list[Any] | None = None
    tools: list[Any] | None = None
    tool_choice: MessagesToolChoice = msgspec.field(default_factory=MessagesToolChoice)
    thinking: MessagesThinking | None = None
    output_config: MessagesOutput = msgspec.field(default_factory=MessagesOutput)
    output_format: MessagesFormat | None = None  # the older name of output_config.format
    metadata: Any = None
    context_management: Any = None  # accepted and ignored, since it only saves context
    max_tokens: int = 0
    stop_sequences: list[str] | None = None

    def chat(self) -> ChatInput:
        reject_unless(self.output_config.task_budget, (), "output_config.task_budget")
        chat, choice = _MessageConverter(self.system, self.messages, self.tools or []), self.tool_choice
        messages, tools, effort = chat.messages(), chat.tools(), chat.effort or self.output_config.effort
        if chat.hosted_tools and (choice.name in chat.hosted_tools or (choice.type == "any" and not tools)):
            raise hosted_tool_required()
        prefilled = ends_with_assistant(messages)
        enabled = self.thinking.type != "disabled" if self.thinking else None
        return ChatInput(
            messages=messages,
            tools=tools,
            tool_config=parse_tool_config(tools, choice.to_openai(), not choice.disable_parallel_tool_use),
            template_kwargs=thinking_variables(effort, enabled) | (self.chat_template_kwargs or {}),
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
        )


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: int = msgspec.field()  # required here


def parse_messages(call: ApiCall) -> ParsedRequest:
    body = call.parse_body(MessagesBody, _UNSUPPORTED)
    if body.output_config.format and body.output_format:
        raise InvalidRequestError("output_format gives the output a second format: send only one", "output_format")
    thinking, output_format = body.thinking, body.output_config.format or body.output_format
    source = body.to_input(
        body.chat(),
        {"json": output_format.schema} if output_format else {},
        "output_format" if body.output_format else "output_config.format",
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        thinking_token_budget=thinking.budget_tokens if thinking and thinking.type == "enabled" else None,
    )
    hide_thinking = bool(thinking and thinking.display == "omitted")
    return ParsedRequest(source, partial(MessageWriter, call, streaming=body.stream, hide_thinking=hide_thinking))


def _count_tokens(call: ApiCall, processor: InputProcessor) -> dict[str, int]:
    require_countable(call.body_size, call.ctx.fields)
    chat = call.parse_body(CountTokensBody, _UNSUPPORTED).chat()
    return {"input_tokens": len(processor.tokenize_chat(chat, load_images=call.load_images).token_ids)}


def _rewrite_error(error: InvalidRequestError) -> Exception:
    """Agents compact their history when they see Anthropic's own words for a prompt that is too long."""
    if not isinstance(error, ContextLengthError):
        return error
    return ContextLengthError(f"prompt is too long: {error.length} tokens > {error.most} maximum; {error}")


PROTOCOL = ApiProtocol(
    endpoints=(
        InferenceEndpoint(
            path="/v1/messages",
            summary="Answer a conversation, in Anthropic's format",
            body=MessagesBody,
            response_types={JSON: dict, SSE: dict},
            parse=parse_messages,
            param_names=_PARAM_NAMES,
            rewrite_error=_rewrite_error,
            lengths=LengthFields(("max_tokens",)),
        ),
        TokenizerEndpoint(
            path="/v1/messages/count_tokens",
            summary="Count the tokens of a conversation",
            body=CountTokensBody,
            response_types={JSON: dict[str, int]},
            handle=_count_tokens,
            tasks=("generate",),
            param_names=_PARAM_NAMES,
        ),
    ),
    error=format_error,
    stream_error=stream_error,
    slow_fields=("tools", "messages.content.tool", "output_config.format", "output_format", *GRAMMAR_FIELDS),
)
