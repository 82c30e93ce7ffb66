"""Writes OpenAI's chat and completion responses, whole or as server-sent events."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec

from octavo import __version__
from octavo.core.errors import InvalidRequestError
from octavo.core.events import TokenLogprobs
from octavo.engine.input_processor import ProcessedInput
from octavo.engine.output_processor import RequestState
from octavo.engine.outputs import prompt_logprobs
from octavo.protocols import large_json
from octavo.protocols.base import ApiCall, ResponseWriter
from octavo.protocols.errors import HttpError, ascii_json, openai_error
from octavo.protocols.writing import ChoiceParser, custom_input, finite, iter_token_entries
from octavo.text.messages import Tool
from octavo.text.tokenizer import Tokenizer, TokenTable, require_text
from octavo.text.tool_calls import ToolCallDelta

MAX_REQUEST_ID = 256
MAX_ECHOED_BYTES = 128 << 20  # in a response that is not streamed, and so has to fit in memory

encode = msgspec.json.encode
DONE = b"data: [DONE]\n\n"
_RESPONSE_FIELDS = {"system_fingerprint": f"octavo-{__version__}", "service_tier": None, "kv_transfer_params": None}


def stream_error(failure: HttpError) -> bytes:
    return b"data: %b\n\n%b" % (ascii_json(openai_error(failure)), DONE)


class ResponseOptions(NamedTuple):
    request_id: str | None
    stream: bool
    stream_interval: int
    final_usage: bool
    continuous_usage: bool
    metrics: bool
    echo: bool
    prompt_logprobs: bool
    token_ids: bool
    tokens_as_ids: bool  # name the tokens in logprobs by their ids


class LogprobFormatter:
    """Log-probabilities in the formats of completions, chats and prompts."""

    def __init__(self, tokenizer: Tokenizer, tokens_as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._names = TokenTable("token_id:{}".format) if tokens_as_ids else tokenizer.token_text

    def for_completion(
        self, tokens: Sequence[int], scores: Sequence[TokenLogprobs | None], count: int, offset: int
    ) -> tuple[dict[str, Any], int]:
        """Parallel lists with `count` alternatives, and the text offset at which the next tokens begin."""
        offsets = []
        for token in tokens:
            offsets.append(offset)
            offset += len(self._tokenizer.token_text[token])
        lists = {
            "tokens": [self._names[token] for token in tokens],
            "token_logprobs": [score and finite(score.logprob) for score in scores],
            "top_logprobs": [score and self._top(id, score, count) for id, score in zip(tokens, scores, strict=True)],
            "text_offset": offsets,
        }
        return lists, offset

    def for_chat(self, tokens: Sequence[int], scores: Sequence[TokenLogprobs]) -> msgspec.Raw:
        """Already as JSON, which takes a fraction of the memory that the entries would."""
        entries = iter_token_entries(self._tokenizer, tokens, scores, self._names)
        return msgspec.Raw(large_json.dumps({"content": entries}))

    def for_prompt(self, choice: RequestState) -> list[Any] | None:
        positions = prompt_logprobs(choice, self._tokenizer)
        for position in filter(None, positions or ()):
            for entry in position.values():
                entry.logprob = finite(entry.logprob)
        return positions

    def _top(self, token: int, score: TokenLogprobs, count: int) -> dict[str, float]:
        """Where tokens share a name, as parts of characters do, the most likely one keeps it."""
        top: dict[str, float] = {}
        ids, logprobs = (*score.top_ids[:count], token), (*score.top_logprobs[:count], score.logprob)
        for id, logprob in zip(ids, logprobs, strict=True):
            top.setdefault(self._names[id], finite(logprob))
        return top


class _OpenAIWriter(ResponseWriter, ABC):
    """What chats and completions share: the envelope, usage, and the fast path for chunks that hold only text."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    around_text: ClassVar[tuple[bytes, bytes]]  # in such a chunk: from the choice's index to the text, and the rest

    def __init__(self, call: ApiCall, options: ResponseOptions, processed: ProcessedInput) -> None:
        super().__init__(call, processed, streaming=options.stream)
        self.stream_interval = options.stream_interval
        self._options = options
        self._logprobs = LogprobFormatter(self._tokenizer, options.tokens_as_ids)
        has_logprobs = self._choices[0].params.logprobs is not None
        self._text_only = not (options.continuous_usage or options.token_ids or has_logprobs)
        id = require_text(call.ctx.label or options.request_id or call.ctx.id, "request_id")
        if len(id) > MAX_REQUEST_ID:
            raise InvalidRequestError(
                f"request_id and X-Request-Id take at most {MAX_REQUEST_ID} characters", "request_id"
            )
        if options.echo and not options.stream and processed.params.n * self._prompt_bytes() > MAX_ECHOED_BYTES:
            raise InvalidRequestError(f"echo would repeat more than {MAX_ECHOED_BYTES} bytes: lower n, or stream", "n")
        kind = self.chunk_object if options.stream else self.response_object
        self._envelope = {"id": self.id_prefix + id, "object": kind, "created": call.created, "model": call.model_name}
        self._before_text: dict[RequestState, bytes] = {}  # for each choice that has had its first chunk

    @abstractmethod
    def _response_fields(self) -> dict[str, Any]:
        """The choices of a finished response, and the fields that go with them."""

    @abstractmethod
    def _full_chunk(self, choice: RequestState, first: bool) -> bytes: ...

    def full_response(self) -> bytes:
        return large_json.dumps(self._envelope | _RESPONSE_FIELDS | self._response_fields() | self._totals())

    def chunk(self, choice: RequestState) -> bytes:
        before = self._before_text.get(choice)
        if before and self._text_only and not choice.finish_reason:
            return before + encode(choice.take_delta()[0]) + self.around_text[1]
        if not before:
            opening = b'data: %b,"choices":[{"index":%d,' % (encode(self._envelope)[:-1], choice.index)
            self._before_text[choice] = opening + self.around_text[0]
        return self._full_chunk(choice, first=not before)

    def end_stream(self, failure: HttpError | None) -> bytes:
        if failure:
            return stream_error(failure)
        return self._event({"choices": []} | self._totals()) + DONE if self._options.final_usage else DONE

    def _prompt_bytes(self) -> int:
        """An upper bound. Texts are no longer than the body, but token ids may decode to more."""
        prompts = (choice.prompt for choice in self._processed.prompt_states)
        token_bytes = self._tokenizer.token_bytes
        return self._call.body_size + sum(
            len(token_bytes[id]) for each in prompts if each.text is None for id in each.token_ids
        )

    def _choice_event(self, choice: RequestState, content: dict[str, Any], tokens: int, **extra: Any) -> bytes:
        """A chunk for one choice, which has generated `tokens` tokens so far."""
        if self._options.continuous_usage:
            extra["usage"] = _usage([choice], tokens)
        return self._event({"choices": [content], **extra})

    def _event(self, fields: dict[str, Any]) -> bytes:
        return b"data: %b\n\n" % encode(self._envelope | fields)

    def _shared_fields(self, choice: RequestState, start: int) -> dict[str, Any]:
        fields: dict[str, Any] = {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
        if self._options.token_ids:
            fields["token_ids"] = choice.token_ids[start:]
        return fields

    def _prompt_fields(self, choice: RequestState) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self._options.prompt_logprobs:
            fields["prompt_logprobs"] = self._logprobs.for_prompt(choice)
        if self._options.token_ids:
            fields["prompt_token_ids"] = choice.prompt.token_ids
        return fields

    def _totals(self) -> dict[str, Any]:
        totals = {"usage": self._total_usage()}
        if self._options.metrics and len(self._choices) == 1:
            totals["metrics"] = _timings(self._choices[0], self._call.ctx.arrival)
        return totals

    def _total_usage(self) -> dict[str, Any]:
        return _usage(self._processed.prompt_states, sum(len(choice.token_ids) for choice in self._choices))


def _timings(choice: RequestState, arrival: float) -> dict[str, Any]:
    """Of a choice that has just ended."""
    first, now = choice.first_token_time, time.monotonic()
    tokens = len(choice.token_ids)
    return {
        "time_to_first_token_ms": 1000 * (first - arrival),
        "generation_time_ms": 1000 * (now - first),
        "queue_time_ms": choice.scheduled and 1000 * (choice.scheduled - arrival),
        "mean_itl_ms": 1000 * (now - first) / (tokens - 1) if tokens > 1 else None,
        "tokens_per_second": tokens / (now - arrival),
    }


def _usage(one_choice_per_prompt: Sequence[RequestState], generated: int) -> dict[str, Any]:
    prompt = sum(len(choice.prompt.token_ids) for choice in one_choice_per_prompt)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in one_choice_per_prompt)},
    }


