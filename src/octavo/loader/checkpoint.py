"""Opens a model's files, and checks that they hold exactly the tensors that the model needs."""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from octavo.config.settings import EngineSettings
from octavo.config.values import env_is_true
from octavo.core.errors import StartupError, UnsupportedArchitectureError
from octavo.loader.config import read_config
from octavo.loader.drafter import DraftModel
from octavo.loader.files import read_optional_json
from octavo.loader.hub import gguf_name, needs_download, resolve_gguf, resolve_model
from octavo.loader.pooling import MODULES_FILE, apply_pooler_config, read_pooler_config
from octavo.loader.quantized import QuantizedSafetensors, matrix_of
from octavo.loader.safetensors import SafetensorsWeights, StoredTensor, VocabPadding, check_integrity
from octavo.loader.views import MappedWeights, StoredWeights
from octavo.loader.weights import MXFP4, DummyWeights, WeightSource
from octavo.models import build_program, families
from octavo.models.config import ModelConfig, QuantizationConfig
from octavo.models.encoder import ImageEncoder
from octavo.models.family import EMBEDDING, LM_HEAD, Shape
from octavo.models.program import MoE

logger = logging.getLogger(__name__)

_COMPARE_CHUNK_ROWS = 4096
# Tensors that can be all zeros in an intact checkpoint: pruned experts, the output projections of layers that were
# added after training, and RoBERTa's unused token type embedding. In Gemma's towers: bounds and a new projection.
_MAY_BE_ZERO = re.compile(
    r"\.(experts|gate|o_proj|down_proj|c_proj|output\.dense|token_type_embeddings)\.|bias$"
    r"|put_(min|max)$|mm_input_projection"
)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    config: ModelConfig
    generation_config: dict[str, Any]  # with config.json's `eos_token_id` if it names none itself
    weights: WeightSource
    shapes: Mapping[str, Shape] | None  # of the stored tensors; None with dummy weights
    check_files: Callable[[], None] = lambda: None
    drafter: DraftModel | None = None
    stored: StoredWeights | None = None  # all tensors in the files, which may include an MTP head

    def require(self, expected: Mapping[str, Shape]) -> None:
        """Raise `StartupError` unless the files hold exactly these tensors and pass the integrity check."""
        if self.shapes is None:
            return
        hint = "the weights and config.json do not match; download or export the model again"
        if missing := [name for name in expected if name not in self.shapes]:
            if missing == [LM_HEAD]:
                hint = 'if the embedding is also the LM head, set "tie_word_embeddings": true in config.json'
            raise StartupError(f"{self.name} lacks {_list_names(missing)}: {hint}")
        if extra := [name for name in self.shapes if name not in expected and not self._is_zero_bias(name)]:
            raise StartupError(f"{self.name} holds {_list_names(extra)}, which its config.json does not define: {hint}")
        for name, shape in expected.items():
            if self.shapes[name] != shape:
                raise StartupError(
                    f"{name} of {self.name} has the shape {list(self.shapes[name])}, but config.json implies "
                    f"{list(shape)}: {hint}"
                )
        self.check_files()

    def _is_zero_bias(self, name: str) -> bool:
        """Some GPTQ tools give every module a bias of zeros."""
        assert self.shapes is not None
        added = self.config.quantization and name.endswith(".bias")
        return bool(added and not self.weights.read(name, self.shapes[name]).to_float32().any())


