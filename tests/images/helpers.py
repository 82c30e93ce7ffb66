"""Image files, and a web server on loopback that serves them."""

import base64
import io
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.server.helpers import PATIENCE
from tests.support.vision import random_image


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def b64(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{b64(image)}"


def image_url(image):
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else data_url(image)}}


def text(content):
    return {"type": "text", "text": content}


FERN, MOSS = random_image(90, 60), random_image(90, 60, seed=1)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.paths.append(self.path)
        if self.path == "/slow":
            site.release.wait(PATIENCE)
        with suppress(OSError):
            if self.path.startswith("/to/") or self.path == "/loop":
                self.send_response(302)
                self.send_header("location", unquote(self.path.removeprefix("/to/")))
                self.end_headers()
                return
            self.send_response(404 if self.path == "/missing" else 200)
            self.end_headers()  # with no length
            self.wfile.write(site.content)

    def log_message(self, *arguments):
        pass


class _Site(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def website():
    """It gives `content` for any path but /missing, /loop and /to/URL. /slow waits for `release`."""
    with _Site(("127.0.0.1", 0), _Handler) as site:
        site.paths, site.content, site.release = [], saved(FERN), threading.Event()
        site.port = site.server_address[1]
        site.url = f"http://127.0.0.1:{site.port}"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            site.release.set()
            site.shutdown()
