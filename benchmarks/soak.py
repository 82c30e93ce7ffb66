"""A soak test: mixed and misbehaving clients on a gateway and two replicas, each of five models in too little memory.

One replica is killed again and again. The test fails unless every answer matches what the same request got alone, the
record of usage adds up, memory is flat after warm-up, and every gauge returns to zero.

    python -m benchmarks.soak --minutes 30
"""

import argparse
import asyncio
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import Server, cpu_seconds, launch, positive, print_table
from benchmarks.soak_models import memory_budget, write_models
from benchmarks.soak_requests import Ask, BrokenAnswerError, make_asks

ADMIN = "the-admin-key"
QUOTA_PER_MINUTE = 1000  # of the run
MODEL_WEIGHTS = {"chat": 4, "vision": 3, "embedder": 2, "reranker": 2, "whisper": 1}  # how often each ask is drawn
GAUGES = {
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "octavo_model_requests_waiting",
    "octavo_requests_in_flight",
    "octavo_queued_tokens",
    "octavo_pool_requests_running",
    "octavo_pool_requests_waiting",
    "octavo_replica_requests_in_flight",
    "octavo_replica_outstanding_tokens",
}
EVENTS = {  # A run in which one of these never happens has proved too little.
    "preemptions": "vllm:num_preemptions_total",
    "accepted draft tokens": "vllm:spec_decode_num_accepted_tokens_total",
    "tokens restored from disk": "vllm:external_prefix_cache_hits_total",
    "models swapped out": "octavo_model_unloads_total:memory",
    "failovers": "octavo_failovers_total",
}
PERIOD = 10  # seconds; the clients work and rest together, so that memory runs short even at a low mean load
MAX_GROWTH_MB = 16
# glibc gives threads arenas of their own, and each keeps up to 8 MB of free memory even after `malloc_trim`. Together
# they can grow by more than `MAX_GROWTH_MB` before they level off. A single arena is trimmed whole.
ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}
# Resident memory hides a small leak, since the heap fragments and the dashboard's history takes an hour to fill its
# 3 MB. Neither adds allocations. Garbage that awaits collection adds thousands, and new prompts add a few for routing.
SPARE_ALLOCATIONS, MAX_ALLOCATIONS_PER_REQUEST = 10_000, 0.5
TIMEOUT = 600  # seconds; a response that takes longer counts as lost

Usage = Counter[tuple[str, str, str]]  # by tenant, model and column


def make_tenants(minutes: float) -> list[dict[str, Any]]:
    """Only `impatient` cancels, so the usage of the others is known exactly."""
    limits: dict[str, dict[str, int]] = {
        "light": {},
        "heavy": {"weight": 3, "tokens_per_minute": 100_000_000, "tokens_per_month": 10_000_000_000},
        "narrow": {"max_concurrent": 1},
        "capped": {"tokens_per_day": int(QUOTA_PER_MINUTE * minutes) + 1},
        "impatient": {},
        "alone": {},
    }
    return [{"name": name, "keys": [name], **limit} for name, limit in limits.items()]


