"""vLLM's flags and `LLM` keywords that are not settings of octavo: aliases, ignored flags and unsupported ones."""

import difflib
import logging
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from octavo.config.settings import EngineSettings, build_settings, flag_of
from octavo.config.speculative import OTHER_METHOD_KEYS
from octavo.config.values import env_is_true
from octavo.core.errors import StartupError, raise_startup_errors

logger = logging.getLogger(__name__)

_EMPTY = ("", "{}", "[]", "()", "none", "null")
_OFF = ("false", "0", "0.0")


@dataclass(frozen=True, slots=True)
class NoOpFlags:
    """Flags that do nothing in octavo for one `reason`. A value is accepted only if it would not change results."""

    types: dict[str, Any]  # by name
    reason: str
    accepted: tuple[str, ...] | None  # in lower case; None accepts any value
    warned: tuple[str, ...] = ()  # accepted with a warning, because results may differ slightly from vLLM's

    def accepts(self, value: Any) -> bool:
        return self.accepted is None or str(value).strip().lower() in (*self.accepted, *_EMPTY)


def _types(names: str) -> dict[str, Any]:
    """A name that ends in "?" is a boolean flag, and one that ends in "*" takes several values."""
    return {name.rstrip("?*"): {"?": bool, "*": tuple[str, ...]}.get(name[-1], object) for name in names.split()}


def _ignored(names: str, reason: str) -> NoOpFlags:
    return NoOpFlags(_types(names), reason, None)


def _only(values: str, names: str, reason: str) -> NoOpFlags:
    return NoOpFlags(_types(names), reason, tuple(values.split()))


def _unsupported(names: str, reason: str) -> NoOpFlags:
    return NoOpFlags(_types(names), reason, _OFF)


_DATA_PARALLEL = "a server starts replicas from --data-parallel-size alone, and routes between them itself"

NO_OP_GROUPS = (
    _ignored("trust_remote_code? code_revision", "octavo never runs code from a model's folder"),
    _ignored(
        "compilation_config optimization_level cudagraph_capture_sizes* cuda_graph_sizes* max_cudagraph_capture_size "
        "max_seq_len_to_capture attention_backend attention_config disable_cascade_attn? model_impl performance_mode "
        "kernel_config moe_backend linear_backend gdn_prefill_backend enable_flashinfer_autotune?",
        "kernels and CUDA graphs are chosen automatically",
    ),
    _ignored(
        "async_scheduling? num_scheduler_steps multi_step_stream_outputs? scheduler_delay_factor num_lookahead_slots "
        "max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold max_num_scheduled_tokens "
        "scheduler_reserve_full_isl?",
        "the scheduler sizes each step by --target-itl-ms and --max-num-batched-tokens",
    ),
    _ignored(
        "swap_space preemption_mode kv_offloading_backend",
        "evicted KV blocks are recomputed, unless --kv-offloading-size or --kv-cache-dir keeps them",
    ),
    _ignored(
        "use_v2_block_manager? prefix_caching_hash_algo disable_hybrid_kv_cache_manager? calculate_kv_scales?",
        "there is one KV cache manager, and it computes the scales of an 8-bit cache itself",
    ),
    _ignored("worker_use_ray?", "--distributed-executor-backend selects where workers run"),
    _ignored(
        "disable_custom_all_reduce? enable_expert_parallel? max_parallel_loading_workers all2all_backend enable_eplb? "
        "eplb_config expert_placement_strategy enable_ep_weight_filter? enable_dbo? dcp_comm_backend",
        "all ranks load at once, each holds a shard of every expert, and torch.distributed does the all-reduce",
    ),
    _ignored(
        "data_parallel_address data_parallel_rpc_port data_parallel_backend api_server_count "
        "disable_frontend_multiprocessing?",
        _DATA_PARALLEL,
    ),
    _ignored(
        "ignore_patterns* safetensors_load_strategy model_loader_extra_config use_tqdm_on_load?",
        "only the files that are needed are read",
    ),
    _ignored(
        "mm_processor_cache_gb disable_mm_preprocessor_cache? mm_encoder_tp_mode "
        "mm_processor_cache_type mm_shm_cache_max_object_size_mb media_io_kwargs video_pruning_rate skip_mm_profiling? "
        "mm_encoder_attn_backend disable_chunked_mm_input? interleave_mm_strings?",
        "images are cached and encoded in one way, and video is not supported",
    ),
    _ignored(
        "mamba_backend mamba_block_size mamba_cache_mode mamba_cache_dtype mamba_ssm_cache_dtype "
        "mamba_cache_philox_rounds enable_mamba_cache_stochastic_rounding?",
        "models with recurrent layers are not supported",
    ),
    _ignored("max_cpu_loras lora_dtype fully_sharded_loras?", "loaded adapters stay in memory, in a fixed layout"),
    _unsupported("lora_target_modules*", "an adapter is applied to every module that it has weights for"),
    _ignored(
        "disable_log_requests? enable_log_outputs? uvicorn_log_level disable_uvicorn_access_log? "
        "disable_access_log_for_endpoints log_config_file",
        "--log-level and --enable-log-requests control the log",
    ),
    _ignored("disable_fastapi_docs?", "the server has no /docs pages"),
    _ignored("enable_prompt_tokens_details?", "usage always includes cached tokens"),
    _ignored("enable_reasoning?", "reasoning is parsed whenever the chat template supports it"),
    _ignored("enable_server_load_tracking?", "/load is always on"),
    _only(
        "1", "decode_context_parallel_size", "only --tensor-parallel-size and --pipeline-parallel-size split a model"
    ),
    _only("1", "data_parallel_size data_parallel_size_local", _DATA_PARALLEL),
    _unsupported("data_parallel_rank data_parallel_start_rank", _DATA_PARALLEL),
    _only("", "device_ids", "choose the GPU with CUDA_VISIBLE_DEVICES"),
    NoOpFlags(
        _types("tokenizer_mode"),
        "prompts are built from the model's tokenizer.json and chat template, as in Transformers",
        ("auto", "hf", "slow", "mistral"),
        warned=("mistral",),
    ),
    _only("auto hf slow mistral", "config_format", "the model is read from its config.json"),
    _unsupported("hf_config_path", "the model's own config.json is used; change it with --hf-overrides"),
    _unsupported(
        "quantization_config kv_cache_dtype_skip_layers*", "--quantization and --kv-cache-dtype apply to all layers"
    ),
    _only("raw_logprobs", "logprobs_mode", "logprobs are the model's own, before penalties and temperature"),
    _unsupported("cpu_offload_gb", "weights are never offloaded; --quantization int4 makes them smaller"),
    _unsupported("skip_tokenizer_init?", "a tokenizer is required; --tokenizer selects one"),
    _unsupported("disable_sliding_window?", "sliding windows follow config.json; change it with --hf-overrides"),
    _unsupported(
        "middleware logits_processors* tool_parser_plugin reasoning_parser_plugin worker_cls worker_extension_cls "
        "scheduler_cls additional_config",
        "octavo loads no plug-ins",
    ),
    _unsupported("kv_transfer_config kv_events_config", "the KV cache is not shared between servers"),
    _unsupported("collect_detailed_traces", "--otlp-traces-endpoint sends one span for each request"),
    _ignored("kv_cache_metrics? kv_cache_metrics_sample", "the lifetimes of KV blocks are not measured"),
    _ignored("custom_histogram_buckets", "histograms keep vLLM's default buckets"),
    _unsupported("enable_ssl_refresh?", "certificates are read once, so restart to renew them"),
    _unsupported(
        "enable_sleep_mode? enable_prompt_embeds? enable_scale_out? enable_tokenizer_info_endpoint? "
        "tool_strict_level reasoning_config tool_server",
        "octavo does not have this feature",
    ),
)

