"""The whole engine on the card, with two layers of real models' shapes."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from octavo.backends.cuda.gpu import Gpu
from octavo.backends.cuda.layout import DENSE, choose_bits
from octavo.backends.cuda.sampler import MAX_SEARCHED_LOGPROBS
from octavo.backends.cuda.weights import quantize, quantize_fp8
from octavo.core.batch import Floats
from octavo.core.events import StepStats, TokenLogprobs
from octavo.core.lora import LoRAAdapter, LoRAWeights
from octavo.core.request import OutputConstraints, Request, SamplingConfig
from octavo.engine.core import EngineCore
from octavo.loader.weights import MXFP4, NVFP4
from octavo.models.program import Program, Weight
from tests.gpu_check import reference, shapes
from tests.gpu_check.reference import SkippedError, expect
from tests.gpu_check.shapes import REHEARSAL, VOCABULARY, Weights, few, program_of, prompts, serving

Shape = dict[str, Any]
Answer = tuple[list[int], list[TokenLogprobs], Floats | None]

CUT = {"num_hidden_layers": 2, "vocab_size": 32003}  # small enough for many parts to share the card
LLAMA = shapes.LLAMA_8B | CUT
_QWEN = shapes.QWEN2_0_5B | CUT | {"use_sliding_window": True, "sliding_window": 200, "max_window_layers": 1}
_GEMMA = shapes.GEMMA2_2B | CUT | {"sliding_window": 200, "attn_logit_softcapping": 2}
# With few experts chosen among many, rounding would turn near ties in the router, and a row's result with them.
_MIXTURE = shapes.QWEN3_30B_A3B | CUT | {"num_experts": 8}
HYBRID = shapes.QWEN3_5_35B_A3B | CUT | {"num_experts": 8, "full_attention_interval": 2}
_GPT_OSS = shapes.GPT_OSS_20B | CUT | {"num_local_experts": 4}
GEMMA4 = shapes.GEMMA4_E4B | CUT | {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "sliding_window": 200}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
_NEMOTRON = shapes.NEMOTRON_3_NANO | CUT | {"n_routed_experts": 6}
_DEEPSEEK = shapes.DEEPSEEK_V3 | CUT | {"hidden_size": 2048, "intermediate_size": 2048, "num_attention_heads": 32}
_DEEPSEEK |= {"num_key_value_heads": 32}
SMALL: dict[str, Any] = {
    "max_model_len": 2048,
    "num_gpu_blocks_override": 2048,
    "max_num_batched_tokens": 2048,
    "max_num_seqs": 64,
    "target_itl_ms": 10_000,  # other parts share the card, which must not shorten this one's steps
}


def _crowd() -> list[Request]:
    """Long and short prompts, some with a common start, that end at different times."""
    common, *others = prompts(400, 1, 7, 33, 150, 1300)
    texts = [*others, *(common + ending for ending in prompts(*range(1, 20), seed=1))]
    return [Request(str(index), text, few(40 - index), logprobs=2) for index, text in enumerate(texts[: few(24)])]


def answers(engine: EngineCore, requests: list[Request]) -> list[Answer]:
    warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
    set_mode = str if REHEARSAL else torch.cuda.set_sync_debug_mode
    set_mode("error")  # the engine fails if a step makes the host wait
    try:
        with ThreadPoolExecutor(1) as thread:  # as in the server, not the thread that loaded the model
            events_by_id = thread.submit(engine.run, requests).result()
    finally:
        set_mode("default")
    results = []
    for events in events_by_id.values():
        expect(events[-1].finish == ("length", None), f"a request runs to its length ({events[-1].finish})")
        tokens = [token for event in events for token in event.token_ids]
        entries = [entry for event in events for entry in (*(event.prompt_logprobs or ()), *(event.logprobs or ()))]
        results.append((tokens, entries, events[-1].vector))
    return results


def reference_weights(gpu: Gpu, program: Program, source: Weights, quantization=None) -> dict[Weight, torch.Tensor]:
    """Quantized as the engine's are, so that tolerances can be tight."""
    bits, weights = choose_bits(program, quantization), {}
    for weight in program.weights:
        if source.quant_format(weight.name):
            weights[weight] = torch.tensor(source.read_quantized(weight.name).to_float32(), device=gpu.device)
            continue
        stored = torch.tensor(source.read(weight.name, weight.shape).data, device=gpu.device).view(torch.bfloat16)
        if (width := next((width for stack, width in bits.items() if weight in stack), DENSE)) != DENSE:
            stored = reference.dense(quantize_fp8(stored) if quantization == "fp8" else quantize(stored, width))
        weights[weight] = stored.float()
    return weights


