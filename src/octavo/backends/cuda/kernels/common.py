"""Helpers that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from octavo.loader.weights import SUPER_BLOCK

_SUPER_BLOCK = tl.constexpr(SUPER_BLOCK)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def launch_dependents(PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous(PDL: tl.constexpr):
    """A program calls this before it writes, and before it reads what a kernel wrote."""
    if PDL:
        gdc_wait()


@triton.jit
def end_after_previous(PDL: tl.constexpr):
    """Kernels must end in order, even if no program had work. One waits, so that the idle ones can leave at once."""
    if PDL and tl.program_id(0) + tl.program_id(1) == 0:
        gdc_wait()


@triton.jit
def dot(a, b, total):
    if INTERPRETED:
        # numpy would multiply bfloat16's bit patterns, and in float32 its rounding varies with a row's place.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        total += tl.dot(a, b, out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def swizzle(tile, across, down, GROUP_ROWS: tl.constexpr):
    """A tile's row and column, in a grouped order that keeps the activations in the L2 cache."""
    top, place = tile // (GROUP_ROWS * across) * GROUP_ROWS, tile % (GROUP_ROWS * across)
    height = tl.minimum(down - top, GROUP_ROWS)
    return top + place % height, place // height


@triton.jit
def sigmoid(x):
    root = tl.rsqrt(1 + tl.exp2(x * -1.44269504))  # one instruction each, unlike exp and a division
    return root * root


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif ACTIVATION == "gelu_tanh":
        x *= sigmoid(x * (1.59576912 + 0.0713548163 * x * x))
    elif ACTIVATION == "silu":
        x *= sigmoid(x)
    elif ACTIVATION == "sigmoid":
        x = sigmoid(x)
    elif ACTIVATION == "tanh":
        x = 2 * sigmoid(2 * x) - 1
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(ACTIVATION == "")
    return x


@triton.jit
def apply_gate(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "swiglu_oai":
        gate = tl.minimum(gate, 7.0)
        result = gate * sigmoid(1.702 * gate) * (tl.minimum(tl.maximum(up, -7.0), 7.0) + 1)
    else:
        result = activate(gate, ACTIVATION) * up
    return result


@triton.jit
def load_groups(groups, super_blocks, at, mask, GROUP: tl.constexpr):
    """`at` counts groups from the matrix's start. A K-quant's two levels are joined in 64 bits."""
    group = tl.load(groups + at, mask, 0)
    if super_blocks is not None:
        factors = tl.load(super_blocks + at // (_SUPER_BLOCK // GROUP), mask, 0)
        group = factors.to(tl.int64) << 32 | group.to(tl.uint16, bitcast=True).to(tl.int64)
    return group


@triton.jit
def _k_product(groups, INDEX: tl.constexpr):
    factor = (groups >> (32 + 16 * INDEX)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return factor * (1 / 128) * (groups >> (8 * INDEX)).to(tl.int8).to(tl.float32)


@triton.jit
def minimum_of(groups):
    """A K-quant's weight is code * scale - minimum."""
    return _k_product(groups, 1)


@triton.jit
def six_bit_codes(words, high_bits, shift):
    """Those whose low bits lie `shift` bits up in `words`."""
    return ((words >> shift & 15) | (high_bits.to(tl.int16) >> shift // 2 & 3) << 4).to(tl.int16)


@triton.jit
def scale_of(groups, CODE: tl.constexpr):
    if CODE == "k":
        scale = _k_product(groups, 0)
    elif CODE == "mxfp4":
        scale = (groups.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif CODE == "nvfp4":
        scale = widen_e4m3(groups.to(tl.int32))
    else:
        scale = (groups & -8192).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def zero_of(groups):
    """Only integer codes have a zero point."""
    return (groups & 8191).to(tl.float32) * (1 / 32)


@triton.jit
def to_e4m3(x):
    if INTERPRETED:  # whose own conversion loses the carry when it rounds up
        bits = (x * 2.0**-120).to(tl.int32, bitcast=True)
        codes = (((bits & 0x7FFFFFFF) + 0x7FFFF + (bits >> 20 & 1)) >> 20) | (bits >> 24 & 0x80)
        x = codes.to(tl.int8).to(tl.float8e4nv, bitcast=True)
    return x.to(tl.float8e4nv)


@triton.jit
def widen_e4m3(codes):
    """From the low byte. Moved into a float16's place, such a code is its value over 256."""
    return (((codes & 0x7F) << 7) | ((codes & 0x80) << 8)).to(tl.int16).to(tl.float16, bitcast=True).to(
        tl.float32
    ) * 256


@triton.jit
def dequantize(words, groups, shift, BITS: tl.constexpr, CODE: tl.constexpr):
    """The float32 weights whose codes lie `shift` bits up in `words`."""
    codes = (words.to(tl.int32) >> shift) & (2**BITS - 1)
    if CODE == "e4m3" or CODE == "e4m3_rows":
        values = widen_e4m3(codes)
    elif CODE == "mxfp4" or CODE == "nvfp4":  # in a float16's place, a code is its value over 2**14
        halves = (((codes & 7) << 9) | ((codes & 8) << 12)).to(tl.int16).to(tl.float16, bitcast=True)
        values = halves.to(tl.float32) * 2.0**14
    elif CODE == "k":
        values = codes.to(tl.float32)
    else:
        # A code set into the mantissa of 2**18 is that much more, which avoids a slow conversion.
        values = ((codes << 5) | 0x48800000).to(tl.float32, bitcast=True) - (zero_of(groups) + 2.0**18)
    values *= scale_of(groups, CODE)
    return values - minimum_of(groups) if CODE == "k" else values
