"""The periodic statistics line, and a watchdog for stuck steps."""

import logging
import math
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

from octavo.core.events import StepStats
from octavo.core.executor import DeviceInfo

logger = logging.getLogger(__name__)

_HIT_RATE_WINDOW = 1000  # the latest steps that looked up the prefix cache


class LoggingStatLogger:
    """Logs vLLM's statistics line, at most once per interval. Throughput is averaged over the busy time only.

    Engine steps drive it, not a timer, so an idle process stays asleep.
    """

    def __init__(self, device: DeviceInfo, interval: float = 10.0, model: str | None = None) -> None:
        self._prefix = f"{model}: " if model else ""
        self._device = "CPU" if device.kind == "cpu" else "GPU"
        self._interval = interval
        self._cache_lookups: deque[tuple[int, int]] = deque(maxlen=_HIT_RATE_WINDOW)  # tokens hit, tokens queried
        self._last_logged = -math.inf
        self._last_step_end: float | None = None  # None while the engine is idle
        self._reset()

    def __call__(self, stats: StepStats) -> None:
        self._busy_seconds += stats.ended - (stats.began if self._last_step_end is None else self._last_step_end)
        self._last_step_end = stats.ended if stats.running or stats.waiting else None
        self._prompt_tokens += stats.computed_tokens
        self._generated_tokens += stats.generated_tokens
        self._preemptions += stats.preemptions
        if stats.queried_tokens:
            self._cache_lookups.append((stats.cached_tokens, stats.queried_tokens))
        went_idle = self._last_step_end is None and stats.ended - self._last_logged >= self._interval
        if self._busy_seconds >= self._interval or (
            went_idle and self._busy_seconds > 0 and self._prompt_tokens + self._generated_tokens
        ):
            logger.info("%s%s", self._prefix, self._format(stats))
            self._last_logged = stats.ended
            self._reset()

    def _reset(self) -> None:
        self._busy_seconds = 0.0
        self._prompt_tokens = self._generated_tokens = self._preemptions = 0

    def _format(self, stats: StepStats) -> str:
        parts = [
            f"Engine 000: Avg prompt throughput: {self._prompt_tokens / self._busy_seconds:.1f} tokens/s",
            f"Avg generation throughput: {self._generated_tokens / self._busy_seconds:.1f} tokens/s",
            f"Running: {stats.running} reqs",
            f"Waiting: {stats.waiting} reqs",
        ]
        if self._preemptions:
            parts.append(f"Preemptions: {self._preemptions}")
        parts.append(f"{self._device} KV cache usage: {stats.kv_usage:.1%}")
        if self._cache_lookups:
            hits, queries = map(sum, zip(*self._cache_lookups, strict=True))
            parts.append(f"Prefix cache hit rate: {hits / queries:.1%}")
        parts.append(f"KV waste: {stats.kv_waste:.1%}")
        return ", ".join(parts)


class StepWatchdog:
    """Logs the stack of every thread when an engine step takes longer than `timeout` seconds.

    `step_start_time` returns the monotonic time at which the current step began, or None between steps. The watchdog's
    thread wakes once per timeout while the engine is busy, and never while it is idle.
    """

    def __init__(self, step_start_time: Callable[[], float | None], timeout: float) -> None:
        self._step_start_time, self._timeout = step_start_time, timeout
        self._wake, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="octavo-watchdog", daemon=True)
        self._thread.start()

    def notify_step_started(self) -> None:
        if not self._wake.is_set():
            self._wake.set()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        reported = None
        while not self._closed.is_set():
            self._wake.wait()
            self._wake.clear()
            while (began := self._step_start_time()) is not None and began != reported and not self._closed.is_set():
                if (age := time.monotonic() - began) < self._timeout:
                    self._closed.wait(self._timeout - age)
                else:
                    logger.error("A step has run for %.0f s without ending. Stack traces:\n%s", age, _stack_traces())
                    reported = began


def _stack_traces() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    )
