"""Tiny vision-language models with random weights, a tokenizer, a chat template and a processor's config."""

import json
import re
from copy import deepcopy

import numpy as np

from tests.support.tiny import CONTEXT, EOS_ID, RECENT_MODELS, VOCABULARY, randomize, write_tokenizer

_TEXT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": VOCABULARY + 64,  # for the image tokens
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 1,
    "eos_token_id": EOS_ID,
    "pad_token_id": 0,
}
_SIGLIP = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}{{ '\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}MARKER{% elif part['type'] == 'text' %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


def random_image(width, height, seed=0):
    """Smooth colors with some noise, so that every resizing filter gives other pixels."""
    from PIL import Image

    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(0, 200, (3, 4, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(smooth) + random.integers(0, 56, (height, width, 3), np.uint8))


def write_smolvlm(folder, family="idefics3", dtype="bfloat16"):
    """An image becomes up to 2 x 2 tiles of 32 pixels and one of the whole, each of 4 tokens."""
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    tokens = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *cells]
    ids = _write_tokenizer(folder, tokens, "<image>")
    name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[family]
    processor = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    _write_processor(folder, name, name, processor, image_seq_len=4)
    text, vision = _TEXT | {"model_type": "llama"}, _SIGLIP | {"image_size": 32, "patch_size": 8}
    return _write_weights(folder, family, dtype, text_config=text, vision_config=vision, image_token_id=ids["<image>"])


def write_qwen(folder, family="qwen3_vl", dtype="bfloat16"):
    """Qwen3-VL or Qwen3.5, dense or MoE. An image becomes 4 to 60 tokens of 16 x 16 pixels."""
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokens = {f"{key}_token_id": f"<|{name}|>" for key, name in names.items()}
    ids = _write_tokenizer(folder, list(tokens.values()), "<|vision_start|><|image_pad|><|vision_end|>")
    size = {"shortest_edge": 4 * 256, "longest_edge": 60 * 256}
    _write_processor(folder, "Qwen3VL", "Qwen2VL", {"size": size, "patch_size": 8, "image_std": [0.5, 0.4, 0.3]})
    vision = {"depth": 3, "hidden_size": 144, "intermediate_size": 208, "num_heads": 2, "patch_size": 8}
    vision |= {"out_hidden_size": _TEXT["hidden_size"], "num_position_embeddings": 49}
    if family.startswith("qwen3_vl"):
        vision["deepstack_visual_indexes"] = [0, 2]
        text = {"num_hidden_layers": 3, "rope_parameters": {"rope_theta": 100.0, "mrope_section": [18, 8, 6]}}
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96} if "moe" in family else {}
    else:
        text = RECENT_MODELS["qwen3.5-moe" if "moe" in family else "qwen3.5"][1]
        text = text | {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
    special = {key: ids[token] for key, token in tokens.items()}
    return _write_weights(folder, family, dtype, text_config=_TEXT | text, vision_config=vision, **special)


def write_gemma3(folder, dtype="bfloat16"):
    """An image becomes 16 tokens, which is more than the sliding window."""
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    ids = _write_tokenizer(folder, list(named.values()), "<start_of_image>", extra_special_tokens=named)
    _write_processor(folder, "Gemma3", "Gemma3", {"size": {"height": 58, "width": 58}}, image_seq_length=16)
    text = _TEXT | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    vision = _SIGLIP | {"image_size": 58, "patch_size": 7, "vision_use_head": False}
    special = {f"{key}_index": ids[token] for key, token in named.items()}
    return _write_weights(
        folder, "gemma3", dtype, text_config=text, vision_config=vision, mm_tokens_per_image=16, **special
    )


def write_gemma4(folder, large=False, dtype="bfloat16"):
    """An image becomes up to 70 tokens.

    Like the published ones, the small model has per-layer embeddings and clamps, and the large one has experts,
    standardizes and attends both ways.
    """
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    ids = _write_tokenizer(folder, list(named.values()), "<|image|>", extra_special_tokens=named)
    _write_processor(folder, "Gemma4", "Gemma4", {"patch_size": 4, "max_soft_tokens": 70})
    text = _TEXT | RECENT_MODELS["gemma4-moe" if large else "gemma4-per-layer"][1]
    text |= {"use_bidirectional_attention": "vision"} if large else {"vocab_size_per_layer_input": _TEXT["vocab_size"]}
    vision = _SIGLIP | {"num_key_value_heads": 1, "head_dim": 16, "patch_size": 4, "position_embedding_size": 512}
    vision |= {"standardize": large, "use_clipped_linears": not large}
    special = {f"{key}_id": ids[named[key]] for key in ("boi_token", "eoi_token", "image_token")}
    return _write_weights(folder, "gemma4", dtype, text_config=text, vision_config=vision, **special)


def _write_tokenizer(folder, tokens, marker, **named):
    """Returns the ids of the added tokens."""
    from transformers import PreTrainedTokenizerFast

    write_tokenizer(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **named)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", marker)
    tokenizer.save_pretrained(folder)
    return tokenizer.get_added_vocab()


def _write_processor(folder, name, image_name, image_processor, **processor):
    image_processor = image_processor | {"image_processor_type": f"{image_name}ImageProcessor"}
    for file, content in (("preprocessor_config.json", image_processor), ("processor_config.json", processor)):
        (folder / file).write_text(json.dumps(content | {"processor_class": f"{name}Processor"}))


def _write_weights(folder, family, dtype, **config):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    model = randomize(AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **deepcopy(config))))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name.endswith(("put_max", "put_min", "std_scale")):
                buffer.uniform_(1, 2.5, generator=generator).mul_(-1 if name.endswith("min") else 1)
        for name, parameter in model.named_parameters():
            if family != "gemma4" and re.search(r"vis.*norm\w*\.weight", name):  # these do not add one
                parameter.normal_(1, 0.2, generator=generator)
            if parameter.ndim > 3:  # a convolution
                parameter.mul_((parameter.shape[-1] / parameter[0].numel()) ** 0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder
