"""What the HTTP benchmarks share: launching a server, requests that must succeed, prompts and tables."""

import argparse
import asyncio
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from octavo.bench import text as texts
from octavo.bench.client import stream_request
from octavo.bench.results import RequestRecord
from octavo.bench.text import BenchTokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_SECONDS_TO_STOP = 5


def make_parser(description: str | None, rounds: int | None = 3) -> argparse.ArgumentParser:
    """Call `parse_known_args` on the result: the remaining arguments are the server's flags."""
    parser = argparse.ArgumentParser(
        description=description, epilog="Any other flags go to `octavo serve`.", allow_abbrev=False
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="(default: %(default)s)")
    if rounds:
        parser.add_argument("--rounds", type=positive, default=rounds, help="repetitions (default: %(default)s)")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


class Names(argparse.Action):
    """Accepts names from `known`, separated by commas or spaces, or `all`."""

    def __init__(self, *arguments: Any, known: Iterable[str], **options: Any) -> None:
        self.known = list(known)
        super().__init__(*arguments, nargs="+", help=f"all, or some of {','.join(self.known)}", **options)

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, words: Any, *_: Any) -> None:
        names = " ".join(words).replace(",", " ").split()
        names = self.known if names == ["all"] else names
        if unknown := [name for name in names or [""] if name not in self.known]:
            raise argparse.ArgumentError(self, f"there is no {unknown[0]!r}: choose from {', '.join(self.known)}")
        setattr(namespace, self.dest, names)


class Reply(RequestRecord):
    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def tokens(self) -> int:
        return self.output_tokens


@dataclass
class Server:
    http: aiohttp.ClientSession
    port: int
    pid: int
    launched: float
    log: Path

    async def complete(self, prompt: Sequence[int], tokens: int, reply: Reply | None = None, **options: Any) -> Reply:
        """Exactly `tokens` tokens, greedy unless `options` say otherwise."""
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, **options}
        reply = await self._stream("/v1/completions", body, reply or Reply())
        if reply.tokens != tokens:
            sys.exit(f"asked for {tokens} tokens, but got {reply.tokens}")
        return reply

    async def chat(self, message: str | list[Any], most_tokens: int, **options: Any) -> Reply:
        body = {"messages": [{"role": "user", "content": message}], "max_tokens": most_tokens, **options}
        return await self._stream("/v1/chat/completions", body, Reply())

    async def burst(self, prompts: Sequence[Sequence[int]], tokens: int, **options: Any) -> tuple[float, list[Reply]]:
        """Send all prompts at once. Returns the seconds until the last one finishes, and the replies."""
        began = time.perf_counter()
        replies = await asyncio.gather(*(self.complete(prompt, tokens, **options) for prompt in prompts))
        return time.perf_counter() - began, replies

    async def is_ready(self) -> bool:
        with suppress(aiohttp.ClientConnectionError):
            async with self.http.get("/health") as response:
                return response.ok
        return False

    async def _stream(self, route: str, body: dict[str, Any], reply: Reply) -> Reply:
        common = {"model": "measured", "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        await stream_request(self.http, route, common | body, reply)
        if reply.error:
            sys.exit(f"{route} failed: {reply.error}")
        return reply


def serve(model: str, flags: Iterable[str], module: str = "octavo") -> AbstractAsyncContextManager[Server]:
    return launch(["serve", model, *flags, "--served-model-name", "measured"], module)


@asynccontextmanager
async def launch(
    words: Iterable[str], module: str = "octavo", port: int = 0, variables: Mapping[str, str] = {}
) -> AsyncIterator[Server]:
    """`octavo serve` or `octavo gateway`, by default on a free port. `variables` are added to its environment."""
    with socket.create_server(("127.0.0.1", port)) as placeholder:
        port = placeholder.getsockname()[1]
    command = [sys.executable, "-m", module, *words]
    # The server closes a connection that is idle for 5 s, and a request sent at that moment would fail.
    unlimited = {"connector": aiohttp.TCPConnector(limit=0, keepalive_timeout=2), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", **unlimited) as http:
        with tempfile.NamedTemporaryFile(suffix=".log") as log:
            launched = time.perf_counter()
            address = ["--host", "127.0.0.1", "--port", str(port)]
            process = subprocess.Popen([*command, *address], stdout=log, stderr=log, env={**os.environ, **variables})
            try:
                server = Server(http, port, process.pid, launched, Path(log.name))
                while not await server.is_ready():
                    if process.poll() is not None:
                        sys.exit(f"the server did not start:\n{server.log.read_text()}")
                    await asyncio.sleep(0.02)
                yield server
            finally:
                process.terminate()  # SIGKILL would leave its replicas' folder behind
                try:
                    process.wait(_SECONDS_TO_STOP)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()


def megabytes(pid: int, field: str) -> float | None:
    """VmRSS is the process's resident memory, and VmHWM its peak. Returns None if it is not available."""
    with suppress(OSError):
        if match := re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(match[1]) * 1024 / 1e6
    return None


def cpu_seconds(pid: int) -> float:
    """Linux only."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Prose(texts.ProseSampler):
    def __init__(self, model: str) -> None:
        super().__init__(BenchTokenizer.for_model(model).prose_ids)


def percentile(values: Sequence[float], percent: int) -> float | None:
    """By nearest rank, so it is always a value that occurred."""
    return sorted(values)[max(-(-len(values) * percent // 100) - 1, 0)] if values else None


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else 1000 * seconds


def print_table(rows: Sequence[dict[str, Any]]) -> None:
    """In Markdown, ready for the docs."""
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for first, *rest in lines:
        cells = [first.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))]
        print("| " + " | ".join(cells) + " |")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "" if value is None else str(value)
