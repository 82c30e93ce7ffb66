"""Packs a checkpoint's weights and LoRA adapters for the CPU kernels.

As in SmoothQuant, each input column is divided by a smoothing factor before quantization, and the matrix's column is
multiplied by it, so that activation outliers lose less to rounding. The outlier columns depend on the model far more
than on the text, so they are found by running random tokens through the layers as they are packed.
Pipeline stages pass those activations on, so they pack the same bytes as one stage does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from octavo.backends.capacity import KVCacheLayout
from octavo.backends.cpu import _native
from octavo.backends.cpu.fusion import FusedOp, KeepLogitRows, Matmul, final_ops, fuse, matmuls_of
from octavo.backends.cpu.lowering import (
    CpuCollectives,
    CpuKVCache,
    Lowering,
    assign_buffers,
    source_of,
)
from octavo.backends.cpu.weights import ROTATED, CpuPrecision, PackedMatmul, WeightArena, choose_precision, padded
from octavo.backends.lora import RANK_MULTIPLE
from octavo.config.settings import EngineSettings
from octavo.core import platform
from octavo.core.batch import Floats, Ints
from octavo.core.io_utils import BYTES, progress
from octavo.core.lora import LoRAAdapter
from octavo.loader.weights import WeightSource
from octavo.models.program import Embedding, Features, Op, Program, Value, feature_width

# Several short sequences, because first tokens have the largest activations of all.
_SEQUENCES, _LENGTH = 8, 24
_ENERGY_FLOOR = 0.3  # relative to the mean: a column that is small on random tokens may be large on real text


class LayerwiseRunner:
    """Runs token ids [sequences, length] through a model one op at a time, so that activations can be inspected."""

    def __init__(
        self,
        runtime: _native.Runtime,
        ops: Sequence[FusedOp],
        weights: WeightSource,
        buffers: dict[Value, Floats],
        tokens: Ints,
        cache: _native.CacheFormat,
        collectives: CpuCollectives | None = None,
    ) -> None:
        self._runtime, self._weights, self.buffers, self._collectives = runtime, weights, buffers, collectives
        specs = [spec for op in ops if isinstance(op, Op) and (spec := op.cache_spec)]
        count, length = tokens.shape
        block_size = padded(length)  # one block for each sequence
        self._kv_cache = CpuKVCache.allocate(runtime, cache, block_size, count, KVCacheLayout.scratch(specs))
        rows = collectives.local_token_ids(tokens.ravel()) if collectives else tokens.ravel()
        starts, lengths = np.zeros(count, np.int32), np.full(count, length, np.int32)
        block_tables, no_logit_rows = np.arange(count, dtype=np.int32)[:, None], np.zeros(0, np.int32)
        self._batch = rows, starts, lengths, block_tables, no_logit_rows
        # A program that starts from features gets random ones.
        starting = (op for op in ops if isinstance(op, Features) and not op.x)
        self._features: dict[str, Any] = {}
        if any(starting):
            values = np.random.default_rng(0).standard_normal((tokens.size, feature_width(ops)), np.float32)
            self._features = {"feature_rows": np.arange(tokens.size, dtype=np.int32), "features": values}

    def run(self, op: FusedOp, arena: WeightArena) -> None:
        lowering = Lowering(self._runtime, self._weights, arena, self._kv_cache, self.buffers, self._collectives)
        if isinstance(op, Embedding):  # it runs once, so it needs no copy
            lowering.tables[op.table] = source_of(self._weights, op.table)
        lowering.lower([op]).run(*self._batch, **self._features)


class _Calibrator(LayerwiseRunner):
    def __init__(
        self,
        runtime: _native.Runtime,
        ops: Sequence[FusedOp],
        weights: WeightSource,
        collectives: CpuCollectives | None,
    ) -> None:
        sizes = (op.table.shape[0] for op in ops if isinstance(op, Embedding))
        vocab_size = collectives.vocab_size if collectives else next(sizes, 1)
        # Tokenizers number the common tokens first, and the special ones before those.
        tokens = (vocab_size ** np.random.default_rng(0).uniform(0.5, 1, (_SEQUENCES, _LENGTH))).astype(np.int32)
        buffers = assign_buffers(ops, tokens.size, 1)
        super().__init__(runtime, ops, weights, buffers, tokens, _native.CacheFormat.int16, collectives)

    def smoothing(self, op: Matmul, norm_weight: Floats) -> Floats:
        """The fourth root of each column's relative energy, which balances activation error against weight error."""
        if op.batched or op.x not in self.buffers:  # each head or expert has different columns
            return np.ones(op.inputs, np.float32)
        energy = np.square(self.buffers[op.x][:, : op.inputs] * norm_weight, dtype=np.float64)
        with np.errstate(invalid="ignore"):
            relative_energy = np.nan_to_num(energy / energy.mean(axis=1, keepdims=True), nan=1.0)
        smoothing: Floats = ((relative_energy.mean(axis=0) + _ENERGY_FLOOR) ** 0.25).astype(np.float32)
        return smoothing


