"""The GPU: its properties and memory, asynchronous copies, and CUDA graphs."""

import bisect
import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from octavo.backends.cuda.memory import FP8_CAPABILITY, GpuSpec
from octavo.core.batch import Floats
from octavo.core.errors import DeviceMemoryError, StartupError
from octavo.core.executor import DeviceUsage

logger = logging.getLogger(__name__)

FUSED = {"enable_fp_fusion": True}  # a launch option, whose default differs between Triton's releases
_INTERPRETER_MEMORY = 1 << 29
_OUT_OF_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


@dataclass(frozen=True, slots=True)
class Gpu:
    device: torch.device  # in tests, "cpu" under Triton's interpreter, or "meta" to see what would be compiled
    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    memory: int  # bytes

    @property
    def spec(self) -> GpuSpec:
        return GpuSpec(self.name, self.capability, self.memory)

    @property
    def real(self) -> bool:
        return self.device.type == "cuda"

    @property
    def interpreted(self) -> bool:
        return self.device.type == "cpu"

    @property
    def launch_options(self) -> dict[str, bool]:
        """From sm_90 on, programmatic dependent launch (PDL) lets a kernel start before the previous one ends."""
        pdl = self.capability >= 90
        return {"PDL": pdl, "launch_pdl": pdl, **FUSED}

    def multiplies_fp8(self, dtype: torch.dtype) -> bool:
        """Whether activations of this type are quantized to FP8 for matmuls with FP8 weights."""
        return self.capability >= FP8_CAPABILITY and dtype != torch.float32

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.real else self.memory

    def pinned(self, words: int) -> torch.Tensor:
        """A staging buffer. torch recycles these, and only once the copies that use them are done."""
        return torch.empty(words, dtype=torch.int32, pin_memory=self.real)

    def pinned_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self.real)

    def download(self, words: torch.Tensor) -> Callable[[], NDArray[np.int32]]:
        """Start copying to the host, and return the function that waits for the copy."""
        wait = self._copy_to_host(words)
        return lambda: wait().numpy().copy()

    def download_floats(self, values: torch.Tensor) -> Callable[[], Floats]:
        """Like `download`. 16-bit values are widened on the host, which halves the copy."""
        wait = self._copy_to_host(values)
        return lambda: wait().to(torch.float32, copy=True).numpy()

    def _copy_to_host(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        host = self.pinned_like(tensor).copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream(self.device).record_event() if self.real else None

        def wait() -> torch.Tensor:
            if copied is not None:
                copied.synchronize()
            return host

        return wait


def find_gpu(index: int = 0) -> Gpu:
    """A visible GPU or, for tests that set TRITON_INTERPRET=1, a stand-in on CPU tensors."""
    if triton.knobs.runtime.interpret:
        return Gpu(torch.device("cpu"), "Triton's interpreter", 89, 2, _INTERPRETER_MEMORY)
    if not torch.cuda.is_available():
        hint = (
            f"check with nvidia-smi that the driver supports CUDA {torch.version.cuda}"
            if torch.version.cuda
            else "install a CUDA build of torch"
        )
        raise StartupError(f"torch {torch.__version__} finds no NVIDIA GPU: {hint}, or use --device cpu")
    properties = torch.cuda.get_device_properties(index)
    capability = 10 * properties.major + properties.minor
    if capability < 80:
        raise StartupError(
            f"{properties.name} is sm_{capability}, and sm_80 (Ampere) or later is needed: use --device cpu"
        )
    if index:
        torch.cuda.set_device(index)
    _require_launchers()
    return Gpu(
        torch.device("cuda", index),
        properties.name,
        capability,
        properties.multi_processor_count,
        properties.total_memory,
    )


def _require_launchers() -> None:
    """Triton builds a C extension on first use, which would otherwise fail only once the weights have loaded."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        raise StartupError(
            f"Triton cannot set up its driver ({error}): it needs a C compiler (CC names one), Python's headers "
            "(python3-dev) and a writable TRITON_CACHE_DIR; or use --device cpu"
        ) from error


def usage_reader(gpu: Gpu) -> Callable[[], DeviceUsage | None]:
    """Return a function that reads the GPU's utilization through NVML, which any thread may call."""
    if not gpu.real:
        return lambda: None
    try:
        import pynvml

        pynvml.nvmlInit()
        # NVML ignores CUDA_VISIBLE_DEVICES, so its indices are not torch's.
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(gpu.device).uuid}")
    except Exception as error:
        logger.warning("GPU utilization is left out of the metrics, because NVML (nvidia-ml-py) failed: %s", error)
        return lambda: None

    def read() -> DeviceUsage | None:
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            return DeviceUsage(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100, memory.used, memory.total)
        except pynvml.NVMLError:
            return None

    return read


def is_out_of_memory(error: RuntimeError) -> bool:
    """cuBLAS, Triton and the driver also allocate memory, and report a failure only in their messages."""
    return isinstance(error, torch.OutOfMemoryError) or any(phrase in str(error) for phrase in _OUT_OF_MEMORY)


@contextlib.contextmanager
def step_memory() -> Iterator[None]:
    """Turn a failed allocation into `DeviceMemoryError`, which fails only this step."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise DeviceMemoryError(
            "the GPU ran out of memory in a step: lower --gpu-memory-utilization or --max-num-batched-tokens"
        ) from None


_SPACING = ((64, 8), (256, 16), (512, 32), (2048, 64))  # (up to this many rows, the distance between buckets)


def buckets(max_rows: int) -> list[int]:
    sizes = [1, 2, 4, 8]
    for limit, spacing in _SPACING:
        sizes += range(sizes[-1] + spacing, limit + 1, spacing)
    return [size for size in sizes if size < max_rows] + [min(max_rows, sizes[-1])]


class CudaGraphs:
    """A graph of the model's body for each bucket. A batch is padded to the smallest bucket that holds it."""

    def __init__(self, gpu: Gpu, launches: dict[int, Callable[[], None]] | None = None) -> None:
        """Each bucket's function must launch the same kernels on the same addresses at every call."""
        self._replays = dict(sorted((launches or {}).items(), reverse=True))
        self._sizes = sorted(self._replays)
        if gpu.real and launches:
            self._replays = _capture(gpu, self._replays)

    def bucket(self, rows: int) -> int | None:
        index = bisect.bisect_left(self._sizes, rows)
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, bucket: int) -> None:
        self._replays[bucket]()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _capture(gpu: Gpu, launches: dict[int, Callable[[], None]]) -> dict[int, Callable[[], None]]:
    """Capture the largest graph first, so that the others reuse its memory in the shared pool."""
    replays: dict[int, Callable[[], None]] = {}
    pool = torch.cuda.graph_pool_handle()
    gc.collect()  # freeing an older graph during a capture would invalidate it
    # cuBLAS loads its kernels on first use, which a capture does not allow. This must not run on the capture stream:
    # torch frees that stream's cuBLAS workspace with any graph, and only the pool keeps it mapped for the other graphs.
    for launch in launches.values():
        launch()
    torch.cuda.synchronize(gpu.device)
    torch.cuda.empty_cache()
    with torch.cuda.stream(_capture_stream(gpu.device)):
        for rows, launch in launches.items():
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
            replays[rows] = graph.replay
    torch.cuda.synchronize(gpu.device)
    return replays
