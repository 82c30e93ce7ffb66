"""The dashboard's routes: the page, its static files, and the JSON report, which has no prompts, outputs or keys."""

import heapq
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from octavo import __version__
from octavo.admission.controller import AdmissionController
from octavo.admission.errors import REJECTION_REASONS
from octavo.admission.rate_limiter import TenantUsage
from octavo.protocols.base import JSON, HttpEndpoint
from octavo.protocols.errors import EXPECTED_ERRORS, HttpError
from octavo.server.auth import caller_of, visible_tenants
from octavo.server.base import BaseServer
from octavo.server.dashboard.diagnosis import ServerCondition, diagnose
from octavo.server.dashboard.engines import EngineSource, target_ttft
from octavo.server.dashboard.readings import BATCH_BUCKETS, PHASES, SHORTAGES
from octavo.server.dashboard.sampler import OUTCOMES, TICK_SECONDS, DashboardSampler, HistoryTable, Series
from octavo.server.usage_report import usage_report

VERSION = 1  # of the report

_MIN_WINDOW, _MAX_WINDOW = 10, 3600  # seconds
_MAX_POINTS = 150
_MAX_TENANTS = 50
_SMOOTHING_TICKS = 10 // TICK_SECONDS
_DIAGNOSIS_TICKS = 30 // TICK_SECONDS
_MEDIA_TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml", "html": "text/html"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


def dashboard_endpoints(engines: EngineSource, sampler: DashboardSampler) -> list[HttpEndpoint]:
    async def data(server: BaseServer, request: Request) -> Response:
        text = request.query_params.get("window", "300")
        if not (text.isascii() and text.isdigit() and len(text) < 9 and _MIN_WINDOW <= int(text) <= _MAX_WINDOW):
            raise HttpError(400, f"window must be from {_MIN_WINDOW} to {_MAX_WINDOW} seconds", "window")
        report = build_report(server, engines, sampler, int(text), visible_tenants(request.scope))
        report["may_chat"] = (caller := caller_of(request.scope)) is None or caller.role != "metrics"
        return Response(msgspec.json.encode(report), 200, _HEADERS, JSON)

    any_file = dict.fromkeys(_MEDIA_TYPES.values(), str)
    return [
        HttpEndpoint(
            path="/dashboard", summary="The live dashboard", response_types={"text/html": str}, handle=_static_file
        ),
        HttpEndpoint(
            path="/dashboard/static/{name}", summary="A static file", response_types=any_file, handle=_static_file
        ),
        HttpEndpoint(path="/dashboard/data", summary="The dashboard's data; its format may change", handle=data),
        HttpEndpoint(path="/dashboard/usage", summary="/admin/usage, of the visible tenants", handle=usage_report),
    ]


