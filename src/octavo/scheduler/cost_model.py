"""Predicts how long a step takes (`CostModel`), and turns an ITL target into a token budget (`StepBudget`).

The model is fitted to measured steps. It is a sum of terms with non-negative weights, so more work never looks
cheaper:

- a constant;
- a convex piecewise-linear function of the rows (tokens), which is flat while the step is memory-bound and steep
  past the knee where it becomes compute-bound;
- the logit rows, the query-key pairs and the keys read;
- a charge for having any span of several tokens, which can take a slower kernel.
"""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.config.settings import EngineSettings
from octavo.core.executor import Capacity
from octavo.core.sequence import Sequence

_KNOTS = (0, 2, 4, 8, 16, 32, 64, 128, 256, 512)  # row counts at which the slope may rise
_LONG_CONTEXT = 256
_SAMPLES_PER_SHAPE = 5
_REFIT_SECONDS = 0.1  # of measured steps, which keeps fitting a negligible share of the time
_RECENT_STEPS = 15
_HALF_LIFE_SECONDS = 10.0
_MIN_WEIGHT = 0.1  # an old measurement is still the best guide to a shape that has not run since
_MIN_STEP_SECONDS = 1e-6


class StepLoad(NamedTuple):
    """The amount of work in a step. A row is one token."""

    spans: int = 0
    rows: int = 0
    logit_rows: int = 0
    pairs: int = 0  # query-key pairs in attention
    keys: int = 0  # cached keys that attention reads

    @staticmethod
    def decoding(rows: int, keys: int) -> "StepLoad":
        return StepLoad(rows, rows, rows, keys, keys)

    def with_span(self, start: int, length: int, logit_rows: int) -> "StepLoad":
        spans, rows, logits, pairs, keys = self
        pairs += length * start + length * (length + 1) // 2
        return StepLoad(spans + 1, rows + length, logits + logit_rows, pairs, keys + start + length)

    def scaled(self, factor: float) -> "StepLoad":
        return StepLoad._make([round(term * factor) for term in self])

    def with_drafts(self, count: int, position: int) -> "StepLoad":
        spans, rows, logits, pairs, keys = self
        return StepLoad(spans, rows + count, logits + count, pairs + count * position, keys + count)


class _Sample(NamedTuple):
    seconds: float
    load: StepLoad
    when: float  # in seconds of measured steps


