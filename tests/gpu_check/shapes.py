"""Real models' shapes, and engines that serve them with dummy weights.

Under Triton's interpreter the check is a rehearsal: the same code runs on tiny shapes and a few tokens.
"""

import contextlib
import functools
import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import triton

from octavo.backends.cuda.layout import always_dense
from octavo.config.settings import EngineSettings
from octavo.distributed.loading import open_executor
from octavo.engine.core import EngineCore
from octavo.loader import open_checkpoint
from octavo.loader.config import read_config
from octavo.loader.weights import ALL_ROWS, E4M3, MXFP4, NVFP4, DummyWeights, QuantFormat, Tensor, make_quantized_weight
from octavo.models import build_program
from tests.gpu_check.reference import expect

REHEARSAL = triton.knobs.runtime.interpret
VOCABULARY = 128 if REHEARSAL else 30000  # of the prompts

AWQ, FP8 = QuantFormat("whole", 4, 128), QuantFormat("e4m3", 8, 128)
Q4_K, Q6_K = QuantFormat("fraction", 4, 32, k_quant=True), QuantFormat("whole", 6, 16, k_quant=True)


def _shape(family, layers, hidden, inner, heads, **more):
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
        **more,
    }


LLAMA_8B = _shape("llama", 32, 4096, 14336, (32, 8), vocab_size=128256, max_position_embeddings=131072)
SMOLLM2_1_7B = _shape("llama", 24, 2048, 8192, (32, 32), vocab_size=49152, tie_word_embeddings=True)
QWEN2_0_5B = _shape("qwen2", 24, 896, 4864, (14, 2), vocab_size=151936, tie_word_embeddings=True)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_30B_A3B = _shape("qwen3_moe", 48, 2048, 6144, (32, 4), vocab_size=151936, head_dim=128, **_EXPERTS)
GEMMA2_2B = _shape("gemma2", 26, 2304, 9216, (8, 4), vocab_size=256000)
PHI4_MINI = _shape("phi3", 32, 3072, 8192, (24, 8), vocab_size=200064, partial_rotary_factor=0.75)
BERT = _shape("bert", 12, 768, 3072, (12, 12), vocab_size=30522)
GPT2 = _shape("gpt2", 12, 768, 3072, (12, 12), vocab_size=50257)
QWEN2_7B = _shape("qwen2", 28, 3584, 18944, (28, 4), vocab_size=152064)
QWEN3_5_4B = _shape("qwen3_5_text", 32, 2560, 9216, (16, 4), vocab_size=248320, head_dim=256, tie_word_embeddings=True)
QWEN3_5_4B |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_value_head_dim": 128}
QWEN3_5_4B |= {"full_attention_interval": 4}
QWEN3_5_35B_A3B = QWEN3_5_4B | _shape("qwen3_5_moe_text", 40, 2048, 512, (16, 2), tie_word_embeddings=False)
QWEN3_5_35B_A3B |= _EXPERTS | {"num_experts": 256, "moe_intermediate_size": 512}
GPT_OSS_20B = _shape("gpt_oss", 24, 2880, 2880, (64, 8), vocab_size=201088, num_local_experts=32, num_experts_per_tok=4)
GEMMA4_E4B = _shape("gemma4_text", 42, 2560, 10240, (8, 2), vocab_size=262144, head_dim=256, global_head_dim=512)
GEMMA4_E4B |= {"num_kv_shared_layers": 18, "rope_theta": None}
_SIGMOID_EXPERTS = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1, "norm_topk_prob": True}
DEEPSEEK_V3 = _shape("deepseek_v3", 61, 7168, 18432, (128, 128), vocab_size=129280, moe_intermediate_size=2048)
DEEPSEEK_V3 |= _SIGMOID_EXPERTS | {"q_lora_rank": 1536, "kv_lora_rank": 512, "first_k_dense_replace": 3}
DEEPSEEK_V3 |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
NEMOTRON_3_NANO = _shape("nemotron_h", 52, 2688, 1856, (32, 2), vocab_size=131072, moe_intermediate_size=1856)
NEMOTRON_3_NANO |= _SIGMOID_EXPERTS | {"n_routed_experts": 128, "num_experts_per_tok": 6, "n_group": 1, "topk_group": 1}
NEMOTRON_3_NANO |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
NEMOTRON_3_NANO |= {
    "moe_shared_expert_intermediate_size": 3712,
    "hybrid_override_pattern": "M*E",
}  # three of its layers

