"""A run as JSON: vLLM's keys, and beside them what the server said and what the charts need."""

import math
import os
from collections import defaultdict
from datetime import datetime
from typing import Any

import numpy as np

from octavo.bench.load.files import RUN_FORMAT, stamp
from octavo.bench.load.result import Result
from octavo.bench.load_settings import Endpoint, LoadSettings
from octavo.bench.result_settings import ReportSettings

CURVE_PERCENTS = (*range(0, 100, 2), 99, 100)
_FEWEST_POINTS, _MOST_POINTS = 24, 80
_FEWEST_IN_A_POINT = 5  # requests, on average


def run_document(
    result: Result, endpoint: Endpoint, load: LoadSettings, report: ReportSettings, *, label: str | None, chat: bool
) -> dict[str, Any]:
    plain = "vllm" if endpoint.backend == "vllm" else "openai"
    backend = "openai-chat" if chat else plain  # the route that was used, since --endpoint may overrule --backend
    records = result.records
    document = stamp(RUN_FORMAT) | {
        "date": f"{datetime.now():%Y%m%d-%H%M%S}",
        "endpoint_type": backend,
        "backend": backend,
        "label": label,
        "model_id": endpoint.model,
        "tokenizer_id": endpoint.tokenizer or endpoint.model,
        "num_prompts": load.num_prompts,
        "request_rate": load.request_rate or "inf",
        "burstiness": load.burstiness or "inf",
        "burst_size": load.burst_size,
        "max_concurrency": load.max_concurrency,
        **result.summary(report.percentiles, report.metrics),
        "request_goodput": result.goodput(report.limits) if report.limits else None,
        "rtfx": 0.0,
        "latencies": [record.e2el if record.ok else 0.0 for record in records],
        "queue_times": [record.queued for record in records],
        "failures": result.errors,
        "warnings": result.warnings,
        "server": result.server,
        "curves": {
            metric: np.percentile(values, CURVE_PERCENTS).round(3).tolist()
            for metric, values in result.milliseconds.items()
            if len(values)
        },
        "timeline": _timeline(result),
    }
    if load.ramps:
        document["ramp_up_strategy"] = load.ramp_up_strategy or "linear"
        document |= {"ramp_up_start_rps": load.ramp_up_start_rps, "ramp_up_end_rps": load.ramp_up_end_rps}
    if report.save_detailed:
        document |= {
            "input_lens": [record.input_tokens for record in records],
            "output_lens": [record.output_tokens if record.ok else 0 for record in records],
            "start_times": [record.scheduled for record in records],
            "ttfts": [record.ttft if record.arrivals else 0.0 for record in records],
            "itls": [record.gaps() for record in records],
            "generated_texts": [record.text for record in records],
            "errors": [record.error for record in records],
        }
    return document


def default_name(document: dict[str, Any]) -> str:
    """As vLLM names it."""
    rate = f"{document['request_rate']}qps"
    if strategy := document.get("ramp_up_strategy"):
        rate = f"ramp-up-{strategy}-{document['ramp_up_start_rps']:g}qps-{document['ramp_up_end_rps']:g}qps"
    limit = f"-concurrency{document['max_concurrency']}" if document["max_concurrency"] else ""
    model = os.path.basename(document["model_id"].rstrip("/"))
    return f"{document['label'] or document['backend']}-{rate}{limit}-{model}-{document['date']}.json"


def _timeline(result: Result) -> dict[str, list[tuple[float, float]]]:
    """Pairs of seconds and a value, few enough to draw however long the run was."""
    points = min(max(len(result.records) // _FEWEST_IN_A_POINT, _FEWEST_POINTS), _MOST_POINTS)
    width = result.duration / points

    def slot(moment: float) -> int:
        return min(max(int((moment - result.began) / width), 0), points - 1)

    due, failed, tokens, flying = np.zeros((4, points))
    ttfts, gaps = defaultdict(list), defaultdict(list)
    for record in result.records:
        due[slot(record.scheduled)] += 1
        start, end = record.scheduled - result.began, record.ended - result.began
        for index in range(slot(record.scheduled), slot(record.ended) + 1):
            flying[index] += max(min(end, (index + 1) * width) - max(start, index * width), 0)
        if not record.ok:
            failed[slot(record.ended)] += 1
            continue
        ttfts[slot(record.scheduled)].append(record.ttft)
        slots = list(map(slot, record.arrivals))
        tokens += np.bincount(slots, minlength=points) * (record.output_tokens / len(slots))
        for index, gap in zip(slots[1:], record.gaps(), strict=True):
            gaps[index].append(gap)

    rates = {"requests_due": due, "failures": failed, "output_tokens": tokens, "in_flight": flying}
    series = {name: dict(enumerate(values / width)) for name, values in rates.items()}
    for name, found in (("p95_ttft_ms", ttfts), ("p95_itl_ms", gaps)):
        series[name] = {index: 1000 * np.percentile(found[index], 95) for index in sorted(found)}
    timeline = {
        name: [(round((index + 0.5) * width, 4), round(float(value), 4)) for index, value in values.items()]
        for name, values in series.items()
    }
    scrapes = result.scrapes[1:-1]
    scrapes = scrapes[:: math.ceil(len(scrapes) / (2 * _MOST_POINTS)) or 1]
    for gauge in ("kv", "running", "waiting"):
        seen = (scrape for scrape in scrapes if gauge in scrape.values)
        timeline[f"server_{gauge}"] = [(round(each.time - result.began, 4), each.values[gauge]) for each in seen]
    return timeline
