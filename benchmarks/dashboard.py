"""Takes docs/dashboard.png: Chromium's view of a real server, after three tenants have loaded it in waves."""

import asyncio
import io
import math
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np
import yaml
from PIL import Image
from playwright.async_api import async_playwright

from benchmarks.harness import launch, make_parser, positive

TENANTS = [
    {"name": "support-bot", "keys": ["support-bot"], "weight": 2},
    {"name": "search", "keys": ["search"]},
    {"name": "free-trial", "keys": ["free-trial"], "requests_per_minute": 2},
    {"name": "operator", "keys": ["operator"], "role": "admin"},
]
SYSTEM = (
    "You answer the customers of a bookshop. Be brief, kind and exact. Never guess a price or a date of delivery. "
    "If a question is about an order, ask for its number first. If it is about a book, suggest one more to read. "
)
TOPICS = ("tides", "bread", "chess", "glaciers", "paper", "bees", "railways", "violins", "comets", "tea", "maps")
QUESTION = "In one sentence, what does a web server do?"
# A hidden page does not poll, so the browser leaves the cores to the server.
SET_HIDDEN = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


async def load(url: str, users: int, seconds: float) -> None:
    """Runs until it is cancelled. The number of active users swells twice in `seconds`."""
    began = time.monotonic()

    async def use(http: aiohttp.ClientSession, user: int) -> None:
        draw = random.Random(user)
        while True:
            await asyncio.sleep(draw.uniform(0.1, 2))
            turn = (time.monotonic() - began) / seconds
            if user >= users * (0.25 + 0.75 * math.sin(1.6 * math.pi * turn) ** 2 * min(0.5 + turn, 1)):
                continue
            (tenant,) = draw.choices(("support-bot", "search", "free-trial"), (5, 3, 2))
            messages = [{"role": "system", "content": SYSTEM}] * (tenant == "support-bot")
            messages.append({"role": "user", "content": "Tell me about {} and {}.".format(*draw.sample(TOPICS, 2))})
            body = {"messages": messages, "max_tokens": draw.randint(80, 200), "ignore_eos": True, "stream": True}
            async with http.post("/v1/chat/completions", json=body, headers={"x-api-key": tenant}) as response:
                if response.status not in (200, 429, 503):
                    sys.exit(f"a request failed: {await response.text()}")
                await response.read()

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as http:
        await asyncio.gather(*(use(http, user) for user in range(users)))


async def photograph(url: str, users: int, seconds: int, theme: str) -> bytes:
    """The browser starts before the load, which it would disturb."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        size = {"width": 1440, "height": 900}
        page = await browser.new_page(viewport=size, device_scale_factor=1.5, color_scheme=theme)
        page.set_default_timeout(120_000)
        await page.goto(f"{url}/dashboard#{300 if seconds >= 180 else 60}")
        await page.fill("#key", "operator")
        await page.press("#key", "Enter")
        await page.fill("#message", QUESTION)
        await page.press("#message", "Enter")
        await page.wait_for_selector("#chat small:not(:empty)")
        await page.locator("#message").blur()
        await page.evaluate(SET_HIDDEN, True)
        loading = asyncio.create_task(load(url, users, seconds))
        if (await asyncio.wait([loading], timeout=seconds))[0]:
            loading.result()
        before = await page.inner_html("#tenants")
        await page.evaluate(SET_HIDDEN, False)
        await page.wait_for_function("before => document.getElementById('tenants').innerHTML !== before", arg=before)
        await page.evaluate("() => (window.fetch = () => new Promise(() => {}))")  # keeps that report on show
        loading.cancel()
        await asyncio.wait([loading])
        await page.wait_for_timeout(1000)  # the usage table comes separately, and lengthens the page
        print(await page.inner_text("#verdict"))
        return await page.screenshot(full_page=True)


def in_few_colours(png: bytes) -> Image.Image:
    """Keeps the 256 commonest exactly. Pillow's own palettes tint the flat areas."""
    pixels = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), np.int32)
    packed, places, counts = np.unique(pixels @ [1 << 16, 1 << 8, 1], return_inverse=True, return_counts=True)
    colours = packed[:, None] >> [16, 8, 0] & 255
    palette = colours[np.argsort(-counts)[:256]]
    nearest = np.array([((palette - colour) ** 2).sum(axis=1).argmin() for colour in colours], np.uint8)
    image = Image.fromarray(nearest[places].reshape(pixels.shape[:2]))
    image.putpalette(palette.astype(np.uint8).tobytes())
    return image


async def main() -> None:
    parser = make_parser(__doc__, rounds=None)
    parser.add_argument("--users", type=positive, default=6, help="at the peak (default: %(default)s)")
    parser.add_argument("--seconds", type=positive, default=70, help="of load (default: %(default)s)")
    parser.add_argument("--theme", choices=("light", "dark"), default="dark")
    parser.add_argument("--output", type=Path, default=Path("docs/dashboard.png"), help="(default: %(default)s)")
    options, flags = parser.parse_known_args()
    pool = ["--num-gpu-blocks-override", str(max(20 * options.users, 64))]  # so small that its use can be seen
    with tempfile.TemporaryDirectory() as folder:
        tenants = Path(folder, "tenants.yaml")
        tenants.write_text(yaml.safe_dump({"tenants": TENANTS}))
        files = ["--tenants", str(tenants), "--state-dir", folder]
        async with launch(["serve", options.model, *pool, *flags, *files]) as server:
            picture = await photograph(f"http://127.0.0.1:{server.port}", options.users, options.seconds, options.theme)
    in_few_colours(picture).save(options.output, optimize=True)
    print(f"{options.output}: {options.output.stat().st_size // 1000} KB")


if __name__ == "__main__":
    asyncio.run(main())
