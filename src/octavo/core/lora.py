"""A LoRA adapter that has been loaded and validated against its model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class LoRAWeights(NamedTuple):
    """Adds `x @ down.T @ up.T` to a matrix's product. The adapter's scale is in `up`."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank]


@dataclass(frozen=True, eq=False)
class LoRAAdapter:
    """Requests hold a reference to it, so unloading or replacing an adapter does not affect running requests."""

    name: str
    path: str
    digest: str  # a hash of its weights, for the prefix cache
    matrices: Mapping[str, LoRAWeights]  # by the name of the weight
    adapts_vision: bool = False  # it also changes the vision tower, which takes no adapter here
