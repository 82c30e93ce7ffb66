"""What a sweep found, and its file."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any

import msgspec

from octavo.bench.load.files import SWEEP_FORMAT, read_results, stamp
from octavo.bench.load.result import Result
from octavo.bench.load_settings import LoadSettings, Targets
from octavo.core.errors import StartupError

_KNEE_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One load: either a number of connections or a rate of Poisson arrivals."""

    connections: Annotated[int, msgspec.Meta(gt=0)] | None = None
    request_rate: Annotated[float, msgspec.Meta(gt=0)] | None = None
    completed: int
    failed: int
    duration: float
    request_throughput: float
    output_throughput: float
    mean_input_tokens: float
    mean_output_tokens: float
    ttft_ms: float  # these three are at the targets' percentile
    itl_ms: float
    e2el_ms: float
    server: dict[str, float] = field(default_factory=dict)
    failures: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, result: Result, load: LoadSettings, percentile: float) -> "Stage":
        done = result.completed
        return cls(
            connections=load.max_concurrency,
            request_rate=load.request_rate,
            completed=len(done),
            failed=result.failed,
            duration=result.duration,
            request_throughput=result.request_throughput,
            output_throughput=result.output_throughput,
            mean_input_tokens=sum(record.input_tokens for record in done) / max(len(done), 1),
            mean_output_tokens=sum(record.output_tokens for record in done) / max(len(done), 1),
            ttft_ms=result.percentile("ttft", percentile),
            itl_ms=result.percentile("itl", percentile),
            e2el_ms=result.percentile("e2el", percentile),
            server=result.server,
            failures=result.errors,
        )

    @property
    def load(self) -> str:
        if self.request_rate:
            return f"{self.request_rate:,.{0 if self.request_rate >= 100 else 2}f} requests/s"
        return f"{self.connections} connection{'s' * (self.connections != 1)}"

    def meets(self, targets: Targets) -> bool:
        return not self.failed and self.ttft_ms <= targets.ttft_ms and self.itl_ms <= targets.itl_ms


@dataclass(kw_only=True)
class Sweep:
    model: str
    targets: Targets
    suggested_targets: Targets | None = None  # only if even one stream misses `targets`
    stages: list[Stage] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    interrupted: bool = False
    label: str | None = None
    date: str = field(default_factory=lambda: f"{datetime.now():%Y%m%d-%H%M%S}")

    @property
    def judged_by(self) -> Targets:
        return self.suggested_targets or self.targets

    @property
    def peak(self) -> Stage | None:
        """The connections with the highest throughput and no failure."""
        return max(self._sound_connections(), key=lambda stage: stage.request_throughput, default=None)

    @property
    def knee(self) -> Stage | None:
        """The fewest connections that get 90% of the peak, if more were tried. More load buys mostly latency."""
        enough = _KNEE_SHARE * self.peak.request_throughput if self.peak else 0
        knee = next((stage for stage in self._sound_connections() if stage.request_throughput >= enough), None)
        most = max((stage.connections or 0 for stage in self.stages), default=0)
        return knee if knee and knee.connections != most else None

    @property
    def best(self) -> Stage | None:
        """The highest rate that met the targets, or the suggested ones if there are any."""
        rates = (stage for stage in self.stages if stage.request_rate and stage.meets(self.judged_by))
        return max(rates, key=lambda stage: stage.request_rate or 0, default=None)

    @property
    def max_rate(self) -> float | None:
        """Requests a second within the targets that were asked for."""
        return self.best.request_rate if self.best and not self.suggested_targets else None

    def verdict(self) -> list[str]:
        """In plain sentences."""
        lines, knee, peak, best = [], self.knee, self.peak, self.best
        if knee and peak:
            lines.append(
                f"The knee is at {knee.load}, with {knee.output_throughput:,.0f} output tokens/s; "
                f"the most seen was {peak.output_throughput:,.0f} ({peak.request_throughput:,.2f} requests/s)."
            )
        elif peak:
            lines.append(f"No knee was reached: {peak.load} got {peak.output_throughput:,.0f} output tokens/s.")
        if suggested := self.suggested_targets:
            alone = self.stages[0]
            lines.append(
                f"Even one stream misses {self.targets}: it gets {alone.ttft_ms:,.0f} and {alone.itl_ms:,.1f} ms. "
                f"Within reach: --ttft-ms {suggested.ttft_ms:g} --itl-ms {suggested.itl_ms:g}."
            )
        if best:
            faster = (stage for stage in self.stages if (stage.request_rate or 0) > (best.request_rate or 0))
            missed = min(faster, key=lambda stage: stage.request_rate or 0, default=None)
            limit = f"; {missed.load} missed" if missed else ""
            lines.append(f"The highest rate with {self.judged_by} is {best.load}{limit}.")
        elif rates := [stage for stage in self.stages if stage.request_rate]:
            remedy = "requests failed even there" if rates[-1].failed else "ease them, or raise --rate-steps"
            lines.append(f"No rate down to {rates[-1].load} kept {self.judged_by}: {remedy}.")
        if failing := next((stage for stage in self.stages if stage.failed), None):
            lines.append(f"Requests first failed at {failing.load}: {next(iter(failing.failures), '')}")
        return lines

    def to_json(self) -> dict[str, Any]:
        found = {"max_rate": self.max_rate, "best": self.best, "knee": self.knee, "peak": self.peak}
        return stamp(SWEEP_FORMAT) | dict(msgspec.to_builtins(self)) | dict(msgspec.to_builtins(found))

    @classmethod
    def from_json(cls, document: dict[str, Any], path: str) -> "Sweep":
        if document.get("format") != SWEEP_FORMAT:
            raise StartupError(f"{path} is not a sweep: write one with `octavo bench sweep --result-filename {path}`")
        try:
            sweep = msgspec.convert(document, cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"{path} is damaged ({error}): run the sweep again") from None
        if not sweep.stages:
            raise StartupError(f"{path} has no stages: run the sweep again")
        return sweep

    @classmethod
    def read(cls, path: str) -> "Sweep":
        """The last one, if results were appended to the file."""
        return cls.from_json(read_results(path)[-1], path)

    def _sound_connections(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.connections and not stage.failed]
