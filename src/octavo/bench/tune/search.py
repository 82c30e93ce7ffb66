"""Which settings to try, and which trial is better. Each setting is tried in turn, on top of the best so far."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass

from octavo.bench.load import Stage, Targets
from octavo.bench.tune.config import Choices

# The replicas come first, since they change which value of each other setting is best.
SEARCHED = (
    "data_parallel_size",
    "kv_cache_dtype",
    "target_itl_ms",
    "max_num_batched_tokens",
    "max_num_seqs",
    "max_model_len",
)
LEAST_GAIN = 1.05  # less is noise, and a default is kept
_ROWS = {"cpu": (128, 1024), "cuda": (1024, 4096, 16384)}
_STEP_SHARES = (0.9, 0.6)  # of the target for the gap
_LEAST_DEFAULT_SEQUENCES = 256
_CONTEXT_HEADROOM = 1.5


@dataclass(frozen=True)
class Trial:
    choices: Choices
    stage: Stage
    longest: int  # tokens in a request and its answer

    def strain(self, targets: Targets) -> float:
        """The larger of the two latencies over its target."""
        return max(self.stage.ttft_ms / targets.ttft_ms, self.stage.itl_ms / targets.itl_ms)

    def beats(self, other: "Trial", targets: Targets) -> bool:
        """Fewer failures, then meeting the targets, then throughput or, where a rate fixes that, latency."""
        ours, theirs = self.stage, other.stage
        if ours.failed != theirs.failed:
            return ours.failed < theirs.failed
        if ours.meets(targets) != theirs.meets(targets):
            return ours.meets(targets)
        if ours.meets(targets) and not ours.request_rate:
            return ours.output_throughput >= LEAST_GAIN * theirs.output_throughput
        return LEAST_GAIN * self.strain(targets) <= other.strain(targets)


@dataclass(frozen=True)
class Space:
    device: str
    most_replicas: int
    context: int
    fixed: Collection[str]  # what the user has decided
    replicas: int = 1  # unless a trial chooses another number

    def values(self, name: str, best: Trial, targets: Targets) -> Sequence[object]:
        match name:
            case "data_parallel_size":
                doublings = [1 << power for power in range(1, self.most_replicas.bit_length())]
                return [*doublings, self.most_replicas] if doublings else []
            case "kv_cache_dtype":
                return ["int8"]
            case "target_itl_ms":
                return [round(share * targets.itl_ms) or share * targets.itl_ms for share in _STEP_SHARES]
            case "max_num_batched_tokens":
                return _ROWS[self.device]
            case "max_num_seqs":
                replicas = best.choices.get("data_parallel_size", self.replicas)
                running = round(best.stage.server.get("max_running_requests", 0) / replicas)
                at_the_limit = running >= _LEAST_DEFAULT_SEQUENCES and best.stage.server.get("max_waiting_requests")
                fewer = [3 * running // 4, running // 2] if running > 1 else []
                return [*fewer, 2 * running] if at_the_limit else fewer
            case _:  # max_model_len: the power of two above what this load needs
                context = 1 << int(_CONTEXT_HEADROOM * best.longest).bit_length()
                return [context] if context < self.context else []


async def search(
    baseline: Trial, space: Space, targets: Targets, measure: Callable[[Choices], Awaitable[Trial | None]]
) -> Trial:
    """`measure` gives None for choices with which no server starts."""
    best = baseline
    for name in (name for name in SEARCHED if name not in space.fixed):
        for value in dict.fromkeys(space.values(name, best, targets)):
            trial = await measure({**best.choices, name: value})
            if trial and trial.beats(best, targets):
                best = trial
    return best
