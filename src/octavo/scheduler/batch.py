"""What a step takes and gives: a `ScheduledBatch` of spans, and an `OutputBuffer` of events and statistics."""

from dataclasses import dataclass, field, replace

import numpy as np

from octavo.core.batch import NO_STATE, Floats, ForwardBatch, Ints, SamplerOutput
from octavo.core.events import Event, Finish, RequestStats, StepStats, TokenLogprobs
from octavo.core.request import Request
from octavo.core.sequence import Sequence
from octavo.kv.states import SpanStates, StateManager
from octavo.scheduler import media
from octavo.scheduler.cost_model import StepLoad

_NO_SEGMENT = 2**31 - 1  # as the start of a second text: after every position


@dataclass(slots=True)
class Span:
    """The consecutive tokens that one sequence runs in a step: a prefill chunk, or a decode token and its drafts."""

    sequence: Sequence
    epoch: int  # the sequence's epoch when the span was scheduled
    slot: int
    start: int
    tokens: list[int]
    logits: int  # how many of its last tokens need logits
    drafts: int = 0  # how many of its last tokens are drafts
    prefill: bool = False
    pool_first_token: bool = False  # CLS pooling: the one output row is the first token's
    states: SpanStates | None = None  # for a recurrent model

    @property
    def stale(self) -> bool:
        """Whether the sequence has finished or been preempted since the span was scheduled."""
        return self.epoch != self.sequence.epoch


def decode_span(sequence: Sequence) -> Span:
    """The span for a decoding sequence's next token, which then counts as computed."""
    start = sequence.num_computed_tokens
    sequence.num_computed_tokens = start + 1
    # A token that is still in flight is given as the row that samples it: see `ForwardBatch.tokens`.
    token = sequence.tokens[start] if start < len(sequence.tokens) else ~sequence.logit_row
    return Span(sequence, sequence.epoch, sequence.slot, start, [token], 1)


