"""Converts the tools and items of the Responses API to the format of OpenAI's chat, which chat templates take."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from octavo.core.errors import InvalidRequestError
from octavo.protocols.parsing import (
    AllowedTools,
    ToolChoice,
    as_function,
    custom_as_function,
    hosted_tool_required,
    only_allowed,
    parse_nested,
    reject_unless,
    type_of,
)
from octavo.text.messages import (
    CUSTOM_INPUT,
    Message,
    dump_json,
    image_part,
    joined_if_text,
    parse_tool,
    require_tool_name,
    text_part,
    tool_reference_text,
)
from octavo.text.tokenizer import require_text

TOOL_SEARCH = "tool_search"

# Type prefixes of the tools that OpenAI runs itself. A date follows some.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "programmatic_tool_calling")

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]


class Callee(NamedTuple):
    """A tool as the caller knows it."""

    call_type: CallType
    name: str
    namespace: str | None = None


class _Namespace(msgspec.Struct):
    name: str
    tools: list[Any]
    description: str = ""


class _Named(msgspec.Struct):
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def is_hosted(tool: object) -> bool:
    if not isinstance(tool, dict):
        return False
    kind = str(tool.get("type"))
    return tool.get("execution") != "client" if kind == TOOL_SEARCH else kind.startswith(_HOSTED)


def functions_of(tools: list[Any], param: str) -> Iterator[tuple[dict[str, Any], Callee]]:
    """Hosted tools are left out."""
    for index, tool in enumerate(tools):
        if is_hosted(tool):
            continue
        kind = type_of(tool, ("function", "custom", "namespace", TOOL_SEARCH), tool_param := f"{param}[{index}]")
        if kind != "namespace":
            yield _function(tool, kind, tool_param)
            continue
        group = parse_nested(tool, _Namespace, tool_param)
        require_tool_name(group.name, f"{tool_param}.name")
        for position, inner in enumerate(group.tools):
            inner_kind = type_of(inner, ("function", "custom"), inner_param := f"{tool_param}.tools[{position}]")
            definition, callee = _function(inner, inner_kind, inner_param)
            function = definition["function"]
            function["name"] = function_name(callee.name, group.name)
            if group.description and not position:  # once is enough, and it can be long
                function["description"] = f"{group.name}: {group.description}\n{function.get('description') or ''}"
            yield definition, callee._replace(namespace=group.name)


def _function(tool: dict[str, Any], kind: str, param: str) -> tuple[dict[str, Any], Callee]:
    call_type: CallType
    if kind == "custom":
        definition, call_type = custom_as_function(tool, param), "custom_tool_call"
    else:
        fields = {key: tool[key] for key in ("name", "description", "parameters", "strict") if key in tool}
        definition = as_function(**({"name": TOOL_SEARCH} if kind == TOOL_SEARCH else {}) | fields)
        call_type = "tool_search_call" if kind == TOOL_SEARCH else "function_call"
    return definition, Callee(call_type, parse_tool(definition, param).name)


class ResponseTools:
    """`added` are the tools that items of the input bring. Each replaces an earlier one of its name."""

    def __init__(self, raw: list[Any], added: list[Any]) -> None:
        later = {each[0]["function"]["name"]: each for each in functions_of(added, "input.tools")}
        pairs = [each for each in functions_of(raw, "tools") if each[0]["function"]["name"] not in later]
        pairs += later.values()
        self._functions = [definition for definition, _ in pairs]
        self._has_hosted = any(map(is_hosted, raw))
        # Prompts mention a tool by its own name, so a model may call it without its namespace.
        self._callees = {callee.name: callee for _, callee in reversed(pairs)}
        self._callees |= {definition["function"]["name"]: callee for definition, callee in pairs}

    def callee(self, name: str) -> Callee:
        return self._callees.get(name) or Callee("function_call", name)

    def to_openai(self, choice: ToolChoice) -> tuple[list[Any], ToolChoice]:
        """The tools and the tool choice, in the format of OpenAI's chat."""
        functions = self._functions
        if is_hosted(choice):
            raise hosted_tool_required()
        if isinstance(choice, dict):
            if type_of(choice, ("function", "custom", "allowed_tools"), "tool_choice") != "allowed_tools":
                return functions, as_function(name=self._chosen(choice, "tool_choice"))
            allowed = parse_nested(choice, AllowedTools, "tool_choice")
            names = [self._chosen(tool, "tool_choice.tools") for tool in allowed.tools if not is_hosted(tool)]
            functions, choice = only_allowed(functions, names), allowed.mode
        if choice == "required" and self._has_hosted and not functions:
            raise hosted_tool_required()
        return functions, choice

    def _chosen(self, tool: object, param: str) -> str:
        named = parse_nested(tool, _Named, param)
        callee = self.callee(function_name(named.name, named.namespace))
        return function_name(callee.name, callee.namespace)


_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_NO_MESSAGE = ("additional_tools", "web_search_call")  # the latter ran on another server, and holds no results
_ITEMS = ("message", "reasoning", *_CALLS, *_RESULTS, *_NO_MESSAGE, "item_reference")
_PARTS = ("input_text", "output_text", "text", "refusal", "input_image")


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]


class _Reasoning(msgspec.Struct):
    content: list[Any] = []
    summary: list[Any] = []


