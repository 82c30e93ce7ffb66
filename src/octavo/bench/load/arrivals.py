"""When each prompt is due."""

from itertools import accumulate

import numpy as np

from octavo.bench.load_settings import LoadSettings
from octavo.core.errors import StartupError


def schedule(load: LoadSettings, count: int, seed: int = 0, turns: float = 1.0) -> list[float] | None:
    """Seconds from the start, or None without a rate. A conversation of `turns` requests counts as that many."""
    if load.ramps and not (load.ramp_up_start_rps and load.ramp_up_end_rps):
        raise StartupError("a ramp needs both --ramp-up-start-rps and --ramp-up-end-rps")
    if not (load.ramps or load.request_rate):
        if load.burst_size > 1 or load.burstiness != 1:
            raise StartupError("--burstiness and --burst-size shape arrivals at a rate: give --request-rate")
        return None
    random, size, shape = np.random.RandomState(seed % 2**32), load.burst_size, load.burstiness
    means = [
        turns * min(size, count - first) / _rate(load, first / max(count - 1, 1)) for first in range(0, count, size)
    ]
    # These are the draws of vLLM's client, stretched to the rate as there, so one seed gives both the same arrivals.
    gaps = [mean * (random.gamma(shape, 1 / shape) if shape else 1) for mean in means]
    stretch = sum(means) / sum(gaps) if sum(gaps) and not load.ramps else 1
    moments = list(accumulate(gap * stretch for gap in gaps))
    return [moments[index // size] for index in range(count)]


def _rate(load: LoadSettings, share: float) -> float:
    if load.request_rate:
        return load.request_rate
    start, end = load.ramp_up_start_rps or 1, load.ramp_up_end_rps or 1
    if load.ramp_up_strategy == "exponential":
        return float(start * (end / start) ** share)
    return start + (end - start) * share
