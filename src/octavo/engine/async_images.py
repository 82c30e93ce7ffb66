"""Loads a request's images on an event loop, for an `InputProcessor` that runs synchronously.

Only processing an input reveals its images. So the first attempt stops when it meets them, they are loaded, and a
second attempt gets them. No thread waits for a slow URL, and an input without images is processed once.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from octavo.core.errors import InvalidRequestError
from octavo.core.media import ProcessedImage
from octavo.engine.input_processor import InputProcessor

_Result = TypeVar("_Result")


class _NotLoaded(Exception):
    def __init__(self, sources: Sequence[object]) -> None:
        self.sources = sources


class AsyncImages:
    """The images of one request. See `ImageLoader.load` for `reserve`. `while_loading` is entered around that call."""

    def __init__(
        self,
        processor: InputProcessor,
        namespace: str,
        reserve: Callable[[int], None] = lambda size: None,
        while_loading: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._loader, self._namespace = processor.images, namespace
        self._reserve, self._while_loading = reserve, while_loading
        self._loaded: list[ProcessedImage] | InvalidRequestError | None = None

    def get(self, sources: Sequence[object]) -> Sequence[ProcessedImage]:
        """The processor's `load_images`."""
        if self._loaded is None:
            raise _NotLoaded(sources)
        if isinstance(self._loaded, InvalidRequestError):
            raise self._loaded  # from here, so that it is reported like any other fault of the input
        return self._loaded

    async def supply(
        self, process: Callable[[], Awaitable[_Result]], check: Callable[[], Awaitable[None]] | None = None
    ) -> _Result:
        """`process` passes `get` to the processor. `check` may refuse a request before its images are loaded."""
        try:
            return await process()
        except _NotLoaded as missing:
            sources = missing.sources
        assert self._loader
        if check:
            await check()
        try:
            with self._while_loading():
                self._loaded = await self._loader.load(sources, self._namespace, self._reserve)
        except InvalidRequestError as error:
            self._loaded = InvalidRequestError(str(error))  # without the traceback, which holds the pixels
        return await process()
