"""Encodes a batch for the other ranks, as MessagePack. Each adapter is sent only once."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from itertools import count

import msgspec
import numpy as np

from octavo.core.batch import Features, ForwardBatch, Ints
from octavo.core.lora import LoRAAdapter, LoRAWeights

_NO_ADAPTER = -1
_ShardAdapter = Callable[[LoRAAdapter], LoRAAdapter]  # returns this rank's shard


class _AdapterMessage(msgspec.Struct, array_like=True):
    name: str
    digest: str
    matrices: dict[str, tuple[int, bytes, bytes]]  # the rank, then both matrices in float32


class _BatchMessage(msgspec.Struct, array_like=True):
    tokens: bytearray  # this and the next five as in `ForwardBatch`, in int32
    starts: bytearray
    lengths: bytearray
    slots: bytearray
    block_table_updates: bytearray
    logit_rows: bytearray
    optional: list[bytearray | None]  # segment_starts, state_reads, state_writes, position_ids and last_visible
    features: tuple[bytearray, bytearray] | None
    adapters: list[int]
    new: dict[int, _AdapterMessage]
    dropped: list[int]


class BatchEncoder:
    def __init__(self, shard: _ShardAdapter) -> None:
        self._shard, self._numbers = shard, count()
        self._sent: weakref.WeakKeyDictionary[LoRAAdapter, tuple[int, LoRAAdapter]] = weakref.WeakKeyDictionary()
        self._dropped: list[int] = []  # any thread may add to it

    def encode(self, batch: ForwardBatch) -> tuple[bytes, ForwardBatch]:
        """Returns the message, and the batch with rank 0's shards of its adapters."""
        new, numbers = {}, []
        if batch.adapters:
            for adapter in dict.fromkeys(filter(None, batch.adapters)):
                if adapter not in self._sent:
                    number = next(self._numbers)
                    self._sent[adapter] = number, self._shard(adapter)
                    weakref.finalize(adapter, self._dropped.append, number)
                    new[number] = _encode_adapter(adapter)
            numbers = [self._sent[adapter][0] if adapter else _NO_ADAPTER for adapter in batch.adapters]
            batch = replace(batch, adapters=tuple(adapter and self._sent[adapter][1] for adapter in batch.adapters))
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        arrays = batch.segment_starts, batch.state_reads, batch.state_writes, batch.position_ids, batch.last_visible
        optional = [None if array is None else _bytes(array) for array in arrays]
        spans = _bytes(batch.starts), _bytes(batch.lengths), _bytes(batch.slots), _bytes(batch.block_table_updates)
        features = batch.features and (_bytes(batch.features.rows), bytearray(batch.features.values.tobytes()))
        step = _BatchMessage(
            _bytes(batch.tokens), *spans, _bytes(batch.logit_rows), optional, features, numbers, new, dropped
        )
        return msgspec.msgpack.encode(step), batch


class BatchDecoder:
    def __init__(self, shard: _ShardAdapter) -> None:
        self._shard, self._decoder = shard, msgspec.msgpack.Decoder(_BatchMessage)
        self.adapters: dict[int, LoRAAdapter] = {}

    def decode(self, message: bytes) -> ForwardBatch:
        step = self._decoder.decode(message)
        for number in step.dropped:
            del self.adapters[number]
        self.adapters |= {number: self._shard(_decode_adapter(adapter)) for number, adapter in step.new.items()}
        optional = (None if data is None else _ints(data) for data in step.optional)
        segment_starts, state_reads, state_writes, position_ids, last_visible = optional
        return ForwardBatch(
            _ints(step.tokens),
            _ints(step.starts),
            _ints(step.lengths),
            _ints(step.slots),
            _ints(step.block_table_updates).reshape(-1, 3),
            _ints(step.logit_rows),
            segment_starts,
            tuple(None if number == _NO_ADAPTER else self.adapters[number] for number in step.adapters),
            state_reads,
            state_writes,
            step.features and _features(*step.features),
            None if position_ids is None else position_ids.reshape(-1, 3),
            last_visible,
        )


def _bytes(array: Ints) -> bytearray:
    return bytearray(array.astype(np.int32, copy=False).tobytes())


def _ints(data: bytearray) -> Ints:
    return np.frombuffer(data, np.int32)


def _features(rows: bytearray, values: bytearray) -> Features:
    return Features(_ints(rows), np.frombuffer(values, np.float32).reshape(len(_ints(rows)), -1))


def _encode_adapter(adapter: LoRAAdapter) -> _AdapterMessage:
    matrices = {name: (len(down), down.tobytes(), up.tobytes()) for name, (down, up) in adapter.matrices.items()}
    return _AdapterMessage(adapter.name, adapter.digest, matrices)


def _decode_adapter(adapter: _AdapterMessage) -> LoRAAdapter:
    def matrices(rank: int, *halves: bytes) -> LoRAWeights:
        down, up = (np.frombuffer(half, np.float32).copy() for half in halves)
        return LoRAWeights(down.reshape(rank, -1), up.reshape(-1, rank))

    return LoRAAdapter(
        adapter.name, "", adapter.digest, {name: matrices(*own) for name, own in adapter.matrices.items()}
    )