class _ToolCall(msgspec.Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""  # of a custom tool


class _Result(msgspec.Struct):
    output: str | list[Any]
    call_id: str = ""
    name: str | None = None


class _Search(msgspec.Struct):
    """A search for tools, or the tools that an item brings."""

    call_id: str = ""
    arguments: Any = None
    tools: list[Any] = []


class _Reference(msgspec.Struct):
    id: str


def resolve_references(items: list[Any], look_up: Callable[[str, str], object]) -> list[Any]:
    """Replace each reference with the stored item. `look_up` takes its id, and the field that holds that."""
    resolved, seen = [], set()
    for index, item in enumerate(items):
        if _kind(item, param := f"input[{index}]") == "item_reference":
            if (id := parse_nested(item, _Reference, param).id) in seen:
                raise InvalidRequestError(f"{param} refers to an item a second time: refer to each once", param)
            seen.add(id)
            item = look_up(id, f"{param}.id")
        resolved.append(item)
    return resolved


def added_tools(items: list[Any]) -> list[Any]:
    """The tools that the items add to those of the request."""
    tools: list[Any] = []
    for index, item in enumerate(items):
        if _kind(item, param := f"input[{index}]") in ("additional_tools", "tool_search_output"):
            added = parse_nested(item, _Search, param).tools
            dump_json(added, f"{param}.tools")
            list(functions_of(added, f"{param}.tools"))  # only here can an error say which item is at fault
            tools += added
    return tools


def convert_items(items: Iterable[Any], earlier: list[Message]) -> list[Message]:
    """Append the items to the `earlier` messages. The reasoning, text and calls of one answer become one message."""
    messages = list(earlier)
    called = {call["id"]: call["function"]["name"] for each in earlier for call in each.get("tool_calls", ())}
    answer: Message | None = None
    for index, item in enumerate(items):
        kind = _kind(item, param := f"input[{index}]")
        if kind in _NO_MESSAGE:
            continue
        if kind in _RESULTS:
            answer = None
            result = _result(kind, item, param)
            content, id = joined_if_text(_parts(result.output, f"{param}.output")), result.call_id
            name = called.get(id, result.name)
            messages.append({"role": "tool", "content": content, "tool_call_id": id, "name": name})
        elif kind == "message" and (message := parse_nested(item, _Message, param)).role != "assistant":
            answer = None
            messages.append({"role": message.role, "content": _parts(message.content, f"{param}.content")})
        else:
            # An answer reasons only at its start, and its text is in one piece unless calls stand between.
            if answer is None or kind == "reasoning" or (kind == "message" and _is_plain(answer)):
                messages.append(answer := {"role": "assistant", "content": []})
            _add(answer, kind, item, called, param)
    return messages


def _kind(item: object, param: str) -> str:
    refers = isinstance(item, dict) and item.keys() - {"type"} == {"id"}
    return type_of(item, _ITEMS, param, default="item_reference" if refers else "message")


def _is_plain(answer: Message) -> bool:
    return bool(answer["content"]) and "tool_calls" not in answer


def _add(answer: Message, kind: str, item: object, called: dict[str, str], param: str) -> None:
    if kind == "message":
        answer["content"] += _parts(parse_nested(item, _Message, param).content, f"{param}.content")
    elif kind == "reasoning":
        reasoning = parse_nested(item, _Reasoning, param)
        texts = _texts(reasoning.content, f"{param}.content", ("reasoning_text",))
        answer["reasoning"] = "\n".join(texts or _texts(reasoning.summary, f"{param}.summary", ("summary_text",)))
    else:
        id, name, arguments = _call(kind, item, param)
        called[id] = require_tool_name(name, f"{param}.name")
        answer.setdefault("tool_calls", []).append(as_function(id, name=name, arguments=arguments))


def _call(kind: str, item: object, param: str) -> tuple[str, str, object]:
    """Its id, the name of its function, and its arguments."""
    if kind == "tool_search_call":
        search = parse_nested(item, _Search, param)
        return search.call_id, TOOL_SEARCH, dump_json(search.arguments, f"{param}.arguments")
    call = parse_nested(item, _ToolCall, param)
    arguments = {CUSTOM_INPUT: call.input} if kind == "custom_tool_call" else call.arguments
    return call.call_id, function_name(call.name, call.namespace), arguments


def _result(kind: str, item: object, param: str) -> _Result:
    if kind != "tool_search_output":
        return parse_nested(item, _Result, param)
    search = parse_nested(item, _Search, param)
    names = [definition["function"]["name"] for definition, _ in functions_of(search.tools, f"{param}.tools")]
    return _Result("\n".join(map(tool_reference_text, names)) or "No tool was found.", search.call_id)


def _parts(content: str | list[Any], param: str, kinds: tuple[str, ...] = _PARTS) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [text_part(content)]
    parts = []
    for position, part in enumerate(content):
        kind = type_of(part, kinds, part_param := f"{param}[{position}]")
        if kind == "input_image":
            reject_unless(part.get("file_id"), (), f"{part_param}.file_id")
            parts.append(image_part(require_text(part.get("image_url"), f"{part_param}.image_url")))
        else:
            key = "refusal" if kind == "refusal" else "text"
            parts.append(text_part(require_text(part.get(key), f"{part_param}.{key}")))
    return parts


def _texts(content: list[Any], param: str, kinds: tuple[str, ...]) -> list[str]:
    return [part["text"] for part in _parts(content, param, kinds)]
