"""OpenAI's Files and Batch routes. A gateway serves them itself, and its replicas see only the lines."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from octavo.core.errors import InvalidRequestError
from octavo.protocols.base import JSON, HttpEndpoint, requested_model
from octavo.protocols.batch_lines import URLS, read_lines, request_of
from octavo.protocols.body import convert, read_body, read_fields
from octavo.protocols.errors import HttpError
from octavo.protocols.responses import Metadata
from octavo.server.auth import tenant_of
from octavo.server.base import BaseServer
from octavo.server.batch_runner import STORAGE_ERRORS
from octavo.server.batch_store import MAX_AGE, BatchObject, BatchStore, FileObject, not_found
from octavo.server.forms import read_form
from octavo.text.tokenizer import require_text

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 200 << 20
MAX_LINES = 50_000
MAX_LARGE_CALLS = 4  # uploads and validations of one owner at a time

_MAX_ERRORS = 100
_MAX_ID_CHARS = 512
_COMPLETION_SECONDS = 86400

_Kind = type[FileObject] | type[BatchObject]
_Handler = Callable[[BaseServer, Request, str], Awaitable[object]]  # the last argument is the owner
_large_calls: Counter[tuple[BaseServer, str]] = Counter()


class ExpiresAfter(msgspec.Struct):
    seconds: Annotated[int, msgspec.Meta(ge=3600, le=MAX_AGE)]
    anchor: Literal["created_at"] = "created_at"


class BatchBody(msgspec.Struct):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = "24h"
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None


class _UploadFields(msgspec.Struct):
    expires_after: ExpiresAfter = msgspec.field(default_factory=lambda: ExpiresAfter(MAX_AGE))


class _Paging(msgspec.Struct):
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)]
    after: str | None = None
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


async def _upload(server: BaseServer, request: Request, owner: str) -> FileObject:
    with _large_call(server, owner):
        async with read_form(server, request, MAX_FILE_BYTES, "split it") as (form, file):
            if form.get("purpose") != "batch":
                raise InvalidRequestError("purpose must be `batch`: this server has no other use for files", "purpose")
            if not file.size:
                raise InvalidRequestError("file is empty: write one request on each line", "file")
            expiry = {name: form[key] for name in ("anchor", "seconds") if (key := f"expires_after[{name}]") in form}
            age = convert({"expires_after": expiry} if expiry else {}, _UploadFields).expires_after.seconds
            store = await server.batches.store(create=True)
            assert store
            return await asyncio.to_thread(store.add_file, owner, (file.filename or "")[:255], file.file, age)


@contextmanager
def _large_call(server: BaseServer, owner: str) -> Iterator[None]:
    """Bounds the temporary files and the threads that one owner can hold."""
    if _large_calls[key := (server, owner)] >= MAX_LARGE_CALLS:
        message = f"you are already uploading or validating {MAX_LARGE_CALLS} files: try again when one has finished"
        raise HttpError(429, message, headers={"retry-after": "1"})
    _large_calls[key] += 1
    try:
        yield
    finally:
        _large_calls[key] -= 1
        if not _large_calls[key]:
            del _large_calls[key]


async def _store_with(server: BaseServer, kind: _Kind, id: str) -> BatchStore:
    if (store := await server.batches.store(create=False)) is None:
        raise not_found(kind, id)
    return store


async def _get(kind: Any, server: BaseServer, request: Request, owner: str) -> object:
    store = await _store_with(server, kind, id := request.path_params["id"])
    return await asyncio.to_thread(store.get, kind, owner, id)


async def _list(kind: Any, server: BaseServer, request: Request, owner: str) -> object:
    of_files = kind is FileObject
    paging = convert({"limit": 10_000 if of_files else 20, **request.query_params}, _Paging)
    found: list[Any] = []
    if store := await server.batches.store(create=False):
        ascending, purpose = paging.order == "asc", paging.purpose if of_files else None
        found = await asyncio.to_thread(store.page, kind, owner, paging.after, paging.limit + 1, ascending, purpose)
    data = found[: paging.limit]
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(found) > len(data)}


async def _content(server: BaseServer, request: Request, owner: str) -> Response:
    store = await _store_with(server, FileObject, id := request.path_params["id"])
    file = await asyncio.to_thread(store.get, FileObject, owner, id)
    return FileResponse(store.path(file.id), media_type="application/octet-stream", filename=file.filename or file.id)


async def _delete(server: BaseServer, request: Request, owner: str) -> object:
    store = await _store_with(server, FileObject, id := request.path_params["id"])
    await asyncio.to_thread(store.delete_file, owner, id)
    return {"id": id, "object": "file", "deleted": True}


async def _cancel(server: BaseServer, request: Request, owner: str) -> BatchObject:
    store = await _store_with(server, BatchObject, id := request.path_params["id"])
    return await asyncio.to_thread(store.cancel, owner, id)


async def _create(server: BaseServer, request: Request, owner: str) -> BatchObject:
    server.check_ready()
    body = convert(await read_fields(await read_body(request, server.settings.max_body_bytes)), BatchBody)
    if body.endpoint not in URLS:
        raise InvalidRequestError(f"endpoint must be {' or '.join(URLS)}", "endpoint")
    for name, value in (body.metadata or {}).items():
        require_text(name + value, "metadata")
    store = await _store_with(server, FileObject, body.input_file_id)
    file, now = await asyncio.to_thread(store.get, FileObject, owner, body.input_file_id), int(time.time())
    batch = BatchObject(
        id=f"batch_{secrets.token_hex(12)}",
        endpoint=body.endpoint,
        input_file_id=file.id,
        completion_window=body.completion_window,
        status="in_progress",
        created_at=now,
        expires_at=now + _COMPLETION_SECONDS,
        metadata=body.metadata,
    )
    with _large_call(server, owner):
        if errors := await asyncio.to_thread(_validate, server, batch, str(store.path(file.id))):
            batch.errors, batch.request_counts.total = {"object": "list", "data": errors}, 0
    batch.enter("failed" if errors else "in_progress")
    age = body.output_expires_after.seconds if body.output_expires_after else MAX_AGE
    await asyncio.to_thread(store.add_batch, owner, tenant_of(request.scope).key_name, batch, age)
    return batch


def _validate(server: BaseServer, batch: BatchObject, path: str) -> list[dict[str, Any]]:
    """Returns what is wrong with the input, and fills in the batch's model and its number of lines."""
    errors: list[dict[str, Any]] = []
    seen: dict[object, int] = {}  # the line of each custom_id
    counts = batch.request_counts

    def report(code: str, message: str, line: int | None, param: str | None = None) -> None:
        errors.append({"code": code, "message": _valid_text(message), "line": line, "param": param})

    for line in read_lines(path, batch.id, server.settings.max_body_bytes):
        counts.total += 1
        if counts.total > MAX_LINES:
            report("too_many_tasks", f"a batch may have at most {MAX_LINES} requests: split the file", line.number)
        if counts.total > MAX_LINES or len(errors) >= _MAX_ERRORS:
            break
        try:
            url, _ = request_of(fields := line.fields())
        except InvalidRequestError as error:
            report("invalid_line", str(error), line.number)
            continue
        custom_id, model = fields["custom_id"], requested_model(fields["body"])
        if len(str(custom_id)) > _MAX_ID_CHARS:
            report("invalid_line", f"custom_id may have at most {_MAX_ID_CHARS} characters", line.number, "custom_id")
        elif (first := seen.setdefault(custom_id, line.number)) != line.number:
            report("duplicate_custom_id", f"line {first} has the same custom_id: change one", line.number, "custom_id")
        elif url != batch.endpoint:
            report("mismatched_url", f"url must be the batch's endpoint, {batch.endpoint}", line.number, "url")
        elif not server.serves(model):
            message = f"there is no model `{str(model)[:200]}`: /v1/models lists them"
            report("model_not_found", message, line.number, "body.model")
        elif model and not batch.model:
            batch.model = _valid_text(model[:1024])
    if not counts.total:
        report("empty_file", "the file has no requests: write one on each line", None)
    return errors


