"""Joins an encoder-decoder model's two programs into one executor, on any backend."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.core.batch import (
    Features,
    ForwardBatch,
    SamplerOutput,
    SamplingMetadata,
    full_block_table_updates,
)
from octavo.core.executor import (
    CacheAccess,
    DeviceUsage,
    Executor,
    PendingSamplerOutput,
    SupportsOffload,
)

# Only a retry reads a window of audio again. Keeping more would make memory grow with a recording's length.
_IDLE_SEQUENCES = 2


class _SplitStep(NamedTuple):
    in_encoder: NDArray[np.bool_]  # for each row
    stored: PendingSamplerOutput | None
    decoded: object | None


class _JoinedOutput(NamedTuple):
    step: _SplitStep
    decoded: PendingSamplerOutput | None

    def result(self) -> SamplerOutput:
        in_encoder, stored, _ = self.step
        parts = [(rows, part.result()) for rows, part in ((in_encoder, stored), (~in_encoder, self.decoded)) if part]
        output = parts[-1][1]
        if len(parts) == 1 or output.aux_hidden_states is None:
            return output
        states = np.empty((len(in_encoder), output.aux_hidden_states.shape[1]), np.float32)
        for rows, part in parts:
            states[rows] = part.aux_hidden_states
        return replace(output, aux_hidden_states=states)


class EncoderDecoderExecutor:
    """A sequence's first `encoder_length` positions hold the keys and values for cross-attention.

    Their rows run on the `cross_kv` program, which shares the decoder's KV cache. So paging, prefix caching and
    preemption treat them like any other tokens.
    """

    def __init__(self, decoder: Executor, cross_kv: Executor, encoder_length: int) -> None:
        self._decoder, self._cross_kv = decoder, cross_kv
        # Either part of a step may be empty, so a token in flight could not be named by its row.
        capacity = replace(decoder.capacity, encoder_length=encoder_length, overlaps=False)
        idle_blocks = _IDLE_SEQUENCES * -(-capacity.context // capacity.block_size)
        self.capacity = replace(capacity, max_idle_blocks=min(capacity.max_idle_blocks, idle_blocks))
        self.device = decoder.device
        self._tables = self.capacity.block_tables()

    def submit(self, batch: ForwardBatch) -> _SplitStep:
        self._tables.update(batch)
        in_encoder, stored = batch.positions() < self.capacity.encoder_length, None
        if in_encoder.any():
            step = self._cross_kv.submit(self._select(batch, in_encoder))
            stored = self._cross_kv.sample(step, SamplingMetadata.greedy(batch.logit_rows[:0]))
        decoded = None if in_encoder.all() else self._decoder.submit(self._select(batch, ~in_encoder))
        return _SplitStep(in_encoder, stored, decoded)

    def sample(self, step: object, metadata: SamplingMetadata) -> PendingSamplerOutput:
        assert isinstance(step, _SplitStep)
        return _JoinedOutput(step, None if step.decoded is None else self._decoder.sample(step.decoded, metadata))

    def cache_access(self) -> CacheAccess:
        assert isinstance(self._decoder, SupportsOffload)
        return self._decoder.cache_access()

    def usage(self) -> DeviceUsage | None:
        return self._decoder.usage()

    def close(self) -> None:
        self._cross_kv.close()
        self._decoder.close()

    def _select(self, batch: ForwardBatch, keep: NDArray[np.bool_]) -> ForwardBatch:
        """The kept rows, which are the start or the end of each span."""
        first_rows = np.cumsum(batch.lengths) - batch.lengths
        lengths = np.add.reduceat(keep, first_rows, dtype=np.int32)
        starts = np.where(keep[first_rows], batch.starts, batch.starts + batch.lengths - lengths)
        spans, new_rows = lengths > 0, np.cumsum(keep, dtype=np.int32) - np.int32(1)
        features = batch.features if batch.features and keep[batch.features.rows[0]] else None
        part = replace(
            batch,
            tokens=batch.tokens[keep],
            starts=starts[spans],
            lengths=lengths[spans],
            slots=batch.slots[spans],
            logit_rows=new_rows[batch.logit_rows[keep[batch.logit_rows]]],
            features=features and Features(new_rows[features.rows], features.values),
        )
        # Each executor sees only some of a sequence's steps, so it gets whole tables.
        _, updates = full_block_table_updates(self._tables.gather(part))
        updates[:, 0] = part.slots[updates[:, 0]]
        return replace(part, block_table_updates=updates)
