"""Reads a model's config.json, and the sentence-transformers files and flags that say how it pools."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from octavo.config.settings import EngineSettings
from octavo.core.batch import PoolingType
from octavo.core.errors import StartupError
from octavo.loader.files import read_json, read_json_list, read_optional_json
from octavo.loader.quantized import read_quantization
from octavo.models import families, find_family
from octavo.models.config import ModelConfig, PoolingConfig
from octavo.models.config_dict import ConfigDict

MODULES_FILE = "modules.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
SENTENCE_BERT_FILE = "sentence_bert_config.json"
SENTENCE_TRANSFORMERS_FILE = "config_sentence_transformers.json"

_POOLING_MODES: dict[str, PoolingType] = {
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("cls", "cls_token"), "first"),
    "lasttoken": "last",
}
_POOLING_TYPES: dict[str, PoolingType] = {"MEAN": "mean", "CLS": "first", "LAST": "last"}


def read_config(
    folder: Path, overrides: dict[str, Any] | None = None, max_model_len: int | None = None, runner: str = "auto"
) -> ModelConfig:
    path = folder / "config.json"
    content, overrides = read_json(path), overrides or {}
    try:
        family = find_family(content | overrides)
        hf = family.normalize_config(content, overrides)
        if family.reads_generation_config:
            hf |= {"generation_config": read_optional_json(folder / "generation_config.json")}
        pooling, quantization = _read_pooling(folder, hf, family.is_encoder, runner), read_quantization(folder, hf)
        config = replace(family.parse(hf, max_model_len), family=family.model_type, quantization=quantization)
        if family.make_encoder and not pooling:
            config = replace(config, encoder=family.make_encoder(config, hf, _read_processor(folder)))
    except StartupError as error:
        raise type(error)(f"{path}{' with --hf-overrides' if overrides else ''}: {error}") from None
    if pooling is None:
        return config
    context = min(config.context, max_model_len or pooling.context or config.context)
    return replace(config, pooling=pooling, context=context, tie_word_embeddings=False)


def _read_processor(folder: Path) -> ConfigDict:
    """Transformers 5 nests in the first file what Transformers 4 keeps in the second."""
    nested, flat = (_read_optional(folder / name) for name in PROCESSOR_FILES)
    return (
        flat | nested.content | nested.section("image_processor").content | nested.section("feature_extractor").content
    )


def _read_pooling(folder: Path, hf: ConfigDict, is_encoder: bool, runner: str) -> PoolingConfig | None:
    """None if the model generates text."""
    names = hf.content.get("architectures")
    architecture = str(names[0]) if isinstance(names, list) and names else ""
    has_modules = (folder / MODULES_FILE).exists()
    headless = is_encoder or (architecture.endswith("Model") and "LMHead" not in architecture)
    if runner == "generate" and headless:
        raise StartupError(f"--runner generate needs an LM head, but {architecture} has none: remove the flag")
    if not (headless or runner == "pooling" or (has_modules and runner != "generate")):
        return None
    if architecture.endswith("ForSequenceClassification"):
        return _read_reranker(folder, hf)
    if not has_modules:
        return PoolingConfig("first" if is_encoder else "last")
    pooling_type, normalize = _read_modules(folder)
    if is_encoder and pooling_type == "last":
        raise StartupError("last-token pooling is not supported for encoders: choose a model with mean or CLS pooling")
    lower_case = _read_optional(folder / SENTENCE_BERT_FILE).get_bool("do_lower_case")
    return PoolingConfig(pooling_type, normalize, lower_case=lower_case, context=_max_seq_length(folder))


def _read_optional(path: Path) -> ConfigDict:
    return ConfigDict(read_optional_json(path))


def _max_seq_length(folder: Path) -> int | None:
    """Recent releases of sentence-transformers store it only in the tokenizer's config, where 1e30 means no limit."""
    if "max_seq_length" in (given := _read_optional(folder / SENTENCE_BERT_FILE)).content:
        return given.get_int("max_seq_length")
    length = _read_optional(folder / "tokenizer_config.json").content.get("model_max_length")
    return length if type(length) is int and length > 0 else None


