"""The traffic half of `octavo plan`: replicas and cost, from the highest rate that a sweep found."""

import math
from dataclasses import dataclass

from octavo.bench.load import Stage, Sweep
from octavo.core.errors import StartupError

UTILIZATIONS = (0.85, 0.70)
_SURE_AFTER_REQUESTS = 100


@dataclass(frozen=True)
class Fleet:
    replicas: int
    utilization: float  # of the highest rate that meets the targets


def fleets_for(rate: float, replica_rate: float) -> list[Fleet]:
    """The fewest replicas that stay under each of `UTILIZATIONS`, once if that is the same number."""
    counts = (max(math.ceil(round(rate / replica_rate / most, 9)), 1) for most in UTILIZATIONS)
    return [Fleet(count, rate / replica_rate / count) for count in dict.fromkeys(counts)]


def describe_fleets(sweep: Sweep, rate: float, swept_replicas: int, hourly_cost: float | None) -> list[str]:
    best = _best_stage(sweep)
    replica_rate = (best.request_rate or 0) / swept_replicas
    inputs, outputs = best.mean_input_tokens, best.mean_output_tokens
    lines = [
        f"Measured: a replica of {sweep.model} takes {_figure(replica_rate)} requests/s with {sweep.judged_by},",
        f"for prompts of {inputs:,.0f} tokens and answers of {outputs:,.0f}.",
    ]
    if sweep.suggested_targets:
        lines.append(f"Those are eased targets: even one stream misses {sweep.targets}, and more replicas cannot help.")
    lines += ["", f"For {_figure(rate)} requests/s, which is {_figure(rate * outputs)} output tokens/s:", ""]
    header = ["Replicas", "Utilization", "Requests/s each"]
    if hourly_cost is not None:
        header += ["Cost an hour", "Per million output tokens", "Per million tokens in all"]
    lines.append("  ".join(header))
    for fleet in fleets_for(rate, replica_rate):
        cells = [f"{fleet.replicas:,}", f"{fleet.utilization:.0%}", _figure(rate / fleet.replicas)]
        if hourly_cost is not None:
            cost, millions = fleet.replicas * hourly_cost, 3600 * rate / 1e6  # of requests in an hour
            cells += map(_figure, (cost, cost / millions / outputs, cost / millions / (inputs + outputs)))
        lines.append("  ".join(cell.rjust(len(title)) for cell, title in zip(cells, header, strict=True)))
    lines += ["", "This holds if each replica has hardware like the sweep's to itself; on other hardware, sweep again."]
    if hourly_cost is None:
        lines.append("--hourly-cost adds the cost of a million tokens.")
    if best.completed < _SURE_AFTER_REQUESTS:
        lines.append(
            f"The rate rests on {best.completed} requests: for a firmer one, sweep with "
            f"--stage-requests {_SURE_AFTER_REQUESTS}."
        )
    lines += [f"The sweep warned: {warning}" for warning in sweep.warnings]
    return ["".join(filter(str.isprintable, line)) for line in lines]


def _best_stage(sweep: Sweep) -> Stage:
    if (best := sweep.best) is None:
        raise StartupError(
            f"the sweep found no rate with {sweep.judged_by}, so there is nothing to plan from: "
            "sweep again with easier targets or more --rate-steps"
        )
    if not ((best.request_rate or 0) > 0 and best.mean_output_tokens > 0 and best.mean_input_tokens >= 0):
        raise StartupError("the sweep's best stage has no rate or no tokens: run the sweep again")
    return best


def _figure(value: float) -> str:
    """At least three digits, and no exponent."""
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0) if value else 0}f}"
