import numpy as np
import pytest

from octavo.backends.cpu import _native
from octavo.backends.cpu.lowering import new_buffer
from tests.cpu.helpers import buffer_of, ints, relative_error

TOLERANCE = {"float32": 2e-5, "bfloat16": 0.015, "int16": 0.003, "int8": 0.04}
every_format = pytest.mark.parametrize("format", TOLERANCE)


class Layer:
    """One attention op with a pool of its own."""

    def __init__(self, runtime, format, heads, kv_heads, size, window=1 << 30, block_size=16, pairs=None, **options):
        self.heads, self.kv_heads, self.size, self.window = heads, kv_heads, size, window
        self.frequencies = 1e4 ** -np.linspace(0, 1, pairs or size // 2, dtype=np.float32)
        self.width = (heads + 2 * kv_heads) * size
        self.qkv, self.out = buffer_of(np.zeros((800, self.width))), new_buffer(800, heads * size)
        format, cos_sin = _native.CacheFormat[format], new_buffer(800, size)
        kv_cache = _native.allocate(200 * block_size // 16 * kv_heads * runtime.kv_block_bytes(format, size))
        self.program = _native.Program(runtime, block_size, 200)
        self.program.cos_sin(cos_sin, self.frequencies.tolist(), 1.0)
        shape = heads, kv_heads, size, len(self.frequencies)
        self.program.attention(self.out, self.qkv, cos_sin, kv_cache, format, *shape, size**-0.5, window, **options)

    def run(self, *spans, **inputs):
        """Each span is (its rows of qkv, start, blocks)."""
        rows = np.concatenate([qkv for qkv, _, _ in spans])
        self.qkv[: len(rows), : self.width] = rows
        tables = ints([np.pad(blocks, (0, 200 - len(blocks)), constant_values=-1) for _, _, blocks in spans])
        starts, lengths = ints([start for _, start, _ in spans]), ints([len(qkv) for qkv, _, _ in spans])
        self.program.run(ints([0] * len(rows)), starts, lengths, tables, ints([]), **inputs)
        return self.out[: len(rows), : self.heads * self.size].copy()

    def expected(self, qkv, visible=None, bias=0):
        positions, pairs = np.arange(len(qkv)), len(self.frequencies)
        heads = qkv.astype(np.float64).reshape(len(qkv), -1, self.size).transpose(1, 0, 2)
        turned = heads[: self.heads + self.kv_heads]
        angles = positions.astype(np.float32)[:, None] * self.frequencies
        z = (turned[..., :pairs] + 1j * turned[..., pairs : 2 * pairs]) * np.exp(1j * angles.astype(np.float64))
        turned[..., :pairs], turned[..., pairs : 2 * pairs] = z.real, z.imag
        q, (k, v) = heads[: self.heads], np.split(heads[self.heads :].repeat(self.heads // self.kv_heads, 0), 2)
        behind = positions[:, None] - positions
        visible = (behind >= 0) & (behind < self.window) if visible is None else visible
        scores = np.where(visible, q @ k.transpose(0, 2, 1) * self.size**-0.5 + bias, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(len(qkv), -1)


@every_format
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 1, 64), {}),
        ((2, 2, 128), {"block_size": 48, "pairs": 45}),
        ((7, 1, 96), {"window": 70}),
        ((4, 2, 20), {"window": 1}),
        ((1, 1, 256), {}),
    ],
)
def test_attention_matches_numpy(runtime, format, shape, options):
    layer, rng = Layer(runtime, format, *shape, **options), np.random.default_rng(0)
    qkv = rng.standard_normal((330, layer.width), np.float32)
    assert relative_error(layer.run((qkv, 0, rng.permutation(200))), layer.expected(qkv)) < TOLERANCE[format]


@every_format
@pytest.mark.parametrize("kind", ["two-way window", "images", "encoder's keys", "decoder's keys", "position bias"])
def test_other_masks_match_numpy(runtime, format, kind):
    rng, (query, key) = np.random.default_rng(0), np.indices((330, 330))
    last = np.arange(330, dtype=np.int32)
    last[50:140], last[200:203] = 139, 202
    table = rng.standard_normal((4, 41)).astype(np.float32)
    padded = np.pad(table, ((0, 0), (_native.TILE_TOKENS,) * 2), "edge")
    options, visible = {
        "two-way window": ({"causal": False, "window": 70}, abs(query - key) < 70),
        "images": ({"bidirectional_media": True, "window": 60}, (key <= last[:, None]) & (query - key < 60)),
        "encoder's keys": ({"end_key": 100}, key <= np.minimum(query, 99)),
        "decoder's keys": ({"first_key": 130}, (key <= query) & (key >= np.minimum(query, 130))),
        "position bias": ({"causal": False, "position_bias": padded}, key >= 0),
    }[kind]
    layer = Layer(runtime, format, 4, 2, 64, **options)
    qkv = rng.standard_normal((330, layer.width), np.float32)
    expected = layer.expected(qkv, visible, table[:, (key - query + 20).clip(0, 40)] * (kind == "position bias"))
    assert relative_error(layer.run((qkv, 0, rng.permutation(200)), last_visible=last), expected) < TOLERANCE[format]


@every_format
def test_extreme_values_do_not_overflow(runtime, format):
    layer = Layer(runtime, format, 1, 1, 64, pairs=1)
    flat = np.ones((200, 192), np.float32)  # every product and every weight at its largest
    flat[:, [0, 1, 64, 65]] = 0
    flat[:, 128:] *= np.resize([3e8, -3e8], 64)
    peaked = np.random.default_rng(1).standard_normal((200, 192), np.float32)
    peaked[:, 5], peaked[0, 69], peaked[0, 128:] = 300, 300, peaked[0, 128:] * 1e-6  # a sink with a tiny value
    for qkv in (flat, peaked):
        assert relative_error(layer.run((qkv, 0, range(13))), layer.expected(qkv)) < TOLERANCE[format]
    assert not layer.run((np.zeros((70, 192)), 0, range(13))).any()


@every_format
def test_scores_that_keep_rising_rescale_what_came_before(runtime, format):
    layer = Layer(runtime, format, 5, 1, 64, pairs=1)
    qkv = np.zeros((300, layer.width), np.float32)
    qkv[:, 5:320:64], qkv[:, 325] = 32, np.arange(300) // 50 * 4  # 16 nats higher every 50 tokens
    qkv[:, 384:] = np.random.default_rng(1).standard_normal((300, 64))
    assert relative_error(layer.run((qkv, 0, range(19))), layer.expected(qkv)) < TOLERANCE[format]


@every_format
def test_a_nan_value_reaches_exactly_the_tokens_that_see_it(runtime, format):
    layer = Layer(runtime, format, 2, 1, 64, window=30)
    qkv = np.random.default_rng(2).standard_normal((100, layer.width))
    qkv[50, -1] = np.nan
    assert np.flatnonzero(np.isnan(layer.run((qkv, 0, range(7)))).any(1)).tolist() == list(range(50, 80))


@every_format
def test_nan_left_in_a_block_does_not_reach_its_next_owner(runtime, format):
    layer = Layer(runtime, format, 2, 1, 64)
    qkv = np.random.default_rng(2).standard_normal((21, layer.width))
    clean = layer.run((qkv, 0, [0, 1]))
    assert np.isnan(layer.run((np.full((32, layer.width), np.nan), 0, [0, 1]))).all()
    np.testing.assert_array_equal(layer.run((qkv, 0, [0, 1])), clean)


@every_format
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_row_is_the_same_bits_alone_chunked_split_or_sharing_a_prefix(isa, format, threads):
    rng = np.random.default_rng(3)
    alone = Layer(_native.Runtime(isa, 1), format, 6, 2, 64)
    layer = Layer(_native.Runtime(isa, threads), format, 6, 2, 64)
    trunk = rng.standard_normal((640, layer.width))
    forks = [592, 592, 288, 16, 0]  # where each sequence leaves the trunk
    sequences = [np.concatenate([trunk[:fork], rng.standard_normal((40, layer.width))]) for fork in forks]
    tables = [[*range(fork // 16), *range(100 + 5 * i, 105 + 5 * i)] for i, fork in enumerate(forks)]
    expected = [alone.run((qkv, 0, range(50))) for qkv in sequences]

    done = 0
    for length in (1, 70, 5, 516):
        np.testing.assert_array_equal(
            layer.run((trunk[done : done + length], done, range(40))), expected[0][done : done + length]
        )
        done += length
    ends = list(forks)
    for most in (1, 20, 1, 3, 1, 1, 12):
        spans = [(i, ends[i], ends[i] + rng.integers(1, most + 1)) for i in rng.permutation(len(forks))]
        got = layer.run(*((sequences[i][start:end], start, tables[i]) for i, start, end in spans))
        np.testing.assert_array_equal(got, np.concatenate([expected[i][start:end] for i, start, end in spans]))
        for i, _, end in spans:
            ends[i] = end


@pytest.mark.parametrize(
    ("start", "blocks", "complaint"),
    [(0, [200], "outside the pool"), (16, [0], "outside the pool"), (-1, [0], "before"), (3200, [0], "past its block")],
)
def test_a_step_outside_the_pool_is_refused(runtime, start, blocks, complaint):
    with pytest.raises(ValueError, match=complaint):
        Layer(runtime, "int16", 1, 1, 32).run((np.zeros((1, 96)), start, blocks))
