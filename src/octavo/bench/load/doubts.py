"""Notices when the figures say more about the client than about the server."""

import asyncio
from time import perf_counter, thread_time

import numpy as np

from octavo.bench.load.result import Result

_TICK = 0.02
_BUSY_SHARE = 0.8
_HARMLESS_MS = 5.0
_HARMLESS_SHARE = 0.1
_REMEDY = "run it on cores or a machine of its own, or share the load among several clients"


class Pulse:
    """How late the event loop wakes, which is how late it may notice a chunk."""

    def __init__(self) -> None:
        self._delays = [0.0]
        self._cpu = thread_time()

    async def keep_ticking(self) -> None:
        while True:
            due = perf_counter() + _TICK
            await asyncio.sleep(_TICK)
            self._delays.append(perf_counter() - due)

    def doubts(self, result: Result) -> list[str]:
        found = []
        if (share := (thread_time() - self._cpu) / result.duration) > _BUSY_SHARE and result.duration > 1:
            found.append(f"it kept {min(share, 1):.0%} of a core busy")
        sends = [record.sent - record.scheduled - record.queued for record in result.records if record.sent]
        if late := _noticeable(sends, result.percentile("ttft", 95)):
            found.append(f"it sent 5% of requests over {late:,.0f} ms late")
        if late := _noticeable(self._delays, result.percentile("itl", 95) or result.percentile("ttft", 95)):
            found.append(f"5% of the time it read over {late:,.0f} ms late")
        return [f"The client may be the bottleneck ({'; '.join(found)}): {_REMEDY}."] if found else []


def counting_doubts(result: Result) -> list[str]:
    found = []
    if held := _noticeable([record.queued for record in result.completed], result.percentile("ttft", 95)):
        found.append(
            f"--max-concurrency held 5% of requests back for over {held:,.0f} ms. That counts as latency here, "
            "though not in vLLM's client: raise the limit, or lower the rate."
        )
    if uncounted := sum(not record.counted_by_server for record in result.completed):
        found.append(f"The server gave no token counts for {uncounted:,} answers, so each chunk counts as one token.")
    elif short := sum(record.output_tokens < record.forced_tokens for record in result.completed):
        found.append(
            f"{short:,} answers were shorter than asked: the context is too small, or ignore_eos is not obeyed."
        )
    if result.interrupted:
        found.append("The run was interrupted: requests in flight count as failed, and the rest were never due.")
    return found


def _noticeable(seconds: list[float], figure_ms: float) -> float:
    """The 95th percentile of these delays in milliseconds, if it is enough to move the figure."""
    delay = 1000 * float(np.percentile(seconds or [0], 95))
    return delay if figure_ms and delay > max(_HARMLESS_MS, _HARMLESS_SHARE * figure_ms) else 0.0