def pack(
    runtime: _native.Runtime,
    ops: Sequence[FusedOp],
    weights: WeightSource,
    arena: WeightArena,
    precision: CpuPrecision,
    collectives: CpuCollectives | None = None,
) -> None:
    skip_calibration = not precision.rotated
    if collectives:  # calibration runs collectives, so all ranks take part if one needs it
        skip_calibration = all(collectives.ranks.all_reduce_min(skip_calibration))
    calibrator = None if skip_calibration else _Calibrator(runtime, ops, weights, collectives)
    final = {id(op) for op in final_ops(ops)}
    total = sum(part.size for op in arena.matmuls for part in op.parts)
    with progress(2 * total, "Packing weights", BYTES) as advance:
        for op in ops:
            for matmul in matmuls_of([op]):
                # All parts share the inputs' multipliers, and only the rotated formats apply a smoothing factor.
                rotated = all(precision.weights[part] in ROTATED for part in matmul.parts)
                pack_matmul(runtime, matmul, weights, arena, precision, calibrator if rotated else None)
                advance(2 * sum(part.size for part in matmul.parts))
            if calibrator and id(op) not in final and not isinstance(op, KeepLogitRows):
                calibrator.run(op, arena)


def pack_matmul(
    runtime: _native.Runtime,
    op: Matmul,
    weights: WeightSource,
    arena: WeightArena,
    precision: CpuPrecision,
    calibrator: _Calibrator | None,
) -> None:
    packed, width = arena.matmuls[op], op.inputs
    norm_weight, smoothing = norm_weight_of(op, weights), np.ones(padded(width), np.float32)
    if calibrator:
        # Random signs keep the rotation from concentrating a common offset into one column.
        signs = np.random.default_rng(width).choice((-1, 1), width)
        smoothing[:width] = calibrator.smoothing(op, norm_weight) * signs
    packed.multipliers[:] = np.pad(norm_weight, (0, len(smoothing) - width)) / smoothing
    for part, matrix, bias in zip(op.parts, packed.matrices, packed.biases, strict=True):
        keep_quantized = part in precision.quant_formats
        up = source_of(weights, part.up, keep_quantized=keep_quantized) if part.up else None
        runtime.pack(matrix, source_of(weights, part.weight, keep_quantized=keep_quantized), up, smoothing)
        if bias is not None:
            for to, stored in zip(np.split(bias, len(part.biases)), part.biases, strict=True):
                to[: stored.shape[0]] = weights.read(stored.name, stored.shape).to_float32()


def norm_weight_of(op: Matmul, weights: WeightSource) -> Floats:
    if not op.norm:
        return np.ones(op.inputs, np.float32)
    return weights.read(op.norm.weight.name, (op.inputs,)).to_float32()


def with_other_norm(packed: PackedMatmul, old_weight: Floats, new_weight: Floats) -> PackedMatmul:
    """The same matrices after another norm. A column that the old norm zeroes stays zero, as its smoothing is lost."""
    multipliers = np.zeros_like(packed.multipliers)
    np.divide(new_weight, old_weight, out=multipliers[: len(new_weight)], where=old_weight != 0)
    return replace(packed, multipliers=multipliers * packed.multipliers)