def _valid_text(text: str) -> str:
    return text.encode(errors="replace").decode()


def _endpoint(method: str, path: str, summary: str, handler: _Handler, result: Any, body: Any = None) -> HttpEndpoint:
    async def handle(server: BaseServer, request: Request) -> Response:
        try:
            content = await handler(server, request, tenant_of(request.scope).owner)
        except STORAGE_ERRORS as error:
            logger.error("Files and batches cannot be stored: %s", error)
            raise HttpError(503, "files and batches cannot be stored now: the server's log says why") from None
        server.batches.wake()  # also after a read, which may be of a batch that a dead process has left
        return content if isinstance(content, Response) else Response(msgspec.json.encode(content), media_type=JSON)

    types = {"application/octet-stream": str} if result is bytes else {JSON: result}
    return HttpEndpoint(path=path, methods=(method,), summary=summary, handle=handle, body=body, response_types=types)


BATCH_ENDPOINTS = (
    _endpoint("POST", "/v1/files", "Upload a batch's input, as a form with `file` and `purpose`", _upload, FileObject),
    _endpoint("GET", "/v1/files", "List the caller's files", partial(_list, FileObject), dict),
    _endpoint("GET", "/v1/files/{id}", "Describe a file", partial(_get, FileObject), FileObject),
    _endpoint("GET", "/v1/files/{id}/content", "Download a file", _content, bytes),
    _endpoint("DELETE", "/v1/files/{id}", "Delete a file", _delete, dict),
    _endpoint("POST", "/v1/batches", "Run a file of requests on spare capacity", _create, BatchObject, BatchBody),
    _endpoint("GET", "/v1/batches", "List the caller's batches", partial(_list, BatchObject), dict),
    _endpoint("GET", "/v1/batches/{id}", "Describe a batch", partial(_get, BatchObject), BatchObject),
    _endpoint("POST", "/v1/batches/{id}/cancel", "Cancel a batch, and keep its results", _cancel, BatchObject),
)
