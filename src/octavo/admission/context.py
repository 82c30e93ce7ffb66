"""The state of one HTTP request, from its arrival to its last byte."""

import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from octavo.admission.errors import RequestRejected
from octavo.admission.pools import RequestPool
from octavo.admission.tenants import Tenant


class RequestCost(NamedTuple):
    """The size of a request, as far as it is known before it runs."""

    prompt_tokens: int  # summed over its prompts
    longest_prompt: int
    choices: int
    max_tokens: int | None  # per choice; None if unbounded
    open_ended: bool  # the client set no max_tokens, so the output is probably much shorter than the bound


def _noop() -> None:
    pass


@dataclass(slots=True, eq=False)
class RequestContext:
    """Shared by the handler, admission control, the router, the request log and tracing."""

    tenant: Tenant
    route: str
    label: str | None = None  # the client's X-Request-Id
    traceparent: str | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    fields: dict[str, Any] = field(default_factory=dict)  # the parsed JSON body
    model: str | None = None
    served_model: str | None = None  # the model's main name, however the client spelled it
    replica: str | None = None
    recorded_by_gateway: bool = False  # a gateway in front has the request in its own record of usage
    background: bool = False  # a line of a batch, which runs on spare capacity

    # Times are on the monotonic clock, and None until the request gets that far.
    arrival: float = field(default_factory=time.monotonic)
    upload_seconds: float = 0.0  # spent receiving and decoding a file, which is not waiting in the queue
    scheduled: float | None = None
    first_token: float | None = None
    ended: float | None = None
    prompt_tokens: int = 0
    awaits_count: bool = False  # `prompt_tokens` is a gateway's estimate, which its replica has yet to correct
    cached_tokens: int = 0
    output_tokens: int = 0
    status: int = 200  # for a stream that fails after its 200, the status of the error
    outcome: str = "ok"  # or "invalid", "error", or a `RequestRejected.reason`
    error_code: str | None = None  # the API's code for the error, if it has one

    # Set at admission.
    cost: RequestCost | None = None
    pool: RequestPool | None = None
    expected_tokens: int = 0  # estimated output length, over all choices
    reserved_output_tokens: float = math.inf  # output past this needs more tokens from the rate limiter
    queue_deadline: float = math.inf
    ttft_deadline: float = math.inf
    headers: dict[str, str] = field(default_factory=dict)  # added to the response

    # Callbacks, set by whatever is running the request.
    on_abort: Callable[[], object] = _noop  # stops the work, so that the request ends with `abort_reason`
    truncate: Callable[[], object] = _noop  # ends the output with the finish reason "length"
    abort_reason: RequestRejected | None = None

    def abort(self, reason: RequestRejected) -> None:
        if self.abort_reason is None and self.ended is None:
            self.abort_reason = reason
            self.on_abort()

    def check(self) -> None:
        """Raise if the request has been aborted."""
        if self.abort_reason:
            raise self.abort_reason

    def start_waiting(self) -> None:
        """Moves the deadlines, so that the time so far does not count against them."""
        self.upload_seconds = time.monotonic() - self.arrival
        self.queue_deadline += self.upload_seconds
        self.ttft_deadline += self.upload_seconds

    def clear_callbacks(self) -> None:
        self.on_abort = self.truncate = _noop
