"""Decides between CPU and GPU. A machine without a GPU never pays for importing torch."""

import ctypes
import logging
import re
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Literal

from octavo.core.errors import StartupError, install_hint

logger = logging.getLogger(__name__)

_OLDEST_CAPABILITY = (8, 0)
_OLDEST_VERSIONS = {"torch": (2, 11), "triton": (3, 6)}  # as in the extra


def choose_device(requested: Literal["auto", "cpu", "cuda"]) -> Literal["cpu", "cuda"]:
    if requested == "cuda" and (missing := _missing_packages()):
        raise StartupError(f"a GPU needs the cuda extra ({missing}): {install_hint('cuda')}")
    if requested != "auto":
        return requested
    if not count_gpus():
        return "cpu"
    if problem := _cuda_problem():
        logger.warning("Using the CPU, although there is an NVIDIA GPU: %s", problem)
        return "cpu"
    return "cuda"


def count_gpus() -> int:
    """Ask the NVIDIA driver, which honours CUDA_VISIBLE_DEVICES and a container's limits."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def _missing_packages() -> str:
    """An environment made for vLLM may have both packages, but in versions that are too old."""
    return " and ".join(filter(None, (_package_problem(name, oldest) for name, oldest in _OLDEST_VERSIONS.items())))


def _package_problem(name: str, oldest: tuple[int, int]) -> str | None:
    if find_spec(name) is None:
        return f"{name} is not installed"
    try:
        installed = version(name)
    except PackageNotFoundError:  # nightly builds of Triton go by another name
        return None
    release = tuple(int(part) for part in re.findall(r"\d+", installed)[:2])
    return f"{name} {installed} is older than {oldest[0]}.{oldest[1]}" if release < oldest else None


def _cuda_problem() -> str | None:
    if missing := _missing_packages():
        return f"the cuda extra is missing ({missing}); {install_hint('cuda')}"
    cuda = import_module("torch").cuda
    if not cuda.is_available():
        return "the installed torch cannot use it; install a CUDA build of torch that suits the driver"
    if cuda.get_device_capability() < _OLDEST_CAPABILITY:
        return f"the {cuda.get_device_name()} is older than Ampere (compute capability 8.0), which the kernels need"
    return None
