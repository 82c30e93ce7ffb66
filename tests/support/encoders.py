"""Tiny embedding models and rerankers, and Transformers' own vectors for them."""

import json

import torch
import transformers
from transformers import AutoConfig

from tests.support.tiny import VOCABULARY, randomize, write_tokenizer


def write_encoder(folder, family, kind, **options):
    """`kind` is the end of the name of one of Transformers' auto classes: "Model", "ForMaskedLM" and so on."""
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 200}
    shape["hidden_dim" if family == "distilbert" else "intermediate_size"] = 128
    if family in ("qwen3", "gemma3_text"):
        shape |= {"num_key_value_heads": 1, "head_dim": 32}
    if family == "modernbert":
        shape |= {"local_attention": 16, "pad_token_id": 0}
    config = AutoConfig.for_model(family, vocab_size=VOCABULARY, **shape | options)
    model = getattr(transformers, f"AutoModel{kind.removeprefix('Model')}").from_config(config).eval()
    randomize(model).save_pretrained(folder)
    write_tokenizer(folder)
    return model


def write_pooling_model(folder, family, mode):
    """`mode` is one of sentence-transformers', or "rerank"."""
    model = write_encoder(folder, family, "ForSequenceClassification" if mode == "rerank" else "Model", num_labels=1)
    if mode != "rerank":
        stages = [
            {"path": path, "type": f"models.{kind}"} for path, kind in (("", "Transformer"), ("1_Pooling", "Pooling"))
        ]
        (folder / "modules.json").write_text(json.dumps(stages))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling" / "config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    return model


def transformers_vector(model, mode, token_ids, second_segment=None):
    ids = torch.tensor([token_ids])
    segments = {"token_type_ids": (torch.arange(ids.numel()) >= second_segment).long()[None]} if second_segment else {}
    with torch.no_grad():
        result = model(ids, **segments)[0][0]
    return (
        result
        if mode == "rerank"
        else {"mean_tokens": result.mean(0), "cls_token": result[0], "lasttoken": result[-1]}[mode]
    ).numpy()
