"""Chunked prefill: the order in which running sequences are prefilled, and the size of their chunks."""

from bisect import insort
from collections.abc import Iterator

from octavo.core.media import MediaItem
from octavo.core.sequence import Sequence
from octavo.kv.manager import KVCacheManager
from octavo.scheduler import media
from octavo.scheduler.batch import ScheduledBatch, Span
from octavo.scheduler.cost_model import StepBudget
from octavo.scheduler.fairness import PrefillPlan

# Shorter prompts go first, but can overtake a prompt only until this many times its length has been prefilled.
_OVERTAKE_FACTOR = 2


class PrefillQueue:
    def __init__(self, step_budget: StepBudget, kv_cache: KVCacheManager) -> None:
        self._step_budget, self._kv_cache = step_budget, kv_cache
        self.sequences: list[Sequence] = []  # by priority, and then by deadline
        self._num_prefilled_tokens = 0  # deadlines are measured in this count
        self._restoring: set[Sequence] = set()  # as of the latest `ready`

    def add(self, sequence: Sequence) -> None:
        """Add a sequence that has just been admitted."""
        self._insert(self.sequences, sequence, self._kv_cache.first_uncomputed(sequence))

    def ready(self) -> list[Sequence]:
        """The queue without the sequences that wait for a lower tier of the KV cache."""
        restoring = self._kv_cache.restoring
        if not (restoring or self._restoring):
            return self.sequences
        for sequence in [each for each in self.sequences if each in self._restoring and each not in restoring]:
            self.sequences.remove(sequence)
            self.add(sequence)  # less of it may be left, which moves it up
        self._restoring = set(restoring)
        return [each for each in self.sequences if each not in restoring]

    def preview(self, waiting: Sequence) -> list[Sequence]:
        """The queue as it would be if this waiting sequence were admitted now."""
        queue = self.sequences.copy()
        self._insert(queue, waiting, self._kv_cache.num_computed_hit_tokens(waiting))
        return queue

    def schedule(self, batch: ScheduledBatch, plan: PrefillPlan, now: float) -> None:
        """Add whole prompts to the batch while the budget lasts, and then a chunk of the next."""
        finished: list[Sequence] = []
        for sequence in plan.prefills:
            # With no decodes, the budget protects the TTFT of the prompts that finish in this step.
            decodes = plan.decoding if plan.decoding.rows else batch.load
            budget = min(self._step_budget.budget(decodes), plan.limit)
            length = self.add_chunk(batch, sequence, budget, not finished, now)
            if length is None:
                continue
            if sequence.prefilling:
                break
            finished.append(sequence)
        for sequence in finished:
            self.sequences.remove(sequence)

    def add_chunk(
        self, batch: ScheduledBatch, sequence: Sequence, budget: float, first: bool, now: float
    ) -> int | None:
        """Add as many tokens as the budget allows, and return their number, or None if the sequence must wait.

        `first` is as in `StepBudget.prefill_length`. After the last chunk, the caller removes it from `sequences`.
        """
        if not self._kv_cache.catch_up(sequence):
            return None
        start = self._kv_cache.first_uncomputed(sequence)
        # It may be waiting for sliding window blocks, or for the encoder.
        if not (room := min(sequence.num_allocated_tokens - start, media.num_ready_tokens(sequence, start))):
            return None
        length = min(self._step_budget.prefill_length(sequence, start, batch.load, budget, first), room)
        max_length = min(room, self._step_budget.max_length(sequence, batch.load)) if first else length
        if length := media.fit_chunk(sequence, start, length, max_length):
            if sequence.scheduled_time is None:
                sequence.scheduled_time = now
            self._add_span(batch, sequence, start, start + length)
            sequence.prefilling = sequence.num_computed_tokens < len(sequence.tokens)
        return length

    def media_to_encode(self) -> Iterator[tuple[Sequence, list[MediaItem]]]:
        """For each sequence in order, the items within a step's reach that have not been encoded."""
        for sequence in self.sequences:
            if sequence.request.media and sequence not in self._kv_cache.restoring:
                start = self._kv_cache.first_uncomputed(sequence)
                reach = start + self._step_budget.capacity.rows
                if items := [item for item in media.unencoded(sequence, start) if item.start < reach]:
                    yield sequence, items

    def _insert(self, queue: list[Sequence], sequence: Sequence, start: int) -> None:
        sequence.prefill_deadline = self._num_prefilled_tokens + _OVERTAKE_FACTOR * (len(sequence.tokens) - start)
        insort(queue, sequence, key=lambda other: (other.request.priority, other.prefill_deadline))

    def _add_span(self, batch: ScheduledBatch, sequence: Sequence, start: int, end: int) -> None:
        if not sequence.preemptions:  # after a preemption, its cache hits are its own earlier work
            skipped = min(start, len(sequence.request.prompt_ids)) - sequence.num_computed_tokens
            sequence.num_cached_tokens += max(skipped, 0)
        states = self._kv_cache.states.plan_prefill(sequence, start, end) if self._kv_cache.states else None
        self._kv_cache.mark_computed(sequence, start, end)
        self._num_prefilled_tokens += end - start

        pooling = self._step_budget.capacity.pooling
        if pooling in ("mean", "all"):
            logits = end - start
        else:
            first_logit = len(sequence.prompt_logprobs) if sequence.scoring else len(sequence.tokens) - 1
            logits = max(end - max(start, first_logit), 0)
        tokens, pool_first_token = sequence.tokens[start:end], pooling == "first"
        span = Span(
            sequence,
            sequence.epoch,
            sequence.slot,
            start,
            tokens,
            logits,
            prefill=True,
            pool_first_token=pool_first_token,
            states=states,
        )
        batch.spans.append(span)
        batch.load = batch.load.with_span(start, end - start, logits)
