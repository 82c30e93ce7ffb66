"""Renders a chat with its template, and makes sure that the template drops nothing.

Templates reject or silently drop messages under all sorts of conditions. So the chat is first rendered with a unique
marker in place of every text, and its messages are rearranged step by step until all the markers appear.
"""

import json
import re
import secrets
from collections.abc import Sequence
from enum import IntEnum, auto
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from octavo.core.cancellation import check_cancelled
from octavo.core.errors import InvalidRequestError
from octavo.text.chat_template import TemplateLimitError
from octavo.text.images import IMAGE_REFERENCE
from octavo.text.messages import SYSTEM_ROLES, TOOL_RESULT_ROLES, Message, text_of, text_part, thinking_part
from octavo.text.template_profile import TemplateProfile, inline_tool_calls
from octavo.text.tool_loops import preserve_tool_loops
from octavo.text.tool_parsers import SMOLLM2

_FILLER = " "  # the content of a message that only keeps roles alternating. Some templates reject an empty one
_TAIL_CHARS = 64  # how much of each message `_contains_every_message` looks for

# For templates without tool support. SmolLM2 was trained with a system prompt of this form.
_TOOL_PROMPT = """\
You can call functions to carry out the user's request. These are the tools at your disposal:
<tools>{tools}</tools>

To call one or more of them, reply with a JSON list in exactly this format, and with no other text:
<tool_call>[
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
]</tool_call>
Give each argument the type that its tool declares. If none of the functions fits the request, do not call one: \
say so, or answer in plain words."""
# Small models were not trained on tool results, and repeat one that is given in tags.
_TOOL_RESULT = "The function returned: {}"
_AFTER_TOOL_RESULTS = "Use this to answer my request in plain words, or call another function if you need more."


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]
    documents: list[dict[str, Any]]
    variables: dict[str, Any]


class _Layout(IntEnum):
    """How far the messages are rearranged. Each layout includes the changes of the ones before it."""

    AS_GIVEN = auto()
    ONE_SYSTEM_MESSAGE = auto()
    SAME_ROLES_MERGED = auto()
    ALTERNATING_ROLES = auto()


def render_chat(profile: TemplateProfile, chat: Chat, *, continue_final_message: bool) -> str:
    """The result has the same image references as the messages."""

    def render(layout: _Layout) -> str:
        variables = _template_variables(profile, chat, layout)
        images = _image_indices(variables["messages"]) if profile.images else []
        if images:
            variables["messages"] = [_with_image_parts(profile, message) for message in variables["messages"]]
        if continue_final_message:
            prompt = _render_for_continuation(profile, variables)
        else:
            prompt = profile.template.render(variables)
        if profile.reasoning_parser:
            prompt = preserve_tool_loops(profile.template, variables, prompt)
        return _restore_references(profile, prompt, images) if images else prompt

    if _is_plain_chat(chat) and _contains_every_message(prompt := render(_Layout.AS_GIVEN), chat.messages):
        return prompt  # the common case needs only one rendering
    return render(_find_layout(profile, chat))


def _image_indices(messages: Sequence[Message]) -> list[int]:
    parts = (part for message in messages for part in _with_content_parts(message)["content"])
    return [int(index) for part in parts for index in IMAGE_REFERENCE.findall(part.get("text", ""))]


def _with_image_parts(profile: TemplateProfile, message: Message) -> Message:
    """Replace references by image parts or, where the template would drop those, by its text for an image."""
    if not _image_indices([message]):
        return message
    given = _with_content_parts(message)["content"]
    if message["role"] not in profile.roles_with_image_parts:
        texts = [IMAGE_REFERENCE.sub(lambda _: profile.image_text, part["text"]) for part in given if "text" in part]
        text = "\n".join(texts)
        return message | {"content": [text_part(text)] if profile.content_parts == "always" else text}
    parts = []
    for part in given:
        if len(pieces := IMAGE_REFERENCE.split(part.get("text", ""))) == 1:
            parts.append(part)
        else:  # texts and indices alternate
            parts += [{"type": "image"} if at % 2 else text_part(piece) for at, piece in enumerate(pieces) if piece]
    return message | {"content": parts}


def _restore_references(profile: TemplateProfile, prompt: str, images: list[int]) -> str:
    assert profile.images
    if (restored := profile.images.with_references(prompt, images)) is None:
        raise InvalidRequestError(
            "the chat template does not show every image to the model once: move the images into a user message",
            "messages",
        )
    return restored


