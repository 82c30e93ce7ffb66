"""vLLM's /tokenize and /detokenize."""

from typing import Any

import msgspec

from octavo.core.errors import InvalidRequestError
from octavo.engine.input_processor import MAX_COUNTED_TOKENS, InputProcessor
from octavo.engine.inputs import ChatInput
from octavo.protocols.base import JSON, ApiCall, TokenizerEndpoint
from octavo.protocols.body import require_countable
from octavo.protocols.parsing import require_trusted_template
from octavo.text.prompts import require_token_ids


class TokenizeBody(msgspec.Struct, kw_only=True):
    """Takes `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None  # true for a prompt, and false for messages
    return_token_strs: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class Tokenized(msgspec.Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str | None] | None


class DetokenizeBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]


class Detokenized(msgspec.Struct):
    prompt: str


def _tokenize(call: ApiCall, processor: InputProcessor) -> Tokenized:
    require_countable(call.body_size, call.ctx.fields)
    body, tokenizer = call.parse_body(TokenizeBody), processor.tokenizer
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    if body.messages is not None:
        require_trusted_template(call, body.chat_template)
        chat = ChatInput(
            messages=body.messages,
            tools=body.tools,
            template=body.chat_template,
            template_kwargs=body.chat_template_kwargs,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        )
        tokens = list(processor.tokenize_chat(chat, bool(body.add_special_tokens), call.load_images).token_ids)
    elif body.prompt:
        tokens = list(processor.long_prompts.from_text(body.prompt, body.add_special_tokens is not False).token_ids)
    else:
        tokens = tokenizer.encode("", body.add_special_tokens is not False)
    to_token = tokenizer.backend.id_to_token
    token_strs = [to_token(id) for id in tokens] if body.return_token_strs else None  # `map` would hold the GIL
    return Tokenized(len(tokens), processor.context, tokens, token_strs)


def _detokenize(call: ApiCall, processor: InputProcessor) -> Detokenized:
    require_countable(call.body_size)
    tokens = call.parse_body(DetokenizeBody).tokens
    if len(tokens) > MAX_COUNTED_TOKENS:
        raise InvalidRequestError(f"tokens takes at most {MAX_COUNTED_TOKENS} ids: split the request", "tokens")
    return Detokenized(processor.tokenizer.decode(require_token_ids(tokens, processor.vocabulary, "tokens")))


ENDPOINTS = (
    TokenizerEndpoint(
        path="/tokenize",
        summary="Turn a prompt or a conversation into token ids",
        body=TokenizeBody,
        response_types={JSON: Tokenized},
        handle=_tokenize,
    ),
    TokenizerEndpoint(
        path="/detokenize",
        summary="Turn token ids into text",
        body=DetokenizeBody,
        response_types={JSON: Detokenized},
        handle=_detokenize,
    ),
)