_TINY = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
_TINY |= {"num_key_value_heads": 1, "vocab_size": VOCABULARY, "head_dim": 64, "max_position_embeddings": 64}
_TINY |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_TINY |= {"num_local_experts": 2, "n_routed_experts": 2, "moe_shared_expert_intermediate_size": 128}
_TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 16, "global_head_dim": 128}
_TINY |= {"mamba_num_heads": 2, "mamba_head_dim": 16, "n_groups": 2, "q_lora_rank": 64, "kv_lora_rank": 64}


def scaled(shape):
    if not REHEARSAL:
        return shape
    heads = {"num_key_value_heads": 2} if shape["num_key_value_heads"] == shape["num_attention_heads"] else {}
    tiny = shape | {key: size for key, size in _TINY.items() if key in shape} | heads
    if "full_attention_interval" in shape:  # it needs a layer of each kind
        return tiny | {"num_hidden_layers": 2, "full_attention_interval": 2}
    return tiny | {"num_hidden_layers": len(shape.get("layer_types", [0]))}


@contextlib.contextmanager
def _folder_of(shape):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(shape))
        (Path(folder) / "preprocessor_config.json").write_text(json.dumps(shape.get("preprocessor_config", {})))
        yield folder


def config_of(shape):
    with _folder_of(shape) as folder:
        return read_config(Path(folder))


def checkpoint_of(shape, quant_format=None, alike=False, speculative_config=None, **_):
    """A shape's "draft_config" is that of its drafter, if that has files of its own."""
    with _folder_of(scaled(shape)) as folder, _folder_of(scaled(shape.get("draft_config", shape))) as draft_folder:
        if speculative_config and "draft_config" in shape:
            speculative_config = speculative_config | {"model": draft_folder}
        checkpoint = open_checkpoint(
            EngineSettings(model=folder, load_format="dummy", speculative_config=speculative_config)
        )
    weights = Weights(build_program(checkpoint.config), quant_format, alike, checkpoint.config.encoder)
    return replace(
        checkpoint, weights=weights, drafter=checkpoint.drafter and replace(checkpoint.drafter, weights=weights)
    )


def program_of(shape):
    return build_program(config_of(scaled(shape)))


def few(count):
    """A number of requests or tokens, which a rehearsal cuts down."""
    return min(count, 2) if REHEARSAL else count


