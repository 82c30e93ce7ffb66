"""Validates a request's chat messages, tools and documents, and converts them to the form that chat templates take."""

import json
import re
from dataclasses import dataclass
from typing import Any

from octavo.core.errors import InvalidRequestError
from octavo.text.images import image_reference
from octavo.text.tokenizer import require_text

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
TOOL_RESULT_ROLES = ("tool", "function", "ipython")
MAX_MESSAGES = 32_768
MAX_ARGUMENT_NESTING = 64

# Some templates build a special token from the role, so the role cannot be arbitrary text.
_ROLES = (*SYSTEM_ROLES, "user", "assistant", *TOOL_RESULT_ROLES)
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_KEYS = {"thinking": "thinking", "reasoning": "text", "redacted_thinking": None}  # the last is encrypted
# The types of an image part, and the keys that may hold the image: OpenAI's, vLLM's and Transformers'.
IMAGE_PARTS = ("image_url", "input_image", "image_pil", "image")
_IMAGE_KEYS = ("image_url", "image_pil", "image", "url")

MAX_TOOLS = 1024
MAX_TOOL_CHARACTERS = 1 << 21  # of all definitions together, as JSON
TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")
CUSTOM_INPUT = "input"  # a custom tool is shown to the model as a function with this one string argument

_OPEN_SCHEMA_KEYWORDS = {"$ref", "additionalProperties", "allOf", "anyOf", "oneOf", "patternProperties"}


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    schema: dict[str, Any]  # the JSON schema of the arguments, for grammars
    strict: bool
    definition: dict[str, Any]  # for the chat template


def parse_tools(given: object) -> list[Tool]:
    """Validate definitions in the form that chat templates take: `{"type": "function", "function": {...}}`."""
    if not isinstance(given, list | tuple) or len(given) > MAX_TOOLS:
        raise InvalidRequestError(f"tools must be a list of at most {MAX_TOOLS} tools", "tools")
    tools: dict[str, Tool] = {}
    size = 0
    for index, definition in enumerate(given):
        param = f"tools[{index}]"
        tool = parse_tool(definition, param)
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequestError(f"two tools are named {tool.name}: rename one", f"{param}.function.name")
        if (size := size + len(dump_json(definition, param))) > MAX_TOOL_CHARACTERS:
            raise InvalidRequestError(f"tools has more than {MAX_TOOL_CHARACTERS} characters: send fewer", "tools")
    return list(tools.values())


def dump_json(value: object, param: str) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{param} must contain only JSON values: {error}", param) from None
    return require_text(text, param)


def require_function(entry: object, param: str) -> dict[str, Any]:
    """The `function` object of a tool, a tool call or a `tool_choice`, with its name validated."""
    function = entry.get("function") if isinstance(entry, dict) and entry.get("type") in (None, "function") else None
    if not isinstance(function, dict):
        raise InvalidRequestError(f'{param} must be {{"type": "function", "function": {{"name": ...}}}}', param)
    require_tool_name(function.get("name"), f"{param}.function.name")
    return function


def require_tool_name(name: object, param: str) -> str:
    if not TOOL_NAME.fullmatch(text := require_text(name, param)):
        raise InvalidRequestError(f"{param} must be 1 to 256 letters, digits or any of _ - . : /", param)
    return text


def parse_tool(definition: Any, param: str) -> Tool:
    function = require_function(definition, param)
    for key, kind, expected in (("description", str, "a string"), ("strict", bool, "true or false")):
        if not isinstance(function.get(key), kind | None):
            raise InvalidRequestError(f"{param}.function.{key} must be {expected}", f"{param}.function.{key}")
    schema = _arguments_schema(function.get("parameters"), f"{param}.function.parameters")
    fields = {key: value for key, value in function.items() if value is not None}
    return Tool(
        function["name"], schema, bool(function.get("strict")), definition | {"type": "function", "function": fields}
    )


