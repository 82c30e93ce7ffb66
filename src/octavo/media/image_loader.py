"""Turns a request's images into a model's tiles, and keeps recent results so that a repeated image is not decoded."""

import asyncio
import hashlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from octavo.config.settings import EngineSettings
from octavo.core.cancellation import run_in_thread
from octavo.core.errors import InvalidRequestError
from octavo.core.lru import LRUCache
from octavo.core.media import MediaItem, ProcessedImage
from octavo.core.platform import usable_cores
from octavo.media.fetch import MediaFetcher, check_size, is_remote
from octavo.media.image import decode_image, to_rgb
from octavo.models.encoder import ImageEncoder, Tile

MAX_REQUEST_BYTES = 1 << 30  # of one request's tiles

_CACHE_BYTES = 256 << 20
_MIN_CACHED_BYTES = 64 << 10  # what a tiny image counts as, which limits the number of entries
_IMAGES_AT_ONCE = 4  # of one request
# Few threads, since each may hold several copies of a large image. Cached images do not wait for them.
_DECODER_POOL = ThreadPoolExecutor(min(max(usable_cores() // 2, 2), 8), "octavo-image")

_PILLOW_LOCK = threading.Lock()  # an opened image reads its file on first use, and a request may list it twice

_Key = tuple[str, bytes]  # the cache namespace, which keeps tenants apart, and a hash of the file


class ImageLoader:
    """Thread-safe. A source is a URL or, from Python, a file's bytes, a Pillow image or an array of pixels."""

    def __init__(self, encoder: ImageEncoder, settings: EngineSettings) -> None:
        self.encoder = encoder
        self.max_images = settings.max_images
        self._fetcher = MediaFetcher(settings.allowed_local_media_path, settings.allowed_media_domains)
        self._cache = LRUCache[ProcessedImage](_CACHE_BYTES)
        self._lock = threading.Lock()

    async def load(
        self, sources: Sequence[object], namespace: str, reserve: Callable[[int], None] = lambda size: None
    ) -> list[ProcessedImage]:
        """`reserve` is told of memory that the calling task holds from then on. It may raise."""
        upcoming = (asyncio.create_task(self._load_one(source, namespace, reserve)) for source in sources)
        loading, images, total = deque(islice(upcoming, _IMAGES_AT_ONCE)), list[ProcessedImage](), 0
        try:
            while loading:
                try:
                    images.append(await loading.popleft())
                except InvalidRequestError as error:
                    raise InvalidRequestError(f"image {len(images) + 1} {error}") from None
                if (total := total + _size(images[-1])) > MAX_REQUEST_BYTES:
                    raise InvalidRequestError(
                        f"the images' pixels take more than {MAX_REQUEST_BYTES} bytes: send fewer"
                    )
                reserve(_size(images[-1]))
                loading += islice(upcoming, 1)
        finally:
            for task in loading:
                task.cancel()
            await asyncio.gather(*loading, return_exceptions=True)
        return images

    def load_blocking(self, sources: Sequence[object], namespace: str) -> list[ProcessedImage]:
        with ThreadPoolExecutor(1) as pool:  # this thread may have an event loop already, as in a notebook
            return pool.submit(asyncio.run, self.load(sources, namespace)).result()

    async def _load_one(self, source: object, namespace: str, reserve: Callable[[int], None]) -> ProcessedImage:
        if isinstance(source, str) and is_remote(source):
            source = await self._fetcher.download(source, reserve)
        content, digest = await run_in_thread(partial(self._read, source))
        key = namespace, digest
        return self._cached(key) or await run_in_thread(partial(self._process, content, key), _DECODER_POOL)

    def _read(self, source: object) -> tuple[bytes | Image.Image, bytes]:
        if isinstance(source, str):
            source = self._fetcher.read(source)
        if isinstance(source, bytes):
            check_size(len(source))
            return source, hashlib.sha256(source).digest()
        if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] in ((3,), (4,)):
            source = Image.fromarray(source)
        if not isinstance(source, Image.Image):
            raise InvalidRequestError(
                "must be a URL or, in Python, a Pillow image, a file's bytes or a uint8 array of [height, width, 3]"
            )
        with _PILLOW_LOCK:
            source.load()
        image = to_rgb(source)
        return image, _digest(np.asarray(image))

    def _process(self, content: bytes | Image.Image, key: _Key) -> ProcessedImage:
        if image := self._cached(key):  # another request may have brought it meanwhile
            return image
        pixels = decode_image(content) if isinstance(content, bytes) else content
        try:
            image = tuple(_as_item(part) if isinstance(part, Tile) else part for part in self.encoder.process(pixels))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"does not suit this model: {error}") from None
        with self._lock:
            self._cache.put(key, image, max(_size(image), _MIN_CACHED_BYTES))
        return image

    def _cached(self, key: _Key) -> ProcessedImage | None:
        with self._lock:
            return self._cache.get(key)


def _as_item(tile: Tile) -> MediaItem:
    pixels = np.ascontiguousarray(tile.pixels)
    return MediaItem(0, tile.length, _digest(pixels), pixels, tile.grid, tile.bidirectional)


def _digest(pixels: NDArray[np.uint8]) -> bytes:
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(pixels.data)
    return digest.digest()


def _size(image: ProcessedImage) -> int:
    return sum(part.data.nbytes for part in image if isinstance(part, MediaItem))