@dataclass(slots=True)
class ScheduledBatch:
    spans: list[Span]
    load: StepLoad
    # Commit this batch before scheduling the next, because drafting needs each sequence's last token.
    needs_sync: bool = False
    background_seconds: float = 0.0  # the part of background requests' share of the step that they leave unused
    forward_batch: ForwardBatch = field(init=False)
    _block_tables: list[list[int]] = field(init=False)  # kept here because a finished sequence drops its own

    def withdraw(self, spans: list[Span]) -> None:
        """Remove decode spans, before any prefill is added. Their sequences continue in a later step."""
        if spans:
            removed = {span.sequence for span in spans}
            for span in spans:
                if not span.stale:
                    span.sequence.num_computed_tokens -= 1
            self.spans = [span for span in self.spans if span.sequence not in removed]
            self.load = StepLoad.decoding(len(self.spans), self.load.keys - sum(span.start + 1 for span in spans))

    def plan_states(self, states: StateManager) -> None:
        """Choose the state slots of the decode spans. Prefill spans have theirs already."""
        promised = sum(span.drafts for span in self.spans)
        for span in self.spans:
            if not span.prefill:
                promised -= span.drafts
                span.states = states.plan_decode(span.sequence, span.start, span.start + len(span.tokens), promised)
        states.end_step()

    def finalize(self, block_size: int, groups: int, aux_hidden_states: bool = False) -> None:
        """Build the `ForwardBatch`."""
        spans = self.spans
        sequences = [span.sequence for span in spans]
        tokens: list[int] = []
        logit_rows: list[int] = []
        for span in spans:
            tokens += span.tokens
            span.sequence.logit_row = len(logit_rows) + span.logits - 1
            if span.logits == 1:
                logit_rows.append(len(tokens) - (len(span.tokens) if span.pool_first_token else 1))
            else:
                logit_rows += range(len(tokens) - span.logits, len(tokens))
        state_reads, state_writes = _state_slots(spans) if spans[0].states else (None, None)
        self._block_tables = [sequence.block_table for sequence in sequences]
        self.forward_batch = ForwardBatch(
            np.array(tokens, np.int32),
            np.array([span.start for span in spans], np.int32),
            np.array([len(span.tokens) for span in spans], np.int32),
            np.array([span.slot for span in spans], np.int32),
            _block_table_updates(sequences, block_size, groups),
            np.array(logit_rows, np.int32),
            state_reads=state_reads,
            state_writes=state_writes,
            wants_aux_hidden_states=aux_hidden_states,
        )
        if [sequence for sequence in sequences if sequence.has_extra_inputs]:
            self._add_request_inputs([sequence.request for sequence in sequences])

    def _add_request_inputs(self, requests: list[Request]) -> None:
        """Add what only some requests have."""
        batch = self.forward_batch
        adapters, segments = tuple(each.adapter for each in requests), [each.second_segment for each in requests]
        batch = replace(
            batch,
            adapters=adapters if any(adapters) else (),
            segment_starts=np.array([start or _NO_SEGMENT for start in segments], np.int32) if any(segments) else None,
            wants_aux_hidden_states=batch.wants_aux_hidden_states or any(each.aux_hidden_states for each in requests),
        )
        if any(each.media for each in requests):
            positions = batch.positions()
            batch = replace(
                batch,
                features=media.take_features(self.spans),
                position_ids=media.position_ids(self.spans, positions),
                last_visible=media.last_visible(self.spans, positions),
            )
        self.forward_batch = batch

    def keep_aux_hidden_states(self, states: Floats) -> None:
        """Copy the rows of the requests that asked for them."""
        for span, end in zip(self.spans, np.cumsum(self.forward_batch.lengths).tolist(), strict=True):
            sequence, count = span.sequence, len(span.tokens)
            if sequence.request.aux_hidden_states and not span.stale:
                if sequence.aux_hidden_states is None:
                    sequence.aux_hidden_states = np.zeros((sequence.max_length, states.shape[1]), np.float32)
                sequence.aux_hidden_states[span.start : span.start + count] = states[end - count : end]

    def written_blocks(self, block_size: int, groups: int) -> list[int]:
        blocks: list[int] = []
        for span, table in zip(self.spans, self._block_tables, strict=True):
            first, stop = span.start // block_size, -(-(span.start + len(span.tokens)) // block_size)
            blocks += table[first * groups : stop * groups]
        return blocks

    def written_states(self) -> list[int]:
        return [slot for span in self.spans if span.states for slot in span.states.writes.values()]


def _state_slots(spans: list[Span]) -> tuple[Ints, Ints]:
    reads: list[int] = []
    writes: list[int] = []
    for span in spans:
        assert span.states
        reads.append(span.states.read)
        writes += (span.states.writes.get(span.start + row + 1, NO_STATE) for row in range(len(span.tokens)))
    return np.array(reads, np.int32), np.array(writes, np.int32)


def _block_table_updates(sequences: list[Sequence], block_size: int, groups: int) -> Ints:
    """The block table entries that the executor does not have yet. Marks them as sent."""
    slots: list[int] = []
    entries: list[int] = []
    blocks: list[int] = []
    for sequence in sequences:
        if sequence.num_sent_tokens < sequence.num_allocated_tokens:
            sent = sequence.num_sent_tokens // block_size * groups
            total = sequence.num_allocated_tokens // block_size * groups
            sequence.num_sent_tokens = sequence.num_allocated_tokens
            slots += [sequence.slot] * (total - sent)
            entries += range(sent, total)
            blocks += sequence.block_table[sent:total]
    # A `NULL_BLOCK` is never read, but kernels need an id inside the pool.
    return np.maximum(np.array([slots, entries, blocks], np.int32).T, 0, order="C")


