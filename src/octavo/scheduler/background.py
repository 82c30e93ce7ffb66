"""Background requests, such as the lines of a batch, get only the time and memory that other requests leave unused.

They are kept out of the scheduler's own queues, so they never count towards a tenant's share or a predicted TTFT. A
request that arrives can take their slots and blocks at once, but must wait for the step in flight. So their steps are
kept short.
"""

from collections.abc import Callable

from octavo.core.sequence import Sequence
from octavo.kv.manager import KVCacheManager
from octavo.scheduler.batch import ScheduledBatch, decode_span
from octavo.scheduler.cost_model import StepBudget, StepLoad
from octavo.scheduler.prefill import PrefillQueue
from octavo.scheduler.queue import RankedQueue

# Relative to a step that decodes one token. That step is memory-bound, so one a little longer already computes many.
_MAX_STEP = 1.5
_MAX_SLOWDOWN = 1.05  # of a step in which other requests decode


class BackgroundQueue:
    """First come, first served."""

    def __init__(self, step_budget: StepBudget, kv_cache: KVCacheManager, preempt: Callable[[Sequence], None]) -> None:
        self._step_budget, self._kv_cache, self._preempt = step_budget, kv_cache, preempt
        self.prefills = PrefillQueue(step_budget, kv_cache)
        self.waiting: RankedQueue[Sequence] = RankedQueue()
        self.running: list[Sequence] = []  # in order of admission; only the last can be prefilling

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot < 0:
            self.waiting.discard(sequence)
            return
        self.running.remove(sequence)
        if sequence.prefilling:
            self.prefills.sequences.remove(sequence)
        self._kv_cache.free(sequence)

    def fill(self, batch: ScheduledBatch, num_others: int, now: float) -> None:
        """Add spans to a batch that is empty or only decodes. `num_others` sequences are running besides these."""
        seconds = self._step_budget.cost.seconds
        limit = _MAX_STEP * seconds(StepLoad.decoding(1, 1))
        if batch.spans:
            limit = min(limit, _MAX_SLOWDOWN * seconds(batch.load))
        if not self._add_decodes(batch, limit):
            return
        # A prompt is admitted only when a step has time for it, so no more sequences hold blocks than can decode.
        while self.prefills.sequences or (self._fits(batch, 0, limit) and self._admit(num_others)):
            sequence, alone = self.prefills.sequences[0], not batch.spans
            if sequence in self._kv_cache.restoring:
                return
            self._kv_cache.advance_windows(sequence)
            self.prefills.add_chunk(batch, sequence, limit, alone, now)
            if sequence.prefilling:
                batch.background_seconds = max(limit - seconds(batch.load), 0.0)
                return
            self.prefills.sequences.remove(sequence)

    def _add_decodes(self, batch: ScheduledBatch, limit: float) -> bool:
        """Returns whether all of them found room."""
        kv_cache = self._kv_cache
        for sequence in self.running[:]:
            start = sequence.num_computed_tokens
            if sequence.prefilling or start + 1 >= sequence.max_length:
                continue
            if start == len(sequence.tokens) and self._step_budget.capacity.stages > 1:  # its token is still in flight
                continue
            if not self._fits(batch, start, limit):
                return False
            while kv_cache.append_blocks(sequence, start + 1) == start:
                self._preempt(victim := self.running[-1])
                if victim is sequence:
                    return False
            batch.spans.append(decode_span(sequence))
            batch.load = batch.load.with_span(start, 1, 1)
        return True

    def _fits(self, batch: ScheduledBatch, start: int, limit: float) -> bool:
        """Whether the step has room for one more token. An empty step always has."""
        load, capacity = batch.load.with_span(start, 1, 1), self._step_budget.capacity
        has_rows = load.rows <= capacity.rows and load.logit_rows <= capacity.logit_rows
        return not batch.spans or (has_rows and self._step_budget.cost.seconds(load) <= limit)

    def _admit(self, num_others: int) -> bool:
        sequence = self.waiting.first()
        if sequence is None or self._kv_cache.allocate(sequence, spare_blocks=num_others + len(self.running)):
            return False
        self.waiting.discard(sequence)
        self.running.append(sequence)
        self.prefills.add(sequence)
        return True
