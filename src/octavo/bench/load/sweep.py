"""Raises the load until the server gains nothing, then looks for the highest rate that meets the targets."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace

from octavo.bench.load.connection import discover
from octavo.bench.load.prompts import PromptSource
from octavo.bench.load.records import Prompt
from octavo.bench.load.result import Result
from octavo.bench.load.run import run_load
from octavo.bench.load.stages import Stage, Sweep
from octavo.bench.load_settings import MOST_PROMPTS, Endpoint, LoadSettings, SweepSettings, Targets
from octavo.core.errors import OctavoError

_LEAST_GAIN = 1.1  # from twice the connections
_FIRST_RATE = 0.75  # of the highest throughput that met the targets
_CLOSE_ENOUGH = 0.9
_HEADROOM = 1.5  # of suggested targets over what one stream gets
_FEWEST_ALONE = 4
_ANSWERS_IN_A_STAGE = 3  # one after another; in less time, the requests in flight would never build up


async def run_sweep(
    endpoint: Endpoint,
    source: PromptSource,
    targets: Targets | None = None,
    settings: SweepSettings | None = None,
    *,
    on_stage: Callable[[Stage], object] | None = None,
    stop: asyncio.Event | None = None,
) -> Sweep:
    """Setting `stop` ends the sweep with the stages that are complete."""
    if not (endpoint.served_model_name or endpoint.model):
        endpoint = await discover(endpoint)
    sweep = Sweep(model=endpoint.model or endpoint.served_model_name or "", targets=targets or Targets())
    search = _Search(endpoint, source, settings or SweepSettings(), sweep, on_stage, stop)
    try:
        await search.raise_connections()
        await search.bisect_rates()
    except _Stopped:
        sweep.interrupted = True
        sweep.warnings.append("The sweep was interrupted, so the server may do more than it shows.")
    except _Unanswered:
        sweep.warnings.append("The server stopped answering, which ended the sweep: see its log, and sweep again.")
    sweep.warnings += source.warnings
    return sweep


class _Stopped(Exception):
    pass


class _Unanswered(Exception):
    pass


class _Search:
    def __init__(
        self,
        endpoint: Endpoint,
        source: PromptSource,
        settings: SweepSettings,
        sweep: Sweep,
        on_stage: Callable[[Stage], object] | None,
        stop: asyncio.Event | None,
    ) -> None:
        self._endpoint, self._source, self._settings, self._sweep = endpoint, source, settings, sweep
        self._on_stage, self._stop = on_stage, stop

    async def raise_connections(self) -> None:
        sweep, most = self._sweep, self._settings.max_concurrency
        prompts = self._source.take(2)
        warm_up = await self._run(LoadSettings(max_concurrency=1), prompts)
        if not warm_up.completed:
            raise OctavoError(
                f"the first requests failed ({next(iter(warm_up.errors))}): check the flags and the server"
            )
        # Only now can a hit not have come from an earlier stage.
        sweep.warnings += self._source.cache_doubts(warm_up.server.get("prefix_cache_hit_rate", 0), prompts)
        rate = warm_up.request_throughput  # expected of the next stage, to size it
        connections, best, idle_doublings = 1, 0.0, 0
        while True:
            # Whole rounds, since a last one that is part empty would understate the throughput.
            rounds = max(math.ceil(self._lasting(rate) / connections), 2 if connections > 1 else _FEWEST_ALONE)
            stage = await self._stage(LoadSettings(max_concurrency=connections), rounds * connections)
            if connections == 1 and not stage.failed and not stage.meets(sweep.targets):
                sweep.suggested_targets = _reachable(stage, sweep.targets)
            # One flat step may be noise, or a kernel that is slow for few rows.
            idle_doublings = 0 if stage.request_throughput >= _LEAST_GAIN * best else idle_doublings + 1
            if stage.failed or idle_doublings == 2 or (idle_doublings and not stage.meets(sweep.judged_by)):
                return
            if connections == most:
                if not idle_doublings:
                    sweep.warnings.append(
                        f"Throughput was still rising at {most} connections: raise --max-concurrency."
                    )
                return
            rate = best = max(best, stage.request_throughput)
            connections = min(2 * connections, most)

    async def bisect_rates(self) -> None:
        """No rate above the highest throughput can be kept up, however well a short run at it goes."""
        sweep = self._sweep
        if not sweep.peak:
            return
        low, high = 0.0, sweep.peak.request_throughput
        kept = [stage.request_throughput for stage in sweep.stages if stage.meets(sweep.judged_by)]
        rate = _FIRST_RATE * max(kept, default=high)
        for _ in range(self._settings.rate_steps):
            overlapping = rate * _ANSWERS_IN_A_STAGE * sweep.stages[0].e2el_ms / 1000
            fewest = math.ceil(max(self._settings.stage_requests, overlapping) / self._source.settings.turns)
            stage = await self._stage(LoadSettings(request_rate=rate), max(self._lasting(rate), fewest))
            low, high = (rate, high) if stage.meets(sweep.judged_by) else (low, rate)
            if low >= _CLOSE_ENOUGH * high:
                return
            rate = (low + high) / 2
        if sweep.suggested_targets and not sweep.best and not stage.failed:  # suggest only what a rate has met
            sweep.suggested_targets = _reachable(stage, sweep.suggested_targets)

    def _lasting(self, rate: float) -> int:
        """The prompts that fill a stage."""
        return min(math.ceil(rate * self._settings.stage_seconds / self._source.settings.turns), MOST_PROMPTS)

    async def _stage(self, load: LoadSettings, count: int) -> Stage:
        result = await self._run(load, self._source.take(count))
        stage = Stage.of(result, load, self._sweep.targets.percentile)
        self._sweep.stages.append(stage)
        self._sweep.warnings += [f"At {stage.load}: {warning}" for warning in result.warnings]
        if self._on_stage:
            self._on_stage(stage)
        if not (result.completed or any(record.status for record in result.records)):
            raise _Unanswered
        return stage

    async def _run(self, load: LoadSettings, prompts: list[Prompt]) -> Result:
        result = await run_load(self._endpoint, prompts, load, seed=self._source.settings.seed, stop=self._stop)
        if result.interrupted:
            raise _Stopped
        return result


def _reachable(stage: Stage, targets: Targets) -> Targets:
    def eased(target: float, found: float) -> float:
        """With headroom, and rounded up to a figure such as 150, 200 or 250."""
        if found <= target:
            return target
        unit = 10 ** math.floor(math.log10(found * _HEADROOM)) / 2
        return float(f"{math.ceil(found * _HEADROOM / unit) * unit:.2g}")

    return replace(targets, ttft_ms=eased(targets.ttft_ms, stage.ttft_ms), itl_ms=eased(targets.itl_ms, stage.itl_ms))
