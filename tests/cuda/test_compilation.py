"""What a card would be asked to run, checked without one."""

import re
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("triton")

from octavo.backends.cuda.inputs import NARROW
from octavo.backends.cuda.model import CudaModel
from octavo.config.settings import EngineSettings
from octavo.core.batch import ForwardBatch, full_block_table_updates
from octavo.loader.weights import MXFP4, NVFP4, QuantFormat
from octavo.models import build_program
from tests.cuda.ahead_of_time import SHARED_MEMORY, card, launches, load, load_checkpoint, resources
from tests.gpu_check.composites import MEDIA
from tests.gpu_check.shapes import (
    BERT,
    DEEPSEEK_V3,
    GEMMA2_2B,
    GEMMA4_E4B,
    GPT_OSS_20B,
    LLAMA_8B,
    NEMOTRON_3_NANO,
    PHI4_MINI,
    QWEN2_0_5B,
    QWEN3_5_35B_A3B,
    QWEN3_30B_A3B,
    SMOLLM2_1_7B,
    checkpoint_of,
    config_of,
    q4_k_m,
)
from tests.support import greedy_draws

ARCHITECTURES = pytest.mark.parametrize("capability", SHARED_MEMORY)


def start(capability, shape, quant_format=None, **settings):
    return load(
        card(capability),
        build_program(config_of(shape | {"num_hidden_layers": 2})),
        EngineSettings(model="x", **settings),
        quant_format=quant_format,
    )


def costliest(variants):
    """Each matrix has variants of its own. Of those with one tile and format, this keeps the deepest and longest."""
    kept = {}
    for variant in sorted(variants, key=lambda variant: (variant.stages, variant.constants.get("INPUTS", 0))):
        kind = [variant.constants.get(name) for name in ("KIND", "ROWS", "OUTPUTS", "BITS", "GROUP")]
        kept[(variant.name, *kind)] = variant
    return list(kept.values())


def check_compiled(variants, capability):
    assert variants
    for name, _, _, compile in variants:
        kernel = compile()
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], name
        if name in ("_attend", "_matmul", "_persistent_matmul", "_grouped_matmul", "_matvec", "_linear_attention"):
            assert resources(kernel)[1] == 0, f"{name} spills registers"
        if name in ("_attend", "_matmul", "_persistent_matmul", "_grouped_matmul"):
            assert re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", kernel.asm["ptx"]), (
                f"{name} uses no tensor cores"
            )


@ARCHITECTURES
def test_every_kernel_of_a_16_bit_model_compiles(capability):
    with launches(capability) as variants:
        start(capability, LLAMA_8B)
        check_compiled(variants.values(), capability)


@pytest.mark.parametrize(
    ("capability", "shape", "settings"),
    [
        (80, LLAMA_8B, {"quantization": "int4", "kv_cache_dtype": "fp8"}),
        (86, QWEN2_0_5B, {"quantization": "int4", "kv_cache_dtype": "fp8", "dtype": "half"}),
        (89, SMOLLM2_1_7B, {"quantization": "int4", "kv_cache_dtype": "int8"}),
        (90, LLAMA_8B, {"quantization": "int4", "kv_cache_dtype": "fp8_e5m2"}),
        (89, LLAMA_8B, {"quant_format": q4_k_m}),
        (89, LLAMA_8B, {"quant_format": QuantFormat("whole", 8, 32)}),
        (80, LLAMA_8B, {"quant_format": QuantFormat("e4m3", 8, 128)}),
        (89, LLAMA_8B, {"quant_format": QuantFormat("e4m3", 8, 128)}),
        (90, LLAMA_8B, {"quantization": "fp8", "enable_lora": True}),
        (100, LLAMA_8B, {"quantization": "fp8"}),
        (120, LLAMA_8B, {"quant_format": QuantFormat("whole", 4, 16)}),
        (86, LLAMA_8B, {"batch_invariant": True}),
        (90, QWEN2_0_5B, {"batch_invariant": True}),
    ],
)
def test_quantized_and_invariant_kernels_compile(capability, shape, settings):
    """An int4 model has an int8 head, so both formats are here."""
    with launches(capability) as variants:
        start(capability, shape, **settings)
        chosen = [variant for variant in variants.values() if re.search("mat|attend|rope|embed|splits", variant.name)]
        check_compiled(costliest(chosen), capability)


@pytest.mark.parametrize(
    ("capability", "shape", "names"),
    [
        (89, GEMMA2_2B, "attend"),
        (90, GEMMA2_2B, "attend"),
        (80, PHI4_MINI, "attend|rope"),
        (90, QWEN3_30B_A3B, "attend|rope|route|group|sort|combine"),
    ],
    ids=["gemma", "gemma on Hopper", "phi", "mixture"],
)
def test_the_kernels_of_other_families_compile(capability, shape, names):
    with launches(capability) as variants:
        start(capability, shape)
        check_compiled(
            costliest(variant for variant in variants.values() if re.search(names, variant.name)), capability
        )


