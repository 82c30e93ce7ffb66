"""Errors for valid requests that the server rejects or ends early."""

import math
from collections.abc import Mapping

from octavo.core.errors import OctavoError

# The reasons for which a request is rejected before any of it runs. They are label values in /metrics.
REJECTION_REASONS = (
    "tokens_per_minute",
    "requests_per_minute",
    "max_concurrent",
    "never_fits",
    "tokens_per_day",
    "tokens_per_month",
    "model_not_allowed",
    "key_expired",
    "key_revoked",
    "wrong_role",
    "max_num_queued_reqs",
    "max_num_queued_tokens",
    "pool_full",
    "queue_timeout",
    "target_ttft",
    "no_replica",
    "replicas_busy",
)


class RequestRejected(OctavoError):
    """`reason` becomes the request's outcome in the metrics and the request log."""

    def __init__(self, status: int, reason: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.reason, self.headers = status, reason, dict(headers or {})


def retry_after(seconds: float) -> dict[str, str]:
    return {"retry-after": str(max(1, math.ceil(seconds)))}


def overloaded(reason: str, cause: str) -> RequestRejected:
    return RequestRejected(503, reason, f"{cause}: try again shortly", retry_after(1))


def queue_timed_out() -> RequestRejected:
    return overloaded("queue_timeout", "the request timed out in the queue (see --queue-timeout)")


def ttft_unreachable() -> RequestRejected:
    return overloaded("target_ttft", "the server is too busy to start this request within --target-ttft-ms")


def disconnected() -> RequestRejected:
    return RequestRejected(499, "disconnected", "the client disconnected")


def shutting_down() -> RequestRejected:
    return RequestRejected(503, "shutdown", "the server is shutting down", retry_after(1))


def budget_spent() -> RequestRejected:
    message = "the tenant's rate limit or quota ran out during this response: try again later"
    return RequestRejected(429, "budget_spent", message)


def quota_reserved(name: str, limit: int, tokens: int) -> RequestRejected:
    """`name` is the quota's field in the tenants file."""
    message = (
        f"this request needs {tokens} tokens, but other requests have reserved or just used what remains of the quota "
        f"of {limit} {name.replace('_', ' ')}: try again shortly, or lower max_tokens"
    )
    return RequestRejected(429, name, message, retry_after(1))
