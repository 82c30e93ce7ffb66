"""Content blocks and tools, in the form that chat templates take."""

from typing import Any, Literal

import msgspec

from octavo.api.dialects.common.conversation import as_function
from octavo.api.dialects.common.fields import read_inner, refuse_unless, type_of
from octavo.core.errors import InvalidRequestError
from octavo.text.messages import Message, text_part
from octavo.text.tools import json_text, require_tool_name

_BLOCKS = {"system": ("text",), "user": ("text", "tool_result"), "assistant": ("text", "thinking", "tool_use")}


class _Turn(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Any]
    clear_at: str | None = None
    output_config: Any = None


class _Text(msgspec.Struct):
    text: str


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
    input_examples: list[Any] | None = None


def read_messages(system: str | list[Any] | None, turns: list[Any]) -> list[Message]:
    """Neighbouring turns of one role become one. A tool's result is a message of its own."""
    if not turns:
        raise InvalidRequestError("messages must be a list of at least one message", "messages")
    messages: list[Message] = []
    if system:
        messages.append({"role": "system", "content": list(map(text_part, _texts(system, "system")))})
    called: dict[str, str] = {}
    for index, given in enumerate(turns):
        turn = read_inner(given, _Turn, f"messages[{index}]")
        refuse_unless(turn.clear_at, ("never",), f"messages[{index}].clear_at")
        refuse_unless(turn.output_config, ({},), f"messages[{index}].output_config")
        for place, block in enumerate(_blocks(turn.content) or [text_part("")]):
            param = f"messages[{index}].content[{place}]"
            kind = type_of(block, _BLOCKS[turn.role], param)
            if kind == "tool_result":
                messages.append(_result(read_inner(block, _ToolResult, param), called, param))
                continue
            if not messages or messages[-1]["role"] != turn.role:
                messages.append({"role": turn.role, "content": []})
            _add(messages[-1], kind, block, called, param)
    return [each | {"reasoning": "\n".join(each["reasoning"])} if "reasoning" in each else each for each in messages]


def read_tool(given: object, param: str) -> dict[str, Any]:
    type_of(given, ("custom",), param, default="custom")
    tool = read_inner(given, _Tool, param)
    refuse_unless(tool.input_examples, ([],), f"{param}.input_examples")
    return as_function(name=tool.name, description=tool.description, parameters=tool.input_schema, strict=tool.strict)


def _add(message: dict[str, Any], kind: str, block: object, called: dict[str, str], param: str) -> None:
    if kind == "text":
        message["content"].append(text_part(read_inner(block, _Text, param).text))
    elif kind == "thinking":
        message.setdefault("reasoning", []).append(read_inner(block, _Thinking, param).thinking)
    else:
        use = read_inner(block, _ToolUse, param)
        json_text(use.input, f"{param}.input")
        called[use.id] = require_tool_name(use.name, f"{param}.name")
        message.setdefault("tool_calls", []).append(as_function(use.id, name=use.name, arguments=use.input))


def _result(result: _ToolResult, called: dict[str, str], param: str) -> Message:
    text = "\n".join(_texts(result.content, f"{param}.content"))
    content = f"Error: {text}" if result.is_error else text  # templates have no other place for it
    id = result.tool_use_id
    return {"role": "tool", "content": content, "tool_call_id": id, "name": called.get(id)}


def _blocks(content: str | list[Any]) -> list[Any]:
    return [text_part(content)] if isinstance(content, str) else content


def _texts(content: str | list[Any], param: str) -> list[str]:
    texts = []
    for place, block in enumerate(_blocks(content)):
        type_of(block, ("text",), f"{param}[{place}]")
        texts.append(read_inner(block, _Text, f"{param}[{place}]").text)
    return texts
