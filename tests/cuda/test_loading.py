"""Sizing and refusals, on pretended cards."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import gguf
import numpy as np
import pytest

pytest.importorskip("triton")

import torch
import triton

from octavo.backends.cuda.gpu import CudaGraphs, Gpu, buckets, find_gpu, step_memory
from octavo.backends.cuda.layout import bytes_needed, choose_bits
from octavo.backends.cuda.memory import memory_requirements_on
from octavo.backends.cuda.weights import quantize, read_quantized
from octavo.config.settings import EngineSettings
from octavo.core.errors import DeviceMemoryError, StartupError
from octavo.loader.gguf_blocks import block_size, unpack_rows
from octavo.models import build_program
from octavo.models.program import Weight
from tests.cuda.ahead_of_time import Card, card, launches, load, load_checkpoint
from tests.gpu_check.composites import DRAFTERS, MEDIA
from tests.gpu_check.reference import dense
from tests.gpu_check.shapes import BERT, GEMMA2_2B, LLAMA_8B, QWEN2_0_5B, SMOLLM2_1_7B, checkpoint_of, config_of, q4_k_m

SMALL = QWEN2_0_5B | {"num_hidden_layers": 1}


def start(shape, gigabytes, **settings):
    with launches(89):
        return load(card(89, gigabytes << 30), build_program(config_of(shape)), EngineSettings(model="x", **settings))


def test_a_model_that_cannot_fit_is_refused_with_what_would():
    with pytest.raises(StartupError, match=r"need 16\.06 GB.* only 7\.90 GB.*: --quantization int4 needs 4\.79 GB"):
        start(LLAMA_8B, 8)
    with pytest.raises(StartupError, match=r"even int4 needs 4\.79 GB"):
        start(LLAMA_8B, 4)


def test_the_pool_gets_what_the_measured_peak_leaves(monkeypatch):
    def start_with_peak(peak):
        readings = iter([8 << 30, 8 << 30, (8 << 30) - peak])  # before loading, twice, and after profiling
        monkeypatch.setattr(Card, "free_memory", lambda _: next(readings))
        return start(SMALL, 8).capacity.blocks

    block_bytes = 16 * 2 * 2 * 64 * 2
    assert start_with_peak(1 << 30) - start_with_peak(3 << 30) == (2 << 30) // block_bytes
    with pytest.raises(StartupError, match=r"workspace take 8\.07 GB.* none of the 7\.90 GB"):
        start_with_peak(8 * 10**9)


def test_some_memory_stays_free_whatever_the_share():
    blocks = start(SMALL, 8, gpu_memory_utilization=1.0).capacity.blocks
    assert 256 << 20 < (8 << 30) - blocks * 16 * 2 * 2 * 64 * 2 < 512 << 20


@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", DeviceMemoryError),
        ("Triton Error [CUDA]: out of memory", DeviceMemoryError),
        ("CUDA error: an illegal memory access was encountered", RuntimeError),
    ],
)
def test_allocations_that_fail_outside_torch_are_faults_of_one_step(message, raised):
    with pytest.raises(RuntimeError) as caught, step_memory():
        raise RuntimeError(message)
    assert caught.type is raised


def test_a_missing_compiler_stops_the_start_with_a_remedy(monkeypatch):
    def fail():
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=8, minor=9))
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(get_current_target=fail))
    with pytest.raises(StartupError, match=r"Failed to find C compiler.*python3-dev"):
        find_gpu()


@pytest.mark.parametrize(
    ("shape", "stored", "used"),
    [
        (SMALL, "float32", "bfloat16"),
        (SMALL, "float16", "float16"),
        (BERT, "float32", "float16"),
        (GEMMA2_2B, "float32", "bfloat16"),
        (GEMMA2_2B, "float16", "bfloat16"),
    ],
)
def test_the_default_type_has_16_bits_and_enough_range(shape, stored, used):
    program = build_program(config_of(shape | {"num_hidden_layers": 1}))
    with launches(89):
        executor = load(card(89), program, EngineSettings(model="x"), dtype=stored)
    assert executor.device.precision == f"{used} weights, {used} activations, {used} KV"


def test_float16_is_refused_for_a_model_that_overflows_it():
    with pytest.raises(StartupError, match="give bfloat16"):
        start(GEMMA2_2B, 8, dtype="half")


def test_a_kv_type_other_than_the_models_is_refused():
    with pytest.raises(StartupError, match="--dtype float16"):
        start(SMALL, 8, kv_cache_dtype="float16")


@pytest.mark.parametrize(("gigabytes", "rows", "sequences"), [(8, 2048, 256), (80, 8192, 1024), (180, 16384, 1024)])
def test_step_limits_follow_the_cards_size(gigabytes, rows, sequences):
    capacity = start(SMALL, gigabytes).capacity
    assert (capacity.rows, capacity.sequences, capacity.overlaps) == (rows, sequences, True)


def test_the_pool_follows_the_memory_share_and_the_kv_type():
    blocks = start(SMALL, 8, gpu_memory_utilization=0.8).capacity.blocks
    assert start(SMALL, 8, gpu_memory_utilization=0.4).capacity.blocks == pytest.approx(blocks / 2, rel=0.02)
    executor = start(SMALL, 8, gpu_memory_utilization=0.8, kv_cache_dtype="fp8")
    assert executor.capacity.blocks == pytest.approx(blocks * 128 / 68, rel=0.001)
    assert executor.device.precision == "bfloat16 weights, bfloat16 activations, fp8 e4m3 KV"


@pytest.mark.parametrize("shape", [LLAMA_8B, SMOLLM2_1_7B, QWEN2_0_5B])
def test_int4_averages_at_most_five_bits(shape):
    program = build_program(config_of(shape))
    full, packed = (bytes_needed(choose_bits(program, name), 2) for name in (None, "int4"))
    assert 4 < 16 * packed / full <= 5


@pytest.mark.parametrize("name", [*MEDIA, *DRAFTERS])
def test_an_encoder_or_a_drafter_takes_its_memory_from_the_kv_cache(name):
    """This also loads the shapes that the GPU check has only on a card."""
    shape, method = DRAFTERS.get(name) or (MEDIA[name][0], None)
    checkpoint = checkpoint_of(shape, speculative_config=method and {"method": method})
    settings = EngineSettings(model="x", device="cuda", enforce_eager=True)
    with launches(89), mock.patch("octavo.backends.cuda.executor.warm_up"):
        together = load_checkpoint(card(89, 24 << 30), checkpoint, settings).capacity
        alone = load(card(89, 24 << 30), build_program(checkpoint.config), settings, checkpoint.config.context).capacity
    assert 0.4 * alone.blocks < together.blocks < alone.blocks


def test_a_q4_k_m_file_takes_little_more_than_its_size():
    """Llama-3.1-8B's has 4.92 GB."""
    program, settings = build_program(config_of(LLAMA_8B)), EngineSettings(model="x", enforce_eager=True)
    source = SimpleNamespace(dtype="bfloat16", quant_format=q4_k_m)
    planned = memory_requirements_on(card(89).spec, program, source, settings, 4096).weights
    with launches(89), mock.patch("octavo.backends.cuda.executor.warm_up"):
        matrices = load(card(89), program, settings, quant_format=q4_k_m).runner.model.weights.matrices.values()
    loaded = sum(part.nbytes for matrix in matrices for part in (matrix.data, *matrix.parts) if part is not None)
    assert loaded == pytest.approx(planned, rel=1e-3) and loaded < 5.13e9


