"""Continuous batching: `schedule` picks the tokens of the next step, and `commit` applies its output.

Requests are ranked by priority, then by arrival, and admitted in that order while there are slots and KV blocks.
Each step gives one token to every decoding sequence. The rest of the step's budget goes to chunked prefill or, if
there is none, to draft tokens. When blocks run out, the last running sequence in that order is preempted and later
recomputed, so the first always makes progress. `fairness` changes the order between tenants, and `overload` changes
it while clients are timing out. `background` requests have queues of their own, and get what is left.

A sequence is in one of three states, and `_finish` ends it from any of them:

    waiting (in `_tenants`) --`_admit`--> prefilling (in `_prefills`) --> decoding
       ^-------------------`_preempt`--------------'------------------------'

A batch can be scheduled while earlier ones are still running. Batches are committed in order.
"""

import math
from bisect import insort
from collections import Counter
from dataclasses import replace
from itertools import count

from octavo.config.settings import EngineSettings
from octavo.core.batch import NO_TOKEN, SamplerOutput
from octavo.core.errors import InvalidRequestError
from octavo.core.events import CLIENT_ABORTED, QUEUE_TIMED_OUT, TTFT_REJECTED, Event, Finish, Shortage, StepStats
from octavo.core.executor import Capacity
from octavo.core.lora import LoRAAdapter
from octavo.core.media import MediaItem
from octavo.core.request import Request
from octavo.core.sequence import ConstraintState, Rank, Sequence
from octavo.kv.manager import KVCacheManager
from octavo.scheduler.background import BackgroundQueue
from octavo.scheduler.batch import OutputBuffer, ScheduledBatch, Span, decode_span, read_logprobs
from octavo.scheduler.cost_model import CostModel, StepBudget, StepLoad
from octavo.scheduler.fairness import FairQueue, share_step
from octavo.scheduler.micro_batches import keep_micro_batch
from octavo.scheduler.overload import OverloadDetector, TtftPredictor
from octavo.scheduler.prefill import PrefillQueue
from octavo.scheduler.queue import QueueTimeouts
from octavo.scheduler.speculation import DraftProposer, add_drafts, choose_drafts


