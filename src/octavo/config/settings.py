"""The engine's settings, and the helpers that declare and check every settings class.

Command-line flags and `LLM` keywords are derived from the fields of these classes.
"""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from numbers import Number
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from octavo.core.errors import StartupError

_Settings = TypeVar("_Settings")
_TYPE_NAMES = {
    int: "a whole number",
    float: "a finite number",
    bool: "True or False",
    str: "text",
    dict: "a JSON object",
}
_MAX_BLOCKS = 2**31 - 1  # block tables are int32
_MAX_PER_STEP = 2**24
_MAX_IMAGES = 999  # vLLM's default
_PATHS = (
    *("model", "tokenizer", "download_dir", "chat_template", "generation_config", "kv_cache_dir"),
    "allowed_local_media_path",
)

DType = Literal["auto", "bfloat16", "float16", "half", "float32", "float"]
Quantization = Literal[
    "int8", "int4", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "fp8", "mxfp4", "gguf"
]
KVCacheDType = Literal[
    "auto", "bfloat16", "float16", "int8", "int8_per_token_head", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_per_token_head"
]


def setting(
    default: Any,
    help: str,
    *,
    size: bool = False,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    secret: bool = False,
    group: str | None = None,
) -> Any:
    """Declare a field with its help text.

    A `size` accepts suffixes such as 32k and 2G on the command line. A `secret` is never printed. A `group` is the
    heading in --help for this field and those that follow it.
    """
    metadata = {"help": help, "size": size, "minimum": minimum, "maximum": maximum, "group": group}
    return field(default=default, repr=not secret, metadata=metadata)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def without_none(hint: Any) -> Any:
    """Return `X` for `X | None`, and any other annotation unchanged."""
    if get_origin(hint) in (Union, UnionType):
        (hint,) = (option for option in get_args(hint) if option is not NoneType)
    return hint


def validate(settings: Any) -> None:
    """Check each field of a settings dataclass against its annotation and its range, and convert it to that type."""
    import msgspec  # not needed for --help

    hints = get_type_hints(type(settings))
    for declared in fields(settings):
        value, hint = getattr(settings, declared.name), hints[declared.name]
        if isinstance(value, Number) and hasattr(value, "item"):  # a numpy scalar
            value = value.item()
        name = f"{flag_of(declared.name)} ({declared.name})" if "_" in declared.name else flag_of(declared.name)
        try:
            converted = msgspec.convert(value, hint)
            if isinstance(converted, float) and not math.isfinite(converted):
                raise ValueError
        except (msgspec.ValidationError, ValueError):
            actual = f", not {value!r}" if declared.repr else ""
            raise StartupError(f"{name} must be {_describe_type(without_none(hint))}{actual}") from None
        if type(converted) in (int, float):
            if converted < (minimum := declared.metadata.get("minimum", -math.inf)):
                raise StartupError(f"{name} must be at least {minimum}, not {value}")
            if converted > (maximum := declared.metadata.get("maximum", math.inf)):
                raise StartupError(f"{name} must be at most {maximum}, not {value}")
        object.__setattr__(settings, declared.name, converted)


