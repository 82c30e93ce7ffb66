"""Finds when each token was spoken, by dynamic time warping (DTW) on Whisper's cross-attention."""

import numpy as np

from octavo.core.batch import Floats, Ints

_MEDIAN_WIDTH = 7


def align(queries: Floats, keys: Floats, head_size: int, positions: int) -> Ints:
    """For each query, the first of the audio's `positions` that belongs to it. Both have a run of columns per head."""
    total = np.zeros((len(queries), positions), np.float32)
    for start in range(0, keys.shape[1], head_size):
        head = np.s_[:, start : start + head_size]
        scores = queries[head] @ keys[head].T * np.float32(head_size**-0.5)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        weights = weights[:, :positions] / weights.sum(1, keepdims=True)
        total += _median_filter((weights - weights.mean(0)) / np.maximum(weights.std(0), np.float32(1e-20)))
    return _warp(-total)


def _median_filter(values: Floats) -> Floats:
    """Along each row. Half a bubble sort of shifted copies is several times faster than `np.median`."""
    half, length = _MEDIAN_WIDTH // 2, values.shape[1]
    padded = np.pad(values, ((0, 0), (half, half)), "reflect")
    shifted = [padded[:, offset : offset + length] for offset in range(_MEDIAN_WIDTH)]
    for end in reversed(range(half, _MEDIAN_WIDTH)):
        for at in range(end):
            shifted[at : at + 2] = np.minimum(*shifted[at : at + 2]), np.maximum(*shifted[at : at + 2])
    return shifted[half]


def _warp(costs: Floats) -> Ints:
    """Where the cheapest path from the first corner to the last enters each row. It steps right, down or both."""
    rows, columns = costs.shape
    best = np.full((rows + 1, columns + 1), np.inf)
    best[0, 0] = 0
    for row, own in enumerate(costs):
        sums = own.cumsum(dtype=np.float64)  # a path enters the row at some column, and pays for all from there on
        from_above = np.minimum(best[row, :-1], best[row, 1:])
        best[row + 1, 1:] = sums + np.minimum.accumulate(from_above - (sums - own))
    entries, row, column = np.zeros(rows, np.int32), rows, columns
    while row:
        entries[row - 1] = column - 1
        row, column = min((row - 1, column - 1), (row - 1, column), (row, column - 1), key=best.__getitem__)
    return entries
