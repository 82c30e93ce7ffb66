"""The settings of a server and of a gateway. Command-line flags are derived from these fields."""

import re
from dataclasses import dataclass
from typing import Literal

from octavo.config.settings import flag_of, setting, validate
from octavo.config.values import EMPTY, check_key
from octavo.core.errors import StartupError

KEY_SETTINGS = ("api_key", "admin_key")
# Without one of these the server is less protected, so an empty value is a mistake, and never means "not given".
SECURITY_SETTINGS = (
    *KEY_SETTINGS,
    *("tenants", "redis", "state_dir", "pools", "uds", "allowed_hosts"),
    *("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"),
)

MAX_MODELS = 256
_MAX_TIMEOUT = 10**6  # seconds


@dataclass(frozen=True, kw_only=True)
class QueueLimits:
    """The limits that an admin can change while the server runs. A time of 0 means no limit."""

    max_num_queued_reqs: int = setting(
        65536,
        "maximum number of sequences waiting or running; further requests get a 503",
        minimum=1,
        group="admission",
    )
    max_num_queued_tokens: int = setting(
        8 << 20,
        "maximum prompt tokens of requests that have no output yet; further requests get a 503",
        size=True,
        minimum=1,
    )
    queue_timeout: float = setting(
        0.0, "seconds that a request may wait in the queue; 0 means no limit", minimum=0, maximum=_MAX_TIMEOUT
    )
    request_timeout: float = setting(
        0.0, "seconds that a request may take in total; 0 means no limit", minimum=0, maximum=_MAX_TIMEOUT
    )
    target_ttft_ms: float = setting(
        0.0, "reject a request at once if its predicted time to first token is above this; 0 turns this off", minimum=0
    )
    max_output_tokens: int | None = setting(None, "upper limit on every request's max_tokens", size=True, minimum=1)

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, kw_only=True)
class FrontendSettings(QueueLimits):
    """The settings that a server and a gateway share."""

    pools: str | None = setting(None, "a YAML file of pools, which keep long requests from delaying short ones")

    host: str | None = setting(
        None, "address to listen on (default: $OCTAVO_DEFAULT_HOST, or 127.0.0.1)", group="server"
    )
    port: int = setting(8000, "port to listen on; 0 picks a free one", minimum=0, maximum=65535)
    uds: str | None = setting(None, "a Unix socket to listen on, instead of the host and port")
    root_path: str | None = setting(None, "the path prefix under which a reverse proxy exposes this server")
    state_dir: str | None = setting(
        None, "a folder for what must outlive the server (default: $XDG_STATE_HOME/octavo, or ~/.local/state/octavo)"
    )
    max_body_bytes: int = setting(32 << 20, "maximum size of a request body", size=True, minimum=1)
    max_audio_bytes: int = setting(4 << 30, "maximum size of an audio file", size=True, minimum=1)
    max_connections: int = setting(100_000, "maximum number of open connections; further ones get a 503", minimum=1)
    enable_request_id_headers: bool = setting(False, "send an X-Request-Id header with each response")
    http_timeout_keep_alive: int = setting(
        5, "seconds for which an idle connection stays open", minimum=1, maximum=10**6
    )
    sse_keep_alive_interval: float = setting(
        15.0, "idle seconds before a stream gets a keep-alive comment; 0 turns this off", minimum=0
    )
    slow_client_timeout: float = setting(
        60.0,
        "disconnect a client that has stopped reading or sending for this many seconds",
        minimum=0.1,
        maximum=_MAX_TIMEOUT,
    )
    shutdown_timeout: float = setting(
        25.0, "seconds that running requests get to finish after SIGTERM", minimum=0, maximum=_MAX_TIMEOUT
    )

    request_log: Literal["text", "json", "off"] = setting(
        "text", "format of the log line for each request", group="observability"
    )
    enable_log_requests: bool = setting(False, "include each request's prompt in its log line")
    max_log_len: int | None = setting(None, "maximum number of prompt characters in a log line", size=True, minimum=0)
    otlp_traces_endpoint: str | None = setting(None, "an OpenTelemetry collector that receives a span for each request")

    api_key: tuple[str, ...] = setting(
        (),
        "API keys, one of which clients must send as a bearer token (default: $VLLM_API_KEY)",
        secret=True,
        group="access",
    )
    admin_key: tuple[str, ...] = setting((), "keys for the /admin routes and for loading adapters", secret=True)
    tenants: str | None = setting(
        None, "a YAML file of tenants with their keys and rate limits; it is reloaded when it changes"
    )
    redis: str | None = setting(
        None,
        "URL of a Redis or Valkey server through which servers share rate limits and stored responses",
        secret=True,
    )
    ssl_certfile: str | None = setting(None, "a PEM certificate, which turns TLS on")
    ssl_keyfile: str | None = setting(None, "the certificate's private key, unless --ssl-certfile contains it")
    ssl_ca_certs: str | None = setting(None, "CA certificates that client certificates are verified against")
    ssl_cert_reqs: int | None = setting(
        None, "whether a client certificate is ignored (0), optional (1) or required (2)", minimum=0, maximum=2
    )
    ssl_ciphers: str | None = setting(None, "an OpenSSL cipher list, for TLS 1.2")
    allowed_hosts: tuple[str, ...] = setting(
        (), "host names that a server without API keys accepts, besides local ones; *.example.com and * also work"
    )
    allowed_origins: tuple[str, ...] = setting((), "CORS: the origins that may call this server, or *")
    allowed_methods: tuple[str, ...] = setting(("*",), "CORS: the allowed methods")
    allowed_headers: tuple[str, ...] = setting(("*",), "CORS: the allowed headers")
    allow_credentials: bool = setting(False, "CORS: allow credentials such as cookies")

    def __post_init__(self) -> None:
        validate(self)
        _require_values(self, *SECURITY_SETTINGS)
        for name in KEY_SETTINGS:
            try:
                for key in getattr(self, name):
                    check_key(key)
            except ValueError as error:
                raise StartupError(f"{flag_of(name)} {error}") from None
        if invalid := [name for name in self.allowed_hosts if not re.fullmatch(r"\*|(\*\.)?[\w.-]+(:\d+)?", name)]:
            raise StartupError(f"--allowed-hosts takes names such as llm.example.com, not {invalid[0]!r}")
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(self, name) and not self.ssl_certfile:
                raise StartupError(f"{flag_of(name)} has no effect without TLS: pass --ssl-certfile too")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, to verify client certificates")
        if self.ssl_ca_certs and self.ssl_cert_reqs is None:
            raise StartupError(
                "--ssl-ca-certs alone checks no client: add --ssl-cert-reqs 2 to require client certificates, "
                "or --ssl-cert-reqs 0 to ignore them"
            )


