"""A request as the engine sees it: tokens and resolved settings, already validated."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from octavo.core.batch import Floats, Ints
from octavo.core.lora import LoRAAdapter
from octavo.core.media import MediaItem

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True, slots=True)
class SamplingConfig:
    """A request's sampling parameters. A temperature of 0 is greedy, and a `top_k` of 0 disables it."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0  # of this choice, in [0, 2**64)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    penalty_window: int = 0  # penalties see only this many last tokens; 0 is all
    # In place of a long `logit_bias`: a bias for every token of the vocabulary. Choices share it, so it never changes.
    bias_table: Floats | None = field(default=None, compare=False)
    first_timestamp: int = 0  # see `SamplingMetadata.first_timestamps`


@dataclass(frozen=True, slots=True)
class CompiledGrammar:
    """A compiled grammar, which many requests may share. Each follows its own copy of `matcher`."""

    matcher: "LLMatcher"
    words: int  # 32-bit words in a bitmask; the lowest bit of the last word means that the output may end


@dataclass(frozen=True, slots=True)
class ClosingTag:
    """The text that ends reasoning. A parser finds it in whatever tokens it is spelled, so the engine must too."""

    text: bytes
    token_bytes: Mapping[int, bytes]
    # The tokens that may not follow, by how many bytes of the tag have been written. Empty without a constraint.
    banned: Mapping[int, list[int]]

    def advance(self, written: int, token: int) -> int:
        """How many bytes of the tag have been written once `token` follows `written` of them."""
        recent = self.text[:written] + self.token_bytes[token]
        if self.text in recent:
            return len(self.text)
        return next(count for count in reversed(range(len(self.text))) if recent.endswith(self.text[:count]))


@dataclass(frozen=True, slots=True)
class ReasoningConfig:
    """Where an output's reasoning begins and ends. A constraint applies only to what follows it."""

    end_ids: tuple[int, ...]  # at least one
    start_ids: tuple[int, ...] = ()  # the output may open with these; if there are none, it starts inside reasoning
    budget: int | None = None  # tokens of reasoning, after which `end_ids` are forced
    closing_tag: ClosingTag | None = None  # what `end_ids` spell


@dataclass(frozen=True, slots=True)
class RepetitionLimit:
    """An output ends once its last tokens are one pattern, `count` times in a row."""

    shortest: int  # tokens in the pattern, at least 1
    longest: int
    count: int  # at least 2


@dataclass(frozen=True, slots=True, eq=False)
class TranscriptRules:
    """The form of Whisper's output: special tokens, and then text, perhaps in segments between pairs of timestamps."""

    opening: tuple[tuple[int, ...], ...]  # the choices for each of the first tokens
    suppressed: Ints
    suppressed_at_first: Ints  # in place of those, right after the opening
    end_id: int  # the ids of text are below it
    first_timestamp: int  # 0 without timestamps
    max_first_timestamp: int  # counted from `first_timestamp`


@dataclass(frozen=True, slots=True)
class OutputConstraints:
    """Limits on the next token that depend on the output so far."""

    vocabulary: int  # the model's
    constraint: CompiledGrammar | None = None
    allowed_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()  # the last token of each is banned after the others
    reasoning: ReasoningConfig | None = None
    repetition: RepetitionLimit | None = None
    transcript: TranscriptRules | None = None
    # Bad words' last tokens, by the number of tokens before them and then by those tokens. Choices share the table.
    bad_endings: dict[int, dict[tuple[int, ...], list[int]]] = field(init=False, default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        for word in self.bad_words:
            self.bad_endings.setdefault(len(word) - 1, {}).setdefault(word[:-1], []).append(word[-1])


@dataclass(frozen=True, slots=True)
class Request:
    """One completion of one prompt. `n` choices are `n` requests that share their prompt's KV blocks."""

    id: str  # made by octavo and unique; a caller's own id is only a label
    prompt_ids: tuple[int, ...]
    max_tokens: int  # 0 scores the prompt and generates nothing
    sampling: SamplingConfig = SamplingConfig()
    min_tokens: int = 0  # until then, `stop_ids` cannot be sampled
    stop_ids: frozenset[int] = frozenset()  # with the model's EOS ids, unless those are ignored
    logprobs: int | None = None  # alternatives to report for each generated token
    prompt_logprobs: int | None = None  # and for each prompt token
    cache_namespace: str = ""  # requests share cached prefixes only within one namespace
    arrival: float = 0.0  # time.monotonic() at the front end
    choices: int = 1  # the caller's `n`, for statistics
    priority: int = 0  # lower goes first
    background: bool = False  # runs only on spare capacity, and takes no priority or deadline
    rules: OutputConstraints | None = None
    adapter: LoRAAdapter | None = None
    second_segment: int | None = None  # where the second text of a reranker's pair begins
    media: tuple[MediaItem, ...] = ()  # in order of position
    # Whether its last event has each token's "aux_hidden_states" output as its `vector`. It gets no prefix cache hit.
    aux_hidden_states: bool = False
    # Prefix lengths that later prompts are likely to share, where a recurrent model should save its state.
    snapshot_positions: tuple[int, ...] = ()
    tenant: str = ""  # tenants that have work waiting share the engine in proportion to their `weight`
    weight: float = 1.0
    queue_deadline: float = math.inf  # like `arrival`; `QUEUE_TIMED_OUT` if prefill has not started by then
    ttft_deadline: float = math.inf  # `TTFT_REJECTED` on arrival if the first token is predicted to be later
    # On failover, the tokens that the previous replica generated. They count towards `max_tokens`.
    # No event repeats them or the `prompt_logprobs`.
    output_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not 0 < self.weight < math.inf:
            raise ValueError(f"the weight is {self.weight}, but must be a positive number")
