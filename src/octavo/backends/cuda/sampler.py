"""Samples on the GPU, and keeps the sampled tokens there for the next step."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import triton

from octavo.backends.cuda.gpu import FUSED, Gpu
from octavo.backends.cuda.inputs import upload
from octavo.backends.cuda.kernels import sampling
from octavo.core.batch import Ints, LogprobsArrays, SamplerOutput, SamplingMetadata

# Each top logprob costs a pass over the row. Beyond this many, sorting is faster.
MAX_SEARCHED_LOGPROBS = 64
_BIASED_ROWS = 64  # at a time, since each takes a copy of its bias table
_HEADER = 4  # columns of `score_tokens` before the top logprobs


@dataclass(frozen=True, slots=True)
class PendingTokens:
    wait: Callable[[], Ints]

    def result(self) -> SamplerOutput:
        return SamplerOutput(self.wait(), None)


@dataclass(frozen=True, slots=True)
class PendingScores:
    """Sorted rows are copied separately, so that one request for all logprobs does not widen every row's copy."""

    wait: Callable[[], Ints]  # for the rows of `score_tokens`
    sorted_rows: dict[int, Callable[[], Ints]]  # each gives tokens, then as many logits
    shape: tuple[int, int]  # rows, and the largest number of top logprobs requested

    def result(self) -> SamplerOutput:
        ints = self.wait().reshape(self.shape[0], -1)
        floats, searched = ints.view(np.float32), (ints.shape[1] - _HEADER) // 2
        log_mass = floats[:, 3]
        top_ids, top_logprobs = np.zeros(self.shape, np.int32), np.zeros(self.shape, np.float32)
        with np.errstate(invalid="ignore"):
            own = floats[:, 1] - log_mass
            top_ids[:, :searched] = ints[:, _HEADER::2]
            top_logprobs[:, :searched] = floats[:, _HEADER + 1 :: 2] - log_mass[:, None]
            for row, wait in self.sorted_rows.items():
                tokens, logits = wait().reshape(2, -1)
                top_ids[row, : len(tokens)] = tokens
                top_logprobs[row, : len(tokens)] = logits.view(np.float32) - log_mass[row]
        return SamplerOutput(ints[:, 0].copy(), LogprobsArrays(own, ints[:, 2].copy(), top_ids, top_logprobs))


class CudaSampler:
    def __init__(self, gpu: Gpu, vocab_size: int, rows: int) -> None:
        self._gpu, self.vocab_size = gpu, vocab_size
        block = min(max(triton.next_power_of_2(vocab_size), 128), 8192)
        self._shape = {"VOCABULARY": vocab_size, "BLOCK": block, "num_warps": max(block // 512, 1), **FUSED}
        self._blocks = triton.next_power_of_2(triton.cdiv(vocab_size, sampling.TOKENS.value))
        self._maxima = torch.empty((rows, max(self._blocks, 4)), device=gpu.device)
        self._kept_blocks = torch.empty_like(self._maxima, dtype=torch.int32)
        self.sampled = torch.zeros(rows, dtype=torch.int32, device=gpu.device)

    def sample(self, logits: torch.Tensor, metadata: SamplingMetadata) -> PendingTokens | PendingScores:
        """Overwrites the logits."""
        gpu, rows = self._gpu, logits.shape[0]
        max_logprobs = int(metadata.logprobs.max())
        if (masks := metadata.masks) is not None and len(masks.rows):
            grid = (len(masks.rows), triton.cdiv(self.vocab_size, self._shape["BLOCK"]))
            sampling.mask_logits[grid](logits, *upload(gpu, masks.rows, masks.bits), **self._shape)
        raw, edits, first_timestamps = logits, metadata.edits, metadata.first_timestamps
        if (edits is not None or first_timestamps is not None) and max_logprobs >= 0:
            raw = logits.clone()
        if edits is not None and edits.tables:
            biased, indices, tables = upload(gpu, *edits.stacked_bias_tables(self.vocab_size))
            tables = tables.view(torch.float32).view(-1, self.vocab_size)
            for first in range(0, len(biased), _BIASED_ROWS):
                some = slice(first, first + _BIASED_ROWS)
                logits.index_add_(0, biased[some], tables[indices[some]])
        if edits is not None and (count := len(edits.rows)):
            arrays = upload(gpu, edits.rows, edits.tokens, edits.bias, edits.repetition, edits.penalty)
            sampling.edit_logits[(triton.cdiv(count, 256),)](logits, *arrays, count, self.vocab_size, 256, **FUSED)
        if first_timestamps is not None:
            sampling.prefer_timestamps[(rows,)](logits, *upload(gpu, first_timestamps), **self._shape)
        filters = (metadata.temperature, metadata.top_p, metadata.top_k, metadata.min_p)
        searched = metadata.logprobs * (metadata.logprobs <= MAX_SEARCHED_LOGPROBS)
        *settings, wanted = upload(gpu, *filters, metadata.seeds, metadata.positions, metadata.given, searched)
        sizes = {"VOCABULARY": self.vocab_size, "BLOCKS": self._blocks, **FUSED}
        sampling.find_maxima[(rows, -(-self._blocks // 64))](self._maxima, logits, STEP=64, **sizes)
        scratch = self._maxima, self._kept_blocks
        sampling.draw_tokens[(rows,)](
            self.sampled, logits, *scratch, *settings, num_warps=self._shape["num_warps"], **sizes
        )
        if max_logprobs < 0:
            return PendingTokens(gpu.download(self.sampled[:rows]))

        scores = self.sampled.new_zeros((rows, _HEADER + 2 * int(searched.max())))
        sampling.score_tokens[(rows,)](scores, raw, self.sampled, wanted, scores.shape[1], **self._shape)
        sorted_rows = {
            row: gpu.download(_top_logits(raw[row], int(metadata.logprobs[row])))
            for row in np.flatnonzero(metadata.logprobs > MAX_SEARCHED_LOGPROBS).tolist()
        }
        return PendingScores(gpu.download(scores.view(-1)), sorted_rows, (rows, max_logprobs))


def _top_logits(logits: torch.Tensor, count: int) -> torch.Tensor:
    ordered, tokens = logits.sort(descending=True, stable=True)
    return torch.cat([tokens[:count].int(), ordered[:count].view(torch.int32)])