def _is_plain_chat(chat: Chat) -> bool:
    """An optional system message, then user and assistant messages of plain text in turn. Every template takes that."""
    messages = chat.messages
    turns = messages[messages[0]["role"] == "system" :]
    return (
        bool(turns)
        and not (chat.tools or chat.documents)
        and all(message["role"] == ("user", "assistant")[index % 2] for index, message in enumerate(turns))
        and all(message["content"] and "tool_calls" not in message for message in messages)
        and all(isinstance(message["content"], str) or len(message["content"]) == 1 for message in messages)
    )


def _contains_every_message(prompt: str, messages: Sequence[Message]) -> bool:
    """A quick check that the messages appear in order. It looks for their ends, as templates may strip reasoning."""
    position = 0
    for message in messages:
        tail = text_of(message).strip()[-_TAIL_CHARS:]
        if (position := prompt.find(tail, position)) < 0:
            return False
        position += len(tail)
    return True


def _template_variables(profile: TemplateProfile, chat: Chat, layout: _Layout) -> dict[str, Any]:
    messages, variables = chat.messages, profile.variables | chat.variables
    if "reasoning_effort" in variables:
        variables["reasoning_effort"] = profile.nearest_effort(variables["reasoning_effort"])
    if "enable_thinking" in variables:
        variables.setdefault("thinking", variables["enable_thinking"])  # DeepSeek's name for it
    if layout >= _Layout.ONE_SYSTEM_MESSAGE:
        messages = _keep_one_system_message(messages)
    uses_tools = bool(chat.tools) or any("tool_calls" in message for message in messages)
    if uses_tools and profile.needs_tool_prompt:
        messages = _inline_tools(messages, chat.tools)
    if layout >= _Layout.SAME_ROLES_MERGED:
        messages = _merge_same_roles(messages)
    if uses_tools and not profile.needs_tool_prompt:
        messages = _write_what_is_dropped(profile, messages, chat.tools)
        messages = _split_content_from_calls(messages) if profile.misplaces_content_with_calls else messages
        messages = _split_parallel_calls(messages) if profile.one_call_per_message else messages
        messages = [_convert_tool_calls(profile, message) for message in messages]
        variables["tools"] = chat.tools or variables["tools"]
    if layout >= _Layout.ALTERNATING_ROLES:
        messages = _alternate_roles(messages)
    if messages[0]["role"] == "system":
        if profile.drops_system:
            messages = _move_system_to_user(messages, last=False)
        elif messages[-1]["role"] != "user" and profile.drops_system_unless_user_is_last:
            messages = _move_system_to_user(messages, last=True)
    if profile.content_parts == "always":
        messages = list(map(_with_content_parts, messages))
    if any("thinking" in message for message in messages) and profile.needs_thinking_parts:
        messages = list(map(_with_thinking_part, messages))
    return variables | {"messages": messages, "documents": chat.documents or variables["documents"]}


def _render_for_continuation(profile: TemplateProfile, variables: dict[str, Any]) -> str:
    """Render up to the end of the last message's text, which is found by appending a marker to it."""
    *earlier, last = variables["messages"]
    marker, content = secrets.token_hex(16), last["content"]
    if isinstance(content, str):
        content += f"{marker} "
    elif content[-1]["type"] == "image":
        content = [*content, text_part(f"{marker} ")]
    else:
        content = [*content[:-1], text_part(f"{content[-1]['text']}{marker} ")]
    rendered = profile.template.render(variables | {"messages": [*earlier, last | {"content": content}]})
    head, found, rest = rendered.rpartition(marker)
    if not found:
        raise InvalidRequestError(
            "the chat template does not render the last message, so it cannot be continued", "continue_final_message"
        )
    # If the space after the marker is gone, the template trims messages, and would have trimmed this one too.
    return head if rest.startswith(" ") else head.rstrip()


class _Marked(NamedTuple):
    """What a marker stands for."""

    description: str
    param: str = "messages"
    required: bool = True