class Scheduler:
    def __init__(
        self, capacity: Capacity, settings: EngineSettings, cost: CostModel, proposer: DraftProposer | None = None
    ) -> None:
        self._capacity, self._proposer = capacity, proposer
        self._step_budget = StepBudget(capacity, settings, cost)
        self._predictor = TtftPredictor(self._step_budget)
        self._overload = OverloadDetector(self._step_budget)
        self._caching = settings.enable_prefix_caching and not capacity.whole_prompts
        self._outputs = OutputBuffer(self._caching)
        self._arrivals = count()
        self._round = 0  # the highest round that has been admitted; see `_rank`
        self._last_call = (0.0, 0)  # the latest call's arrival time, and how many requests it has added
        self._reset()

    def _reset(self) -> None:
        self.kv_cache = KVCacheManager(self._capacity, self._caching)
        self._sequences: dict[str, Sequence] = {}
        self._adapters: Counter[LoRAAdapter] = Counter()  # how many unfinished sequences use each
        self._tenants = FairQueue()
        self._timeouts = QueueTimeouts()
        self._running: list[Sequence] = []  # prefilling or decoding, by rank
        self._prefills = PrefillQueue(self._step_budget, self.kv_cache)
        self._background = BackgroundQueue(self._step_budget, self.kv_cache, self._preempt)
        self._in_flight = 0  # batches
        self._held_back: Shortage | None = None  # what the head of the queue lacks

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._outputs.events)

    @property
    def only_background(self) -> bool:
        """Whether all its work can wait."""
        return len(self._background) == len(self._sequences) > 0 and not self._outputs.events

    def add(self, request: Request, now: float, grammar_state: ConstraintState | None = None) -> None:
        if request.id in self._sequences:
            raise InvalidRequestError(
                f"the id {request.id!r} is already in use; give each request a unique id", "request_id"
            )
        if request.output_ids:
            request = replace(request, prompt_logprobs=None)
        sequence = Sequence.of(request, self._capacity, self._rank(request), grammar_state, now)
        self._sequences[request.id] = sequence
        if request.adapter:
            self._adapters[request.adapter] += 1
        self._enqueue(sequence)
        self._timeouts.add(sequence)

        length = len(request.prompt_ids)
        longest = self._capacity.context - 1 if request.max_tokens else self._capacity.context
        if not 0 < length <= longest:
            error = f"the prompt has {length} tokens, but must have from 1 to {longest}"
            self.finish_request(request.id, Finish("error", error), now)
        elif request.output_ids and (finish := sequence.resume()):
            self.finish_request(request.id, finish, now)
        elif request.ttft_deadline < math.inf and not self._can_meet_ttft(sequence):
            self.finish_request(request.id, TTFT_REJECTED, now)

    def finish_request(self, request_id: str, finish: Finish, now: float) -> None:
        """End a request, for example on an abort. Does nothing if it has already ended."""
        if sequence := self._sequences.get(request_id):
            self._finish(sequence, client_aborted=finish == CLIENT_ABORTED)
            self._outputs.add_finish(sequence, finish, now)
            if finish == CLIENT_ABORTED and not sequence.request.background:
                self._on_client_abort(sequence, now)

    def expire(self, now: float) -> bool:
        """End the requests whose queue timeout has passed. Returns whether any rejection is waiting to be reported."""
        while sequence := self._timeouts.overdue(now):
            self.finish_request(sequence.request.id, QUEUE_TIMED_OUT, now)
        events = self._outputs.events
        return bool(events) and any(event.finish in (QUEUE_TIMED_OUT, TTFT_REJECTED) for event in events)

    def schedule(self, now: float) -> ScheduledBatch | None:
        """The next step, or None if nothing can run until a commit, an arrival or the end of a restore."""
        self.expire(now)
        batch = self._schedule_decodes()
        stages = self._capacity.stages
        average = keep_micro_batch(batch, self._running, stages) if stages > 1 else None
        self._admit(now)
        starting = bool(self._tenants.waiting or self._prefills.sequences)
        prefill_plan = share_step(batch, self._prefills.ready(), self._tenants, self._step_budget)
        if prefill_plan.prefills:
            self._prefills.schedule(batch, prefill_plan._replace(decoding=average) if average else prefill_plan, now)
        elif batch.spans and self._proposer:
            self._speculate(batch, self._proposer)
        if batch.spans:
            self._tenants.charge_step(batch, self._prefills.sequences)
        if self._background and not starting and self._leaves_room(batch):
            self._background.fill(batch, len(self._running), now)
        if not batch.spans:
            self._break_deadlock()
            return None
        if self.kv_cache.states:
            batch.plan_states(self.kv_cache.states)
        wants_hidden_states = bool(self._proposer and self._proposer.needs_aux_hidden_states)
        batch.finalize(self.kv_cache.block_size, self.kv_cache.groups, wants_hidden_states)
        self._in_flight += 1
        return batch

    def media_to_encode(self) -> list[tuple[Sequence, list[MediaItem]]]:
        """What prefill needs from the encoder, the most urgent first."""
        return [*self._prefills.media_to_encode(), *self._background.prefills.media_to_encode()]

    def background_seconds(self, batch: ScheduledBatch | None) -> float:
        """The part of this step that is left for encoding background media."""
        if not self._running:
            return math.inf
        return batch.background_seconds if batch else 0.0

    def spare_seconds(self, batch: ScheduledBatch | None) -> float:
        """The part of this step's budget that is left for the encoder."""
        if batch is None:
            return math.inf
        decodes = [span.start + 1 for span in batch.spans if not span.prefill]
        budget = self._step_budget.budget(StepLoad.decoding(len(decodes), sum(decodes)))
        return budget - self._step_budget.cost.seconds(batch.load)

    def commit(self, batch: ScheduledBatch, output: SamplerOutput, now: float) -> None:
        self._in_flight -= 1
        self._outputs.stats.batch_size = len(batch.spans)
        if self._proposer:
            self._proposer.on_step(batch, output)
        if output.aux_hidden_states is not None:
            batch.keep_aux_hidden_states(output.aux_hidden_states)
        sampled = output.tokens.tolist()
        for span, row in self._commit_plain_tokens(batch.spans, sampled, now):
            commit = self._commit_prefill if span.prefill else self._commit_tokens
            commit(span, sampled[row : row + span.logits], output, row, now)

    def fail_batch(self, batch: ScheduledBatch, later: ScheduledBatch | None, error: str, now: float) -> None:
        """Called in place of `commit` when a batch runs out of device memory. `later` was scheduled on top of it."""
        for span in batch.spans:
            if not span.stale:
                self.finish_request(span.sequence.request.id, Finish("error", error), now)
        # Other sequences may share blocks that were never filled. They find the valid ones again in the prefix cache.
        while running := self._background.running or self._running:
            self._preempt(running[-1])
        for lost in filter(None, (batch, later)):
            self.kv_cache.pool.evict(lost.written_blocks(self._capacity.block_size, self.kv_cache.groups))
            if self.kv_cache.states:
                self.kv_cache.states.pool.evict(lost.written_states())
        self._in_flight = 0
        self._outputs.stats.out_of_memory_steps += 1

    def fail_all(self, error: str, now: float) -> None:
        """End every request with an error and reset all state, which an exception may have left inconsistent."""
        ended = {event.request_id for event in self._outputs.events if event.finish}
        for request_id, sequence in self._sequences.items():
            if request_id not in ended:
                self._outputs.add_finish(sequence, Finish("error", error), now)
        self._reset()

    def report(self) -> tuple[list[Event], StepStats]:
        """The events and statistics since the last report."""
        events, stats = self._outputs.take()
        prefills = self._prefills.sequences
        unstarted = sum(not sequence.num_computed_tokens for sequence in prefills) if prefills else 0
        stats.running = len(self._running) + len(self._background.running) - unstarted
        stats.waiting = self._tenants.waiting + unstarted
        stats.held_back = self._held_back if self._tenants.waiting else None
        stats.evictions = self.kv_cache.pool.evictions
        self.kv_cache.pool.evictions = 0
        stats.kv_usage = self.kv_cache.pool.num_used / self._capacity.blocks
        stats.kv_waste = self.kv_cache.waste(self._running + self._background.running)
        if self._adapters:
            stats.running_adapters = tuple(adapter.name for adapter in self.kv_cache.adapters)
            stats.waiting_adapters = tuple(adapter.name for adapter in self._adapters - self.kv_cache.adapters)
        return events, stats

    def _rank(self, request: Request) -> Rank:
        """A call with thousands of choices or prompts is split into rounds, so that later calls can run in between."""
        if request.background:
            return 0, 0, next(self._arrivals)
        arrival, added = self._last_call  # all requests of a call share their arrival, and are added together
        earlier = added if request.arrival and request.arrival == arrival else 0
        self._last_call = request.arrival, earlier + 1
        return request.priority, self._round + earlier // self._capacity.sequences, next(self._arrivals)

    def _schedule_decodes(self) -> ScheduledBatch:
        """One token for each decoding sequence, unless its last token is already in flight."""
        spans, keys = [], 0
        for sequence in self._running[:]:  # a copy, because preemption removes sequences
            start = sequence.num_computed_tokens
            if sequence.prefilling and sequence.slot >= 0:  # before `_admit` can take the blocks that it has freed
                self.kv_cache.advance_windows(sequence)
            if sequence.prefilling or start + 1 >= sequence.max_length:
                continue
            if start == sequence.num_allocated_tokens and not self._allocate_or_preempt(sequence):
                continue
            spans.append(decode_span(sequence))
            keys += start + 1
        return ScheduledBatch(spans, StepLoad.decoding(len(spans), keys))

    def _allocate_or_preempt(self, sequence: Sequence) -> bool:
        """Allocate a block for the next token, preempting if needed. False if this sequence itself was preempted."""
        while self.kv_cache.pool.num_available < self.kv_cache.groups:
            victim = self._victim()
            self._preempt(victim)
            if victim is sequence:
                return False
        self.kv_cache.append_blocks(sequence, sequence.num_computed_tokens + 1)
        return True

    def _speculate(self, batch: ScheduledBatch, proposer: DraftProposer) -> None:
        if drafts := choose_drafts(batch, proposer, self._step_budget, self.kv_cache):
            batch.needs_sync = self._capacity.stages == 1  # a micro-batch has no sequence with a token in flight
            if not (batch.needs_sync and self._in_flight):  # otherwise they are one token behind; the next step drafts
                add_drafts(batch, drafts, self.kv_cache)

    def _break_deadlock(self) -> None:
        """Nothing can run. If nothing is on its way either, the prompts wait for blocks that none of them will free."""
        awaited = self._in_flight or self.kv_cache.restoring or any(self._prefills.media_to_encode())
        if self._prefills.sequences and not awaited:
            self._preempt(self._victim())

    def _leaves_room(self, batch: ScheduledBatch) -> bool:
        """Drafts take the spare time of a step. An empty step would delay the sequences that are in flight."""
        if not batch.spans:
            return not self._running
        return not batch.needs_sync and batch.load.rows == len(batch.spans)

    def _victim(self) -> Sequence:
        """The sequence to preempt when blocks run out."""
        background = self._background.running
        return background[-1] if background else self._tenants.preemption_victim(self._running)

    def _admit(self, now: float, before: Sequence | None = None) -> None:
        """Move sequences from waiting to running, until one does not fit or `before` is next."""
        while (sequence := self._tenants.first()) and sequence is not before:
            if self._may_defer(sequence, now):
                if before or not self._has_spare_capacity():
                    self._held_back = None
                    return
                sequence = self._tenants.of(sequence).waiting.newest() or sequence
            self._held_back = self.kv_cache.allocate(sequence, spare_blocks=len(self._running))
            while self._held_back and (
                victim := self._victim()
                if self._background.running
                else self._tenants.victim_for(sequence, self._held_back)
            ):
                self._preempt(victim)
                self._held_back = self.kv_cache.allocate(sequence, spare_blocks=len(self._running))
            if self._held_back:
                return
            self._tenants.admit(sequence)
            self._round = max(self._round, sequence.rank[1])
            insort(self._running, sequence, key=lambda other: other.rank)
            self._prefills.add(sequence)

    def _may_defer(self, sequence: Sequence, now: float) -> bool:
        """Whether overload lets newer requests go first. Never when the overload comes from another tenant."""
        overload = self._overload
        return overload.may_defer(sequence, now) and not self._tenants.flooded(sequence, overload.batch_size)

    def _has_spare_capacity(self) -> bool:
        """Under overload: whether the batch is below its reduced size and the next step has budget for a prompt."""
        if len(self._running) >= self._overload.batch_size:
            return False
        lengths = [sequence.length for sequence in self._running if not sequence.prefilling]
        num_tokens_to_prefill = sum(sequence.num_tokens_to_prefill for sequence in self._prefills.sequences)
        return num_tokens_to_prefill < self._step_budget.max_chunk(
            StepLoad.decoding(max(len(lengths), 1), sum(lengths)), 0
        )

    def _on_client_abort(self, sequence: Sequence, now: float) -> None:
        """Under overload, sequences that have a slot but have not started their prefill go back to waiting."""
        unstarted = [each for each in self._prefills.sequences if each.scheduled_time is None]
        queued = sequence.scheduled_time is None or bool(unstarted or self._tenants.waiting)
        self._overload.on_client_abort(sequence, self._running, queued, now)
        for each in reversed(unstarted):
            if self._may_defer(each, now):
                self._preempt(each)

    def _can_meet_ttft(self, sequence: Sequence) -> bool:
        """Whether a new sequence can meet its TTFT target. One that waits only for its own call is always accepted."""
        oldest = next(each for each in self._sequences.values() if not each.request.background)
        arrival = sequence.request.arrival  # which all requests of a call share
        if oldest is sequence or (arrival and arrival == oldest.request.arrival):
            return True
        # Admit those ahead of it first, so that it finds the prefix blocks that they reserve.
        self._admit(sequence.queued_time, before=sequence)
        prefills = self._prefills.preview(sequence)
        return self._predictor.accepts(sequence, self._running, prefills, self._tenants, self.kv_cache)

    def _commit_prefill(self, span: Span, sampled: list[int], output: SamplerOutput, row: int, now: float) -> None:
        """The span's logit rows give prompt logprobs, except that the prompt's last row samples a token."""
        sequence, request = span.sequence, span.sequence.request
        end = span.start + len(span.tokens)
        if NO_TOKEN in sampled:
            self.finish_request(request.id, sequence.finish_without_token(), now)
            return
        self._outputs.stats.computed_tokens += len(span.tokens)
        self.kv_cache.cache_blocks(sequence, end)
        complete = end == len(sequence.tokens)
        if complete:
            self._predictor.on_first_token(sequence, now)
        if self._capacity.pooling and output.vectors is not None:
            if complete:
                vectors = output.vectors[row : row + span.logits]
                pooled = vectors.copy() if self._capacity.pooling == "all" else vectors.mean(0)
                self._outputs.add_vector(sequence, pooled, output, now)
                self._finish(sequence)
            return
        scored = len(sampled) - 1 if complete else len(sampled)
        if scored:
            sequence.prompt_logprobs += read_logprobs(output, row, scored, request.prompt_logprobs or 0)
        if complete:
            self._commit_tokens(span, sampled[scored:] if request.max_tokens else [], output, row + scored, now)

    def _commit_plain_tokens(self, spans: list[Span], sampled: list[int], now: float) -> list[tuple[Span, int]]:
        """Most spans only add one token, and a step has hundreds. Returns the others, with their first logit rows."""
        others, row, block_size = [], 0, self._capacity.block_size
        events, latencies = [], []
        for span in spans:
            sequence = span.sequence
            if (
                sequence.has_plain_output
                and span.epoch == sequence.epoch
                and not (span.prefill or span.drafts)
                and (token := sampled[row]) != NO_TOKEN
                and token not in sequence.request.stop_ids
                and span.start + 2 < sequence.max_length
                and sequence.last_token_time is not None
            ):
                sequence.tokens.append(token)
                events.append(Event(sequence.request.id, (token,), sequence.num_cached_tokens))
                latencies.append(now - sequence.last_token_time)
                sequence.last_token_time = now
                if not (span.start + 1) % block_size:
                    self.kv_cache.cache_blocks(sequence, span.start + 1)
            elif not span.stale:
                others.append((span, row))
            row += span.logits
        self._outputs.add_plain_tokens(events, latencies)
        return others

    def _commit_tokens(self, span: Span, sampled: list[int], output: SamplerOutput, row: int, now: float) -> None:
        sequence, accepted = span.sequence, 0
        if span.drafts:  # a sampled token is valid only if all drafts before it were accepted
            accepted = next((i for i, draft in enumerate(span.tokens[1:]) if draft != sampled[i]), span.drafts)
            self._outputs.stats.drafts.append((span.drafts, accepted))
            sequence.num_computed_tokens += accepted
            self._tenants.charge(sequence, accepted)
            del sampled[accepted + 1 :]
        finish = sequence.extend(sampled)
        written, block_size = len(sequence.tokens) - 1, self.kv_cache.block_size  # the newest token has no KV yet
        if written // block_size > sequence.window_freed_until // block_size:  # a block has become full
            self.kv_cache.cache_blocks(sequence, written)
        if self.kv_cache.states and span.states and not span.prefill:
            self.kv_cache.states.commit_decode(sequence, span.states, span.start + 1 + accepted)
        self._outputs.add_tokens(sequence, sampled, output, row, finish, now)
        if finish:
            self._finish(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        """Free its blocks and put it back in the waiting queue. It keeps its tokens."""
        if sequence.num_computed_tokens:
            sequence.preemptions += 1
            self._outputs.stats.preemptions += not sequence.request.background  # that is no sign of overload
        self._enqueue(sequence)  # before `_remove`, which would drop a tenant that has no other request
        self._remove(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        (self._background.waiting if sequence.request.background else self._tenants).add(sequence)

    def _finish(self, sequence: Sequence, client_aborted: bool = False) -> None:
        """Every request ends here, whatever the reason."""
        self._remove(sequence)
        self._timeouts.discard(sequence)
        self._predictor.on_finished(sequence)
        if not client_aborted:
            self._overload.on_finished()
        if self._proposer:
            self._proposer.on_finished(sequence)
        if adapter := sequence.request.adapter:
            self._adapters -= Counter([adapter])
        del self._sequences[sequence.request.id]

    def _remove(self, sequence: Sequence) -> None:
        """Remove it from the waiting queue or, if it is running, free its slot and blocks."""
        if sequence.request.background:
            return self._background.remove(sequence)
        self._tenants.remove(sequence)
        if sequence.slot >= 0:
            self._running.remove(sequence)
            if sequence.prefilling:
                self._prefills.sequences.remove(sequence)
            self.kv_cache.free(sequence)
