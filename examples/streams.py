"""Twenty chats stream side by side, to show that one server answers them all at once.

octavo serve HuggingFaceTB/SmolLM2-360M-Instruct
python examples/streams.py
"""

import argparse
import asyncio
import json
import os
import shutil
import sys
import textwrap
import time
import unicodedata
from dataclasses import dataclass
from itertools import cycle, islice

import aiohttp

TOPICS = (
    "tides, yeast, rainbows, magnets, glaciers, vaccines, chess, volcanoes, bees, inflation, "
    "comets, bridges, jazz, coral, sleep, compilers, monsoons, tea, origami, echoes"
)
LEAST_PANE_WIDTH = 20
FRAME_SECONDS = 0.1


@dataclass
class Pane:
    topic: str
    text: str = ""
    tokens: int = 0
    first_token: float | None = None  # seconds
    state: str = "waiting"

    def lines(self, width: int, height: int) -> list[str]:
        """A heading, and the end of the text."""
        body = textwrap.wrap(one_cell_each(self.text), width)[-(height - 1) :]
        heading = f"{self.topic}: {self.state} ".ljust(width, "-")[:width]
        return [line.ljust(width) for line in (heading, *body, *[""] * (height - 1 - len(body)))]


def one_cell_each(text: str) -> str:
    """A model's output must not move the cursor, and a wide or combining character would bend the columns."""

    def shown(character: str) -> str:
        odd = unicodedata.category(character)[0] in "CM" or unicodedata.east_asian_width(character) in "WF"
        return "?" if odd else character

    return "".join(map(shown, " ".join(text.split())))


def frame(panes: list[Pane], seconds: float) -> str:
    width, height = shutil.get_terminal_size((120, 30))
    columns = max(min(width // LEAST_PANE_WIDTH, 5, len(panes)), 1)
    rows = [panes[start : start + columns] for start in range(0, len(panes), columns)]
    size = max(width // columns - 2, 1), max((height - 2) // len(rows), 2)
    lines = ["  ".join(parts) for row in rows for parts in zip(*(pane.lines(*size) for pane in row), strict=True)]
    tokens, done = sum(pane.tokens for pane in panes), sum(pane.state == "done" for pane in panes)
    waits = [pane.first_token for pane in panes if pane.first_token is not None]
    status = f"{done} of {len(panes)} done, {tokens} tokens, {tokens / seconds:.0f} a second"
    return "\n".join([*lines, status + (f", slowest first token {max(waits):.2f} s" if waits else "")])


async def stream(http: aiohttp.ClientSession, url: str, request: dict, pane: Pane) -> None:
    message = {"role": "user", "content": f"Explain {pane.topic} in a short paragraph."}
    usage = {"include_usage": True, "continuous_usage_stats": True}
    body, sent = request | {"messages": [message], "stream": True, "stream_options": usage}, time.perf_counter()
    try:
        async with http.post(f"{url}/v1/chat/completions", json=body) as response:
            if not response.ok:
                raise RuntimeError(f"{response.status}: {await response.text()}")
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
                    raise RuntimeError(chunk["error"]["message"])
                pane.text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                pane.tokens = chunk["usage"]["completion_tokens"]
                if pane.tokens and pane.first_token is None:
                    pane.first_token, pane.state = time.perf_counter() - sent, "writing"
        pane.state = "done"
    except (aiohttp.ClientError, RuntimeError) as error:
        pane.text, pane.state = str(error), "failed"


async def run(arguments: argparse.Namespace) -> list[Pane]:
    panes = [Pane(topic) for topic in islice(cycle(TOPICS.split(", ")), arguments.streams)]
    url = arguments.url.rstrip("/")
    request = {"max_tokens": arguments.max_tokens} | ({"model": arguments.model} if arguments.model else {})
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("OPENAI_API_KEY")) else {}
    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(headers=headers, **unlimited) as http:
        began, live = time.perf_counter(), sys.stdout.isatty()
        running = {asyncio.create_task(stream(http, url, request, pane)) for pane in panes}
        print("\x1b[2J" * live, end="")
        while running:
            _, running = await asyncio.wait(running, timeout=FRAME_SECONDS)
            picture = frame(panes, time.perf_counter() - began)
            if live:  # from the top left, clearing what is left of each line
                print("\x1b[H" + picture.replace("\n", "\x1b[K\n") + "\x1b[K", flush=True)
            elif not running:
                print(picture)
    return panes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="(default: %(default)s)")
    parser.add_argument("--model", help="(default: the server's first)")
    parser.add_argument("--streams", type=int, default=20, help="(default: %(default)s)")
    parser.add_argument("--max-tokens", type=int, default=96, help="(default: %(default)s)")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(errors="replace")
    if arguments.streams < 1:
        parser.error("--streams must be at least 1")
    if failed := [pane for pane in asyncio.run(run(arguments)) if pane.state != "done"]:
        sys.exit(f"{len(failed)} streams failed ({one_cell_each(failed[0].text)}): is octavo serving at that --url?")


if __name__ == "__main__":
    main()
