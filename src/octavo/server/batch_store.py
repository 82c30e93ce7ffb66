"""Files and batches on disk: a SQLite file, and beside it the contents of each file, named by its id.

A line's result is recorded in one transaction with its batch's counts, so a line is answered once however the server
stops. When a batch ends, its results move into an output file and an error file. Several processes may share the
folder. Every method blocks, and is thread-safe.
"""

import fcntl
import logging
import os
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeVar

import msgspec

from octavo.core.state import open_database
from octavo.protocols.errors import HttpError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the whole folder

MAX_AGE = 30 * 86400  # of a file, and of a batch
MAX_FILES = 10_000  # this and the next three are for each owner
MAX_STORED_BYTES = 4 << 30
MAX_BATCHES = 10_000
MAX_UNFINISHED_BATCHES = 100

_ORPHAN_AGE = 3600  # after this, contents without a record are from a process that died
_RESULTS_PER_READ = 256
_DATABASE = "batches.sqlite3"
_SCHEMA = (
    # `json` is the object that the API returns. The rowid gives the order of creation.
    "CREATE TABLE files (id TEXT UNIQUE, owner TEXT, expires_at INTEGER, bytes INTEGER, purpose TEXT, json BLOB)",
    """CREATE TABLE batches (
        id TEXT UNIQUE, owner TEXT, key_name TEXT, expires_at INTEGER, input TEXT, output_age INTEGER, json BLOB
    )""",
    "CREATE TABLE results (batch TEXT, line INTEGER, failed INTEGER, json BLOB, PRIMARY KEY (batch, line))",
    "CREATE INDEX files_by_owner ON files (owner)",
    "CREATE INDEX batches_by_owner ON batches (owner)",
    "CREATE INDEX unfinished ON batches (input) WHERE input IS NOT NULL",  # `input` is cleared when a batch ends
)
# Only for servers with a tenants file. `file` last listed the tenant, with the key ids in `keys`, separated by spaces.
_TENANTS_TABLE = "CREATE TABLE IF NOT EXISTS tenant_keys (owner TEXT PRIMARY KEY, file BLOB, keys TEXT, removed INT)"
_REUSED_NAMES_TABLE = "CREATE TABLE IF NOT EXISTS reused_names (owner TEXT PRIMARY KEY, since REAL)"

BatchStatus = Literal["failed", "in_progress", "completed", "expired", "cancelling", "cancelled"]


class FileObject(msgspec.Struct, kw_only=True, tag_field="object", tag="file"):
    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: str = "processed"


