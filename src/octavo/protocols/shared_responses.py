"""Stored responses that outlive their server, in Redis or under --state-dir. All servers that use one see the same.

The limits and the order of eviction are those of `ResponseStore`. Every call may block.
"""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Protocol

import msgspec

from octavo.config.server_settings import FrontendSettings
from octavo.core.state import open_database, state_path
from octavo.protocols.errors import HttpError
from octavo.protocols.response_store import (
    MAX_AGE,
    MAX_BYTES,
    MAX_RESPONSES,
    ResponseStore,
    StoredResponse,
    unknown_response,
)

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the SQLite file

_PAUSE_AFTER_FAILURE = 2.0  # seconds in which the backend is not tried, so that few requests wait for a timeout

_SCHEMA = (
    "CREATE TABLE responses (owner TEXT, id TEXT, expires REAL, size INTEGER, value BLOB, PRIMARY KEY (owner, id))",
    "CREATE INDEX by_expiry ON responses (expires)",
    "CREATE INDEX by_owner ON responses (owner, expires)",
    "CREATE TABLE owners (owner TEXT PRIMARY KEY, count INTEGER, size INTEGER)",
    """CREATE TRIGGER added AFTER INSERT ON responses BEGIN
        INSERT OR IGNORE INTO owners VALUES (new.owner, 0, 0);
        UPDATE owners SET count = count + 1, size = size + new.size WHERE owner = new.owner;
    END""",
    """CREATE TRIGGER removed AFTER DELETE ON responses BEGIN
        UPDATE owners SET count = count - 1, size = size - old.size WHERE owner = old.owner;
        DELETE FROM owners WHERE owner = old.owner AND count = 0;
    END""",
)


class _Backend(Protocol):
    @property
    def failures(self) -> tuple[type[Exception], ...]:
        """What it raises when it cannot be reached or written."""

    def put(self, owner: str, id: str, value: bytes, now: float) -> None: ...

    def get(self, owner: str, id: str, remove: bool, cutoff: float) -> bytes | None:
        """None unless the response expires after `cutoff`."""


class SqliteResponses:
    failures = (sqlite3.Error,)

    def __init__(self, path: Path, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._db, self._lock = open_database(path, FORMAT_VERSION, _SCHEMA), threading.Lock()
        self._limits = {"count": max_responses, "size": max_bytes}

    def put(self, owner: str, id: str, value: bytes, now: float) -> None:
        with self._lock, self._db as db:
            db.execute("DELETE FROM responses WHERE expires <= ? OR (owner = ? AND id = ?)", (now, owner, id))
            db.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?)", (owner, id, now + MAX_AGE, len(value), value))
            for measure, limit in self._limits.items():
                while db.execute(f"SELECT total({measure}) FROM owners").fetchone()[0] > limit:
                    largest = f"SELECT owner FROM owners ORDER BY {measure} DESC LIMIT 1"
                    oldest = f"SELECT rowid FROM responses WHERE owner = ({largest}) ORDER BY expires LIMIT 1"
                    db.execute(f"DELETE FROM responses WHERE rowid = ({oldest})")

    def get(self, owner: str, id: str, remove: bool, cutoff: float) -> bytes | None:
        where = "FROM responses WHERE owner = ? AND id = ? AND expires > ?"
        with self._lock, self._db as db:
            row = db.execute(f"SELECT value {where}", (owner, id, cutoff)).fetchone()
            if row and remove:
                db.execute(f"DELETE {where}", (owner, id, cutoff))
        return row[0] if row else None

    def close(self) -> None:
        with self._lock:
            self._db.close()


class SharedResponseStore(ResponseStore):
    """While the backend fails, new responses are kept in this process's memory."""

    def __init__(self, backend: _Backend, clock: Callable[[], float] = time.time) -> None:
        super().__init__(clock=clock)
        self._backend = backend
        self._retry_at: float | None = None  # set while the backend is failing

    def put(self, owner: str, id: str, stored: StoredResponse) -> None:
        try:
            self._call(lambda: self._backend.put(owner, id, msgspec.msgpack.encode(stored), self._clock()))
        except HttpError:
            super().put(owner, id, stored)

    def get(
        self, owner: str, id: str, param: str | None = None, *, since: float = 0.0, remove: bool = False
    ) -> StoredResponse:
        try:
            return super().get(owner, id, param, since=since, remove=remove)
        except HttpError:
            if not id.isascii():  # it may not even be valid Unicode
                raise
        if (value := self._call(lambda: self._backend.get(owner, id, remove, self._cutoff(since)))) is None:
            raise unknown_response(id, param)
        return msgspec.msgpack.decode(value, type=StoredResponse)

    def _call(self, operation: Callable[[], bytes | None]) -> bytes | None:
        if self._clock() >= (self._retry_at or 0):
            try:
                value, self._retry_at = operation(), None
                return value
            except self._backend.failures as error:
                if self._retry_at is None:
                    logger.warning("Responses cannot be shared (%s), so this server keeps new ones in memory", error)
                self._retry_at = self._clock() + _PAUSE_AFTER_FAILURE
        raise HttpError(503, "the stored responses cannot be read now: try again shortly, or send the whole input")


def open_response_store(settings: FrontendSettings, resources: ExitStack) -> ResponseStore:
    """Conversations are written to disk only if --state-dir is given, and never to its default."""
    if settings.redis:
        from octavo.protocols.redis_responses import RedisResponses

        return SharedResponseStore(resources.enter_context(closing(RedisResponses(settings.redis))))
    if settings.state_dir:
        path = state_path(settings.state_dir, "responses.sqlite3")
        return SharedResponseStore(resources.enter_context(closing(SqliteResponses(path))))
    return ResponseStore()
