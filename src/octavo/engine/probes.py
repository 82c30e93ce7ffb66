"""Profiles a few dummy steps at start-up, so that the first real steps already have a cost model.

They bypass the scheduler and write to blocks and states that it considers free, so they leave nothing in the cache.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from octavo.core.batch import ForwardBatch, SamplingMetadata, full_block_table_updates, state_slots_in_place
from octavo.core.errors import DeviceMemoryError
from octavo.core.executor import Executor
from octavo.scheduler.cost_model import CostModel, StepLoad

_BUDGET_SECONDS = 0.2
# Rows and logit rows, the most informative first. The first four always run, and the first is a warm-up.
# Without a step of a few logit rows, drafts would look too costly to be tried, and so never be measured.
# The cost of attention does not show in steps this short, and is learned from real ones.
_PROBES = (
    *((1, 1), (1, 1), (32, 1), (4, 4)),
    *((16, 16), (1, 1), (8, 8), (2, 2), (64, 1), (4, 4), (16, 16)),
    *((256, 1), (32, 1), (128, 128), (448, 1), (256, 1), (448, 1)),
)
_REQUIRED = 4
# If one row takes longer than this, half as many rows must show how the time grows, or the start would wait long.
_SLOW_STEP_SECONDS, _SLOW_ROWS = 0.025, 16


def probe(executor: Executor, clock: Callable[[], float]) -> CostModel:
    capacity = executor.capacity
    measurements: list[tuple[StepLoad, float]] = []
    cost, spent = None, 0.0
    for number, (rows, logit_rows) in enumerate(_PROBES):
        if measurements and measurements[0][1] > _SLOW_STEP_SECONDS:
            rows = min(rows, _SLOW_ROWS)
        rows = min(rows, capacity.rows, capacity.context - capacity.encoder_length)
        logit_rows = min(logit_rows, rows, capacity.logit_rows)
        load = StepLoad().with_span(capacity.encoder_length, rows, logit_rows)
        if cost and spent + cost.seconds(load) > _BUDGET_SECONDS:
            continue
        began = clock()
        try:
            _run(executor, rows, logit_rows)
        except DeviceMemoryError:
            if cost:
                break
            raise
        if number:
            measurements.append((load, clock() - began))
            spent += measurements[-1][1]
        if number + 1 >= _REQUIRED:
            cost = CostModel(measurements)
    assert cost is not None
    return cost


def _run(executor: Executor, rows: int, logit_rows: int) -> None:
    start = executor.capacity.encoder_length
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
