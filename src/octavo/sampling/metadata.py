"""Builds each step's `SamplingMetadata`: the sampling parameters of every logit row."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.core.batch import NO_TOKEN, Floats, Ints, LogitEdits, SamplingMetadata
from octavo.core.request import Request, SamplingConfig
from octavo.sampling.penalties import LogitEditsBuilder, PenaltyState, needs_penalty_state
from octavo.scheduler.batch import ScheduledBatch

_MIN_TEMPERATURE = 1e-5  # dividing by less can overflow, so a lower temperature samples greedily
_MAX_TOP_K = np.iinfo(np.int32).max


class _SamplingArrays(NamedTuple):
    """Sampling parameters, with one entry per slot or per logit row."""

    temperature: Floats
    top_p: Floats
    top_k: Ints
    min_p: Floats
    seeds: NDArray[np.uint64]
    given: Ints
    logprobs: Ints
    first_timestamps: Ints


class SamplingMetadataBuilder:
    """Stores each request's parameters by slot, and reuses the per-row arrays while the batch is unchanged."""

    def __init__(self, slots: int) -> None:
        self._penalties: list[PenaltyState | None] = [None] * slots
        self._by_slot = _SamplingArrays(
            temperature=np.zeros(slots, np.float32),
            top_p=np.ones(slots, np.float32),
            top_k=np.zeros(slots, np.int32),
            min_p=np.zeros(slots, np.float32),
            seeds=np.zeros(slots, np.uint64),
            given=np.full(slots, NO_TOKEN, np.int32),
            logprobs=np.full(slots, -1, np.int32),
            first_timestamps=np.zeros(slots, np.int32),
        )
        self._has_timestamps = False  # whether any request so far had the rule
        self._row_slots: list[int] | None = None
        self._by_row = self._by_slot

    def build(self, batch: ScheduledBatch) -> SamplingMetadata:
        """Its sequences' earlier tokens must have been committed, so that penalties see them all."""
        slots: list[int] = []
        positions: list[int] = []  # of the tokens to be sampled
        has_penalties = scoring = False
        for span in batch.spans:
            slot, end = span.slot, span.start + len(span.tokens)
            if span.prefill:  # a request that takes a slot always starts with a prefill
                self._fill_slot(slot, span.sequence.request, span.logits)
                scoring = scoring or span.sequence.scoring
            if self._penalties[slot]:
                has_penalties = True
            if span.logits == 1:
                slots.append(slot)
                positions.append(end)
            else:
                slots += [slot] * span.logits
                positions += range(end - span.logits + 1, end + 1)
        if slots != self._row_slots:
            index = np.array(slots, np.intp)
            self._row_slots, self._by_row = slots, _SamplingArrays._make([column[index] for column in self._by_slot])

        temperature, top_p, top_k, min_p, seeds, given, logprobs, first_timestamps = self._by_row
        if scoring:
            given, logprobs = given.copy(), logprobs.copy()
            _set_prompt_logprobs(batch, given, logprobs)
        edits = self._logit_edits(batch) if has_penalties else None
        return SamplingMetadata(
            *(temperature, top_p, top_k, min_p, seeds, np.array(positions, np.int32), given, logprobs, edits),
            first_timestamps=first_timestamps if self._has_timestamps else None,
        )

    def _fill_slot(self, slot: int, request: Request, rows: int) -> None:
        sampling, arrays = request.sampling, self._by_slot
        arrays.temperature[slot] = _temperature(sampling)
        arrays.top_p[slot] = sampling.top_p
        arrays.top_k[slot] = _top_k(sampling)
        arrays.min_p[slot] = sampling.min_p
        arrays.seeds[slot] = sampling.seed % 2**64
        arrays.logprobs[slot] = -1 if request.logprobs is None else request.logprobs
        arrays.first_timestamps[slot] = sampling.first_timestamp
        self._has_timestamps |= sampling.first_timestamp > 0
        self._penalties[slot] = PenaltyState(request) if rows and needs_penalty_state(request) else None
        self._row_slots = None

    def _logit_edits(self, batch: ScheduledBatch) -> LogitEdits | None:
        builder, rows = LogitEditsBuilder(), 0
        for span in batch.spans:
            rows += span.logits
            state, known = self._penalties[span.slot], span.sequence.tokens
            if not state or span.stale or span.start + len(span.tokens) < len(known):
                continue
            for token in known[state.length :]:
                state.advance(token)
            builder.add(rows - 1 - span.drafts, state)
            if span.drafts:
                state = state.fork()
                for row, token in enumerate(span.tokens[1:], rows - span.drafts):
                    state.advance(token)
                    builder.add(row, state)
        return builder.build()


def draft_metadata(configs: list[SamplingConfig], positions: Ints) -> SamplingMetadata:
    """A drafter takes the target's parameters and seeds. They then share their random draws, and agree more often."""
    return replace(
        SamplingMetadata.greedy(positions),
        temperature=np.array([_temperature(each) for each in configs], np.float32),
        top_p=np.array([each.top_p for each in configs], np.float32),
        top_k=np.array([_top_k(each) for each in configs], np.int32),
        min_p=np.array([each.min_p for each in configs], np.float32),
        seeds=np.array([each.seed % 2**64 for each in configs], np.uint64),
    )


def _temperature(config: SamplingConfig) -> float:
    return config.temperature if config.temperature >= _MIN_TEMPERATURE else 0


def _top_k(config: SamplingConfig) -> int:
    return config.top_k if 0 < config.top_k < _MAX_TOP_K else 0


def _set_prompt_logprobs(batch: ScheduledBatch, given: Ints, logprobs: Ints) -> None:
    """For `prompt_logprobs`, make each row inside a prompt report the logprob of the next prompt token."""
    row = 0
    for span in batch.spans:
        request, end = span.sequence.request, span.start + len(span.tokens)
        if span.prefill and request.prompt_logprobs is not None:
            tokens = request.prompt_ids[end - span.logits + 1 : end + 1]
            given[row : row + len(tokens)] = tokens
            logprobs[row : row + len(tokens)] = request.prompt_logprobs
        row += span.logits
