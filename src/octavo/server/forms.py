"""Reads a multipart form with one file, which goes to a temporary file as it arrives."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from octavo.admission.context import RequestContext
from octavo.core.errors import InvalidRequestError
from octavo.media.temporary import TemporarySpace
from octavo.protocols.base import FORM
from octavo.protocols.errors import HttpError
from octavo.protocols.stream import interruptible
from octavo.server.base import BaseServer

_MAX_FIELDS = 32
_MAX_FIELD_BYTES = 64 << 10


@asynccontextmanager
async def read_form(
    server: BaseServer, request: Request, max_bytes: int, remedy: str
) -> AsyncIterator[tuple[FormData, UploadFile]]:
    """Yields the form and its part `file`. `remedy` is for a file of more than `max_bytes`."""
    headers, space = request.headers, TemporarySpace()
    if not headers.get("content-type", "").lower().startswith(FORM):
        raise InvalidRequestError(f"the body must be {FORM}, with the file in the part `file`")
    # A browser sends a form to any origin without asking first, so only a key would keep other sites out.
    if (origin := headers.get("origin")) and not server.admission.tenants.requires_key:
        allowed = {each.rstrip("/") for each in server.settings.allowed_origins}
        if not allowed & {"*", origin} and origin.partition("://")[2] != headers.get("host"):
            raise HttpError(403, "a web page from another origin may not upload files: add it to --allowed-origins")

    def check_size(size: int) -> None:
        if size > max_bytes:
            raise HttpError(413, f"the file is larger than {max_bytes} bytes: {remedy}", "file")

    async def parts() -> AsyncGenerator[bytes, None]:
        size = 0
        async for part in request.stream():
            check_size((size := size + len(part)) - 2 * _MAX_FIELD_BYTES)
            space.reserve(len(part))
            yield part

    check_size(int(headers.get("content-length", 0)) - 2 * _MAX_FIELD_BYTES)
    parser, form = MultiPartParser(headers, parts(), max_files=1, max_fields=_MAX_FIELDS), FormData()
    parser.max_part_size = _MAX_FIELD_BYTES
    try:
        try:
            with space.writing():
                form = await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise InvalidRequestError(f"the form is not valid ({error}): send one file, in the part `file`") from None
        except ClientDisconnect:
            raise InvalidRequestError("the connection closed before the body was complete") from None
        if not isinstance(file := form.get("file"), UploadFile):
            raise InvalidRequestError("file is missing: send it as a part of the form, with a filename", "file")
        check_size(file.size or 0)
        yield form, file
    finally:
        space.release()
        await form.close()


async def read_audio_form(server: BaseServer, request: Request, ctx: RequestContext, stack: AsyncExitStack) -> FormData:
    """Also fills in `ctx.fields`. The form stays open for as long as `stack`."""
    remedy = "compress or split it, or raise --max-audio-bytes"
    with interruptible(ctx):
        form, file = await stack.enter_async_context(
            read_form(server, request, server.settings.max_audio_bytes, remedy)
        )
    for name, value in form.multi_items():
        if name.endswith("[]") or name == "timestamp_granularities":
            ctx.fields[name.removesuffix("[]")] = [*form.getlist(name)]
        elif value:  # HTML forms send their blank fields too
            ctx.fields[name] = value
    ctx.fields["file"] = file.filename or ""
    return form
