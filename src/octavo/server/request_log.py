"""The request log (--request-log): one line for each request, written when it ends."""

import json
import logging
import re
import sys
from datetime import datetime, timezone
from typing import Any

from octavo.admission.context import RequestContext
from octavo.config.server_settings import FrontendSettings
from octavo.protocols.body import replace_images

VERSION = 1  # of the JSON line

_text_logger = logging.getLogger("octavo.requests")
_json_logger = logging.getLogger("octavo.requests.json")

_MAX_NAME_CHARS = 256  # for values that the client chooses
_PROMPT_FIELDS = (
    *("system", "instructions", "messages", "prompt", "input", "inputs"),
    *("query", "queries", "documents", "items", "text_1", "text_2", "data_1", "data_2"),
)
_needs_no_quotes = re.compile(r"[A-Za-z0-9_./:@+-]+").fullmatch
_as_json = json.JSONEncoder(separators=(",", ":")).encode  # ASCII only, so no text can forge a log line


class RequestLogger:
    """A listener for `AdmissionController.on_close`."""

    def __init__(self, settings: FrontendSettings) -> None:
        self._settings = settings
        self._logger = _json_logger if settings.request_log == "json" else _text_logger
        if self._logger is _json_logger and not _json_logger.handlers:  # no prefix, so that each line is JSON
            _json_logger.addHandler(logging.StreamHandler(sys.stderr))
            _json_logger.propagate = False

    def __call__(self, ctx: RequestContext) -> None:
        if not self._logger.isEnabledFor(logging.INFO):
            return
        fields = _fields(ctx)
        if self._settings.enable_log_requests:
            prompt = _prompt(ctx.fields)
            fields |= {"prompt_chars": len(prompt), "prompt": prompt[: self._settings.max_log_len]}
        if self._logger is _json_logger:
            now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
            line = _as_json({"version": VERSION, "time": now} | fields)
        else:
            pairs = [f"{name}={_quoted(value)}" for name, value in fields.items() if value is not None]
            line = f"Request {' '.join(pairs)}"
        # Faster than `info`, which walks the stack to find its caller.
        self._logger.handle(logging.LogRecord(self._logger.name, logging.INFO, __file__, 0, line, None, None))


def _fields(ctx: RequestContext) -> dict[str, Any]:
    def since_arrival(timestamp: float | None) -> float | None:
        return None if timestamp is None else round(1000 * (timestamp - ctx.arrival), 1)

    never_started = ctx.first_token is None and ctx.outcome != "ok"
    return {
        "id": ctx.id,
        "tenant": ctx.tenant.name,
        "key": ctx.tenant.key_name or None,
        "replica": ctx.replica,
        "route": ctx.route,
        "model": _truncated(ctx.model),
        "outcome": ctx.outcome,
        "status": ctx.status,
        "prompt_tokens": ctx.prompt_tokens,
        "cached_tokens": ctx.cached_tokens,
        "output_tokens": ctx.output_tokens,
        "queue_ms": since_arrival(ctx.scheduled or (ctx.ended if never_started else None)),
        "first_token_ms": since_arrival(ctx.first_token),
        "total_ms": since_arrival(ctx.ended),
        "label": _truncated(ctx.label),
        "traceparent": _truncated(ctx.traceparent),
    }


def _truncated(name: str | None) -> str | None:
    return name if name is None or len(name) <= _MAX_NAME_CHARS else name[:_MAX_NAME_CHARS] + "..."


def _quoted(value: object) -> object:
    return _as_json(value) if isinstance(value, str) and not _needs_no_quotes(value) else value


def _shortened(image: str) -> str:
    """Base64 would fill the log, and a URL may hold credentials."""
    return f"(an image of {len(image)} characters)"


def _prompt(body: dict[str, Any]) -> str:
    """A single string is logged as it is, and anything else as JSON."""
    parts = {name: body[name] for name in _PROMPT_FIELDS if body.get(name) is not None}
    parts = replace_images(parts, _shortened)
    prompt = next(iter(parts.values())) if len(parts) == 1 else parts or ""
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=repr)