@dataclass(frozen=True, kw_only=True)
class ServerSettings(FrontendSettings):
    trust_request_chat_template: bool = setting(False, "allow requests to supply their own chat template")
    max_audio_seconds: int = setting(86400, "maximum length of an audio file", minimum=1)

    served_model_name: tuple[str, ...] = setting(
        (),
        "the model's names in the API (default: the model as typed, and its last path component)",
        group="server",
    )
    stream_interval: int = setting(1, "number of tokens in each streamed chunk after the first", minimum=1)
    enable_force_include_usage: bool = setting(
        False, "include usage in every chunk, even if the request does not ask for it"
    )
    enable_per_request_metrics: bool = setting(False, "add timings to each response that has one choice")
    return_tokens_as_token_ids: bool = setting(False, "write the tokens in logprobs as token_id:N")

    disable_log_stats: bool = setting(False, "do not log statistics periodically", group="observability")
    log_stats_interval: float = setting(10.0, "seconds between log lines of statistics", minimum=0)

    lora_modules: tuple[str, ...] = setting(
        (), "LoRA adapters to load, each as name=folder; a request selects one by its model field", group="adapters"
    )
    lora_dir: str | None = setting(None, "allow adapters inside this folder to be loaded while the server runs")

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_values(self, "served_model_name")


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(FrontendSettings):
    upstream: tuple[str, ...] = setting(
        (),
        "the replicas, each as URL or URL=WEIGHT; dns+http://name:port adds every address of that name",
        group="replicas",
    )
    upstream_api_key: str | None = setting(None, "the API key to send to the replicas", secret=True)
    routing: Literal["prefix", "least-tokens", "round-robin"] = setting(
        "prefix", "the routing policy; prefix prefers the replica that has seen the longest prefix of the prompt"
    )
    health_interval: float = setting(1.0, "seconds between health checks of a replica", minimum=0.01, maximum=3600)


@dataclass(frozen=True, kw_only=True)
class ModelListSettings:
    models: tuple[str, ...] = setting(
        (),
        "several models, loaded on demand; each is a name, or a JSON object with `model` and its own flags",
        group="models",
    )
    memory_budget: int | None = setting(
        None,
        "memory limit for the weights, workspace and KV cache of all loaded models (default: set by "
        "--gpu-memory-utilization)",
        size=True,
        minimum=1,
    )

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, kw_only=True)
class DataParallelSettings:
    data_parallel_size: int = setting(
        1, "number of replicas behind one port, each on its own GPU or cores", minimum=1, maximum=1024, group="replicas"
    )

    def __post_init__(self) -> None:
        validate(self)


def _require_values(settings: FrontendSettings, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if any(not str(item).strip() for item in (value if isinstance(value, tuple | list) else [value])):
            raise StartupError(f"{flag_of(name)} {EMPTY}")
