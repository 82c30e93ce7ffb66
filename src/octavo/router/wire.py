"""The wire protocol between a gateway and an octavo replica. It runs over the ordinary API routes.

The gateway forwards the client's body unchanged, with `GatewayParams` in a header. The replica wraps its response in
frames: an OPEN frame, a STEP frame for each write, and an END frame. A frame holds metadata for the gateway (for a
STEP, the token ids) and a payload for the client. To resume a stream on another replica, the gateway sends the same
body again, preceded by the metadata of the frames that the client has received.

Field names and their order are part of the protocol.
"""

import json
import struct
from typing import Annotated

import msgspec

from octavo.admission.tenants import MAX_WEIGHT, MIN_WEIGHT, Tenant

VERSION = 1
PARAMS_HEADER = "x-octavo-terms"
VERSION_HEADER = "x-octavo-relay"  # in a replica's responses to a gateway
RECORDED_HEADER = "x-octavo-recorded"  # to any other server, which may be a gateway: do not record this usage again
MEDIA_TYPE = "application/x-octavo-frames"
TRUNCATE_PATH = "/relay/cut"  # ends a request whose tenant has run out of tokens

OPEN, STEP, END = range(3)
FRAME_HEADER = struct.Struct("<BIII")  # frame type, number of new tokens, metadata size, payload size

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]


class GatewayParams(msgspec.Struct, omit_defaults=True):
    """What the gateway has decided about a request: its id, tenant, cap, priority and deadlines."""

    version: int
    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
    tenant: _Name
    created: _Count = 0
    weight: Annotated[float, msgspec.Meta(ge=MIN_WEIGHT, le=MAX_WEIGHT)] = 1.0
    cache_group: _Name | None = None
    key_id: Annotated[str, msgspec.Meta(max_length=128)] = ""
    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=1 << 48)] | None = None
    priority: Annotated[int, msgspec.Meta(ge=-(1 << 48), le=1 << 48)] | None = None
    start_within: float | None = None  # seconds
    first_token_within: float | None = None
    history: _Count = 0  # to resume: the size of the MessagePack [OpenFrame, [StepFrame, ...]] before the body
    models: tuple[str, ...] | None = None  # that the tenant may use
    background: bool = False
    key_id_of_first: Annotated[str, msgspec.Meta(max_length=128)] = ""
    since: float = 0.0

    def header(self) -> str:
        return json.dumps(msgspec.to_builtins(self), separators=(",", ":"))  # unlike msgspec, escapes non-ASCII text

    def as_tenant(self) -> Tenant:
        """The tenant has no rate limits here, because the gateway enforces them."""
        return Tenant(
            self.tenant,
            max_tokens=self.max_tokens,
            models=self.models,
            weight=self.weight,
            cache_group=self.cache_group,
            key_id=self.key_id,
            key_id_of_first=self.key_id_of_first,
            since=self.since,
        )


class OpenFrame(msgspec.Struct, omit_defaults=True):
    streaming: bool
    prompt_tokens: _Count
    fingerprint: int  # a hash of the prompt's token ids; a replica that tokenizes differently cannot resume
    seeds: list[Annotated[int, msgspec.Meta(ge=0)]]
    max_tokens: _Count | None  # the cap, if it applied
    model: str | None = None  # its main name
    media_type: str = "application/json"  # of a response that is not streamed


class StepFrame(msgspec.Struct, array_like=True, omit_defaults=True):
    choice: _Count
    tokens: list[int]
    cached_tokens: _Count = 0
    finish: str | None = None


class EndFrame(msgspec.Struct):
    status: int
    outcome: str
    message: str | None  # set if the request failed
    retryable: bool = msgspec.field(name="movable")  # another replica might succeed
    cached_tokens: int
    queue_seconds: float | None


def frame(kind: int, tokens: int, metadata: msgspec.Struct | None, payload: bytes = b"") -> bytes:
    encoded = msgspec.msgpack.encode(metadata) if metadata else b""
    return FRAME_HEADER.pack(kind, tokens, len(encoded), len(payload)) + encoded + payload
