"""Measurements through the real engine, beside the card's roofline, Transformers and vLLM."""

import asyncio
import functools
import importlib.util
import json
import math
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

from octavo.backends.cuda.layout import bytes_needed, choose_bits, matrices_of, stored_formats
from octavo.core.request import Request, SamplingConfig
from octavo.loader.weights import MXFP4
from octavo.models.program import Embedding, MoE
from tests.gpu_check import shapes
from tests.gpu_check.reference import SkippedError, expect
from tests.gpu_check.shapes import LLAMA_8B, REHEARSAL, Weights, few, program_of, prompts, scaled, serving

_SMALL_CARD = 8 << 30
_SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}  # Qwen's defaults
_seeds = iter(range(1 << 30))  # each run has new prompts, so none is cached


class Workload(NamedTuple):
    requests: int
    prompt: int
    output: int
    sampled: bool = False

    def __str__(self):
        return f"{self.requests} x ({self.prompt} in, {self.output} out){', sampled' * self.sampled}"

    @property
    def tokens(self):
        """Those of the output, or of the prompts where reading them is all the work."""
        return self.requests * (self.output if self.output > 1 else self.prompt)


ONE, PROMPTS, LONG = Workload(1, 128, 256), Workload(64, 512, 1), Workload(1, 16384, 1)
FEW, MANY, OFFLINE = Workload(32, 200, 200), Workload(200, 200, 200), Workload(1000, 200, 200)


def _seconds(work):
    wait = torch.cpu.synchronize if REHEARSAL else torch.cuda.synchronize
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def requests_of(workload):
    texts = prompts(*[workload.prompt] * few(workload.requests), seed=next(_seeds))
    options = _SAMPLED if workload.sampled else {}
    return [
        Request(str(n), text, few(workload.output), SamplingConfig(**options, seed=n)) for n, text in enumerate(texts)
    ]


def serve(engine, workload):
    """Seconds from the first arrival to the last token."""
    requests, results = requests_of(workload), {}
    seconds = _seconds(lambda: results.update(engine.run(requests)))
    made = sum(len(event.token_ids) for events in results.values() for event in events)
    expect(made == sum(request.max_tokens for request in requests), f"all tokens are generated ({made} are)")
    return seconds


@functools.cache
def _peaks(gpu):
    """Bytes and bf16 operations a second. The second is the rate that the card's power limit sustains."""
    size, repeats = (16, 1) if REHEARSAL else (8192, 200)
    source, copy = torch.randn((2, 4 * size * size), device=gpu.device)
    a, b = torch.randn((2, size, size), device=gpu.device, dtype=torch.bfloat16)
    copying = min(_seconds(lambda: [copy.copy_(source) for _ in range(20)]) for _ in range(3)) / 20
    multiplying = [_seconds(lambda: [(a @ b).shape for _ in range(repeats)]) / repeats for _ in range(4)][-1]
    return 2 * source.nbytes / copying, 2 * size**3 / multiplying


def roofline(gpu):
    bandwidth, rate = _peaks(gpu)
    return {"copy GB/s": bandwidth / 1e9, "sustained bf16 TFLOP/s": rate / 1e12}


def _least_seconds(gpu, program, quant_formats, workload):
    """Each product takes the longer of reading its weights and multiplying by them. So does attention with KV."""
    (bandwidth, rate), (requests, prompt, output, _) = _peaks(gpu), workload
    bits, seconds = choose_bits(program, None), 0.0
    for op in (op for op in program.ops if not isinstance(op, Embedding)):
        used = op.routing.top_k / len(op.downs) if isinstance(op, MoE) else 1
        for stack in matrices_of(op):
            fp8 = stack in quant_formats and quant_formats[stack].kind == "e4m3" and gpu.multiplies_fp8(torch.bfloat16)
            reading = bytes_needed({stack: bits[stack]}, 2, quant_formats) / bandwidth
            row = 2 * used * sum(math.prod(weight.shape) for weight in stack) / rate / (2 if fp8 else 1)
            for rows, steps in ((requests * (prompt if op in program.body else 1), 1), (requests, output - 1)):
                seconds += steps * max(reading * (1 - (1 - used) ** rows), rows * row)
    for op in program.attentions:
        heads, window = op.heads, op.sliding_window or math.inf
        seconds += requests * 4 * prompt * min(prompt / 2, window) * heads.queries * heads.size / rate
        seconds += requests * (output - 1) * min(prompt + output / 2, window) * 4 * heads.kv * heads.size / bandwidth
    seconds += requests * output * 2 * 4 * sum(program.state_sizes) / bandwidth  # read and written in each step
    return seconds


