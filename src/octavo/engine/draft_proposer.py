"""Decides how long a drafter runs before a step. Unlike an n-gram, each of its tokens takes time to make."""

import logging
from collections.abc import Callable
from itertools import accumulate
from operator import mul

from octavo.config.speculative import SpeculativeConfig
from octavo.core.batch import NO_TOKEN, SamplerOutput
from octavo.core.errors import DeviceMemoryError
from octavo.core.sequence import Sequence
from octavo.engine.drafter import Draft, Drafter
from octavo.kv.manager import KVCacheManager
from octavo.sampling.spec_decode import SuffixProposer
from octavo.scheduler.batch import ScheduledBatch
from octavo.scheduler.cost_model import StepLoad
from octavo.scheduler.speculation import DraftProposal

logger = logging.getLogger(__name__)

_MIN_SPEEDUP = 1.05
_BINS = 10  # of the drafter's own probability
_PRIOR, _SMOOTHING = 0.7, 0.02
_RECOVERY = 0.001  # in a step without drafts, acceptance moves this much towards the prior, so drafting is tried again
_USUAL_OUTPUT = 200  # tokens
_MAX_INLINE_TOKENS = 8  # so few missing tokens run with the first draft


class _Acceptance:
    """Moving averages of how often a draft is accepted if those before it are."""

    def __init__(self) -> None:
        self.mean = _PRIOR
        self._by_probability = [(bin + 1) / (_BINS + 1) for bin in range(_BINS)]

    def of(self, draft: Draft) -> float:
        return self._by_probability[self._bin(draft)]

    def observe(self, draft: Draft, accepted: bool) -> None:
        self.mean += _SMOOTHING * (accepted - self.mean)
        self._by_probability[self._bin(draft)] += _SMOOTHING * (accepted - self.of(draft))

    @staticmethod
    def _bin(draft: Draft) -> int:
        return int(min(_BINS - 1, draft.probability * _BINS))


