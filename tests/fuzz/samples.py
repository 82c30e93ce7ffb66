"""The smallest sound models, as configs and as each tensor's type and shape."""

LLAMA = {
    "model_type": "llama",
    "vocab_size": 4,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
    "eos_token_id": [2],
}
_ORIGINAL = {"original_max_position_embeddings": 32, "factor": 2.0}
CONFIGS = [
    LLAMA | {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, **_ORIGINAL}},
    LLAMA | {"model_type": "qwen2", "rope_parameters": {"rope_type": "yarn", "beta_fast": 32, **_ORIGINAL}},
    LLAMA | {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 8, "head_dim": 32},
    LLAMA
    | {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "num_key_value_heads": 1,
    },
    {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": LLAMA
        | {"model_type": "gemma3_text", "num_key_value_heads": 1, "layer_types": ["sliding_attention"]},
    },
    {"model_type": "gpt2", "vocab_size": 4, "n_embd": 32, "n_head": 1, "n_layer": 1, "n_positions": 64},
    LLAMA | {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}},
    LLAMA | {"model_type": "modernbert", "architectures": ["ModernBertForTokenClassification"], "local_attention": 8},
]

_HYBRID = LLAMA | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 32}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SIGMOID = _EXPERTS | {
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
}
_DELTA_NET = {
    f"linear_{key}": 2
    for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
}
_RECENT = {
    "qwen3_next": _EXPERTS | _DELTA_NET | {"num_experts": 4, "full_attention_interval": 2, "mlp_only_layers": [0]},
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 7, "quantization_config": {"quant_method": "mxfp4"}},
    "gemma4_text": _EXPERTS | {"enable_moe_block": True, "num_experts": 4, "per_layer_config": {"1": {"head_dim": 64}}},
    "gemma4_unified_text": {
        "layer_types": ["full_attention"] * 2,
        "num_kv_shared_layers": 1,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 8,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 8},
    "olmo3": {"rope_theta": 100, "quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {}}}},
    "ministral3": {
        "rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 0.1, **_ORIGINAL},
        "text_config": {},
    },
    "glm4_moe": _SIGMOID | {"partial_rotary_factor": 0.5},
    "deepseek_v3": _SIGMOID
    | dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
    | {"rope_scaling": {"type": "yarn", "mscale": 1, "mscale_all_dim": 1, **_ORIGINAL}},
    "lfm2": {"full_attn_idxs": [1], "conv_L_cache": 3, "block_multiple_of": 8, "block_ffn_dim_multiplier": 1},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "shared_intermediate_size": 32,
        "mamba_n_heads": 2,
        "mamba_expand": 2,
        "time_step_limit": [0, 1],
        "logits_scaling": 2,
    },
    "nemotron_h": _SIGMOID
    | {
        "hybrid_override_pattern": "ME*-",
        "mamba_num_heads": 2,
        "mamba_head_dim": 8,
        "n_groups": 1,
        "ssm_state_size": 8,
        "moe_latent_size": 8,
    },
}
CONFIGS += [_HYBRID | {"model_type": model_type} | keys for model_type, keys in _RECENT.items()]

_PROJECTIONS = [
    *(f"model.layers.0.self_attn.{part}_proj" for part in "qkvo"),
    *(f"model.layers.0.mlp.{part}_proj" for part in ("gate", "up", "down")),
]
_NORMS = ["model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"]
TENSORS = {
    "model.embed_tokens.weight": ["BF16", [4, 32]],
    **{f"{name}.weight": ["F32", [32]] for name in _NORMS},
    **{f"{name}.weight": ["F16", [32, 32]] for name in _PROJECTIONS},
}


def _quantized(config, **parts):
    module = _PROJECTIONS[0]
    kept = {name: tensor for name, tensor in TENSORS.items() if not name.startswith(module)}
    tensors = kept | {f"{module}.{part}": tensor for part, tensor in parts.items()}
    return {"config": LLAMA | {"quantization_config": config}, "tensors": tensors}