def _find_layout(profile: TemplateProfile, chat: Chat) -> _Layout:
    """The first layout in which the template renders everything. Rejects the request if there is none."""
    marked = _MarkedChat(chat)
    dropped: dict[_Layout, list[_Marked]] = {}
    for layout in _Layout:
        check_cancelled()
        try:
            rendered = profile.template.render(_template_variables(profile, marked.chat, layout))
        except TemplateLimitError:
            raise
        except InvalidRequestError:
            continue
        dropped[layout] = marked.missing_from(rendered)
        if not dropped[layout]:
            return layout
    if not dropped:
        return _Layout.AS_GIVEN  # rendering it raises the template's own error
    best = min(dropped, key=lambda layout: (sum(item.required for item in dropped[layout]), len(dropped[layout])))
    if item := next((item for item in dropped[best] if item.required), None):
        raise InvalidRequestError(
            f"the chat template does not show {item.description} to the model: move that into the last user message, "
            "or start the server with a --chat-template that renders it",
            item.param,
        )
    return best


class _MarkedChat:
    """A copy of a chat with a unique marker in place of every text, tool name, tool result and document."""

    def __init__(self, chat: Chat) -> None:
        self._prefix = f"m{secrets.token_hex(8)}"
        self._items: list[_Marked] = []
        tools = [self._mark_function(tool, _Marked("tools", "tools")) for tool in chat.tools]
        documents = [dict.fromkeys(each, self._marker(_Marked("documents", "documents"))) for each in chat.documents]
        self.chat = Chat(list(map(self._mark_message, chat.messages)), tools, documents, chat.variables)

    def missing_from(self, rendered: str) -> list[_Marked]:
        found = set(map(int, re.findall(rf"{self._prefix}(\d+)m", rendered.lower())))
        return [item for index, item in enumerate(self._items) if index not in found]

    def _marker(self, item: _Marked) -> str:
        self._items.append(item)
        return f"{self._prefix}{len(self._items) - 1}m"

    def _mark_function(self, entry: dict[str, Any], item: _Marked) -> dict[str, Any]:
        return entry | {"function": entry["function"] | {"name": self._marker(item)}}

    def _mark_message(self, message: Message) -> Message:
        role, content, calls = message["role"], message["content"], message.get("tool_calls")

        def mark(text: str) -> str:
            if role in TOOL_RESULT_ROLES:
                return self._marker(_Marked("every tool's result"))
            if not text.strip():  # templates treat blank content differently
                return text
            # Some templates take the text beside tool calls for reasoning, and drop it from earlier turns on purpose.
            return self._marker(_Marked(f"the text of every {role} message", required=not calls))

        content = mark(content) if isinstance(content, str) else [text_part(mark(part["text"])) for part in content]
        marked = message | {"content": content}
        if calls:
            marked["tool_calls"] = [self._mark_function(call, _Marked("every earlier tool call")) for call in calls]
        return marked


def _keep_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Merge the leading system messages, turn later ones into user messages, and join content parts.

    The later ones keep their position, so that adding one does not invalidate the cached prefix.
    """
    leading = _leading_system_messages(messages)
    result = [_merge(leading)] if leading else []
    deferred: list[Message] = []  # nothing may come between a tool call and its results
    for message in messages[len(leading) :]:
        if message["role"] in SYSTEM_ROLES:
            deferred.append({"role": "user", "content": text_of(message)})
            continue
        if message["role"] not in TOOL_RESULT_ROLES:
            result += deferred
            deferred = []
        result.append(message | {"content": text_of(message)})
    return result + deferred


def _merge_same_roles(messages: Sequence[Message]) -> list[Message]:
    """Merge consecutive user messages and consecutive assistant messages, and drop empty assistant messages."""
    *earlier, last = messages
    kept = [each for each in earlier if each["role"] != "assistant" or text_of(each) or "tool_calls" in each]
    result: list[Message] = []
    for role, group in groupby([*kept, last], lambda message: message["role"]):
        run = list(group)
        result += run if role in TOOL_RESULT_ROLES else [_merge(run)]
    return result


def _alternate_roles(messages: Sequence[Message]) -> list[Message]:
    """Insert blank messages so that user and assistant alternate. As in Mistral's templates, calls do not count."""
    result: list[Message] = []
    expect_user = True
    for message in messages:
        if message["role"] in ("user", "assistant"):
            is_user = message["role"] == "user"
            if is_user != expect_user:
                result.append({"role": "user" if expect_user else "assistant", "content": _FILLER})
            expect_user = not is_user and "tool_calls" not in message
        result.append(message)
    only_system = all(message["role"] in SYSTEM_ROLES for message in messages)
    return [*result, {"role": "user", "content": _FILLER}] if only_system else result


