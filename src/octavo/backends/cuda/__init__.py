"""The NVIDIA backend, on torch and Triton. `layout` and `memory` need neither, so that a GPU can be planned anywhere.

In a process that starts with TRITON_INTERPRET=1, `load` runs the same code on CPU tensors under Triton's
interpreter. That is for tests, and is no part of the public interface.
"""

from typing import TYPE_CHECKING

from octavo.backends.capacity import NOTHING_RESERVED, Reserved
from octavo.backends.sharding import Communicator
from octavo.config.settings import EngineSettings
from octavo.core.executor import Executor
from octavo.loader.weights import WeightSource
from octavo.models.program import Program

if TYPE_CHECKING:
    from octavo.backends.cuda.executor import CudaExecutor


def load(
    program: Program,
    weights: WeightSource,
    settings: EngineSettings,
    model_context: int,
    ranks: Communicator | None = None,
    reserved: Reserved = NOTHING_RESERVED,
    beside: Executor | None = None,
) -> "CudaExecutor":
    from octavo.backends.cuda.executor import CudaExecutor, load_on
    from octavo.backends.cuda.gpu import find_gpu

    gpu, main = find_gpu(ranks.gpu if ranks else 0), beside.runner.model if isinstance(beside, CudaExecutor) else None
    return load_on(gpu, program, weights, settings, model_context, ranks, reserved, main)
