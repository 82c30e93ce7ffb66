"""Detects what a chat template supports, by rendering small probe chats with it."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

from octavo.config.settings import EngineSettings
from octavo.core.errors import InvalidRequestError, StartupError
from octavo.text.chat_template import ChatTemplate, TemplateLimitError, compile_template
from octavo.text.harmony import HarmonyTemplate, is_harmony
from octavo.text.images import ImageTokens
from octavo.text.messages import Message, text_of, text_part, thinking_part
from octavo.text.reasoning_parsers import REASONING_PARSERS, detect_reasoning_parser
from octavo.text.tokenizer import Tokenizer
from octavo.text.tool_calls import ToolParser
from octavo.text.tool_parsers import HERMES, PHI4, SMOLLM2, TOOL_PARSERS, select_tool_parser

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Strings to look for in a rendered probe.
_TOOL_NAME, _CALL_NAME, _KEY, _TEXT, _OTHER = "offered_probe", "called_probe", "key_probe", "text_probe", "more_probe"
_CALL_ID = "a1b2c3d4e"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": _TOOL_NAME, "description": "Probes.", "parameters": _PARAMETERS}}


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The server's chat settings. A parser that is None is detected from the chat template."""

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    auto_tool_choice: bool = True
    exclude_unused_tools: bool = False
    content_format: str = "auto"
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    response_role: str = "assistant"


def chat_options(settings: EngineSettings) -> ChatOptions:
    """Raises StartupError for an unknown parser."""
    tool_parsers = sorted({name for parser in TOOL_PARSERS for name in parser.names})
    return ChatOptions(
        reasoning_parser=_parser_name(settings.reasoning_parser, REASONING_PARSERS, "--reasoning-parser"),
        tool_call_parser=_parser_name(settings.tool_call_parser, tool_parsers, "--tool-call-parser"),
        auto_tool_choice=settings.enable_auto_tool_choice,
        exclude_unused_tools=settings.exclude_tools_when_tool_choice_none,
        content_format=settings.chat_template_content_format,
        template_kwargs=settings.default_chat_template_kwargs or {},
        response_role=settings.response_role,
    )


def _parser_name(given: str | None, known: Collection[str], flag: str) -> str | None:
    if not given:
        return None
    if (name := given.strip().lower()) not in known:
        raise StartupError(f"{flag} {given} is not supported: leave the flag out, or use one of {', '.join(known)}")
    return name


def inline_tool_calls(message: Message, parser: ToolParser) -> Message:
    """Move a message's tool calls into its content, for a template that does not render them."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    if not (calls := functions and parser.write_calls(functions)):
        return message
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": f"{text_of(message)}{calls}"}


class Phi4Template(ChatTemplate):
    """Phi-4-mini's template takes tools only as JSON text on the system message, and does not render tool calls."""

    _DEFAULT_SYSTEM_PROMPT = "You are a helpful assistant with some tools."  # from the model card

    @staticmethod
    def matches(source: str) -> bool:
        return "<|tool|>" in source and re.search(r"""message(\.tools|\[['"]tools['"]\])""", source) is not None

    def render(self, variables: dict[str, Any]) -> str:
        messages = [inline_tool_calls(message, PHI4) for message in variables["messages"]]
        if tools := variables.get("tools"):
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": self._DEFAULT_SYSTEM_PROMPT})
            messages[0] = messages[0] | {"tools": json.dumps([tool["function"] for tool in tools], ensure_ascii=False)}
        return super().render(variables | {"messages": messages})


def _compile(source: str, options: ChatOptions) -> ChatTemplate:
    if options.tool_call_parser in (None, *PHI4.names) and Phi4Template.matches(source):
        return Phi4Template(source)
    return HarmonyTemplate(source) if is_harmony(source) else compile_template(source)


