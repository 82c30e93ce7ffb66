"""From float32 logits to tokens and log-probabilities. Nothing sorts.

The whole GPU first finds the maximum of each block of 64 logits. One program then samples a row's token, and reads
only the blocks whose maxima show that they can hold it. Filters are expressed as a gap: how far a logit may lie below
the row's highest.

Settings arrive as int32 words (see `inputs.upload`), hence the casts.
"""

import triton
import triton.language as tl

from octavo.backends.cuda.kernels.common import INTERPRETED

_NEG_INF = tl.constexpr(-float("inf"))
_NO_TOKEN = tl.constexpr(-1)
_LARGEST = tl.constexpr(3e38)  # stands for an infinite logit, so that an infinite maximum can stand for NaN
_WIDEST_GAP = tl.constexpr(40.0)  # in temperatures: all tokens beyond it together are too unlikely to be sampled
TOKENS = tl.constexpr(64)  # in a block


@triton.jit
def _float(at):
    return tl.load(at).to(tl.float32, bitcast=True)


@triton.jit
def mask_logits(logits, rows, bits, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(bits + index * ((VOCABULARY + 31) // 32) + token // 32, token < VOCABULARY, -1)
    banned = (words >> (token % 32)) & 1 == 0
    tl.store(logits + tl.load(rows + index).to(tl.int64) * VOCABULARY + token, _NEG_INF, banned)


@triton.jit(do_not_specialize=["count"])
def edit_logits(
    logits, rows, tokens, biases, repetitions, penalties, count, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    edit = tl.minimum(index, count - 1)
    token = tl.load(tokens + edit)
    live = (index < count) & (token >= 0) & (token < VOCABULARY)
    at = logits + tl.load(rows + edit).to(tl.int64) * VOCABULARY + token
    values = tl.load(at, live, 0) + _float(biases + edit)
    repetition = _float(repetitions + edit)
    values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
    tl.store(at, values - _float(penalties + edit), live)


@triton.jit
def _block(logits, start, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    token = start + tl.arange(0, BLOCK)
    return token, tl.load(logits + token, token < VOCABULARY, _NEG_INF)


@triton.jit
def prefer_timestamps(logits, first_timestamps, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """As in `SamplingMetadata.first_timestamps`."""
    logits += tl.program_id(0).to(tl.int64) * VOCABULARY
    first = tl.load(first_timestamps + tl.program_id(0))
    if first > 0:
        peaks, masses = tl.full((BLOCK,), _NEG_INF, tl.float32), tl.zeros((BLOCK,), tl.float32)
        for start in range(0, first, BLOCK):
            token, values = _block(logits, start, VOCABULARY, BLOCK)
            peaks = tl.where(token < first, tl.maximum(peaks, values), peaks)
        peak = tl.max(peaks)
        for start in range(first, VOCABULARY, BLOCK):
            token, values = _block(logits, start, VOCABULARY, BLOCK)
            masses += tl.exp(values - peak)
        if tl.sum(masses) > 1:
            for start in range(0, first, BLOCK):
                token = start + tl.arange(0, BLOCK)
                tl.store(logits + token, _NEG_INF, token < first)


@triton.jit
def _argmax(best, best_token, VOCABULARY: tl.constexpr):
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, best_token, VOCABULARY))


@triton.jit
def _read_blocks(logits, block, live, VOCABULARY: tl.constexpr):
    token = block[:, None] * TOKENS + tl.arange(0, TOKENS)[None, :]
    return tl.load(logits + token, live[:, None] & (token < VOCABULARY), _NEG_INF)


@triton.jit
def find_maxima(maxima, logits, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * STEP + tl.arange(0, STEP)
    values = _read_blocks(logits + row * VOCABULARY, block, block < BLOCKS, VOCABULARY)
    values = tl.where(values == values, tl.minimum(values, _LARGEST), float("inf"))
    tl.store(maxima + row * BLOCKS + block, tl.max(values, 1), block < BLOCKS)


@triton.jit
def _top_k_gap(values, blocks, count, peak, limit, k, LENGTH: tl.constexpr):
    """A gap that takes in the `k` highest values and their ties, or `limit` if that takes in fewer.

    Floats that are not negative order as their bits do, so bisection on the bits is exact. Only the first `count` of
    the listed `blocks` are read.
    """
    STEP: tl.constexpr = 64
    low, high = -1, limit.to(tl.int32, bitcast=True)
    middle = high
    while high - low > 1:
        within = tl.zeros((STEP, TOKENS), tl.int32)
        for start in range(0, count, STEP):
            index = start + tl.arange(0, STEP)
            block = index if blocks is None else tl.load(blocks + index, index < count, 0)
            gaps = peak - _read_blocks(values, block, index < count, LENGTH)
            within += (gaps <= middle.to(tl.float32, bitcast=True)).to(tl.int32)
        found = tl.sum(tl.sum(within, 1))
        low = tl.where(found < k, middle, tl.where(found == k, middle - 1, low))
        high = tl.where(found < k, high, middle)
        middle = low + (high - low) // 2
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _hash(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x046CA68B
    return x ^ (x >> 16)


@triton.jit
def _waits(token, key, second_key):
    """Exponentially distributed noise, which depends on nothing but the token and the keys."""
    noise = _hash(_hash(token.to(tl.uint32) ^ key) + second_key)
    uniform = tl.minimum((noise.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    if INTERPRETED:
        log = tl.log2(1 - uniform)
    else:
        log = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [1 - uniform], tl.float32, True, 1)
    # Short waits decide the race, and 1 - uniform would round them away.
    return tl.where(uniform < 2.0**-8, uniform + uniform * uniform / 2, log * -0.69314718)


@triton.jit
def _list_blocks(blocks, kept):
    """Stores the numbers of the blocks that are `kept`, and returns their count."""
    count = tl.sum(kept.to(tl.int32))
    tl.debug_barrier()
    tl.store(blocks + tl.cumsum(kept.to(tl.int32), 0) - 1, tl.arange(0, kept.shape[0]), kept)
    tl.debug_barrier()
    return count


@triton.jit
def _race(logits, blocks, count, peak, exp_scale, limit, keys, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr):
    """A token within `limit` of the peak, and the mass of all such tokens.

    This is the Gumbel-max trick: the token with the largest weight / wait wins. A drafter with the same keys has the
    same waits, and so mostly picks the same token.
    """
    STEP: tl.constexpr = 128 if BLOCKS > 128 else BLOCKS
    masses, best = tl.zeros((STEP, TOKENS), tl.float32), tl.zeros((STEP, TOKENS), tl.float32)
    best_token = tl.zeros((STEP, TOKENS), tl.int32)
    for start in range(0, count, STEP):
        index = start + tl.arange(0, STEP)
        block = tl.load(blocks + index, index < count, 0)
        token = block[:, None] * TOKENS + tl.arange(0, TOKENS)[None, :]
        gaps = peak - _read_blocks(logits, block, index < count, VOCABULARY)
        weights = tl.where(gaps <= limit, tl.exp2(gaps * exp_scale), 0.0)
        speeds = weights / _waits(token, keys[0], keys[1])
        masses, best, best_token = (
            masses + weights,
            tl.maximum(best, speeds),
            tl.where(speeds > best, token, best_token),
        )
    return _argmax(best, best_token, VOCABULARY)[1], tl.sum(masses)


@triton.jit
def draw_tokens(
    sampled, logits, maxima, blocks, temperatures, top_ps, top_ks, min_ps, seeds, positions, givens,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """`blocks` is scratch, of the same shape as `maxima`."""
    row = tl.program_id(0).to(tl.int64)
    logits, maxima, blocks = logits + row * VOCABULARY, maxima + row * BLOCKS, blocks + row * BLOCKS
    temperature, token = _float(temperatures + row), tl.load(givens + row)
    every = tl.arange(0, BLOCKS)
    peaks = tl.load(maxima + every)
    peak, block = _argmax(peaks, every, BLOCKS)
    if (peak > _LARGEST) | ((peak == _NEG_INF) & (token < 0)):
        token = _NO_TOKEN
    elif (token < 0) & ((temperature <= 1e-30) | (peak == _LARGEST)):
        tokens = block * TOKENS + tl.arange(0, TOKENS)
        token = tl.min(tl.where(tl.load(logits + tokens, tokens < VOCABULARY, _NEG_INF) >= peak, tokens, VOCABULARY))
    elif token < 0:
        top_p, top_k, min_p = _float(top_ps + row), tl.load(top_ks + row), _float(min_ps + row)
        exp_scale = -1.44269504 / temperature
        limit = tl.minimum(tl.minimum(tl.abs(tl.log(min_p)), _WIDEST_GAP) * temperature, _LARGEST)
        if top_k > 0:  # the k highest maxima are k tokens, so no token below them is in the top k
            limit = _top_k_gap(maxima, None, (BLOCKS + TOKENS - 1) // TOKENS, peak, limit, top_k, BLOCKS)
            count = _list_blocks(blocks, peak - peaks <= limit)
            limit = _top_k_gap(logits, blocks, count, peak, limit, top_k, VOCABULARY)

        seed = tl.load(seeds.to(tl.pointer_type(tl.uint64)) + row)
        key, second_key, _, _ = tl.randint4x(seed, tl.load(positions + row))
        keys = key.to(tl.uint32, bitcast=True), second_key.to(tl.uint32, bitcast=True)
        # Top-p by rejection: the winner stands if the likelier tokens hold less than p, or else those race again.
        needed, drawing = 0.0, True
        while drawing:
            count = _list_blocks(blocks, peak - peaks <= limit)
            candidate, mass = _race(logits, blocks, count, peak, exp_scale, limit, keys, VOCABULARY, BLOCKS)
            needed = tl.where(token < 0, top_p * mass, needed)
            drawing = mass >= needed
            token = tl.where(drawing, candidate, token)
            gap = peak - tl.load(logits + token)
            drawing = drawing & (top_p < 1) & (gap > 0)
            limit = (gap.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)
    tl.store(sampled + row, token)


@triton.jit(do_not_specialize=["stride"])
def score_tokens(out, logits, sampled, wanted, stride, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """A row of `out`: token, logit, rank, the log of the total mass, then pairs of a top token and its logit."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    out += row * stride
    chosen, alternatives = tl.load(sampled + row), tl.load(wanted + row)
    tl.store(out, chosen)
    if (alternatives >= 0) & (chosen >= 0) & (chosen < VOCABULARY):
        own = tl.load(logits + chosen)
        level, last = _next_highest(logits, float("inf"), -1, VOCABULARY, BLOCK)
        masses, likelier = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, VOCABULARY, BLOCK):
            _token, values = _block(logits, start, VOCABULARY, BLOCK)
            masses += tl.exp(values - level)
            likelier += (values > own).to(tl.int32)
        tl.store(out + 1, own.to(tl.int32, bitcast=True))
        tl.store(out + 2, 1 + tl.sum(likelier))
        tl.store(out + 3, (level + tl.log(tl.sum(masses))).to(tl.int32, bitcast=True))
        for place in range(alternatives):
            if place > 0:
                level, last = _next_highest(logits, level, last, VOCABULARY, BLOCK)
            tl.store(out + 4 + 2 * place, last)
            tl.store(out + 5 + 2 * place, level.to(tl.int32, bitcast=True))


@triton.jit
def _next_highest(logits, level, last, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    best, best_token = tl.full((BLOCK,), _NEG_INF, tl.float32), tl.full((BLOCK,), VOCABULARY, tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        token, values = _block(logits, start, VOCABULARY, BLOCK)
        later = (values < level) | ((values == level) & (token > last))
        better = later & ((values > best) | (best_token >= VOCABULARY))
        best, best_token = tl.where(better, values, best), tl.where(better, token, best_token)
    return _argmax(best, best_token, VOCABULARY)
