"""Speculative decoding without a draft model: n-gram (prompt lookup) and suffix proposals.

The proposer predicts that a request continues as it did the last time its latest tokens appeared. Tokens are stored as
strings with one character per token, so `str.rfind` does the search and there is no index to build. Every prediction is
compared with the sampled token, even if the scheduler did not verify it. So the acceptance rate stays up to date at no
cost while speculation is not worthwhile.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from octavo.config.speculative import SpeculativeConfig
from octavo.core.batch import SamplerOutput
from octavo.core.sequence import Sequence
from octavo.kv.manager import KVCacheManager
from octavo.scheduler.batch import ScheduledBatch
from octavo.scheduler.speculation import DraftProposal

_END = chr(0x10FFFF)  # ends each cached output. No vocabulary is this large
_MAX_CACHED_TOKENS = 32_768

# Searches may take this share of the step time. Their cost is estimated, so that no clock is read.
_SEARCH_SHARE = 0.01
_SECONDS_PER_SEARCH, _SECONDS_PER_TOKEN = 5e-6, 1e-9

_LONG_MATCH = 16  # longer matches share one acceptance rate
_SMOOTHING = 0.02


def _as_text(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))


class _OutputCache:
    """The outputs of recent requests. A request sees only those in its own cache namespace."""

    def __init__(self, max_outputs: int) -> None:
        self._max_outputs = max_outputs
        self._outputs: deque[tuple[str, int]] = deque()  # namespace and length, oldest first
        self._tokens = 0
        self.texts: dict[str, str] = {}

    def add(self, namespace: str, tokens: list[int]) -> None:
        text = _as_text(tokens[1 - _MAX_CACHED_TOKENS :]) + _END
        self.texts[namespace] = self.texts.get(namespace, "") + text
        self._outputs.append((namespace, len(text)))
        self._tokens += len(text)
        while self._tokens > _MAX_CACHED_TOKENS or len(self._outputs) > self._max_outputs:
            namespace, length = self._outputs.popleft()
            self._tokens -= length
            if rest := self.texts.pop(namespace)[length:]:
                self.texts[namespace] = rest


@dataclass(slots=True)
class _Match:
    """The last `length` tokens of `text` also occur in the source, just before index `next`."""

    text: str = ""
    source: str | None = None  # None means `text` itself
    next: int = 0
    length: int = 0


class SuffixProposer:
    """Serves both methods: `ngram` is `suffix` without the cache of earlier outputs."""

    needs_aux_hidden_states = False

    def __init__(self, config: SpeculativeConfig) -> None:
        self._config = config
        self._cache = _OutputCache(config.max_cached_requests)
        self._matches: dict[Sequence, _Match] = {}
        # For each match length, the moving average of how often the match predicted the next token.
        self._acceptance = [length / (length + 3) for length in range(_LONG_MATCH + 1)]
        self._search_budget = 0.0  # seconds left for searching
        self._turn = 0  # searches go round robin when the budget runs out

    def propose(
        self, sequences: list[Sequence], step_seconds: Callable[[int], float], kv_cache: KVCacheManager
    ) -> list[DraftProposal]:
        self._search_budget = min(self._search_budget, 0.0) + _SEARCH_SHARE * step_seconds(0)
        turn = self._turn % len(sequences)
        proposals = []
        for sequence in sequences[turn:] + sequences[:turn]:
            match = self._matches.get(sequence)
            if match and match.length:
                self._extend(match, sequence)
            if not (match and match.length) and self._search_budget > 0:
                match = self._search(sequence)
                self._turn += 1
            if match and match.length:
                proposals.append(self._draft(match, sequence))
        return proposals

    def on_step(self, batch: ScheduledBatch, output: SamplerOutput) -> None:
        """It reads the new tokens from the sequences when it next proposes."""

    def on_finished(self, sequence: Sequence) -> None:
        self._matches.pop(sequence, None)
        if self._config.max_cached_requests and sequence.generated > self._config.min_match:
            self._cache.add(sequence.request.cache_namespace, sequence.tokens[-sequence.generated :])

    def _extend(self, match: _Match, sequence: Sequence) -> None:
        """Check the match against the tokens sampled since the last step, and update the acceptance rates."""
        sampled = _as_text(sequence.tokens[len(match.text) :])
        match.text += sampled
        source = match.source or match.text
        for token in sampled:
            if source[match.next] == _END:
                match.length = 0
                return
            hit, length = source[match.next] == token, min(match.length, _LONG_MATCH)
            self._acceptance[length] += _SMOOTHING * (hit - self._acceptance[length])
            if not hit:
                match.length = 0
                return
            match.next += 1
            match.length += 1

    def _search(self, sequence: Sequence) -> _Match:
        """Find the longest match. Ties go to the request's own tokens, and then to the most recent match."""
        match = self._matches.setdefault(sequence, _Match())
        text = match.text = match.text + _as_text(sequence.tokens[len(match.text) :])
        cached = self._cache.texts.get(sequence.request.cache_namespace, "")
        self._search_budget -= _SECONDS_PER_SEARCH + _SECONDS_PER_TOKEN * (len(text) + len(cached))
        length, longest = self._config.min_match, min(self._config.max_match, len(text))
        for source, end in ((text, len(text) - 1), (cached, len(cached))):
            # A longer match ends no later than the latest shorter one, so each source is scanned once.
            while length <= longest and (found := source.rfind(text[-length:], 0, end)) >= 0:
                end = found + length
                match.source, match.next, match.length = None if source is text else source, end, length
                length += 1
        return match

    def _draft(self, match: _Match, sequence: Sequence) -> DraftProposal:
        config = self._config
        max_len = int(min(config.most_tokens, config.max_spec_factor * match.length))
        text = (match.source or match.text)[match.next : match.next + max_len]
        # A match that reaches the end of the request's own tokens is a loop, so repeat it.
        text = text.partition(_END)[0] if match.source else (text * max_len)[:max_len]
        probs, prob = [], 1.0
        for length in range(match.length, match.length + len(text)):
            prob *= self._acceptance[min(length, _LONG_MATCH)]
            if prob < config.min_token_prob:
                break
            probs.append(prob)
        tokens = list(map(ord, text[: len(probs)]))
        if sequence.grammar_state and tokens:
            num_valid = sequence.grammar_state.num_valid_drafts(tokens)
            del tokens[num_valid:], probs[num_valid:]
        return DraftProposal(sequence, tokens, probs)