def trace(program: Program, weights: WeightSource, sequences: Ints) -> Iterator[tuple[Value, Floats]]:
    """For AWQ: yield each matmul's output value and float32 inputs [tokens, width], except for the LM head.

    Only one op's weights are in memory at a time.
    """
    runtime = _native.Runtime(_native.instruction_sets()[0], platform.usable_cores())
    ops = [op for op in fuse(program)[:-1] if not isinstance(op, KeepLogitRows)]
    precision = choose_precision(EngineSettings(model=weights.name, dtype="float32"), ops, weights)
    buffers = assign_buffers(ops, sequences.size, sequences.size)
    runner = LayerwiseRunner(runtime, ops, weights, buffers, sequences, precision.cache)
    for op in ops:
        arena = WeightArena(runtime, [op], precision)
        if isinstance(op, Matmul):
            pack_matmul(runtime, op, weights, arena, precision, None)
            x = buffers[op.x][:, : op.x.width]
            if op.norm:
                x = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + op.norm.eps)
            yield op.out, x * arena.matmuls[op].multipliers[: op.x.width]
        runner.run(op, arena)


_Bytes = NDArray[np.uint8]
_Packed = tuple[int, Floats | None, _Bytes, list[_Bytes | None]]


class LoRAPacker:
    """Packs adapters for csrc/kernels/lora.h: in int8, like the model by default, or in float32 if `exact`."""

    def __init__(self, program: _native.Program, lowering: Lowering, ops: Sequence[FusedOp], exact: bool) -> None:
        self._program, self._lanes, self._exact = program, lowering.runtime.lanes, exact
        self._norm_weights = {
            op: lowering.vector(op.norm.weight) if op.norm else None for op in ops if isinstance(op, Matmul)
        }
        self._packed: WeakKeyDictionary[LoRAAdapter, list[_Packed | None]] = WeakKeyDictionary()

    def load(self, slot: int, adapter: LoRAAdapter) -> None:
        if adapter not in self._packed:
            self._packed[adapter] = [self._pack(op, adapter) for op in self._norm_weights]
        self._program.set_adapter(slot, self._packed[adapter], self._exact)

    def _pack(self, op: Matmul, adapter: LoRAAdapter) -> _Packed | None:
        adapted = [
            adapter.matrices.get(weight.name) for part in op.parts for weight in (part.weight, part.up) if weight
        ]
        if not any(adapted):
            return None
        rank = -(-max(len(lora.down) for lora in adapted if lora) // RANK_MULTIPLE) * RANK_MULTIPLE
        down = np.zeros((len(adapted), rank, op.x.width), np.float32)
        for own, lora in zip(down, adapted, strict=True):
            if lora:
                own[: len(lora.down)] = lora.down
        ups = [self._pack_matrix(lora.up, rank) if lora else None for lora in adapted]
        return rank, self._norm_weights[op], self._pack_matrix(down.reshape(-1, op.x.width), padded(op.x.width)), ups

    def _pack_matrix(self, matrix: Floats, inputs: int) -> _Bytes:
        matrix = np.pad(matrix, ((0, -len(matrix) % (2 * self._lanes)), (0, inputs - matrix.shape[1])))
        blocks = matrix.reshape(-1, self._lanes, inputs)
        if self._exact:
            scales, stored = np.ones(blocks.shape[:2], np.float32), blocks.swapaxes(1, 2)
        else:
            scales = np.maximum(np.abs(blocks).max(2), np.float32(1e-30)) / np.float32(127)
            stored = np.rint(blocks / scales[..., None]).astype(np.int8).view(np.int16).swapaxes(1, 2)
        return np.hstack(
            [np.ascontiguousarray(part).view(np.uint8).reshape(len(blocks), -1) for part in (scales, stored)]
        ).ravel()
