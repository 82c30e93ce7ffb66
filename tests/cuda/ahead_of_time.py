"""Runs the backend on tensors that have no memory, to see which kernels a card would be asked to compile."""

import contextlib
import functools
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from octavo.backends.cuda import executor, weights
from octavo.backends.cuda.gpu import Gpu
from octavo.backends.cuda.layout import group_size
from octavo.backends.cuda.weights import Matrix, empty_matrix
from octavo.distributed.loading import open_executor

SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
_MULTIPROCESSORS = {80: 108, 86: 84, 89: 24, 90: 132, 100: 148, 120: 170}


class Variant(NamedTuple):
    name: str
    constants: dict
    stages: int
    compile: Callable


class Card(Gpu):
    def _copy_to_host(self, tensor):
        return lambda: None


def card(capability, memory=80 << 30):
    return Card(torch.device("meta"), f"sm_{capability}", capability, _MULTIPROCESSORS[capability], memory)


@contextlib.contextmanager
def launches(capability):
    """Triton specializes each launch as it would for that card. Gives a dict of each `Variant` so far."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    variants = {}
    real_compile = JITFunction._do_compile

    def note(kernel, key, signature, device, constexprs, options, *rest):
        name = kernel.fn.__name__
        constants = {kernel.arg_names[path[0]]: value for path, value in constexprs.items()}
        compile = functools.partial(real_compile, kernel, key, signature, device, constexprs, options, *rest)
        variants[name, str(key)] = Variant(name, constants, options.num_stages, compile)

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "_do_compile", note),
    ):
        yield variants
    for kernel in _kernels():
        kernel.device_caches.clear()


def _kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("octavo.backends.cuda.kernels.")]
    return [value for module in modules for value in vars(module).values() if isinstance(value, JITFunction)]


def _empty_weights():
    def read(gpu, source, stack, dtype):
        shape = (sum(weight.shape[0] for weight in stack), *stack[0].shape[1:])
        return torch.empty(shape, dtype=dtype, device="meta")

    def quantize(dense, bits):
        outputs, inputs = dense.shape
        words = dense.new_empty((outputs, inputs * bits // 16), dtype=torch.int16)
        return Matrix(words, dense.new_empty((outputs, inputs // group_size(inputs)), dtype=torch.int32), bits)

    def quantize_fp8(dense):
        return replace(quantize(dense, 8), kind="e4m3_rows")

    def read_quantized(gpu, source, stack, quant_format):
        return empty_matrix(gpu, stack, quant_format)

    return mock.patch.multiple(
        weights, _read=read, quantize=quantize, quantize_fp8=quantize_fp8, read_quantized=read_quantized
    )


def load(gpu, program, settings, context=4096, quant_format=None, dtype="bfloat16"):
    """`quant_format` may be a function of a weight's name."""
    formats = quant_format if callable(quant_format) else lambda name: quant_format
    with _empty_weights():
        source = SimpleNamespace(dtype=dtype, identity=None, quant_format=formats)
        return executor.load_on(gpu, program, source, settings, context)


def load_checkpoint(gpu, checkpoint, settings):
    """With its encoder and drafter."""
    with _empty_weights(), mock.patch("octavo.backends.cuda.gpu.find_gpu", return_value=gpu):
        return open_executor(checkpoint, settings)


def resources(compiled):
    """Registers for each thread, and bytes of stack, which is where registers spill to."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return int(registers), int(stack)
