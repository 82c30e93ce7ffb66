"""Profiles a few dummy steps at start-up, so that the first real steps already have a cost model.

They bypass the scheduler and write to blocks and states that it considers free, so they leave nothing in the cache.
A slow model's times are kept on disk, since measuring them would be a quarter of a later start.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octavo import __version__
from octavo.core import measurements
from octavo.core.batch import ForwardBatch, SamplingMetadata, full_block_table_updates, state_slots_in_place
from octavo.core.errors import DeviceMemoryError
from octavo.core.executor import Executor
from octavo.scheduler.cost_model import CostModel, StepLoad

_BUDGET_SECONDS = 0.2
# Rows and logit rows, the most informative first. The first three always run.
# Without a step of a few logit rows, drafts would look too costly to be tried, and so never be measured.
# The cost of attention does not show in steps this short, and is learned from real ones.
_PROBES = (
    *((1, 1), (32, 1), (4, 4)),
    *((16, 16), (1, 1), (8, 8), (2, 2), (64, 1), (4, 4), (16, 16)),
    *((256, 1), (32, 1), (128, 128), (448, 1), (256, 1), (448, 1)),
)
_REQUIRED = 3
# If one row takes longer than this, half as many rows must show how the time grows, or the start would wait long.
_SLOW_STEP_SECONDS, _SLOW_ROWS = 0.025, 16
_MAX_DRIFT = 1.5  # between the stored time of one row and today's. Past it, the machine's load has changed


class _Timing(NamedTuple):
    rows: int
    logit_rows: int
    seconds: float


def probe(executor: Executor, clock: Callable[[], float]) -> CostModel:
    warm_up = _time(executor, 1, 1, clock)
    timings = _read_or_measure(executor, clock, warm_up) if executor.device.model_key else _measure(executor, clock)
    return _fit(executor, timings)


def _read_or_measure(executor: Executor, clock: Callable[[], float], warm_up: float) -> list[_Timing]:
    key = __version__, executor.device, executor.capacity.rows, executor.capacity.logit_rows
    stored = measurements.read(key, list[_Timing])
    if stored and min(map(min, stored)) > 0:
        one_row = stored[0].seconds
        # The warm-up also waits for new memory, which can take longer than the step itself.
        if _is_close(warm_up, one_row) or _is_close(_time(executor, 1, 1, clock), one_row):
            return stored
    timings = _measure(executor, clock)
    if _is_slow(timings):
        # A stall would mislead every later start, so each step runs twice.
        first, timings = timings, _measure(executor, clock)
        if _is_slow(timings):
            timings = list(map(min, first, timings))
            measurements.write(key, timings)
    return timings


def _measure(executor: Executor, clock: Callable[[], float]) -> list[_Timing]:
    capacity = executor.capacity
    timings: list[_Timing] = []
    so_far = None  # the cost model, once the required probes have run
    for rows, logit_rows in _PROBES:
        if timings and _is_slow(timings):
            rows = min(rows, _SLOW_ROWS)
        rows = min(rows, capacity.rows, capacity.context - capacity.encoder_length)
        logit_rows = min(logit_rows, rows, capacity.logit_rows)
        spent = sum(each.seconds for each in timings)
        if so_far and spent + so_far.seconds(_load(executor, rows, logit_rows)) > _BUDGET_SECONDS:
            continue
        try:
            timings.append(_Timing(rows, logit_rows, _time(executor, rows, logit_rows, clock)))
        except DeviceMemoryError:
            if not so_far:
                raise
            break
        if len(timings) >= _REQUIRED:
            so_far = _fit(executor, timings)
    return timings


def _is_close(seconds: float, stored: float) -> bool:
    return 1 / _MAX_DRIFT < seconds / stored < _MAX_DRIFT


def _is_slow(timings: list[_Timing]) -> bool:
    return timings[0].seconds > _SLOW_STEP_SECONDS  # the first probe has one row


def _fit(executor: Executor, timings: list[_Timing]) -> CostModel:
    return CostModel((_load(executor, rows, logit_rows), seconds) for rows, logit_rows, seconds in timings)


def _load(executor: Executor, rows: int, logit_rows: int) -> StepLoad:
    return StepLoad().with_span(executor.capacity.encoder_length, rows, logit_rows)


def _time(executor: Executor, rows: int, logit_rows: int, clock: Callable[[], float]) -> float:
    began, start = clock(), executor.capacity.encoder_length
    blocks = -(-(start + rows) // executor.capacity.block_size) * len(executor.capacity.windows)
    slots, block_table_updates = full_block_table_updates(np.arange(blocks, dtype=np.int32)[None])
    batch = ForwardBatch(
        tokens=np.zeros(rows, np.int32),
        starts=np.array([start], np.int32),
        lengths=np.array([rows], np.int32),
        slots=slots,
        block_table_updates=block_table_updates,
        logit_rows=np.arange(rows - logit_rows, rows, dtype=np.int32),
    )
    if executor.capacity.states:
        state_reads, state_writes = state_slots_in_place(batch.starts, batch.lengths)
        batch = replace(batch, state_reads=state_reads, state_writes=state_writes)
    executor.sample(executor.submit(batch), SamplingMetadata.greedy(batch.logit_rows + np.int32(1))).result()
    return clock() - began
