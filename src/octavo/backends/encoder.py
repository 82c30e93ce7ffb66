"""Runs a model's `Encoder` on any backend's executors."""

from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.core.batch import (
    Features,
    Floats,
    ForwardBatch,
    SamplingMetadata,
    full_block_table_updates,
)
from octavo.core.executor import (
    Executor,
    SupportsPausing,
)
from octavo.loader.weights import WeightSource
from octavo.models.encoder import Encoder, StageInput


class LoadedEncoder:
    """A `MediaEncoder` with an executor for each stage."""

    def __init__(self, encoder: Encoder, weights: WeightSource, stages: Mapping[str, Executor]) -> None:
        self._encoder, self._stages, self.cache_bytes = encoder, stages, encoder.cache_bytes
        self._arrays = {weight: weights.read(weight.name, weight.shape).to_float32() for weight in encoder.arrays}

    def encode(self, data: NDArray[Any]) -> Generator[None, None, Floats]:
        encoding = self._encoder.encode(data, self._arrays)
        try:
            given = next(encoding)
            while True:
                given = encoding.send((yield from self._run(given)))
        except StopIteration as done:
            return np.ascontiguousarray(done.value, np.float32)

    def close(self) -> None:
        for executor in self._stages.values():
            executor.close()

    def _run(self, given: StageInput) -> Generator[None, None, Floats]:
        executor, count = self._stages[given.stage], len(given.features)
        rows, blocks = np.arange(count, dtype=np.int32), -(-count // executor.capacity.block_size)
        batch = ForwardBatch(
            np.zeros(count, np.int32),
            np.zeros(1, np.int32),
            np.array([count], np.int32),
            *full_block_table_updates(np.arange(blocks, dtype=np.int32)[None]),
            logit_rows=rows,
            features=Features(rows, np.ascontiguousarray(given.features, np.float32)),
            position_ids=None if given.position_ids is None else np.ascontiguousarray(given.position_ids, np.int32),
        )
        if isinstance(executor, SupportsPausing):
            step = yield from executor.submit_in_parts(batch)
        else:
            step = executor.submit(batch)
        vectors = executor.sample(step, SamplingMetadata.greedy(rows)).result().vectors
        assert vectors is not None
        return vectors
