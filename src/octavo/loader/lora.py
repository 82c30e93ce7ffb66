"""Reads a LoRA adapter from a folder that PEFT saved, and checks it against the model."""

import hashlib
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from octavo.core.errors import StartupError
from octavo.core.lora import LoRAAdapter, LoRAWeights
from octavo.loader.files import read_json
from octavo.loader.safetensors import SafetensorsWeights, check_integrity
from octavo.loader.weights import Tensor, WeightSource
from octavo.models import families
from octavo.models.config import ModelConfig
from octavo.models.config_dict import ConfigDict
from octavo.models.family import EMBEDDING, LM_HEAD, Shape, WeightsMapper

logger = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"

_PREFIX = "base_model.model."
_TENSOR = re.compile(r"(.+)\.lora_([AB])\.weight")
# PEFT saves a whole copy of these if either is adapted, or if the vocabulary was resized.
_BASE_COPY = re.compile(r"(?:.+\.)?(embed_tokens|wte|lm_head)(?:\.base_layer)?\.weight")
_COMPARE_CHUNK_ROWS = 1024
_UNSUPPORTED_OPTIONS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "trainable_token_indices", "arrow_config"),
)
_INITS_THAT_MODIFY_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
# Larger weights overflow float16 on a GPU.
_MAX_WEIGHT = np.finfo(np.float16).max
_HINT = "merge the adapter into its model with PEFT's merge_and_unload"


def read_adapter(
    name: str,
    path: str,
    config: ModelConfig,
    lora_targets: Mapping[str, Shape],
    max_rank: int,
    base: WeightSource | None = None,
) -> LoRAAdapter:
    """`lora_targets` gives the shape of each matrix that can take an adapter. `base` is None with dummy weights."""
    folder = Path(os.path.expanduser(path))
    mapper = families()[config.family].weights_mapper(config)
    try:
        if not os.path.isdir(folder):
            raise StartupError(f"{path} is not a folder: check the path, or give a Hugging Face name")
        if not os.path.exists(folder / CONFIG_FILE):
            raise StartupError(f"{path} has no {CONFIG_FILE}: give the folder that PEFT's save_pretrained wrote")
        if not any(folder.glob("*.safetensors")):
            raise StartupError(
                f"{path} has no adapter_model.safetensors, and pickles are never loaded: save it with a recent PEFT"
            )
        peft = ConfigDict(read_json(folder / CONFIG_FILE))
        _check_options(peft, mapper)
        shards = SafetensorsWeights(folder, name)
        used = {key: stored for key, stored in shards.tensors.items() if not mapper.is_vision(_strip_prefix(key))}
        # Training on text alone leaves the tower's lora_B at zero, which changes nothing.
        vision = (key for key in shards.tensors if key not in used and ".lora_A." not in key)
        adapts_vision = bool(config.encoder) and any(
            shards.read(key, shards.tensors[key].shape).to_float32().any() for key in vision
        )
        if adapts_vision:
            logger.warning("The adapter %r changes the vision tower, which is not supported: it takes no images", name)
        # lora_B starts as zeros, and stays so in a module that got no gradient. lora_A starts random.
        check_integrity(used, {key for key in used if ".lora_A." in key})
        matrices = _read_matrices(
            shards, [key for key in used if not _BASE_COPY.fullmatch(key)], peft, config, lora_targets, max_rank
        )
        for key in used:
            if base and (copy := _BASE_COPY.fullmatch(key)):
                original = LM_HEAD if copy[1] == "lm_head" and not config.tie_word_embeddings else EMBEDDING
                _check_base_copy(key, shards.read(key, used[key].shape), base, original, config)
    except StartupError as error:
        raise StartupError(f"the adapter {name!r} cannot be loaded: {error}") from None
    digest = hashlib.sha256()
    for weight, (down, up) in sorted(matrices.items()):
        for part in (f"{weight} {len(down)}".encode(), down.data, up.data):
            digest.update(part)
    return LoRAAdapter(name, path, digest.hexdigest(), matrices, adapts_vision)


def _strip_prefix(stored: str) -> str:
    return stored.removeprefix(_PREFIX)


def _check_options(peft: ConfigDict, mapper: WeightsMapper) -> None:
    given = peft.content
    if (kind := str(given.get("peft_type", "LORA"))).upper() != "LORA":
        raise StartupError(f"its peft_type is {kind}, but only LORA is supported")
    if parameters := given.get("target_parameters"):
        raise StartupError(
            f"it adapts experts or routers (target_parameters={parameters}), which is not supported: {_HINT}"
        )
    found = [key for key in _UNSUPPORTED_OPTIONS if given.get(key)]
    saved = given.get("modules_to_save") or []
    if not isinstance(saved, list) or not all(mapper.is_vision(f"{module}.") for module in saved):
        found.append("modules_to_save")
    if given.get("bias", "none") != "none":
        found.append("bias")
    if str(given.get("init_lora_weights")).lower().startswith(_INITS_THAT_MODIFY_BASE):
        found.append("init_lora_weights")
    if found:
        raise StartupError(f"{found[0]}={given[found[0]]} is not supported: {_HINT}")


