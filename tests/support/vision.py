"""Tiny vision-language models with random weights, a tokenizer, a chat template and a processor's config."""

import json

import numpy as np

from tests.support.tiny import CONTEXT, EOS_ID, VOCABULARY, randomize, write_tokenizer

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

    model = randomize(AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **config)))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 3:  # a convolution
                parameter.mul_((parameter.shape[-1] / parameter[0].numel()) ** 0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder
