"""Loads a model into an executor and an `InputProcessor`, and checks or describes one without loading its weights."""

import logging
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from octavo.backends.capacity import MemoryRequirements, batch_limits
from octavo.config.settings import EngineSettings
from octavo.config.speculative import parse_speculative_config
from octavo.core.errors import (
    DrafterMismatchError,
    InvalidRequestError,
    StartupError,
    UnsupportedArchitectureError,
    raise_startup_errors,
)
from octavo.core.executor import Capacity, Executor
from octavo.core.lora import LoRAAdapter
from octavo.distributed import open_executor
from octavo.distributed.devices import choose_device
from octavo.distributed.loading import find_incompatibilities
from octavo.distributed.placement import apply_cpu_env
from octavo.engine.input_processor import InputProcessor
from octavo.engine.lora import LoRARegistry
from octavo.engine.output_constraints import read_structured_config
from octavo.engine.pooling import Pooler
from octavo.engine.pooling_head import load_head
from octavo.engine.sampling_params import GenerationDefaults, generation_defaults
from octavo.engine.transcription import Transcriber
from octavo.kv.tiers import check_kv_cache_dir
from octavo.loader import Checkpoint, open_checkpoint
from octavo.loader.checkpoint import check_architecture, tokenizer_folder
from octavo.loader.files import read_json
from octavo.loader.hub import gguf_name, resolve_adapter
from octavo.loader.lora import read_adapter
from octavo.loader.pooling import read_pooler_config
from octavo.loader.speculation import is_downloaded
from octavo.media.audio import require_pyav
from octavo.models import build_program
from octavo.models.config import ModelConfig
from octavo.models.encoder import ImageEncoder
from octavo.models.whisper import WhisperConfig
from octavo.text.chat_template import compile_template, load_chat_template, load_model_template
from octavo.text.template_profile import chat_options
from octavo.text.tokenizer import Tokenizer, find_tokenizer_file

logger = logging.getLogger(__name__)


def _check_local_media_path(settings: EngineSettings) -> None:
    if (path := settings.allowed_local_media_path) and not Path(path).is_dir():
        raise StartupError(f"--allowed-local-media-path must be a folder, but {path} is not one: check the path")


# Each parses settings that do not depend on the model, and raises StartupError if they are invalid.
_SETTINGS_CHECKS: tuple[Callable[[EngineSettings], object], ...] = (
    parse_speculative_config,
    lambda settings: chat_options(replace(settings, tool_call_parser=None)),  # once per parser, to report both
    lambda settings: chat_options(replace(settings, reasoning_parser=None)),
    read_structured_config,
    read_pooler_config,
    check_kv_cache_dir,
    _check_local_media_path,
    lambda settings: settings.chat_template and load_chat_template(settings.chat_template),
)


class ModelAssets(NamedTuple):
    """Everything of a model except its weights."""

    checkpoint: Checkpoint
    tokenizer: Tokenizer
    template: str | None
    defaults: GenerationDefaults
    adapters: LoRARegistry


def check_settings(settings: EngineSettings) -> list[str]:
    """The problems that can be found without reading the model."""
    problems = []
    for check in _SETTINGS_CHECKS:
        try:
            check(settings)
        except StartupError as error:
            problems.append(str(error))
    return problems


def open_model(settings: EngineSettings) -> Checkpoint:
    """Checks the settings first, so that a mistake is reported before the weights are downloaded."""
    if problems := check_settings(settings):
        check_architecture(settings)
        raise_startup_errors(problems)
    return open_checkpoint(settings)


def load_model(settings: EngineSettings, checkpoint: Checkpoint | None = None) -> tuple[InputProcessor, Executor]:
    """`checkpoint` is the result of `open_model`, if the caller has it already."""
    checkpoint = checkpoint or open_model(settings)
    template = load_chat_template(settings.chat_template) if settings.chat_template else None
    folder = tokenizer_folder(checkpoint, settings)
    find_tokenizer_file(folder)  # to fail before the weights are loaded
    if isinstance(checkpoint.config, WhisperConfig):
        require_pyav()
    defaults = load_defaults(checkpoint, settings)

    with ThreadPoolExecutor(1, "octavo-tokenizer") as pool:
        text = pool.submit(load_tokenizer_and_template, folder, template)
        executor = open_executor(checkpoint, settings)
        try:
            tokenizer, template = text.result()
            assets = ModelAssets(checkpoint, tokenizer, template, defaults, make_lora_registry(checkpoint, settings))
            input_processor = make_input_processor(assets, settings, executor.capacity)
        except BaseException:
            executor.close()
            raise
    config = checkpoint.config
    if config.pooling:
        logger.info("The model gives %s", config.pooling)
    elif input_processor.task == "transcribe":
        logger.info("The model turns speech into text, at /v1/audio/transcriptions")
    else:
        logger.info("Sampling defaults: %s", defaults)
        if template:
            logger.info("Parsers: %s", input_processor.prompts.profile())
    return input_processor, executor


