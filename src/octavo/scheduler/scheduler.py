"""`plan` decides which tokens run next, and `commit` takes in what was drawn.

Requests are ranked by priority, if the policy says so, and then by arrival. They are admitted in that order, as slots
and pages allow. A step gives every decoding sequence one row, then spends the rest of its time on prefill or, if there
is none, on drafts. When pages run out the last in rank gives up its own and is recomputed later, so the first always
advances.

A batch may be planned while the one before it is still in flight. Batches are committed in order.
"""

import math
from bisect import insort
from collections import Counter
from dataclasses import replace
from itertools import count

from octavo.core.adapter import Adapter
from octavo.core.errors import InvalidRequestError
from octavo.core.events import Event, Finish
from octavo.core.executor import Capacity
from octavo.core.request import Request
from octavo.core.settings import EngineSettings
from octavo.core.stats import Shortage, StepStats
from octavo.core.step import NO_TOKEN, Samples
from octavo.kv.chain import Chain
from octavo.scheduler.batch import Batch, Span
from octavo.scheduler.cost import CostModel, Load
from octavo.scheduler.drafts import Drafter, choose_drafts
from octavo.scheduler.memory import Memory
from octavo.scheduler.outbox import Outbox, read_scores
from octavo.scheduler.queue import Queue
from octavo.scheduler.sequence import Guide, Sequence

_DEFAULT_TARGET_SECONDS = 0.05
_DEFAULT_TARGET_STEPS = 3.0  # in decode-only steps
_LEAST_TARGET_STEPS = 1.2  # a target that decoding alone misses must not halt prefill
# Later and shorter prompts may pass a prompt until this many times its length has been prefilled.
_PATIENCE = 2
# What drafts must promise. Where steps overlap they also have to repay the overlap that they prevent.
_LEAST_DRAFT_GAIN, _LEAST_DRAFT_GAIN_OVERLAPPED = 1.03, 1.25


