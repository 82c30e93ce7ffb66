"""What a model file declares for images or audio: an `Encoder`, whose output stands in for token embeddings.

No op changes the number of rows. So an encoder is several programs, and numpy pools or joins rows between them.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.core.batch import Floats, Ints
from octavo.models.config_dict import ConfigDict
from octavo.models.program import Program, Weight

if TYPE_CHECKING:
    from PIL.Image import Image


class ProcessorConfig(ConfigDict):
    """The keys in the processor's files, with --mm-processor-kwargs laid over them."""

    def __init__(self, stored: dict[str, Any], overrides: dict[str, Any]) -> None:
        self.overrides = ConfigDict(overrides)
        nested = {
            key: stored[key] | own for key, own in overrides.items() if type(own) is type(stored.get(key)) is dict
        }
        super().__init__(stored | self.overrides.content | nested)


class Stage(NamedTuple):
    program: Program  # starts from `Features`, and has the pooling type "all"
    max_rows: int


class StageInput(NamedTuple):
    stage: str
    features: Floats  # [rows, width]; attention sees all rows
    position_ids: Ints | None = None  # [rows, 3], for RoPE with several axes


Encoding = Generator[StageInput, Floats, Floats]


class Encoder(ABC):
    stages: Mapping[str, Stage]
    arrays: tuple[Weight, ...] = ()  # the weights that `encode` reads itself, such as a position embedding
    # Only for an encoder-decoder model: stores the keys and values for cross-attention, from the encoder's output.
    cross_kv: Program | None = None
    cache_bytes: ClassVar[int] = 256 << 20  # of recent outputs, which the engine keeps for repeated media
    options: ClassVar[tuple[str, ...]] = ()  # the keys that --mm-processor-kwargs may set
    # What it changes in the decoder.
    rope_axes: tuple[int, ...] = ()  # as in `RotaryEmbedding`
    bidirectional_tokens: int = 0  # as in `Attention`
    deepstack_layers: int = 0  # after each of the first so many layers, further columns of its output are added

    @abstractmethod
    def encode(self, data: NDArray[Any], arrays: Mapping[Weight, Floats]) -> Encoding:
        """Yield each stage's input to receive its output, and return a row for each placeholder token."""

    @property
    def programs(self) -> list[Program]:
        return [stage.program for stage in self.stages.values()] + ([self.cross_kv] if self.cross_kv else [])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that a checkpoint must hold for it."""
        weights = (*self.arrays, *(weight for program in self.programs for weight in program.weights))
        return {weight.name: weight.shape for weight in weights}


class Tile(NamedTuple):
    """An image or a part of one, which is encoded by itself. The last three are as in `MediaItem`."""

    pixels: NDArray[np.uint8]  # [height, width, 3]
    length: int
    grid: tuple[int, int] | None = None
    bidirectional: bool = False


class ImageEncoder(Encoder):
    marker: str  # what the chat template writes for an image, such as "<image>"
    placeholder_id: int  # the token that stands for each row of a tile

    @abstractmethod
    def process(self, image: "Image") -> list[str | Tile]:
        """Resize an RGB image, and return what replaces `marker`. The texts may hold special tokens."""