NO_OP_FLAGS = {name: group for group in NO_OP_GROUPS for name in group.types}

# For each alias: the setting (after a dot, a key in its JSON) and the type of the value.
ALIASES: dict[str, tuple[str, type]] = {
    "device_memory_utilization": ("gpu_memory_utilization", float),
    "task": ("runner", str),
    "convert": ("runner", str),
    "override_pooler_config": ("pooler_config", dict),
    "rope_scaling": ("hf_overrides.rope_scaling", dict),
    "rope_theta": ("hf_overrides.rope_theta", float),
    "guided_decoding_backend": ("structured_outputs_config.backend", str),
    "guided_decoding_disable_any_whitespace": ("structured_outputs_config.disable_any_whitespace", bool),
    "spec_method": ("speculative_config.method", str),
    "spec_model": ("speculative_config.model", str),
    "spec_tokens": ("speculative_config.num_speculative_tokens", int),
    "speculative_model": ("speculative_config.model", str),
    "num_speculative_tokens": ("speculative_config.num_speculative_tokens", int),
    "ngram_prompt_lookup_min": ("speculative_config.prompt_lookup_min", int),
    "ngram_prompt_lookup_max": ("speculative_config.prompt_lookup_max", int),
}

SHORT_FLAGS = {
    "-q": "quantization",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-dcp": "decode_context_parallel_size",
    "-ep": "enable_expert_parallel",
    "-asc": "api_server_count",
    "-n": "nnodes",
    "-r": "node_rank",
    "-cc": "compilation_config",
    "-O": "optimization_level",
}

_RUNNER_BY_TASK = {
    **dict.fromkeys(("auto", "none")),
    "generate": "generate",
    **dict.fromkeys(("embed", "embedding", "score", "classify"), "pooling"),
}
# These are engine arguments in vLLM, and server settings here.
_SERVER_ONLY = ("disable_log_stats", "stream_interval", "enable_log_requests", "max_log_len", "shutdown_timeout")
_OTHER_METHODS = re.compile(r"eagle|medusa|mlp_speculator|dflash|dspark")