def _move_system_to_user(messages: Sequence[Message], *, last: bool) -> list[Message]:
    """Prepend the leading system messages to the first user message, or to the `last`."""
    system = list(map(text_of, _leading_system_messages(messages)))
    others = list(messages[len(system) :])
    users = [index for index, message in enumerate(others) if message["role"] == "user"]
    if not users:
        return [{"role": "user", "content": "\n\n".join(system)}, *others]
    at = users[-1 if last else 0]
    others[at] = others[at] | {"content": "\n\n".join([*system, text_of(others[at])])}
    return others


def _inline_tools(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Write tools, tool calls and results as plain messages, for a template without tool support."""
    result: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] in TOOL_RESULT_ROLES):
        if are_results:
            lines = (_TOOL_RESULT.format(text_of(message)) for message in group)
            result.append({"role": "user", "content": "\n".join([*lines, _AFTER_TOOL_RESULTS])})
        else:
            result += (inline_tool_calls(message, SMOLLM2) for message in group)
    return _add_to_system(result, _TOOL_PROMPT.format(tools=json.dumps(tools, ensure_ascii=False))) if tools else result


def _write_what_is_dropped(
    profile: TemplateProfile, messages: list[Message], tools: Sequence[dict[str, Any]]
) -> list[Message]:
    """Write the calls or the tools in the model's own format, for a template that renders only one of the two."""
    if (parser := profile.tool_parser) is None:
        return messages
    if profile.drops_calls:
        messages = [inline_tool_calls(message, parser) for message in messages]
    if tools and profile.drops_tools and (prompt := parser.write_tools(tools)):
        return _add_to_system(messages, prompt)
    return messages


def _add_to_system(messages: Sequence[Message], text: str) -> list[Message]:
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{text_of(messages[0])}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _split_content_from_calls(messages: Sequence[Message]) -> list[Message]:
    """Move the text of each message with tool calls into a separate message before it."""
    result: list[Message] = []
    for message in messages:
        if "tool_calls" in message and text_of(message).strip():
            result.append({"role": "assistant", "content": message["content"]})
        result.append(message | {"content": ""} if "tool_calls" in message else message)
    return result


def _split_parallel_calls(messages: Sequence[Message]) -> list[Message]:
    """Give each tool call its own message, followed by its result."""
    result: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            result.append(message)
            continue
        ids = [call.get("id") for call in calls]
        index_by_id = {id: index for index, id in enumerate(ids) if id is not None}
        tool_results: list[list[Message]] = [[] for _ in calls]
        first = at
        while at < len(messages) and messages[at]["role"] in TOOL_RESULT_ROLES:
            by_order = min(at - first, len(calls) - 1)
            id = messages[at].get("tool_call_id")
            tool_results[by_order if id == ids[by_order] else index_by_id.get(id, by_order)].append(messages[at])
            at += 1
        for call, own_results in zip(calls, tool_results, strict=True):
            result += [message | {"tool_calls": [call]}, *own_results]
            message = {"role": "assistant", "content": ""}
    return result


def _convert_tool_calls(profile: TemplateProfile, message: Message) -> Message:
    """Convert tool-call arguments and ids to the form that the template expects."""
    normalize_id = profile.tool_parser.normalize_id if profile.tool_parser else str

    def convert(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if profile.needs_json_arguments:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | {"function": function} | ({"id": normalize_id(call["id"])} if "id" in call else {})

    if "tool_calls" in message:
        return message | {"tool_calls": list(map(convert, message["tool_calls"]))}
    return message | {"tool_call_id": normalize_id(message["tool_call_id"])} if "tool_call_id" in message else message


def _with_content_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [text_part(content)]} if isinstance(content, str) else message


def _with_thinking_part(message: Message) -> Message:
    if message["role"] != "assistant" or not message.get("thinking"):
        return message
    return message | {"content": [thinking_part(str(message["thinking"])), *_with_content_parts(message)["content"]]}


def _leading_system_messages(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))


def _merge(messages: list[Message]) -> Message:
    merged = messages[0] | {"content": "\n\n".join(filter(None, map(text_of, messages)))}
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if reasoning := "\n\n".join(str(message["thinking"]) for message in messages if message.get("thinking")):
        merged |= {"reasoning_content": reasoning, "thinking": reasoning}
    return merged
