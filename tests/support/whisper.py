"""A tiny Whisper with random weights, written by Transformers, and Transformers' own answers for it."""

import json

from tests.support.tiny import randomize

LANGUAGES = ("en", "de", "fr")
_SPECIAL_TOKENS = [
    *("<|endoftext|>", "<|startoftranscript|>", *(f"<|{code}|>" for code in LANGUAGES), "<|translate|>"),
    *("<|transcribe|>", "<|startoflm|>", "<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"),
]
IDS = {token[2:-2]: 256 + index for index, token in enumerate(_SPECIAL_TOKENS)}  # after the bytes


def write_whisper(folder, *, seconds=30, seed=0, **config):
    """A window is `seconds` long, with 50 encoder rows for each. `config` overrides keys of config.json."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

    end = IDS["endoftext"]
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    ids |= {"decoder_start_token_id": IDS["startoftranscript"]}
    shape = {"d_model": 128, "max_source_positions": 50 * seconds, "max_target_positions": 64}
    shape |= {"encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 192}
    shape |= {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 256}
    shape |= {"vocab_size": IDS["notimestamps"] + 50 * seconds + 2, "begin_suppress_tokens": None}
    model = randomize(WhisperForConditionalGeneration(WhisperConfig(**ids | shape | config)), seed)
    for convolution in (model.model.encoder.conv1, model.model.encoder.conv2):
        convolution.weight.data *= convolution.in_channels**-0.5
    model.save_pretrained(folder)
    WhisperFeatureExtractor(model.config.num_mel_bins, chunk_length=seconds).save_pretrained(folder)
    generation = ids | {
        "alignment_heads": [[0, 1], [1, 0]],
        "begin_suppress_tokens": [220, end],
        "suppress_tokens": [1, 2, 7, *(IDS[name] for name in ("startoftranscript", "translate", "transcribe"))],
        "is_multilingual": True,
        "lang_to_id": {f"<|{code}|>": IDS[code] for code in LANGUAGES},
        "task_to_id": {task: IDS[task] for task in ("transcribe", "translate")},
        "max_initial_timestamp_index": 50,
        "max_length": model.config.max_target_positions,
        "no_timestamps_token_id": IDS["notimestamps"],
        "prev_sot_token_id": IDS["startofprev"],
    }
    (folder / "generation_config.json").write_text(json.dumps(generation))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    return folder


def transformers_whisper(folder):
    import torch
    from transformers import WhisperForConditionalGeneration

    return WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def whisper_logprobs(folder, spectrogram, token_ids):
    """[tokens, vocabulary] for a spectrogram of [frames, mel bins]: row `i` is for the token after `token_ids[i]`."""
    import torch

    with torch.no_grad():
        inputs = {"input_features": torch.tensor(spectrogram.T)[None], "decoder_input_ids": torch.tensor([token_ids])}
        return transformers_whisper(folder)(**inputs).logits[0].log_softmax(-1).numpy()
