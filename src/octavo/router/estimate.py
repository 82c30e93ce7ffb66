"""Estimates a request's size and hashes its prefix from the JSON body alone, since a gateway has no tokenizer."""

import json
import math
import re
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from starlette.datastructures import FormData, UploadFile
from xxhash import xxh3_64_hexdigest

from octavo.admission.context import RequestCost
from octavo.admission.tenants import Tenant
from octavo.protocols.base import InferenceEndpoint, without_billing_header
from octavo.protocols.body import replace_images
from octavo.router.policy import BYTES_PER_TOKEN, PrefixHashes, hash_prefix

# Fields of every protocol, in the order in which they appear in a prompt. The first group is common to all the
# prompts of a request, and each field of the second may list several prompts.
_COMMON_FIELDS = ("tools", "system", "instructions", "query", "queries", "text_1", "data_1", "messages")
_PROMPT_FIELDS = ("prompt", "input", "inputs", "documents", "items", "text_2", "data_2")
_BASE64_MEDIA = re.compile(rb";base64,[\w+/=]+")  # audio or a file, for replicas that accept them
_TOKENS_PER_MEDIA = 1024
_TOKENS_PER_IMAGE = 256  # a low guess, since a replica corrects it, and a high one could exceed a rate limit
_AUDIO_BYTES_PER_TOKEN = 3840  # uncompressed stereo at 48 kHz
_MAX_AUDIO_ESTIMATE = 1500  # one window


class RequestEstimate(NamedTuple):
    cost: RequestCost
    prefix: PrefixHashes
    streaming: bool


def estimate_request(
    fields: dict[str, Any],
    endpoint: InferenceEndpoint,
    tenant: Tenant,
    cap: int | None,
    max_model_len: int | None = None,
) -> RequestEstimate:
    if "system" in fields:
        fields = fields | {"system": without_billing_header(fields["system"])}
    common = [segment for name in _COMMON_FIELDS if name in fields for segment in _segments(fields[name])]
    if isinstance(images := fields.get("images"), list):  # of Ollama's /api/generate
        common += [_image_placeholder(image).encode() for image in images if isinstance(image, str)]
    given = [prompt for name in _PROMPT_FIELDS if name in fields for prompt in _split_prompts(fields[name])]
    prompts = [list(_segments(prompt)) for prompt in given] or [[]]
    common_bytes = sum(map(len, common))
    lengths = [math.ceil((common_bytes + sum(map(len, prompt))) / BYTES_PER_TOKEN) for prompt in prompts]
    if max_model_len and endpoint.generates:  # the replica truncates or rejects a longer prompt
        lengths = [min(length, max_model_len - 1) for length in lengths]
    requested = endpoint.lengths.requested_max_tokens(fields)
    max_tokens = 0 if not endpoint.generates else cap if requested is None else requested
    choices = len(prompts) * endpoint.lengths.requested_choices(fields)
    namespace = tenant.namespace(f"{fields.get('model')} {fields.get('cache_salt')}")
    prefix = hash_prefix(namespace, common + prompts[0]) if endpoint.generates else []
    cost = RequestCost(sum(lengths), max(lengths), choices, max_tokens, open_ended=requested is None)
    return RequestEstimate(cost, prefix, bool(fields.get("stream", endpoint.streams)))


def estimate_audio(form: FormData) -> RequestEstimate:
    """Only decoding tells the audio's length, so this guesses low, and the replica's count corrects it."""
    file = form["file"]
    assert isinstance(file, UploadFile)
    tokens = min(1 + (file.size or 0) // _AUDIO_BYTES_PER_TOKEN, _MAX_AUDIO_ESTIMATE)
    streaming = str(form.get("stream")).lower() in ("true", "1")
    return RequestEstimate(RequestCost(tokens, tokens, 1, None, open_ended=True), [], streaming)


def _split_prompts(value: Any) -> list[Any]:
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    return value if is_batch else [value]


def _segments(value: Any) -> Iterator[bytes]:
    """Messages stay JSON, whose overhead is about as long as a chat template's."""
    if isinstance(value, list) and value and isinstance(value[0], int):
        try:
            yield array("I", value).tobytes()
        except (OverflowError, TypeError):  # invalid token ids, which the replica will report
            yield bytes(BYTES_PER_TOKEN * len(value))
        return
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str):
            yield item.encode(errors="replace")
        else:
            encoded = _encode_json(item)
            if b"image" in encoded:
                encoded = _encode_json(replace_images(item, _image_placeholder))
            yield _BASE64_MEDIA.sub(_media_placeholder, encoded) if b";base64," in encoded else encoded


def _encode_json(item: Any) -> bytes:
    """The json module accepts any value, but holds the GIL ten times as long as msgspec."""
    try:
        return msgspec.json.encode(item)
    except (UnicodeEncodeError, OverflowError):
        return json.dumps(item).encode()


def _image_placeholder(image: str) -> str:
    return xxh3_64_hexdigest(image.encode(errors="replace")).ljust(BYTES_PER_TOKEN * _TOKENS_PER_IMAGE)


def _media_placeholder(media: re.Match[bytes]) -> bytes:
    return xxh3_64_hexdigest(media[0]).encode().ljust(min(len(media[0]), BYTES_PER_TOKEN * _TOKENS_PER_MEDIA))
