"""Runs a draft model or a draft head (MTP, EAGLE-3) on the target's block tables.

The drafter has its own keys and values under the target's block ids, so it allocates nothing and shares prefixes as the
target does. A head needs the target's hidden states, so it follows every step. A draft model runs only when drafts are
wanted, and first catches up on the tokens that it has missed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from octavo.core.batch import NO_STATE, Features, Floats, ForwardBatch, SamplerOutput, SamplingMetadata
from octavo.core.executor import Capacity
from octavo.core.sequence import Sequence
from octavo.distributed.composite import LoadedDrafter
from octavo.engine.probes import probe
from octavo.sampling.metadata import draft_metadata
from octavo.scheduler.batch import ScheduledBatch
from octavo.scheduler.cost_model import StepLoad


@dataclass(slots=True)
class _Progress:
    """What the drafter has done for a sequence since it was last admitted."""

    epoch: int
    slot: int
    num_sent_blocks: int = 0
    num_computed_tokens: int = 0  # a draft model's; no draft is counted
    num_hashed_blocks: int = 0
    hidden_start: int = 0  # a head's: the target's hidden states from this position on
    hidden: Floats | None = None


class _Span(NamedTuple):
    sequence: Sequence
    start: int
    tokens: list[int]
    features: Floats | None = None


class Draft(NamedTuple):
    token: int  # NO_TOKEN if the drafter failed
    probability: float  # the drafter's own
    hidden: Floats | None


class Drafter:
    def __init__(self, loaded: LoadedDrafter, target: Capacity, clock: Callable[[], float]) -> None:
        self._model, self._executor, self._clock = loaded.model, loaded.executor, clock
        self._capacity = loaded.executor.capacity
        self._group, self._groups = target.windows.index(None), len(target.windows)  # whose block ids it uses
        self.is_head, self.context, self.rows = loaded.model.is_head, self._capacity.context, self._capacity.rows
        self.cost = probe(loaded.executor, clock)
        # A recurrent drafter keeps the state of the accepted tokens in slot 2n, and drafts in slot 2n + 1.
        self._free_slots = list(range(min(self._capacity.sequences, self._capacity.states // 2 or target.sequences)))
        self._progress: dict[Sequence, _Progress] = {}
        self._block_hashes: dict[int, bytes] = {}  # of the full blocks that a draft model has computed

    def num_missing_tokens(self, sequence: Sequence) -> int | None:
        """How many tokens `catch_up` must run before the sequence can have drafts. None if it cannot have any."""
        if len(sequence.tokens) >= self.context or not (progress := self._track(sequence)):
            return None
        return 0 if self.is_head else len(sequence.tokens) - 1 - progress.num_computed_tokens

    def catch_up(self, sequence: Sequence, seconds: float) -> None:
        start = self._progress[sequence].num_computed_tokens
        missing = min(len(sequence.tokens) - 1 - start, self._capacity.rows)
        end = start + max(self.cost.longest_span(StepLoad(), start, missing, False, seconds), 1)
        self._run([_Span(sequence, start, sequence.tokens[start:end])], sample=False)

    def follow(self, batch: ScheduledBatch, hidden: Floats) -> None:
        """Run a head on the rows of the target's step. Those of rejected drafts are overwritten later."""
        spans, row = [], 0
        for span in batch.spans:
            sequence, own = span.sequence, hidden[row : row + len(span.tokens)]
            row += len(own)
            if not span.stale and span.start + len(own) <= self.context and (progress := self._track(sequence)):
                features = np.concatenate([self._hidden_before(progress, span.start), own[:-1]])
                spans.append(_Span(sequence, span.start, [sequence.tokens[span.start], *span.tokens[1:]], features))
                kept = len(own) - 1 if span.prefill else 0
                progress.hidden_start, progress.hidden = span.start + kept, own[kept:].copy()
        if spans:
            self._run(spans, sample=False)

    def first_drafts(self, sequences: list[Sequence]) -> list[Draft]:
        spans = []
        for sequence in sequences:
            progress, last = self._progress[sequence], len(sequence.tokens) - 1
            start = last if self.is_head else progress.num_computed_tokens
            features = self._hidden_before(progress, last) if self.is_head else None
            spans.append(_Span(sequence, start, sequence.tokens[start:], features))
        return self._drafts(self._run(spans, sample=True))

    def next_drafts(self, drafts: dict[Sequence, list[Draft]]) -> list[Draft]:
        spans = []
        for sequence, own in drafts.items():
            hidden = own[-1].hidden
            features = None if hidden is None else np.pad(hidden, (self._model.hidden_column, 0))[None]
            spans.append(_Span(sequence, len(sequence.tokens) + len(own) - 1, [own[-1].token], features))
        return self._drafts(self._run(spans, sample=True))

    def keep_accepted(self, sequence: Sequence, start: int, count: int) -> None:
        """Accepted drafts that the drafter has run need not run again, unless their state was not kept."""
        progress = self._progress.get(sequence)
        if progress and progress.num_computed_tokens == start and not self._capacity.states:
            progress.num_computed_tokens += count

    def forget(self, sequence: Sequence) -> None:
        if progress := self._progress.pop(sequence, None):
            self._free_slots.append(progress.slot)

    def _track(self, sequence: Sequence) -> _Progress | None:
        """None if all slots are taken."""
        if (progress := self._progress.get(sequence)) and progress.epoch == sequence.epoch:
            return progress
        for preempted in [each for each, own in self._progress.items() if own.epoch != each.epoch]:
            self.forget(preempted)
        if not self._free_slots:
            return None
        progress = self._progress[sequence] = _Progress(sequence.epoch, self._free_slots.pop())
        if not (self.is_head or self._capacity.states):
            hashes = sequence.block_hashes.of_first_group(0, (len(sequence.tokens) - 1) // self._capacity.block_size)
            blocks = zip(self._blocks(sequence, 0, len(hashes)), hashes, strict=True)
            hits = next(
                (i for i, (block, own) in enumerate(blocks) if self._block_hashes.get(block) != own), len(hashes)
            )
            progress.num_hashed_blocks, progress.num_computed_tokens = hits, hits * self._capacity.block_size
        return progress

    def _blocks(self, sequence: Sequence, first: int, stop: int) -> list[int]:
        return sequence.block_table[first * self._groups + self._group : stop * self._groups : self._groups]

    def _hidden_before(self, progress: _Progress, position: int) -> Floats:
        """Zeros after a prefix cache hit, where the target computed no hidden state. That only makes drafts worse."""
        row = position - 1 - progress.hidden_start
        if progress.hidden is None or not 0 <= row < len(progress.hidden):
            return np.zeros((1, self._model.hidden_column or self._model.program.feature_width), np.float32)
        return progress.hidden[row : row + 1]

    def _run(self, spans: list[_Span], sample: bool) -> SamplerOutput | None:
        began, load = self._clock(), StepLoad()
        for span in spans:
            load = load.with_span(span.start, len(span.tokens), sample)
        batch = self._forward_batch(spans, sample)
        positions = (batch.starts + batch.lengths)[: len(batch.logit_rows)]
        # Random draws are shared by token id, which a head with its own vocabulary cannot do.
        shares_draws = sample and self._model.target_ids is None
        metadata = SamplingMetadata.greedy(positions)
        if shares_draws:
            metadata = draft_metadata([span.sequence.request.sampling for span in spans], positions)
        pending = self._executor.sample(self._executor.submit(batch), replace(metadata, logprobs=0 * positions))
        if self.is_head and not sample and self._capacity.overlaps:
            return None  # it is queued behind the target's next step, which the host must not wait for
        output = pending.result()
        self.cost.observe(load, self._clock() - began)
        for span in spans if not self.is_head else ():
            self._mark_computed(span)
        return output

    def _forward_batch(self, spans: list[_Span], sample: bool) -> ForwardBatch:
        updates: list[tuple[int, int, int]] = []
        for sequence, start, tokens, _ in spans:
            progress, stop = self._progress[sequence], -(-(start + len(tokens)) // self._capacity.block_size)
            # A prefilling sequence may exchange its first blocks for cached ones.
            first = 0 if start < len(sequence.request.prompt_ids) else progress.num_sent_blocks
            updates += ((progress.slot, *entry) for entry in enumerate(self._blocks(sequence, first, stop), first))
            progress.num_sent_blocks = max(stop, first)
        tokens = [token for span in spans for token in span.tokens]
        starts = np.array([span.start for span in spans], np.int32)
        lengths = np.array([len(span.tokens) for span in spans], np.int32)
        slots = np.array([self._progress[span.sequence].slot for span in spans], np.int32)
        last_rows = np.cumsum(lengths, dtype=np.int32) - 1
        batch = ForwardBatch(
            np.array(tokens, np.int32).clip(max=self._model.program.vocab_size - 1),  # the target's may be padded more
            starts,
            lengths,
            slots,
            np.array(updates, np.int32).reshape(-1, 3),
            last_rows if sample else last_rows[:0],
        )
        if self.is_head:
            values = np.concatenate([span.features for span in spans])
            values = np.pad(values, ((0, 0), (0, self._model.program.feature_width - values.shape[1])))
            batch = replace(batch, features=Features(np.arange(len(values), dtype=np.int32), values))
        if self._capacity.states:
            known = np.array([len(span.sequence.tokens) for span in spans])
            writes = np.full(len(batch.tokens), NO_STATE, np.int32)
            writes[last_rows] = 2 * slots + (starts >= known)
            reads = np.where(starts > 0, 2 * slots + (starts > known), NO_STATE).astype(np.int32)
            batch = replace(batch, state_reads=reads, state_writes=writes)
        return batch

    def _mark_computed(self, span: _Span) -> None:
        sequence, size, end = span.sequence, self._capacity.block_size, span.start + len(span.tokens)
        for block in self._blocks(sequence, span.start // size, -(-end // size)):
            self._block_hashes.pop(block, None)
        if end <= len(sequence.tokens):
            progress = self._progress[sequence]
            first, stop = progress.num_hashed_blocks, end // size
            hashes = sequence.block_hashes.of_first_group(first, stop)
            self._block_hashes.update(zip(self._blocks(sequence, first, stop), hashes, strict=True))
            progress.num_hashed_blocks, progress.num_computed_tokens = stop, end

    def _drafts(self, output: SamplerOutput | None) -> list[Draft]:
        assert output and output.scores
        tokens, ids = output.tokens, self._model.target_ids
        tokens = tokens if ids is None else np.where(tokens < 0, tokens, ids[tokens])
        hidden = [None] * len(tokens) if output.vectors is None else list(output.vectors)
        return list(map(Draft, tokens.tolist(), np.exp(output.scores.logprobs).tolist(), hidden))