def prompts(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [tuple(generator.integers(0, VOCABULARY, few(length)).tolist()) for length in lengths]


class Weights(DummyWeights):
    """With a `quant_format`, the layers are quantized. With `alike`, tensors of one shape are made once."""

    def __init__(self, program, quant_format=None, alike=False, encoder=None):
        super().__init__("bfloat16", seed=0)
        plain = {program.body[0].table, *program.weights[-1:], *(w for stack in always_dense(program) for w in stack)}
        if quant_format == MXFP4:  # as in gpt-oss
            plain = {w for w in program.weights if ".experts." not in w.name}
        # Gemma 4's attention has no scale, and would be so sharp that rounding decides it.
        attentions = [op for each in (program, *(encoder.programs if encoder else ())) for op in each.attentions]
        self._unscaled = {op.qk_norms[0].name for op in attentions if op.scale == 1 and op.qk_norms}
        self._shapes = {w.name: w.shape for w in program.weights if len(w.shape) == 2 and w not in plain}
        self._coding, self._alike = quant_format, alike
        self._tensor, self._codes = functools.cache(super().read), functools.cache(random_codes)

    def read(self, name, shape):
        if name.endswith(("put_min", "put_max")):
            return Tensor.of(np.full(shape, -2 if name.endswith("min") else 2, np.float32), "bfloat16")
        if name in self._unscaled:
            return Tensor.of(super().read(name, shape).to_float32() * shape[0] ** -0.5, "bfloat16")
        return self._tensor("", shape) if self._alike and len(shape) == 2 else super().read(name, shape)

    def quant_format(self, name):
        if name not in self._shapes or self._shapes[name][1] % 64:
            return None
        return q4_k_m(name) if self._coding == Q4_K else self._coding

    def read_quantized(self, name, rows=ALL_ROWS):
        return self._codes(self.quant_format(name), "" if self._alike else name, self._shapes[name])[rows]


def q4_k_m(name):
    """llama.cpp's most used mixture has 6 bits for the LM head, and for two matrices in half of the layers."""
    return Q6_K if re.search(r"lm_head|[02468]\.(self_attn\.v|mlp\.down)_proj", name) else Q4_K


def random_codes(quant_format, name, shape):
    """Weights of about the usual size. FP8 has a scale for each row, as most such checkpoints do."""
    generator = np.random.default_rng(list(name.encode()))
    codes = np.frombuffer(generator.bytes(shape[0] * shape[1]), np.uint8).reshape(shape)
    if quant_format.kind == "e4m3":
        scales = generator.uniform(0.5, 1.5, (shape[0], 1)) / 72 * shape[1] ** -0.5
        return make_quantized_weight(quant_format, codes & 0x8F | 0x60, scales, 0, shape[1])
    if quant_format.kind == "e2m1":
        groups, usual = (shape[0], shape[1] // quant_format.group), shape[1] ** -0.5 / 3
        if quant_format == NVFP4:
            scales, factor = E4M3[generator.integers(0x68, 0x78, groups)], generator.uniform(0.7, 1.3) * usual / 150
        else:
            scales, factor = 2.0 ** (np.round(np.log2(usual)) - generator.integers(0, 2, groups)), 1.0
        return replace(make_quantized_weight(quant_format, codes & 15, scales, 0, quant_format.group), scale=factor)
    if quant_format.k_quant:
        levels, (multiples, minimums) = (
            2**quant_format.bits,
            generator.integers(32, 64, (2, shape[0], shape[1] // quant_format.group)),
        )
        zeros = 7.5 * minimums / multiples if quant_format.kind == "fraction" else levels // 2
        scales = multiples / 14 / levels * shape[1] ** -0.5
        return make_quantized_weight(quant_format, codes % levels, scales, zeros, quant_format.group)
    scales = generator.uniform(0.5, 1.5, (shape[0], shape[1] // quant_format.group)) / 4.6 * shape[1] ** -0.5
    zeros = generator.integers(7, 9, scales.shape) if quant_format.kind == "whole" else 7.5
    return make_quantized_weight(quant_format, codes & 15, scales.astype(np.float16), zeros, quant_format.group)


@contextlib.contextmanager
def serving(shape, quant_format=None, alike=False, speculation=False, **settings):
    """An engine, without speculation unless asked: dummy weights loop, which drafts would make look fast.

    It is an error if anything compiles while the engine is in use.
    """
    checkpoint = checkpoint_of(shape, quant_format, alike, **settings)
    if REHEARSAL:
        program = build_program(checkpoint.config)
        settings |= {"max_model_len": 8, "max_num_batched_tokens": 8 + program.min_chunk}
        settings |= {"max_num_seqs": 4, "num_gpu_blocks_override": 32}
    if checkpoint.drafter:
        settings["speculative_config"] = settings["speculative_config"] | {"model": checkpoint.drafter.name}
    resolved, compiled = EngineSettings(model="dummy", speculation=speculation, **{"device": "cuda"} | settings), []
    with contextlib.closing(open_executor(checkpoint, resolved)) as executor:
        triton.knobs.runtime.jit_cache_hook = lambda **launch: compiled.append(launch["repr"])
        try:
            yield EngineCore(executor, resolved)
        finally:
            triton.knobs.runtime.jit_cache_hook = None
    expect(not compiled, f"nothing compiles after loading ({compiled})")
