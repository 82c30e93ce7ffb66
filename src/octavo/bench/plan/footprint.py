"""How a device's memory would be divided, and how many sequences that leaves room for."""

from dataclasses import dataclass

from octavo.core.errors import StartupError
from octavo.core.executor import Capacity
from octavo.kv.prefix import first_needed


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes."""

    device: str
    precision: str
    memory: int
    weights: int
    work_space: int
    runtime: int  # set aside for what is neither the model's nor a step's
    page_bytes: int
    capacity: Capacity
    exact: bool = True

    @property
    def pool(self) -> int:
        return self.capacity.pages * self.page_bytes

    def pages_held(self, tokens: int) -> int:
        """The most that a sequence holds as it decodes to this length, which is just as it begins its last page."""
        size, last = self.capacity.page_size, (tokens - 1) // self.capacity.page_size
        return sum(last + 1 - first_needed(last * size, window, size) for window in self.capacity.windows)

    def sequences(self, tokens: int) -> int:
        """A prompt holds pages outside its windows until it has been read, so the last to come needs room for all."""
        whole = -(-tokens // self.capacity.page_size) * len(self.capacity.windows)
        return (self.capacity.pages - whole) // self.pages_held(tokens) + 1 if tokens <= self.capacity.context else 0


def room_for_kv(allowed: int, weights: int, rest: int) -> int:
    if weights + rest >= allowed:
        raise StartupError(
            f"it does not fit: the weights need {weights / 1e9:.2f} GB and the work space {rest / 1e9:.2f} GB before "
            f"any KV, but only {allowed / 1e9:.2f} GB can be used: try --quantization int4, a smaller model, more "
            "memory or a higher --gpu-memory-utilization"
        )
    return allowed - weights - rest