@pytest.mark.parametrize(
    ("shape", "quant_format", "names"),
    [
        (QWEN3_5_35B_A3B | {"full_attention_interval": 2}, None, "conv1d|linear_attention|multiply"),
        (GPT_OSS_20B, MXFP4, "grouped_matmul|merge"),
        (NEMOTRON_3_NANO, NVFP4, "linear_attention|matvec"),
        (GEMMA4_E4B | {"num_kv_shared_layers": 0}, None, "attend|rope"),
        (DEEPSEEK_V3 | {"first_k_dense_replace": 1}, None, "attend|rope|concat|route"),
    ],
    ids=["qwen3.5", "gpt-oss", "nemotron", "gemma 4", "deepseek"],
)
def test_the_kernels_of_recent_families_compile(shape, quant_format, names):
    """For the cards with the least shared memory. Of the attention kernels, this keeps the last layer's."""
    with launches(89) as variants:
        start(89, shape, quant_format, enforce_eager=True)
        check_compiled(costliest(variant for variant in variants.values() if re.search(names, variant.name)), 89)


@pytest.mark.parametrize(
    ("capability", "shape", "names"),
    [
        (90, MEDIA["Qwen3-VL"][0], "attend|rope|features"),
        (89, MEDIA["Gemma 3 with images"][0], "attend"),
        (89, MEDIA["Whisper"][0], "attend|rope|timestamps"),
        (89, BERT | {"model_type": "mpnet"}, "attend"),
    ],
    ids=["qwen3-vl", "gemma 3", "whisper", "mpnet"],
)
def test_the_kernels_for_images_audio_and_position_biases_compile(capability, shape, names):
    with launches(capability) as variants:
        load_checkpoint(
            card(capability), checkpoint_of(shape), EngineSettings(model="x", device="cuda", enforce_eager=True)
        )
        chosen = [variant for variant in variants.values() if re.search(names, variant.name)]
        check_compiled([variant for variant in chosen if variant.constants.get("KIND") != NARROW], capability)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_the_widest_heads_fit_the_least_shared_memory_in_every_type(dtype):
    with launches(86) as variants:
        start(86, GEMMA2_2B, dtype=dtype)
        sizes = [variant.compile().metadata.shared for variant in variants.values() if variant.name == "_attend"]
    assert sizes and max(sizes) <= SHARED_MEMORY[86]


@pytest.mark.parametrize(("capability", "on_fp8_cores"), [(80, False), (89, True), (90, True), (120, True)])
def test_fp8_weights_are_multiplied_in_fp8_from_ada_on(capability, on_fp8_cores):
    with launches(capability) as variants:
        start(capability, LLAMA_8B, quantization="fp8")
        products = [variant for variant in variants.values() if variant.name == "_matmul"]
        code = products[0].compile().asm["ptx"]
    assert bool(re.search(r"mma\S*\.e4m3\.e4m3", code)) == on_fp8_cores


def random_plan(generator, spans, longest):
    lengths = generator.integers(1, longest + 1, spans).astype(np.int32)
    starts = generator.integers(0, 1000, spans).astype(np.int32)
    tables = np.tile(np.arange(256, dtype=np.int32), (spans, 1))
    logit_rows = (np.cumsum(lengths) - 1).astype(np.int32)
    return ForwardBatch(
        np.zeros(lengths.sum(), np.int32), starts, lengths, *full_block_table_updates(tables), logit_rows
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"quantization": "int4"},
        {"quantization": "fp8", "enable_lora": True},
        {"batch_invariant": True},
        {"enforce_eager": True, "quantization": "int8"},
    ],
)
def test_no_step_needs_a_kernel_that_loading_did_not_compile(settings):
    generator = np.random.default_rng(0)
    with launches(90) as variants:
        executor = start(90, LLAMA_8B, **settings)
        loaded = set(variants)
        for spans in (1, 2, 3, 16, 17, 32, 64, 65, 333, 1024):
            for longest in (1, 7, min(3000, 8192 // spans)):
                step = executor.submit(random_plan(generator, spans, longest))
                executor.sample(step, greedy_draws(spans, int(generator.choice([-1, 0, 6, 20]))))
        assert set(variants) == loaded


def test_a_graph_gets_the_same_addresses_and_grids_whatever_the_step():
    seen = []

    def body(model, step, sampled):
        arrays = [
            (array.untyped_storage()._cdata, array.storage_offset(), len(array)) for array in (*step[:-1], sampled)
        ]
        seen.append((arrays, step.programs))

    generator = np.random.default_rng(0)
    with launches(90), mock.patch.object(CudaModel, "body", body):
        executor = start(90, LLAMA_8B)
        seen.clear()
        for spans in (33, 37, 40):
            executor.submit(random_plan(generator, spans, 1))
    assert len(seen) == 3 and seen[0] == seen[1] == seen[2]


@pytest.mark.parametrize("name", ["_rope_and_cache", "_attend"])
def test_offsets_into_the_kv_cache_have_64_bits(name):
    with launches(80) as variants:
        start(80, LLAMA_8B)
        code = next(variant for variant in variants.values() if variant.name == name).compile().asm["ttir"]
    pointers = re.findall(r"(%\w+) = tt\.splat %kv_cache\b", code)
    steps = [line for line in code.splitlines() if any(f"tt.addptr {pointer}," in line for pointer in pointers)]
    assert steps and all("xi64>" in line for line in steps)
