"""Reads a model's config.json, and the settings of its image or audio processor."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from octavo.core.errors import StartupError
from octavo.loader.files import read_json, read_optional_json
from octavo.loader.pooling import read_pooling
from octavo.loader.quantized import read_quantization
from octavo.models import find_family
from octavo.models.config import ModelConfig
from octavo.models.config_dict import ConfigDict
from octavo.models.draft_heads import is_eagle3
from octavo.models.encoder import ProcessorConfig
from octavo.models.family import Family

logger = logging.getLogger(__name__)

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def read_config(
    folder: Path,
    overrides: dict[str, Any] | None = None,
    max_model_len: int | None = None,
    runner: str = "auto",
    processor_kwargs: dict[str, Any] | None = None,
) -> ModelConfig:
    path = folder / "config.json"
    content, overrides = read_json(path), overrides or {}
    if is_eagle3(content):
        raise StartupError(
            f"{folder} is an EAGLE-3 head, which only drafts for another model: serve that model, and name the head in "
            """--speculative-config '{"method": "eagle3", "model": "HEAD"}'"""
        )
    try:
        family = find_family(content | overrides)
        hf = family.normalize_config(content, overrides)
        if family.reads_generation_config:
            hf |= {"generation_config": read_optional_json(folder / "generation_config.json")}
        quantization = read_quantization(folder, hf)
        config = replace(family.parse(hf, max_model_len), family=family.model_type, quantization=quantization)
        pooling = read_pooling(folder, hf, config, runner)
        if not pooling:
            config = _with_encoder(config, family, hf, folder)
    except StartupError as error:
        raise type(error)(f"{path}{' with --hf-overrides' if overrides else ''}: {error}") from None
    if pooling is None:
        return _with_processor_kwargs(config, family, hf, folder, processor_kwargs) if processor_kwargs else config
    context = min(config.context, max_model_len or pooling.context or config.context)
    tied = config.tie_word_embeddings and bool(pooling.answer_tokens)  # no other pooling model has an LM head
    return replace(config, pooling=pooling, context=context, tie_word_embeddings=tied)


def _with_encoder(config: ModelConfig, family: Family, hf: ConfigDict, folder: Path) -> ModelConfig:
    """A model whose vision tower cannot be used still serves text."""
    is_optional = family.make_encoder and family.weights_mapper(config).vision
    if not family.make_encoder or (is_optional and "vision_config" not in hf.content):
        return config
    try:
        processor = _read_processor(folder)
        if is_optional and not processor:
            raise StartupError(f"it has no {PROCESSOR_FILES[1]}: add the file, or fetch it with `octavo pull`")
        return _make_encoder(config, family, hf, ProcessorConfig(processor, {}))
    except StartupError as error:
        if not is_optional:
            raise
        return replace(config, text_only_reason=str(error))


def _with_processor_kwargs(
    config: ModelConfig, family: Family, hf: ConfigDict, folder: Path, given: dict[str, Any]
) -> ModelConfig:
    options = config.encoder.options if config.encoder else ()
    if ignored := [key for key in given if key not in options]:
        takes = ", ".join(options) or "no images"
        logger.warning(
            "--mm-processor-kwargs: %s has no effect on this model, which takes %s", ", ".join(ignored), takes
        )
    if not (family.make_encoder and config.encoder):
        return config
    try:
        processor = ProcessorConfig(_read_processor(folder), {key: given[key] for key in options if key in given})
        return _make_encoder(config, family, hf, processor)
    except StartupError as error:
        raise StartupError(f"--mm-processor-kwargs: {error}") from None


def _make_encoder(config: ModelConfig, family: Family, hf: ConfigDict, processor: ProcessorConfig) -> ModelConfig:
    assert family.make_encoder
    settings = repr((hf.content.get("vision_config"), processor.content))
    return replace(config, encoder=family.make_encoder(config, hf, processor), encoder_settings=settings)


def _read_processor(folder: Path) -> dict[str, Any]:
    """Transformers 5 nests in the first file what Transformers 4 keeps in the second."""
    nested, flat = (ConfigDict(read_optional_json(folder / name)) for name in PROCESSOR_FILES)
    return flat.content | nested.section("feature_extractor").content | nested.section("image_processor").content