def _describe_type(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return "one of " + ", ".join(get_args(hint))
    return _TYPE_NAMES.get(get_origin(hint) or hint, "a list")


def build_settings(settings_class: type[_Settings], values: Mapping[str, Any], problems: list[str]) -> _Settings:
    """Build a class's settings from `values`. An invalid value is left out, and added to `problems`."""
    declared = fields(settings_class)  # type: ignore[arg-type]
    provided = {each.name: values[each.name] for each in declared if each.name in values}
    try:
        return settings_class(**provided)
    except StartupError:
        valid = {each.name: provided[each.name] for each in declared if each.default is MISSING}
    # Add the values one at a time, to find every problem and not just the first.
    settings = settings_class(**valid)
    for name, value in provided.items():
        try:
            settings = settings_class(**valid | {name: value})
            valid[name] = value
        except StartupError as error:
            problems.append(str(error))
    return settings


PULLED_MODELS = "(every pulled model)"  # the `model` of a server that was given none


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """A value of None is chosen to suit the model and the device."""

    model: str = field(metadata={"help": "a Hugging Face name, a folder or a GGUF file", "group": "model"})
    revision: str | None = setting(None, "a branch, tag or commit of a Hugging Face model (default: main)")
    tokenizer: str | None = setting(None, "Hugging Face name or folder of a tokenizer to use instead of the model's")
    tokenizer_revision: str | None = setting(None, "a branch, tag or commit of the tokenizer")
    download_dir: str | None = setting(None, "the folder for downloads (default: the Hugging Face cache)")
    hf_token: str | None = setting(None, "a token for private and gated models (default: $HF_TOKEN)", secret=True)
    hf_overrides: dict[str, Any] | None = setting(None, "JSON merged over the model's config.json")
    runner: Literal["auto", "generate", "pooling"] = setting(
        "auto", "pooling serves embeddings, even from a generative model"
    )
    pooler_config: dict[str, Any] | None = setting(
        None, "pooling options as in vLLM, such as enable_chunked_processing"
    )
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = setting(
        "auto", "the checkpoint's format; dummy uses random weights"
    )
    weight_cache_size: int = setting(
        64 << 30, "disk limit for packed weights; the least recently used are removed first", size=True, minimum=0
    )
    seed: int = setting(0, "random seed for requests that do not set their own", minimum=0, maximum=2**64 - 1)

    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "the device to run on; auto uses a GPU if one is available", group="device"
    )
    dtype: DType = setting(
        "auto",
        "the weights' type; auto is 8-bit on CPU and the checkpoint's type on GPU, and other values do not quantize",
    )
    quantization: Quantization | None = setting(
        None,
        "int8, int4 and fp8 (which is int8 on CPU) quantize the weights as they load; "
        "the others only name the checkpoint's format",
    )
    threads: int | None = setting(
        None, "number of compute threads on CPU (default: what CPU affinity and cgroups allow)", minimum=1, maximum=1024
    )
    enforce_eager: bool = setting(False, "disable CUDA graphs")
    batch_invariant: bool = setting(False, "on GPU, make outputs independent of the batch, as they always are on CPU")

    tensor_parallel_size: int = setting(
        1,
        "number of ranks to shard the model over, each on its own GPU or cores",
        minimum=1,
        maximum=256,
        group="ranks",
    )
    pipeline_parallel_size: int = setting(
        1,
        "on CPU, number of stages to divide the layers between, each on its own cores or host",
        minimum=1,
        maximum=256,
    )
    distributed_executor_backend: Literal["mp", "ray"] = setting(
        "mp", "run ranks and replicas as child processes, or on a Ray cluster"
    )
    nnodes: int = setting(
        1, "number of nodes that share the ranks equally, each started with the same flags", minimum=1, maximum=256
    )
    node_rank: int = setting(0, "this node's index; only node 0 serves requests", minimum=0)
    master_addr: str = setting("127.0.0.1", "with --nnodes, the address of node 0")
    master_port: int = setting(29501, "with --nnodes, the rendezvous port on node 0", minimum=0, maximum=65535)
    headless: bool = setting(False, "run without an API server, which a --node-rank above 0 implies")

    max_model_len: int | None = setting(
        None,
        "context length: the maximum tokens of prompt plus output (default: the most that fits)",
        size=True,
        minimum=1,
        group="memory",
    )
    block_size: int = setting(16, "tokens per KV cache block, a multiple of 16", minimum=16, maximum=4096)
    kv_cache_dtype: KVCacheDType = setting(
        "auto", "the KV cache's type; an 8-bit type holds about twice as many tokens"
    )
    kv_cache_memory_bytes: int | None = setting(None, "size of the KV cache", size=True, minimum=1)
    num_gpu_blocks_override: int | None = setting(
        None, "size of the KV cache in blocks, on any device", minimum=1, maximum=_MAX_BLOCKS
    )
    gpu_memory_utilization: float = setting(
        0.92, "fraction of the device's memory for the weights, workspace and KV cache", maximum=1
    )
    enable_prefix_caching: bool = setting(True, "reuse the KV cache of prompt prefixes across requests")
    kv_cache_dir: str | None = setting(
        None, "a folder that keeps the prefix cache across evictions and restarts; it holds what users wrote"
    )
    kv_cache_dir_size: int = setting(
        16 << 30, "disk limit for --kv-cache-dir; the least recently used is removed first", size=True, minimum=1
    )
    kv_offloading_size: float | None = setting(
        None, "on GPU, GiB of host memory that keep the prefix cache across evictions", minimum=0, maximum=2**20
    )

    max_num_seqs: int | None = setting(
        None, "maximum number of sequences in a step", minimum=1, maximum=_MAX_PER_STEP, group="scheduling"
    )
    scheduling_policy: Literal["fcfs", "priority"] = setting(
        "fcfs", "the order of waiting requests; with priority, a lower value goes first"
    )
    max_num_batched_tokens: int | None = setting(
        None, "maximum number of tokens in a step", size=True, minimum=1, maximum=_MAX_PER_STEP
    )
    enable_chunked_prefill: bool = setting(True, "split a long prefill over several steps")
    target_itl_ms: float | None = setting(
        None, "inter-token latency that prefill chunks are sized to keep (default: 35, or three decode steps if longer)"
    )
    speculation: bool = setting(
        True, "speculative decoding, with drafts from earlier text and the model's MTP head; it never changes an output"
    )
    speculative_config: dict[str, Any] | None = setting(
        None, "speculative decoding options as in vLLM, for draft_model, mtp, eagle3, ngram and suffix"
    )
    max_logprobs: int = setting(
        20, "maximum number of top logprobs that a request may ask for; -1 allows the whole vocabulary", minimum=-1
    )

    limit_mm_per_prompt: dict[str, Any] | None = setting(
        None, f'the most images in a request, as in {{"image": 4}} (default: {_MAX_IMAGES})', group="images"
    )
    mm_processor_kwargs: dict[str, Any] | None = setting(
        None, 'JSON merged over the image processor\'s config, as in {"max_pixels": 1000000}'
    )
    language_model_only: bool = setting(False, "serve only text, and do not load a model's vision encoder")
    allowed_local_media_path: str | None = setting(None, "a folder whose files requests may name in file: URLs")
    allowed_media_domains: tuple[str, ...] = setting(
        (), "the only hosts that images are downloaded from, public or not (default: every host with a public address)"
    )

    enable_lora: bool = setting(False, "serve LoRA adapters", group="adapters")
    max_loras: int = setting(
        4, "maximum number of different adapters in a step; requests for others wait", minimum=1, maximum=256
    )
    max_lora_rank: int = setting(16, "maximum rank of an adapter", minimum=1, maximum=512)

    chat_template: str | None = setting(
        None, "a Jinja file or an inline template to use instead of the model's", group="generation"
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None, "default chat template variables, which a request may override"
    )
    enable_auto_tool_choice: bool = setting(True, "let the model decide whether to call a tool")
    tool_call_parser: str | None = setting(None, "the format of tool calls (default: detected from the chat template)")
    reasoning_parser: str | None = setting(None, "the format of reasoning (default: detected from the chat template)")
    structured_outputs_config: dict[str, Any] | None = setting(
        None, "structured output options as in vLLM, such as disable_any_whitespace"
    )
    exclude_tools_when_tool_choice_none: bool = setting(False, "keep tools out of the prompt when tool_choice is none")
    chat_template_content_format: Literal["auto", "string", "openai"] = setting(
        "auto", "whether a template gets a message's content as a string or as parts"
    )
    response_role: str = setting("assistant", "the role of a chat response")
    parse_control_tokens: bool = setting(
        False, "treat special tokens written in chat messages as special tokens, as vLLM does"
    )
    generation_config: str = setting(
        "auto", "sampling defaults: auto for the model's generation_config.json, vllm for neutral ones, or a folder"
    )
    override_generation_config: dict[str, Any] | None = setting(None, "JSON merged over the sampling defaults")

    def __post_init__(self) -> None:
        for name in _PATHS:
            if isinstance(path := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(path))
        if self.max_model_len == -1:  # vLLM's spelling of "the most that fits"
            object.__setattr__(self, "max_model_len", None)
        validate(self)
        if not self.model.strip():
            raise StartupError("the model's name is empty: give a Hugging Face name or a folder")
        if self.block_size % 16:
            raise StartupError(f"--block-size must be a multiple of 16, not {self.block_size}")
        for name in ("gpu_memory_utilization", "target_itl_ms"):
            if getattr(self, name) is not None and getattr(self, name) <= 0:
                raise StartupError(f"{flag_of(name)} ({name}) must be above 0, not {getattr(self, name)}")
        if self.kv_cache_memory_bytes and self.num_gpu_blocks_override:
            raise StartupError("--kv-cache-memory-bytes and --num-gpu-blocks-override both size the KV cache: give one")
        if self.speculative_config is not None and not self.speculation:
            raise StartupError("--speculative-config conflicts with --no-speculation: give one")
        if self.target_itl_ms and not self.enable_chunked_prefill:
            raise StartupError(
                "--target-itl-ms needs chunked prefill, which --no-enable-chunked-prefill turns off: give one"
            )
        if type(self.max_images) is not int or self.max_images < 0:
            raise StartupError('--limit-mm-per-prompt must give a whole number of at least 0, as in {"image": 4}')
        if any(re.search(r"[/*,\s]|^[^:]*:[^:]*$", host) for host in self.allowed_media_domains):
            raise StartupError(
                "--allowed-media-domains takes hosts, such as example.com, with spaces between them: "
                "leave out any scheme, port, path or wildcard"
            )
        self._check_kv_cache_dir()
        self._check_nodes()

    @property
    def max_images(self) -> int:
        """In one request."""
        limit = (self.limit_mm_per_prompt or {}).get("image", _MAX_IMAGES)
        count: int = limit.get("count", _MAX_IMAGES) if isinstance(limit, dict) else limit
        return 0 if self.language_model_only else count

    def _check_kv_cache_dir(self) -> None:
        if self.kv_cache_dir is None:
            return
        if not self.kv_cache_dir.strip():
            raise StartupError("--kv-cache-dir is empty: give a folder, or leave it out")
        if not self.enable_prefix_caching:
            raise StartupError(
                "--kv-cache-dir keeps the prefix cache, which --no-enable-prefix-caching turns off: give one"
            )
        if self.world_size > 1:
            raise StartupError(
                f"--kv-cache-dir does not work with {self.world_size_flag}: leave it out, or use --data-parallel-size"
            )
        if self.load_format == "dummy":
            raise StartupError("--kv-cache-dir needs a checkpoint to key its entries by: leave out --load-format dummy")

    @property
    def world_size(self) -> int:
        """The number of ranks, on all hosts."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def world_size_flag(self) -> str:
        """The flag that sets `world_size`, for messages."""
        return "--pipeline-parallel-size" if self.pipeline_parallel_size > 1 else "--tensor-parallel-size"

    def _check_nodes(self) -> None:
        if self.tensor_parallel_size > 1 and self.pipeline_parallel_size > 1:
            raise StartupError(
                "--pipeline-parallel-size cannot be combined with --tensor-parallel-size: give one of them"
            )
        if self.world_size % self.nnodes:
            raise StartupError(
                f"--nnodes {self.nnodes} cannot share {self.world_size_flag} {self.world_size} equally: "
                "that counts the ranks of all hosts, so make it a multiple of --nnodes"
            )
        if self.node_rank >= self.nnodes:
            raise StartupError(f"--node-rank is {self.node_rank}, but must be below --nnodes, which is {self.nnodes}")
        if self.nnodes > 1 and self.distributed_executor_backend == "ray":
            raise StartupError("Ray chooses the hosts by itself: leave out --nnodes, or --distributed-executor-backend")
        if self.nnodes > 1 and not self.master_port:
            raise StartupError("--master-port must be above 0 with --nnodes, since the other hosts have to know it")
        if self.headless and not self.node_rank:
            raise StartupError("--headless is for hosts with a --node-rank above 0, since host 0 serves the requests")
