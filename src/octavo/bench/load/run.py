"""Puts a load on a server."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from statistics import fmean
from time import perf_counter

import aiohttp

from octavo.bench.load.arrivals import schedule
from octavo.bench.load.connection import body_for, discover, is_chat, open_session, url_for
from octavo.bench.load.doubts import Pulse, counting_doubts
from octavo.bench.load.records import Prompt, Record
from octavo.bench.load.result import Result
from octavo.bench.load.scrape import Scraper
from octavo.bench.load.stream import stream
from octavo.bench.load_settings import MOST_CONNECTIONS, Endpoint, LoadSettings
from octavo.core.errors import StartupError

Listener = Callable[[Record], object]


async def run_load(
    endpoint: Endpoint,
    prompts: Sequence[Prompt],
    load: LoadSettings | None = None,
    *,
    seed: int = 0,
    on_end: Listener | None = None,
    stop: asyncio.Event | None = None,
) -> Result:
    """Send all the prompts, whatever `load.num_prompts` is; without a `load`, at once.

    The first `load.num_warmups` of them go first, unmeasured. `on_end` hears of each measured request. Setting `stop`
    ends the run, and requests in flight count as failed.
    """
    load = load or LoadSettings()
    warmups, prompts = prompts[: load.num_warmups], prompts[load.num_warmups :]
    if not prompts:
        raise StartupError("there are no prompts to measure: give more than --num-warmups")
    offsets = schedule(load, len(prompts), seed, fmean(len(prompt.turns) for prompt in prompts))
    if not (endpoint.served_model_name or endpoint.model):
        endpoint = await discover(endpoint)
    async with open_session(endpoint) as http:
        stop = stop or asyncio.Event()
        await _Sender(http, endpoint, load, None).send(warmups, None, stop)
        scraper = Scraper(http, endpoint.root)
        await scraper.scrape()
        sender, pulse = _Sender(http, endpoint, load, on_end), Pulse()
        watchers = [asyncio.create_task(scraper.keep_scraping()), asyncio.create_task(pulse.keep_ticking())]
        began = perf_counter()
        try:
            await sender.send(prompts, offsets, stop)
        finally:
            for watcher in watchers:
                watcher.cancel()
        result = Result(sender.records, began, perf_counter() - began, scraper.scrapes, interrupted=stop.is_set())
        result.warnings += pulse.doubts(result) + counting_doubts(result)
        if scraper.scrapes:
            await scraper.scrape()
    return result


class _Sender:
    def __init__(
        self, http: aiohttp.ClientSession, endpoint: Endpoint, load: LoadSettings, on_end: Listener | None
    ) -> None:
        self._http, self._endpoint, self._load, self._on_end = http, endpoint, load, on_end
        self._tasks: list[asyncio.Task[None]] = []
        self.records: list[Record] = []

    async def send(self, prompts: Sequence[Prompt], offsets: Sequence[float] | None, stop: asyncio.Event) -> None:
        if stop.is_set():
            return
        work = asyncio.create_task(self._closed_loop(prompts) if offsets is None else self._open_loop(prompts, offsets))
        stopped = asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([work, stopped], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            for task in (tasks := [work, stopped, *self._tasks]):
                task.cancel()
            await asyncio.wait(tasks)

    async def _closed_loop(self, prompts: Sequence[Prompt]) -> None:
        """Each connection is a user, whose next request is due when the last has ended."""

        async def user(waiting: Iterator[tuple[int, Prompt]], due: float) -> None:
            for index, prompt in waiting:
                await self._converse(index, prompt, due, None)
                due = perf_counter()

        waiting = enumerate(prompts)
        for _ in range(min(self._load.max_concurrency or MOST_CONNECTIONS, len(prompts))):
            self._tasks.append(asyncio.create_task(user(waiting, perf_counter())))
        await asyncio.gather(*self._tasks)

    async def _open_loop(self, prompts: Sequence[Prompt], offsets: Sequence[float]) -> None:
        """Prompts are due at their times, however the server is doing."""
        began, limit = perf_counter(), self._load.max_concurrency
        slots = asyncio.Semaphore(limit) if limit else None
        for index, (prompt, offset) in enumerate(zip(prompts, offsets, strict=True)):
            await _sleep_until(began + offset)
            self._tasks.append(asyncio.create_task(self._converse(index, prompt, began + offset, slots)))
        await asyncio.gather(*self._tasks)

    async def _converse(self, index: int, prompt: Prompt, due: float, slots: asyncio.Semaphore | None) -> None:
        chat = is_chat(self._endpoint, prompt)
        url, history = url_for(self._endpoint, chat), list(prompt.history)
        earlier_tokens, broken = 0, False
        for number, turn in enumerate(prompt.turns):
            if not broken:
                await _sleep_until(due)
            record = Record(due, input_tokens=earlier_tokens + turn.input_tokens, prompt=index, turn=number)
            record.forced_tokens = turn.output_tokens if turn.options.get("ignore_eos") else 0
            self.records.append(record)
            if broken:
                record.error, record.ended = "not sent, since an earlier turn failed", perf_counter()
            else:
                await self._request(url, body_for(self._endpoint, turn, history, chat), turn, record, slots)
                history += [{"role": "user", "content": turn.content}, {"role": "assistant", "content": record.text}]
                earlier_tokens = record.input_tokens + record.output_tokens
                broken = not record.ok
                due = record.ended + self._load.think_time
            if self._on_end:
                self._on_end(record)

    async def _request(
        self, url: str, body: dict[str, object], turn: Prompt, record: Record, slots: asyncio.Semaphore | None
    ) -> None:
        slot: AbstractAsyncContextManager[None] = slots or nullcontext()
        asked = perf_counter() if slots and slots.locked() else None
        try:
            async with slot:
                record.queued = perf_counter() - asked if asked else 0.0
                await stream(self._http, url, body, record, turn.headers)
        except asyncio.CancelledError:
            record.error, record.ended = "interrupted", perf_counter()
            raise


async def _sleep_until(moment: float) -> None:
    while (wait := moment - perf_counter()) > 0:  # uvloop rounds to milliseconds, and may wake early
        await asyncio.sleep(wait)
