"""Runs stored batches. Each line is a background request to this server's own routes, as the batch's tenant.

So a line is limited, charged, logged and routed like any request. An owner's batches run one after another, and
owners share the open lines by weight.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.types import ASGIApp

from octavo.admission import usage
from octavo.admission.tenants import Tenant
from octavo.config.server_settings import FrontendSettings
from octavo.core.errors import InvalidRequestError, StartupError
from octavo.core.state import state_path
from octavo.protocols.batch_lines import BatchLine, read_lines, request_of
from octavo.protocols.errors import EXPECTED_ERRORS
from octavo.server.auth import background_scope
from octavo.server.batch_store import BatchObject, BatchStatus, BatchStore, Result, Submitter
from octavo.server.in_process import post_in_process

if TYPE_CHECKING:
    from octavo.server.base import BaseServer

logger = logging.getLogger(__name__)

STORAGE_ERRORS = (OSError, sqlite3.Error, StartupError)

_POLL_INTERVAL = 1.0  # seconds; another process may cancel a batch, or die and leave one
_SWEEP_INTERVAL = 3600.0
_PAUSE_AFTER_FAILURE = 10.0
_MAX_RETRY_DELAY = 60.0
_MAX_ATTEMPTS = 3  # of a line that fails with a server error
_MAX_OPEN_CHARS = 64 << 20  # of one batch's open lines


class BatchRunner:
    app: ASGIApp  # the routes, without authentication

    def __init__(self, server: BaseServer) -> None:
        self._server, self._folder = server, _folder(server.settings)
        self._store: BatchStore | None = None
        self._opening = threading.Lock()
        self._changed = asyncio.Event()
        self._runs: dict[str, asyncio.Task[None]] = {}  # by batch id
        self._weights: dict[str, float] = {}  # of the owners whose lines are running
        server.admission.tenants.on_reload = self._note_tenants
        if os.path.exists(self._folder):  # so that a folder which cannot be read stops the server at once
            self._open()
        self._note_tenants()

    async def store(self, *, create: bool) -> BatchStore | None:
        """The folder is made for the first upload or tenant, so a server that has neither writes nothing."""
        if not self._store and (create or os.path.exists(self._folder)):
            await asyncio.to_thread(self._open)
            await asyncio.to_thread(self._note_tenants)
        return self._store

    def wake(self) -> None:
        """Look for batches to run."""
        self._changed.set()

    async def maintain(self) -> None:
        next_sweep = 0.0
        try:
            while True:
                self._changed.clear()
                delay = _POLL_INTERVAL if self._store else None
                try:
                    if store := self._store:
                        if time.monotonic() >= next_sweep:
                            next_sweep = time.monotonic() + _SWEEP_INTERVAL
                            await asyncio.to_thread(store.remove_expired)
                        if not await self._start_runs(store):
                            delay = _SWEEP_INTERVAL
                except STORAGE_ERRORS as error:
                    logger.error("The batches in %s cannot be read: %s", self._folder, error)
                    delay = _PAUSE_AFTER_FAILURE
                await _wait(self._changed, delay)
        finally:
            for task in self._runs.values():
                task.cancel()

    def window(self, tenant: Tenant) -> int:
        """How many lines of this tenant's batch may be open. Half of `max_concurrent` is left to its other requests."""
        self._weights[tenant.owner] = tenant.weight
        share = int(self._server.batch_window() * tenant.weight / sum(self._weights.values()))
        return max(1, min(share, tenant.max_concurrent // 2) if tenant.max_concurrent else share)

    def _open(self) -> BatchStore:
        try:
            with self._opening:
                self._store = self._store or self._server.resources.enter_context(closing(BatchStore(self._folder)))
                return self._store
        except OSError as error:
            raise StartupError(f"{self._folder} cannot be made ({error.strerror}): pass another --state-dir") from None

    def _note_tenants(self) -> None:
        """Also before any upload, since stored responses too must not reach a later tenant of the same name."""
        tenants, file = self._server.admission.tenants, self._server.settings.tenants
        listed = tenants.listed_keys()
        try:
            if file and (self._store or any(listed.values())):
                tenants.since = self._open().note_tenants(file, listed)
        except STORAGE_ERRORS as error:
            logger.warning("The tenants cannot be recorded, so do not reuse a removed one's name: %s", error)

    async def _start_runs(self, store: BatchStore) -> bool:
        """Returns whether any batch is unfinished."""
        running = set(self._runs)  # taken first, since the list may still show a batch whose run ends meanwhile
        unfinished, busy = await asyncio.to_thread(store.unfinished), set(self._weights)
        for submitter, batch in unfinished:
            owner, ending = submitter.owner, _ending(batch)
            if batch.id not in running and (ending or (owner not in busy and self._can_run(submitter, batch))):
                if claim := store.claim(batch.id):
                    self._runs[batch.id] = asyncio.create_task(self._run(store, submitter, batch, claim))
                busy.add(owner)
            elif batch.id in running:
                busy.add(owner)
        return bool(unfinished)

    def _can_run(self, submitter: Submitter, batch: BatchObject) -> bool:
        """If not, the batch waits: it may belong to another server that shares the folder."""
        try:
            self._server.check_ready()
        except EXPECTED_ERRORS:
            return False
        return _tenant(self._server, submitter) is not None and self._server.serves(batch.model)

    async def _run(self, store: BatchStore, submitter: Submitter, batch: BatchObject, claim: IO[bytes]) -> None:
        runs_lines = not _ending(batch)
        try:
            with claim:
                await _BatchRun(self._server, store, submitter, batch).run()
        except Exception as error:
            logger.error("%s is paused: %s", batch.id, error, exc_info=not isinstance(error, STORAGE_ERRORS))
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        finally:
            del self._runs[batch.id]
            if runs_lines:
                self._weights.pop(submitter.owner, None)
            self.wake()


class _BatchRun:
    """Runs a claimed batch until it ends, or until this server cannot go on with it."""

    def __init__(self, server: BaseServer, store: BatchStore, submitter: Submitter, batch: BatchObject) -> None:
        self._server, self._store, self._submitter, self._batch = server, store, submitter, batch
        self._tenant = partial(_tenant, server, submitter)
        self._open: dict[asyncio.Task[Result | None], int] = {}  # with each line's length
        self._stopped = asyncio.Event()
        # The window starts at one line and grows with each answer, so that no burst empties a tenant's rate limits.
        self._allowed = 1
        self._paused_until = 0.0

    async def run(self) -> None:
        await self._record([])
        if self._batch.status not in ("in_progress", "cancelling"):  # another process has just finished it
            return
        try:
            await self._run_lines()
        finally:
            self._stopped.set()
            if self._open:
                await asyncio.wait(self._open)
        await self._record_done()
        counts = self._batch.request_counts
        if counts.completed + counts.failed >= counts.total:
            await self._finish("completed")
        elif status := _ending(self._batch):
            await asyncio.to_thread(self._record_unanswered, status)
            await self._finish(status)

    async def _run_lines(self) -> None:
        lines = self._unanswered_lines()
        line = await asyncio.to_thread(next, lines, None)  # read ahead, so that a pause cannot delay the batch's end
        while not _ending(self._batch) and not self._server.stopping and (tenant := self._tenant()):
            self._allowed = min(self._allowed, self._server.batches.window(tenant))
            while line and self._has_room():
                self._open[asyncio.create_task(self._answer(line))] = len(line.text or "")
                line = await asyncio.to_thread(next, lines, None)
            if self._open:
                await asyncio.wait(self._open, timeout=_POLL_INTERVAL, return_when=asyncio.FIRST_COMPLETED)
            elif line is None:
                return
            else:
                await asyncio.sleep(_POLL_INTERVAL)
            await self._record_done()

    def _has_room(self) -> bool:
        has_memory = sum(self._open.values()) < _MAX_OPEN_CHARS
        return len(self._open) < self._allowed and has_memory and time.monotonic() >= self._paused_until

    def _unanswered_lines(self) -> Iterator[BatchLine]:
        answered, path = self._store.answered(self._batch.id), self._store.path(self._batch.input_file_id)
        for line in read_lines(str(path), self._batch.id, self._server.settings.max_body_bytes):
            if line.number not in answered:
                yield line

    async def _answer(self, line: BatchLine) -> Result | None:
        """None if the run stopped first."""
        try:
            fields = await asyncio.to_thread(line.fields)
            url, body = await asyncio.to_thread(request_of, fields)
        except InvalidRequestError as error:  # --max-body-bytes has been lowered since the batch was made
            return line.number, True, line.unanswered(None, "invalid_line", str(error))
        failures = 0
        while not self._stopped.is_set():
            if tenant := self._tenant():
                scope = background_scope(tenant)
                status, headers, content = await post_in_process(
                    self._server.batches.app, url, body, scope, self._stopped
                )
            else:
                status, headers, content = 503, Headers(), b""
            if status != 200 and self._stopped.is_set():
                break
            failures += status >= 500 and status != 503
            if not _should_retry(status, headers) or failures == _MAX_ATTEMPTS:
                self._pace(headers)
                encode = partial(_result, line, fields["custom_id"], status, content)
                return line.number, status != 200, await asyncio.to_thread(encode)
            self._allowed = max(1, self._allowed // 2)
            delay = headers.get("retry-after", "")
            await _wait(self._stopped, min(int(delay), _MAX_RETRY_DELAY) if delay.isdecimal() else _POLL_INTERVAL)
        return None

    def _pace(self, headers: Headers) -> None:
        """Leave half of each rate limit's bucket, which holds a minute's allowance, to the tenant's other requests."""
        until_full = max(float(headers.get(f"x-ratelimit-reset-{unit}", "0s")[:-1]) for unit in ("tokens", "requests"))
        if until_full > 30:
            self._paused_until = max(self._paused_until, time.monotonic() + until_full - 30)
            self._allowed = max(1, self._allowed // 2)
        else:
            self._allowed += 1

    async def _record_done(self) -> None:
        done = [task for task in self._open if task.done()]
        for task in done:
            del self._open[task]
        await self._record([result for task in done if (result := task.result())])

    async def _record(self, results: list[Result]) -> None:
        self._batch = await asyncio.to_thread(self._store.record, self._batch.id, results)

    def _record_unanswered(self, status: BatchStatus) -> None:
        results, message = [], f"the batch was {status} before this request was answered: send it in another batch"
        for line in self._unanswered_lines():
            custom_id = None if line.text is None else line.fields()["custom_id"]
            results.append((line.number, True, line.unanswered(custom_id, f"batch_{status}", message)))
        self._store.record(self._batch.id, results)

    async def _finish(self, status: BatchStatus) -> None:
        batch = await asyncio.to_thread(self._store.finish, self._submitter.owner, self._batch.id, status)
        counts = batch.request_counts
        logger.info("%s is %s: %d results, %d errors", batch.id, batch.status, counts.total, counts.failed)


def _tenant(server: BaseServer, submitter: Submitter) -> Tenant | None:
    """Looked up for each line, since keys expire and the tenants file may change."""
    return server.admission.tenants.find_owner(*submitter, usage.now())


def _ending(batch: BatchObject) -> BatchStatus | None:
    """The status with which an unfinished batch must end now, if any."""
    return "cancelled" if batch.status == "cancelling" else "expired" if time.time() >= batch.expires_at else None


def _should_retry(status: int, headers: Headers) -> bool:
    return (status == 429 or status >= 500) and headers.get("x-should-retry") != "false"


def _result(line: BatchLine, custom_id: object, status: int, content: bytes) -> bytes:
    try:
        body = json.loads(content)
    except ValueError:  # from a replica that is not octavo
        body = content.decode(errors="replace")
    return line.result(custom_id, status, body)


async def _wait(event: asyncio.Event, seconds: float | None) -> None:
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)


def _folder(settings: FrontendSettings) -> Path:
    """Unrelated servers share the default --state-dir, so there each address has a folder of its own."""
    address = hashlib.sha256(settings.uds.encode()).hexdigest()[:16] if settings.uds else settings.port
    return state_path(settings.state_dir, "batches" if settings.state_dir else f"batches-{address}")
