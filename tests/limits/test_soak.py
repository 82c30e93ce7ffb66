"""A few seconds of benchmarks/soak.py, and proof that it can fail."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from benchmarks import soak
from benchmarks.soak_requests import BrokenAnswerError


def test_a_short_soak_loses_nothing_and_would_notice(capsys):
    # No kill: whether it cuts a response depends on timing, and tests/gateway has the failovers.
    options = soak.make_parser().parse_args(["--tiny", "--minutes=0.05", "--stages=1", "--rounds=1", "--kills=0"])

    async def check():
        async with AsyncExitStack() as stack:
            cluster, clients = await soak.start(stack, options, ["--device", "cpu"])
            faults = await soak.run(cluster, clients, options)
            # How much happens depends on the machine's speed.
            assert [fault for fault in faults if "add --clients" not in fault] == []
            for ask in clients.asks:
                await notices_a_broken_answer(clients, ask)
            assert await clients.usage_faults()  # those requests were made behind its back

    asyncio.run(check())
    assert "| right, " in capsys.readouterr().out


async def notices_a_broken_answer(clients, ask):
    async with clients._post(ask, "light", ask.can_stream) as response:
        content = (await response.read()).strip()
    text, usage = ask.answer(content, ask.can_stream)
    assert text == clients.expected[ask]
    assert usage["prompt_tokens"] == clients.costs[ask]["prompt_tokens"] > 0
    with pytest.raises(BrokenAnswerError):
        ask.answer(content.rpartition(b"\n")[0], ask.can_stream)
    clients.expected[ask] += "!"
    with pytest.raises(BrokenAnswerError, match="in place of"):
        await clients._read(ask, "light", random.Random(0))


def test_growth_counts_only_after_the_warm_up():
    assert soak.growth([100, 300, 300, 300, 300, 300]) == 0
    assert soak.growth([100, 110, 120, 130, 140, 150]) == 40


def test_one_allocation_for_each_request_is_a_leak():
    requests = [3500 * stage for stage in range(1, 7)]
    assert soak.leaks([350_000 + count for count in requests], requests)
    assert not soak.leaks([360_000, 357_000, 365_000, 365_000, 360_000, 369_000], requests)