def _check_base_copy(name: str, copy: Tensor, base: WeightSource, original: str, config: ModelConfig) -> None:
    """PEFT would replace the model's matrix with the copy. Here it is kept, so the two may differ only by rounding."""
    shape = copy.data.shape
    if len(shape) != 2 or shape[0] > config.vocab_size or shape[1] != config.hidden_size:
        raise StartupError(f"{name} has the shape {list(shape)}, which does not fit the model's vocabulary: {_HINT}")
    quant_format = base.quant_format(original)
    whole = None if quant_format else base.read(original, (config.vocab_size, config.hidden_size))
    tolerance = 0.25 if quant_format else 0.01
    for start in range(0, shape[0], _COMPARE_CHUNK_ROWS):
        rows = slice(start, min(start + _COMPARE_CHUNK_ROWS, shape[0]))
        own = (Tensor(whole.data[rows], whole.dtype) if whole else base.read_quantized(original, rows)).to_float32()
        lengths, errors = (
            np.linalg.norm(each, axis=1) for each in (own, own - Tensor(copy.data[rows], copy.dtype).to_float32())
        )
        if not (errors <= tolerance * np.maximum(lengths, lengths.mean())).all():
            raise StartupError(
                f"its {name} differs from the model's own: check that it was trained for this model, or {_HINT}"
            )


def _read_matrices(
    shards: SafetensorsWeights,
    names: list[str],
    peft: ConfigDict,
    config: ModelConfig,
    lora_targets: Mapping[str, Shape],
    max_rank: int,
) -> dict[str, LoRAWeights]:
    modules: dict[str, dict[str, str]] = {}
    shapes, matrices = shards.shapes, {}
    for stored in names:
        if not (match := _TENSOR.fullmatch(_strip_prefix(stored))) or len(shapes[stored]) != 2:
            raise StartupError(f"it holds {stored}, but only projections can be adapted: {_HINT}")
        modules.setdefault(match[1], {})[match[2]] = stored
    for module, pair in modules.items():
        rank = shapes[pair["A"]][0] if len(pair) == 2 else 0
        if not rank or rank != shapes[pair["B"]][1]:
            raise StartupError(f"lora_A and lora_B of {module} do not match: save the adapter again")
        if rank > max_rank:
            raise StartupError(f"its rank is {rank}, but --max-lora-rank is {max_rank}: raise that")
        down, up = (shards.read(pair[half], shapes[pair[half]]).to_float32() for half in "AB")
        up *= _alpha(peft, module) / (math.sqrt(rank) if peft.get_bool("use_rslora") else rank)
        if not all((np.abs(half) <= _MAX_WEIGHT).all() for half in (down, up)):
            raise StartupError(
                f"{module} has weights that are NaN or huge: its training diverged, so use an earlier checkpoint"
            )
        for weight, rows in _target_rows(module, (len(up), down.shape[1]), config).items():
            matrix = (
                EMBEDDING if weight == LM_HEAD and config.tie_word_embeddings else weight
            )  # where it is used as the head
            if weight == EMBEDDING or lora_targets.get(matrix) != (len(up[rows]), down.shape[1]):
                raise StartupError(
                    f"the model has no projection {module} of the shape {[len(up), down.shape[1]]} that can be adapted "
                    f"(embeddings and experts cannot): check that it was trained for this model, or {_HINT}"
                )
            matrices[matrix] = LoRAWeights(down, up[rows])
    if not matrices:
        raise StartupError("it adapts nothing in the language model: check its target_modules, and save it again")
    return matrices


def _target_rows(module: str, shape: tuple[int, int], config: ModelConfig) -> dict[str, Sequence[int]]:
    """The model's matrices that a checkpoint's projection [outputs, inputs] holds, and their rows in it."""
    mapper, stored = families()[config.family].weights_mapper(config), f"{module}.weight"
    transposed = mapper.is_transposed(stored)
    views = dict(mapper.map(stored, shape[::-1] if transposed else shape, config))
    if any(view.transposed != transposed for view in views.values()):
        raise StartupError(f"it adapts {module}, which is folded into attention and cannot be adapted: {_HINT}")
    return {name: view.rows or range(view.shape[0]) for name, view in views.items()}


def _alpha(peft: ConfigDict, module: str) -> float:
    patterns = peft.section("alpha_pattern")
    try:
        own = next((pattern for pattern in patterns.content if re.fullmatch(rf"(.*\.)?({pattern})", module)), None)
    except (re.error, OverflowError, RecursionError) as error:
        raise StartupError(f"a key of alpha_pattern is not a regular expression ({error})") from None
    return peft.get_float("lora_alpha", 8) if own is None else patterns.get_float(own)
