"""What the writers share: a choice's reasoning, content and tool calls, and log-probabilities."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from octavo.core.events import TokenLogprobs
from octavo.engine.input_processor import ProcessedInput
from octavo.engine.output_processor import RequestState
from octavo.protocols import large_json
from octavo.protocols.base import ApiCall, ResponseWriter
from octavo.text.messages import CUSTOM_INPUT
from octavo.text.output_parser import ParserConfig
from octavo.text.tokenizer import Tokenizer
from octavo.text.tool_calls import ParsedDelta

_MIN_LOGPROB = -9999.0

PartKind = Literal["reasoning", "text", "call"]
Change = Literal["opened", "delta", "closed"]


class ChoiceParser:
    """Splits a choice's text into reasoning, content and tool calls. Create it before any token arrives."""

    def __init__(self, call: ApiCall, choice: RequestState, config: ParserConfig, *, streaming: bool) -> None:
        self._call, self._choice, self._config, self._streaming = call, choice, config, streaming
        self._parser = config.parser()
        choice.keep_special_tokens(config.marker_token_ids)

    @property
    def has_calls(self) -> bool:
        return self._parser.has_calls

    def feed(self, text: str) -> ParsedDelta:
        """`text` is all that the choice has gained since the last time."""
        last = self._choice.finish_reason is not None
        delta = self._parser.feed(text, last)
        if last and self._config.tool_parser:
            self._call.server.count_tool_parse(
                self._call.ctx.route, streaming=self._streaming, has_calls=self.has_calls
            )
        return delta

    def reasoning_tokens(self) -> int:
        config, choice, token_bytes = self._config, self._choice, self._call.model.tokenizer.token_bytes
        if not config.reasoning_parser:
            return 0
        tokens = [token_bytes[id] for id in choice.token_ids if id not in choice.params.stop_ids]
        return config.reasoning_parser.count_tokens(tokens, config.starts_in_reasoning)


@dataclass(slots=True)
class Part:
    """A run of reasoning or of content, or one tool call, whose text is its arguments."""

    kind: PartKind
    index: int
    name: str | None = None  # of the tool
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> msgspec.Raw:
        """Always a JSON object on one line, even if the model wrote invalid or incomplete JSON."""
        try:
            return msgspec.Raw(msgspec.json.encode(msgspec.json.decode(self.text, type=dict[str, Any])))
        except (ValueError, RecursionError):
            return msgspec.Raw(msgspec.json.encode({"invalid_json": self.text}))


class PartReader:
    """Reads a choice as one or more parts, in the order in which the model wrote them."""

    def __init__(self, call: ApiCall, choice: RequestState, config: ParserConfig | None, *, streaming: bool) -> None:
        self.parts: list[Part] = []
        self._choice = choice
        self._parser = None
        if config and config.needs_parsing:
            self._parser = ChoiceParser(call, choice, config, streaming=streaming)

    @property
    def has_calls(self) -> bool:
        return bool(self._parser and self._parser.has_calls)

    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens() if self._parser else 0

    def advance(self) -> list[tuple[Change, Part, str]]:
        """Read what is new. Each part is opened, gets any number of deltas, and is closed."""
        parts = self.parts
        new, _ = self._choice.take_delta()
        changes: list[tuple[Change, Part, str]] = []
        for kind, name, text in _in_order(self._parser.feed(new)) if self._parser else [_content(new)]:
            if name or (text and not (parts and parts[-1].kind == kind)):
                changes += self._begin(kind, name)
            if text:
                parts[-1].pieces.append(text)
                changes.append(("delta", parts[-1], text))
        if self._choice.finish_reason:
            if not parts:
                changes += self._begin("text", None)
            changes.append(("closed", parts[-1], ""))
        return changes

    def _begin(self, kind: PartKind, name: str | None) -> list[tuple[Change, Part, str]]:
        closed: list[tuple[Change, Part, str]] = [("closed", part, "") for part in self.parts[-1:]]
        self.parts.append(Part(kind, len(self.parts), name))
        return [*closed, ("opened", self.parts[-1], "")]


def _content(text: str) -> tuple[PartKind, None, str]:
    return "text", None, text


def _in_order(delta: ParsedDelta) -> Iterator[tuple[PartKind, str | None, str]]:
    yield "reasoning", None, delta.reasoning
    done = 0
    for call, position in zip(delta.calls, delta.call_offsets, strict=True):
        yield _content(delta.content[done:position])
        yield "call", call.name, call.arguments
        done = position
    yield _content(delta.content[done:])


def custom_input(arguments: str) -> str:
    """The text in a call of a custom tool, whatever the model named the argument. Otherwise, the raw arguments."""
    try:
        parsed = msgspec.json.decode(arguments, type=dict[str, Any])
    except (ValueError, RecursionError):
        return arguments
    text = next(iter(parsed.values())) if len(parsed) == 1 else parsed.get(CUSTOM_INPUT)
    return text if isinstance(text, str) else arguments


def finite(logprob: float) -> float:
    """JSON has neither minus infinity nor NaN. Both fail this comparison."""
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB


def token_entries(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    logprobs: Sequence[TokenLogprobs],
    names: Mapping[int, str] | None = None,
) -> list[dict[str, Any]]:
    return list(iter_token_entries(tokenizer, tokens, logprobs, names))


def iter_token_entries(
    tokenizer: Tokenizer, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs], names: Mapping[int, str] | None
) -> Iterator[dict[str, Any]]:
    token_text = tokenizer.token_text if names is None else names

    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"token": token_text[token], "logprob": finite(logprob), "bytes": list(tokenizer.token_bytes[token])}

    return (
        entry(token, logprob.logprob) | {"top_logprobs": list(map(entry, logprob.top_ids, logprob.top_logprobs))}
        for token, logprob in zip(tokens, logprobs, strict=True)
    )


class PoolingWriter(ResponseWriter):
    """Embeddings and scores are never streamed. `results` makes the body once all requests have finished."""

    def __init__(
        self, call: ApiCall, results: Callable[[ProcessedInput], Iterable[Any]], processed: ProcessedInput
    ) -> None:
        super().__init__(call, processed)
        self._results = results

    def full_response(self) -> bytes:
        return large_json.dumps(self._results(self._processed))