@pytest.mark.parametrize(("kind", "factors"), [("Q2_K", 80), ("Q3_K", 106), ("Q4_K", 0), ("Q5_K", 0), ("Q6_K", 206)])
def test_k_quants_keep_the_values_that_the_gguf_package_reads(kind, factors):
    """Random multiples seldom reach their largest value, as with an importance matrix. One row has no factors."""
    generator = np.random.default_rng(0)
    blocks = generator.integers(0, 256, (16, 2, block_size(kind)[1]), np.uint8)
    blocks[..., factors : factors + 4] = generator.uniform(1e-4, 4e-4, (16, 2, 2)).astype(np.float16).view(np.uint8)
    blocks[0, :, factors : factors + 4] = 0
    stored = unpack_rows(kind, blocks.reshape(16, -1))
    gpu, source = Gpu(torch.device("cpu"), "", 89, 1, 0), SimpleNamespace(read_quantized=lambda name: stored)
    matrix = read_quantized(gpu, source, (Weight("", (16, 512)),), stored.quant_format)
    wanted = gguf.dequantize(blocks.reshape(16, -1), gguf.GGMLQuantizationType[kind])
    error, loader_error = (np.linalg.norm(got - wanted) for got in (dense(matrix).numpy(), stored.to_float32()))
    assert error < 1.5 * loader_error + 3e-4 * np.linalg.norm(wanted)


def test_the_searched_scale_beats_the_plain_range_and_copes_with_flat_groups():
    weights = torch.randn((64, 128), generator=torch.Generator().manual_seed(0)).bfloat16()
    low, high = weights.float().aminmax(dim=1, keepdim=True)
    scale = (high - low) / 15
    plain = ((weights - low) / scale).round() * scale + low
    assert (dense(quantize(weights, 4)) - weights).norm() < 0.98 * (plain - weights).norm()
    flat = torch.tensor([0.0, 3.0, -1e-3])[:, None].repeat(1, 128).bfloat16()
    assert torch.allclose(dense(quantize(flat, 4)), flat.float(), rtol=0.01)


@pytest.mark.parametrize("most", [1, 3, 100, 512, 1024])
def test_buckets_ascend_to_the_limit_and_pad_little(most):
    sizes = buckets(most)
    assert sizes[0] == 1 and sizes[-1] == most
    assert all(0 < larger - smaller <= max(8, smaller // 4) for smaller, larger in pairwise(sizes))


def test_the_capture_stream_runs_nothing_outside_a_capture():
    """Or else its cuBLAS workspace lies outside the graphs' pool, and goes with a drafter's or other model's graphs."""
    with mock.patch("torch.cuda") as cuda, mock.patch("octavo.backends.cuda.gpu._capture_stream"):
        CudaGraphs(replace(card(90), device=torch.device("cuda")), {1: cuda.launch, 8: cuda.launch})
    calls = [name.rpartition(".")[2] for name, *_ in cuda.mock_calls]
    entered, left = calls.index("__enter__"), calls.index("__exit__")
    assert calls[:entered].count("launch") == 2
    assert calls[entered + 1 : left] == ["CUDAGraph", "capture_begin", "launch", "capture_end"] * 2
