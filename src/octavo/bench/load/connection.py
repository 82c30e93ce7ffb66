"""The connections to a server, and the bodies of its requests."""

import asyncio
import resource
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

import aiohttp

from octavo.bench.load.records import Message, Prompt
from octavo.bench.load.stream import refusal
from octavo.bench.load_settings import MOST_CONNECTIONS, Endpoint
from octavo.core.errors import OctavoError

_SECONDS_TO_ANSWER = aiohttp.ClientTimeout(total=30)


def open_session(endpoint: Endpoint) -> aiohttp.ClientSession:
    """With as many connections as are needed. It uses no proxy, so a key goes only where it was sent."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= allowed < (wanted := MOST_CONNECTIONS + 1000):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if most < 0 else min(wanted, most), most))
    silence = endpoint.request_timeout
    return aiohttp.ClientSession(
        # Uvicorn closes a connection after 5 idle seconds, and a request sent just then would fail.
        connector=aiohttp.TCPConnector(limit=0, ssl=not endpoint.insecure, keepalive_timeout=4),
        timeout=aiohttp.ClientTimeout(sock_connect=silence, sock_read=silence),
        headers=endpoint.headers,
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def discover(endpoint: Endpoint) -> Endpoint:
    """Wait until the server answers, and fill in the model and the tokenizer from its list."""
    deadline = monotonic() + endpoint.ready_check_timeout_sec
    async with open_session(endpoint) as http:
        while True:
            try:
                return _with_model(endpoint, await _list_models(http, endpoint))
            except OctavoError:
                if monotonic() >= deadline:
                    raise
            await asyncio.sleep(0.25)


async def _list_models(http: aiohttp.ClientSession, endpoint: Endpoint) -> list[dict[str, Any]]:
    url, named = f"{endpoint.root}/v1/models", endpoint.served_model_name or endpoint.model
    try:
        async with http.get(url, timeout=_SECONDS_TO_ANSWER, allow_redirects=False) as response:
            if response.status == 401:
                raise OctavoError(f"{url} answered {await refusal(response)}; give --api-key or set OPENAI_API_KEY")
            if response.status in (502, 503) or (response.status != 200 and not named):
                raise OctavoError(f"{url} answered {await refusal(response)}; check --base-url, or give --model")
            with suppress(ValueError, LookupError, TypeError):
                return [card for card in (await response.json(content_type=None))["data"] if card["id"]]
    except aiohttp.ClientConnectorCertificateError as error:
        raise OctavoError(
            f"{endpoint.root} has a certificate that is not trusted: mend it, or give --insecure"
        ) from error
    except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
        raise OctavoError(
            f"no answer from {endpoint.root} ({str(error) or 'timed out'}): start the server, or check --base-url"
        ) from None
    return []


def _with_model(endpoint: Endpoint, cards: list[dict[str, Any]]) -> Endpoint:
    """`model` becomes what a tokenizer can be found by: a --model that was given apart, or else the card's root."""
    name = endpoint.served_model_name or endpoint.model or (str(cards[0]["id"]) if cards else None)
    if not name:
        raise OctavoError(f"{endpoint.root}/v1/models lists no model: check --base-url, or give --model")
    if endpoint.model and endpoint.model != name:
        return endpoint
    root = next((card.get("root") for card in cards if card["id"] == name), None)
    return replace(endpoint, model=root if isinstance(root, str) else name, served_model_name=name)


def is_chat(endpoint: Endpoint, prompt: Prompt) -> bool:
    return prompt.chat if endpoint.chat is None else endpoint.chat


def url_for(endpoint: Endpoint, chat: bool) -> str:
    route = endpoint.endpoint or ("/v1/chat/completions" if chat else "/v1/completions")
    if endpoint.base_url and endpoint.base_url.rstrip("/").endswith("/v1") and "v1/" not in route:
        route = f"v1/{route.lstrip('/')}"
    return f"{endpoint.root}/{route.lstrip('/')}"


def body_for(endpoint: Endpoint, prompt: Prompt, history: Sequence[Message], chat: bool) -> dict[str, Any]:
    body: dict[str, Any] = {
        "model": endpoint.served_model_name or endpoint.model,
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_completion_tokens" if chat else "max_tokens": prompt.output_tokens,
    }
    options = dict(prompt.options)
    if chat:
        body["messages"] = [*history, {"role": "user", "content": prompt.content}]
        if type(options.get("logprobs")) is int:
            options |= {"logprobs": True, "top_logprobs": options["logprobs"]}
    else:
        body["prompt"] = prompt.plain(history)
    return body | options
