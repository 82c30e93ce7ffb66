"""Whisper: an audio encoder, and a decoder that attends to its output.

A sequence starts with placeholders, whose positions hold the keys and values for cross-attention. The decoder's tokens
follow them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.core.batch import Floats
from octavo.core.errors import StartupError
from octavo.models.builder import ProgramBuilder
from octavo.models.config import MAX_HEADS, MAX_LAYERS, ModelConfig, parse_config
from octavo.models.config_dict import ConfigDict
from octavo.models.encoder import Encoder, Encoding, Stage, StageInput
from octavo.models.family import EMBEDDING, LM_HEAD, Family, WeightsMapper
from octavo.models.layers import embedding_table, layer_norm, linear, lm_head
from octavo.models.program import ALL_POSITIONS, AttentionHeads, Concat, Outputs, Program, Value, Weight

_TAPS = 3  # of both convolutions
_ALIGNMENT = 256  # the placeholders fill whole KV blocks and attention segments, so that all of them can be shared


@dataclass(frozen=True, kw_only=True)
class WhisperConfig(ModelConfig):
    mel_bins: int
    audio_positions: int  # the encoder's rows for one window, each from two frames of the spectrogram
    encoder_layers: int
    encoder_heads: int
    encoder_intermediate_size: int
    # The layer and head of each cross-attention that follows the speech in time. The programs' "aux_hidden_states"
    # are their keys at the audio's positions, and their queries at the decoder's.
    alignment_heads: tuple[tuple[int, int], ...]

    @property
    def encoder_length(self) -> int:
        """The number of placeholders."""
        return self.context - self.learned_positions


def _parse(hf: ConfigDict, max_model_len: int | None) -> WhisperConfig:
    if hf.get_bool("scale_embedding"):
        raise StartupError("scale_embedding is not supported when it is true; choose another model")
    config, audio_positions = parse_config(hf, max_model_len, rope_theta=None), hf.get_int("max_source_positions")
    config = replace(config, context=-(-audio_positions // _ALIGNMENT) * _ALIGNMENT + config.context)
    return WhisperConfig(
        **vars(config),
        mel_bins=hf.get_int("num_mel_bins"),
        audio_positions=audio_positions,
        encoder_layers=hf.get_int("encoder_layers", maximum=MAX_LAYERS),
        encoder_heads=hf.get_int("encoder_attention_heads", maximum=MAX_HEADS),
        encoder_intermediate_size=hf.get_int("encoder_ffn_dim"),
        alignment_heads=_alignment_heads(hf.section("generation_config"), len(config.layers), config.heads.queries),
    )


def _alignment_heads(generation: ConfigDict, layers: int, heads: int) -> tuple[tuple[int, int], ...]:
    """By default those of the upper half of the layers, as in OpenAI's code.

    Distilled models often keep their teacher's list, which names layers that they lack.
    """
    known = [(layer, head) for layer in range(layers) for head in range(heads)]
    listed = generation.get_list("alignment_heads", [])
    return tuple([pair for pair in known if list(pair) in listed] or known[layers // 2 * heads :])


def _project(ops: ProgramBuilder, prefix: str, names: str, x: Value) -> Value:
    """Some of q, k and v. Keys have no bias, but may borrow one: it adds the same to all scores of a softmax."""
    weights = [Weight(f"{prefix}.{name}_proj.weight", (x.width, x.width)) for name in names]
    biases = tuple(Weight(f"{prefix}.{name}_proj.bias", (x.width,)) for name in names.replace("k", "v"))
    return ops.linear(x, *weights, biases=biases)


def _self_attention(
    ops: ProgramBuilder, config: WhisperConfig, prefix: str, x: Value, num_heads: int, **options: Any
) -> Value:
    heads = AttentionHeads(num_heads, num_heads, x.width // num_heads)
    qkv = _project(ops, prefix, "qkv", layer_norm(ops, config, f"{prefix}_layer_norm", x))
    attended = ops.attention(qkv, heads, rope=None, scale=heads.size**-0.5, **options)
    return linear(ops, {f"{prefix}.out_proj": x.width}, attended, residual=x)


def _mlp(ops: ProgramBuilder, config: WhisperConfig, prefix: str, x: Value, size: int) -> Value:
    h = layer_norm(ops, config, f"{prefix}.final_layer_norm", x)
    h = linear(ops, {f"{prefix}.fc1": size}, h, activation=config.activation)
    return linear(ops, {f"{prefix}.fc2": x.width}, h, residual=x)


def _select_alignment_heads(ops: ProgramBuilder, config: WhisperConfig, by_layer: list[Value]) -> Value:
    size = config.heads.size
    parts = tuple(by_layer[layer] for layer, _ in config.alignment_heads)
    columns = tuple(range(head * size, (head + 1) * size) for _, head in config.alignment_heads)
    return ops.add(Concat(Value(len(parts) * size), parts, columns))


def forward(ops: ProgramBuilder, config: WhisperConfig) -> Outputs:
    width, first, queries = config.hidden_size, config.encoder_length, []
    positions = Weight("decoder.embed_positions.weight", (config.learned_positions, width))
    text, audio = range(first, ALL_POSITIONS.stop), range(config.audio_positions)
    x = ops.embedding(embedding_table(config), positions=positions, position_offset=first)
    for index in range(len(config.layers)):
        prefix = f"decoder.layers.{index}"
        x = _self_attention(ops, config, f"{prefix}.self_attn", x, config.heads.queries, key_range=text)
        h = layer_norm(ops, config, f"{prefix}.encoder_attn_layer_norm", x)
        queries.append(_project(ops, f"{prefix}.encoder_attn", "q", h))
        h = ops.attention(
            queries[-1], config.heads, rope=None, scale=config.attention_scale, shared_layer=index, key_range=audio
        )
        x = linear(ops, {f"{prefix}.encoder_attn.out_proj": width}, h, residual=x)
        if index == len(config.layers) - 1:  # before the last MLP, which then runs only on the rows that need logits
            aligned = _select_alignment_heads(ops, config, queries)
        x = _mlp(ops, config, prefix, x, config.intermediate_size)
    return {**lm_head(ops, config, layer_norm(ops, config, "decoder.layer_norm", x)), "aux_hidden_states": aligned}


class AudioEncoder(Encoder):
    """Takes a window of a log-mel spectrogram, as [frames, mel bins]."""

    cache_bytes = 8 << 20  # only a retry needs a window again

    def __init__(self, config: WhisperConfig) -> None:
        self._config, rows = config, config.audio_positions
        self.arrays = (Weight("encoder.embed_positions.weight", (rows, config.hidden_size)),)
        self.stages = {"conv1": Stage(self._conv1(), 2 * rows), "layers": Stage(self._layers(), rows)}
        self.cross_kv = self._cross_kv()

    def encode(self, data: NDArray[Any], arrays: Mapping[Weight, Floats]) -> Encoding:
        x = yield StageInput("conv1", _im2col(data, stride=1))
        x = yield StageInput("layers", np.hstack([_im2col(x, stride=2), arrays[self.arrays[0]]]))
        return np.pad(x, ((0, self._config.encoder_length - len(x)), (0, 0)))

    def _conv1(self) -> Program:
        ops, config = ProgramBuilder(), self._config
        x = ops.features(_TAPS * config.mel_bins)
        x = linear(ops, {"encoder.conv1": config.hidden_size}, x, activation="gelu")
        return ops.build({"hidden_states": x}, "all")

    def _layers(self) -> Program:
        ops, config, width = ProgramBuilder(), self._config, self._config.hidden_size
        x = linear(ops, {"encoder.conv2": width}, ops.features(_TAPS * width), activation="gelu")
        x = ops.features(width, x, first_column=_TAPS * width, adds=True)  # the positions
        for index in range(config.encoder_layers):
            prefix = f"encoder.layers.{index}"
            x = _self_attention(ops, config, f"{prefix}.self_attn", x, config.encoder_heads, causal=False)
            x = _mlp(ops, config, prefix, x, config.encoder_intermediate_size)
        return ops.build({"hidden_states": layer_norm(ops, config, "encoder.layer_norm", x)}, "all")

    def _cross_kv(self) -> Program:
        ops, config, keys_and_values = ProgramBuilder(), self._config, []
        x = ops.features(config.hidden_size)
        for index in range(len(config.layers)):
            keys_and_values.append(_project(ops, f"decoder.layers.{index}.encoder_attn", "kv", x))
            ops.attention(keys_and_values[-1], replace(config.heads, queries=0), rope=None, scale=1.0)
        return ops.build({"aux_hidden_states": _select_alignment_heads(ops, config, keys_and_values)})


def _im2col(x: Floats, stride: int) -> Floats:
    """Each output row's inputs, by channel and then tap, so that a convolution is a matmul."""
    padded = np.pad(x, ((1, 1), (0, 0)))
    return np.stack([padded[tap : tap + len(x) : stride] for tap in range(_TAPS)], 2).reshape(len(x) // stride, -1)


FAMILIES = (
    Family(
        "whisper",
        ("WhisperForConditionalGeneration",),
        forward,
        _parse,
        defaults={"activation_function": "gelu", "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
        aliases={
            "d_model": "hidden_size",
            "decoder_ffn_dim": "intermediate_size",
            "decoder_layers": "num_hidden_layers",
            "decoder_attention_heads": "num_attention_heads",
            "max_target_positions": "max_position_embeddings",
            "activation_function": "hidden_act",
        },
        weights_mapper=lambda config: WeightsMapper(
            renames={r"^model\.": "", r"^decoder\.embed_tokens\.weight$": EMBEDDING, r"^proj_out\.weight$": LM_HEAD},
            flattened=r"^encoder\.conv\d\.weight$",
        ),
        make_encoder=lambda config, hf, processor: AudioEncoder(config),
        reads_generation_config=True,
    ),
)
