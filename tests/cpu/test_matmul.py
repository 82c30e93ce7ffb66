import hashlib
from dataclasses import replace

import numpy as np
import pytest

from octavo.backends.cpu import _native
from octavo.backends.cpu.weight_cache import FORMAT_VERSION
from octavo.backends.cpu.weights import padded
from octavo.loader.weights import QuantFormat, make_quantized_weight
from tests.cpu.helpers import buffer_of, ints, relative_error

TOLERANCE = {"float32": 3e-6, "bfloat16": 5e-3, "int8": 0.02, "int4": 0.1}
every_format = pytest.mark.parametrize("format", TOLERANCE)


def source(weights):
    return _native.Source(weights.astype(np.float32), _native.Type.float32)


def pack(runtime, format, weights, up=None, bias=None):
    layout = _native.WeightFormat[format], *weights.shape, up is not None
    bias = None if bias is None else np.pad(bias, (0, 32)).astype(np.float32)
    matrix = runtime.matrix(_native.allocate(runtime.matrix_bytes(*layout)), *layout, bias)
    runtime.pack(matrix, source(weights), None if up is None else source(up), np.ones(padded(layout[2]), np.float32))
    return matrix


def multiply(runtime, x, matrices, outputs, gains=1, epsilon=None, residual=None, activation="none", cap=0):
    rows, width = x.shape
    out = buffer_of(np.full((rows, outputs), np.nan) if residual is None else residual)
    multipliers = np.pad(gains * np.ones(width), (0, padded(width) - width)).astype(np.float32)
    program = _native.Program(runtime, 1024, 1)
    program.linear(
        out,
        buffer_of(x),
        multipliers,
        epsilon,
        matrices,
        None if residual is None else out,
        _native.Activation[activation],
        cap,
    )
    program.run(ints([0] * rows), ints([0]), ints([rows]), ints([[0]]), ints([]))
    return out[:, :outputs]


def hadamard(size):
    return np.where(np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) % 2, -1.0, 1.0)


@every_format
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 64, 960), (3, 1130, 224), (13, 101, 72), (30, 40, 4672), (300, 70, 160)]
)
def test_a_product_matches_numpy(runtime, format, rows, outputs, inputs):
    rng = np.random.default_rng(rows)
    x, weights = rng.standard_normal((rows, inputs)), rng.standard_normal((outputs, inputs))
    got = multiply(runtime, x, [pack(runtime, format, weights)], outputs)
    assert relative_error(got, x @ weights.T) < TOLERANCE[format] * 1.3


@every_format
def test_norm_biases_and_residual_are_applied_across_parts_of_odd_widths(runtime, format):
    rng = np.random.default_rng(0)
    x, gains, residual = 50 * rng.standard_normal((7, 200)), rng.uniform(0.5, 2, 200), rng.standard_normal((7, 77))
    weights, bias = rng.standard_normal((77, 200)) / 14, rng.standard_normal(77)
    parts = [pack(runtime, format, weights[part], bias=bias[part]) for part in (slice(0, 41), slice(41, 77))]
    normed = x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 100) * gains
    got = multiply(runtime, x, parts, 77, gains, 100.0, residual)
    assert relative_error(got, residual + normed @ weights.T + bias) < TOLERANCE[format]


@every_format
@pytest.mark.parametrize("gain", [1, 1000])
def test_a_gated_matrix_gives_silu_of_the_gate_times_up(runtime, format, gain):
    rng = np.random.default_rng(1)
    x, (gate, up) = gain * rng.standard_normal((5, 128)), rng.standard_normal((2, 300, 128)) / 11
    expected = (g := x @ gate.T) * (1 + np.tanh(g / 2)) / 2 * (x @ up.T)
    got = multiply(runtime, x, [pack(runtime, format, gate, up)], 300, activation="silu")
    assert relative_error(got, expected) < 2 * TOLERANCE[format]


