"""Turns text, token ids or chat messages into a validated prompt. Also truncation, and fill-in-the-middle prompts."""

import copy
import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from numbers import Integral
from typing import Any, NamedTuple

from octavo.core.errors import ContextLengthError, InvalidRequestError, UnsuitableModelError
from octavo.core.media import MediaItem, ProcessedImage
from octavo.text.images import ImageTokens, PlacedImage, count_repeats, expand_position, in_prompt_order
from octavo.text.messages import (
    SYSTEM_ROLES,
    TOOL_RESULT_ROLES,
    Message,
    normalize_documents,
    normalize_messages,
    parse_tools,
    text_part,
)
from octavo.text.renderer import Chat, render_chat
from octavo.text.shared_prefixes import count_prefix_tokens, shared_prefixes
from octavo.text.special_tokens import SpecialTokenEscaper
from octavo.text.template_profile import ChatOptions, TemplateProfile
from octavo.text.tokenizer import Tokenizer, require_text

logger = logging.getLogger(__name__)

Ids = Sequence[int]
LoadImages = Callable[[Sequence[object]], Sequence[ProcessedImage]]

# An over-long prompt is tokenized to its end, so that the error can give its length. That is skipped if the text is
# longer than this, and also longer than the context at a typical number of characters per token.
_MAX_FULLY_COUNTED_CHARS = 1 << 18
_TYPICAL_CHARS_PER_TOKEN = 5


class Prompt(NamedTuple):
    token_ids: tuple[int, ...]
    text: str | None  # None if the request gave token ids
    snapshot_positions: tuple[int, ...] = ()  # where later prompts will part from this one
    images: tuple[PlacedImage, ...] = ()

    @property
    def media(self) -> tuple[MediaItem, ...]:
        return tuple(tile for image in self.images for tile in image.tiles)

    def truncated(self, keep: int, keep_end: bool) -> "Prompt":
        """At most `keep` tokens. An image that would be cut is dropped whole."""
        start, end = (len(self.token_ids) - keep, len(self.token_ids)) if keep_end else (0, keep)
        for image in self.images:
            start = image.end if image.start < start < image.end else start
        for image in reversed(self.images):
            end = image.start if image.start < end < image.end else end
        if start >= end:
            message = f"truncate_prompt_tokens is {keep}, which is less than an image's tokens: raise it"
            raise InvalidRequestError(message, "truncate_prompt_tokens")
        images = (image.moved(-start) for image in self.images if start <= image.tiles[0].start < end)
        return Prompt(self.token_ids[start:end], None, images=tuple(images))


class _EncodedChat(NamedTuple):
    messages: list[Message]
    ids: Ids  # with one placeholder for each tile
    length: int  # with all the placeholders
    images: Sequence[ProcessedImage]
    escaped: str
    text: str
    token_limit: float  # if there are more ids than this, tokenization may have stopped early


def require_token_ids(ids: Collection[Any], vocab_size: int, param: str) -> tuple[int, ...]:
    types = set(map(type, ids))
    if any(each is bool or not issubclass(each, Integral) for each in types):
        raise InvalidRequestError(f"{param} must contain integer token ids", param)
    checked = tuple(ids) if types == {int} else tuple(map(int, ids))
    if checked and (min(checked) < 0 or max(checked) >= vocab_size):
        invalid = next(id for id in checked if not 0 <= id < vocab_size)
        problem = f"{param} contains the token id {invalid}, outside the vocabulary"
        raise InvalidRequestError(f"{problem}: use ids from 0 to {vocab_size - 1}", param)
    return checked


