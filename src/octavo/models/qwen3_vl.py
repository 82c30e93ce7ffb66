"""Qwen3-VL: Qwen3 with M-RoPE, and an encoder that takes a whole image at about its own size. Qwen3.5 shares it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from octavo.core.batch import Floats
from octavo.core.errors import InvalidRequestError, StartupError
from octavo.models.builder import ProgramBuilder
from octavo.models.config import ModelConfig, parse_config
from octavo.models.config_dict import ConfigDict
from octavo.models.encoder import Encoding, ImageEncoder, ProcessorConfig, Stage, StageInput, Tile
from octavo.models.family import LANGUAGE_MODEL, Family, WeightsMapper, split_rows
from octavo.models.layers import layer_norm, linear
from octavo.models.llama import forward
from octavo.models.program import Value, Weight
from octavo.models.rope import axial_rope, mrope_axes
from octavo.models.vision import (
    BICUBIC,
    MAX_PATCHES,
    PATCH_EMBEDDING,
    ImageProcessor,
    embed_patches,
    parse_vision_config,
    patch_positions,
    stage,
    vit_layer,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_VISION_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
# Checkpoints allow 16,384 tokens, but the memory for the largest image is reserved, and attention is quadratic.
_DEFAULT_MAX_TOKENS = 1280
_MAX_ASPECT_RATIO = 200


class QwenEncoder(ImageEncoder):
    """With DeepStack, some inner layers' outputs have mergers of their own, whose columns follow the main one's."""

    marker = "<|image_pad|>"
    options = (*ImageProcessor.options, "size", "min_pixels", "max_pixels")

    def __init__(self, config: ModelConfig, hf: ConfigDict, processor: ProcessorConfig, deepstack: bool) -> None:
        vision = ConfigDict(_VISION_DEFAULTS) | hf.section("vision_config").content
        vision |= {
            "num_hidden_layers": vision.get_int("depth", 27),
            "num_attention_heads": vision.get_int("num_heads", 16),
        }
        self.config, self._block = parse_vision_config(vision), vision.get_int("spatial_merge_size", 2)
        self.placeholder_id = hf.get_int("image_token_id", minimum=0, maximum=config.vocab_size - 1)
        rope = next(layer.rope for layer in config.layers if layer.rope)
        self.rope_axes = mrope_axes(hf, rope.pairs, [24, 20, 20] if deepstack else [11, 11, 10])
        self._frames = vision.get_int("temporal_patch_size", 2, maximum=8)
        self._processor = ImageProcessor(processor, BICUBIC, _CLIP_MEAN, _CLIP_STD)
        self._token_side = self._block * self.config.patch_size
        self._min_pixels, self._max_pixels = _pixel_limits(processor, self._token_side**2)
        if (patches := self._max_tokens * self._block**2) > MAX_PATCHES:
            raise StartupError(
                f"an image could have {patches} patches, but the limit is {MAX_PATCHES}: lower max_pixels"
            )
        table = (math.isqrt(vision.get_int("num_position_embeddings", 2304)) ** 2, self.config.hidden_size)
        self.arrays = (Weight("visual.pos_embed.weight", table),)
        taps = vision.get_list("deepstack_visual_indexes", [8, 16, 24]) if deepstack else []
        taps = [index for index in range(self.config.num_layers) if index in taps][: len(config.layers)]
        self.deepstack_layers = len(taps)
        self.stages = {"tower": self._tower(vision, taps), "mergers": self._mergers(config.hidden_size)}

    def process(self, image: "Image") -> list[str | Tile]:
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise InvalidRequestError(
                f"the image has {image.width}x{image.height} pixels, but this model takes none that is more than "
                f"{_MAX_ASPECT_RATIO} times as long as it is wide: crop it"
            )
        side, area = self._token_side, image.width * image.height
        columns, rows = (round(edge / side) for edge in image.size)
        if rows * columns * side**2 > self._max_pixels:
            columns, rows = (max(int(edge / math.sqrt(area / self._max_pixels) / side), 1) for edge in image.size)
        elif rows * columns * side**2 < self._min_pixels:
            columns, rows = (math.ceil(edge * math.sqrt(self._min_pixels / area) / side) for edge in image.size)
        pixels = np.asarray(self._processor.resize(image, columns * side, rows * side))
        return [Tile(pixels, rows * columns, (rows, columns))]

    def encode(self, data: NDArray[np.uint8], arrays: Mapping[Weight, Floats]) -> Encoding:
        size, table = self.config.patch_size, arrays[self.arrays[0]]
        rows, columns = len(data) // size, data.shape[1] // size
        patches = self._processor.patches(data, size, self._block).repeat(self._frames, 1)  # a still video
        row, column = patch_positions(rows, columns, self._block)
        table = table.reshape(math.isqrt(len(table)), -1, table.shape[1])
        positions = _stretched(_stretched(table, rows).swapaxes(0, 1), columns)[column, row]
        features = np.hstack([patches.reshape(len(patches), -1), positions])
        x = yield StageInput("tower", features, np.stack([row, column, 0 * row], 1))
        return (yield StageInput("mergers", x.reshape(len(x) // self._block**2, -1)))

    @property
    def _max_tokens(self) -> int:
        """A thin image is at least one token wide, and a small one is rounded up on both sides."""
        fewest, most = (pixels / self._token_side**2 for pixels in (self._min_pixels, self._max_pixels))
        long, short = math.sqrt(fewest * _MAX_ASPECT_RATIO), math.sqrt(fewest / _MAX_ASPECT_RATIO)
        return math.ceil(max(most, math.sqrt(most * _MAX_ASPECT_RATIO), (long + 1) * (short + 1)))

    def _tower(self, vision: ConfigDict, taps: list[int]) -> Stage:
        config, ops, tapped = self.config, ProgramBuilder(), list[Value]()
        x = embed_patches(ops, config, "visual", 3 * self._frames * config.patch_size**2)
        rope = axial_rope(vision, config.heads.size, 10_000)
        for index in range(config.num_layers):
            x = vit_layer(ops, config, f"visual.blocks.{index}", x, rope)
            tapped += [x] * (index in taps)
        x = layer_norm(ops, config, "visual.merger.ln_q", x)
        return stage(ops, ops.concat(x, *tapped) if tapped else x, self._max_tokens * self._block**2)

    def _mergers(self, width: int) -> Stage:
        """A row holds the tower's outputs for each patch of a block in turn."""
        ops, size, count, outputs = ProgramBuilder(), self.config.hidden_size, 1 + self.deepstack_layers, []
        for index in range(count):
            starts = range(index * size, self._block**2 * count * size, count * size)
            x = ops.concat(*(ops.features(size, first_column=start) for start in starts))
            prefix = f"visual.deepstack_merger_list.{index - 1}" if index else "visual.merger"
            x = layer_norm(ops, self.config, f"{prefix}.ln_q", x) if index else x
            x = linear(ops, {f"{prefix}.linear_fc1": x.width}, x, activation="gelu")
            outputs.append(linear(ops, {f"{prefix}.linear_fc2": width}, x))
        return stage(ops, ops.concat(*outputs) if count > 1 else outputs[0], self._max_tokens)