def _random_adapter(program: Program, seed: int) -> LoRAAdapter:
    def thin(*shape: int) -> Floats:
        return generator.standard_normal(shape, np.float32) * np.float32(0.7 * shape[1] ** -0.5)

    generator = np.random.default_rng(seed)
    matrices = {w.name: LoRAWeights(thin(16, w.shape[1]), thin(w.shape[0], 16)) for w in program.lora_targets}
    return LoRAAdapter(str(seed), "", str(seed), matrices)


def encoder_against_reference(gpu: Gpu, shape: Shape) -> None:
    lengths = (1, 7) if REHEARSAL else (1, 7, 33, 150, 1300)
    requests = [Request(str(index), text, 0) for index, text in enumerate(prompts(*lengths))]
    with serving(shape, max_model_len=2048, num_gpu_blocks_override=256) as engine:
        vectors = [events[0].vector for events in engine.run(requests).values()]
    program = program_of(shape)
    weights = reference_weights(gpu, program, Weights(program))
    for request, vector in zip(requests, vectors, strict=True):
        [rows] = reference.results(program, weights, list(request.prompt_ids)).values()
        wanted = {"first": rows[0], "last": rows[-1], "mean": rows.mean(0), "all": rows}[program.pooling]
        reference.expect_close(torch.tensor(vector, device=gpu.device), wanted, 0.04, "each vector")


def logprob_error(
    logits: torch.Tensor, scored: list[int], entries: list[TokenLogprobs], tolerance: float, greedy: bool = True
) -> float:
    """`logits` are the reference's, and end with the row of the last token that is `scored`."""
    wanted = logits[-len(scored) :].log_softmax(1).cpu()
    own = wanted[range(len(scored)), scored]
    error = (own - torch.tensor([entry.logprob for entry in entries])).abs().max().item()
    expect(error <= tolerance, f"log-probabilities are within {tolerance} of the reference (off by {error:.3f})")
    expect(not greedy or (wanted.amax(1) - own).max() <= 2 * tolerance, "each token is the reference's, or nearly ties")
    return error


def against_reference(gpu: Gpu, shape: Shape, tolerance: float, **settings: Any) -> dict[str, float]:
    program = program_of(shape)
    requests = [*_crowd(), Request("scored", prompts(300, seed=2)[0], 2, logprobs=0, prompt_logprobs=0)]
    if settings.get("enable_lora"):
        adapters = itertools.cycle([None, *(_random_adapter(program, seed) for seed in range(3))])
        requests = [dataclasses.replace(request, adapter=next(adapters)) for request in requests]
    with serving(shape, **SMALL, **settings) as engine:
        results = answers(engine, requests)
    base = reference_weights(gpu, program, Weights(program, settings.get("quant_format")), settings.get("quantization"))
    errors = []
    for request, (tokens, entries, _) in zip(requests, results, strict=True):
        weights, added = dict(base), request.adapter.matrices if request.adapter else {}
        for weight in (weight for weight in base if weight.name in added):
            down, up = (torch.tensor(half, device=gpu.device) for half in added[weight.name])
            weights[weight] = base[weight] + up @ down
        sequence = [*request.prompt_ids, *tokens]
        scored = tokens if request.prompt_logprobs is None else sequence[1:]
        logits = reference.results(program, weights, sequence[:-1])["logits"]
        errors.append(logprob_error(logits, scored, entries, tolerance, greedy=scored is tokens))
    return {"largest error in a log-probability": max(errors)}


def graphs_against_eager(gpu: Gpu) -> None:
    """Steps that fill their buckets launch the same kernels either way, so every bit must agree."""
    alone, together = (
        [Request(str(index), text, few(150), logprobs=2) for index, text in enumerate(prompts(*lengths))]
        for lengths in ([64], [32] * few(8))
    )
    runs = []
    for eager in (False, True):
        with serving(LLAMA, **SMALL, enforce_eager=eager, enable_prefix_caching=False) as engine:
            runs.append([answers(engine, alone), answers(engine, together)])
    expect(runs[0] == runs[1], "graphs give the tokens and log-probabilities that eager launches give")


def batch_invariance(gpu: Gpu, shape: Shape) -> None:
    sampling = SamplingConfig(temperature=0.7, top_p=0.9, seed=5, repetition_penalty=1.1)
    requests = [dataclasses.replace(r, sampling=sampling) if int(r.id) % 2 else r for r in _crowd()]
    with serving(shape, **SMALL, batch_invariant=True, enforce_eager=True, enable_prefix_caching=False) as engine:
        alone = [answers(engine, [request])[0] for request in requests]
    tight = SMALL | {"num_gpu_blocks_override": 128, "max_num_batched_tokens": 100}
    for settings in (SMALL, tight):
        with serving(shape, **settings, batch_invariant=True, speculation=True) as engine:
            expect(answers(engine, requests) == alone, f"a crowd changes no bit, with {settings}")
            expect(answers(engine, requests) == alone, f"cached prefixes and drafts change no bit, with {settings}")


