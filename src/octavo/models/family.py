"""What a model file declares: a `Family`, with its config parser, its checkpoint names and its forward pass."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

from octavo.models.builder import ProgramBuilder
from octavo.models.config import ModelConfig, parse_config
from octavo.models.config_dict import ConfigDict
from octavo.models.encoder import Encoder, ProcessorConfig
from octavo.models.program import Outputs
from octavo.models.rope import apply_overrides

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
# Renames for the language model inside a multimodal checkpoint, as Transformers 5 and 4 save it.
LANGUAGE_MODEL = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class TensorView:
    """How to get one of the model's weights from a tensor in the checkpoint. The steps apply in this order."""

    stored_name: str
    shape: Shape  # of the result
    flattened: bool = False  # all axes after the first are joined
    expert: int | None = None  # the index in a tensor that stacks all experts
    transposed: bool = False
    rows: Sequence[int] | None = None
    columns: Sequence[int] | None = None
    add_one: bool = False

    def take(self, part: "Part") -> "TensorView":
        flips = part.transposed and len(self.shape) == 2  # a bias has only rows
        view = replace(self, shape=self.shape[::-1], transposed=not self.transposed) if flips else self
        axis = part.axis ^ flips
        shape = (*view.shape[:axis], len(part.indices), *view.shape[axis + 1 :])
        return (
            replace(view, shape=shape, columns=part.indices) if axis else replace(view, shape=shape, rows=part.indices)
        )


class Part(NamedTuple):
    """Some rows (axis 0) or columns (axis 1) of a tensor that fuses several weights."""

    indices: Sequence[int]
    axis: int = 0
    transposed: bool = False


def split_rows(sizes: Mapping[str, int], repeats: int = 1) -> dict[str, Part]:
    """For a tensor whose rows are runs of these sizes, in order. With `repeats`, each head has its own such runs."""
    stride, parts = sum(sizes.values()), {}
    for (name, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True):
        run = range(end - size, end)
        parts[name] = Part(run if repeats == 1 else [head * stride + row for head in range(repeats) for row in run])
    return parts


def deinterleaved(rows: Sequence[int], head_size: int) -> list[int]:
    """Reorder each head's rows from a RoPE that rotates adjacent pairs (GPT-J style) to one that rotates halves."""
    heads = (rows[start : start + head_size] for start in range(0, len(rows), head_size))
    return [row for head in heads for row in (*head[::2], *head[1::2])]


