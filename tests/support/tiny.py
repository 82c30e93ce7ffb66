"""Tiny models with random weights, written by Transformers, and Transformers' own answers for them."""

import shutil
from pydoc_data.topics import topics

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

VOCABULARY = 512
TOKENIZER_SIZE = 500  # as in real models, the last rows of the output have no text
CONTEXT = 2048
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

_SHAPES = {
    "llama": {"hidden_size": 128, "num_attention_heads": 2, "tie_word_embeddings": False},
    "qwen2": {"hidden_size": 192, "num_attention_heads": 3, "tie_word_embeddings": True},
    "gpt2": {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": None, "intermediate_size": None},
}
_USUAL_SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64, "pad_token_id": 0}


_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 32,
}
_QWEN_MOE = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 40,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
}
_SIGMOID_MOE = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
}
_YARN = {"rope_type": "yarn", "rope_theta": 50000.0, "factor": 64.0, "original_max_position_embeddings": 32}
_GRANITE = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 128,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.5,
}
_NEMOTRON = _SIGMOID_MOE | {
    "num_hidden_layers": 5,
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"],
    "first_k_dense_replace": 0,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
    "moe_shared_expert_intermediate_size": 128,
}
_MLA = _SIGMOID_MOE | {
    "routed_scaling_factor": 0.5,
    "num_key_value_heads": 2,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
}
# Models with more than Llama's ops, as (family, config). Between them they use every option of every op.
RECENT_MODELS = {
    "qwen3.5": ("qwen3_5_text", _DELTA_NET),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA_NET | _QWEN_MOE),
    "qwen3-next": ("qwen3_next", _DELTA_NET | _QWEN_MOE | {"mlp_only_layers": [1], "linear_value_head_dim": 20}),
    "gpt-oss": (
        "gpt_oss",
        {
            "num_local_experts": 6,
            "intermediate_size": 128,
            "sliding_window": 24,
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
        | {"num_key_value_heads": 2, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma4-per-layer": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": VOCABULARY}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 4.0},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "olmo3": (
        "olmo3",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 30,
            "rope_scaling": _YARN | {"rope_theta": 500000.0},
        },
    ),
    "ministral3": (
        "ministral3",
        {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm4.5": ("glm4_moe", _SIGMOID_MOE | {"attention_bias": True, "use_qk_norm": True}),
    "lfm2": ("lfm2", {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 64}),
    "granite4-moe": (
        "granitemoehybrid",
        _GRANITE | {"num_local_experts": 4, "intermediate_size": 64, "time_step_limit": [0.1, 0.7]},
    ),
    "granite4-dense-rope": (
        "granitemoehybrid",
        _GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
    ),
    "nemotron-h": ("nemotron_h", _NEMOTRON),
    "nemotron-h-latent": ("nemotron_h", _NEMOTRON | {"moe_latent_size": 64}),
    "deepseek-v3": (
        "deepseek_v3",
        _MLA | {"q_lora_rank": 64, "rope_parameters": _YARN | {"mscale": 0.2, "mscale_all_dim": 0.2}},
    ),
    "deepseek-v3-full-rank": (
        "deepseek_v3",
        _MLA
        | {"q_lora_rank": None, "rope_interleave": False, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64},
    ),
}


def copy_as_snapshot(folder, cache):
    """Returns a copy of a model's folder in the layout of the Hugging Face cache."""
    blobs = shutil.copytree(folder, cache / "models--tiny--model" / "blobs")
    (snapshot := blobs.parent / "snapshots" / ("0" * 40)).mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    return snapshot


def write_model(folder, family="llama", *, dtype="bfloat16", shard_size="1GB", seed=0, **config):
    """Write a two-layer model with a tokenizer. `config` overrides keys of config.json."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    defaults = {
        "vocab_size": VOCABULARY,
        "max_position_embeddings": CONTEXT,
        "num_hidden_layers": 2,
        "num_key_value_heads": 1,
        "intermediate_size": 256,
        "bos_token_id": 1,
        "eos_token_id": EOS_ID,
    }
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **(defaults | _SHAPES.get(family, _USUAL_SHAPE) | config))
    )
    randomize(model, seed).to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def randomize(model, seed=0):
    """Transformers starts biases at 0, norms at 1 and attention almost flat, all of which would hide mistakes."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    adds_one = model.config.model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
    buffers = [(name, each) for name, each in model.named_buffers() if name.endswith(("layer_scalar", "_bias"))]
    with torch.no_grad():
        for name, parameter in [*model.named_parameters(), *buffers]:
            if parameter.ndim > 1:
                parameter.normal_(0, 1.5 * parameter.shape[-1] ** -0.5, generator=generator)
            elif name.endswith(("A_log", "dt_bias")):  # slow decays, so that a wrong state shows many tokens later
                parameter.normal_(-1.5, 1, generator=generator)
            else:
                zero_centered = name.endswith("bias") or (adds_one and "linear_attn.norm" not in name)
                parameter.normal_(0 if zero_centered else 1, 0.2, generator=generator)
            if "gemma4" in model.config.model_type and name.endswith("q_norm.weight"):  # it has no attention scale
                parameter.mul_(len(parameter) ** -0.5)
    return model


def write_tokenizer(folder):
    """Byte-level BPE that adds no BOS, with a ChatML template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" ".join(topics["execmodel"].split())], trainer)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|im_start|>", eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def transformers_logprobs(model, token_ids):
    """[tokens, vocabulary] in float32: row `i` is the distribution of the token after `token_ids[i]`."""
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return network(torch.tensor([list(token_ids)])).logits[0].log_softmax(-1).numpy()