class Scheduler:
    def __init__(
        self, capacity: Capacity, settings: EngineSettings, cost: CostModel, drafter: Drafter | None = None
    ) -> None:
        self._capacity, self._settings, self._cost, self._drafter = capacity, settings, cost, drafter
        self._chunking = settings.enable_chunked_prefill and not capacity.whole_prompts
        self.memory = Memory(capacity, settings.enable_prefix_caching and not capacity.whole_prompts)
        self._outbox = Outbox(self.memory.caching)
        self._open: dict[str, Sequence] = {}
        self._adapters: Counter[Adapter] = Counter()  # the open sequences that use each
        self._arrivals = count()
        self._waiting = Queue()
        self._admitted: list[Sequence] = []  # by rank
        self._prefills: list[Sequence] = []  # those of the admitted that are not decoding yet, by priority and deadline
        self._prefilled = 0  # tokens so far: the clock that deadlines are set by
        self._in_flight = 0
        self._held_back: Shortage | None = None

    @property
    def busy(self) -> bool:
        return bool(self._open or self._outbox.events)

    def add(self, request: Request, now: float, guide: Guide | None = None) -> None:
        if request.id in self._open:
            raise InvalidRequestError(f"the id {request.id!r} is in use: give each request its own", "request_id")
        if request.output_ids:
            request = replace(request, prompt_logprobs=None)
        length, context = len(request.prompt_ids), self._capacity.context
        tokens: list[int] = []
        namespace = f"{request.adapter.digest if request.adapter else ''} {request.cache_namespace}"
        chain = Chain(namespace, tokens, self._capacity.page_size, self.memory.groups)
        rank = (request.priority if self._settings.scheduling_policy == "priority" else 0, next(self._arrivals))
        sequence = Sequence(request, tokens, min(length + request.max_tokens, context), chain, now, rank, guide)
        self._open[request.id] = sequence
        if request.adapter:
            self._adapters[request.adapter] += 1
        self._waiting.add(sequence)
        longest = context - (request.max_tokens > 0)
        if not 0 < length <= longest:
            error = f"the prompt has {length} tokens, but must have from 1 to {longest}"
            self.end(request.id, Finish("error", error), now)
        elif request.output_ids and (finish := sequence.resume()):
            self.end(request.id, finish, now)

    def end(self, request_id: str, finish: Finish, now: float) -> None:
        """End a request from outside. Does nothing if it has ended already."""
        if sequence := self._open.get(request_id):
            self._close(sequence)
            self._outbox.ending(sequence, finish, now)

    def plan(self, now: float) -> Batch | None:
        """The next step, or None if nothing can run until a batch is committed or a request arrives."""
        batch = self._plan_decoding()
        self._admit()
        if self._prefills:
            self._plan_prefill(batch, now)
        elif batch.spans and self._drafter:
            self._plan_drafts(batch, self._drafter)
        if not batch.spans:
            return None
        batch.seal(self.memory.page_tables, self._capacity.page_size, self.memory.groups)
        self._in_flight += 1
        return batch

    def commit(self, batch: Batch, samples: Samples, now: float) -> None:
        self._in_flight -= 1
        self._outbox.stats.batch_size = len(batch.spans)
        drawn, row = samples.tokens.tolist(), 0
        for span in batch.spans:
            if not span.void:
                commit = self._commit_prefill if span.prefill else self._commit_tokens
                commit(span, drawn[row : row + span.logits], samples, row, now)
            row += span.logits

    def fail(self, batch: Batch, later: Batch | None, error: str, now: float) -> None:
        """In place of `commit`, for a batch that ran out of memory and any that was planned on top of it."""
        for span in batch.spans:
            if not span.void:
                self.end(span.sequence.request.id, Finish("error", error), now)
        # The others may count on pages that were never filled. They find all sound pages again in the cache.
        while self._admitted:
            self._preempt_last()
        for lost in filter(None, (batch, later)):
            self.memory.pool.forget(lost.written_pages(self._capacity.page_size, self.memory.groups))
        self._in_flight = 0
        self._outbox.stats.out_of_memory_steps += 1

    def abandon(self, error: str, now: float) -> None:
        """End every request. Trusts no other state, since a fault may have left it half changed."""
        ended = {event.request_id for event in self._outbox.events if event.finish}
        for request_id, sequence in self._open.items():
            if request_id not in ended:
                self._outbox.ending(sequence, Finish("error", error), now)
        self._open, self._waiting, self._admitted, self._prefills = {}, Queue(), [], []
        self._adapters.clear()
        self.memory = Memory(self._capacity, self.memory.caching)

    def report(self) -> tuple[list[Event], StepStats]:
        """All that has happened since the last report."""
        events, stats = self._outbox.take()
        unstarted = sum(not sequence.computed for sequence in self._prefills) if self._prefills else 0
        stats.running, stats.waiting = len(self._admitted) - unstarted, len(self._waiting) + unstarted
        stats.held_back = self._held_back if self._waiting else None
        stats.evictions, self.memory.pool.evictions = self.memory.pool.evictions, 0
        stats.kv_usage = self.memory.pool.held / self._capacity.pages
        stats.kv_waste = self.memory.waste(self._admitted)
        if self._adapters:
            stats.running_adapters = tuple(adapter.name for adapter in self.memory.adapters)
            stats.waiting_adapters = tuple(adapter.name for adapter in self._adapters - self.memory.adapters)
        return events, stats

    def _plan_decoding(self) -> Batch:
        spans, keys = [], 0
        for sequence in self._admitted:  # preemption only removes sequences that the loop has not passed
            start = sequence.computed
            if sequence.prefilling or start + 1 >= sequence.limit:
                continue
            if start == sequence.room and not self._make_room(sequence):
                break
            token = sequence.tokens[start] if start < len(sequence.tokens) else ~sequence.logit_row
            spans.append(Span(sequence, sequence.epoch, sequence.slot, start, [token], 1))
            sequence.computed = start + 1
            keys += start + 1
        return Batch(spans, Load(len(spans), len(spans), len(spans), keys, keys))

    def _make_room(self, sequence: Sequence) -> bool:
        """Find a page for the next token. False if the sequence itself had to yield."""
        while self.memory.pool.available < self.memory.groups:
            if self._preempt_last() is sequence:
                return False
        self.memory.grow(sequence, sequence.computed + 1)
        return True

    def _admit(self) -> None:
        while sequence := self._waiting.first():
            if not sequence.tokens:  # copied only now, since a long queue may be many choices for one prompt
                sequence.tokens += sequence.request.prompt_ids
            self._held_back = self.memory.admit(sequence, spare_places=len(self._admitted))
            if self._held_back:
                return
            self._waiting.remove(sequence)
            insort(self._admitted, sequence, key=lambda other: other.rank)
            sequence.prefilling = True
            sequence.deadline = self._prefilled + _PATIENCE * (len(sequence.tokens) - self.memory.frontier(sequence))
            insort(self._prefills, sequence, key=lambda other: (other.rank[0], other.deadline))

    def _budget(self, awaited: Load) -> float:
        """The seconds that a step may take, given the rows of those who are waiting for their next token."""
        if not awaited.rows:
            return math.inf
        seconds = self._cost.seconds(awaited)
        if self._settings.target_itl_ms is None:
            return max(_DEFAULT_TARGET_SECONDS, _DEFAULT_TARGET_STEPS * seconds)
        return max(self._settings.target_itl_ms / 1000, _LEAST_TARGET_STEPS * seconds)

    def _plan_prefill(self, batch: Batch, now: float) -> None:
        decoding, done, pooling = batch.load, 0, self._capacity.pooling
        for sequence in self._prefills:
            # With nobody decoding, the only ones to wait are those whose prompts end in this step.
            budget = self._budget(decoding if decoding.rows else batch.load)
            start = self.memory.frontier(sequence)
            end = start + self._prefill_length(sequence, start, batch.load, budget, first=not done)
            if end == start:
                break
            if sequence.scheduled is None:
                sequence.scheduled = now
            if not sequence.preemptions:
                sequence.cached_tokens += max(min(start, len(sequence.request.prompt_ids)) - sequence.computed, 0)
            self.memory.fill(sequence, start, end)
            self._prefilled += end - start

            first_logit = len(sequence.prompt_scores) if sequence.scoring else len(sequence.tokens) - 1
            logits = end - start if pooling == "mean" else max(end - max(start, first_logit), 0)
            span = Span(sequence, sequence.epoch, sequence.slot, start, sequence.tokens[start:end], logits)
            span.prefill, span.leading = True, pooling == "first"
            batch.spans.append(span)
            batch.load = batch.load.with_span(start, end - start, logits)
            if end < len(sequence.tokens):
                break
            sequence.prefilling = False
            done += 1
        del self._prefills[:done]

    def _prefill_length(self, sequence: Sequence, start: int, load: Load, budget: float, first: bool) -> int:
        """The rows that a prefill gets. The first in a step gets some, whatever the budget."""
        rows, logit_rows = self._capacity.rows - load.rows, self._capacity.logit_rows - load.logit_rows
        wanted = len(sequence.tokens) - start
        if sequence.scoring:
            wanted = min(wanted, logit_rows)
        if not rows or not logit_rows:
            return 0
        if first:
            budget = max(budget, _LEAST_TARGET_STEPS * self._cost.seconds(load.with_span(start, 2, 1)))
        affordable = self._cost.longest_span(load, start, min(wanted, rows), sequence.scoring, budget)
        if self._chunking:
            return max(affordable, 1) if first else affordable
        return wanted if wanted <= (rows if first else affordable) else 0

    def _plan_drafts(self, batch: Batch, drafter: Drafter) -> None:
        capacity = self._capacity
        drafts = choose_drafts(
            drafter,
            self._cost,
            batch.spans,
            batch.load,
            rows=min(capacity.rows, capacity.logit_rows) - batch.load.rows,
            budget=self._budget(batch.load),
            least_gain=_LEAST_DRAFT_GAIN_OVERLAPPED if capacity.overlaps else _LEAST_DRAFT_GAIN,
        )
        batch.urgent = bool(drafts)
        if not drafts or self._in_flight:  # those guesses are a token behind: they only show that drafting pays
            return
        for span in batch.spans:
            if tokens := drafts.get(sequence := span.sequence):
                span.drafts = self.memory.grow(sequence, sequence.computed + len(tokens)) - sequence.computed
                span.tokens += tokens[: span.drafts]
                span.logits += span.drafts
                batch.load = batch.load.with_drafts(span.drafts, sequence.computed)

    def _commit_prefill(self, span: Span, drawn: list[int], samples: Samples, row: int, now: float) -> None:
        """Its logit rows score prompt tokens, except for one at the very end, which draws a token."""
        sequence, request, end = span.sequence, span.sequence.request, span.start + len(span.tokens)
        if NO_TOKEN in drawn:
            self.end(request.id, sequence.impasse(), now)
            return
        self._outbox.stats.computed_tokens += len(span.tokens)
        self.memory.publish(sequence, end)
        complete = end == len(sequence.tokens)
        if samples.vectors is not None:
            if complete:
                self._outbox.vector(sequence, samples.vectors[row : row + span.logits].mean(0), samples, now)
                self._close(sequence)
            return
        if scored := len(drawn) - complete:
            sequence.prompt_scores += read_scores(samples, row, scored, request.prompt_logprobs or 0)
        if complete:
            self._commit_tokens(span, drawn[scored:] if request.max_tokens else [], samples, row + scored, now)

    def _commit_tokens(self, span: Span, drawn: list[int], samples: Samples, row: int, now: float) -> None:
        sequence = span.sequence
        if span.drafts:  # a row counts only if every guess before it was what the model drew
            accepted = next((i for i, guess in enumerate(span.tokens[1:]) if guess != drawn[i]), span.drafts)
            self._outbox.stats.drafts.append((span.drafts, accepted))
            sequence.computed += accepted
            del drawn[accepted + 1 :]
        finish = sequence.extend(drawn)
        if (len(sequence.tokens) - 1) // self.memory.page_size > sequence.trimmed // self.memory.page_size:
            self.memory.publish(sequence, len(sequence.tokens) - 1)
        self._outbox.output(sequence, drawn, samples, row, finish, now)
        if finish:
            self._close(sequence)

    def _preempt_last(self) -> Sequence:
        sequence = self._admitted[-1]
        if sequence.computed:
            sequence.preemptions += 1
            self._outbox.stats.preemptions += 1
        self._evict(sequence)
        self._waiting.add(sequence)
        return sequence

    def _close(self, sequence: Sequence) -> None:
        """The one way out, whatever the reason."""
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        else:
            self._evict(sequence)
        if self._drafter:
            self._drafter.retire(sequence)
        if adapter := sequence.request.adapter:
            self._adapters -= Counter([adapter])
        del self._open[sequence.request.id]

    def _evict(self, sequence: Sequence) -> None:
        self._admitted.remove(sequence)
        if sequence.prefilling:
            self._prefills.remove(sequence)
        self.memory.release(sequence)
