"""A finished run, and its figures as `vllm bench serve` defines them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.bench.load.records import Record
from octavo.bench.load.scrape import Scrape, summarize
from octavo.bench.load_settings import Targets
from octavo.bench.result_settings import METRICS


@dataclass
class Result:
    records: list[Record]  # one for each request, failed or not
    began: float
    duration: float
    scrapes: list[Scrape] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    interrupted: bool = False

    @cached_property
    def completed(self) -> list[Record]:
        return [record for record in self.records if record.ok]

    @property
    def failed(self) -> int:
        return len(self.records) - len(self.completed)

    @property
    def errors(self) -> dict[str, int]:
        """The commonest first."""
        return dict(Counter(record.error for record in self.records if not record.ok).most_common())

    @property
    def request_throughput(self) -> float:
        return len(self.completed) / self.duration

    @property
    def output_throughput(self) -> float:
        return sum(record.output_tokens for record in self.completed) / self.duration

    @property
    def server(self) -> dict[str, float]:
        """From /metrics; empty if the server has none."""
        return summarize(self.scrapes)

    @cached_property
    def milliseconds(self) -> dict[str, NDArray[np.float64]]:
        """Every value of ttft, tpot, itl and e2el."""
        done = self.completed
        seconds = {
            "ttft": [record.ttft for record in done],
            "tpot": [tpot for record in done if (tpot := record.tpot) is not None],
            "itl": [gap for record in done for gap in record.gaps()],
            "e2el": [record.e2el for record in done],
        }
        return {metric: 1000 * np.array(values, np.float64) for metric, values in seconds.items()}

    def percentile(self, metric: str, percent: float) -> float:
        """In milliseconds; 0 if there is no value, as in vLLM."""
        values = self.milliseconds[metric]
        return float(np.percentile(values, percent)) if len(values) else 0.0

    def meets(self, targets: Targets) -> bool:
        """One failed request is a miss."""
        ttft, itl = (self.percentile(metric, targets.percentile) for metric in ("ttft", "itl"))
        return not self.failed and ttft <= targets.ttft_ms and itl <= targets.itl_ms

    def goodput(self, limits: Mapping[str, float]) -> float:
        """Requests a second that kept within every limit, in milliseconds, on their ttft, tpot and e2el."""
        good = (
            all(1000 * (getattr(record, name) or 0) <= limits[name] for name in limits) for record in self.completed
        )
        return sum(good) / self.duration

    def summary(self, percentiles: Sequence[float] = (95, 99), metrics: Iterable[str] = METRICS) -> dict[str, Any]:
        """Under vLLM's keys."""
        inputs = sum(record.input_tokens for record in self.completed)
        figures: dict[str, Any] = {
            "duration": self.duration,
            "completed": len(self.completed),
            "failed": self.failed,
            "total_input_tokens": inputs,
            "total_output_tokens": sum(record.output_tokens for record in self.completed),
            "request_throughput": self.request_throughput,
            "output_throughput": self.output_throughput,
            "total_token_throughput": inputs / self.duration + self.output_throughput,
            **self._peaks(),
        }
        for metric in metrics:
            values = self.milliseconds[metric] if len(self.milliseconds[metric]) else np.zeros(1)
            statistics = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
            statistics |= {f"p{percent:g}": np.percentile(values, percent) for percent in percentiles}
            figures |= {f"{name}_{metric}_ms": float(value) for name, value in statistics.items()}
        return figures

    def _peaks(self) -> dict[str, float]:
        """By whole seconds from the first request, so a request counts in every second that it touches."""
        first = min((record.sent for record in self.completed), default=0.0)
        chunks = Counter(int(arrival - first) for record in self.completed for arrival in record.arrivals)
        spans = (range(int(record.sent - first), int(record.arrivals[-1] - first) + 1) for record in self.completed)
        active = Counter(second for span in spans for second in span)
        return {
            "max_output_tokens_per_s": float(max(chunks.values(), default=0)),
            "max_concurrent_requests": max(active.values(), default=0),
        }