def make_input_processor(assets: ModelAssets, settings: EngineSettings, capacity: Capacity) -> InputProcessor:
    checkpoint, tokenizer, template, defaults, adapters = assets
    config = checkpoint.config
    sizes = {"vocabulary": config.vocab_size, "context": capacity.context}
    pooler = None
    if pooling := config.pooling:
        head = load_head(build_program(config).head, checkpoint.weights, tokenizer, pooling.answer_tokens)
        pooler = Pooler(pooling, tokenizer, head, width=pooling.width(config.hidden_size), **sizes)
    images = None
    if isinstance(config.encoder, ImageEncoder):
        from octavo.media.image_loader import ImageLoader  # with Pillow and aiohttp, which a text model does not need

        images = ImageLoader(config.encoder, settings)
    return InputProcessor(
        tokenizer,
        template,
        defaults,
        settings,
        adapters=adapters,
        pooler=pooler,
        transcriber=_make_transcriber(checkpoint, tokenizer),
        recurrent=capacity.states > 0,
        images=images,
        **sizes,
    )


def _make_transcriber(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Transcriber | None:
    config = checkpoint.config
    return Transcriber(config, checkpoint.generation_config, tokenizer) if isinstance(config, WhisperConfig) else None


def make_lora_registry(checkpoint: Checkpoint, settings: EngineSettings) -> LoRARegistry:
    if not settings.enable_lora:
        return LoRARegistry()
    config, base = checkpoint.config, checkpoint.weights if checkpoint.shapes else None
    shapes = {weight.name: weight.shape for weight in build_program(config).lora_targets}

    def read(name: str, path: str) -> LoRAAdapter:
        folder = resolve_adapter(path, download_dir=settings.download_dir, token=settings.hf_token)
        return replace(read_adapter(name, folder, config, shapes, settings.max_lora_rank, base), path=path)

    return LoRARegistry(read)


def load_defaults(checkpoint: Checkpoint, settings: EngineSettings) -> GenerationDefaults:
    model_file = {"eos_token_id": list(checkpoint.config.eos_token_ids)}
    model_file |= {key: value for key, value in checkpoint.generation_config.items() if value is not None}
    if settings.generation_config in ("auto", "vllm"):
        return generation_defaults(model_file, settings)
    if not (path := Path(settings.generation_config, "generation_config.json")).is_file():
        raise StartupError(f"--generation-config must be auto, vllm or a folder, but there is no {path}")
    chosen = {"eos_token_id": model_file["eos_token_id"]} | read_json(path)
    # The operator chose this file, so its max_new_tokens is a cap for all requests and not just a default.
    override = {"max_new_tokens": chosen.get("max_new_tokens")} | (settings.override_generation_config or {})
    return generation_defaults(chosen, replace(settings, generation_config="auto", override_generation_config=override))


def load_tokenizer_and_template(folder: Path, template: str | None) -> tuple[Tokenizer, str | None]:
    tokenizer = Tokenizer.from_folder(folder)
    template = template or load_model_template(folder, tokenizer.config)
    try:
        if template:
            compile_template(template)
    except InvalidRequestError as error:
        raise StartupError(f"{error}: fix it, or give another with --chat-template") from None
    return tokenizer, template


@dataclass(frozen=True, slots=True)
class ModelInfo:
    family: str  # Transformers' `model_type`
    parameters: int
    bytes: int  # the size of the weights once loaded
    context: int  # the context length as served
    device: str  # "cpu" or "cuda"
    precision: str  # such as "int8 weights, int8 activations, 16-bit KV"
    generates: bool  # False for a pooling model
    chat_template: str | None
    sampling_defaults: dict[str, Any]
    modified: float  # when its folder last changed, in Unix time
    config: ModelConfig


def model_info(
    checkpoint: Checkpoint, input_processor: InputProcessor, memory: MemoryRequirements, device: str, modified: float
) -> ModelInfo:
    config = checkpoint.config
    return ModelInfo(
        config.family,
        build_program(config).num_parameters,
        memory.weights,
        input_processor.context,
        device,
        memory.precision,
        config.pooling is None,
        input_processor.template,
        dict(input_processor.defaults.sampling),
        modified,
        config,
    )


@dataclass
class PreflightReport:
    settings: EngineSettings  # with the device chosen and environment variables applied
    facts: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    adapters: LoRARegistry | None = None  # empty; None if the model could not be read
    assets: ModelAssets | None = None  # None if there are problems

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Record a `StartupError` as a problem, and continue."""
        try:
            yield
        except UnsupportedArchitectureError as error:
            self.problems = [str(error)]  # fixing the other problems would not help
        except StartupError as error:
            self.problems.append(str(error))


def preflight(settings: EngineSettings, *, download: bool = False, optional: Collection[str] = ()) -> PreflightReport:
    """Make every startup check that needs no weights, and collect all problems.

    `optional` names settings shared by several models, which are relaxed if this model cannot satisfy them.
    """
    report, template = PreflightReport(settings, problems=check_settings(settings)), None
    with suppress(StartupError):  # already in `problems`
        template = load_chat_template(settings.chat_template) if settings.chat_template else None
    try:
        parse_speculative_config(settings)
    except StartupError:  # also in `problems`, and the model can be checked without it
        settings = replace(settings, speculative_config=None)
    with report.attempt():
        if choose_device(settings.device) == "cpu":
            report.settings = apply_cpu_env(replace(settings, device="cpu"))
        else:
            report.settings = replace(settings, device="cuda")
    with report.attempt():
        if not download and settings.load_format != "dummy" and not is_downloaded(settings):
            if gguf_name(settings.model):
                raise StartupError(f"a GGUF file can be checked only once it is here: `octavo pull {settings.model}`")
            report.facts.append("The weights are not downloaded yet, so they were not checked.")
            settings = replace(settings, load_format="dummy", kv_cache_dir=None)
        try:
            checkpoint = open_checkpoint(settings)
        except DrafterMismatchError:
            if "speculative_config" not in optional:
                raise
            report.facts.append("The drafter in --speculative-config does not suit it, so it is served without")
            settings, report.settings = (replace(each, speculative_config=None) for each in (settings, report.settings))
            checkpoint = open_checkpoint(settings)
        if changes := _relax_settings(report, checkpoint, optional):
            report.settings = replace(report.settings, **changes)
            checkpoint = open_checkpoint(replace(settings, **changes))
        _check_model(report, checkpoint, template)
    return report


def _relax_settings(report: PreflightReport, checkpoint: Checkpoint, names: Collection[str]) -> dict[str, Any]:
    settings, config, changes = report.settings, checkpoint.config, dict[str, Any]()
    if isinstance(config, WhisperConfig):  # as in `prepare_program`
        changes["max_model_len"] = config.context
    elif "max_model_len" in names and (settings.max_model_len or 0) > config.context:
        changes["max_model_len"] = config.context
        report.facts.append(
            f"Its context is shorter than --max-model-len, so it is served with {config.context} tokens"
        )
    if "enable_lora" in names and settings.enable_lora and (config.pooling or isinstance(config, WhisperConfig)):
        changes["enable_lora"] = False
        report.facts.append("It does not continue text, so --enable-lora does not apply to it")
    return changes


def _check_model(report: PreflightReport, checkpoint: Checkpoint, template: str | None) -> None:
    settings, config = report.settings, checkpoint.config
    stored = config.quantization.method if config.quantization else "not quantized"
    report.facts.append(
        f"Model: {config.family}, {len(config.layers)} layers, {stored}, a context of up to {config.context} tokens, "
        f"in {checkpoint.folder}"
    )
    if drafter := checkpoint.drafter:
        fact = f"Drafts come from {drafter.name} ({drafter.method})"
        if quantization := drafter.quantization_on(settings.device):
            fact += f", in {quantization}"
        report.facts.append(fact + ", if it fits" * drafter.optional)
    with report.attempt():
        report.problems += find_incompatibilities(build_program(config), checkpoint, settings)
        report.adapters = make_lora_registry(checkpoint, settings)
    with report.attempt():
        batch_limits(
            settings, config.context, sequences=1, rows=1, pooling=config.pooling.type if config.pooling else None
        )
    with report.attempt():
        defaults = load_defaults(checkpoint, settings)
        report.facts.append(f"The model gives {config.pooling}" if config.pooling else f"Sampling defaults: {defaults}")
    with report.attempt():
        tokenizer, template = load_tokenizer_and_template(tokenizer_folder(checkpoint, settings), template)
        _make_transcriber(checkpoint, tokenizer)
    if not report.problems and report.adapters:
        report.assets = ModelAssets(checkpoint, tokenizer, template, defaults, report.adapters)