@dataclass(frozen=True)
class WeightsMapper:
    """Maps a checkpoint's tensors to the weights that the forward pass names. All keys are regular expressions.

    For every family, fused `qkv_proj` and `gate_up_proj` tensors and stacked experts are split.
    """

    renames: Mapping[str, str] = field(default_factory=dict)  # applied in order
    # Searched for in the stored name.
    only: str | None = None  # if given, all other tensors are left out
    vision: str | None = None  # the vision and audio towers, of which only the tensors of `config.encoder` are loaded
    interleaved: str | None = None  # queries and keys for a RoPE that rotates adjacent pairs
    # Searched for in the new name.
    ignored: str | None = None
    flattened: str | None = None  # a convolution's weight, which is read as [outputs, all other axes]
    transposed: str | None = None  # stored as [inputs, outputs]
    transposed_to: Mapping[str, Shape] = field(default_factory=dict)  # stored either way round; the shape to have
    row_orders: Mapping[str, Sequence[int]] = field(default_factory=dict)  # the stored row to read for each row
    zero_centered: str | None = None  # norm weights that are stored minus one
    skipped_rows: Mapping[str, int] = field(default_factory=dict)  # leading rows that the model never uses
    splits: Mapping[str, Mapping[str, Part]] = field(default_factory=dict)  # each part's name replaces the match

    def is_vision(self, stored_name: str) -> bool:
        return _matches(self.vision, stored_name)

    def is_transposed(self, stored_name: str) -> bool:
        return _matches(self.transposed, self._rename(stored_name))

    def map(self, stored_name: str, shape: Shape, config: ModelConfig) -> Iterator[tuple[str, TensorView]]:
        """Yield the name and view of each weight in a stored tensor."""
        if self.only and not _matches(self.only, stored_name):
            return
        name, view = self._rename(stored_name), TensorView(stored_name, shape)
        if (
            (self.is_vision(stored_name) and not config.encoder)
            or _matches(self.ignored, name)
            or (config.pooling and not config.pooling.answer_tokens and name == LM_HEAD)
        ):
            return
        if config.pooling and name.startswith(("layers.", "embed_tokens.", "norm.")):  # saved without an LM head
            name = f"model.{name}"
        for pattern, order in self.row_orders.items():
            if _matches(pattern, name) and shape[:1] == (len(order),):
                view = view.take(Part(order))
        skipped = next((rows for pattern, rows in self.skipped_rows.items() if _matches(pattern, name)), 0)
        if skipped and shape:
            yield name, view.take(Part(range(skipped, shape[0])))
        elif self.is_vision(stored_name) and not shape:  # ops take a number as a vector
            yield name, replace(view, shape=(1,))
        elif _matches(self.flattened, name) and len(shape) > 2:
            yield name, replace(view, shape=(shape[0], math.prod(shape[1:])), flattened=True)
        elif _matches(self.zero_centered, name):
            yield name, replace(view, add_one=True)
        elif _matches(self.interleaved, stored_name) and shape:
            yield name, view.take(Part(deinterleaved(range(shape[0]), config.heads.size)))
        else:
            wanted = next((own for pattern, own in self.transposed_to.items() if _matches(pattern, name)), None)
            for own_name, own in _unstack(name, view):
                if _matches(self.transposed, name) or (wanted and own.shape != wanted):
                    own = replace(own, shape=own.shape[::-1], transposed=True)
                yield from self._split(own_name, own, config)

    def _split(self, name: str, view: TensorView, config: ModelConfig) -> Iterator[tuple[str, TensorView]]:
        """A tensor of the wrong size is left whole, so that it fails the check of names and shapes."""
        for pattern, parts in (*self.splits.items(), *_common_splits(name, view.shape, config)):
            if re.search(pattern, name):
                axis = next(iter(parts.values())).axis
                if view.shape[axis : axis + 1] == (sum(len(part.indices) for part in parts.values()),):
                    yield from ((re.sub(pattern, new, name), view.take(part)) for new, part in parts.items())
                    return
        yield name, view

    def _rename(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


def mtp_layers(config: ModelConfig) -> str:
    """A pattern for the multi-token prediction layers, which some checkpoints number after the model's own."""
    count = len(config.layers)
    return rf"^model\.layers\.({count}|{count + 1}|{count + 2})\."


@dataclass(frozen=True)
class MTPLayout:
    """Where a checkpoint keeps its multi-token prediction (MTP) head. Of several, the first makes all drafts."""

    tensors: str  # a pattern for their stored names
    # To the names of a model with one layer, and `enorm`, `hnorm` and `eh_proj` for what comes before that layer.
    renames: Mapping[str, str]
    recycles_normed: bool = True  # whether the next draft takes the final norm's result, or its input


def extra_layer_mtp(config: ModelConfig, recycles_normed: bool = True) -> MTPLayout:
    """DeepSeek's layout. Its copies of the embedding and the LM head are left out."""
    layer = rf"^model\.layers\.{len(config.layers)}\."
    renames = {rf"{layer}(?=enorm|hnorm|eh_proj)": "", rf"{layer}shared_head\.": "model.", layer: "model.layers.0."}
    return MTPLayout(rf"{layer}(?!embed_tokens|shared_head\.head)", renames, recycles_normed)


def _matches(pattern: str | None, name: str) -> bool:
    return bool(pattern and re.search(pattern, name))


def _unstack(name: str, view: TensorView) -> Iterator[tuple[str, TensorView]]:
    stacked = re.fullmatch(r"(.*\.experts)\.([a-z_]+)(\.weight|\.bias)?", name)
    if not stacked or len(view.shape) != (2 if stacked[3] == ".bias" else 3):
        yield name, view
        return
    for expert in range(view.shape[0]):
        own = replace(view, shape=view.shape[1:], expert=expert)
        yield f"{stacked[1]}.{expert}.{stacked[2]}{stacked[3] or '.weight'}", own


def _common_splits(name: str, shape: Shape, config: ModelConfig) -> Iterator[tuple[str, dict[str, Part]]]:
    """The last part takes the remaining rows, so that the shape check names what is wrong."""
    rows, heads = shape[0] if shape else 0, config.heads
    q, kv = heads.queries * heads.size, heads.kv * heads.size
    if ".qkv_proj." in name:
        yield "qkv_proj", split_rows({"q_proj": q, "k_proj": kv, "v_proj": rows - q - kv})
    if ".gate_up_proj." in name:
        yield "gate_up_proj", split_rows({"gate_proj": rows // 2, "up_proj": rows - rows // 2})


@dataclass(frozen=True)
class Family:
    """`forward` and `weights_mapper` receive the config that `parse` returned, which may be of a subclass."""

    model_type: str
    architectures: tuple[str, ...]
    forward: Callable[[ProgramBuilder, Any], Outputs]
    parse: Callable[[ConfigDict, int | None], ModelConfig] = parse_config  # also gets --max-model-len
    defaults: Mapping[str, Any] = field(default_factory=dict)  # Transformers' values for keys that a config omits
    aliases: Mapping[str, str] = field(default_factory=dict)  # the family's config keys, mapped to Llama's
    weights_mapper: Callable[[Any], WeightsMapper] = lambda config: WeightsMapper()
    # For images or audio: takes the parsed config, config.json and the processor's config.
    make_encoder: Callable[[Any, ConfigDict, ProcessorConfig], Encoder] | None = None
    reads_generation_config: bool = False  # `parse` also gets that file, as the section "generation_config"
    mtp: Callable[[Any], MTPLayout] | None = None
    overflows_float16: bool = False

    def normalize_config(self, hf_config: dict[str, Any], overrides: dict[str, Any]) -> ConfigDict:
        """config.json with the defaults, --hf-overrides and aliases applied."""
        content = apply_overrides({**self.defaults, **_flatten(hf_config)}, _flatten(overrides))
        aliased = {alias: content[key] for key, alias in self.aliases.items() if content.get(key) is not None}
        return ConfigDict(content | aliased)


def _flatten(content: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model keeps its language model's keys in `text_config`. Top-level values win."""
    hf = ConfigDict(content)
    return content | hf.section("text_config").content | hf.content
