"""SmolVLM and Idefics3: a Llama that sees an image as square tiles, each encoded by SigLIP."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from octavo.core.batch import Floats
from octavo.core.errors import StartupError
from octavo.models.builder import ProgramBuilder
from octavo.models.config import ModelConfig, parse_config
from octavo.models.config_dict import ConfigDict
from octavo.models.encoder import Encoding, ImageEncoder, StageInput, Tile
from octavo.models.family import Family, WeightsMapper
from octavo.models.layers import linear
from octavo.models.llama import forward
from octavo.models.program import Weight
from octavo.models.vision import LANCZOS, PATCH_EMBEDDING, ImageProcessor, SigLIP, stage

if TYPE_CHECKING:
    from PIL.Image import Image

_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "image_token_id": 128_257,
    "scale_factor": 2,
}
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
_MAX_EDGE = 4096  # as in Transformers
_BOUNDARY = "<fake_token_around_image>"


class SmolVLMEncoder(ImageEncoder):
    marker = "<image>"
    options = (*ImageProcessor.options, "size", "max_image_size", "do_resize", "do_image_splitting")

    def __init__(self, config: ModelConfig, hf: ConfigDict, processor: ConfigDict) -> None:
        self.placeholder_id = hf.get_int("image_token_id", minimum=0, maximum=config.vocab_size - 1)
        block = hf.get_int("scale_factor")
        self._tower = SigLIP(ConfigDict(_VISION_DEFAULTS) | hf.section("vision_config").content, "vision_model", block)
        self._processor = ImageProcessor(processor, LANCZOS)
        self._splits = processor.get_bool("do_image_splitting", True)
        edge = min(processor.section("size").get_int("longest_edge", 1456), _MAX_EDGE)
        self._longest_edge = edge if processor.get_bool("do_resize", True) else None
        if processor.section("max_image_size").get_int("longest_edge", 364) != self._tower.image_size:
            raise StartupError(f"max_image_size must be the vision tower's image_size, {self._tower.image_size}")
        ops = ProgramBuilder()
        x = ops.features(self._tower.config.hidden_size * block**2)
        x = linear(ops, {"connector.modality_projection.proj": config.hidden_size}, x, bias=False)
        self.stages = {"tower": self._tower.stage, "connector": stage(ops, x, self._tower.num_tokens)}
        self.arrays = (self._tower.positions,)

    def process(self, image: "Image") -> list[str | Tile]:
        side, parts = self._tower.image_size, list[str | Tile]()
        edge = self._longest_edge or (_MAX_EDGE if max(image.size) > _MAX_EDGE else None)
        if edge:
            image = self._processor.resize(image, *_scaled(image, edge, 2))
        if self._splits:
            image = self._processor.resize(image, *_scaled(image, -(-max(image.size) // side) * side, side))
        if self._splits and max(image.size) > side:
            for row, top in enumerate(range(0, image.height, side), 1):
                for column, left in enumerate(range(0, image.width, side), 1):
                    tile = self._tile(image.crop((left, top, left + side, top + side)))
                    parts += ["\n" * (row > 1 and column == 1) + f"{_BOUNDARY}<row_{row}_col_{column}>", tile]
        whole = self._tile(self._processor.resize(image, side, side))
        return [*parts, "\n\n" * bool(parts) + f"{_BOUNDARY}<global-img>", whole, _BOUNDARY]

    def encode(self, data: NDArray[np.uint8], arrays: Mapping[Weight, Floats]) -> Encoding:
        x = yield StageInput("tower", self._tower.features(self._processor, data, arrays[self._tower.positions]))
        return (yield StageInput("connector", x.reshape(self._tower.num_tokens, -1)))

    def _tile(self, image: "Image") -> Tile:
        return Tile(np.asarray(image), self._tower.num_tokens)


def _scaled(image: "Image", longest: int, multiple: int) -> tuple[int, int]:
    """The width and height with this longest edge. The other is rounded up to a multiple."""
    ratio = image.width / image.height
    other = int(longest / ratio if ratio >= 1 else longest * ratio)
    other = max(-(-other // multiple) * multiple, 1)
    return (longest, other) if ratio >= 1 else (other, longest)


def _parse(hf: ConfigDict, max_model_len: int | None) -> ModelConfig:
    if (kind := hf.section("text_config").content.get("model_type", "llama")) != "llama":
        raise StartupError(f"its language model is {kind}, but only llama is supported; choose another model")
    return parse_config(hf, max_model_len)


_MAPPER = WeightsMapper(
    renames={r"^model\.text_model\.": "model.", r"^model\.(vision_model|connector)\.": r"\1."},
    vision=r"^model\.(vision_model|connector)\.",
    flattened=PATCH_EMBEDDING,
)

FAMILIES = tuple(
    Family(
        model_type,
        (architecture,),
        forward,
        _parse,
        defaults=_DEFAULTS,
        weights_mapper=lambda config: _MAPPER,
        make_encoder=SmolVLMEncoder,
    )
    for model_type, architecture in (
        ("idefics3", "Idefics3ForConditionalGeneration"),
        ("smolvlm", "SmolVLMForConditionalGeneration"),
    )
)