def engine_settings(**keywords: Any) -> EngineSettings:
    """Build the settings from the keywords of vLLM's `LLM`. As in vLLM, None selects the default."""
    for name in _SERVER_ONLY:
        if keywords.pop(name, None) is not None:
            logger.info("%s has no effect outside the server", name)
    provided = {name: value for name, value in keywords.items() if value is not None}
    if "model" not in provided:
        raise StartupError("no model was given: pass a Hugging Face name or a folder")
    if env_is_true("VLLM_BATCH_INVARIANT"):
        provided.setdefault("batch_invariant", True)
    problems: list[str] = []
    known = [field.name for field in fields(EngineSettings)]
    settings = build_settings(EngineSettings, translate_vllm_flags(provided, known, problems, spell=str), problems)
    raise_startup_errors(problems)
    return settings


def translate_vllm_flags(
    provided: Mapping[str, Any], known: Collection[str], problems: list[str], spell: Callable[[str], str] = flag_of
) -> dict[str, Any]:
    """Return the values of the `known` settings, with aliases resolved. Other names are logged or added to `problems`.

    `spell` formats a name for messages: as a flag, or as a keyword.
    """
    values = {name: value for name, value in provided.items() if name in known}
    for name, value in provided.items():
        if name in known:
            continue
        if name in ALIASES:
            target = ALIASES[name][0]
            if target == "runner":
                if (task := str(value).lower()) not in _RUNNER_BY_TASK:
                    problems.append(f"{spell(name)} must be one of {', '.join(_RUNNER_BY_TASK)}, not {value!r}")
                if (value := _RUNNER_BY_TASK.get(task)) and values.get("runner") == "auto":
                    del values["runner"]
            if value is not None and not _set_unless_conflicting(values, target, value):
                problems.append(f"{spell(name)} and {spell(target)} set the same thing: give one")
        elif (group := NO_OP_FLAGS.get(name)) is None:
            similar = difflib.get_close_matches(name, [*known, *ALIASES, *NO_OP_FLAGS], n=1, cutoff=0.75)
            remedy = f"did you mean {spell(similar[0])}?" if similar else "docs/flags.md lists the settings"
            problems.append(f"{spell(name)} is not a setting; {remedy}")
        elif group.accepts(value):
            level = logging.WARNING if str(value).lower() in group.warned else logging.INFO
            logger.log(level, "%s has no effect: %s", spell(name), group.reason)
        else:
            shown = spell(name) if value is True or isinstance(value, tuple) else f"{spell(name)}={value}"
            problems.append(f"{shown} is not supported ({group.reason}): leave it out")
    _translate_values(values)
    return values


def _set_unless_conflicting(values: dict[str, Any], path: str, value: Any) -> bool:
    """Set a setting, or a key in its JSON. Returns False if it already has a different value."""
    name, _, key = path.partition(".")
    if not key:
        return bool(values.setdefault(name, value) == value)
    content = values.get(name) or {}
    if not isinstance(content, dict):
        return False
    values[name] = {key: value} | content
    return bool(values[name][key] == value)


def _translate_values(values: dict[str, Any]) -> None:
    """Replace values that only vLLM has by their closest equivalent."""
    structured = values.get("structured_outputs_config")
    if isinstance(structured, dict) and "reasoning_parser" in structured:
        values["structured_outputs_config"] = rest = dict(structured)
        values.setdefault("reasoning_parser", rest.pop("reasoning_parser") or None)
    if isinstance(values.get("quantization"), str):
        values["quantization"] = values["quantization"].lower()
        if values["quantization"].startswith("modelopt"):
            logger.info(
                "The quantization %s has no effect: the format is read from the checkpoint", values.pop("quantization")
            )
    if method := _other_method(values.get("speculative_config"), values.get("model")):
        logger.warning(
            "--speculative-config has no effect: %s is not supported, so the default drafts are used. This affects "
            "only speed, never the output",
            method,
        )
        del values["speculative_config"]
    if values.get("load_format") in ("hf", "mistral", "fastsafetensors", "instanttensor", "runai_streamer"):
        logger.info("The load format %s has no effect: safetensors files are read directly", values["load_format"])
        values["load_format"] = "auto"
    if isinstance(backend := values.get("distributed_executor_backend"), str):
        backend = backend.strip().lower()
        sizes = values.get("tensor_parallel_size", 1), values.get("pipeline_parallel_size", 1)
        single_rank = sizes == (1, 1) and backend in ("uni", "external_launcher")
        values["distributed_executor_backend"] = "mp" if single_rank or backend in ("", "none", "null") else backend


def _other_method(config: Any, target: Any) -> str | None:
    """Names a way of drafting that only vLLM has, such as Medusa. As in vLLM, a drafter's name can tell its method."""
    if not isinstance(config, dict):
        return None
    method, model = str(config.get("method") or "").lower(), str(config.get("model") or "")
    if _OTHER_METHODS.fullmatch(method):
        return f"the method {method}"
    if method.endswith("mtp") and model and target and model != str(target):
        return "an MTP head with files of its own"
    if not method and (guess := re.search(r"eagle(?!3)|medusa", model.lower())):
        return f'the method {guess[0]} (guessed from the drafter\'s name; if that is wrong, add "method")'
    return next((key for key in OTHER_METHOD_KEYS if config.get(key)), None)
