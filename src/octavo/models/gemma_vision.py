"""The image encoders of Gemma 3 and Gemma 4. Both average each block of patches into one token."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from octavo.core.batch import Floats
from octavo.core.errors import StartupError
from octavo.models.builder import ProgramBuilder
from octavo.models.config import ModelConfig
from octavo.models.config_dict import ConfigDict
from octavo.models.encoder import Encoding, ImageEncoder, ProcessorConfig, StageInput, Tile
from octavo.models.layers import linear, rms_norm
from octavo.models.program import Activation, RotaryEmbedding, Value, Weight
from octavo.models.rope import axial_rope
from octavo.models.vision import (
    BICUBIC,
    BILINEAR,
    MAX_PATCHES,
    ImageProcessor,
    SigLIP,
    embed_patches,
    parse_vision_config,
    patch_positions,
    stage,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "patch_size": 16}
_GEMMA3_DEFAULTS = _DEFAULTS | {"num_hidden_layers": 12, "image_size": 224}
_GEMMA4_DEFAULTS = _DEFAULTS | {"num_hidden_layers": 16, "num_key_value_heads": 12, "head_dim": 64}
_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # the sizes that Gemma 4 was trained on


class Gemma3Encoder(ImageEncoder):
    """SigLIP, on the image squeezed to a square. With pan and scan, a long image is also shown as crops."""

    marker = "<start_of_image>"
    options = (
        *ImageProcessor.options,
        "do_pan_and_scan",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    )

    def __init__(self, config: ModelConfig, hf: ConfigDict, processor: ProcessorConfig) -> None:
        vision = ConfigDict(_GEMMA3_DEFAULTS) | hf.section("vision_config").content
        if (kind := vision.content.get("model_type", "siglip_vision_model")) != "siglip_vision_model":
            raise StartupError(f"its vision tower is {kind}, but only SigLIP is supported")
        self.placeholder_id = hf.get_int("image_token_index", 262_144, minimum=0, maximum=config.vocab_size - 1)
        tokens_a_side = math.isqrt(hf.get_int("mm_tokens_per_image", 256))
        block = max(vision.get_int("image_size") // vision.get_int("patch_size") // tokens_a_side, 1)
        self._tower, self._processor = SigLIP(vision, "vision_tower", block), ImageProcessor(processor, BILINEAR)
        self.bidirectional_tokens, self.arrays = self._tower.num_tokens, (self._tower.positions,)
        crops = processor.get_int("pan_and_scan_max_num_crops", 4, maximum=64)
        self._max_crops = crops if processor.get_bool("do_pan_and_scan") else 0
        self._min_crop_size = processor.get_int("pan_and_scan_min_crop_size", 256)
        self._min_ratio = processor.get_float("pan_and_scan_min_ratio_to_activate", 1.2)
        ops, tower = ProgramBuilder(), self._tower.config
        x = rms_norm(ops, tower, "multi_modal_projector.mm_soft_emb_norm", ops.features(tower.hidden_size))
        x = linear(ops, {"multi_modal_projector.mm_input_projection": config.hidden_size}, x, bias=False)
        self.stages = {"tower": self._tower.stage, "projector": stage(ops, x, self._tower.num_tokens)}

    def process(self, image: "Image") -> list[str | Tile]:
        parts, side = list[str | Tile](), self._tower.image_size
        crops = self._crops(image)
        introductions = ["Here is the original image ", " and here are some crops to help you see better "]
        for index, each in enumerate((image, *crops)):
            before = "" if not crops else introductions[index] if index < len(introductions) else " "
            tile = Tile(
                np.asarray(self._processor.resize(each, side, side)), self._tower.num_tokens, bidirectional=True
            )
            parts += [f"{before}\n\n{self.marker}", tile, "<end_of_image>\n\n"]
        return parts

    def encode(self, data: NDArray[np.uint8], arrays: Mapping[Weight, Floats]) -> Encoding:
        x = yield StageInput("tower", self._tower.features(self._processor, data, arrays[self._tower.positions]))
        return (yield StageInput("projector", x.reshape(self._tower.num_tokens, -1, x.shape[1]).mean(1)))

    def _crops(self, image: "Image") -> list["Image"]:
        short, long = sorted(image.size)
        count = min(max(min(int(long / short + 0.5), long // self._min_crop_size), 2), self._max_crops)
        if not count or long / short < self._min_ratio or min(size := -(-long // count), short) < self._min_crop_size:
            return []
        ends = [(start, min(start + size, long)) for start in range(0, long, size)]
        return [image.crop((a, 0, b, short) if image.width == long else (0, a, short, b)) for a, b in ends]


class Gemma4Encoder(ImageEncoder):
    """Gemma's own blocks, on the image scaled to a fixed area."""

    marker = "<|image|>"
    options = (*ImageProcessor.options, "max_soft_tokens")

    def __init__(self, config: ModelConfig, hf: ConfigDict, processor: ProcessorConfig) -> None:
        vision = ConfigDict(_GEMMA4_DEFAULTS) | hf.section("vision_config").content
        given = vision.content
        vision |= {"hidden_act": given.get("hidden_activation"), "layer_norm_eps": given.get("rms_norm_eps")}
        self.config = tower = parse_vision_config(vision)
        self.placeholder_id = hf.get_int("image_token_id", 258_880, minimum=0, maximum=config.vocab_size - 1)
        self._block, self._clips = vision.get_int("pooling_kernel_size", 3), vision.get_bool("use_clipped_linears")
        if tower.activation != "gelu_tanh":
            raise StartupError(f"its vision tower uses {tower.activation}, but only gelu_pytorch_tanh is supported")
        self._processor = ImageProcessor(ConfigDict({"do_normalize": False}) | processor.content, BICUBIC, 0, 1)
        self._max_tokens = processor.get_int("max_soft_tokens", 280)
        if self._max_tokens not in _SOFT_TOKENS:
            raise StartupError(f"max_soft_tokens must be one of {_SOFT_TOKENS}, not {self._max_tokens}")
        self.bidirectional_tokens = self._max_tokens * (hf.content.get("use_bidirectional_attention") == "vision")
        positions, patches = vision.get_int("position_embedding_size", 10_240), self._max_tokens * self._block**2
        if positions < self._max_tokens * self._block or patches > MAX_PATCHES:
            raise StartupError(f"the vision tower has too few positions for a max_soft_tokens of {self._max_tokens}")
        self.arrays = (Weight("vision_tower.position_embedding_table", (2, positions, tower.hidden_size)),)
        if vision.get_bool("standardize"):
            self.arrays += tuple(Weight(f"vision_tower.std_{part}", (tower.hidden_size,)) for part in ("bias", "scale"))
        self.pad_id = hf.section("text_config").get_int("pad_token_id", 0, minimum=0, maximum=config.vocab_size - 1)
        ops, rope = ProgramBuilder(), axial_rope(vision, tower.heads.size, 100)
        x = embed_patches(ops, tower, "vision_tower", 3 * tower.patch_size**2, bias=False)
        for index in range(tower.num_layers):
            x = self._layer(ops, f"vision_tower.encoder.layers.{index}", x, rope)
        self.stages = {"tower": stage(ops, x, patches, overflows_float16=True)}
        ops = ProgramBuilder()
        x = linear(ops, {"embed_vision.embedding_projection": config.hidden_size}, ops.features(x.width), bias=False)
        self.stages["projector"] = stage(ops, x, self._max_tokens)

    def process(self, image: "Image") -> list[str | Tile]:
        side = self._block * self.config.patch_size
        factor = math.sqrt(self._max_tokens * side**2 / (image.width * image.height))
        columns, rows = (min(max(int(factor * edge / side), 1), self._max_tokens) for edge in image.size)
        pixels = np.asarray(self._processor.resize(image, columns * side, rows * side))
        return ["<|image>", Tile(pixels, rows * columns, bidirectional=self.bidirectional_tokens > 0), "<image|>"]

    def encode(self, data: NDArray[np.uint8], arrays: Mapping[Weight, Floats]) -> Encoding:
        size, (table, *standard) = self.config.patch_size, (arrays[weight] for weight in self.arrays)
        patches = 2 * self._processor.patches(data, size, self._block).transpose(0, 2, 3, 1) - 1
        row, column = patch_positions(len(data) // size, data.shape[1] // size, self._block)
        features = np.hstack([patches.reshape(len(patches), -1), table[0, column] + table[1, row]])
        x = yield StageInput("tower", features, np.stack([column, row, 0 * row], 1))
        x = x.reshape(-1, self._block**2, x.shape[1]).mean(1) * x.shape[1] ** 0.5
        x = (x - standard[0]) * standard[1] if standard else x
        return (yield StageInput("projector", x / np.sqrt((x * x).mean(1, keepdims=True) + self.config.norm_eps)))

    @property
    def row_orders(self) -> dict[str, list[int]]:
        """The checkpoint rotates each half of a head by itself. Swapping the middle quarters gives the op's order."""
        heads = self.config.heads
        rows = np.arange(heads.queries * heads.size).reshape(-1, 2, 2, heads.size // 4).swapaxes(1, 2).ravel().tolist()
        counts = {"q_proj": heads.queries, "k_proj": heads.kv, "[qk]_norm": 1}
        return {rf"^vision_tower\..*\.{name}\.weight$": rows[: count * heads.size] for name, count in counts.items()}

    def _layer(self, ops: ProgramBuilder, prefix: str, x: Value, rope: RotaryEmbedding) -> Value:
        config, heads, attention = self.config, self.config.heads, f"{prefix}.self_attn"
        h = rms_norm(ops, config, f"{prefix}.input_layernorm", x)
        counts = {"q": heads.queries, "k": heads.kv, "v": heads.kv}
        widths = {f"{attention}.{part}_proj": count * heads.size for part, count in counts.items()}
        if self._clips:
            qkv = ops.concat(*(self._linear(ops, name, width, h) for name, width in widths.items()))
        else:
            qkv = linear(ops, widths, h, bias=False)
        norms = tuple(Weight(f"{attention}.{part}_norm.weight", (heads.size,)) for part in "qk")
        h = ops.attention(qkv, heads, rope, scale=1, causal=False, qk_norms=norms, value_norm=True, eps=config.norm_eps)
        h = self._linear(ops, f"{attention}.o_proj", x.width, h)
        x = rms_norm(ops, config, f"{prefix}.post_attention_layernorm", h, residual=x)
        h = self._gated(ops, f"{prefix}.mlp", rms_norm(ops, config, f"{prefix}.pre_feedforward_layernorm", x))
        h = self._linear(ops, f"{prefix}.mlp.down_proj", x.width, h)
        return rms_norm(ops, config, f"{prefix}.post_feedforward_layernorm", h, residual=x)

    def _gated(self, ops: ProgramBuilder, prefix: str, x: Value) -> Value:
        gate, up, size = f"{prefix}.gate_proj", f"{prefix}.up_proj", self.config.intermediate_size
        if self._clips:
            return ops.multiply(
                self._linear(ops, gate, size, x, self.config.activation), self._linear(ops, up, size, x)
            )
        shape = size, x.width
        return ops.gated_linear(
            x, Weight(f"{gate}.weight", shape), Weight(f"{up}.weight", shape), self.config.activation
        )

    def _linear(
        self, ops: ProgramBuilder, prefix: str, width: int, x: Value, activation: Activation | None = None
    ) -> Value:
        """The smaller models clamp each projection's input and output to stored bounds."""
        if not self._clips:
            return linear(ops, {prefix: width}, x, bias=False, activation=activation)
        low, high, out_low, out_high = (
            Weight(f"{prefix}.{side}_{bound}", (1,)) for side in ("input", "output") for bound in ("min", "max")
        )
        x = linear(ops, {prefix: width}, ops.clamp(x, low, high), bias=False)
        return ops.clamp(x, out_low, out_high, activation=activation)