def _pixel_limits(processor: ProcessorConfig, token_pixels: int) -> tuple[int, int]:
    def read(source: ConfigDict, key: str, size_key: str, default: int) -> int:
        """Transformers 5 names them as edges, although they are areas."""
        return source.get_int(key, source.section("size").get_int(size_key, default))

    fewest = read(
        processor.overrides, "min_pixels", "shortest_edge", read(processor, "min_pixels", "shortest_edge", 3136)
    )
    most = min(read(processor, "max_pixels", "longest_edge", 1_003_520), _DEFAULT_MAX_TOKENS * token_pixels)
    return fewest, read(processor.overrides, "max_pixels", "longest_edge", max(most, fewest))


def _stretched(table: Floats, length: int) -> Floats:
    """Linear interpolation along the first axis, with aligned ends."""
    at = np.linspace(0, len(table) - 1, length, dtype=np.float32)
    low = at.astype(np.intp)
    out: Floats = np.diff(table, axis=0, append=table[-1:])[low]
    out *= (at % 1)[:, None, None]
    out += table[low]
    return out


def with_vision(mapper: WeightsMapper, config: ModelConfig) -> WeightsMapper:
    """Adds the tower's tensors, which take SigLIP's names."""
    width = config.encoder.config.hidden_size if isinstance(config.encoder, QwenEncoder) else 0
    renames = {
        r"^model\.visual\.": "visual.",
        r"^visual\.patch_embed\.proj": "visual.patch_embedding",
        r"^(visual\..*merger.*)\.norm\.": r"\1.ln_q.",
        r"^(visual\.blocks\.\d+)\.norm": r"\1.layer_norm",
        r"^(visual\.blocks\.\d+)\.attn\.proj": r"\1.self_attn.out_proj",
        r"^(visual\.blocks\.\d+\.mlp)\.linear_": r"\1.",
    }
    return replace(
        mapper,
        renames={**mapper.renames, **renames},
        vision=r"^(model\.)?visual\.",
        flattened=PATCH_EMBEDDING,
        splits={**mapper.splits, r"attn\.qkv(?=\.)": split_rows({f"self_attn.{part}_proj": width for part in "qkv"})},
    )


def _mapper(config: ModelConfig) -> WeightsMapper:
    width, size = config.hidden_size, next((layer.moe.intermediate_size for layer in config.layers if layer.moe), 0)
    experts = {r"experts\.gate_up_proj$": (2 * size, width), r"experts\.down_proj$": (width, size)}
    return with_vision(WeightsMapper(LANGUAGE_MODEL, transposed_to=experts), config)


_QWEN3_VL = Family(
    "qwen3_vl_text",
    ("Qwen3VLForConditionalGeneration",),
    partial(forward, qk_norm=True),
    partial(parse_config, rope_theta=500_000),
    defaults={"head_dim": 128, "image_token_id": 151_655},
    weights_mapper=_mapper,
    make_encoder=partial(QwenEncoder, deepstack=True),
)

FAMILIES = (
    _QWEN3_VL,
    replace(
        _QWEN3_VL,
        model_type="qwen3_vl_moe_text",
        architectures=("Qwen3VLMoeForConditionalGeneration",),
        defaults={"image_token_id": 151_655, "num_experts": 60, "norm_topk_prob": True},
        aliases={"num_local_experts": "num_experts"},
    ),
)
