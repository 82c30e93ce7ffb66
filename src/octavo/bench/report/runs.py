"""The part of the report about runs of `bench serve`, ours or vLLM's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from octavo.bench.load.document import CURVE_PERCENTS
from octavo.bench.load.tables import CLIENT, LATENCIES, SERVER, Figure, failure_lines, statistics_of
from octavo.bench.report.charts import Chart, chart
from octavo.bench.report.section import Card, Cell, Section, Table, readable_date
from octavo.core.errors import StartupError

_NOISE = 0.03  # a smaller change is given no colour


@dataclass(frozen=True, kw_only=True)
class Run:
    completed: int
    duration: float
    label: str | None = None
    date: str = ""
    model_id: str = ""
    request_rate: float | str = "inf"
    max_concurrency: int | None = None
    burst_size: int = 1
    ramp_up_start_rps: float | None = None
    ramp_up_end_rps: float | None = None
    failures: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    server: dict[str, float] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)
    timeline: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_json(cls, document: dict[str, Any], path: str) -> "Run":
        try:
            run = msgspec.convert(document, cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"{path} is not a result of `bench serve` or `bench sweep` ({error})") from None
        numbers = {key: value for key, value in document.items() if type(value) in (int, float)}
        return replace(run, figures=numbers | run.server)

    @property
    def load(self) -> str:
        parts = []
        if self.ramp_up_end_rps:
            parts.append(f"a ramp from {self.ramp_up_start_rps or 0:g} to {self.ramp_up_end_rps:g} requests/s")
        elif isinstance(self.request_rate, float):
            parts.append(f"{self.request_rate:g} requests/s")
        if self.burst_size > 1:
            parts.append(f"bursts of {self.burst_size}")
        if self.max_concurrency:
            parts.append(f"{self.max_concurrency} connection{'s' * (self.max_concurrency != 1)}")
        return ", ".join(parts) or "all at once"


def run_section(runs: Sequence[Run]) -> Section:
    def over_time(title: str, unit: str, series: str, scale: float = 1) -> Chart | None:
        lines = [[(x, scale * y) for x, y in run.timeline.get(series, ())] for run in runs]
        return chart(title, unit, "seconds", lines)

    def spread(metric: str) -> Chart | None:
        lines = [list(zip(CURVE_PERCENTS, run.curves.get(metric, ()), strict=False)) for run in runs]
        return chart(LATENCIES[metric], "ms", "percentile", lines)

    def table(title: str, figures: Sequence[Figure]) -> Table:
        known = [figure for figure in figures if any(figure.key in run.figures for run in runs)]
        rows = [[Cell(figure.name), *(_cell(figure, run, runs[0]) for run in runs)] for figure in known]
        return Table(title, ["", *(run.label or "" for run in runs)], rows)

    statistics = statistics_of([run.figures for run in runs])
    latencies = [
        Figure(f"{statistic}_{metric}_ms", f"{name}, {statistic}", ",.1f", -1)
        for metric, name in LATENCIES.items()
        for statistic in statistics
    ]
    charts = {
        "Over the run": [
            over_time("Output tokens", "a second", "output_tokens"),
            over_time("Requests in flight", "mean", "in_flight"),
            over_time("First token", "p95 ms, by when the request was due", "p95_ttft_ms"),
            over_time("Gap between tokens", "p95 ms", "p95_itl_ms"),
            over_time("Requests due", "a second", "requests_due"),
            over_time("Failures", "a second", "failures"),
        ],
        "Latency by percentile": list(map(spread, LATENCIES)),
        "Inside the server": [
            over_time("Running", "requests", "server_running"),
            over_time("Waiting", "requests", "server_waiting"),
            over_time("KV usage", "% of the pool", "server_kv", 100),
        ],
    }
    tables = [table("Throughput", CLIENT), table("From the server's metrics", SERVER), table("Latency, ms", latencies)]
    return Section("Load test", [_card(run, runs[0], statistics) for run in runs], charts, tables)


def _card(run: Run, baseline: Run, statistics: Sequence[str]) -> Card:
    tail = "p95" if "p95_ttft_ms" in run.figures else statistics[-1]
    headline = (
        Figure("output_throughput", "output tokens/s", ",.0f", 1),
        Figure("request_throughput", "requests/s", ",.2f", 1),
        Figure(f"{tail}_ttft_ms", f"first token {tail}, ms", ",.0f", -1),
        Figure(f"{tail}_itl_ms", f"gap {tail}, ms", ",.1f", -1),
    )
    figures = [(figure.name, _cell(figure, run, baseline)) for figure in headline if figure.key in run.figures]
    failed = int(run.figures.get("failed", 0))
    figures.append((f"failed of {run.completed + failed:,}", Cell(f"{failed:,}", tone="bad" if failed else "")))
    about = " · ".join(filter(None, [run.model_id, run.load, readable_date(run.date)]))
    return Card(run.label or "", about, figures, [], failure_lines(run.failures) + run.warnings)


def _cell(figure: Figure, run: Run, baseline: Run) -> Cell:
    value, base = run.figures.get(figure.key), baseline.figures.get(figure.key)
    if run is baseline or not figure.better or not value or not base:
        return Cell(figure.show(run.figures))
    change = value / base - 1
    tone = "" if abs(change) < _NOISE else "good" if change * figure.better > 0 else "bad"
    return Cell(figure.show(run.figures), f"{value / base:.1f}×" if change >= 1 else f"{round(100 * change):+d}%", tone)