class PromptEncoder:
    """Every prompt that it returns is not empty, has only valid ids, and leaves room for at least one output token.

    The copies that `for_counting` and `for_truncation` return allow prompts that do not fit the context.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        *,
        vocabulary: int,
        context: int,
        parse_control_tokens: bool,
        options: ChatOptions | None = None,
        image_tokens: ImageTokens | None = None,
    ) -> None:
        self.options = options or ChatOptions()
        self._cached_profile = lru_cache(maxsize=8)(self._build_profile)
        self._tokenizer = tokenizer
        self._template = template
        self._vocab_size = vocabulary
        self._max_model_len = context
        self._image_tokens = image_tokens
        self._escapes = not parse_control_tokens or image_tokens is not None  # text must never pass for an image
        self._escaper = SpecialTokenEscaper(
            tokenizer, image_tokens.reserved if image_tokens else (), parse_control_tokens
        )
        self._warned_of_double_bos = False
        self._counting_limit: int | None = None
        self._truncate_to: int | None = None
        self._truncate_left = False
        self._drop_turns_above: int | None = None

    def for_counting(self, max_tokens: int) -> "PromptEncoder":
        """A copy that accepts prompts of up to `max_tokens` tokens, whatever the context length."""
        encoder = copy.copy(self)
        encoder._counting_limit = max_tokens
        return encoder

    def for_truncation(self, keep: int, keep_end: bool) -> "PromptEncoder":
        """A copy that accepts any length, and tokenizes little more than the first or last `keep` tokens."""
        encoder = copy.copy(self)
        encoder._truncate_to, encoder._truncate_left = keep, keep_end
        return encoder

    def for_dropping_turns(self, max_tokens: int | None) -> "PromptEncoder":
        """A copy that drops a chat's oldest turns until the prompt leaves room for the output."""
        encoder = copy.copy(self)
        encoder._drop_turns_above = self.truncation_limit(max_tokens)
        return encoder

    def truncation_limit(self, max_tokens: int | None) -> int:
        """The length of a truncated prompt. It leaves room for `max_tokens`, but at most a quarter of the context."""
        quarter = self._max_model_len // 4
        return self._max_model_len - max(1, min(max_tokens or quarter, quarter))

    def from_ids(self, ids: Iterable[Any]) -> Prompt:
        return Prompt(self._validate(tuple(ids), "prompt"), None)

    def from_text(self, text: str, add_special_tokens: bool = True) -> Prompt:
        token_limit = self._token_limit(require_text(text, "prompt"))
        ids = self._tokenizer.encode(text, add_special_tokens, token_limit=token_limit, from_end=self._truncate_left)
        return Prompt(self._validate(ids, "prompt", token_limit), text)

    def with_images(self, prompt: str | Prompt, images: Sequence[ProcessedImage], add_special_tokens: bool) -> Prompt:
        """For a text or token ids that have the model's marker for each image."""
        tokens = self._image_tokens
        assert tokens
        if isinstance(prompt, Prompt):
            ids = tokens.insert_tiles(require_token_ids(prompt.token_ids, self._vocab_size, "prompt"), images)
            return self._expand(ids, prompt.text, images, "prompt", math.inf)
        if (text := tokens.with_references(require_text(prompt, "prompt"), range(len(images)))) is None:
            raise tokens.mismatch(len(images))
        token_limit = self._token_limit(prompt, has_images=True)
        ids = self._tokenizer.encode(tokens.with_tiles(text, images), add_special_tokens, token_limit=token_limit)
        return self._expand(ids, prompt, images, "prompt", token_limit)

    def from_chat(
        self,
        messages: object,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        template: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
        tools: object = None,
        documents: object = None,
        content_format: str = "auto",
        find_snapshots: bool = False,
        load_images: LoadImages | None = None,
    ) -> Prompt:
        if add_generation_prompt and continue_final_message:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false", "continue_final_message"
            )
        profile = self.profile(template, content_format)
        sources: list[object] = []
        chat = Chat(
            normalize_messages(messages, profile.template.knows_developer, profile.content_parts != "never", sources),
            [tool.definition for tool in parse_tools(tools)] if tools else [],
            normalize_documents(documents) if documents else [],
            (template_kwargs or {}) | {"add_generation_prompt": add_generation_prompt},
        )
        if sources and load_images is None:
            raise InvalidRequestError("images cannot be used here: leave them out", "messages")
        images = load_images(sources) if sources and load_images else ()
        image_tokens = self._image_tokens if images else None
        if self._escapes:
            chat = chat._replace(messages=list(map(self._join_split_special_tokens, chat.messages)))
            chat = Chat(*self._escaper.escape(chat))

        def with_tiles(escaped: str) -> str:
            return image_tokens.with_tiles(escaped, images) if image_tokens else escaped

        def unescape(escaped: str) -> str:
            return self._escaper.unescape(with_tiles(escaped))

        def tokenize(escaped: str, token_limit: float = math.inf) -> Ids:
            ids = self._escaper.encode(with_tiles(escaped), token_limit, self._truncate_left)
            return self._tokenizer.single_special_tokens.around(ids) if add_special_tokens else ids

        def encode(kept: list[Message], token_limit: float | None = None) -> _EncodedChat:
            escaped = render_chat(profile, chat._replace(messages=kept), continue_final_message=continue_final_message)
            text = require_text(self._escaper.unescape(escaped), "messages")
            token_limit = token_limit or self._token_limit(text, bool(images))
            ids, shown = tokenize(escaped, token_limit), in_prompt_order(escaped, images) if images else ()
            text = image_tokens.with_markers(text) if image_tokens else text
            return _EncodedChat(kept, ids, len(ids) + count_repeats(shown), shown, escaped, text, token_limit)

        max_len = self._drop_turns_above
        encoded = _drop_oldest_turns(chat.messages, encode, max_len) if max_len else encode(chat.messages)
        prompt = self._expand(encoded.ids, encoded.text, encoded.images, "messages", encoded.token_limit)
        if not find_snapshots or len(encoded.ids) > encoded.token_limit:
            return prompt
        prefixes = shared_prefixes(
            profile, chat._replace(messages=encoded.messages), encoded.escaped, continue_final_message
        )
        text = unescape(encoded.escaped) if images else encoded.text
        counts = count_prefix_tokens(self._tokenizer, tuple(encoded.ids), text, prefixes, unescape, tokenize)
        return prompt._replace(snapshot_positions=tuple(expand_position(count, prompt.images) for count in counts))

    def profile(self, template: str | None = None, content_format: str = "auto") -> TemplateProfile:
        """The profile of the given chat template, or by default of the model's."""
        source = template or self._template
        if source is None:
            raise UnsuitableModelError(
                "this model has no chat template: give one with --chat-template, or send a plain prompt", "messages"
            )
        return self._cached_profile(source, content_format)

    def _build_profile(self, source: str, content_format: str) -> TemplateProfile:
        options = self.options if content_format == "auto" else replace(self.options, content_format=content_format)
        return TemplateProfile(require_text(source, "chat_template"), self._tokenizer, options, self._image_tokens)

    def _join_split_special_tokens(self, message: Message) -> Message:
        """Join content parts if a special token spans them, so that it is found and escaped."""
        parts = message["content"]
        if isinstance(parts, str) or not self._escaper.has_special_token("".join(p["text"].strip() for p in parts)):
            return message
        return message | {"content": [text_part("".join(part["text"] for part in parts))]}

    @property
    def _max_prompt_len(self) -> int:
        return self._counting_limit or self._max_model_len - 1

    def _token_limit(self, text: str, has_images: bool = False) -> float:
        """The number of tokens after which tokenization may stop."""
        if self._truncate_to:
            return math.inf if has_images else self._truncate_to  # it must not stop inside an image
        far_too_long = len(text) > max(_MAX_FULLY_COUNTED_CHARS, _TYPICAL_CHARS_PER_TOKEN * self._max_prompt_len)
        return self._max_prompt_len if far_too_long else math.inf

    def _expand(
        self, ids: Ids, text: str | None, images: Sequence[ProcessedImage], param: str, token_limit: float
    ) -> Prompt:
        """Give each tile all its placeholders, and validate the result."""
        if not (images and self._image_tokens):
            return Prompt(self._validate(ids, param, token_limit), text)
        if len(ids) > token_limit:
            raise self._too_long(len(ids), param, exact=False)
        expanded, placed = self._image_tokens.expand(ids, images)
        return Prompt(self._validate(expanded, param), text, images=tuple(placed))

    def _validate(self, ids: Collection[Any], param: str, token_limit: float = math.inf) -> tuple[int, ...]:
        if not ids:
            raise InvalidRequestError(f"{param} is empty: it needs at least one token", param)
        if len(ids) > self._max_prompt_len and not self._truncate_to:
            raise self._too_long(len(ids), param, exact=len(ids) <= token_limit)
        checked = require_token_ids(ids, self._vocab_size, param)
        if checked[:2] == (self._tokenizer.bos_token_id,) * 2 and not self._warned_of_double_bos:
            self._warned_of_double_bos = True
            logger.warning("A prompt starts with two BOS tokens: remove one, or set add_special_tokens to false")
        return checked

    def _too_long(self, num_tokens: int, param: str, *, exact: bool) -> InvalidRequestError:
        length = str(num_tokens) if exact else f"at least {num_tokens}"
        if self._counting_limit:
            return InvalidRequestError(
                f"a text to tokenize may have at most {self._counting_limit} tokens, but this one has {length}: "
                "send it in parts",
                param,
            )
        return ContextLengthError(
            f"this model's maximum context length is {self._max_model_len} tokens, output included, but the prompt "
            f"has {length} tokens: shorten it",
            param,
            num_tokens,
            self._max_prompt_len,
        )