class OutputBuffer:
    def __init__(self, caching: bool) -> None:
        self._caching = caching
        self.events: list[Event] = []
        self.stats = StepStats()

    def take(self) -> tuple[list[Event], StepStats]:
        taken = self.events, self.stats
        self.events, self.stats = [], StepStats()
        return taken

    def add_tokens(
        self, sequence: Sequence, tokens: list[int], output: SamplerOutput, row: int, finish: Finish | None, now: float
    ) -> None:
        """Report a sequence's new tokens. The first was sampled in `row`."""
        request, stats = sequence.request, self.stats
        logprobs = prompt_logprobs = scheduled = None
        if request.logprobs is not None:
            logprobs = tuple(read_logprobs(output, row, len(tokens), request.logprobs))
        if sequence.last_token_time is not None:
            if not request.background:
                stats.inter_token_latencies.append(now - sequence.last_token_time)
        else:
            sequence.first_token_time, scheduled = now, sequence.scheduled_time
            if not request.background:
                stats.first_token_latencies.append(now - (request.arrival or sequence.queued_time))
            stats.prompt_tokens += len(request.prompt_ids)
            stats.cached_tokens += sequence.num_cached_tokens
            if request.prompt_logprobs is not None:
                prompt_logprobs = tuple(sequence.prompt_logprobs)
            if self._caching and (request.prompt_logprobs is None or sequence.num_cached_tokens):
                stats.queried_tokens += len(request.prompt_ids)
        sequence.last_token_time = now
        stats.generated_tokens += len(tokens)
        states = sequence.aux_hidden_states if finish else None
        self.events.append(
            Event(
                request.id,
                tuple(tokens),
                sequence.num_cached_tokens,
                logprobs,
                prompt_logprobs,
                finish,
                None if states is None else states[: len(sequence.tokens) - bool(tokens)],
                scheduled,
            )
        )
        if finish:
            self._record_finished(sequence, finish, now)

    def add_plain_tokens(self, events: list[Event], latencies: list[float]) -> None:
        """Report events of one token each, none of them a request's first or last."""
        self.events += events
        self.stats.inter_token_latencies += latencies
        self.stats.generated_tokens += len(events)

    def add_vector(self, sequence: Sequence, vector: Floats, output: SamplerOutput, now: float) -> None:
        """Report a pooled prompt, which ends its request."""
        self.add_tokens(sequence, [], output, 0, Finish("stop"), now)
        self.events[-1] = self.events[-1]._replace(vector=vector)

    def add_finish(self, sequence: Sequence, finish: Finish, now: float) -> None:
        """Report a request that ends without a new token."""
        scheduled = sequence.scheduled_time if sequence.last_token_time is None else None
        self.events.append(
            Event(sequence.request.id, (), sequence.num_cached_tokens, finish=finish, scheduled=scheduled)
        )
        self._record_finished(sequence, finish, now)

    def _record_finished(self, sequence: Sequence, finish: Finish, now: float) -> None:
        request = sequence.request
        self.stats.finished.append(
            RequestStats(
                reason=finish.reason,
                prompt_tokens=len(request.prompt_ids),
                cached_tokens=sequence.num_cached_tokens,
                generated_tokens=max(sequence.generated - len(request.output_ids), 0),
                max_tokens=request.max_tokens,
                choices=request.choices,
                prompt_id=id(request.prompt_ids),
                preemptions=sequence.preemptions,
                arrival=request.arrival or sequence.queued_time,
                queued=sequence.queued_time,
                scheduled=sequence.scheduled_time,
                first_token=sequence.first_token_time,
                last_token=sequence.last_token_time,
                ended=now,
                background=request.background,
            )
        )


def read_logprobs(output: SamplerOutput, first: int, count: int, alternatives: int) -> list[TokenLogprobs]:
    scores, rows = output.scores, slice(first, first + count)
    assert scores is not None, "the executor left out log-probabilities that were asked for"
    return list(
        map(
            TokenLogprobs,
            scores.logprobs[rows].tolist(),
            scores.ranks[rows].tolist(),
            map(tuple, scores.top_ids[rows, :alternatives].tolist()),
            map(tuple, scores.top_logprobs[rows, :alternatives].tolist()),
        )
    )