def key(tenant: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {tenant}"}


class Soak:
    """The clients, and what they know."""

    def __init__(self, gateway: Server, asks: list[Ask]) -> None:
        self.gateway, self.asks = gateway, asks
        self.expected: dict[Ask, str] = {}
        self.costs: dict[Ask, Counter[str]] = {}
        self.answered: Usage = Counter()
        self.unfinished: Usage = Counter()  # the most that responses which were cut short can have cost
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self._first_day = time.strftime("%F", time.gmtime())

    async def learn_answers(self) -> None:
        for ask in sorted(self.asks, key=lambda ask: ask.model):
            before = await self.recorded_usage()
            async with self._post(ask, "alone", stream=False) as response:
                if not response.ok:
                    sys.exit(f"{ask} failed on an idle server: {await response.text()}")
                self.expected[ask] = ask.answer(await response.read(), stream=False).text
            await raised_gauges(self.gateway)  # its usage is complete when it is no longer in flight
            added = await self.recorded_usage() - before
            self.costs[ask] = Counter({column: count for (_, _, column), count in added.items()})
            self.answered += self._cost(ask, "alone")

    async def recorded_usage(self) -> Usage:
        days = {"start": self._first_day, "end": time.strftime("%F", time.gmtime()), "group_by": "tenant,model"}
        async with self.gateway.http.get("/admin/usage", params=days, headers=key(ADMIN)) as response:
            rows = (await response.json())["data"]
        columns = ("requests", "prompt_tokens", "completion_tokens")
        return Counter({(row["tenant"], row["model"], column): row[column] for row in rows for column in columns})

    async def usage_faults(self) -> list[str]:
        recorded = await self.recorded_usage()
        return [
            f"the record has {recorded[row]} for {row}, but answers had {self.answered[row]}"
            f" and unfinished ones at most {self.unfinished[row]}"
            for row in recorded | self.answered
            if not 0 <= recorded[row] - self.answered[row] <= self.unfinished[row]
        ]

    async def client(self, seed: int, began: float, until: float, busy: float) -> None:
        draw, weights = random.Random(seed), [MODEL_WEIGHTS[ask.model] for ask in self.asks]
        while (elapsed := time.monotonic() - began) < until:
            if elapsed % PERIOD > busy * PERIOD:
                await asyncio.sleep(min(PERIOD - elapsed % PERIOD, until - elapsed))
                continue
            act = draw.choices([self._read, self._read_slowly, self._cancel, self._misuse], [5, 1, 2, 2])[0]
            ask = draw.choices(self.asks, weights)[0]
            # A transcript has no `max_tokens`, so it could overdraw the quota.
            tenant = draw.choice(["light", "heavy", "heavy", "narrow", "light" if ask.model == "whisper" else "capped"])
            try:
                self.counts[await act(ask, tenant, draw)] += 1
            except (BrokenAnswerError, aiohttp.ClientError, asyncio.TimeoutError) as error:
                self.faults.append(f"{ask.model}, {ask.protocol}, {act.__name__.strip('_')}: {error!r:.1000}")
                print(time.strftime("%X"), self.faults[-1], file=sys.stderr, flush=True)
                await asyncio.sleep(0.5)

    def _cost(self, ask: Ask, tenant: str) -> Usage:
        return Counter({(tenant, ask.model, column): count for column, count in self.costs[ask].items()})

    def _post(
        self, ask: Ask, tenant: str, stream: bool, seconds: float = TIMEOUT, **options: Any
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        headers = key(tenant) | {"Content-Type": ask.content_type}
        usual = {"data": ask.body(stream), "headers": headers, "timeout": aiohttp.ClientTimeout(seconds)}
        return self.gateway.http.post(ask.route(stream), **usual | options)

    async def _read(self, ask: Ask, tenant: str, draw: random.Random, pause: float = 0) -> str:
        stream, content, kills = ask.can_stream and (bool(pause) or draw.random() < 0.6), b"", self.counts["kills"]
        async with self._post(ask, tenant, stream, read_bufsize=256 if pause else 65536) as response:
            async for part in response.content.iter_chunked(512 if pause else 65536):
                content += part
                await asyncio.sleep(pause)
        if tenant == "capped" and b"the quota of" in content:  # after a keep-alive comment, it is an error event
            return "over a quota"
        if response.status == 429 and tenant in ("narrow", "capped"):
            return "over a rate limit" if tenant == "narrow" else "over a quota"
        if response.status != 200:
            raise BrokenAnswerError(f"status {response.status}: {content!r}")
        if ask.model == "whisper" and b'data: {"error"' in content and self.counts["kills"] > kills:
            self.unfinished += self._cost(ask, tenant)  # a transcript's stream cannot be resumed
            return "transcripts that a kill ended with an error"
        self.answered += self._cost(ask, tenant)
        text, usage = ask.answer(content, stream)
        if text != self.expected[ask]:
            raise BrokenAnswerError(f"{text!r:.400} in place of {self.expected[ask]!r:.400}")
        if any(count != self.costs[ask][column] for column, count in usage.items()):
            raise BrokenAnswerError(f"the usage {usage} in place of {self.costs[ask]}")
        return f"right, {ask.model}"

    async def _read_slowly(self, ask: Ask, tenant: str, draw: random.Random) -> str:
        return await self._read(ask, tenant, draw, pause=draw.uniform(0.01, 0.1))

    async def _cancel(self, ask: Ask, tenant: str, draw: random.Random) -> str:
        """At a random time, which may find it queued, in prefill or decoding; or else after some of its chunks."""
        stream = ask.can_stream and draw.random() < 0.7
        by_chunks = stream and draw.random() < 0.5
        seconds, chunks = (TIMEOUT, draw.randint(1, 6)) if by_chunks else (10 ** draw.uniform(-3, 0.5), -1)
        self.unfinished += self._cost(ask, "impatient")
        with suppress(*() if by_chunks else (asyncio.TimeoutError,)):
            async with self._post(ask, "impatient", stream, seconds=seconds) as response:
                while chunks and await response.content.readany():
                    chunks -= 1
                if response.content.is_eof():
                    return "ended before its cancellation"
                response.close()
        return "cancelled"

    async def _misuse(self, ask: Ask, tenant: str, draw: random.Random) -> str:
        stream = ask.can_stream and draw.random() < 0.5
        stranger = draw.random() < 0.15
        body = ask.body(stream) if stranger else ask.spoiled(stream, draw)
        async with self._post(ask, "stranger" if stranger else tenant, stream, data=body) as response:
            content = await response.read()
        if not 400 <= response.status < 500 or b'"error"' not in content:
            raise BrokenAnswerError(f"status {response.status} for the bad request {body[:200]!r}: {content[:200]!r}")
        return "refused"


class Cluster:
    """A gateway, a replica that stays, and one that is killed."""

    def __init__(self, stack: AsyncExitStack) -> None:
        self.servers: dict[str, Server] = {}
        self._stack, self._victim = stack, AsyncExitStack()
        self._serve: list[str] = []

    async def start(self, options: argparse.Namespace, flags: list[str]) -> None:
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        await self._stack.enter_async_context(self._victim)
        (tenants := folder / "tenants.yaml").write_text(json.dumps({"tenants": make_tenants(options.minutes)}))
        self._serve = ["serve", "--models", *map(json.dumps, write_models(folder, options.tiny)), "--threads", "1"]
        self._serve += ["--memory-budget", memory_budget(options.tiny), "--api-key", ADMIN, "--admin-key", ADMIN]
        self._serve += ["--kv-cache-dir", str(folder), "--kv-cache-dir-size", "32M", *flags]
        self.servers["replica"] = await self._stack.enter_async_context(launch(self._serve, variables=ONE_ARENA))
        if "holds all models at once" in self.servers["replica"].log.read_text():
            sys.exit("no model would be swapped out: lower the memory budget in soak_models.py")
        self.servers["killed replica"] = await self._victim.enter_async_context(launch(self._serve))
        gateway = ["gateway", "--upstream", *(f"http://127.0.0.1:{server.port}" for server in self.servers.values())]
        gateway += ["--upstream-api-key", ADMIN, "--admin-key", ADMIN, "--tenants", str(tenants)]
        self.servers["gateway"] = await self._stack.enter_async_context(launch([*gateway, "--state-dir", str(folder)]))

    async def kill_and_restart(self, soak: Soak, began: float, seconds: float, kills: int) -> None:
        for index in range(kills):
            await asyncio.sleep(began + seconds * (index + 0.5) / kills - time.monotonic())
            victim = self.servers["killed replica"]
            while not (await scrape(victim))["vllm:num_requests_running"] and time.monotonic() < began + seconds:
                await asyncio.sleep(0.2)
            soak.counts["kills"] += 1
            os.kill(victim.pid, signal.SIGKILL)
            soak.faults += logged_errors("killed replica", victim)
            await self._victim.aclose()
            restarted = launch(self._serve, port=victim.port)
            self.servers["killed replica"] = await self._victim.enter_async_context(restarted)


async def scrape(server: Server) -> Counter[str]:
    """Each metric, summed over its labels, and as `metric:reason` for each of its reasons."""
    totals: Counter[str] = Counter()
    async with server.http.get("/metrics", headers=key(ADMIN), raise_for_status=True) as response:
        for family in text_string_to_metric_families(await response.text()):
            for sample in family.samples:
                for name in (sample.name, f"{sample.name}:{sample.labels.get('reason')}"):
                    totals[name] += abs(sample.value)  # type: ignore[assignment]
    return totals


async def raised_gauges(server: Server) -> dict[str, float]:
    """A cancelled request is freed only at the next step, so they get some time."""
    for _ in range(300):
        totals = await scrape(server)
        if not (raised := {name: totals[name] for name in GAUGES if totals[name]}):
            break
        await asyncio.sleep(0.1)
    return dict(raised)


def logged_errors(name: str, server: Server) -> list[str]:
    _, *tracebacks = server.log.read_text().split("Traceback (most recent call last)")
    return [f"the {name} logged a traceback{text[:3000]}" for text in tracebacks]


async def resting_megabytes(server: Server) -> float:
    """Resident memory with every model unloaded. Under load, it mostly shows which models happen to be loaded."""
    for _ in range(100):
        totals = await scrape(server)
        if totals["octavo_model_unloads_total"] == totals["octavo_model_loads_total"]:  # counted once it is freed
            break
        for model in MODEL_WEIGHTS:
            async with server.http.post("/api/generate", json={"model": model, "keep_alive": 0}, headers=key(ADMIN)):
                await asyncio.sleep(0.1)
    else:
        sys.exit("the replica did not unload its models")
    return float(psutil.Process(server.pid).memory_info().rss / 1e6)


def growth(sizes: list[float]) -> float:
    """From the end of the warm-up to the end."""
    return sizes[-1] - sizes[max(len(sizes) // 3 - 1, 0)]


def leaks(allocations: list[float], requests: list[float]) -> bool:
    """The lower of the last two counts has less garbage in it."""
    kept = growth([*allocations[:-1], min(allocations[-2:])])
    return kept > max(SPARE_ALLOCATIONS, MAX_ALLOCATIONS_PER_REQUEST * growth(requests))


async def run(cluster: Cluster, soak: Soak, options: argparse.Namespace) -> list[str]:
    """Run the soak test, and return what went wrong."""
    seconds, began = 60 * options.minutes, time.monotonic()
    print(f"{time.strftime('%X')}: {options.clients} clients for {options.minutes:g} minutes", flush=True)
    lasting = {name: cluster.servers[name] for name in ("replica", "gateway")}
    killer = asyncio.create_task(cluster.kill_and_restart(soak, began, seconds, options.kills))
    memory: dict[str, list[float]] = {name: [] for name in lasting}
    allocations: list[float] = []  # of the gateway
    requests: list[float] = []
    for stage in range(options.stages):
        until, first_seed = seconds * (stage + 1) / options.stages, options.seed + stage * options.clients
        await asyncio.gather(*(soak.client(first_seed + n, began, until, options.busy) for n in range(options.clients)))
        for name, server in lasting.items():
            await raised_gauges(server)
            memory[name].append(await resting_megabytes(server))
        metrics = await scrape(soak.gateway)
        allocations.append(metrics["octavo_python_allocations"])
        requests.append(metrics["http_requests_total"])
        resident = ", ".join(f"{name} {sizes[-1]:.0f} MB" for name, sizes in memory.items())
        print(f"{time.strftime('%X')}: {resident} and {allocations[-1]:,.0f} allocations", flush=True)
    await killer
    print(f"{time.strftime('%X')}: ended after {(time.monotonic() - began) / 60:.1f} minutes\n")
    faults, totals, rows = soak.faults, Counter[str](), []
    for name, server in cluster.servers.items():
        faults += [f"the {name}'s {gauge} stays at {value}" for gauge, value in (await raised_gauges(server)).items()]
        faults += logged_errors(name, server)
    faults += await soak.usage_faults()
    for name, server in lasting.items():
        totals += await scrape(server)
        sizes = {f"MB after stage {stage}": size for stage, size in enumerate(memory[name], 1)}
        rows.append({"process": name, **sizes, "CPU seconds": cpu_seconds(server.pid)})
        if growth(memory[name]) > MAX_GROWTH_MB:
            faults.append(f"the {name} grew by {growth(memory[name]):.0f} MB after warm-up")
    if leaks(allocations, requests):
        faults.append(f"the gateway kept {growth(allocations):,.0f} allocations of {growth(requests):,.0f} requests")
    counts = {**soak.counts, **{name: int(totals[metric]) for name, metric in EVENTS.items()}}
    counts["recorded tokens"] = sum(n for row, n in (await soak.recorded_usage()).items() if row[2] != "requests")
    faults += [f"there were no {name}: add --clients or --minutes" for name in EVENTS if not counts[name]]
    print_table([{"outcome": name, "count": count} for name, count in sorted(counts.items())])
    print()
    print_table(rows)
    return faults


async def start(stack: AsyncExitStack, options: argparse.Namespace, flags: list[str]) -> tuple[Cluster, Soak]:
    await (cluster := Cluster(stack)).start(options, flags)
    soak = Soak(cluster.servers["gateway"], make_asks(options.rounds, options.seed, spoken=not options.tiny))
    await soak.learn_answers()
    return cluster, soak


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the replicas.", allow_abbrev=False)
    default = "(default: %(default)s)"
    parser.add_argument("--minutes", type=float, default=30, help=default)
    parser.add_argument("--clients", type=positive, default=24, help=default)
    parser.add_argument("--busy", type=float, default=1, help=f"the share of the time in which they send {default}")
    parser.add_argument("--rounds", type=positive, default=6, help=f"requests for each model and protocol {default}")
    parser.add_argument("--stages", type=positive, default=6, help=f"memory is measured after each {default}")
    parser.add_argument("--kills", type=int, default=10, help=default)
    parser.add_argument("--seed", type=int, default=0, help=default)
    parser.add_argument("--tiny", action="store_true", help="only random models, which need no download or espeak-ng")
    return parser


async def main() -> None:
    options, flags = make_parser().parse_known_args()
    async with AsyncExitStack() as stack:
        faults = await run(*await start(stack, options, flags), options)
    if faults:
        sys.exit("\n".join([f"{len(faults)} faults:", *faults[:20], *faults[20:][-20:]]))


if __name__ == "__main__":
    asyncio.run(main())