def open_model_files(settings: EngineSettings) -> Checkpoint:
    """Find or download one model, and read its config and the headers of its weights."""
    dummy, gguf = settings.load_format == "dummy", None
    if _is_gguf(settings.model):
        if dummy:
            raise StartupError(
                "--load-format dummy is for models without weights, but this is a GGUF file: remove the flag"
            )
        from octavo.loader.gguf import open_gguf

        name = gguf_name(settings.model)
        path = str(resolve_gguf(name, **download_options(settings))) if name else settings.model
        folder, gguf = open_gguf(path, tokenizer=_has_own_tokenizer(settings))
    else:
        folder = resolve_model(settings.model, **download_options(settings))
    config = read_served_config(folder, settings)
    if gguf:
        config = replace(config, quantization=QuantizationConfig("gguf"))
        if families()[config.family].make_encoder and not config.pooling:
            logger.info(
                "%s is served without images, because a GGUF file holds only the language model", settings.model
            )
    generation = read_optional_json(folder / "generation_config.json")
    if generation.get("eos_token_id") is None and config.eos_token_ids:
        generation["eos_token_id"] = list(config.eos_token_ids)
    if dummy:
        _log_text_only(settings.model, config, 0)
        return Checkpoint(settings.model, folder, config, generation, _dummy_weights(config, settings.seed), None)
    stored = gguf or open_safetensors(folder, settings.model, config)
    weights = MappedWeights(stored, config)
    if problem := _vision_problem(config, weights):
        config = replace(config, encoder=None, text_only_reason=problem)
        weights = MappedWeights(stored, config)
    _log_text_only(settings.model, config, weights.skipped_vision)
    if config.tie_word_embeddings and not _tie_lm_head(weights):
        logger.warning("config.json ties %s to the embedding, but the stored ones differ: both are used", LM_HEAD)
        config = replace(config, tie_word_embeddings=False)
    check = partial(check_files, stored.tensors, weights, folder)
    return Checkpoint(settings.model, folder, config, generation, weights, weights.shapes, check, stored=stored)


def _vision_problem(config: ModelConfig, weights: MappedWeights) -> str | None:
    """Exports for text often keep `vision_config`, and quantizers may store the tower in their own way."""
    if not isinstance(config.encoder, ImageEncoder):
        return None
    stored = weights.shapes
    wrong = [name for name, shape in config.encoder.shapes.items() if stored.get(name) != shape]
    return f"it lacks {_list_names(wrong)} in the shape that config.json implies" if wrong else None


def _log_text_only(name: str, config: ModelConfig, skipped: int) -> None:
    if config.text_only_reason:
        logger.warning("%s is served without images, because %s", name, config.text_only_reason)
    elif skipped:
        logger.info("%s is served without images, so its %d vision tensors are skipped", name, skipped)


def _dummy_weights(config: ModelConfig, seed: int) -> DummyWeights:
    """With gpt-oss's `quantization_config`, the experts are MXFP4."""
    mxfp4: dict[str, Shape] = {}
    if config.quantization and config.quantization.method == "mxfp4":
        ops = (op for op in build_program(config).ops if isinstance(op, MoE))
        matrices = (weight for op in ops for weight in (*op.gates, *op.ups, *op.downs))
        mxfp4 = {weight.name: weight.shape for weight in matrices if MXFP4.has_kernel(weight.shape[1])}
    spread_tokens = any(layer.moe for layer in config.layers) and not config.tie_word_embeddings
    return DummyWeights(config.dtype, seed, mxfp4, spread_tokens)


def check_files(tensors: Mapping[str, StoredTensor], weights: MappedWeights, folder: Path) -> None:
    name_of = {view.stored_name: name for name, view in weights.views.items()}
    used = {stored: name_of[matrix_of(stored)] for stored in tensors if matrix_of(stored) in name_of}
    nonzero = {key for key, name in used.items() if not (_MAY_BE_ZERO.search(name) or weights.views[name].add_one)}
    vocab_matrices = {stored for stored in used if name_of.get(stored) in (EMBEDDING, LM_HEAD)}
    padding = VocabPadding(vocab_matrices, partial(_count_base_tokens, folder))
    check_integrity({stored: tensors[stored] for stored in used}, nonzero, padding)


def _count_base_tokens(folder: Path) -> int:
    """The vocabulary size without added tokens, which may be untrained. It is 0 if the tokenizer is elsewhere."""
    try:
        tokenizer = read_optional_json(folder / "tokenizer.json")
        size = len(tokenizer["model"]["vocab"])
        return size - sum(token["id"] < size for token in tokenizer["added_tokens"])
    except (StartupError, LookupError, TypeError):
        return 0


def check_architecture(settings: EngineSettings) -> None:
    """Raise `UnsupportedArchitectureError` if that applies, and ignore other problems. No weights are downloaded.

    It runs before flags are rejected, because fixing the flags of an unsupported model would not help.
    """
    if _is_gguf(settings.model):
        return
    try:
        read_config(
            resolve_model(settings.model, **download_options(settings) | {"weights": False, "tokenizer": False}),
            settings.hf_overrides,
        )
    except UnsupportedArchitectureError:
        raise
    except StartupError:
        pass