def _drop_oldest_turns(
    messages: list[Message], encode: Callable[[list[Message], float | None], _EncodedChat], max_len: int
) -> _EncodedChat:
    """Binary-search for the most turns that fit in `max_len` tokens. The last turn is kept even if it does not fit."""

    @cache
    def if_it_fits(start: int) -> _EncodedChat | None:
        encoded = encode(_messages_from(messages, start), max_len)
        return encoded if encoded.length <= max_len else None

    if whole := if_it_fits(0):
        return whole
    starts = _turn_starts(messages)
    start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: if_it_fits(start) is not None)]
    return if_it_fits(start) or encode(_messages_from(messages, start), None)


def _turn_starts(messages: Sequence[Message]) -> list[int]:
    """The indices at which the chat can be cut without separating a tool call from its results, starting with 0."""
    last_result = list(range(len(messages)))  # for each message, the index of the last result of its calls
    caller_by_id: dict[str, int] = {}
    latest_caller = None
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            latest_caller = index
            caller_by_id.update((call["id"], index) for call in calls if "id" in call)
        elif message["role"] in TOOL_RESULT_ROLES and latest_caller is not None:
            last_result[caller_by_id.get(message.get("tool_call_id", ""), latest_caller)] = index
    starts, pending_until = [0], 0
    for index, message in enumerate(messages):
        if index > pending_until and message["role"] in ("user", "assistant"):
            starts.append(index)
        pending_until = max(pending_until, last_result[index])
    return starts


