"""The part of the report about sweeps."""

from collections.abc import Sequence

from octavo.bench.load.stages import Stage, Sweep
from octavo.bench.load.tables import stage_cells, stage_header
from octavo.bench.report.charts import Chart, chart, number
from octavo.bench.report.section import Card, Cell, Section, Table, readable_date


def sweep_section(sweeps: Sequence[Sweep]) -> Section:
    def against(load: str, title: str, unit: str, figure: str) -> Chart | None:
        def point(stage: Stage) -> tuple[float, float]:
            return getattr(stage, load), getattr(stage, figure)

        by_rate, is_latency = load == "request_rate", figure.endswith("_ms")
        lines = [sorted(point(stage) for stage in sweep.stages if getattr(stage, load)) for sweep in sweeps]
        found = [sweep.best if by_rate else sweep.knee for sweep in sweeps]
        marks = [(index, *point(stage), "best" if by_rate else "knee") for index, stage in enumerate(found) if stage]
        rules = sorted({getattr(sweep.judged_by, figure) for sweep in sweeps if hasattr(sweep.targets, figure)})
        x_title = "requests a second" if by_rate else "connections"
        options = {"dots": True, "doubling": not by_rate, "may_be_log": is_latency}
        return chart(title, unit, x_title, lines, rules=rules, marks=marks, **options)

    unit = " and ".join(sorted({f"p{sweep.targets.percentile:g}" for sweep in sweeps})) + " ms"
    latencies = [("First token", unit, "ttft_ms"), ("Gap between tokens", unit, "itl_ms")]
    output = ("Output tokens", "a second", "output_throughput")
    charts = {
        "As connections double": [against("connections", *each) for each in (output, *latencies)],
        "Under Poisson arrivals": [against("request_rate", *each) for each in (output, *latencies)],
    }
    return Section("Sweep", list(map(_card, sweeps)), charts, list(map(_table, sweeps)))


def _card(sweep: Sweep) -> Card:
    figures = [("requests/s within the targets", Cell(number(sweep.max_rate)) if sweep.max_rate else Cell("none"))]
    if sweep.knee:
        figures.append(("connections at the knee", Cell(f"{sweep.knee.connections}")))
    if sweep.peak:
        figures.append(("output tokens/s at most", Cell(f"{sweep.peak.output_throughput:,.0f}")))
    first = sweep.stages[0]
    lengths = f"{first.mean_input_tokens:,.0f} tokens in, {first.mean_output_tokens:,.0f} out"
    about = " · ".join([sweep.model, lengths, readable_date(sweep.date)])
    return Card(sweep.label or "", about, figures, sweep.verdict(), sweep.warnings)


def _table(sweep: Sweep) -> Table:
    rows = []
    for stage in sorted(sweep.stages, key=lambda stage: (stage.request_rate or 0, stage.connections)):
        *cells, outcome = stage_cells(stage, sweep.targets, sweep.suggested_targets)
        rows.append([*map(Cell, cells), Cell(outcome, tone="good" if stage.meets(sweep.judged_by) else "bad")])
    return Table(f"Stages of {sweep.label}", stage_header(sweep.targets), rows)