def profile(engine, workload):
    """Milliseconds in each kernel, less any overlap with earlier ones, and between kernels."""
    activity = torch.profiler.ProfilerActivity.CPU if REHEARSAL else torch.profiler.ProfilerActivity.CUDA
    with torch.profiler.profile(activities=[activity]) as profiler:
        serve(engine, workload)
    events = (e for e in profiler.profiler.kineto_results.events() if e.device_type().name == activity.name)
    spans = sorted((event.start_ns(), event.end_ns(), event.name()[:60]) for event in events)
    if not spans:  # the measurements still stand
        return "none, because the profiler cannot trace this card"
    times, busy_until = Counter(), spans[0][0]
    for start, end, name in spans:
        times["idle"] += max(start - busy_until, 0) / 1e6
        times[name] += max(end - max(start, busy_until), 0) / 1e6
        busy_until = max(busy_until, end)
    return {name: round(milliseconds, 2) for name, milliseconds in times.most_common(16)}


def model(gpu, shape, workloads, quant_format=None, **settings):
    """Also profiles the start of the workload that is furthest from the roofline."""
    program = program_of(shape)
    quant_formats = stored_formats(program, Weights(program, quant_format))
    _require_room(gpu, bytes_needed(choose_bits(program, None), 2, quant_formats))
    figures, shares = {}, {}
    with serving(shape, quant_format, alike=True, **settings) as engine:
        for workload in workloads[: few(len(workloads))]:
            if workload.prompt + workload.output > engine.executor.capacity.context and gpu.real:
                continue
            times = [serve(engine, workload)]
            if times[0] < 2 and gpu.real:
                times += [serve(engine, workload), serve(engine, workload)]
            seconds = statistics.median(times)
            shares[workload] = _least_seconds(gpu, program, quant_formats, workload) / seconds
            figures[str(workload)] = (
                f"{workload.tokens / seconds:,.1f} tokens/s, {shares[workload]:.0%} of the roofline"
            )
        slowest = min(shares, key=shares.get)
        slowest = slowest._replace(output=min(slowest.output, 32))
        return figures | {f"profile of {slowest}": profile(engine, slowest)}


def _require_room(gpu, weight_bytes):
    if gpu.real and gpu.free_memory() < 1.1 * weight_bytes + 3e9:
        raise SkippedError("the card has too little memory")


def host_time(gpu):
    """What a step of 256 streams costs in Python, without its wait for the card. Layers add nothing to it."""
    spent = Counter()

    def timed(name, function):
        def call(*arguments):
            began = time.perf_counter()
            result = function(*arguments)
            spent[name] += 1000 * (time.perf_counter() - began)
            return result

        return call

    figures, shape = {}, LLAMA_8B | {"num_hidden_layers": 2}
    with serving(shape, alike=True, max_num_seqs=512, num_gpu_blocks_override=20000) as engine:
        executor, step = engine.executor, timed("step", engine.step)
        executor.submit, sample = timed("backend", executor.submit), timed("backend", executor.sample)
        executor.sample = lambda *arguments: SimpleNamespace(result=timed("wait", sample(*arguments).result))
        for label, long in (("256 streams", []), ("and one of 120,000 tokens", prompts(120_000))):
            engine.run([Request("cached", text, 1) for text in long])
            requests = requests_of(Workload(256, 100, 200, sampled=True))
            for request in (*requests, *(Request("long", text, few(200)) for text in long)):
                engine.add(request)
            steps = []
            while engine.busy:
                spent.clear()
                step()
                steps.append((spent["step"] - spent["wait"], spent["backend"]))
            expect(not engine.failure, f"the engine runs ({engine.failure})")
            whole, backend = map(statistics.median, zip(*steps, strict=True))
            figures[label] = f"{whole:.2f} ms a step, of which {backend:.2f} in the backend"
    return figures


def http_server(gpu, shape, workloads, module="octavo", flags=("--device", "cuda", "--no-speculation")):
    """`octavo serve` with its default flags, but for speculation. Every token is streamed."""
    try:
        from tokenizers import Tokenizer, models

        import octavo.server.app  # noqa: F401
        from benchmarks import harness
    except ModuleNotFoundError as missing:
        raise SkippedError(f"the server needs {missing.name}") from None
    _require_room(gpu, bytes_needed(choose_bits(program_of(shape), None), 2))

    async def measure(folder):
        figures, own = {}, ["--load-format", "dummy", *flags] + ["--max-num-batched-tokens", "4"] * REHEARSAL
        async with harness.serve(folder, own, module) as server:
            await server.complete([1, 2], 2)
            for workload in workloads[: few(len(workloads))]:
                texts = [request.prompt_ids for request in requests_of(workload)]
                seconds, replies = await server.burst(
                    texts, few(workload.output), **_SAMPLED if workload.sampled else {}
                )
                gaps = [1000 * gap for reply in replies for gap in reply.itls()] or [0]
                figures[str(workload)] = (
                    f"{workload.tokens / seconds:,.1f} tokens/s, median gap {statistics.median(gaps):.1f} ms"
                )
        return figures

    with tempfile.TemporaryDirectory() as folder:
        config = scaled(shape) | {"torch_dtype": "bfloat16", "architectures": ["Qwen2ForCausalLM"]}
        Path(folder, "config.json").write_text(json.dumps(config))
        words = {f"w{token}": token for token in range(config["vocab_size"])}
        Tokenizer(models.WordLevel(words, "w0")).save(f"{folder}/tokenizer.json")
        return asyncio.run(measure(folder))