def _read_reranker(folder: Path, hf: ConfigDict) -> PoolingConfig:
    if (labels := len(hf.section("id2label").content) or hf.get_int("num_labels", 2)) != 1:
        raise StartupError(f"it is a classifier with {labels} labels, but only rerankers (one label) are supported")
    # sentence-transformers has stored the activation in three places. The newest wins.
    function = hf.content.get("sbert_ce_default_activation_function", "Sigmoid")
    for section in (hf.section("sentence_transformers"), _read_optional(folder / SENTENCE_TRANSFORMERS_FILE)):
        function = section.content.get("activation_fn", function)
    function = str(function).rpartition(".")[2]
    if function not in ("Sigmoid", "Identity"):
        raise StartupError(f"its score activation is {function}, but only Sigmoid and Identity are supported")
    return PoolingConfig(
        "first", normalize=False, reranks=True, sigmoid=function == "Sigmoid", context=_max_seq_length(folder)
    )


def _read_modules(folder: Path) -> tuple[PoolingType, bool]:
    """The pooling type in modules.json, and whether the result is normalized."""
    modules = read_json_list(folder / MODULES_FILE)
    types = [str(module.get("type")).rpartition(".")[2] if isinstance(module, dict) else "?" for module in modules]
    if types not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise StartupError(
            f"{MODULES_FILE} lists {', '.join(types)}, but only Transformer, Pooling and Normalize are supported"
        )
    given = read_json(folder / Path(str(modules[1].get("path"))).name / "config.json")
    enabled = [key.removeprefix("pooling_mode_") for key, on in given.items() if key.startswith("pooling_mode_") and on]
    modes = [str(given["pooling_mode"])] if "pooling_mode" in given else enabled
    if len(modes) != 1 or modes[0] not in _POOLING_MODES:
        raise StartupError(
            f"it pools by {' and '.join(modes) or 'nothing'}, but only mean, cls and lasttoken are supported"
        )
    return _POOLING_MODES[modes[0]], types[-1] == "Normalize"


@dataclass(frozen=True, slots=True)
class PoolerConfig:
    """The supported keys of vLLM's --pooler-config. None keeps the value from the model's files."""

    task: Literal["embed", "classify", "score"] | None = None  # ignored: the task follows from the model
    pooling_type: Literal["MEAN", "CLS", "LAST"] | None = None
    seq_pooling_type: Literal["MEAN", "CLS", "LAST"] | None = None  # the newer name of pooling_type
    use_activation: bool | None = None
    normalize: bool | None = None  # the older name of use_activation, for embeddings
    activation: bool | None = None  # the same, for scores
    dimensions: int | None = None
    enable_chunked_processing: bool = False
    max_embed_len: int | None = None


def read_pooler_config(settings: EngineSettings) -> PoolerConfig:
    given = {key: value for key, value in (settings.pooler_config or {}).items() if value is not None}
    if not given:
        return PoolerConfig()
    import msgspec  # imported late, so that the GPU check runs on a machine that has only torch

    keys = [field.name for field in fields(PoolerConfig)]
    try:
        pooler = msgspec.convert(given, PoolerConfig)
        problems = [f"unknown field `{key}`" for key in given if key not in keys]
        problems += [f"`{key}` must be at least 1" for key in ("dimensions", "max_embed_len") if given.get(key, 1) < 1]
    except msgspec.ValidationError as error:
        problems = [str(error)]
    if problems:
        raise StartupError(f"--pooler-config is not valid ({problems[0]}): it takes {', '.join(keys)}")
    if pooler.pooling_type and pooler.seq_pooling_type:
        raise StartupError("--pooler-config has both pooling_type and seq_pooling_type: give one")
    return pooler


def apply_pooler_config(config: ModelConfig, pooler: PoolerConfig) -> ModelConfig:
    if (pooling := config.pooling) is None:
        return config
    name = pooler.pooling_type or pooler.seq_pooling_type
    pooling_type, is_encoder = _POOLING_TYPES[name] if name else pooling.type, families()[config.family].is_encoder
    if pooling_type != pooling.type and (pooling.reranks or (is_encoder and pooling_type == "last")):
        raise StartupError(f"--pooler-config asks for {name} pooling, which this model does not support: remove it")
    if (pooler.dimensions or 0) > config.hidden_size:
        raise StartupError(
            f"--pooler-config asks for {pooler.dimensions} dimensions: give at most the model's {config.hidden_size}"
        )

    def use_activation(older_key: bool | None, default: bool) -> bool:
        return next(each for each in (pooler.use_activation, older_key, default) if each is not None)

    if pooling.reranks:
        return replace(config, pooling=replace(pooling, sigmoid=use_activation(pooler.activation, pooling.sigmoid)))
    pooling = replace(
        pooling,
        type=pooling_type,
        normalize=use_activation(pooler.normalize, pooling.normalize),
        dimensions=pooler.dimensions,
        chunked=pooler.enable_chunked_processing,
        max_embed_len=pooler.max_embed_len,
    )
    return replace(config, pooling=pooling)