class RequestCounts(msgspec.Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchObject(msgspec.Struct, kw_only=True, tag_field="object", tag="batch"):
    id: str
    endpoint: str
    input_file_id: str
    completion_window: str
    status: BatchStatus
    created_at: int
    expires_at: int
    model: str | None = None
    metadata: dict[str, str] | None = None
    errors: dict[str, Any] | None = None
    request_counts: RequestCounts = msgspec.field(default_factory=RequestCounts)
    output_file_id: str | None = None
    error_file_id: str | None = None
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None

    def enter(self, status: BatchStatus) -> None:
        self.status = status
        setattr(self, f"{status}_at", int(time.time()))


class Submitter(NamedTuple):
    owner: str
    key_name: str | None  # for the record of usage


_Object = TypeVar("_Object", FileObject, BatchObject)
_TABLES = {FileObject: "files", BatchObject: "batches"}
Result = tuple[int, bool, bytes]  # the line's number, whether it failed, and its line of output


def not_found(kind: type[FileObject | BatchObject], id: str) -> HttpError:
    """Another owner's object gets the same 404 as one that does not exist."""
    name, table = kind.__struct_config__.tag, _TABLES[kind]
    return HttpError(404, f"there is no {name} `{id[:100]}`, or it has expired: GET /v1/{table} lists yours")


class BatchStore:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._db = open_database(folder / _DATABASE, FORMAT_VERSION, _SCHEMA)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def path(self, file_id: str) -> Path:
        """Only for an id that the store has returned."""
        return self._folder / file_id

    def get(self, kind: type[_Object], owner: str, id: str) -> _Object:
        with self._lock:
            return self._get(kind, owner, id)

    def page(
        self, kind: type[_Object], owner: str, after: str | None, limit: int, ascending: bool, purpose: str | None
    ) -> list[_Object]:
        table, (beyond, order) = _TABLES[kind], (">", "ASC") if ascending else ("<", "DESC")
        where = "owner = :owner AND expires_at > :now"
        if after:
            where += f" AND rowid {beyond} (SELECT rowid FROM {table} WHERE id = :after AND owner = :owner)"
        if purpose:
            where += " AND purpose = :purpose"
        values = {"owner": owner, "now": time.time(), "after": after, "purpose": purpose, "limit": limit}
        with self._lock:
            query = f"SELECT json FROM {table} WHERE {where} ORDER BY rowid {order} LIMIT :limit"
            return [msgspec.json.decode(json, type=kind) for (json,) in self._db.execute(query, values)]

    def add_file(self, owner: str, filename: str, content: IO[bytes], age: int) -> FileObject:
        id = f"file-{secrets.token_hex(12)}"
        try:
            with self._creating(id) as copy:
                shutil.copyfileobj(content, copy)
            file = self._describe(id, filename, "batch", age)
            with self._transaction():
                self._check_room(owner, file.bytes)
                self._insert_file(owner, file)
        except BaseException:
            self.path(id).unlink(missing_ok=True)
            raise
        return file

    def delete_file(self, owner: str, id: str) -> None:
        """A batch that is reading the file keeps its contents until it ends."""
        with self._transaction() as db:
            self._get(FileObject, owner, id)
            db.execute("UPDATE files SET expires_at = 0, json = NULL WHERE id = ?", (id,))
        self._remove_contents()

    def add_batch(self, owner: str, key_name: str | None, batch: BatchObject, output_age: int) -> None:
        with self._transaction() as db:
            self._get(FileObject, owner, batch.input_file_id)  # it may have been deleted meanwhile
            self._check_room(owner, 0)
            count, open = db.execute("SELECT count(*), count(input) FROM batches WHERE owner = ?", (owner,)).fetchone()
            if open >= MAX_UNFINISHED_BATCHES:
                raise HttpError(429, f"you have {open} unfinished batches, which is the limit: wait, or cancel one")
            if count >= MAX_BATCHES:
                oldest = "SELECT min(rowid) FROM batches WHERE owner = ? AND input IS NULL"
                db.execute(f"DELETE FROM batches WHERE rowid = ({oldest})", (owner,))
            input = None if batch.status == "failed" else batch.input_file_id
            row = (batch.id, owner, key_name, batch.created_at + MAX_AGE, input, output_age, msgspec.json.encode(batch))
            db.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def cancel(self, owner: str, id: str) -> BatchObject:
        with self._transaction():
            batch = self._get(BatchObject, owner, id)
            if batch.status == "in_progress":
                batch.enter("cancelling")
                self._update(batch)
            elif batch.status not in ("cancelling", "cancelled"):
                raise HttpError(409, f"the batch cannot be cancelled, because its status is already {batch.status}")
            return batch

    def unfinished(self) -> list[tuple[Submitter, BatchObject]]:
        """The oldest first."""
        with self._lock:
            rows = self._db.execute(
                "SELECT rowid, owner, key_name, json FROM batches WHERE input IS NOT NULL"
            ).fetchall()
        return [(Submitter(*who), msgspec.json.decode(json, type=BatchObject)) for _, *who, json in sorted(rows)]

    def claim(self, batch_id: str) -> IO[bytes] | None:
        """Until the result is closed or this process ends, no other can claim the batch. None if one already has."""
        lock = open(self.path(f"{batch_id}.lock"), "ab", opener=_private)  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return None
        return lock

    def answered(self, batch_id: str) -> set[int]:
        with self._lock:
            return {line for (line,) in self._db.execute("SELECT line FROM results WHERE batch = ?", (batch_id,))}

    def record(self, batch_id: str, results: Iterable[Result]) -> BatchObject:
        """Returns the batch as it now is. A line keeps its first result."""
        with self._transaction() as db:
            batch, changes = self._load(batch_id), db.total_changes
            for line, failed, json in results:
                row = (batch_id, line, failed, json)
                if db.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?)", row).rowcount:
                    batch.request_counts.failed += failed
                    batch.request_counts.completed += not failed
            if db.total_changes > changes:
                self._update(batch)
            return batch

    def finish(self, owner: str, batch_id: str, status: BatchStatus) -> BatchObject:
        """If this is interrupted, it can be called again."""
        began = int(time.time())
        with self._lock:
            (age,) = self._db.execute("SELECT output_age FROM batches WHERE id = ?", (batch_id,)).fetchone()
        output, errors = (self._write_results(batch_id, kind, age) for kind in ("output", "error"))
        with self._transaction() as db:
            batch = self._load(batch_id)
            batch.finalizing_at = began
            batch.enter("cancelled" if batch.status == "cancelling" else status)
            batch.output_file_id, batch.error_file_id = (file.id if file else None for file in (output, errors))
            self._update(batch)
            for file in filter(None, (output, errors)):
                self._insert_file(owner, file)
            db.execute("UPDATE batches SET input = NULL WHERE id = ?", (batch_id,))
            db.execute("DELETE FROM results WHERE batch = ?", (batch_id,))
        self.path(f"{batch_id}.lock").unlink(missing_ok=True)
        self._remove_contents()
        return batch

    def note_tenants(self, tenants_file: str, listed: Mapping[str, set[str]]) -> dict[str, float]:
        """`listed` has the keys of each owner in the tenants file. Returns the `Tenant.since` of those that have one.

        A name that left the file, and returns with none of its keys, is a new tenant and must not get the old one's
        data. Leaving alone proves nothing, since the file may have been read while it was being saved.
        Servers that share the folder may have different files, so a name can leave only the file that listed it.
        """
        file = os.fsencode(os.path.abspath(os.path.expanduser(tenants_file)))
        with self._transaction() as db:
            db.execute(_TENANTS_TABLE)
            db.execute(_REUSED_NAMES_TABLE)
            for owner, last_file, keys, removed in db.execute("SELECT * FROM tenant_keys").fetchall():
                all_keys_are_new = listed.get(owner) and listed[owner].isdisjoint(keys.split())
                if owner not in listed:
                    db.execute("UPDATE tenant_keys SET removed = 1 WHERE owner = ? AND file = ?", (owner, file))
                elif all_keys_are_new and removed:
                    db.execute("INSERT OR REPLACE INTO reused_names VALUES (?, ?)", (owner, time.time()))
                    for table in _TABLES.values():
                        db.execute(f"UPDATE {table} SET owner = 'removed ' || owner WHERE owner = ?", (owner,))
                elif all_keys_are_new and last_file == file:
                    logger.warning("The %s has all new keys, and keeps its data: give a new tenant a new name", owner)
            rows = [(owner, file, " ".join(keys)) for owner, keys in listed.items() if keys]
            db.executemany("INSERT OR REPLACE INTO tenant_keys VALUES (?, ?, ?, 0)", rows)
            return dict(db.execute("SELECT owner, since FROM reused_names"))

    def remove_expired(self) -> None:
        self._remove_contents()
        now = time.time()
        with self._transaction() as db:
            db.execute("DELETE FROM batches WHERE expires_at <= ? AND input IS NULL", (now,))
            db.execute("DELETE FROM files WHERE expires_at <= ? AND bytes IS NULL", (now - _ORPHAN_AGE,))
            known = {id for (id,) in db.execute("SELECT id FROM files")}
        for path in self._folder.glob("file-*"):
            if path.name not in known and path.stat().st_mtime < now - _ORPHAN_AGE:
                path.unlink()

    def _remove_contents(self) -> None:
        """Of the files that are deleted or expired. Their rows stay a while, as cursors for clients that are paging."""
        now, in_use = int(time.time()), "SELECT input FROM batches WHERE input IS NOT NULL"
        with self._transaction() as db:
            query = f"SELECT id FROM files WHERE expires_at <= ? AND bytes IS NOT NULL AND id NOT IN ({in_use})"
            for (id,) in db.execute(query, (now,)).fetchall():
                self.path(id).unlink(missing_ok=True)
                db.execute("UPDATE files SET expires_at = ?, bytes = NULL, json = NULL WHERE id = ?", (now, id))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db as db:
            db.execute("BEGIN IMMEDIATE")  # so that no other process writes between a read and a write
            yield db

    def _get(self, kind: type[_Object], owner: str, id: str) -> _Object:
        query = f"SELECT json FROM {_TABLES[kind]} WHERE id = ? AND owner = ? AND expires_at > ?"
        if not (row := id.isascii() and self._db.execute(query, (id, owner, time.time())).fetchone()):
            raise not_found(kind, id)
        return msgspec.json.decode(row[0], type=kind)

    def _load(self, batch_id: str) -> BatchObject:
        (json,) = self._db.execute("SELECT json FROM batches WHERE id = ?", (batch_id,)).fetchone()
        return msgspec.json.decode(json, type=BatchObject)

    def _update(self, batch: BatchObject) -> None:
        self._db.execute("UPDATE batches SET json = ? WHERE id = ?", (msgspec.json.encode(batch), batch.id))

    def _insert_file(self, owner: str, file: FileObject) -> None:
        row = (file.id, owner, file.expires_at, file.bytes, file.purpose, msgspec.json.encode(file))
        self._db.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?)", row)

    def _check_room(self, owner: str, added: int) -> None:
        query = "SELECT count(bytes), total(bytes) FROM files WHERE owner = ?"
        count, size = self._db.execute(query, (owner,)).fetchone()
        if count + bool(added) > MAX_FILES or size + added > MAX_STORED_BYTES:
            raise HttpError(413, f"you may store {MAX_FILES} files and {MAX_STORED_BYTES} bytes: delete some files")

    def _describe(self, id: str, filename: str, purpose: str, age: int) -> FileObject:
        now, size = int(time.time()), self.path(id).stat().st_size
        return FileObject(id=id, bytes=size, created_at=now, expires_at=now + age, filename=filename, purpose=purpose)

    def _write_results(self, batch_id: str, kind: str, age: int) -> FileObject | None:
        """None if there are no results of that kind. They are read in parts, so that other calls need not wait."""
        id, last = f"file-{batch_id.removeprefix('batch_')}-{kind}", 0
        query = "SELECT line, json FROM results WHERE batch = ? AND line > ? AND failed = ? ORDER BY line LIMIT ?"
        with self._creating(id) as file:
            while True:
                with self._lock:
                    rows = self._db.execute(query, (batch_id, last, kind == "error", _RESULTS_PER_READ)).fetchall()
                if not rows:
                    break
                file.writelines(json for _, json in rows)
                last = rows[-1][0]
        if not last:
            self.path(id).unlink()
            return None
        return self._describe(id, f"{batch_id}_{kind}.jsonl", "batch_output", age)

    @contextmanager
    def _creating(self, id: str) -> Iterator[IO[bytes]]:
        with open(self.path(id), "wb", opener=_private) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # before its record says that it exists


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
