"""Reads the file behind a data:, file: or http(s): URL, from only the places that the operator allows.

A request's URL must not reach the server's own network. So each host is resolved here, all its addresses are checked,
and the connection goes to those addresses without a second lookup. Every redirect is checked in the same way.
"""

import asyncio
import binascii
import io
import ipaddress
import os
import socket
import stat
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from octavo.core.errors import InvalidRequestError

MAX_FILE_BYTES = 32 << 20
MAX_DOWNLOAD_SECONDS = 15.0  # with its redirects
MAX_REDIRECTS = 5
MAX_URL_CHARACTERS = 16 << 10  # except for data: URLs

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"user-agent": "octavo", "accept-encoding": "identity"}
_RESOLVER_POOL = ThreadPoolExecutor(64, "octavo-dns")  # slow lookups would starve the event loop's own threads
_FROM_URL_SAFE_BASE64 = bytes.maketrans(b"-_", b"+/")

_GLOBAL_IPV6 = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Python may call these global: addresses for protocols' own use, and Azure's host agent.
_INTERNAL_IPV4 = ipaddress.ip_network("192.0.0.0/24"), ipaddress.ip_network("168.63.129.16/32")


def is_remote(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv4Address):
        return ip.is_global and not ip.is_multicast and not any(ip in network for network in _INTERNAL_IPV4)
    embedded = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
    return is_public(str(embedded)) if embedded else ip in _GLOBAL_IPV6 and ip.is_global


class MediaFetcher:
    """The message of each `InvalidRequestError` continues a sentence that begins with the medium, such as "image 2"."""

    def __init__(self, allowed_path: str | None, allowed_hosts: Collection[str]) -> None:
        self._allowed_path = allowed_path
        self._allowed_hosts = set(map(_normalize_host, allowed_hosts))

    def read(self, url: str) -> bytes:
        """For a URL that is not remote. It blocks."""
        scheme, _, rest = url.partition(":")
        if scheme.lower() == "data":
            data = _decode_data_url(rest)
        elif scheme.lower() == "file":
            data = self._read_file(rest)
        else:
            raise InvalidRequestError("is not a URL that can be read: begin it with data:, https://, http:// or file:")
        check_size(len(data))
        return data

    async def download(self, url: str, reserve: Callable[[int], None]) -> bytes:
        """`reserve` is told of the bytes that the current task holds: first a task of its own, then the caller's."""
        try:
            data = await asyncio.wait_for(asyncio.create_task(self._follow(url, reserve)), MAX_DOWNLOAD_SECONDS)
            reserve(len(data))
            return data
        except asyncio.TimeoutError:
            cause = f"it took more than {MAX_DOWNLOAD_SECONDS:g} s"
        except InvalidRequestError:
            raise
        except socket.gaierror:
            cause = "its host was not found"
        except aiohttp.ClientSSLError:
            cause = "its host's TLS certificate was not accepted"
        except ValueError:
            cause = "its URL is not valid"
        except (aiohttp.ClientError, OSError):  # the error's own text may name an internal address
            cause = "the connection failed"
        raise _not_downloaded(cause)

    async def _follow(self, location: str, reserve: Callable[[int], None]) -> bytes:
        url = URL()
        for _ in range(1 + MAX_REDIRECTS):
            if len(location) > MAX_URL_CHARACTERS:
                raise _not_downloaded(f"its URL is longer than {MAX_URL_CHARACTERS} characters")
            url = url.join(URL(location))
            connector = aiohttp.TCPConnector(resolver=_FixedResolver(await self._allowed_addresses(url)))
            async with (
                aiohttp.ClientSession(connector=connector, headers=_HEADERS, auto_decompress=False) as session,
                session.get(url, allow_redirects=False) as response,
            ):
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    return await _read_response(response, reserve)
                location = response.headers["location"]
        raise _not_downloaded(f"it redirects more than {MAX_REDIRECTS} times")

    async def _allowed_addresses(self, url: URL) -> list[str]:
        if url.scheme not in ("http", "https") or not (host := url.raw_host):
            raise _not_downloaded("it does not lead to an http or https URL")
        listed, shown = _normalize_host(host) in self._allowed_hosts, ascii(host[:100])
        if self._allowed_hosts and not listed:
            raise InvalidRequestError(
                f"is on the host {shown}, which --allowed-media-domains does not list: send it as a data: URL"
            )
        addresses = await asyncio.get_running_loop().run_in_executor(_RESOLVER_POOL, resolve, host)
        if not (listed or all(map(is_public, addresses))):
            raise InvalidRequestError(
                f"is on the host {shown}, whose address is not public: send it as a data: URL, or list the host in "
                "--allowed-media-domains"
            )
        return addresses

    def _read_file(self, location: str) -> bytes:
        if not self._allowed_path:
            raise InvalidRequestError("is a local file, which needs --allowed-local-media-path: send it as a data: URL")
        name = unquote(location[:MAX_URL_CHARACTERS].removeprefix("//localhost").removeprefix("//"))
        try:
            path = Path(os.path.realpath(name))
            if os.path.isabs(name) and path.is_relative_to(os.path.realpath(self._allowed_path)):
                # Opening a named pipe would wait for a writer.
                with open(path, "rb", opener=lambda at, flags: os.open(at, flags | os.O_NONBLOCK | os.O_NOFOLLOW)) as f:
                    if stat.S_ISREG(os.fstat(f.fileno()).st_mode):
                        return f.read(MAX_FILE_BYTES + 1)
        except (OSError, ValueError):
            pass  # one message for all causes, so that it tells nothing of the files elsewhere
        raise InvalidRequestError("is not a readable file under --allowed-local-media-path: check its path")


def resolve(host: str) -> list[str]:
    """Also for a host that is an address, since there are many ways to spell one."""
    return list(dict.fromkeys(str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)))


class _FixedResolver(AbstractResolver):
    def __init__(self, addresses: list[str]) -> None:
        self._addresses = addresses

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_INET) -> list[ResolveResult]:
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        families = {address: socket.AF_INET6 if ":" in address else socket.AF_INET for address in self._addresses}
        return [
            ResolveResult(hostname=host, host=address, port=port, family=own, proto=0, flags=flags)
            for address, own in families.items()
        ]

    async def close(self) -> None:
        pass


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InvalidRequestError(f"is larger than {MAX_FILE_BYTES} bytes: send a smaller file")


async def _read_response(response: aiohttp.ClientResponse, reserve: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise _not_downloaded(f"its server answered with the status {response.status}")
    check_size(response.content_length or 0)
    body = io.BytesIO()
    async for part in response.content.iter_any():
        check_size(body.tell() + len(part))
        reserve(len(part))
        body.write(part)
    return body.getvalue()


def _decode_data_url(content: str) -> bytes:
    """The declared media type is ignored, since clients often get it wrong."""
    header, _, payload = content.partition(",")
    if not header.lower().endswith(";base64"):
        raise InvalidRequestError("is a data: URL that is not base64: write it as data:image/png;base64,...")
    try:
        encoded = payload.encode("ascii")
        if 0 < encoded.count(b"%") <= len(encoded) // 8:  # some clients escape "+", "/" and "="
            encoded = unquote_to_bytes(encoded)
        return binascii.a2b_base64(encoded.translate(_FROM_URL_SAFE_BASE64) + b"==")  # others leave out the padding
    except ValueError:
        raise InvalidRequestError("is not valid base64: encode the file again") from None


def _normalize_host(host: str) -> str:
    return host.strip().strip("[]").rstrip(".").lower()


def _not_downloaded(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"could not be downloaded, because {cause}: check the URL, or send it as a data: URL")