def _messages_from(messages: Sequence[Message], start: int) -> list[Message]:
    """Drop the messages before `start`, except system messages and the last user message.

    An agent needs that user message: it is the task, and may be followed by hundreds of tool calls.
    """
    task = next((index for index in range(start, -1, -1) if messages[index]["role"] == "user"), None)
    return [
        message
        for index, message in enumerate(messages)
        if index >= start or index == task or message["role"] in SYSTEM_ROLES
    ]


def truncate(ids: Ids, keep: int | None, keep_end: bool) -> Ids:
    if keep is None or len(ids) <= keep:
        return ids
    return ids[len(ids) - keep :] if keep_end else ids[:keep]


def truncate_pair(first: Ids, second: Ids, keep: int, keep_end: bool) -> tuple[Ids, Ids]:
    """The `longest_first` strategy of Transformers."""
    if len(second) < len(first):
        second, first = truncate_pair(second, first, keep, keep_end)
    elif len(first) + len(second) > keep:
        first = truncate(first, keep // 2, keep_end)
        second = truncate(second, keep - len(first), keep_end)
    return first, second


def split_into_chunks(ids: Ids, size: int) -> list[Ids]:
    """Returns at least one chunk, even if there are no ids."""
    return [ids] if len(ids) <= size else [ids[start : start + size] for start in range(0, len(ids), size)]


# The fill-in-the-middle (FIM) tokens of each model family: before, between and after the two texts.
_FIM_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Phi-4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("[SUFFIX]", "[PREFIX]", ""),  # Codestral, which takes the suffix first
)
# A FIM completion ends with one of these, which a chat-tuned model may not list among its EOS tokens.
_FIM_STOP_TOKENS = (
    *("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<|repo_name|>"),
    *("<file_sep>", "▁<EOT>"),
)


class InfillFormat(NamedTuple):
    """How to ask a code model for the text between a prefix and a suffix."""

    fim_tokens: tuple[str, str, str]
    stop_ids: tuple[int, ...]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "InfillFormat | None":
        """None if the vocabulary has no FIM tokens."""
        vocab = tokenizer.added_vocab
        for tokens in _FIM_TOKENS:
            if all(token in vocab for token in tokens if token):
                return cls(tokens, tuple(vocab[token] for token in (*tokens, *_FIM_STOP_TOKENS) if token in vocab))
        return None

    def prompt(self, prefix: str, suffix: str) -> str:
        before, between, after = self.fim_tokens
        first, second = (suffix, prefix) if before == "[SUFFIX]" else (prefix, suffix)
        return f"{before}{first}{between}{second}{after}"