def _arguments_schema(parameters: object, param: str) -> dict[str, Any]:
    schema = {"properties": {}} if parameters is None or parameters == {} else parameters
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"{param} must be a JSON schema", param)
    if schema.get("properties", {}) is None:  # Go clients write an empty map as null
        schema = schema | {"properties": {}}
    properties: object = schema.get("properties", {})
    required: object = schema.get("required") or []
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise InvalidRequestError(f"in {param}, properties must be an object and required a list", param)
    schema = schema | {"type": "object", "required": required}
    # A function takes only its declared arguments, unless its schema has a keyword that allows others.
    declared = "properties" in schema and all(isinstance(name, str) and name in properties for name in required)
    return (
        schema | {"additionalProperties": False} if declared and not _OPEN_SCHEMA_KEYWORDS & schema.keys() else schema
    )


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def joined_if_text(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """For a tool's result, which some templates take only as a string."""
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def thinking_part(text: str) -> dict[str, str]:
    return {"type": "thinking", "thinking": text}


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def tool_reference_text(name: str) -> str:
    """The text for a result of tool search. Nothing more is needed, since the prompt has every tool."""
    return f"The tool {name} is available."


def normalize_messages(
    messages: object, knows_developer: bool, keep_parts: bool = False, images: list[object] | None = None
) -> list[Message]:
    """Content becomes a string unless `keep_parts` is set, and tool-call arguments become dicts.

    Each image is appended to `images`, and leaves a reference in the text. Without that list, it is left out.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message", "messages")
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequestError(f"there are {len(messages)} messages: send at most {MAX_MESSAGES}", "messages")
    normalized = [
        _normalize_message(message, f"messages[{index}]", keep_parts, images) for index, message in enumerate(messages)
    ]
    if knows_developer or all(message["role"] != "developer" for message in normalized):
        return normalized
    # Many templates accept one system message only, and only at the start. Those after the first answer stay where
    # they are, since moving them would invalidate the cached prefix.
    answer = next((index for index, each in enumerate(normalized) if each["role"] == "assistant"), len(normalized))
    system = [text_of(message) for message in normalized[:answer] if message["role"] in SYSTEM_ROLES]
    others = [message for message in normalized[:answer] if message["role"] not in SYSTEM_ROLES]
    others += (each | {"role": "system"} if each["role"] == "developer" else each for each in normalized[answer:])
    return [{"role": "system", "content": "\n\n".join(system)}, *others] if system else others


def normalize_documents(documents: object) -> list[dict[str, Any]]:
    if not isinstance(documents, list | tuple) or not all(each and isinstance(each, dict) for each in documents):
        raise InvalidRequestError("documents must be a list of objects, usually with a title and text", "documents")
    dump_json(documents, "documents")
    return list(documents)


def _normalize_message(message: object, param: str, keep_parts: bool, images: list[object] | None) -> Message:
    if not isinstance(message, dict):
        raise InvalidRequestError(f"{param} must be an object with a role and content", param)
    if message.get("role") not in _ROLES:
        raise InvalidRequestError(f"{param}.role must be one of {', '.join(_ROLES)}", f"{param}.role")
    for key, advice in (("function_call", "use tool_calls"), ("audio", "leave it out")):
        if message.get(key):
            raise InvalidRequestError(f"{param}.{key} is not supported: {advice}", f"{param}.{key}")
    if message.get("content") is None and message["role"] != "assistant":
        raise InvalidRequestError(f"{param}.content is missing", f"{param}.content")
    normalized = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    content = normalized.get("content", "")
    normalized["content"], thinking = _split_content(content, f"{param}.content", keep_parts, images)
    if calls := message.get("tool_calls"):
        if message["role"] != "assistant" or not isinstance(calls, list | tuple):
            raise InvalidRequestError(
                f"{param}.tool_calls must be a list, and only in an assistant message", f"{param}.tool_calls"
            )
        normalized["tool_calls"] = [
            _normalize_tool_call(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)
        ]
    if "tool_call_id" in normalized:
        require_text(normalized["tool_call_id"], f"{param}.tool_call_id")
    if (
        reasoning := normalized.get("reasoning_content")
        or normalized.get("thinking")
        or normalized.get("reasoning")
        or thinking
    ):
        normalized |= {"reasoning_content": reasoning, "thinking": reasoning}
    if len(normalized) > 2:  # role and content have been validated already
        require_text(json.dumps(normalized, ensure_ascii=False, default=str), param)
    return normalized


def _normalize_tool_call(call: Any, param: str) -> dict[str, Any]:
    if isinstance(call, dict) and call.get("type") == "custom" and isinstance(custom := call.get("custom"), dict):
        arguments = {CUSTOM_INPUT: require_text(custom.get("input"), f"{param}.custom.input")}
        call = {"id": call.get("id"), "function": {"name": custom.get("name"), "arguments": arguments}}
    function = require_function(call, param)
    arguments = _parse_arguments(function.get("arguments"), f"{param}.function.arguments")
    id = {} if call.get("id") is None else {"id": require_text(call["id"], f"{param}.id")}
    return id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parse_arguments(given: object, param: str) -> dict[str, Any]:
    if isinstance(given, dict):
        return given
    if given is None or require_text(given, param).strip() in ("", "null"):
        return {}
    try:
        decoded = json.loads(str(given))
    except (ValueError, RecursionError):
        decoded = None
    if not isinstance(decoded, dict):
        # The model wrote these arguments, and the client must be able to send them back along with an error.
        return {"invalid_json": given}
    if is_deeper_than(MAX_ARGUMENT_NESTING, decoded):
        raise InvalidRequestError(f"{param} is nested more than {MAX_ARGUMENT_NESTING} levels deep", param)
    return decoded


def _split_content(
    content: object, param: str, keep_parts: bool, images: list[object] | None
) -> tuple[str | list[dict[str, str]], str]:
    """Split content into its text and its reasoning, which templates expect in separate fields."""
    if not isinstance(content, list | tuple):
        return require_text(content, param), ""
    texts, reasoning = [], []
    for index, part in enumerate(content):
        if isinstance(part, dict) and part.get("type") in IMAGE_PARTS:
            if images is not None:
                texts.append(image_reference(len(images)))
                images.append(_image_source(part, f"{param}[{index}]"))
        elif not (isinstance(part, dict) and str(part.get("type")) in _REASONING_KEYS):
            texts.append(_part_text(part, f"{param}[{index}]"))
        elif key := _REASONING_KEYS[part["type"]]:
            given = part.get(key)
            pieces = given if isinstance(given, list) else [given]  # Mistral's clients send a list of text parts
            reasoning += [_part_text(piece, f"{param}[{index}].{key}") for piece in pieces]
    return list(map(text_part, texts)) if keep_parts and texts else "\n".join(texts), "\n".join(reasoning)


def _image_source(part: dict[str, Any], param: str) -> object:
    given = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    if (source := given.get("url") if isinstance(given, dict) else given) is None:
        raise InvalidRequestError(f'{param}.image_url must be {{"url": ...}}', f"{param}.image_url")
    return source


def _part_text(part: object, param: str) -> str:
    if not isinstance(part, dict):
        return require_text(part, param)
    kind = str(part.get("type"))
    if kind == "tool_reference":
        return tool_reference_text(require_text(part.get("name", part.get("tool_name")), f"{param}.name"))
    if kind not in _TEXT_KEYS:
        message = f"{param}.type is {kind[:40]!a}, but only text and image parts are supported"
        raise InvalidRequestError(message, f"{param}.type")
    return require_text(part.get(_TEXT_KEYS[kind]), f"{param}.{_TEXT_KEYS[kind]}")


def is_deeper_than(levels: int, container: dict[str, Any] | list[Any]) -> bool:
    """Whether parsed JSON is nested too deeply. Breadth-first, so that deep input cannot overflow the stack."""
    level: list[Any] = [container]
    for _ in range(levels):
        groups = (item.values() if type(item) is dict else item for item in level)
        level = [item for group in groups for item in group if type(item) in (dict, list)]
    return bool(level)
