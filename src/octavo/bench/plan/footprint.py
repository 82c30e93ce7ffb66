"""How a device's memory would be divided, and how many sequences that leaves room for."""

from dataclasses import dataclass

from octavo.backends.capacity import Needs, fit_capacity
from octavo.core.errors import StartupError
from octavo.core.executor import Capacity
from octavo.core.settings import EngineSettings
from octavo.kv.prefix import first_needed


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes."""

    device: str
    memory: int
    needs: Needs
    reserve: int  # for Python, the tokenizer and the server
    capacity: Capacity
    exact: bool = True

    @property
    def pool(self) -> int:
        return self.capacity.pages * self.needs.page_bytes

    def pages_held(self, tokens: int) -> int:
        """The most that a sequence holds as it decodes to this length, which is just as it begins its last page."""
        size, last = self.capacity.page_size, (tokens - 1) // self.capacity.page_size
        return sum(last + 1 - first_needed(last * size, window, size) for window in self.capacity.windows)

    def sequences(self, tokens: int) -> int:
        """A prompt holds pages outside its windows until it has been read, so the last to come needs room for all."""
        whole = -(-tokens // self.capacity.page_size) * len(self.capacity.windows)
        return (self.capacity.pages - whole) // self.pages_held(tokens) + 1 if tokens <= self.capacity.context else 0


def fit(needs: Needs, settings: EngineSettings, context: int, allowed: int) -> Capacity:
    if (free := allowed - needs.weights - needs.work_space) <= 0:
        raise StartupError(
            f"it does not fit: the weights need {needs.weights / 1e9:.2f} GB and the work space "
            f"{needs.work_space / 1e9:.2f} GB before any KV, but only {max(allowed, 0) / 1e9:.2f} GB can be used: try "
            "--quantization int4, --tensor-parallel-size over several devices, or a higher --gpu-memory-utilization"
        )
    return fit_capacity(
        settings,
        context,
        needs.limits,
        page_bytes=needs.page_bytes,
        free_bytes=free,
        idle_bytes=needs.idle_bytes,
        windows=needs.windows,
    )
