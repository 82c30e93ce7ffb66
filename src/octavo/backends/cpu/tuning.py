"""Measures how this processor best reads weights, once, and keeps the result. No choice changes any bits."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, product

import numpy as np
from numpy.typing import NDArray

from octavo.backends.cpu import _native
from octavo.backends.cpu._native import WeightFormat
from octavo.backends.cpu.fusion import Matmul, MatmulPart
from octavo.backends.cpu.lowering import new_buffer
from octavo.backends.cpu.memory import CpuLayout
from octavo.core import measurements, platform

logger = logging.getLogger(__name__)

_SAMPLE_BYTES = 256 << 20  # of the model's own weights: too many for the processor's caches
_PIECE_BYTES = 12 << 20  # the sample is timed in pieces of at least this size, so that a stall spoils few of the times
_SECONDS = 0.2  # for each of up to four searches
_MIN_GAIN = 1.02  # over the default, which noise should not unseat
_MIN_CPU_SHARE = 0.8  # of the time that its threads can get. With less, other processes have disturbed the measurement
_FEW_ROWS, _BATCH_ROWS = 5, 20  # the former fit one tile on every instruction set, and are too few for AMX
_GROUPED = WeightFormat.grouped4, WeightFormat.grouped6, WeightFormat.grouped8  # their kernel reads in one way only

Tuning = dict[str, int]  # the fields of `Tuning` in csrc/kernels.h. One that is left out has its default


def tune(runtime: _native.Runtime, layout: CpuLayout, isa: str, threads: int) -> None:
    """Use the stored result, or measure one if the model is large enough to show a difference.

    Each format has its own result. One with too few weights to measure takes that of int8.
    """
    sizes = Counter[WeightFormat]()
    for _, _, matrix, format in _tunable_matrices(layout):
        sizes[format] += matrix.nbytes
    for format in dict.fromkeys([*(format for format, _ in sizes.most_common(1)), WeightFormat.int8]):
        key = isa, threads, format.name
        if stored := measurements.read(key, Tuning):
            with contextlib.suppress(TypeError, ValueError):  # damaged
                runtime.tuning = stored
                return
        if sizes[format] < _SAMPLE_BYTES:
            continue
        began, cpu_began = time.perf_counter(), time.process_time()
        runtime.tuning = _search(runtime, _sample(runtime, layout, format), format)
        available = min(threads, platform.usable_cpu_time()) * (time.perf_counter() - began)
        if time.process_time() - cpu_began < _MIN_CPU_SHARE * available:
            logger.info(
                "The machine is busy, so the next start will tune the kernels again. For now: %s", runtime.tuning
            )
        else:
            logger.info("Tuned the kernels for this processor: %s", runtime.tuning)
            measurements.write(key, runtime.tuning)
        return


def _search(runtime: _native.Runtime, pieces: Sequence[_native.Program], format: WeightFormat) -> Tuning:
    one_row, few_rows, batch = (
        [partial(_time, runtime, piece, rows) for piece in pieces] for rows in (1, _FEW_ROWS, _BATCH_ROWS)
    )
    best = _fastest(one_row, [{"streams": streams} for streams in (4, 2, 1)])
    # A distance of 0 leaves prefetching to the processor.
    best = _fastest(one_row, [best, *(best | {"ahead": ahead} for ahead in (4096, 8192, 0))])
    if runtime.lanes > 8:  # narrower kernels have one tile shape, and no time to prefetch several streams
        tiles = [best | {"block_streams": streams, "tile_rows": rows} for streams, rows in product((4, 1), (12, 8))]
        best = _fastest(batch, tiles)
    return _fastest(few_rows, [best, best | {"streamed_rows": 4}]) if format == WeightFormat.int8 else best


def _tunable_matrices(layout: CpuLayout) -> Iterator[tuple[Matmul, MatmulPart, _native.Matrix, WeightFormat]]:
    for op, packed in layout.arena.matmuls.items():
        for part, matrix in zip(op.parts, packed.matrices, strict=True):
            is_expert = part.up and part.biases  # only experts have both
            if not is_expert and (format := layout.precision.weights[part]) not in _GROUPED:
                yield op, part, matrix, format


def _sample(runtime: _native.Runtime, layout: CpuLayout, format: WeightFormat) -> list[_native.Program]:
    """The first matmuls in this format, each on inputs of ones, in pieces."""
    matmuls = layout.arena.matmuls
    out, x = (new_buffer(_BATCH_ROWS, max(p.weight.shape[axis] for op in matmuls for p in op.parts)) for axis in (0, 1))
    x[:] = 1
    pieces, size, piece_end = list[_native.Program](), 0, 0
    for op, part, matrix, own in _tunable_matrices(layout):
        if own != format or size >= _SAMPLE_BYTES:
            continue
        if size >= piece_end:
            piece_end = size + _PIECE_BYTES
            pieces.append(_native.Program(runtime, _native.KERNEL_BLOCK_SIZE * _BATCH_ROWS, 1))
        activation = _native.Activation.silu if part.up else _native.Activation.none
        pieces[-1].linear(out, x, matmuls[op].multipliers, None, [matrix], None, activation)
        size += matrix.nbytes
    return pieces


def _time(runtime: _native.Runtime, piece: _native.Program, rows: int, choice: Tuning) -> float:
    tokens, lengths = np.zeros(rows, np.int32), np.array([rows], np.int32)
    runtime.tuning = choice
    started = time.perf_counter()
    piece.run(tokens, tokens[:1], lengths, tokens[None, :1], tokens[:0])
    return time.perf_counter() - started


def _fastest(pieces: Sequence[Callable[[Tuning], float]], choices: Sequence[Tuning]) -> Tuning:
    """Runs the pieces over and over, with the choices in random turns. The first choice is the default."""
    random, began = np.random.default_rng(0), time.perf_counter()
    turns, times = list[int](), list[float]()
    while not times or (time.perf_counter() - began) * (1 + len(pieces) * len(choices) / len(times)) < _SECONDS:
        order = random.permutation(len(pieces) * len(choices)) % len(choices)
        times += [piece(choices[turn]) for piece, turn in zip(cycle(pieces), order)]
        turns += order.tolist()
    costs = _relative_costs(times, np.eye(len(choices))[turns], len(pieces))
    return choices[int(costs.argmin())] if costs.min() * _MIN_GAIN < 1 else choices[0]


def _relative_costs(times: Sequence[float], chosen: NDArray[np.float64], pieces: int) -> NDArray[np.float64]:
    """Each choice's time over the first one's. `chosen` has a one-hot row for each time.

    The machine's speed drifts, so the fit is to the ratio of each time to the one before it.
    """
    ratios = np.diff(np.log(times))
    terms = np.hstack([np.diff(chosen, axis=0), np.eye(pieces)[np.arange(len(ratios)) % pieces]])
    weights = np.ones(len(ratios))
    for _ in range(10):  # reweighting turns least squares into least absolute deviations, which stalls do not move
        fit = np.linalg.lstsq(terms * weights[:, None], ratios * weights, rcond=None)[0]
        weights = np.maximum(abs(ratios - terms @ fit), 0.01) ** -0.5
    costs: NDArray[np.float64] = np.exp(fit[: chosen.shape[1]] - fit[0])
    return costs