def masks_and_penalties(gpu: Gpu, shape: Shape) -> None:
    """Each allowed token comes exactly once only if the penalty knows of the step that was still in flight."""
    allowed = tuple(range(7, VOCABULARY, VOCABULARY // few(12)))
    rules, sampling = (
        OutputConstraints(program_of(shape).vocab_size, allowed_ids=allowed),
        SamplingConfig(1.0, presence_penalty=1e4),
    )
    requests = [
        Request(str(logprobs), text, len(allowed), sampling, logprobs=logprobs, rules=rules)
        for logprobs, text in zip((None, 2, MAX_SEARCHED_LOGPROBS + 1), prompts(3, 5, 8), strict=True)
    ]
    with serving(shape, **SMALL, speculation=True) as engine:
        results = answers(engine, requests)
    for tokens, entries, _ in results:
        expect(sorted(tokens) == list(allowed), f"the tokens {tokens} are those of {allowed}, each once")
        tops = [list(entry.top_logprobs) for entry in entries]
        expect(all(top == sorted(top, reverse=True) and top[0] < 0 for top in tops), "alternatives come in order")


def running_out_of_memory(gpu: Gpu) -> None:
    if not gpu.real:
        raise SkippedError("only a card can run out of memory")
    steps: list[StepStats] = []
    large, small = (Request(str(len(text)), text, 4) for text in prompts(1000, 5))
    with serving(LLAMA, **SMALL) as engine:
        engine.listeners.append(steps.append)
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / gpu.memory)
        try:
            finish = engine.run([large])[large.id][-1].finish
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        expect(finish and "out of memory" in str(finish.error), f"the request fails for want of memory ({finish})")
        expect(sum(step.out_of_memory_steps for step in steps) == 1, "the step is counted")
        answers(engine, [large, small])


def cases() -> dict[str, Callable[[Gpu], object]]:
    def compare(shape, tolerance=0.15, **settings):
        return functools.partial(against_reference, shape=shape, tolerance=tolerance, **settings)

    def encode(shape, *architectures):
        shape = shape | CUT | {"architectures": architectures, "num_labels": 16}
        return functools.partial(encoder_against_reference, shape=shape)

    return {
        "Llama": compare(LLAMA),
        "Llama in AWQ": compare(LLAMA, quant_format=shapes.AWQ),
        "Llama in FP8": compare(LLAMA, 0.5, quant_format=shapes.FP8),
        "Llama in Q4_K_M": compare(LLAMA, quant_format=shapes.Q4_K),
        "Qwen2 in Q4_K_M with int8 KV": compare(_QWEN, quant_format=shapes.Q4_K, kv_cache_dtype="int8"),
        "Qwen2 with int4 weights and fp8 KV": compare(_QWEN, 0.3, quantization="int4", kv_cache_dtype="fp8"),
        "Qwen3-MoE": compare(_MIXTURE),
        "Qwen3-MoE with --quantization fp8": compare(_MIXTURE, 0.5, quantization="fp8"),
        "Qwen3.5-MoE": compare(HYBRID, 0.2),
        "gpt-oss in MXFP4": compare(_GPT_OSS, quant_format=MXFP4),
        "Gemma 4": compare(GEMMA4, 0.3),
        "Nemotron-H in NVFP4": compare(_NEMOTRON, 0.2, quant_format=NVFP4),
        "DeepSeek-V3": compare(_DEEPSEEK),
        "batch invariance with recurrent layers": functools.partial(batch_invariance, shape=HYBRID),
        "batch invariance": functools.partial(batch_invariance, shape=LLAMA),
        "adapters": compare(LLAMA, 0.2, enable_lora=True, max_loras=2),
        "Gemma 2": compare(_GEMMA),
        "Phi-4": compare(shapes.PHI4_MINI | CUT),
        "GPT-2": compare(shapes.GPT2 | CUT),
        "BERT": encode(shapes.BERT),
        "a ModernBERT classifier": encode(
            shapes.BERT | {"local_attention": 2 if REHEARSAL else 128}, "ModernBertForSequenceClassification"
        ),
        "a classifier of tokens": encode(shapes.BERT, "BertForTokenClassification"),
        "a Qwen3 classifier": encode(LLAMA, "Qwen3ForSequenceClassification"),
        "MPNet": encode(shapes.BERT, "MPNetModel"),
        "EmbeddingGemma": encode(_GEMMA | {"use_bidirectional_attention": True}, "Gemma3TextModel"),
        "graphs against eager launches": graphs_against_eager,
        "masks and penalties": functools.partial(masks_and_penalties, shape=LLAMA),
        "running out of memory": running_out_of_memory,
    }
