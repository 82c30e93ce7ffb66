"""Reads how a model pools: from its config.json, its sentence-transformers files and --pooler-config."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal

from octavo.config.settings import EngineSettings
from octavo.core.batch import PoolingType
from octavo.core.errors import StartupError
from octavo.loader.files import read_bytes, read_json, read_json_list, read_optional_json
from octavo.models.config import DenseModule, ModelConfig, PoolingConfig, PoolingTask
from octavo.models.config_dict import ConfigDict
from octavo.models.program import Activation

MODULES_FILE = "modules.json"
SENTENCE_BERT_FILE = "sentence_bert_config.json"
SENTENCE_TRANSFORMERS_FILE = "config_sentence_transformers.json"

_POOLING_MODES: dict[str, PoolingType] = {
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("cls", "cls_token"), "first"),
    "lasttoken": "last",
}
_POOLING_TYPES: dict[str, PoolingType] = {"MEAN": "mean", "CLS": "first", "LAST": "last"}
_DENSE_ACTIVATIONS: dict[str, Activation | None] = {"Identity": None, "Tanh": "tanh", "GELU": "gelu"}
_MAX_LABELS = 1 << 17


def read_pooling(folder: Path, hf: ConfigDict, config: ModelConfig, runner: str) -> PoolingConfig | None:
    """None if the model generates text."""
    names = hf.content.get("architectures")
    architecture = str(names[0]) if isinstance(names, list) and names else ""
    classifies = architecture.endswith("Classification")
    headless = config.bidirectional or classifies or (architecture.endswith("Model") and "LMHead" not in architecture)
    if runner == "generate":
        if headless:
            raise StartupError(f"--runner generate needs an LM head, but {architecture} has none: remove the flag")
        return None
    if config.family == "qwen3" and _is_qwen3_reranker(folder, hf):
        hf = hf if classifies else hf | {"classifier_from_token": ["no", "yes"]}
        pooling = _read_classifier(folder, hf, "last")
        return replace(pooling, qwen3_prompt=True, use_activation=True)
    if architecture.endswith("ForTokenClassification"):
        return _read_classifier(folder, hf, "all")
    if classifies and config.bidirectional:
        return _read_classifier(folder, hf, "mean" if _pools_mean(config, hf) else "first")
    if classifies:
        return _read_classifier(folder, hf, "last")
    if not (folder / MODULES_FILE).exists():
        return PoolingConfig("first" if config.bidirectional else "last") if headless or runner == "pooling" else None
    pooling = _read_modules(folder)
    if config.bidirectional and pooling.type == "last":
        raise StartupError("last-token pooling is not supported for encoders: choose a model with mean or CLS pooling")
    return pooling


def _pools_mean(config: ModelConfig, hf: ConfigDict) -> bool:
    return config.family == "modernbert" and hf.content.get("classifier_pooling") == "mean"


def _is_qwen3_reranker(folder: Path, hf: ConfigDict) -> bool:
    """Its config.json is a chat model's. It is known by vLLM's override, by its name, or by its chat template."""
    name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
    template = folder / "chat_template.jinja"
    has_prompt = template.is_file() and b"Judge whether the Document meets" in read_bytes(template)
    return hf.get_bool("is_original_qwen3_reranker", "qwen3-reranker" in name.lower() or has_prompt)


def _read_optional(path: Path) -> ConfigDict:
    return ConfigDict(read_optional_json(path))


def _max_seq_length(folder: Path) -> int | None:
    """Recent releases of sentence-transformers store it only in the tokenizer's config, where 1e30 means no limit."""
    if "max_seq_length" in (given := _read_optional(folder / SENTENCE_BERT_FILE)).content:
        return given.get_int("max_seq_length")
    length = _read_optional(folder / "tokenizer_config.json").content.get("model_max_length")
    return length if type(length) is int and length > 0 else None


def _class_name(path: object) -> str:
    return str(path).rpartition(".")[2]


def _read_classifier(folder: Path, hf: ConfigDict, pooling_type: PoolingType) -> PoolingConfig:
    tokens = tuple(hf.get_list("classifier_from_token", [])) if pooling_type == "last" else ()
    if tokens and (len(tokens) != 2 or not all(isinstance(token, str) for token in tokens)):
        raise StartupError('classifier_from_token must name two tokens, such as ["no", "yes"]')
    names = hf.section("id2label").content
    count = len(names) or hf.get_int("num_labels", 2, maximum=_MAX_LABELS)
    labels = tokens[1:] or tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    # sentence-transformers has stored the activation in three places. The newest wins.
    function = hf.content.get("sbert_ce_default_activation_function", "Sigmoid")
    for section in (hf.section("sentence_transformers"), _read_optional(folder / SENTENCE_TRANSFORMERS_FILE)):
        function = section.content.get("activation_fn", function)
    if (function := _class_name(function)) not in ("Sigmoid", "Identity"):
        raise StartupError(f"its score activation is {function}, but only Sigmoid and Identity are supported")
    return PoolingConfig(
        pooling_type,
        use_activation=function == "Sigmoid" or len(labels) > 1,
        context=_max_seq_length(folder),
        labels=labels,
        problem_type=hf.content.get("problem_type"),
        answer_tokens=tokens,
    )