def vllm_server(gpu, shape, workloads):
    if importlib.util.find_spec("vllm") is None:
        raise SkippedError("vLLM is not installed")
    try:
        return http_server(gpu, shape, workloads, "vllm.entrypoints.cli.main", ())
    except SystemExit as error:  # no fault of the card or the backend
        raise SkippedError(f"vLLM failed: {str(error)[-500:]}") from None


def small_card(gpu):
    """SmolLM2-1.7B's shape, with the memory and the step limits that an 8 GB card would have."""
    taken = gpu.memory - gpu.free_memory()  # by the CUDA context, mostly
    share = (0.9 * min(_SMALL_CARD, gpu.memory) - taken) / gpu.memory
    if gpu.real and share < 0.6 * _SMALL_CARD / gpu.memory:
        raise SkippedError("other programs hold too much of the card's memory")
    steps, workload = [], Workload(20, 300, 200)
    limits = {"gpu_memory_utilization": share, "max_num_seqs": 256, "max_num_batched_tokens": 2048}
    with serving(shapes.SMOLLM2_1_7B, alike=True, **limits) as engine:
        engine.listeners.append(steps.append)
        seconds = serve(engine, workload)
        used, usage = gpu.memory - gpu.free_memory(), engine.executor.usage()
    streams = max(step.running for step in steps)
    expect(streams == few(20) and not any(step.preemptions for step in steps), "20 streams run at once")
    expect(used <= 8e9, f"the whole process stays inside 8 GB (it takes {used / 1e9:.2f})")
    return {
        "device memory GB": used / 1e9,
        str(workload): f"{workload.tokens / seconds:,.1f} tokens/s",
        "NVML utilization": usage.utilization if usage else None,
    }


def transformers_generate(gpu):
    if importlib.util.find_spec("transformers") is None:
        raise SkippedError("Transformers is not installed")
    _require_room(gpu, bytes_needed(choose_bits(program_of(LLAMA_8B), None), 2))
    from transformers import AutoConfig, AutoModelForCausalLM

    with gpu.device:
        peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**scaled(LLAMA_8B)), dtype=torch.bfloat16).eval()

    def seconds(workload):
        ids = torch.tensor([request.prompt_ids for request in requests_of(workload)], device=gpu.device)
        lengths = {"min_new_tokens": few(workload.output), "max_new_tokens": few(workload.output)}
        return _seconds(
            lambda: peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths)
        )

    # cuDNN's attention plans anew for each length, which would be most of a first run's time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    seconds(ONE._replace(output=4))
    seconds(PROMPTS)
    return {str(workload): f"{workload.tokens / seconds(workload):,.1f} tokens/s" for workload in (ONE, PROMPTS, FEW)}


def cases():
    part = functools.partial
    usual = [ONE, MANY._replace(sampled=True), MANY, FEW, PROMPTS]
    brief = [ONE, FEW._replace(sampled=True), FEW, PROMPTS]
    return {
        "roofline": roofline,
        "Llama-3.1-8B": part(model, shape=LLAMA_8B, workloads=[*usual, OFFLINE, ONE._replace(sampled=True), LONG]),
        "Llama-3.1-8B in FP8": part(model, shape=LLAMA_8B, workloads=usual, quant_format=shapes.FP8),
        "Llama-3.1-8B in AWQ": part(model, shape=LLAMA_8B, workloads=usual, quant_format=shapes.AWQ),
        "host time": host_time,
        "Qwen2.5-7B over HTTP": part(http_server, shape=shapes.QWEN2_7B, workloads=usual[:3]),
        # In 16 bits, its weights would leave an 80 GB card little room for recurrent states.
        "Qwen3.5-35B-A3B in FP8": part(model, shape=shapes.QWEN3_5_35B_A3B, workloads=usual, quant_format=shapes.FP8),
        "gpt-oss-20b": part(model, shape=shapes.GPT_OSS_20B, workloads=brief, quant_format=MXFP4),
        "Llama-3.1-8B with Transformers' generate": transformers_generate,
        "SmolLM2-1.7B in 8 GB": small_card,
        "Llama-3.1-8B --batch-invariant": part(
            model, shape=LLAMA_8B, workloads=[ONE, FEW, PROMPTS], batch_invariant=True
        ),
        "Qwen3.5-4B": part(model, shape=shapes.QWEN3_5_4B, workloads=brief),
        "Qwen2.5-7B over HTTP with vLLM": part(vllm_server, shape=shapes.QWEN2_7B, workloads=usual[:3]),
    }