def _is_gguf(model: str) -> bool:
    is_file = Path(model).suffix.lower() == ".gguf" and not os.path.isdir(os.path.expanduser(model))
    return is_file or gguf_name(model) is not None


def read_served_config(folder: Path, settings: EngineSettings) -> ModelConfig:
    config = read_config(
        folder, settings.hf_overrides, settings.max_model_len, settings.runner, settings.mm_processor_kwargs
    )
    if (isinstance(config.encoder, ImageEncoder) or config.text_only_reason) and not settings.max_images:
        config = replace(config, encoder=None, text_only_reason=None)
    pooler = read_pooler_config(settings)
    config = apply_pooler_config(config, pooler)
    # Transformers' AutoModel downloads a model without modules.json, and many encoders need mean pooling.
    is_explicit = pooler.pooling_type or pooler.seq_pooling_type or (folder / MODULES_FILE).exists()
    if (pooling := config.pooling) and pooling.type == "first" and not pooling.labels and not is_explicit:
        logger.warning(
            "%s has no %s to say how it pools, so it gives %s. If it is a sentence-transformers model, "
            "the copy is incomplete: fetch the rest with `hf download`",
            settings.model,
            MODULES_FILE,
            pooling,
        )
    requested = settings.max_model_len or 0
    if requested > config.context and not config.learned_positions and env_is_true("VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        logger.warning("VLLM_ALLOW_LONG_MAX_MODEL_LEN is set: expect poor output past %d tokens", config.context)
        return replace(config, context=requested)
    return config


def open_safetensors(folder: Path, model: str, config: ModelConfig) -> StoredWeights:
    quantization, modules = (
        config.quantization,
        [each.folder for each in config.pooling.dense] if config.pooling else [],
    )
    shards = SafetensorsWeights(folder, model, packed=quantization is not None, modules=modules)
    return QuantizedSafetensors(shards, quantization) if quantization else shards


def has_model_files(settings: EngineSettings) -> bool:
    if _is_gguf(settings.model) and not gguf_name(settings.model):
        return True
    return not needs_download(settings.model, **download_options(settings))


def tokenizer_folder(checkpoint: Checkpoint, settings: EngineSettings) -> Path:
    if _has_own_tokenizer(settings):
        return checkpoint.folder
    own = {"weights": False, "config": False, "tokenizer": True, "revision": settings.tokenizer_revision}
    return resolve_model(settings.tokenizer or settings.model, **download_options(settings) | own)


def _has_own_tokenizer(settings: EngineSettings) -> bool:
    same_revision = not settings.tokenizer_revision or _is_gguf(settings.model)  # a GGUF file has no revisions
    return settings.tokenizer in (None, settings.model) and same_revision


def download_options(settings: EngineSettings) -> dict[str, Any]:
    return {
        "weights": settings.load_format != "dummy",
        "tokenizer": _has_own_tokenizer(settings),
        "revision": settings.revision,
        "download_dir": settings.download_dir,
        "token": settings.hf_token,
        "overrides": settings.hf_overrides,
        "runner": settings.runner,
    }


def _tie_lm_head(weights: MappedWeights) -> bool:
    """Keep one matrix, under the embedding's name. Return False if the checkpoint holds two that differ."""
    shapes = weights.shapes
    if LM_HEAD not in shapes:
        return True
    if EMBEDDING in shapes and not _equal(weights, EMBEDDING, LM_HEAD):
        return False
    weights.views[EMBEDDING] = weights.views.pop(LM_HEAD)
    return True


def _equal(weights: MappedWeights, first: str, second: str) -> bool:
    shape = weights.views[first].shape
    if len(shape) != 2 or shape != weights.views[second].shape:
        return False
    chunks = (slice(row, row + _COMPARE_CHUNK_ROWS) for row in range(0, shape[0], _COMPARE_CHUNK_ROWS))
    pairs = ((weights.read_rows(first, rows), weights.read_rows(second, rows)) for rows in chunks)
    return all(a.dtype == b.dtype and np.array_equal(a.data, b.data) for a, b in pairs)


def _list_names(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more tensors"
