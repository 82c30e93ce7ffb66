"""`octavo plan --sweep`: how many replicas a request rate needs, given the highest rate that a sweep found."""

import math
from dataclasses import dataclass

from octavo.bench.sweep import Stage, Sweep
from octavo.core.errors import StartupError

MAX_UTILIZATIONS = (0.85, 0.70)
_MIN_RELIABLE_REQUESTS = 100


@dataclass(frozen=True)
class ReplicaPlan:
    replicas: int
    utilization: float  # of the highest rate that meets the targets


def describe_replicas(sweep: Sweep, rate: float, swept_replicas: int, hourly_cost: float | None) -> list[str]:
    best = _best_stage(sweep)
    replica_rate = (best.request_rate or 0) / swept_replicas
    inputs, outputs = best.mean_input_tokens, best.mean_output_tokens
    lines = [
        f"Measured: one replica of {sweep.model} serves {_format_number(replica_rate)} requests/s "
        f"with {sweep.effective_targets},",
        f"for prompts of {inputs:,.0f} tokens and outputs of {outputs:,.0f}.",
    ]
    if sweep.suggested_targets:
        lines.append(f"These are relaxed targets: even one stream misses {sweep.targets}, so replicas cannot help.")
    lines += [
        "",
        f"For {_format_number(rate)} requests/s, which is {_format_number(rate * outputs)} output tokens/s:",
        "",
    ]
    header = ["Replicas", "Utilization", "Requests/s each"]
    if hourly_cost is not None:
        header += ["Cost per hour", "Per million output tokens", "Per million total tokens"]
    lines.append("  ".join(header))
    for plan in plan_replicas(rate, replica_rate):
        cells = [f"{plan.replicas:,}", f"{plan.utilization:.0%}", _format_number(rate / plan.replicas)]
        if hourly_cost is not None:
            cost, millions = plan.replicas * hourly_cost, 3600 * rate / 1e6  # millions of requests per hour
            cells += map(_format_number, (cost, cost / millions / outputs, cost / millions / (inputs + outputs)))
        lines.append("  ".join(cell.rjust(len(title)) for cell, title in zip(cells, header, strict=True)))
    lines += ["", "This assumes that each replica has its own hardware, like the hardware that was swept."]
    if hourly_cost is None:
        lines.append("Pass --hourly-cost to see the cost per million tokens.")
    if best.completed < _MIN_RELIABLE_REQUESTS:
        lines.append(
            f"The rate is based on only {best.completed} requests: for a more reliable one, sweep with "
            f"--stage-requests {_MIN_RELIABLE_REQUESTS}."
        )
    lines += [f"The sweep warned: {warning}" for warning in sweep.warnings]
    return ["".join(filter(str.isprintable, line)) for line in lines]


def plan_replicas(rate: float, replica_rate: float) -> list[ReplicaPlan]:
    """The fewest replicas that stay under each of `MAX_UTILIZATIONS`, without duplicates."""
    counts = (max(math.ceil(round(rate / replica_rate / limit, 9)), 1) for limit in MAX_UTILIZATIONS)
    return [ReplicaPlan(count, rate / replica_rate / count) for count in dict.fromkeys(counts)]


def _best_stage(sweep: Sweep) -> Stage:
    if (best := sweep.best) is None:
        raise StartupError(
            f"the sweep found no rate with {sweep.effective_targets}, so there is nothing to plan from: "
            "sweep again with easier targets or more --rate-steps"
        )
    if not ((best.request_rate or 0) > 0 and best.mean_output_tokens > 0 and best.mean_input_tokens >= 0):
        raise StartupError("the sweep's best stage has no rate or no tokens: run the sweep again")
    return best


def _format_number(value: float) -> str:
    """Format with at least three significant digits, and no exponent."""
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0) if value else 0}f}"
