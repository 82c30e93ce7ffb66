"""A server for one trial, started from a config file just as the user will start it."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from octavo.bench.load import Endpoint, discover
from octavo.bench.tune.config import Choices, config_text
from octavo.core.errors import StartupError

# Other OCTAVO_ variables are flags, which are in the choices already and would win over a trial's.
_KEPT_VARIABLES = ("OCTAVO_CACHE_DIR", "OCTAVO_ISA")
_SECONDS_TO_STOP = 60
_LAST_WORDS = 600


@asynccontextmanager
async def trial_server(choices: Choices, hf_token: str | None = None) -> AsyncIterator[Endpoint]:
    """On a free loopback port. Raises StartupError, in the server's own words, if it does not start."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        endpoint = Endpoint(host="127.0.0.1", port=placeholder.getsockname()[1])
    with tempfile.TemporaryDirectory(prefix="octavo-tune-") as folder, open(Path(folder, "log"), "wb") as log:
        config = Path(folder, "config.yaml")
        config.write_text(config_text(choices), "utf-8")
        flags = ["--config", str(config), "--host", endpoint.host, "--port", str(endpoint.port)]
        process = subprocess.Popen(
            [sys.executable, "-m", "octavo", "serve", *flags], env=_environment(hf_token), stdout=log, stderr=log
        )
        try:
            async with aiohttp.ClientSession() as http:
                while not await _is_ready(http, endpoint):
                    if process.poll() is not None:
                        raise StartupError(_last_words(Path(log.name), process.returncode))
                    await asyncio.sleep(0.05)
            yield await discover(endpoint)
        finally:
            process.terminate()
            try:
                process.wait(_SECONDS_TO_STOP)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _environment(hf_token: str | None) -> dict[str, str]:
    def is_flag(name: str) -> bool:
        return name == "VLLM_API_KEY" or (name.startswith("OCTAVO_") and name not in _KEPT_VARIABLES)

    kept = {name: value for name, value in os.environ.items() if not is_flag(name)}
    return kept | ({"HF_TOKEN": hf_token} if hf_token else {})


async def _is_ready(http: aiohttp.ClientSession, endpoint: Endpoint) -> bool:
    with suppress(aiohttp.ClientError, asyncio.TimeoutError):
        async with http.get(f"{endpoint.root}/health") as response:
            return response.ok
    return False


def _last_words(log: Path, status: int) -> str:
    text = log.read_text(errors="replace").strip()
    _, explained, reason = text.rpartition("octavo: error: ")
    return reason if explained else f"the server ended with status {status}: {text[-_LAST_WORDS:]}"
