"""The check's parts by name, the most important first, and how one is run."""

import gc
import time
import traceback

import torch

from octavo.backends.cuda.gpu import find_gpu
from tests.gpu_check import composites, engines, kernels, speed
from tests.gpu_check.interpreter import speed_up_interpreter
from tests.gpu_check.reference import SkippedError
from tests.gpu_check.shapes import REHEARSAL

_SECTIONS = {
    "engine": engines.cases() | composites.cases(),
    "kernel": kernels.cases(not REHEARSAL),
    "speed": speed.cases(),
}
PARTS = {f"{section}: {name}": part for section, cases in _SECTIONS.items() for name, part in cases.items()}
# Other parts rehearse all the code of these, which are slow in the interpreter or need vLLM.
_NOT_REHEARSED = (
    "engine: Llama in Q4_K_M",
    "engine: batch invariance with recurrent layers",
    "speed: Qwen3.5-4B",
    "speed: gpt-oss-20b",
    "speed: Qwen2.5-7B over HTTP with vLLM",
)

if REHEARSAL:
    speed_up_interpreter()
    PARTS = {name: part for name, part in PARTS.items() if name not in _NOT_REHEARSED}


def run(name):
    gc.collect()
    torch.cuda.empty_cache()
    began = time.monotonic()
    result = {"outcome": "passed"}
    try:
        if figures := PARTS[name](find_gpu()):
            result["figures"] = {
                label: round(value, 3) if isinstance(value, float) else value for label, value in figures.items()
            }
    except SkippedError as reason:
        result = {"outcome": "skipped", "reason": str(reason)}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        result = {"outcome": "failed", "reason": f"{type(error).__name__}: {error}"}
    return result | {"seconds": round(time.monotonic() - began, 1)}