def _read_modules(folder: Path) -> PoolingConfig:
    """The steps of a sentence-transformers model."""
    modules = read_json_list(folder / MODULES_FILE)
    types = [_class_name(module.get("type")) if isinstance(module, dict) else "?" for module in modules]
    normalize = types[-1:] == ["Normalize"]
    if types[:2] != ["Transformer", "Pooling"] or set(types[2 : len(types) - normalize]) - {"Dense"}:
        raise StartupError(
            f"{MODULES_FILE} lists {', '.join(types)}, but only Transformer, Pooling, Dense and Normalize are "
            "supported, in that order"
        )
    pooling, *dense = (folder / Path(str(module.get("path"))).name for module in modules[1 : len(types) - normalize])
    given = read_json(pooling / "config.json")
    enabled = [key.removeprefix("pooling_mode_") for key, on in given.items() if key.startswith("pooling_mode_") and on]
    modes = [str(given["pooling_mode"])] if "pooling_mode" in given else enabled
    if len(modes) != 1 or modes[0] not in _POOLING_MODES:
        raise StartupError(
            f"it pools by {' and '.join(modes) or 'nothing'}, but only mean, cls and lasttoken are supported"
        )
    prompts = _read_optional(folder / SENTENCE_TRANSFORMERS_FILE).section("prompts").content
    pools_prompt = given.get("include_prompt", True)  # leaving a prompt's tokens out of the mean is not supported
    return PoolingConfig(
        _POOLING_MODES[modes[0]],
        use_activation=normalize,
        lower_case=_read_optional(folder / SENTENCE_BERT_FILE).get_bool("do_lower_case"),
        context=_max_seq_length(folder),
        dense=tuple(map(_read_dense, dense)),
        prompts=tuple((name, str(text)) for name, text in prompts.items() if pools_prompt),
    )


def _read_dense(folder: Path) -> DenseModule:
    given = ConfigDict(read_json(folder / "config.json"))
    function = _class_name(given.content.get("activation_function", "Tanh"))
    if function not in _DENSE_ACTIVATIONS or given.get_bool("use_residual"):
        raise StartupError(
            f"{folder.name} is not supported: a Dense module must have no residual, and one of the activations "
            f"{', '.join(_DENSE_ACTIVATIONS)}"
        )
    width, bias = given.get_int("out_features"), given.get_bool("bias", True)
    return DenseModule(folder.name, width, bias, _DENSE_ACTIVATIONS[function])


@dataclass(frozen=True, slots=True)
class PoolerConfig:
    """The supported keys of vLLM's --pooler-config. None keeps the value from the model's files."""

    task: Literal[PoolingTask, "score"] | None = None  # follows from the model, except that token_embed can be chosen
    pooling_type: Literal["MEAN", "CLS", "LAST"] | None = None
    seq_pooling_type: Literal["MEAN", "CLS", "LAST"] | None = None  # the newer name of pooling_type
    tok_pooling_type: Literal["ALL"] | None = None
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
    pooling_type = _POOLING_TYPES[name] if name else pooling.type
    if pooling_type != pooling.type and (pooling.labels or (config.bidirectional and pooling_type == "last")):
        raise StartupError(f"--pooler-config asks for {name} pooling, which this model does not support: remove it")
    if pooler.task == "token_embed" and not pooling.labels:
        pooling_type = "all"
    elif pooler.task in ("token_embed", "token_classify") and pooler.task != pooling.task:
        raise StartupError(f"--pooler-config asks for {pooler.task}, but the model's task is {pooling.task}: remove it")
    if (pooler.dimensions or 0) > (width := pooling.width(config.hidden_size)) and not pooling.labels:
        raise StartupError(f"--pooler-config asks for {pooler.dimensions} dimensions: give at most the model's {width}")
    choices = pooler.use_activation, pooler.activation if pooling.labels else pooler.normalize, pooling.use_activation
    pooling = replace(
        pooling,
        type=pooling_type,
        use_activation=next(each for each in choices if each is not None),
        dimensions=pooler.dimensions,
        chunked=pooler.enable_chunked_processing,
        max_embed_len=pooler.max_embed_len,
    )
    return replace(config, pooling=pooling)
