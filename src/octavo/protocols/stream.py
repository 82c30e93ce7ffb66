"""The client's connection while a request runs: the response stream, and disconnects."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Receive, Scope, Send

from octavo.admission.context import RequestContext
from octavo.admission.errors import disconnected
from octavo.protocols.errors import HttpError, http_error

# A key in the ASGI scope for the HTTP server's own `send`. Middleware only needs to see how a response starts.
RAW_SEND = "octavo.send"


def note_failure(ctx: RequestContext, error: BaseException) -> HttpError:
    failure = http_error(error)
    ctx.status, ctx.outcome, ctx.error_code = failure.status, failure.outcome, failure.code
    return failure


def watch_for_disconnect(receive: Receive, ctx: RequestContext) -> asyncio.Task[None]:
    """Call it once the body has been read, and cancel the task before the response's last byte."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        ctx.abort(disconnected())

    return asyncio.create_task(watch())


class ResponseStream:
    """A response that opens at its first write, so that an earlier error can still set the status.

    Writes bypass the middleware.
    """

    def __init__(self, scope: Scope, send: Send, ctx: RequestContext, media_type: str) -> None:
        self.media_type = media_type
        self.opened = False
        self._ctx = ctx
        self._start = send
        self._send: Send = scope[RAW_SEND]
        self._written = True
        self._keep_alive_task: asyncio.Task[None] | None = None

    def keep_alive(self, seconds: float, filler: bytes) -> None:
        """Write `filler` when the stream is idle, so that no proxy closes it."""
        if seconds and not self._keep_alive_task:
            self._keep_alive_task = asyncio.create_task(self._send_keep_alives(seconds, filler))

    def stop(self) -> None:
        if self._keep_alive_task:
            self._keep_alive_task.cancel()
            self._keep_alive_task = None  # its traceback leads back here, and a cycle would keep the request's body

    async def open(self) -> None:
        if not self.opened:
            self.opened = True
            named = {"content-type": self.media_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
            headers = [(name.encode(), text.encode("latin-1")) for name, text in (named | self._ctx.headers).items()]
            await self._start({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, body: bytes) -> None:
        if not self.opened:
            await self.open()
        self._written = True
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def end(self, body: bytes) -> None:
        self.stop()
        await self.open()
        await self._send({"type": "http.response.body", "body": body})

    async def _send_keep_alives(self, seconds: float, filler: bytes) -> None:
        """Checks twice per interval, so that writing a token needs no timer reset."""
        while True:
            self._written = False
            await asyncio.sleep(seconds / 2)
            if not self._written:
                await self.write(filler)


@contextmanager
def interruptible(ctx: RequestContext) -> Iterator[None]:
    """If the request is aborted, as when its client disconnects, what is awaited inside is cancelled."""
    ctx.check()
    task = asyncio.current_task()
    assert task
    ctx.on_abort = task.cancel
    try:
        yield
    except asyncio.CancelledError:
        ctx.check()
        raise
    finally:
        ctx.clear_callbacks()
