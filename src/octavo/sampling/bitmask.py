"""Builds each step's token bitmasks for structured outputs, overlapped with the forward pass."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from octavo.core.batch import Ints, LogitEdits, SamplingMetadata, TokenBitmasks
from octavo.core.request import Request
from octavo.sampling.grammar_state import GrammarState
from octavo.sampling.penalties import with_bans
from octavo.sampling.transcript import allowed_tokens
from octavo.sampling.uniqueness import Bits
from octavo.scheduler.batch import ScheduledBatch

if TYPE_CHECKING:
    from llguidance import LLExecutor

_MAX_THREADS = 8
_CORES_PER_THREAD = 4  # leave the other cores to the model


class _ConstrainedRows(NamedTuple):
    """A constrained request's logit rows: one after its committed tokens, and one after each draft token."""

    grammar_state: GrammarState
    first: int  # the index of the first one in the step's logits
    drafts: list[int]


class _MasksAndBans(NamedTuple):
    masks: TokenBitmasks
    bans: list[tuple[int, Ints]]  # for each row, the tokens to ban only after its logprobs have been computed


class BitmaskBuilder:
    """Call `prepare` before the forward pass and `apply` before sampling. No `GrammarState` may advance in between.

    An executor that `overlaps` (a GPU) runs the forward pass asynchronously, so `apply` computes the bitmasks. Any
    other blocks the engine thread, so `prepare` hands the work to a second thread.
    """

    def __init__(self, overlaps: bool) -> None:
        self._in_apply = overlaps
        # The states that need a bitmask. Each keeps the bitmask of its `allowed_ids` alive, if it has any.
        self._masked: WeakKeyDictionary[GrammarState, Bits | None] = WeakKeyDictionary()
        # Those bitmasks by `id(allowed_ids)`, so that the choices of one request share one.
        self._allowed_masks: WeakValueDictionary[int, Bits] = WeakValueDictionary()
        self._worker = ThreadPoolExecutor(1, "octavo-masks")  # the thread starts on first use
        self._pending: Future[_MasksAndBans] | None = None

    def grammar_state(self, request: Request) -> GrammarState | None:
        if (constraints := request.rules) is None or not request.max_tokens:
            return None
        grammar_state = GrammarState(request, constraints)
        if (
            constraints.constraint
            or constraints.allowed_ids is not None
            or constraints.bad_words
            or constraints.reasoning
            or constraints.transcript
        ):
            self._masked[grammar_state] = None
        self._in_apply |= constraints.transcript is not None  # its masks take less time than waking a thread
        return grammar_state

    def prepare(self, batch: ScheduledBatch) -> None:
        if not self._in_apply and self._masked and (spans := self._constrained_rows(batch)):
            self._pending = self._worker.submit(self._compute, spans)

    def apply(self, batch: ScheduledBatch, metadata: SamplingMetadata) -> SamplingMetadata:
        if pending := self._pending:
            self._pending, result = None, pending.result()
        elif self._in_apply and self._masked and (spans := self._constrained_rows(batch)):
            result = self._compute(spans)
        else:
            return metadata
        edits: LogitEdits | None = with_bans(metadata.edits, result.bans) if result.bans else metadata.edits
        return replace(metadata, masks=result.masks, edits=edits)

    def discard(self) -> None:
        """Call this in place of `apply` if the forward pass failed."""
        if pending := self._pending:
            self._pending = None
            wait([pending])

    def close(self) -> None:
        self._worker.shutdown(wait=False)

    @cached_property
    def _llguidance_pool(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(max((os.cpu_count() or 1) // _CORES_PER_THREAD, 1), _MAX_THREADS))

    def _constrained_rows(self, batch: ScheduledBatch) -> list[_ConstrainedRows]:
        spans: list[_ConstrainedRows] = []
        rows = 0
        for span in batch.spans:
            rows += span.logits
            grammar_state, end = span.sequence.grammar_state, span.start + len(span.tokens)
            samples = not span.stale and end >= len(span.sequence.tokens)
            if samples and isinstance(grammar_state, GrammarState) and grammar_state in self._masked:
                spans.append(
                    _ConstrainedRows(
                        grammar_state, rows - 1 - span.drafts, span.tokens[len(span.tokens) - span.drafts :]
                    )
                )
        return spans

    def _compute(self, spans: list[_ConstrainedRows]) -> _MasksAndBans:
        rows = [span.first + index for span in spans for index in range(len(span.drafts) + 1)]
        starts = np.searchsorted(rows, [span.first for span in spans]).tolist()
        words = -(-spans[0].grammar_state.constraints.vocabulary // 32)
        bits, may_stop = self._grammar_masks(spans, starts, len(rows), words)
        bans: list[tuple[int, Ints]] = []
        for (grammar_state, first, drafts), start in zip(spans, starts, strict=True):
            if (forced := grammar_state.forced_token) is not None:
                bits[start] = 0
                _set_bits(
                    bits[start],
                    [forced],
                    not (grammar_state.constraints.constraint and forced in grammar_state.request.stop_ids),
                )
                continue
            if (matcher := grammar_state.matcher) and (check := grammar_state.uniqueness):
                check.apply(bits[start])
                check = check.copy() if drafts else check
                for index, draft in enumerate(drafts):
                    if not check.advance(draft, matcher, drafts[:index]):  # the draft is rejected here
                        break
                    check.apply(bits[start + index + 1])
            for index in range(len(drafts) + 1):
                mask = bits[start + index]
                if grammar_state.constraints.constraint:
                    if (start_token := grammar_state.next_start_token) is not None:
                        _set_bits(mask, [start_token], True)
                    _set_bits(
                        mask,
                        grammar_state.request.stop_ids,
                        bool(grammar_state.matcher) and may_stop[start + index],
                    )
                    _set_bits(mask, grammar_state.banned_in_reasoning(drafts[:index]), False)
                if (banned := self._apply_bans(grammar_state, mask, drafts[:index])) is not None:
                    bans.append((first + index, banned))
        return _MasksAndBans(TokenBitmasks(np.array(rows, np.int32), bits), bans)

    def _grammar_masks(
        self, spans: list[_ConstrainedRows], starts: list[int], rows: int, words: int
    ) -> tuple[Bits, list[bool]]:
        """The bitmasks, and whether each row may stop. Batched, since every native call must reacquire the GIL."""
        matched, width = [], words
        for (grammar_state, _, drafts), start in zip(spans, starts, strict=True):
            if (matcher := grammar_state.matcher) and grammar_state.constraints.constraint:
                width = grammar_state.constraints.constraint.words
                matched.append((matcher, start, drafts))
        bits = np.full((rows, width), 0xFFFFFFFF, np.uint32)
        target = bits.ctypes.data, 4 * width, rows
        if plain := [(matcher, start) for matcher, start, drafts in matched if not drafts]:
            self._llguidance_pool.unsafe_compute_mask_ptr(plain, *target)
        if drafted := [(matcher, start, drafts) for matcher, start, drafts in matched if drafts]:
            self._llguidance_pool.unsafe_compute_mask_ptr_with_draft_token(drafted, *target)
        for matcher, start, drafts in matched:
            if matcher.is_error():  # an empty bitmask ends the request
                bits[start : start + 1 + len(drafts)] = 0
        return np.ascontiguousarray(bits[:, :words]), (bits[:, -1] & 1 != 0).tolist()

    def _apply_bans(self, grammar_state: GrammarState, mask: Bits, drafts: list[int]) -> Ints | None:
        """Apply `allowed_ids` and `bad_words` to the mask. If that would change logprobs, return the banned tokens."""
        constraints = grammar_state.constraints
        if rules := constraints.transcript:
            output = grammar_state.output + drafts
            flags = allowed_tokens(rules, output, 32 * len(mask))
            if not output:  # the first logprobs tell whether there is any speech
                return np.flatnonzero(~flags[: constraints.vocabulary]).astype(np.int32)
            mask &= np.packbits(flags, bitorder="little").view(np.uint32)
        if constraints.allowed_ids is None and not constraints.bad_words:
            return None
        has_logprobs = grammar_state.request.logprobs is not None
        kept = np.full_like(mask, 0xFFFFFFFF) if has_logprobs else mask
        if constraints.allowed_ids is not None:
            if (allowed := self._allowed_masks.get(id(constraints.allowed_ids))) is None:
                flags = np.zeros(32 * len(mask), np.bool_)
                flags[list(constraints.allowed_ids)] = True
                allowed = np.packbits(flags, bitorder="little").view(np.uint32)
                self._allowed_masks[id(constraints.allowed_ids)] = allowed
            self._masked[grammar_state] = allowed
            kept &= allowed
        _set_bits(kept, grammar_state.bad_word_tokens(drafts), False)
        if not has_logprobs:
            return None
        banned = np.unpackbits((mask & ~kept).view(np.uint8), count=constraints.vocabulary, bitorder="little")
        return np.flatnonzero(banned).astype(np.int32)


def _set_bits(mask: Bits, tokens: Iterable[int], allowed: bool) -> None:
    words = mask.data
    for token in tokens:
        word, bit = token >> 5, 1 << (token & 31)
        words[word] = words[word] | bit if allowed else words[word] & ~bit
