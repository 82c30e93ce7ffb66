"""The lifecycle of a serving process: bind the socket, serve, drain and stop.

This module imports little at the top, so that a port that is in use is reported at once.
"""

from __future__ import annotations

import asyncio
import errno
import gc
import logging
import os
import resource
import signal
import socket
import ssl
import stat
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn, TypeVar

import uvloop

from octavo.admission.errors import shutting_down
from octavo.config.server_settings import FrontendSettings
from octavo.config.values import check_key
from octavo.core.errors import StartupError
from octavo.core.platform import keep_heaps_small
from octavo.metrics.log_writer import non_blocking_logging

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from octavo.server.base import BaseServer

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_CLEANUP_TIMEOUT = 3
# A thread needs the GIL back after each kernel call or write. By default it would wait up to 5 ms for it.
_GIL_SWITCH_INTERVAL = 0.0005
_MAX_OPEN_FILES = 1 << 17

_Settings = TypeVar("_Settings", bound=FrontendSettings)


class HttpServer(ABC):
    """Owns the socket and the event loop. The constructor binds the socket; a subclass builds the app."""

    def __init__(self, settings: FrontendSettings) -> None:
        _tune_process()
        self._frontend_settings = settings
        self._tls = tls_context(settings)
        scheme = "https" if self._tls else "http"
        if settings.uds:
            self._socket = _bind_unix(settings.uds)
            self.url = f"{scheme}+unix:{settings.uds}"
        else:
            host = str(settings.host)
            self._socket = _bind_tcp(host, settings.port)
            port = self._socket.getsockname()[1]
            self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        self.loop = uvloop.new_event_loop()
        self.resources = ExitStack()  # closed after the last request has ended
        self._stopped = asyncio.Event()
        self._failure: BaseException | None = None

    @abstractmethod
    def _build(self) -> tuple[BaseServer, ASGIApp]:
        """Called by `run`, before the event loop starts."""

    def run(self) -> None:
        """Serve until a signal arrives or `stop` is called. Raises the failure that was passed to `stop`, if any."""
        try:
            self.resources.enter_context(non_blocking_logging())
            self.resources.callback(gc.unfreeze)
            with _gc_paused():
                self._state, app = self._build()
            self.resources.push(self._state.resources)
            self.loop.run_until_complete(self._serve(app))
        finally:
            self.resources.close()
            self._socket.close()
            self.loop.close()
        if self._failure:
            raise self._failure

    def stop(self, failure: BaseException | None = None) -> None:
        """Abort the requests in flight, and make `run` return. Thread-safe."""
        self._failure = self._failure or failure
        with suppress(RuntimeError):  # the loop is already closed
            self.loop.call_soon_threadsafe(self._stop)

    def drain(self) -> None:
        """Reject new requests, and `stop` once none is in flight or --shutdown-timeout has passed. Thread-safe."""
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self._drain)

    @property
    def access(self) -> str:
        """For the startup log line."""
        return "with API keys" if self._state.admission.tenants.requires_key else "with no API key"

    def _announce_ready(self, names: Iterable[str]) -> None:
        gc.freeze()  # objects from startup are never freed, and would slow down every full collection
        logger.info("Ready: serving %s on %s, %s", ", ".join(names), self.url, self.access)

    async def _serve(self, app: ASGIApp) -> None:
        from octavo.server.uvicorn_server import UvicornServer

        background = asyncio.create_task(self._state.maintain())
        background.add_done_callback(self._stop_if_failed)
        try:
            server = UvicornServer(app, self._frontend_settings, self._tls, _BACKLOG, self._stopped, self._on_signal)
            await server.serve([self._socket])
        finally:
            background.cancel()
            await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()} | {background}, timeout=_CLEANUP_TIMEOUT)

    def _stop_if_failed(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            self.stop(task.exception())

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGTERM and not self._state.stopping:
            self.drain()
        else:
            self.stop()

    def _drain(self) -> None:
        admission, timeout = self._state.admission, self._frontend_settings.shutdown_timeout
        self._state.stopping = True
        for ctx in [ctx for ctx in admission.in_flight if ctx.background]:  # it runs again, here or elsewhere
            ctx.abort(shutting_down())
        if not admission.in_flight:
            return self._stop()
        logger.info("Draining: %d requests have up to %g s to finish", len(admission.in_flight), timeout)
        admission.on_idle = self._stop
        self.loop.call_later(timeout, self._stop)

    def _stop(self) -> None:
        self._state.stopping = True
        for ctx in list(self._state.admission.in_flight):
            ctx.abort(shutting_down())
        self._stopped.set()


def with_defaults(settings: _Settings) -> _Settings:
    """Fill in the host and the API key from the environment."""
    keys = settings.api_key
    if not keys and (key := os.environ.get("VLLM_API_KEY")) is not None:
        try:
            check_key(key)
        except ValueError as error:
            raise StartupError(f"VLLM_API_KEY {error}") from None
        keys = (key.strip(),)
    # The container images set OCTAVO_DEFAULT_HOST. OCTAVO_HOST would override a host in the user's --config.
    host = settings.host or os.environ.get("OCTAVO_DEFAULT_HOST", "").strip() or "127.0.0.1"
    return replace(settings, host=host, api_key=keys)


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Imports make many objects and little garbage, so collecting would only delay the start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # or the first collections would go through them all
        gc.enable()


def _tune_process() -> None:
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL)
    # The usual limit of 1,024 open files is far below --max-connections.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    keep_heaps_small()


def tls_context(settings: FrontendSettings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None

    def reject_encrypted_key() -> NoReturn:  # otherwise OpenSSL would prompt for the password
        raise StartupError("the TLS key is encrypted: give --ssl-keyfile a copy without a password")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs or ssl.CERT_NONE)
    flag = f"--ssl-certfile {settings.ssl_certfile} and its key"
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, reject_encrypted_key)
        if settings.ssl_ca_certs:
            flag = f"--ssl-ca-certs {settings.ssl_ca_certs}"
            context.load_verify_locations(settings.ssl_ca_certs)
        if settings.ssl_ciphers:
            flag = "--ssl-ciphers"
            context.set_ciphers(settings.ssl_ciphers)
    except OSError as error:
        raise StartupError(
            f"{flag} cannot be used ({error}): check the paths, and that the files are PEM and belong together"
        ) from None
    return context


def _bind_tcp(host: str, port: int) -> socket.socket:
    """Listens at once, without SO_REUSEPORT, so that a second server cannot take the port while this one loads."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
    except (OSError, ValueError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            message = f"port {port} on {host} is already in use: stop the other program, or choose another --port"
        else:
            message = f"cannot listen on port {port} of {host} ({error}): check --host and --port"
        raise StartupError(message) from None


def _bind_unix(path: str) -> socket.socket:
    """Replaces a socket file that a dead server left behind, but no other file."""
    try:
        if os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode):
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(path) == errno.ECONNREFUSED:
                    os.unlink(path)
        return socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"{path} is already in use: stop the other program, or choose another --uds") from None
        raise StartupError(f"cannot listen on {path} ({error}): check --uds") from None