@pytest.mark.parametrize("gain", [1, 1e6])
def test_gelu_and_the_cap_follow_the_bias(runtime, gain):
    rng = np.random.default_rng(1)
    x, weights, bias = gain * rng.standard_normal((5, 64)), rng.standard_normal((70, 64)) / 4, rng.standard_normal(70)
    y, matrices = x @ weights.T + bias, [pack(runtime, "float32", weights, bias=bias)]
    gelu = y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2
    assert relative_error(multiply(runtime, x, matrices, 70, activation="gelu_tanh"), gelu) < 3e-6
    assert relative_error(multiply(runtime, x, matrices, 70, cap=3), 3 * np.tanh(y / 3)) < 3e-6
    assert np.isnan(multiply(runtime, x * np.nan, matrices, 70, cap=3)).all()


@pytest.mark.parametrize(
    ("format", "quant_format"),
    [
        ("grouped4", QuantFormat("whole", 4, 128)),
        (
            "grouped4",
            QuantFormat("fraction", 4, 32, np.random.default_rng(0).permutation(1280).astype(np.int32).tobytes()),
        ),
        ("grouped6", QuantFormat("whole", 6, 16)),
        ("grouped6", QuantFormat("whole", 6, 64)),
        ("grouped8", QuantFormat("whole", 8, 128)),
        ("e4m3", QuantFormat("e4m3", 8, 128)),
    ],
    ids=["4-bit", "4-bit-reordered", "6-bit", "6-bit-groups-of-64", "8-bit", "e4m3"],
)
def test_a_checkpoints_codes_match_numpy_at_full_range_and_in_any_batch(runtime, format, quant_format):
    rng, top = np.random.default_rng(7), 2**quant_format.bits - 1
    x, codes = rng.standard_normal((29, 1280)), rng.integers(top + 1, size=(41, 1280), dtype=np.uint8)
    x[0], codes[0] = -1, top
    scales, zeros = rng.standard_normal((41, 1280 // quant_format.group)), rng.uniform(0, top, (41, 1))
    zeros = {"whole": zeros.round(), "fraction": zeros, "e4m3": 0}[quant_format.kind]
    stored = make_quantized_weight(quant_format, codes, scales, zeros, quant_format.group)
    layout = _native.WeightFormat[format], 41, 1280, False
    matrix = runtime.matrix(
        _native.allocate(runtime.matrix_bytes(*layout, quant_format.group)),
        *layout,
        None,
        quant_format.group,
        quant_format.columns,
    )
    kind = _native.Type["e4m3" if format == "e4m3" else "codes"]
    runtime.pack(matrix, _native.Source(stored.codes, kind, stored.words), None, np.ones(1280, np.float32))
    got = multiply(runtime, x, [matrix], 41)
    assert relative_error(got, x @ stored.to_float32().T) < 1e-4
    assert np.array_equal(got[-1:], multiply(runtime, x[-1:], [matrix], 41))


@pytest.mark.parametrize("group", [32, 16], ids=["mxfp4", "nvfp4"])
def test_fp4_codes_match_numpy_at_full_range_and_in_any_batch(isa, group):
    rng, inputs = np.random.default_rng(8), 32 * 57  # several blocks, and a last set of groups that is not full
    # Whole numbers up to 127 in every group, so that quantizing the inputs loses nothing.
    x = rng.integers(-127, 128, (270, inputs)).astype(float)
    x[:, ::16], x[0], x[1] = 127, 127, -127
    codes = rng.integers(16, size=(530, inputs), dtype=np.uint8)
    codes[0], codes[1] = 7, 15
    shape = len(codes), inputs // group
    scales = 2.0 ** rng.integers(-9, 5, shape) * (rng.integers(8, size=shape) if group == 16 else 1)
    stored = make_quantized_weight(QuantFormat("e2m1", 4, group), codes, scales, 0, group)
    stored = replace(stored, scale=0.3 if group == 16 else 1.0)
    runtime, layout = _native.Runtime(isa, 2), (_native.WeightFormat.e2m1, *codes.shape, False)
    matrix = runtime.matrix(_native.allocate(runtime.matrix_bytes(*layout, group)), *layout, None, group)
    weights, ones = _native.Source(codes, _native.Type.e2m1, stored.words, stored.scale), np.ones(inputs, np.float32)
    runtime.pack(matrix, weights, None, ones)
    got = multiply(runtime, x, [matrix], len(codes))
    assert relative_error(got, x @ stored.to_float32().T) < 1e-5
    for rows in (1, 3, 6, 13):
        assert np.array_equal(got[-rows:], multiply(runtime, x[-rows:], [matrix], len(codes)))

    layout = _native.WeightFormat.float32, *codes.shape, False  # as with --quantization, which decodes them
    runtime.pack(
        decoded := runtime.matrix(_native.allocate(runtime.matrix_bytes(*layout)), *layout, None), weights, None, ones
    )
    assert relative_error(multiply(runtime, x[:5], [decoded], len(codes)), got[:5]) < 1e-5


def test_full_range_bytes_at_the_widest_input_neither_saturate_nor_overflow(runtime):
    # These rotate into +127 or -127 everywhere.
    signs = np.stack(
        [np.ones(65536), -np.ones(65536), np.resize([1.0, -1.0], 65536), np.resize([1.0, 1, -1, -1], 65536)]
    )
    vectors = (signs.reshape(-1, 512) @ hadamard(512)).reshape(signs.shape)
    for x in (vectors, np.tile(vectors, (5, 1))):  # many rows take another kernel
        got = multiply(runtime, x, [pack(runtime, "int8", vectors)], 4)
        np.testing.assert_allclose(got, x @ vectors.T, rtol=0.005)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_chunk_times_itself_does_not_overflow_however_its_length_is_spread(runtime, format):
    # A dot product is largest when both sides point the same way. AVX2 sums a chunk's products in 16 bits.
    rng = np.random.default_rng(5)
    rotated = np.zeros((256, 512))
    kept = rng.random((256, 32)) < rng.uniform(0.05, 1.2, (256, 1))
    rotated[:, 64:96] = np.where(kept, rng.uniform(0.7, 1, (256, 32)), 0.01) * rng.choice([-1, 1], (256, 1))
    rotated[128:] *= rng.choice([-1, 1], (128, 512))
    vectors = rotated @ hadamard(512)
    got = multiply(runtime, vectors, [pack(runtime, format, vectors)], 256)
    # 4-bit codes clip such lopsided weights badly, but an overflow would turn the sign.
    np.testing.assert_allclose(np.diag(got), np.square(vectors).sum(1), rtol=0.02 if format == "int8" else 0.75)


@every_format
def test_a_nan_weight_spoils_only_its_own_output(runtime, format):
    x, weights = np.random.default_rng(6).standard_normal((2, 20, 64))
    weights[3, 5] = np.nan
    got = multiply(runtime, x, [pack(runtime, format, weights)], 20)
    assert np.array_equal(np.isnan(got), np.isnan(x @ weights.T))


def test_four_bit_codes_reach_both_ends_of_a_byte_without_wrapping(runtime):
    rng = np.random.default_rng(2)
    rotated = np.concatenate([rng.choice([-1.0, 1], (16, 512)), rng.uniform(-1, 1, (16, 512)) ** 5])
    weights = rotated @ hadamard(512)
    got = multiply(runtime, hadamard(512) / 512, [pack(runtime, "int4", weights)], 32).T
    assert np.abs(got - rotated).max() < 0.15


@every_format
def test_huge_tiny_zero_and_nan_rows_leave_each_other_alone(runtime, format):
    rng = np.random.default_rng(3)
    x, weights = rng.standard_normal((6, 256)), rng.standard_normal((48, 256))
    x *= np.array([1e15, 1e-9, 1, 0, 1, 1])[:, None]
    x[2, 7], x[4, 0], x[5, 255] = 3e4, np.nan, np.inf
    got = multiply(runtime, x, [pack(runtime, format, weights)], 48)
    assert relative_error(got[:3], x[:3] @ weights.T) < 1.5 * TOLERANCE[format]
    assert not got[3].any()
    assert not np.isfinite(got[4:]).any()


@every_format
def test_a_row_is_the_same_bits_in_any_batch_on_any_number_of_threads(isa, format):
    rng = np.random.default_rng(4)
    x, weights = rng.standard_normal((270, 2304)), rng.standard_normal((50, 2304))
    results = []
    for threads, rows in [(1, 1), (2, 2), (5, 11), (2, 13), (16, 50), (3, 270)]:
        runtime = _native.Runtime(isa, threads)
        results.append(multiply(runtime, x[-rows:], [pack(runtime, format, weights)], 50, epsilon=1e-5)[-1])
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.skipif("amx" not in _native.instruction_sets(), reason="needs AMX; the self-check has a model of it")
@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("seed", range(12))
def test_amx_gives_the_bits_of_vnni(format, seed):
    rng = np.random.default_rng(seed)
    rows, outputs, inputs = rng.integers(1, 40 if seed % 2 else 700), rng.integers(1, 100), 64 * rng.integers(1, 70)
    x, (weights, up) = rng.standard_normal((rows, inputs)), rng.standard_normal((2, outputs, inputs))
    options = {"activation": "silu"} if seed % 3 else {"residual": rng.standard_normal((rows, outputs))}
    amx, vnni = (
        multiply(runtime, x, [pack(runtime, format, weights, up if seed % 3 else None)], outputs, **options)
        for runtime in (_native.Runtime("amx", 1 + seed % 4), _native.Runtime("avx512", 1))
    )
    np.testing.assert_array_equal(amx, vnni)


@pytest.mark.parametrize("type", ["float16", "bfloat16"])
def test_every_16_bit_value_is_widened_exactly(runtime, type):
    table = np.resize(np.arange(65536, dtype=np.uint16), (656, 101))
    expected = table.view(np.float16) if type == "float16" else (table.astype(np.uint32) << 16).view(np.float32)
    out, program = buffer_of(np.zeros(table.shape)), _native.Program(runtime, 1024, 1)
    program.embed(out, _native.Source(table, _native.Type[type]))
    program.run(ints(range(656)), ints([0]), ints([656]), ints([[0]]), ints([]))
    np.testing.assert_array_equal(out[:, :101], expected)


PACKED_DIGESTS = {
    1: {
        "amx": "2cf06d1e",
        "avx512_bf16": "2cf06d1e",
        "avx512": "2cf06d1e",
        "avx_vnni": "88e82687",
        "avx2": "e8fec8b4",
        "portable": "77c37eb2",
    },
}


def test_the_packed_bytes_change_only_with_the_format_version(isa, runtime):
    """A cached entry in an older layout would pass its checksum, and serve nonsense."""
    if isa not in PACKED_DIGESTS[FORMAT_VERSION]:
        pytest.skip(f"no digest has been recorded for {isa}")
    weights, digest = (np.arange(40 * 2048).reshape(40, 2048) ** 2 % 251 - 125) / 64, hashlib.sha256()
    for format in ("int8", "int4"):
        layout = _native.WeightFormat[format], *weights.shape, True
        panels = _native.allocate(runtime.matrix_bytes(*layout))
        runtime.pack(
            runtime.matrix(panels, *layout, None), source(weights), source(-weights), np.ones(2048, np.float32)
        )
        digest.update(panels)
    assert digest.hexdigest()[:8] == PACKED_DIGESTS[FORMAT_VERSION][isa]


@pytest.mark.parametrize("formats", [("int4", "int8"), ("int8", "int4")])
@pytest.mark.parametrize("rows", range(1, 8))
def test_matrices_of_four_and_eight_bits_share_their_inputs(isa, formats, rows):
    runtime, rng = _native.Runtime(isa, 1), np.random.default_rng(5)
    x, weights = rng.standard_normal((rows, 256)), rng.standard_normal((1024, 256))
    matrices = [pack(runtime, format, weights) for format in formats]
    apart = np.hstack([multiply(runtime, x, [matrix], 1024) for matrix in matrices])
    assert np.array_equal(multiply(runtime, x, matrices, 2048), apart)
