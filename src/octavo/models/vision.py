"""What the image encoders share: the processor's settings, patches, and the vision transformer (ViT).

Patches are ordered by the square block that will become one token. Attention does not depend on the order, and
joining or pooling a block is then only a reshape.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from octavo.core.batch import Floats, Ints
from octavo.core.errors import StartupError
from octavo.models.builder import ProgramBuilder
from octavo.models.config import MAX_LAYERS, attention_heads, read_activation
from octavo.models.config_dict import ConfigDict
from octavo.models.encoder import Stage
from octavo.models.layers import layer_norm, linear
from octavo.models.program import Activation, AttentionHeads, RotaryEmbedding, Value, Weight

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's filters, as a processor's config numbers them
MAX_PATCHES = 1 << 16  # in one tile
PATCH_EMBEDDING = r"patch_embedding\.weight$"  # for `WeightsMapper.flattened`


@dataclass(frozen=True, slots=True)
class VisionConfig:
    hidden_size: int
    intermediate_size: int
    num_layers: int
    heads: AttentionHeads
    norm_eps: float
    activation: Activation
    patch_size: int


def parse_vision_config(vision: ConfigDict) -> VisionConfig:
    """From SigLIP's keys."""
    return VisionConfig(
        vision.get_int("hidden_size"),
        vision.get_int("intermediate_size"),
        vision.get_int("num_hidden_layers", maximum=MAX_LAYERS),
        attention_heads(vision),
        vision.get_float("layer_norm_eps", 1e-6),
        read_activation(vision, "gelu_pytorch_tanh"),
        vision.get_int("patch_size", maximum=256),
    )


class ImageProcessor:
    """The steps that Transformers' image processors share. `mean` and `std` are the family's defaults."""

    options = ("resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")

    def __init__(self, processor: ConfigDict, resample: int, mean: ArrayLike = 0.5, std: ArrayLike = 0.5) -> None:
        self._resample = processor.get_int("resample", resample, minimum=0, maximum=5)
        factor = processor.get_float("rescale_factor", 1 / 255) if processor.get_bool("do_rescale", True) else 1
        given = processor.content if processor.get_bool("do_normalize", True) else {"image_mean": 0, "image_std": 1}
        try:
            means, stds = (np.full(3, given.get(*key), float) for key in (("image_mean", mean), ("image_std", std)))
        except (TypeError, ValueError, OverflowError):
            means = stds = np.zeros(3)
        if not (np.isfinite([means, stds]).all() and (stds > 0).all()):
            raise StartupError("image_mean and image_std must each be three numbers, and image_std positive")
        self._scale, self._offset = (factor / stds).astype(np.float32), (-means / stds).astype(np.float32)

    def resize(self, image: "Image", width: int, height: int) -> "Image":
        return image.resize((width, height), self._resample)

    def patches(self, pixels: NDArray[np.uint8], size: int, block: int) -> Floats:
        """Normalized, as [patches, channel, y, x]."""
        rows, columns = (side // (block * size) for side in pixels.shape[:2])
        cut = pixels.reshape(rows, block, size, columns, block, size, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        patches: Floats = cut.reshape(-1, 3, size * size) * self._scale[:, None]
        patches += self._offset[:, None]
        return patches.reshape(-1, 3, size, size)


def patch_positions(rows: int, columns: int, block: int) -> tuple[Ints, Ints]:
    """The row and the column of each patch, in the order of `ImageProcessor.patches`."""
    order = np.arange(rows * columns, dtype=np.int32).reshape(rows // block, block, columns // block, block)
    return np.divmod(order.swapaxes(1, 2).ravel(), np.int32(columns))


def stage(ops: ProgramBuilder, x: Value, max_rows: int, overflows_float16: bool = False) -> Stage:
    return Stage(ops.build({"hidden_states": x}, "all", overflows_float16), max_rows)


def embed_patches(ops: ProgramBuilder, config: VisionConfig, prefix: str, width: int, bias: bool = True) -> Value:
    """The features are a patch's `width` values, and then its position embedding."""
    patches, positions = ops.features(width), ops.features(config.hidden_size, first_column=width)
    return linear(ops, {f"{prefix}.patch_embedding": config.hidden_size}, patches, bias=bias, residual=positions)


def vit_layer(
    ops: ProgramBuilder, config: VisionConfig, prefix: str, x: Value, rope: RotaryEmbedding | None = None
) -> Value:
    """A pre-norm block, with SigLIP's names."""
    h = layer_norm(ops, config, f"{prefix}.layer_norm1", x)
    qkv = linear(ops, {f"{prefix}.self_attn.{part}_proj": x.width for part in "qkv"}, h)
    h = ops.attention(qkv, config.heads, rope, scale=config.heads.size**-0.5, causal=False)
    x = linear(ops, {f"{prefix}.self_attn.out_proj": x.width}, h, residual=x)
    h = layer_norm(ops, config, f"{prefix}.layer_norm2", x)
    h = linear(ops, {f"{prefix}.mlp.fc1": config.intermediate_size}, h, activation=config.activation)
    return linear(ops, {f"{prefix}.mlp.fc2": x.width}, h, residual=x)


class SigLIP:
    """A ViT with learned positions, for square tiles of one size. `block` patches a side become one token."""

    def __init__(self, vision: ConfigDict, prefix: str, block: int) -> None:
        self.config = config = parse_vision_config(vision)
        self.image_size, self._block = vision.get_int("image_size"), block
        self._side = self.image_size // config.patch_size
        if not self._side or self._side % block or self._side**2 > MAX_PATCHES:
            raise StartupError(f"an image_size of {self.image_size} does not divide into tokens of {block}² patches")
        self.num_tokens = (self._side // block) ** 2
        self.positions = Weight(f"{prefix}.embeddings.position_embedding.weight", (self._side**2, config.hidden_size))
        ops = ProgramBuilder()
        x = embed_patches(ops, config, f"{prefix}.embeddings", 3 * config.patch_size**2)
        for index in range(config.num_layers):
            x = vit_layer(ops, config, f"{prefix}.encoder.layers.{index}", x)
        self.stage = stage(ops, layer_norm(ops, config, f"{prefix}.post_layernorm", x), self._side**2)

    def features(self, processor: ImageProcessor, pixels: NDArray[np.uint8], positions: Floats) -> Floats:
        used = self._side * self.config.patch_size  # as in the convolution, a partial patch is dropped
        patches = processor.patches(pixels[:used, :used], self.config.patch_size, self._block)
        rows, columns = patch_positions(self._side, self._side, self._block)
        return np.hstack([patches.reshape(len(patches), -1), positions[rows * self._side + columns]])
