"""Measures how this processor best reads weights, once, and keeps the result. No choice changes any bits."""

import contextlib
import logging
import time
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.backends.cpu import _native
from octavo.backends.cpu.lowering import new_buffer
from octavo.backends.cpu.weights import WeightArena
from octavo.core import measurements

logger = logging.getLogger(__name__)

_SAMPLE_BYTES = 256 << 20  # of the model's own weights: too many for the processor's caches
_SECONDS = 0.2  # for each of the three searches; confirming a winner takes half as long
_MIN_GAIN = 1.03  # over the default, which noise should not unseat
_MIN_CPU_SHARE = 0.8  # of its threads' time. With less, other processes have disturbed the measurement
_BATCH_ROWS = 20


class Tuning(NamedTuple):
    """See `Tuning` in csrc/kernels.h."""

    streams: int = 4
    ahead: int = 2048
    block_streams: int = 4
    tile_rows: int = 12


def tune(runtime: _native.Runtime, arena: WeightArena, isa: str, threads: int) -> None:
    """Use the stored result, or measure one if the model is large enough to show a difference."""
    if stored := measurements.read((isa, threads), dict[str, int]):
        with contextlib.suppress(TypeError, ValueError):  # damaged
            return runtime.set_tuning(*Tuning(**stored))
    if not (program := _sample_program(runtime, arena)):
        return
    began, cpu_began = time.perf_counter(), time.process_time()
    best = _fastest(runtime, program, 1, [Tuning(streams) for streams in (4, 2, 1)])
    # A distance of 0 leaves prefetching to the processor.
    best = _fastest(runtime, program, 1, [best._replace(ahead=ahead) for ahead in (best.ahead, 4096, 8192, 0)])
    if runtime.lanes > 8:  # narrower kernels have one tile shape, and no time to prefetch several streams
        tiles = [best._replace(block_streams=streams, tile_rows=rows) for streams, rows in product((4, 1), (12, 8))]
        best = _fastest(runtime, program, _BATCH_ROWS, tiles)
    if time.process_time() - cpu_began < _MIN_CPU_SHARE * threads * (time.perf_counter() - began):
        logger.info("The machine is too busy to tune the kernels, so that is left to a later start")
        return runtime.set_tuning(*Tuning())
    runtime.set_tuning(*best)
    logger.info("Tuned the kernels for this processor: %s", best)
    measurements.write((isa, threads), best._asdict())


def _sample_program(runtime: _native.Runtime, arena: WeightArena) -> _native.Program | None:
    """The first matmuls in a row, each on inputs of ones."""
    program, size = _native.Program(runtime, _native.KERNEL_BLOCK_SIZE * _BATCH_ROWS, 1), 0
    if arena.memory.nbytes < _SAMPLE_BYTES:
        return None
    out, x = (
        new_buffer(_BATCH_ROWS, max(p.weight.shape[axis] for op in arena.matmuls for p in op.parts)) for axis in (0, 1)
    )
    x[:] = 1
    for op, packed in arena.matmuls.items():
        for part, matrix in zip(op.parts, packed.matrices, strict=True):
            activation = _native.Activation.silu if part.up else _native.Activation.none
            if not (part.up and part.biases):  # only experts have both
                program.linear(out, x, packed.multipliers, None, [matrix], None, activation)
                size += matrix.nbytes
            if size >= _SAMPLE_BYTES:
                return program
    return program if size else None


def _fastest(runtime: _native.Runtime, program: _native.Program, rows: int, choices: Sequence[Tuning]) -> Tuning:
    """The first choice is the default. The best of many is often just lucky, so it must beat that once more."""
    times = _relative_times(runtime, program, rows, choices, _SECONDS)
    default, best = choices[0], choices[int(times.argmin())]
    if best != default and _relative_times(runtime, program, rows, (default, best), _SECONDS / 2)[1] * _MIN_GAIN < 1:
        return best
    return default


def _relative_times(
    runtime: _native.Runtime, program: _native.Program, rows: int, choices: Sequence[Tuning], seconds: float
) -> NDArray[np.float64]:
    """Over the first choice's time in the same round, since the machine's speed changes from one round to the next."""
    tokens, lengths = np.zeros(rows, np.int32), np.array([rows], np.int32)

    def run(choice: Tuning) -> float:
        runtime.set_tuning(*choice)
        started = time.perf_counter()
        program.run(tokens, tokens[:1], lengths, tokens[None, :1], tokens[:0])
        return time.perf_counter() - started

    began, rounds = time.perf_counter(), list[list[float]]()
    while not rounds or (time.perf_counter() - began) * (len(rounds) + 1) / len(rounds) < seconds:
        rounds.append([run(choice) for choice in choices])
    times = np.array(rounds)
    return np.median(times / times[:, :1], axis=0)
