"""Each kernel against torch. The shapes are a real model's on a card, and small ones under the interpreter."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from octavo.backends.cuda.gpu import Gpu
from octavo.backends.cuda.inputs import AttentionPlanner, InputBuffers
from octavo.backends.cuda.kernels import attention, moe, recurrent, rowwise
from octavo.backends.cuda.kernels.attention import KVCacheTensor, RopeTables, rope_and_cache
from octavo.backends.cuda.kernels.matmul import ROW_CLASSES, linear, persistent_matmul
from octavo.backends.cuda.kernels.matvec import NormWeights, matvec
from octavo.backends.cuda.layout import DENSE
from octavo.backends.cuda.sampler import MAX_SEARCHED_LOGPROBS, CudaSampler
from octavo.backends.cuda.weights import Matrix, pack, quantize, quantize_fp8, read_quantized
from octavo.core.batch import (
    NO_STATE,
    NO_TOKEN,
    BlockTables,
    ForwardBatch,
    LogitEdits,
    SamplingMetadata,
    TokenBitmasks,
    full_block_table_updates,
)
from octavo.loader.weights import MXFP4, NVFP4
from octavo.models.program import (
    ALL_POSITIONS,
    Attention,
    AttentionHeads,
    CacheSpec,
    CausalConv1d,
    GatedDeltaRule,
    MoE,
    RotaryEmbedding,
    Routing,
    SelectiveScan,
    StateHeads,
    Value,
    Weight,
)
from tests.gpu_check import reference
from tests.gpu_check.reference import SkippedError, expect, expect_close
from tests.gpu_check.shapes import Q4_K, Q6_K, random_codes

_TOLERANCE = {torch.bfloat16: 0.02, torch.float16: 0.003, torch.float32: 1e-4}
_KV_TOLERANCE = {"plain": 0.0, "int8": 0.04, "e4m3": 0.08, "e5m2": 0.16}


def _random(gpu: Gpu, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=gpu.device).to(dtype)


def _matrix(dense: torch.Tensor, bits: int | str) -> Matrix:
    return Matrix(dense) if bits == DENSE else quantize_fp8(dense) if bits == "fp8" else quantize(dense, bits)


def _gated(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def _rounded(gpu: Gpu, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """The rows as a product sees them."""
    if not (matrix.fp8 and gpu.multiplies_fp8(x.dtype)):
        return x.float()
    codes, scales = rowwise.operand(gpu, x, matrix)
    rounded = codes.float().view(len(x), -1, 64, 2).mT.flatten(1) * scales[:, None]
    expect_close(rounded, x.float(), 0.04, "a row in FP8")
    return rounded


def matrices(gpu: Gpu, dtype: torch.dtype, bits: int | str, inputs: int) -> None:
    original = _random(gpu, dtype, 2004 if gpu.real else 76, inputs) * inputs**-0.5
    matrix = _matrix(original, bits)
    tolerance = {"fp8": 0.03, 4: 0.1, 8: 0.007, DENSE: 0.0}[bits]
    expect_close(reference.dense(matrix).flatten(), original.float().flatten(), tolerance, "the matrix")
    _products(gpu, dtype, matrix)


def stored_codes(gpu: Gpu, dtype: torch.dtype, kind: str, bits: int, group: int, reordered: bool) -> None:
    outputs, inputs = (2016, 4096) if gpu.real else (20, 256)
    codes = torch.randint(2**bits, (outputs, inputs // group, group), device=gpu.device)
    scales = (torch.rand(codes.shape[:2], device=gpu.device) + 1).to(dtype).float() / 2**bits / 32
    zeros = torch.randint(2**bits * 32, scales.shape, dtype=torch.int32, device=gpu.device)
    if kind == "e4m3":
        codes[codes % 128 == 127] = 0  # NaN
    zeros &= {"whole": -32, "fraction": -1}.get(kind, 0)
    order = torch.randperm(inputs, dtype=torch.int32, device=gpu.device) if reordered else None
    _products(gpu, dtype, Matrix(pack(codes, bits), scales.view(torch.int32) | zeros, bits, kind, order))


def two_level_codes(gpu: Gpu, dtype: torch.dtype, name: str) -> None:
    """Two fused matrices, which in NVFP4 have different factors."""
    quant_format = {"MXFP4": MXFP4, "NVFP4": NVFP4, "Q4_K": Q4_K, "Q6_K": Q6_K}[name]
    inputs = (2816, 512) if quant_format.k_quant else (2880, 192)
    shape = (1008, inputs[0]) if gpu.real else (10, inputs[1])
    parts = {name: random_codes(quant_format, name, shape) for name in ("gate", "up")}
    stack = tuple(Weight(name, shape) for name in parts)
    matrix = read_quantized(gpu, SimpleNamespace(read_quantized=parts.get), stack, quant_format)
    _products(
        gpu, dtype, matrix, torch.tensor(np.vstack([part.to_float32() for part in parts.values()])).to(gpu.device)
    )


def _products(gpu: Gpu, dtype: torch.dtype, matrix: Matrix, weights: torch.Tensor | None = None) -> None:
    weights = reference.dense(matrix) if weights is None else weights
    outputs, inputs, tolerance = matrix.outputs, matrix.inputs, _TOLERANCE[dtype]
    x, gain = _random(gpu, dtype, 2 * ROW_CLASSES[-1] + 3 if gpu.real else 40, inputs), _random(gpu, dtype, inputs)
    bias, residual = _random(gpu, dtype, outputs), _random(gpu, dtype, 1, outputs)

    got = matvec(gpu, x[:1], matrix, bias=bias, residual=residual)
    expect_close(got, x[:1].float() @ weights.T + bias + residual, tolerance, "one row with a bias and a residual")
    got = matvec(gpu, x[:1], matrix, norm=NormWeights(gain, 1e-5), gate="silu")
    expect_close(
        got, _gated(reference.rms_norm(x[:1], gain, 1e-5) @ weights.T), tolerance, "one row with a norm and a gate"
    )

    def product(rows, bias, gate=None, invariant=False):
        return linear(gpu, rowwise.operand(gpu, x[:rows], matrix), matrix, dtype, bias, gate, invariant)

    wanted, whole = _rounded(gpu, x, matrix) @ weights.T, product(len(x), bias, invariant=True)
    for rows in (3, *(rows + 1 for rows in ROW_CLASSES if rows < len(x))):
        expect_close(product(rows, bias), wanted[:rows] + bias, tolerance, f"a product of {rows} rows")
        expect_close(product(rows, None, "silu"), _gated(wanted[:rows]), tolerance, f"a gated product of {rows} rows")
        expect(product(rows, bias, invariant=True).equal(whole[:rows]), "other rows change no bit")
    if matrix.order is not None:  # no embedding is
        return
    tokens = torch.tensor([5, ~1, outputs - 1, ~0], dtype=torch.int32, device=gpu.device)
    sampled = torch.tensor([NO_TOKEN, 9], dtype=torch.int32, device=gpu.device)
    expect_close(rowwise.embed(tokens, sampled, matrix, dtype), weights[[5, 9, -1, 0]], tolerance, "the embedding")


def norm(gpu: Gpu, dtype: torch.dtype) -> None:
    width, tolerance = 3584 if gpu.real else 200, _TOLERANCE[dtype]
    x, residual, gain = _random(gpu, dtype, 5, width), _random(gpu, dtype, 5, width), _random(gpu, dtype, width)
    total = x.float() + residual
    got = rowwise.normalize(gpu, x, NormWeights(gain, 1e-5), residual).data
    expect_close(got, reference.rms_norm(total, gain, 1e-5), tolerance, "the norm")
    expect_close(x, total, tolerance, "the residual stream")


def persistent_product(gpu: Gpu, dtype: torch.dtype, bits: int | str) -> None:
    if gpu.real and gpu.capability != 90:
        raise SkippedError("only Hopper runs this kernel")
    rows, inputs, width = (2500, 1024, 4872) if gpu.real else (130, 128, 136)
    inputs -= 24 * (bits == DENSE)
    x, matrix = _random(gpu, dtype, rows, inputs), _matrix(_random(gpu, dtype, 2 * width, inputs) * inputs**-0.5, bits)
    wanted, bias = _rounded(gpu, x, matrix) @ reference.dense(matrix).T, _random(gpu, dtype, 2 * width)
    multiply = functools.partial(persistent_matmul, gpu, rowwise.operand(gpu, x, matrix), matrix, dtype)
    expect_close(multiply(None, "silu"), _gated(wanted), _TOLERANCE[dtype], "the gated product")
    expect_close(multiply(bias, None), wanted + bias, _TOLERANCE[dtype], "the product")


def mixture(gpu: Gpu, dtype: torch.dtype, bits: int | str) -> None:
    count, chosen, width, inner, rows = (128, 8, 2048, 768, 300) if gpu.real else (5, 2, 128, 128, 45)
    stacks = (
        _random(gpu, dtype, count * outputs, inputs) * inputs**-0.5
        for outputs, inputs in ((2 * inner, width), (width, inner))
    )
    gated, down = (_matrix(stack, bits) for stack in stacks)
    x, residual = _random(gpu, dtype, 2, rows, width)
    scores = (torch.rand(rows, count, device=gpu.device).argsort(1) / 16).to(dtype)  # exact, and with no tie
    scores[-1] = torch.nan
    shares, picks = scores[:-1].float().softmax(1).topk(chosen)
    hidden = _gated(torch.einsum("rk,eok->ero", x[:-1].float(), reference.dense(gated).view(count, -1, width)))
    every = hidden @ reference.dense(down).view(count, width, inner).mT
    wanted = torch.einsum(
        "rc,rck->rk", shares / shares.sum(1, keepdim=True), every[picks, torch.arange(rows - 1)[:, None]]
    )

    op = MoE(
        Value(width), Value(width), Value(count), *[(Weight("", ()),)] * 3, "silu", Routing(chosen, True), Value(width)
    )
    residual /= 8
    whole = moe.fused_moe(gpu, op, x, scores, residual, moe.Experts(gated, down))
    expect_close(whole[:-1], wanted + residual[:-1], _TOLERANCE[dtype] + 0.08 * gated.fp8, "the mixture")
    expect(
        moe.fused_moe(gpu, op, x[:1], scores[:1], residual[:1], moe.Experts(gated, down)).equal(whole[:1]),
        "other rows change no bit",
    )


def routing(gpu: Gpu, experts: int, top_k: int, scoring: str, num_groups: int, top_groups: int) -> None:
    logits, (bias, scales) = _random(gpu, torch.float32, 5, experts), 0.3 * _random(gpu, torch.float32, 2, experts)
    bias, scales = (bias, None) if scoring == "sigmoid" else (None, scales.clone())
    logits[-1] = torch.nan
    rule = Routing(top_k, scoring == "sigmoid", scoring, 2.5, num_groups, top_groups)
    chosen, weights = moe.route(gpu, rule, logits, bias, scales)
    expect(len(set(chosen[-1].tolist()) & set(range(experts))) == top_k, "a row of NaN chooses distinct experts")
    got = torch.zeros_like(logits).scatter_(1, chosen.long(), weights)
    expect_close(got[:-1], reference.route(rule, logits[:-1], bias, scales), 1e-4, "each expert's weight")


def recurrence(gpu: Gpu, dtype: torch.dtype, kind: str) -> None:
    """Spans that begin from snapshots and overwrite their own slots give the bits of the whole sequence at once."""
    heads, rows = (StateHeads(16, 32, 128, 128), 300) if gpu.real else (StateHeads(1, 2, 24, 20), 9)
    width, unnamed = 2 * heads.key_width + heads.value_width, Weight("", ())
    if kind == "convolution":
        rows, weights = max(rows, 40), [_random(gpu, torch.float32, width, 1, 4), _random(gpu, torch.float32, width)]
        op = CausalConv1d(Value(width), Value(width), 0, Weight("", (width, 1, 4)), unnamed, "silu")
        inputs, kernel, wanted = [_random(gpu, dtype, rows, width)], recurrent.causal_conv1d, reference.causal_conv1d
    else:
        fields = Value(heads.value_width), Value(width), 0, Value(2 * heads.values), heads, unnamed, unnamed
        op = GatedDeltaRule(*fields) if kind == "delta rule" else SelectiveScan(*fields, unnamed, (0.1, 0.5))
        weights = [_random(gpu, torch.float32, heads.values) - 1.5 for _ in range(3)]  # slow decays
        weights[2] = None if kind == "delta rule" else weights[2]
        inputs = [_random(gpu, dtype, rows, width), _random(gpu, torch.float32, rows, 2 * heads.values)]
        kernel, wanted = recurrent.linear_attention, reference.linear_attention
    crowd = 40 if gpu.real else 1
    states = torch.full((5 + crowd, op.state_size), torch.nan, device=gpu.device)
    tables = BlockTables(3 + crowd, rows, rows, 1)
    buffers = InputBuffers(gpu, AttentionPlanner((1, 1), 1, rows, 1, invariant=True), 4 * rows, 1, tables)

    def run(*spans: tuple[int, int, int, dict[int, int]]) -> tuple[torch.Tensor, list[int]]:
        """A span is its start, its end, the slot that it reads, and the slots that get the states at some lengths."""
        starts, ends, reads = np.array([span[:3] for span in spans], np.int32).T
        positions = [at for start, end, *_ in spans for at in range(start, end)]
        writes = np.array([own.get(at + 1, NO_STATE) for start, end, _, own in spans for at in range(start, end)])
        blocks = full_block_table_updates(np.zeros((len(spans), 1)))
        batch = ForwardBatch(0 * writes, starts, ends - starts, *blocks, starts[:0], None, (), reads, writes)
        buffers.stage(batch, len(positions) + 2)
        padded = (torch.cat([x[positions], torch.nan * x[:2]]) for x in inputs)
        return kernel(gpu, op, *padded, states, buffers.arrays(len(positions) + 2), *weights)[:-2], positions

    whole, _ = run((0, rows, NO_STATE, {1: 1, 4: 2, rows - 3: 3}))
    expect_close(whole, wanted(op, *inputs, *weights), _TOLERANCE[dtype], "the whole sequence")
    for step in (
        [(1, 3, 1, {2: 1}), (4, rows - 1, 2, {5: 4, rows - 2: 2}), (rows - 3, rows - 2, 3, {})],
        [(2, 4, 1, {}), (rows - 2, rows, 2, {}), (0, 1, NO_STATE, {}), *((5, 6, 4, {6: 5 + i}) for i in range(crowd))],
    ):
        got, positions = run(*step)
        expect(got.equal(whole[positions]), f"the spans {step[:4]} change no bit")
    expect(states[0].isnan().all() and states[1:].isfinite().all(), "only the given slots are written")


def paged_attention(
    gpu: Gpu, dtype: torch.dtype, heads: AttentionHeads, format: str, window: int | None, sinks: bool = False
) -> None:
    """Prompts, then a step of decoding, drafts and a chunk, in which four spans share a prefix.

    On a card, the blocks lie beyond the first 2**31 elements of the cache. All others hold NaN.
    """
    block_size, far, prefix = 16, 5000 if gpu.real else 150, 272
    piece = 500 if gpu.real else 16  # rows of the reference: all scores at once would exceed a part's share of the card
    spans = [(far, 1), (37, 21), (0, 3), (prefix, 1), (prefix + 5, 3), (prefix + 20, 1), (prefix + 1, 2)]
    widest = max(far, prefix + 32) // block_size + 1
    base = (
        2**31 // ((1 if heads.latent else 2) * heads.kv * block_size * heads.size)
        if gpu.real and format != "plain"
        else 0
    )
    tables = base + np.random.default_rng(0).permutation(len(spans) * widest).reshape(len(spans), widest)
    tables[4:, : prefix // block_size] = tables[3, : prefix // block_size]
    cache = KVCacheTensor.allocate(
        gpu, int(tables.max()) + 1, block_size, CacheSpec(heads.kv, heads.size, latent=heads.latent), format, dtype
    )
    (cache.data if cache.scales is None else cache.scales).fill_(torch.nan)

    rope = RotaryEmbedding(tuple(1e4 ** (-2 * i / heads.size) for i in range((heads.size - heads.latent) // 2)), 1.1)
    width = (heads.queries + (1 if heads.latent else 2) * heads.kv) * heads.size
    sink_logits = 3 + _random(gpu, torch.float32, heads.queries) if sinks else None
    op = Attention(Value(heads.queries * heads.value_size), Value(width), 0, heads, rope, heads.size**-0.5, window)
    rope_tables = RopeTables.of(gpu, rope, widest * block_size)
    sequences = [_random(gpu, dtype, start + length, width) for start, length in spans]
    if format == "int8" and not heads.latent:  # as in real models, one channel of the keys is far larger than the rest
        for sequence in sequences:
            sequence.view(len(sequence), -1, heads.size)[:, : heads.queries, heads.size // 2 - 1 :: heads.size // 2] = 0
            sequence.view(len(sequence), -1, heads.size)[:, heads.queries : -heads.kv, -1] += 20
    for sequence in sequences[4:]:
        sequence[:prefix] = sequences[3][:prefix]

    tiles = attention.choose_tiles(gpu, heads, dtype, format, invariant=False)
    # With sinks, the items have twice as many rows as a tile, as if another layer's tiles were larger.
    tile_rows = tuple(max(tile.lanes * heads.kv // heads.queries, 1) * (1 + sinks) for tile in tiles)
    planner = AttentionPlanner(tile_rows, 66, block_size, 64, invariant=False)
    input_buffers = InputBuffers(
        gpu, planner, 2 * far + 2 * prefix, 1, BlockTables(len(spans), widest * block_size, block_size, 1)
    )
    parts = torch.full((planner.max_partials, heads.queries, heads.value_size + 4), torch.nan, device=gpu.device)

    def run(chosen: list[tuple[int, int, int]], padding: int, attend: bool) -> None:
        owners, starts, lengths = np.array(chosen, np.int32).T
        rows = int(lengths.sum())
        batch = ForwardBatch(
            np.zeros(rows, np.int32), starts, lengths, *full_block_table_updates(tables[owners]), starts[:0]
        )
        input_buffers.stage(batch, rows + padding)
        step = input_buffers.arrays(rows + padding)
        qkv = [sequences[owner][start : start + length] for owner, start, length in chosen]
        padded = torch.cat([*qkv, qkv[0].new_full((padding, width), torch.nan)])
        rope_and_cache(gpu, op, padded, (), rope_tables, step, cache)
        if attend:
            wanted = [
                reference.attention(op, sequences[owner][: min(at + piece, start + n)], at, (), sink_logits)
                for owner, start, n in chosen
                for at in range(start, start + n, piece)
            ]
            got = attention.attend(gpu, op, padded, cache, step, tiles, tile_rows, parts, sink_logits)[:rows]
            expect_close(got, torch.cat(wanted), _TOLERANCE[dtype] + _KV_TOLERANCE[format], f"attention over {chosen}")

    earlier = [(owner, prefix * (owner > 3), start - prefix * (owner > 3)) for owner, (start, _) in enumerate(spans)]
    run([span for span in earlier if span[2]], 0, attend=gpu.real)
    run([(owner, *span) for owner, span in enumerate(spans)], 8, attend=True)
    run([(0, *spans[0])], 0, attend=True)


def attention_masks(gpu: Gpu, kind: str) -> None:
    """What encoders, images and cross-attention need. A causal sequence is read in three steps."""
    heads, length = (AttentionHeads(16, 16, 72), 2600) if gpu.real else (AttentionHeads(2, 1, 24), 40)
    image, pairs, unnamed = range(length // 2, length - 3), heads.size // 2, Weight("", ())
    options = {
        "encoder": {"causal": False, "position_bias": unnamed, "buckets": (0, 1, 1, 2, 3, 4, 4)},
        "encoder with a window": {"causal": False, "sliding_window": length // 8},
        "image": {"bidirectional_tokens": len(image), "sliding_window": length // 4},
        "cross-attention": {"key_range": range(length // 2 - 2)},
        "after cross-attention": {"key_range": range(length // 2, ALL_POSITIONS.stop)},
    }[kind]
    rope = RotaryEmbedding(tuple(1e4 ** (-i / pairs) for i in range(pairs)), axes=tuple(i % 3 for i in range(pairs)))
    qkv, bias = _random(gpu, torch.bfloat16, length, (heads.queries + 2 * heads.kv) * heads.size), None
    op = Attention(Value(heads.queries * heads.size), Value(qkv.shape[1]), 0, heads, rope, heads.size**-0.5, None)
    op = dataclasses.replace(op, **options)
    ids, last_visible = np.random.default_rng(0).integers(0, length, (length, 3)), np.arange(length)
    last_visible[image] = image[-1]
    inputs = reference.Inputs(None, *(torch.tensor(each, device=gpu.device) for each in (ids, last_visible)))
    if op.position_bias:
        bias = _random(gpu, torch.float32, 5, heads.queries)
    wanted = reference.attention(op, qkv, bias=bias, inputs=inputs)

    blocks = -(-length // 16)
    cache = KVCacheTensor.allocate(gpu, blocks, 16, op.cache_spec, "plain", qkv.dtype)
    cache.data.fill_(torch.nan)
    tiles = attention.choose_tiles(gpu, heads, qkv.dtype, "plain", invariant=False)
    planner = attention.make_planner(gpu, {heads: tiles}, 16, 0, False, op.causal)
    buffers = InputBuffers(gpu, planner, length, 1, BlockTables(1, length, 16, 1), feature_width=1)
    parts = torch.full((planner.max_partials, heads.queries, heads.size + 4), torch.nan, device=gpu.device)
    weights = None, None if bias is None else attention.bias_by_distance(op, bias)
    for start, end in itertools.pairwise((0, image.start, length - 1, length) if op.causal else (0, length)):
        span, tables = np.array([[start], [end - start]]), full_block_table_updates(np.arange(blocks)[None])
        media = {"position_ids": ids[start:end], "last_visible": last_visible[start:end]}
        buffers.stage(ForwardBatch(0 * ids[start:end, 0], *span, *tables, span[0, :0], **media), end - start)
        step, rows = buffers.arrays(end - start), qkv[start:end].clone()
        rope_and_cache(gpu, op, rows, (), RopeTables.of(gpu, rope, length), step, cache)
        got = attention.attend(gpu, op, rows, cache, step, tiles, planner.tile_rows, parts, *weights)
        expect_close(got, wanted[start:end], _TOLERANCE[qkv.dtype], f"attention from position {start}")


def _draws(rows: int, **changes: Any) -> SamplingMetadata:
    ones, zeros = np.ones(rows, np.float32), np.zeros(rows, np.int32)
    seeds = np.arange(rows, dtype=np.uint64) << np.uint64(40)
    plain = SamplingMetadata(0 * ones, ones, zeros, 0 * ones, seeds, zeros, zeros + NO_TOKEN, zeros - 1)
    for name, value in changes.items():
        if (array := getattr(plain, name)) is not None:
            changes[name] = np.full(rows, value, array.dtype)
    return dataclasses.replace(plain, **changes)


def greedy_and_scores(gpu: Gpu) -> None:
    vocabulary = 128256 if gpu.real else 300
    logits = 3 * _random(gpu, torch.float32, 7, vocabulary)
    logits[0, [17, 250]] = 30  # a tie
    logits[1, 200] = torch.nan
    logits[4, :3] = torch.tensor([40.0, 36.0, -2.0])
    bits = np.zeros((2, -(-vocabulary // 32)), np.uint32)
    bits[1, 1] = 0x80000005  # row 2 may draw nothing, and row 3 tokens 32, 34 and 63
    edit_values = np.array([[-np.inf, 0, 32], [1, 2, 1], [0, 1, 0.5]], np.float32)
    edits = LogitEdits(np.full(3, 4, np.int32), np.arange(3, dtype=np.int32), *edit_values)
    wanted = np.array([2, 1, 1, 5, 3, 0, MAX_SEARCHED_LOGPROBS + 1])
    given = [NO_TOKEN] * 5 + [123, NO_TOKEN]
    metadata = _draws(
        7, logprobs=wanted, given=given, masks=TokenBitmasks(np.array([2, 3], np.int32), bits), edits=edits
    )
    samples = CudaSampler(gpu, vocabulary, 7).sample(logits.clone(), metadata).result()

    logits[3, [token for token in range(vocabulary) if token not in (32, 34, 63)]] = -torch.inf
    tokens = [17, NO_TOKEN, NO_TOKEN, int(logits[3].argmax()), 2, 123, int(logits[6].argmax())]
    expect(samples.tokens.tolist() == tokens, f"the tokens {samples.tokens.tolist()} are {tokens}")
    scores = samples.scores
    assert scores is not None
    for row in (0, 3, 4, 5, 6):
        logprobs, count = logits[row].log_softmax(0).cpu().numpy(), wanted[row]
        top = logits[row].argsort(descending=True, stable=True)[:count].tolist()
        expect(scores.top_ids[row, :count].tolist() == top, f"row {row} has the right alternatives")
        got = [scores.logprobs[row], *scores.top_logprobs[row, :count]]
        expect(np.allclose(got, logprobs[[tokens[row], *top]], atol=1e-4), f"row {row} has raw log-probabilities")
        expect(scores.ranks[row] == 1 + (logits[row] > logits[row, tokens[row]]).sum().item(), "the rank is right")


def random_draws(gpu: Gpu, top_k: int, top_p: float, min_p: float) -> None:
    rows, vocabulary, temperature = (4096, 50257, 0.8) if gpu.real else (40 if top_k or top_p < 1 else 100, 200, 0.8)
    logits = _random(gpu, torch.float32, vocabulary) - 12
    likely = torch.randperm(vocabulary)[:6].tolist()
    logits[likely] = torch.tensor([0.0, -0.2, -0.4, -0.6, -0.8, -1.0], device=gpu.device)
    chances, order = (logits.double() / temperature).softmax(0).sort(descending=True)
    chances = chances[chances >= min_p * chances[0]][: top_k or None]
    chances = chances[chances.cumsum(0) - chances < top_p * chances.sum()]
    expected = np.zeros(vocabulary)
    expected[order[: len(chances)].tolist()] = (rows * chances / chances.sum()).tolist()

    metadata = _draws(
        rows, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, positions=np.arange(rows) % 3
    )
    tokens = CudaSampler(gpu, vocabulary, rows).sample(logits.repeat(rows, 1), metadata).result().tokens
    counts = np.bincount(tokens, minlength=vocabulary)
    expect((expected[tokens] > 0).all(), "only tokens that pass the filters are sampled")
    expect((counts[expected > 5] > 0).all(), "every likely token is sampled")
    expect(
        (abs(counts - expected) <= 4.5 * expected**0.5)[likely].all(), "tokens are sampled as often as they should be"
    )
    alone = dataclasses.replace(
        metadata, **{f.name: getattr(metadata, f.name)[7:8] for f in dataclasses.fields(metadata)[:8]}
    )
    expect(
        CudaSampler(gpu, vocabulary, 1).sample(logits[None], alone).result().tokens[0] == tokens[7], "a draw repeats"
    )


def shared_draws(gpu: Gpu) -> None:
    """With the Gumbel-max trick, a token that wins among all also wins among fewer, in whatever blocks they lie."""
    rows, vocabulary = (512, 50257) if gpu.real else (12, 512)
    logits, sampler = _random(gpu, torch.float32, rows, vocabulary), CudaSampler(gpu, vocabulary, rows)
    winners = sampler.sample(logits.clone(), _draws(rows, temperature=1)).result().tokens
    own = logits[range(rows), winners.tolist()][:, None]
    fewer = logits.masked_fill((torch.rand_like(logits) < 0.7) & (logits != own), -torch.inf)
    expect((sampler.sample(fewer, _draws(rows, temperature=1)).result().tokens == winners).all(), "bans keep a winner")
    in_nucleus = ((logits.softmax(1) * (logits > own)).sum(1) < 0.69).cpu().numpy()
    tokens = sampler.sample(logits, _draws(rows, temperature=1, top_p=0.7)).result().tokens
    expect(in_nucleus.any() and (tokens == winners)[in_nucleus].all(), "top-p keeps a winner that it allows")


def timestamps(gpu: Gpu) -> None:
    vocabulary, first = (51866, 50365) if gpu.real else (300, 200)
    logits = torch.zeros((3, vocabulary), device=gpu.device)
    logits[:, first + 5], logits[:, 9] = 1, np.log(vocabulary - first + np.e - 1) - 0.05
    logits[1, 9] += 0.1
    metadata = _draws(3, logprobs=0, first_timestamps=np.array([first, first, 0], np.int32))
    samples = CudaSampler(gpu, vocabulary, 3).sample(logits.clone(), metadata).result()
    expect(samples.tokens.tolist() == [first + 5, 9, 9], "a timestamp is chosen if together they are likeliest")
    expect(abs(samples.scores.logprobs[0] - logits[0].log_softmax(0)[first + 5].item()) < 1e-4, "logprobs are raw")


def _case(check: Callable[..., None], *arguments: object) -> tuple[str, Callable[[Gpu], None]]:
    def run(gpu: Gpu) -> None:
        torch.manual_seed(0)
        check(gpu, *arguments)

    return " ".join([check.__name__, *(str(argument).removeprefix("torch.") for argument in arguments)]), run


def cases(real: bool) -> dict[str, Callable[[Gpu], None]]:
    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
    long, odd = (14336, 960) if real else (640, 192)  # the second takes groups of 64
    llama, qwen, plain = (
        (AttentionHeads(32, 8, 128), AttentionHeads(14, 2, 64), AttentionHeads(4, 4, 80))
        if real
        else (AttentionHeads(4, 2, 32), AttentionHeads(3, 1, 16), AttentionHeads(1, 1, 24))
    )
    gemma4, mla = AttentionHeads(16, 2, 512), AttentionHeads(32, 1, 576, 512)
    widest = [(gemma4, "plain"), (mla, "plain"), (mla, "int8")] if real else []
    masks = "encoder", "encoder with a window", "image", "cross-attention", "after cross-attention"
    return dict(
        [
            _case(matrices, bf16, DENSE, long),
            _case(matrices, fp32, DENSE, odd + 8),
            _case(matrices, bf16, 8, long),
            _case(matrices, bf16, 4, long),
            _case(matrices, fp16, 4, odd),
            _case(matrices, bf16, "fp8", long),
            _case(stored_codes, fp16, "whole", 4, 32, True),
            _case(stored_codes, bf16, "whole", 4, 16, False),
            _case(stored_codes, bf16, "fraction", 8, 16, False),
            _case(stored_codes, fp16, "whole", 8, 32, False),
            _case(stored_codes, bf16, "fraction", 4, 64, False),
            _case(stored_codes, bf16, "e4m3", 8, 128, False),
            _case(two_level_codes, bf16, "Q4_K"),
            _case(two_level_codes, bf16, "Q6_K"),
            _case(two_level_codes, bf16, "MXFP4"),
            _case(two_level_codes, fp16, "NVFP4"),
            _case(norm, bf16),
            _case(persistent_product, bf16, DENSE),
            _case(persistent_product, bf16, "fp8"),
            _case(mixture, bf16, DENSE),
            _case(mixture, fp16, 4),
            _case(mixture, bf16, "fp8"),
            _case(routing, 1024, 10, "softmax", 1, 1),
            _case(routing, 120, 8, "sigmoid", 6, 2),
            _case(recurrence, bf16, "convolution"),
            _case(recurrence, bf16, "delta rule"),
            _case(recurrence, fp32, "selective scan"),
            _case(paged_attention, bf16, llama, "plain", None),
            _case(paged_attention, fp32, plain, "plain", 70, True),
            _case(paged_attention, bf16, llama, "e4m3", None),
            *(_case(paged_attention, bf16, heads, format, None) for heads, format in widest),
            _case(paged_attention, fp16, qwen, "e5m2", None),
            _case(paged_attention, fp16, qwen, "int8", 100),
            *(_case(attention_masks, kind) for kind in masks),
            _case(greedy_and_scores),
            _case(shared_draws),
            _case(timestamps),
            _case(random_draws, 0, 1.0, 0.0),
            _case(random_draws, 0, 1.0, 0.5),
            _case(random_draws, 3, 1.0, 0.0),
            _case(random_draws, 0, 0.6, 0.0),
            _case(random_draws, 4, 0.7, 0.0),
        ]
    )