_NULL_MESSAGE_FIELDS = dict.fromkeys(("reasoning", "refusal", "annotations", "audio", "function_call"))


class ChatWriter(_OpenAIWriter):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    around_text = (b'"delta":{"content":', b'},"logprobs":null,"finish_reason":null,"stop_reason":null}]}\n\n')

    def __init__(
        self,
        call: ApiCall,
        options: ResponseOptions,
        processed: ProcessedInput,
        *,
        echo: str,
        prompt_text: bool,
        include_reasoning: bool,
        custom_tools: set[str],
    ) -> None:
        super().__init__(call, options, processed)
        assert processed.parser_config
        self._config = config = processed.parser_config
        self._opening = {"role": call.model.prompts.options.response_role, "content": echo}
        self._with_prompt_text = prompt_text
        self._with_reasoning = include_reasoning
        self._custom_tools = custom_tools
        self._parsers: dict[RequestState, ChoiceParser] = {}
        self._held: dict[RequestState, ToolCallDelta] = {}
        if config.needs_parsing:
            self._text_only = False
            self._parsers = {each: ChoiceParser(call, each, config, streaming=options.stream) for each in self._choices}

    def _response_fields(self) -> dict[str, Any]:
        choices = []
        for choice in self._choices:
            delta = self._delta(choice, choice.text)
            content = self._opening["content"] + delta.get("content", "")
            only_calls_or_reasoning = not content and delta.keys() - {"content"}
            message = (
                self._opening | _NULL_MESSAGE_FIELDS | delta | {"content": None if only_calls_or_reasoning else content}
            )
            choices.append({"index": choice.index, "message": message} | self._token_fields(choice, 0))
        return {"choices": choices} | self._prompt_fields(self._choices[0])

    def _full_chunk(self, choice: RequestState, first: bool) -> bytes:
        text, start = choice.take_delta()
        delta = {"index": choice.index, "delta": self._delta(choice, text)} | self._token_fields(choice, start)
        chunk = self._choice_event(choice, delta, len(choice.token_ids))
        if not first:
            return chunk
        # The role waits for the first token, since benchmarks count any chunk as that token.
        role = {"index": choice.index, "delta": self._opening, "logprobs": None, "finish_reason": None}
        return self._choice_event(choice, role, 0, **self._prompt_fields(choice)) + chunk

    def _token_fields(self, choice: RequestState, start: int) -> dict[str, Any]:
        requested = choice.params.logprobs is not None
        logprobs = self._logprobs.for_chat(choice.token_ids[start:], choice.logprobs[start:]) if requested else None
        fields = {"logprobs": logprobs} | self._shared_fields(choice, start)
        parsed_calls = choice.finish_reason == "stop" and self._parsers and self._parsers[choice].has_calls
        is_named = isinstance(self._config.tool_config.choice, Tool)  # OpenAI and vLLM then say "stop"
        if parsed_calls and not is_named:
            fields["finish_reason"] = "tool_calls"
        return fields

    def _prompt_fields(self, choice: RequestState) -> dict[str, Any]:
        fields = super()._prompt_fields(choice)
        if self._with_prompt_text:
            fields["prompt_text"] = choice.prompt.text or self._tokenizer.decode(choice.prompt.token_ids)
        return fields

    def _delta(self, choice: RequestState, text: str) -> dict[str, Any]:
        """The fields of the message that new text adds to. A response that is not streamed calls this once."""
        if not self._parsers:
            return {"content": text}
        parsed = self._parsers[choice].feed(text)
        delta = {
            "reasoning": self._with_reasoning and parsed.reasoning,
            "content": parsed.content,
            "tool_calls": list(map(self._tool_call, self._sendable(choice, parsed.calls))),
        }
        return {key: value for key, value in delta.items() if value}

    def _sendable(self, choice: RequestState, calls: tuple[ToolCallDelta, ...]) -> Iterator[ToolCallDelta]:
        """A call of a custom tool waits until it is complete, since its text has to be read out of its JSON."""
        for call in calls:
            held = self._held.pop(choice, None)
            if held and call.name is None:
                call = held._replace(arguments=held.arguments + call.arguments)
            elif held:
                yield held
            if call.name in self._custom_tools:
                self._held[choice] = call
            else:
                yield call
        if choice.finish_reason and choice in self._held:
            yield self._held.pop(choice)

    def _tool_call(self, call: ToolCallDelta) -> dict[str, Any]:
        fields: dict[str, Any] = {"index": call.position} if self.streaming else {}
        if call.name is None:
            return fields | {"function": {"arguments": call.arguments}}
        assert self._config.tool_parser
        fields["id"] = self._config.tool_parser.new_id()
        if call.name in self._custom_tools:
            return fields | {"type": "custom", "custom": {"name": call.name, "input": custom_input(call.arguments)}}
        return fields | {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _total_usage(self) -> dict[str, Any]:
        usage = super()._total_usage()
        if self._config.reasoning_parser:
            count = sum(parser.reasoning_tokens() for parser in self._parsers.values())
            usage["completion_tokens_details"] = {"reasoning_tokens": count}
        return usage


class CompletionWriter(_OpenAIWriter):
    id_prefix = "cmpl-"
    response_object = chunk_object = "text_completion"
    around_text = (b'"text":', b',"logprobs":null,"finish_reason":null,"stop_reason":null}]}\n\n')

    def __init__(self, call: ApiCall, options: ResponseOptions, processed: ProcessedInput) -> None:
        super().__init__(call, options, processed)
        self._offsets = [0] * len(self._choices)

    def _response_fields(self) -> dict[str, Any]:
        unused = dict.fromkeys(("token_ids", "prompt_logprobs", "prompt_token_ids"))
        return {"choices": (unused | self._delta(choice, first=True) for choice in self._choices)}

    def _full_chunk(self, choice: RequestState, first: bool) -> bytes:
        return self._choice_event(choice, self._delta(choice, first), len(choice.token_ids))

    def _delta(self, choice: RequestState, first: bool) -> dict[str, Any]:
        """All that the choice has gained since it was last read. A response that is not streamed reads it once."""
        text, start = choice.take_delta()
        tokens = choice.token_ids[start:]
        scores: list[TokenLogprobs | None] = [*choice.logprobs[start:]]
        if first and self._options.echo:
            prompt = choice.prompt
            if not self._options.token_ids:  # then, as in vLLM, the prompt comes back only as ids
                text = (self._tokenizer.decode(prompt.token_ids) if prompt.text is None else prompt.text) + text
            tokens, scores = [*prompt.token_ids, *tokens], [None, *choice.prompt_logprobs, *scores]
        logprobs = None
        if (count := choice.params.logprobs) is not None:
            offset = self._offsets[choice.index]
            logprobs, self._offsets[choice.index] = self._logprobs.for_completion(tokens, scores, count, offset)
        delta = {"index": choice.index, "text": text, "logprobs": logprobs} | self._shared_fields(choice, start)
        return delta | self._prompt_fields(choice) if first else delta