async def _static_file(server: BaseServer, request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if name not in _static_files():
        raise HttpError(404, "the dashboard has no such file: open /dashboard")
    return Response(_static_files()[name], 200, _HEADERS, _MEDIA_TYPES[name.rpartition(".")[2]])


@cache
def _static_files() -> dict[str, bytes]:
    folder = files("octavo.server.dashboard") / "static"
    return {each.name: each.read_bytes() for each in folder.iterdir() if each.name.rpartition(".")[2] in _MEDIA_TYPES}


def build_report(
    server: BaseServer, engines: EngineSource, sampler: DashboardSampler, window: int, is_visible: Callable[[str], bool]
) -> dict[str, Any]:
    """Covers the last `window` seconds. `is_visible` selects the tenants that the caller may see."""
    last_tick, history = sampler.view(), sampler.history
    step = math.ceil(window / (TICK_SECONDS * _MAX_POINTS))  # ticks per point
    points = math.ceil(window / (TICK_SECONDS * step))
    end = last_tick - (last_tick + 1) % step  # aligned to a step, so that old points do not change between polls
    exact, smoothed = (history.table(end, points, step, span) for span in (step, max(step, _SMOOTHING_TICKS)))
    recent = history.table(last_tick, 1, 1, _SMOOTHING_TICKS)
    condition = _condition(server, engines, sampler, history.table(last_tick, 1, 1, _DIAGNOSIS_TICKS), recent)
    return {
        "version": VERSION,
        "octavo": __version__,
        "kind": "server" if engines.is_local else "gateway",
        "verdict": diagnose(condition)._asdict(),
        "targets": {"first_token": target_ttft(server.admission), "gap": sampler.target_itl},
        "end": time.time() - time.monotonic() + (end + 1) * TICK_SECONDS,
        "step": step * TICK_SECONDS,
        "series": {name: _to_list(values) for name, values in (_rates(smoothed) | _counts_and_gauges(exact)).items()},
        "batches": [_to_list(exact[name]) for name in BATCH_BUCKETS],
        "rejections": {reason: _to_list(counts) for reason, counts in _rejections(exact).items() if counts.any()},
        "now": {name: _to_list(values)[0] for name, values in _rates(recent).items()} | sampler.gauges,
        "engines": [row | sampler.by_engine.get(row["name"], {}) for row in engines.rows()],
        "cache_misses": [miss for miss in reversed(server.cache_misses.misses) if is_visible(miss.tenant)],
        **_busiest_tenants(server.admission, is_visible),
    }


def _rates(table: HistoryTable) -> dict[str, Series]:
    """Rates, means and percentiles, which need smoothing."""
    return {
        **{f"first_token_p{percent}": table.quantile("ttft", percent / 100) for percent in (50, 95)},
        **{f"gap_p{percent}": table.quantile("itl", percent / 100) for percent in (50, 95)},
        **{name: table.rate(name) for name in ("input", "output", *OUTCOMES)},
        **{phase: table.ratio(phase, "timed_requests") for phase in PHASES},
        "total": table.rate("input", "output"),
        "hit_rate": table.ratio("cache_hits", "cache_queries"),
    }


def _counts_and_gauges(table: HistoryTable) -> dict[str, Series]:
    series = {name: table[name] for name in ("preemptions", "evictions", "out_of_memory")}
    for gauge in ("running", "waiting", "kv", "waste", "utilization"):  # these are 0 while the sampler sleeps
        is_reported = table[f"{gauge} ticks"].any() or gauge in ("running", "waiting")
        series[gauge] = table.rate(gauge) * TICK_SECONDS * (1 if is_reported else np.nan)
    memory = table.ratio("memory", "memory ticks")
    last_known = np.maximum.accumulate(np.where(np.isnan(memory), 0, np.arange(len(memory))))
    series["memory"] = memory[last_known]  # memory stays in use while the sampler sleeps
    return series


def _rejections(table: HistoryTable) -> dict[str, Series]:
    """Every request that was turned away, whether for a limit or for its own fault."""
    invalid = {"too_long": table["too_long"], "invalid": (table["invalid"] - table["too_long"]).round(3)}
    return {reason: table[reason] for reason in REJECTION_REASONS} | invalid


def _to_list(series: Series) -> list[float]:
    """NaN becomes null in JSON."""
    values: list[float] = series.round(5).tolist()
    return values


def _condition(
    server: BaseServer, engines: EngineSource, sampler: DashboardSampler, table: HistoryTable, recent: HistoryTable
) -> ServerCondition:
    """Both tables have one row. `recent` covers the shorter period, whose latencies the page shows."""

    def scalar(series: Series) -> float:
        return float(series[0])

    def ratio(numerator: str, denominator: str) -> float:
        return scalar(np.nan_to_num(table.ratio(numerator, denominator)))

    def mean(gauge: str) -> float:
        return ratio(gauge, f"{gauge} ticks")

    def latency(name: str, q: float) -> float:
        """The tiles show the shorter period, and must not be red under a green line."""
        return scalar(np.fmax(table.quantile(name, q), recent.quantile(name, q)))

    try:
        server.check_ready()
        unready_reason = None
    except EXPECTED_ERRORS as error:
        unready_reason = str(error)
    states = [row["state"] for row in engines.rows()]
    admission, now = server.admission, time.monotonic()
    interactive = (ctx for ctx in admission.in_flight if not ctx.background)  # a batch's lines are meant to wait
    waits = (now - ctx.arrival for ctx in interactive if ctx.first_token is None and ctx.ended is None)
    steps, single_steps = scalar(table.total(*BATCH_BUCKETS)), scalar(table[BATCH_BUCKETS[0]])
    # A burst of few and slow steps is judged by itself, and not with the many quick ones before it.
    slowest = recent if scalar(recent.quantile("itl", 0.5)) >= scalar(table.quantile("itl", 0.5)) else table
    slow_steps = scalar(slowest.total(*BATCH_BUCKETS))
    return ServerCondition(
        has_upstreams=engines.has_upstreams,
        unready_reason=unready_reason,
        replicas=len(states),
        replicas_down=states.count("down"),
        stalled_seconds=sampler.stalled_seconds,
        usage_error=admission.usage_record.write_error,
        tenants_file_invalid=admission.tenants.reload_error is not None,
        redis_down=admission.rate_limiter.shared is False,
        in_flight=len(admission.in_flight),
        longest_wait=next(waits, 0),  # requests are kept in the order of their arrival
        p95_ttft=latency("ttft", 0.95),
        p95_itl=latency("itl", 0.95),
        median_itl=latency("itl", 0.5),
        target_ttft=target_ttft(admission),
        target_itl=sampler.target_itl,
        running=mean("running"),
        waiting=mean("waiting"),
        pool_waiting=mean("pool_waiting"),
        loading=mean("loading"),
        kv_usage=mean("kv"),
        finished=scalar(table["finished"]),
        failed=scalar(table["failed"]),
        invalid=scalar(table["invalid"]),
        too_long=scalar(table["too_long"]),
        abandoned=scalar(table["abandoned"]),
        truncated=scalar(table["truncated"]),
        preemptions=scalar(table["preemptions"]),
        out_of_memory=scalar(table["out_of_memory"]),
        prefill_tokens=scalar(table["input"] - table["cache_hits"]),
        single_sequence=scalar(slowest[BATCH_BUCKETS[0]]) > slow_steps / 2 if slow_steps else mean("running") < 2,
        batched=single_steps < steps if steps else mean("running") > 1,
        mostly_queued=scalar(table["queue"]) > scalar(table["prefill"]),
        prefix_caching=bool(scalar(table["cache_queries"]) or not scalar(table["input"])),
        blocked_on={shortage: ratio(f"blocked_on {shortage}", "busy") for shortage in SHORTAGES},
        rejections={reason: scalar(table[reason]) for reason in REJECTION_REASONS},
    )


def _busiest_tenants(admission: AdmissionController, is_visible: Callable[[str], bool]) -> dict[str, Any]:
    """Tenants with requests in flight come first, and then those with the most tokens since startup."""
    in_flight = Counter(ctx.tenant.name for ctx in admission.in_flight)
    all_usage = dict.fromkeys(in_flight, TenantUsage()) | admission.usage
    usage = {name: each for name, each in all_usage.items() if is_visible(name)}
    busiest = heapq.nlargest(
        _MAX_TENANTS,
        usage,
        key=lambda name: (name in in_flight, usage[name].prompt_tokens + usage[name].completion_tokens),
    )
    rows = [{"name": name, "open": in_flight[name], **asdict(usage[name])} for name in busiest]
    return {"tenants": rows, "tenant_count": len(usage)}