_GROUPS = {"qzeros": ["I32", [1, 4]], "scales": ["F16", [1, 32]]}
_COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": {"num_bits": 8}}}}
QUANTIZED = [
    _quantized({"quant_method": "awq", "bits": 4, "group_size": 32}, qweight=["I32", [32, 4]], **_GROUPS),
    _quantized({"quant_method": "gptq", "group_size": 32}, qweight=["I32", [4, 32]], g_idx=["I32", [32]], **_GROUPS),
    _quantized(_COMPRESSED | {"format": "int-quantized"}, weight=["I8", [32, 32]], weight_scale=["F32", [32, 1]]),
    _quantized({"quant_method": "fp8"}, weight=["F8_E4M3", [32, 32]], weight_scale_inv=["F32", [1, 1]]),
    _quantized(
        {"quant_algo": "NVFP4"}, weight=["U8", [32, 16]], weight_scale=["F8_E4M3", [32, 2]], weight_scale_2=["F32", []]
    ),
    _quantized({"quant_method": "mxfp4"}, weight_packed=["U8", [32, 16]], weight_scale=["U8", [32, 1]]),
]

ADAPTER = {
    "config": {"peft_type": "LORA", "lora_alpha": 4, "use_rslora": False, "alpha_pattern": {"q_proj": 2}},
    "tensors": {
        f"base_model.model.{module}.lora_{half}.weight": ["F32", shape]
        for module in _PROJECTIONS[:2]
        for half, shape in {"A": [2, 32], "B": [32, 2]}.items()
    },
}

_GGUF_TENSORS = {
    "token_embd.weight": ["F16", [4, 32]],
    **{f"{name}_norm.weight": ["F32", [32]] for name in ("output", "blk.0.attn", "blk.0.ffn")},
    **{f"blk.0.attn_{part}.weight": ["Q8_0", [32, 32]] for part in ("q", "k", "v", "output")},
    **{f"blk.0.ffn_{part}.weight": ["Q4_0", [32, 32]] for part in ("gate", "up", "down")},
}
_GGUF_METADATA = {
    "llama.block_count": 1,
    "llama.context_length": 64,
    "llama.embedding_length": 32,
    "llama.feed_forward_length": 32,
    "llama.attention.head_count": 1,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.ggml.tokens": ["<s>", "a", "b", "ab"],
    "tokenizer.ggml.token_type": [3, 1, 1, 1],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 0,
    "tokenizer.chat_template": "{{ messages }}",
}
_BYTE_LEVEL = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.merges": ["a b"]}
_SENTENCEPIECE = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.0, -1.0, -2.0, -3.0]}
GGUFS = [
    {"metadata": _GGUF_METADATA | _BYTE_LEVEL, "tensors": {"rope_freqs.weight": ["F32", [16]]} | _GGUF_TENSORS},
    {"metadata": _GGUF_METADATA | _SENTENCEPIECE | {"llama.rope.scaling.factor": 2.0}, "tensors": _GGUF_TENSORS},
]

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 4}
_PIXELS = {"resample": 3, "rescale_factor": 0.004, "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.4, 0.3]}


def _takes_images(model_type, config, tower, processor):
    config = {"model_type": model_type, "text_config": _HYBRID, "image_token_id": 3} | config
    return {"config": config | {"vision_config": _TOWER | tower}, "processor": _PIXELS | processor}


IMAGE_MODELS = [
    _takes_images(
        "idefics3",
        {"scale_factor": 2},
        {"image_size": 16},
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, "do_resize": True},
    ),
    _takes_images(
        "qwen3_vl",
        {"text_config": _HYBRID | {"rope_parameters": {"mrope_section": [8, 4, 4]}}},
        {"depth": 1, "num_heads": 1, "out_hidden_size": 32, "deepstack_visual_indexes": [0], "spatial_merge_size": 2},
        {"size": {"shortest_edge": 64, "longest_edge": 1024}, "max_pixels": 512},
    ),
    _takes_images(
        "gemma3",
        {"image_token_index": 3, "mm_tokens_per_image": 4},
        {"image_size": 16},
        {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 4, "pan_and_scan_max_num_crops": 2},
    ),
    _takes_images(
        "gemma4",
        {},
        {"num_key_value_heads": 1, "head_dim": 16, "pooling_kernel_size": 3, "position_embedding_size": 1024},
        {"max_soft_tokens": 70},
    ),
]
EAGLE3 = [
    LLAMA | {"draft_vocab_size": 2, "target_hidden_size": 32, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    {"speculators_model_type": "eagle3", "transformer_layer_config": LLAMA, "fc_norm": True, "norm_before_fc": True},
]
