"""The outputs of the Python API, with the same fields as vLLM's."""

from collections.abc import Iterable
from dataclasses import dataclass

from octavo.core.batch import Floats
from octavo.core.events import TokenLogprobs
from octavo.engine.lora import LoRARequest
from octavo.engine.output_processor import RequestState
from octavo.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # from 1
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    lora_request: LoRARequest | None = None
    # vLLM's results have these, and scripts test them for None.
    metrics: None = None
    num_cache_creation_tokens: None = None
    kv_transfer_params: None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class PoolingOutput:
    data: Floats  # a numpy array, where vLLM has a torch tensor


@dataclass
class ClassificationRequestOutput:
    request_id: str
    outputs: ClassificationOutput
    prompt_token_ids: list[int]
    finished: bool = True


@dataclass
class PoolingRequestOutput:
    request_id: str
    outputs: PoolingOutput
    prompt_token_ids: list[int]
    finished: bool = True


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    finished: bool = True


@dataclass
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    finished: bool = True


def position_logprobs(
    token: int, scores: TokenLogprobs, tokenizer: Tokenizer, ranked: bool = True
) -> dict[int, Logprob]:
    """The logprob of the token at a position, then those of the others, which are the top tokens if `ranked`."""
    text = tokenizer.token_text
    position = {token: Logprob(scores.logprob, scores.rank, text[token])}
    for rank, (other, logprob) in enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), 1):
        position.setdefault(other, Logprob(logprob, rank if ranked else None, text[other]))
    return position


def prompt_logprobs(state: RequestState, tokenizer: Tokenizer) -> list[dict[int, Logprob] | None] | None:
    if state.params.prompt_logprobs is None:
        return None
    scored = zip(state.prompt.token_ids[1:], state.prompt_logprobs, strict=False)  # none, if aborted early
    return [None, *(position_logprobs(token, scores, tokenizer) for token, scores in scored)]


class RequestOutputBuilder:
    """Builds the `RequestOutput`s of one prompt, converting each token only once."""

    def __init__(
        self,
        request_id: str,
        states: list[RequestState],
        tokenizer: Tokenizer,
        lora_request: LoRARequest | None,
        *,
        deltas: bool = False,
    ) -> None:
        self.request_id = request_id
        self.states = states
        self._tokenizer = tokenizer
        self._lora_request = lora_request
        self._deltas = deltas
        self._prompt_ids = list(states[0].prompt.token_ids)
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._latest = [CompletionOutput(state.index, "", [], None, None) for state in states]

    def build(self, changed: Iterable[RequestState], finished: bool) -> RequestOutput:
        """With `deltas`, what is new in the changed states; otherwise all of every state."""
        outputs, new_prompt_logprobs = [], None
        for state in changed:
            if self._prompt_logprobs is None:
                new_prompt_logprobs = self._prompt_logprobs = prompt_logprobs(state, self._tokenizer)
            self._latest[state.index] = self._advance(state)
            outputs.append(self._latest[state.index])
        first = self.states[0]
        return RequestOutput(
            self.request_id,
            first.prompt.text,
            self._prompt_ids,
            new_prompt_logprobs if self._deltas else self._prompt_logprobs,
            outputs if self._deltas else list(self._latest),
            finished,
            first.cached_tokens,
            self._lora_request,
        )

    def _advance(self, state: RequestState) -> CompletionOutput:
        before = self._latest[state.index]
        text, start = state.take_delta()
        token_ids = state.token_ids[start:]
        logprobs = total = None
        if state.params.logprobs is not None:
            logprobs = [] if self._deltas else list(before.logprobs or ())
            total = before.cumulative_logprob or 0.0
            for token, scores in zip(token_ids, state.logprobs[start:], strict=True):
                ranked = len(scores.top_ids) == state.params.logprobs  # or else logprob_token_ids chose them
                logprobs.append(position_logprobs(token, scores, self._tokenizer, ranked))
                total += scores.logprob
        if not self._deltas:
            text, token_ids = before.text + text, before.token_ids + token_ids
        return CompletionOutput(
            state.index,
            text,
            token_ids,
            total,
            logprobs,
            state.finish_reason,
            state.stop_reason,
            self._lora_request,
        )