class CostModel:
    def __init__(self, measurements: Iterable[tuple[StepLoad, float]]) -> None:
        # Samples are bucketed by shape, so that many similar steps cannot push out the samples of other shapes.
        self._samples: dict[tuple[int, int, int, bool], deque[_Sample]] = {}
        self._recent: deque[_Sample] = deque(maxlen=_RECENT_STEPS)
        self._measured = 0.0
        for load, seconds in measurements:
            self._record(load, seconds)
        self._fit()

    def seconds(self, load: StepLoad) -> float:
        spans, rows, logit_rows, pairs, keys = load
        intercept, slope = self._lines[bisect_right(_KNOTS, rows) - 1]
        per_logit_row, per_pair, per_key, ragged = self._weights
        rest = per_logit_row * logit_rows + per_pair * pairs + per_key * keys + ragged * (rows > spans)
        return max(intercept + slope * rows + rest, _MIN_STEP_SECONDS)

    def longest_span(self, load: StepLoad, start: int, maximum: int, scored: bool, budget: float) -> int:
        """How many tokens from `start`, up to `maximum`, can join `load` within `budget` seconds."""

        def seconds(length: int) -> float:
            return self.seconds(load.with_span(start, length, length if scored else 1))

        return maximum if seconds(maximum) <= budget else bisect_right(range(1, maximum), budget, key=seconds)

    def observe(self, load: StepLoad, seconds: float) -> None:
        self._record(load, seconds)
        if self._measured - self._fitted >= _REFIT_SECONDS:
            self._fit()

    def _record(self, load: StepLoad, seconds: float) -> None:
        seconds = max(seconds, _MIN_STEP_SECONDS)
        self._measured += seconds
        spans, rows, logit_rows, pairs, _ = load
        shape = (
            rows.bit_length(),
            logit_rows.bit_length() // 2,
            (pairs // rows // _LONG_CONTEXT).bit_length(),
            rows > spans,
        )
        if shape not in self._samples:
            self._samples[shape] = deque(maxlen=_SAMPLES_PER_SHAPE)
        self._recent.append(_Sample(seconds, load, self._measured))
        self._samples[shape].append(self._recent[-1])

    def _fit(self) -> None:
        # Use each shape's median sample, which ignores an occasional stall.
        groups = self._samples.values()
        medians = [sorted(group)[(len(group) - 1) // 2] for group in groups]
        spans, rows, logit_rows, pairs, keys = np.array([sample.load for sample in medians], float).T
        # In short sequences attention is collinear with the rows, so leave it out until a long one has been measured.
        pairs, keys = (term * (term >= _LONG_CONTEXT * rows).any() for term in (pairs, keys))
        hinges = np.maximum(rows[:, None] - _KNOTS, 0)
        terms = np.column_stack([np.ones_like(rows), hinges, logit_rows, pairs, keys, rows > spans])
        ages = self._measured - np.array([group[-1].when for group in groups])
        confidence = np.maximum(0.5 ** (ages / _HALF_LIFE_SECONDS), _MIN_WEIGHT) * [len(group) for group in groups]
        # Fit relative errors, so that a shape whose only sample was a stall has little influence.
        relative = terms / np.array([sample.seconds for sample in medians])[:, None]
        weights = _solve_non_negative(relative * np.sqrt(confidence)[:, None], np.sqrt(confidence))
        self._set_weights(weights)
        # Load from other processes slows all shapes, including those that have not run lately, so rescale them all.
        self._set_weights(weights * median_low(sample.seconds / self.seconds(sample.load) for sample in self._recent))
        self._fitted = self._measured

    def _set_weights(self, fitted: NDArray[np.float64]) -> None:
        intercept, *weights = fitted.tolist()
        self._lines, slope = [], 0.0
        for knot, rise in zip(_KNOTS, weights, strict=False):
            intercept, slope = intercept - rise * knot, slope + rise
            self._lines.append((intercept, slope))
        self._weights = weights[len(_KNOTS) :]


def _solve_non_negative(terms: NDArray[np.float64], targets: NDArray[np.float64]) -> NDArray[np.float64]:
    """Least squares with no negative weight, by block pivoting."""
    scale = np.maximum(np.linalg.norm(terms, axis=0), 1e-30)
    terms = terms / scale
    gram = terms.T @ terms + 1e-4 * np.eye(len(scale))  # the ridge shares weight between terms that move together
    moments = terms.T @ targets
    free = moments > 0
    for attempt in range(100):
        weights = np.linalg.solve(np.where(np.outer(free, free), gram, np.eye(len(scale))), moments * free)
        wrong = np.flatnonzero(np.where(free, weights, gram @ weights - moments) < -1e-9)
        if not len(wrong):
            break
        free[wrong if attempt < 4 else wrong[-1]] ^= True  # one at a time is slower, but cannot cycle
    result: NDArray[np.float64] = np.maximum(weights, 0) / scale
    return result


# Step times vary, so the default is well under the 50 ms ITL target of the dashboard and the benchmarks.
_DEFAULT_TARGET_SECONDS = 0.035
_DEFAULT_TARGET_STEPS = 3.0  # in decode-only steps
_MIN_TARGET_STEPS = 1.2  # so that prefill makes progress even if decode alone misses the target
_HOST_SECONDS = 0.0003  # host time for each step, which the cost model does not measure


class StepBudget:
    def __init__(self, capacity: Capacity, settings: EngineSettings, cost: CostModel) -> None:
        self.capacity, self.cost = capacity, cost
        self._target_ms = settings.target_itl_ms
        self._chunked_prefill = settings.enable_chunked_prefill and not capacity.whole_prompts
        # A pipeline's steps share the limit on prefill, so that one long prompt keeps all stages busy.
        self._max_rows = -(-capacity.rows // capacity.stages) if self._chunked_prefill else capacity.rows

    def budget(self, decodes: StepLoad) -> float:
        """The seconds that a step may take, given the load of the sequences that are waiting for a token."""
        if not decodes.rows:
            return math.inf
        seconds = self.cost.seconds(decodes)
        if self._target_ms is None:
            return max(_DEFAULT_TARGET_SECONDS, _DEFAULT_TARGET_STEPS * seconds)
        return max(self._target_ms / 1000, _MIN_TARGET_STEPS * seconds)

    def max_chunk(self, decoding: StepLoad, start: int) -> int:
        """The token budget for prefill from about position `start`, in a step with this decode load."""
        maximum = max(self._max_rows - decoding.rows, 1)
        if not self._chunked_prefill:
            return maximum
        return max(self.cost.longest_span(decoding, start, maximum, False, self.budget(decoding)), 1)

    def smallest_efficient(self, maximum: int, load_of: Callable[[int], StepLoad], max_overhead: float) -> int:
        """The smallest size up to `maximum` whose time per row is at most `max_overhead` times that of `maximum`."""
        full, seconds = load_of(maximum).rows, self.cost.seconds

        def efficient(count: int) -> bool:
            load = load_of(count)
            steps = full / load.rows
            return steps * (seconds(load) + _HOST_SECONDS) <= max_overhead * (
                seconds(load.scaled(steps)) + _HOST_SECONDS
            )

        return 1 + bisect_left(range(1, maximum), True, key=efficient)

    def max_length(self, sequence: Sequence, load: StepLoad) -> int:
        """The longest chunk that the executor has room for, whatever it costs."""
        rows = self.capacity.rows - load.rows
        return min(rows, self.capacity.logit_rows - load.logit_rows) if sequence.scoring else rows

    def prefill_length(self, sequence: Sequence, start: int, load: StepLoad, budget: float, first: bool) -> int:
        """The size of a sequence's next prefill chunk. The first prefill of a step runs even if it is over budget."""
        rows, logit_rows = self._max_rows - load.rows, self.capacity.logit_rows - load.logit_rows
        wanted = len(sequence.tokens) - start
        if sequence.scoring:
            wanted = min(wanted, logit_rows)
        if rows <= 0 or not logit_rows:
            return 0
        if first:
            budget = max(budget, _MIN_TARGET_STEPS * self.cost.seconds(load.with_span(start, 2, 1)))
        affordable = self.cost.longest_span(load, start, min(wanted, rows), sequence.scoring, budget)
        if self._chunked_prefill:
            return max(affordable, 1) if first else affordable
        return wanted if wanted <= (rows if first else affordable) else 0