class ModelProposer:
    """A sequence that repeats earlier text takes its drafts from `lookup`, which costs nothing."""

    def __init__(self, drafter: Drafter, lookup: SuffixProposer, config: SpeculativeConfig, vocab_size: int) -> None:
        self._drafter, self._lookup, self._max_drafts, self._vocab_size = (
            drafter,
            lookup,
            config.most_tokens,
            vocab_size,
        )
        self.needs_aux_hidden_states = drafter.is_head
        self._acceptance = {greedy: _Acceptance() for greedy in (False, True)}
        self._pending: dict[Sequence, tuple[int, list[Draft]]] = {}  # with the position of the first draft

    def propose(
        self, sequences: list[Sequence], step_seconds: Callable[[int], float], kv_cache: KVCacheManager
    ) -> list[DraftProposal]:
        self._check_pending()
        mean = sum(self._acceptance_of(sequence).mean for sequence in sequences) / len(sequences)
        position = sum(len(sequence.tokens) for sequence in sequences) // len(sequences)

        def draft_seconds(count: int) -> float:
            return self._drafter.cost.seconds(StepLoad.decoding(count, count * position))

        # The tokens per second that drafts of one fixed length would give. A draft is made if it adds more than that.
        count, chances = len(sequences), list(accumulate([mean] * self._max_drafts, mul))
        rate, length = max(
            (count * (1 + sum(chances[:n])) / (step_seconds(count * n) + n * draft_seconds(count)), n)
            for n in range(self._max_drafts + 1)
        )
        proposals = {each.sequence: each for each in self._lookup.propose(sequences, step_seconds, kv_cache)}
        if rate * step_seconds(0) < _MIN_SPEEDUP * count:
            for acceptance in self._acceptance.values():
                acceptance.mean += _RECOVERY * max(_PRIOR - acceptance.mean, 0)
            return list(proposals.values())
        if any(sequence.num_computed_tokens > len(sequence.tokens) for sequence in sequences):
            served = (sequence for sequence in sequences if len(sequence.tokens) < self._drafter.context)
            proposals |= {each: DraftProposal(each, [NO_TOKEN] * length, chances[:length]) for each in served}
            return list(proposals.values())
        looked_up = {
            each: len(own.tokens) for each, own in proposals.items() if sum(own.chances) > sum(chances[:length])
        }
        rows = sum(looked_up.values())
        try:
            ready = self._catch_up([each for each in sequences if each not in looked_up], step_seconds(0), count / rate)
            proposals |= self._draft(ready, kv_cache, rate, lambda more: step_seconds(rows + more), draft_seconds)
        except DeviceMemoryError as error:
            logger.warning("The drafter ran out of device memory, so this step has none of its drafts: %s", error)
        return list(proposals.values())

    def on_step(self, batch: ScheduledBatch, output: SamplerOutput) -> None:
        if output.aux_hidden_states is not None:
            try:
                self._drafter.follow(batch, output.aux_hidden_states)
            except DeviceMemoryError as error:
                logger.warning("The drafter ran out of device memory, so its next drafts may be poor: %s", error)

    def on_finished(self, sequence: Sequence) -> None:
        self._lookup.on_finished(sequence)
        self._drafter.forget(sequence)
        self._pending.pop(sequence, None)

    def _acceptance_of(self, sequence: Sequence) -> _Acceptance:
        return self._acceptance[not sequence.request.sampling.temperature]

    def _check_pending(self) -> None:
        """Compare the last drafts with the tokens that were sampled since."""
        for sequence, (start, drafts) in self._pending.items():
            accepted = 0
            for draft, token in zip(drafts, sequence.tokens[start:], strict=False):
                self._acceptance_of(sequence).observe(draft, draft.token == token)
                if draft.token != token:
                    break
                accepted += 1
            # The last draft was never run, and the newest token must run to give the next draft.
            self._drafter.keep_accepted(
                sequence, start, min(accepted, len(drafts) - 1, len(sequence.tokens) - 1 - start)
            )
        # Drafts that were not verified wait for a token in flight.
        self._pending = {each: own for each, own in self._pending.items() if own[0] == len(each.tokens)}

    def _catch_up(self, sequences: list[Sequence], plain_seconds: float, token_seconds: float) -> list[Sequence]:
        """Returns the sequences that can have drafts now. One other gets up to a step's time, if that will pay."""
        ready, rows, caught_up = [], 0, False
        for sequence in sequences:
            missing = self._drafter.num_missing_tokens(sequence)
            if missing is not None and missing > _MAX_INLINE_TOKENS and not caught_up:
                remaining = min(sequence.max_length - len(sequence.tokens), max(sequence.generated, _USUAL_OUTPUT))
                load = StepLoad().with_span(len(sequence.tokens) - missing, missing, 0)
                if self._drafter.cost.seconds(load) < remaining * (plain_seconds - token_seconds) / len(sequences):
                    self._drafter.catch_up(sequence, plain_seconds)
                    missing, caught_up = self._drafter.num_missing_tokens(sequence), True
            if (
                missing is not None
                and missing <= _MAX_INLINE_TOKENS
                and (rows := rows + missing + 1) <= self._drafter.rows
            ):
                ready.append(sequence)
        return ready

    def _draft(
        self,
        sequences: list[Sequence],
        kv_cache: KVCacheManager,
        rate: float,
        step_seconds: Callable[[int], float],
        draft_seconds: Callable[[int], float],
    ) -> dict[Sequence, DraftProposal]:
        proposals = {sequence: DraftProposal(sequence, [], []) for sequence in sequences}
        active: dict[Sequence, list[Draft]] = {each: [] for each in sequences if self._has_room(each, 0, kv_cache)}
        self._pending = {sequence: (len(sequence.tokens), drafts) for sequence, drafts in active.items()}
        new, rows = self._drafter.first_drafts(list(active)) if active else [], 0
        while active:
            rows += len(active)
            row_seconds = (step_seconds(rows + len(active)) - step_seconds(rows)) / len(active)
            gains = {}  # what one more draft would add, in seconds
            for (sequence, drafts), draft in zip(active.items(), new, strict=True):
                drafts.append(draft)
                _, tokens, chances = proposals[sequence]
                allowed = sequence.grammar_state.num_valid_drafts if sequence.grammar_state else len
                if 0 <= draft.token < self._vocab_size and allowed([*tokens, draft.token]) > len(tokens):
                    acceptance = self._acceptance_of(sequence)
                    tokens.append(draft.token)
                    chances.append(acceptance.of(draft) * (chances[-1] if chances else 1))
                    gain = chances[-1] * acceptance.mean / rate - row_seconds
                    ends = draft.token in sequence.request.stop_ids
                    if gain > 0 and not ends and self._has_room(sequence, len(drafts), kv_cache):
                        gains[sequence] = gain
            worthwhile = gains and sum(gains.values()) > draft_seconds(len(gains))
            active = {sequence: active[sequence] for sequence in gains} if worthwhile else {}
            new = self._drafter.next_drafts(active) if active else []
        return proposals

    def _has_room(self, sequence: Sequence, count: int, kv_cache: KVCacheManager) -> bool:
        """Whether one more draft may follow `count` of them."""
        length = len(sequence.tokens) + count + 1
        fits = count < self._max_drafts and length < min(sequence.max_length, self._drafter.context)
        return fits and kv_cache.append_blocks(sequence, length) == length
