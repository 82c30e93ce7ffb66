"""Transformers' side of the first experiment. It runs in a process of its own, which takes its memory when it ends."""

import time
from collections.abc import Sequence
from typing import Any

DTYPES = ("float32", "bfloat16")
PROBE_PROMPT_TOKENS = 64  # in all rows together: bfloat16 can be very slow on a processor that lacks it
PROBE_STEPS = 3


class Baseline:
    def __init__(self, model: str, dtype: str, device: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        self._torch, self._device = torch, device
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(device).eval()
        self.seconds([[0]], 2)  # brings the weights into memory

    def seconds(self, batch: Sequence[Sequence[int]], tokens: int) -> float:
        """To write exactly so many tokens after each prompt, greedily."""
        torch, width = self._torch, max(map(len, batch))
        ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in batch], device=self._device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch], device=self._device)
        length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        began = time.perf_counter()
        output = self._model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **length).tolist()
        assert len(output[0]) == width + tokens
        return time.perf_counter() - began

    def estimate(self, batch: Sequence[Sequence[int]], tokens: int) -> float:
        """What `seconds` would be, from a few steps on the ends of the prompts."""
        width = max(map(len, batch))
        kept = min(-(-PROBE_PROMPT_TOKENS // len(batch)), width)
        prefill = self.seconds([row[-kept:] for row in batch], 1)
        step = self.seconds([row[-1:] for row in batch], PROBE_STEPS) / PROBE_STEPS
        return prefill * width / kept + (tokens - 1) * step


def run_baseline(model: str, prompts: list[list[int]], tokens: int, device: str, threads: int) -> dict[str, Any]:
    """For each way of sending the prompts: the dtype that a probe finds faster for it, and the seconds in all."""
    import torch
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(threads)
    ways = {"one at a time": [[prompt] for prompt in prompts], "batched": [prompts]}
    estimates: dict[str, dict[str, float]] = {way: {} for way in ways}
    for dtype in DTYPES:
        baseline = Baseline(model, dtype, device)
        for way, batches in ways.items():
            estimates[way][dtype] = len(batches) * baseline.estimate(batches[0], tokens)
        del baseline
    results = {}
    for way, batches in ways.items():
        dtype = min(DTYPES, key=estimates[way].__getitem__)
        baseline = Baseline(model, dtype, device)
        results[way] = dtype, sum(baseline.seconds(batch, tokens) for batch in batches), estimates[way]
        del baseline
    return results