class TemplateProfile:
    """A chat template, its parsers and its quirks. Each probe runs once, when its result is first needed."""

    def __init__(
        self, source: str, tokenizer: Tokenizer, options: ChatOptions, images: ImageTokens | None = None
    ) -> None:
        self.template = _compile(source, options)
        self.images = images
        self.options = options
        self.variables = {"tools": None, "documents": None, **tokenizer.special_tokens_map, **options.template_kwargs}
        self.added_vocab = tokenizer.added_vocab
        name = options.reasoning_parser
        self.reasoning_parser = REASONING_PARSERS[name] if name else detect_reasoning_parser(source)

    def __str__(self) -> str:
        calls = self.tool_parser.names[0] if self.tool_parser else "unknown format (see --tool-call-parser)"
        if self.needs_tool_prompt:
            calls += ", with tools described in the system message, since the chat template does not render them"
        reasoning = " ... ".join(map(str.strip, self.reasoning_parser)) if self.reasoning_parser else "none"
        return f"tool calls: {calls}; reasoning: {reasoning}"

    @cached_property
    def tool_parser(self) -> ToolParser | None:
        if self.needs_tool_prompt:
            return SMOLLM2
        return select_tool_parser(self.options.tool_call_parser, self._any_rendered_call, _CALL_NAME)

    @cached_property
    def content_parts(self) -> Literal["never", "if given", "always"]:
        """When the template should get a message's content as a list of parts, and not as a string."""
        if self.options.content_format != "auto":
            return "always" if self.options.content_format == "openai" else "never"
        rendered = self._probe([{"role": "user", "content": [text_part(_TEXT), text_part(_OTHER)]}])
        prints_the_list = re.search(f"text.: .{_TEXT}", rendered)
        if prints_the_list or not (_TEXT in rendered and _OTHER in rendered):
            return "never"
        return "if given" if _TEXT in self._probe([{"role": "user", "content": _TEXT}]) else "always"

    @cached_property
    def needs_json_arguments(self) -> bool:
        """Whether tool-call arguments must be JSON text, because a dict fails or is printed as a Python repr."""
        with_dict = self._probe(self._chat_with_calls([_CALL_NAME], {_KEY: _TEXT}), tools=[_TOOL])
        if _KEY in with_dict and f"{{'{_KEY}'" not in with_dict:
            return False
        with_text = self._probe(self._chat_with_calls([_CALL_NAME], json.dumps({_KEY: _TEXT})), tools=[_TOOL])
        return f'{{"{_KEY}"' in with_text

    @cached_property
    def needs_tool_prompt(self) -> bool:
        """Whether the template renders neither tools nor calls, so that both must be written into the messages."""
        if self.options.tool_call_parser not in (None, *HERMES.names, *SMOLLM2.names):
            return False
        return self.drops_tools and _CALL_NAME not in self._any_rendered_call

    @cached_property
    def drops_tools(self) -> bool:
        """True of DeepSeek's templates, although they render calls."""
        return _TOOL_NAME not in self._probe([self._message("user", _TEXT)], tools=[_TOOL])

    @cached_property
    def drops_calls(self) -> bool:
        """True of SmolLM3's and LFM2's templates, although they render tools."""
        return _CALL_NAME not in self._rendered_call

    @cached_property
    def one_call_per_message(self) -> bool:
        """True of Llama 3's templates."""
        one = self._probe(self._chat_with_results(_CALL_NAME), tools=[_TOOL])
        two = self._probe(self._chat_with_results(_OTHER, _CALL_NAME), tools=[_TOOL])
        return _CALL_NAME in one and _CALL_NAME not in two

    @cached_property
    def misplaces_content_with_calls(self) -> bool:
        """Whether the text beside a call is dropped (Llama 3, older Mistral), or comes after the result (Gemma 4)."""
        question, call, result = self._chat_with_results(_CALL_NAME)
        rendered = self._probe([question, call | self._message("assistant", _OTHER), result], tools=[_TOOL])
        return _CALL_NAME in rendered and not 0 <= rendered.find(_OTHER) < rendered.rfind(_TEXT)

    @cached_property
    def needs_thinking_parts(self) -> bool:
        """Whether earlier reasoning is rendered only if it is a part of the content, as in Mistral's templates."""
        question, answer = self._message("user", _TEXT), self._message("assistant", _TEXT)
        if _OTHER in self._probe([question, answer | {"reasoning_content": _OTHER, "thinking": _OTHER}]):
            return False
        rendered = self._probe([question, answer | {"content": [thinking_part(_OTHER), text_part(_TEXT)]}])
        return _OTHER in rendered and not re.search(f"thinking.: .{_OTHER}", rendered)

    @cached_property
    def drops_system(self) -> bool:
        """Whether a system message is rejected or dropped."""
        return self._drops_system_before([self._message("user", _TEXT)])

    @cached_property
    def drops_system_unless_user_is_last(self) -> bool:
        """Older Mistral templates put the system message into the last message, and only if that is a user message."""
        answered = [self._message("user", _TEXT), self._message("assistant", _TEXT)]
        return self._drops_system_before(answered if self.needs_tool_prompt else self._chat_with_results(_CALL_NAME))

    @cached_property
    def roles_with_image_parts(self) -> set[str]:
        """The roles in whose messages the template writes the marker for an image part."""
        if self.images is None or self.content_parts == "never":
            return set()
        content, question = {"content": [{"type": "image"}, text_part(_OTHER)]}, self._message("user", _TEXT)
        *before_result, result = self._chat_with_results(_CALL_NAME)
        chats = {
            "system": [{"role": "system"} | content, question],
            "user": [question | content],
            "assistant": [question, {"role": "assistant"} | content],
            "tool": [*before_result, result | content],
        }
        return {role for role, chat in chats.items() if self._probe(chat).count(self.images.marker) == 1}

    @cached_property
    def image_text(self) -> str:
        """What the template writes for a user's image. It stands for an image in the messages of other roles."""
        assert self.images
        rendered = self._probe([{"role": "user", "content": [text_part(_TEXT), {"type": "image"}, text_part(_OTHER)]}])
        between = rendered.partition(_TEXT)[2].partition(_OTHER)[0]
        return between if between.count(self.images.marker) == 1 else self.images.marker

    def nearest_effort(self, requested: object) -> object:
        """The closest `reasoning_effort` that the template accepts. The higher one wins a tie."""
        levels = get_args(ReasoningEffort)
        if requested not in levels or requested in self._supported_efforts:
            return requested
        candidates = [level for level in reversed(self._supported_efforts) if level != "none"]
        return min(candidates, key=lambda level: abs(levels.index(level) - levels.index(requested)), default=requested)

    @cached_property
    def _supported_efforts(self) -> list[str]:
        question = [self._message("user", _TEXT)]
        return [level for level in get_args(ReasoningEffort) if self._probe(question, reasoning_effort=level)]

    @cached_property
    def _rendered_call(self) -> str:
        return self._probe(self._chat_with_calls([_CALL_NAME], self._arguments), tools=[_TOOL])

    @cached_property
    def _any_rendered_call(self) -> str:
        """The first template of DeepSeek V3 renders calls only in a message whose content is null."""
        if not self.drops_calls:
            return self._rendered_call
        question, call = self._chat_with_calls([_CALL_NAME], json.dumps({_KEY: _TEXT}))
        return self._rendered_call + self._probe([question, call | {"content": None}], tools=[_TOOL])

    @property
    def _arguments(self) -> object:
        return json.dumps({_KEY: _TEXT}) if self.needs_json_arguments else {_KEY: _TEXT}

    def _chat_with_calls(self, names: Sequence[str], arguments: object) -> list[Message]:
        functions = ({"name": name, "arguments": arguments} for name in names)
        calls = [{"id": _CALL_ID, "type": "function", "function": function} for function in functions]
        return [self._message("user", _TEXT), self._message("assistant", "") | {"tool_calls": calls}]

    def _chat_with_results(self, *names: str) -> list[Message]:
        result = self._message("tool", _TEXT) | {"tool_call_id": _CALL_ID}
        return self._chat_with_calls(names, self._arguments) + [result] * len(names)

    def _drops_system_before(self, chat: list[Message]) -> bool:
        return _TEXT in self._probe(chat) and _OTHER not in self._probe([self._message("system", _OTHER), *chat])

    def _message(self, role: str, text: str) -> Message:
        return {"role": role, "content": [text_part(text)] if self.content_parts == "always" else text}

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        """The rendered chat, or "" if the template rejects it."""
        variables |= {"messages": messages, "add_generation_prompt": False}
        try:
            return self.template.render(self.variables | variables)
        except TemplateLimitError:  # every further probe would be as slow
            raise
        except InvalidRequestError:
            return ""
