"""The admission controller by itself, with no server around it."""

import asyncio
from dataclasses import replace

import pytest

from octavo.admission.context import RequestContext, RequestCost
from octavo.admission.controller import AdmissionController
from octavo.admission.errors import RequestRejected
from octavo.admission.tenants import DEFAULT_TENANT
from octavo.config.server_settings import FrontendSettings

OPEN_ENDED = RequestCost(prompt_tokens=30, longest_prompt=30, choices=1, max_tokens=2000, open_ended=True)


def controller_with(folder, pools="{name: all}", **settings):
    (folder / "pools.yaml").write_text(f"pools: [{pools}]")
    return AdmissionController(FrontendSettings(pools=str(folder / "pools.yaml"), **settings))


def opened(admission):
    admission.open(ctx := RequestContext(DEFAULT_TENANT, "/v1/completions"))
    return ctx


def future(*, done):
    made = asyncio.get_running_loop().create_future()
    if done:
        made.set_result(None)
    return made


def test_a_request_that_a_full_pool_would_refuse_is_not_held(tmp_path):
    async def run():
        admission = controller_with(tmp_path, "{name: narrow, max_concurrent: 1, max_queued: 0}")
        await admission.admit(opened(admission), OPEN_ENDED)
        with pytest.raises(RequestRejected, match="'narrow' is full"):
            await admission.wait_in_queue(opened(admission), OPEN_ENDED, future(done=True))

    asyncio.run(run())


def test_a_held_prompt_takes_room_in_the_queue_until_its_wait_ends(tmp_path):
    async def run():
        admission, needed = controller_with(tmp_path, max_num_queued_tokens=50), future(done=False)
        holding = asyncio.create_task(admission.wait_in_queue(first := opened(admission), OPEN_ENDED, needed))
        await asyncio.sleep(0)
        with pytest.raises(RequestRejected, match="--max-num-queued-tokens"):
            await admission.wait_in_queue(opened(admission), OPEN_ENDED, future(done=True))
        needed.set_result(None)
        await holding
        assert (admission.load, admission.queued_tokens) == (0, 0)
        await admission.admit(first, OPEN_ENDED)
        assert (admission.load, admission.queued_tokens) == (1, 30)
        await admission.close(first)
        assert (admission.load, admission.queued_tokens) == (0, 0)

    asyncio.run(run())


def test_a_held_request_stays_in_the_pool_whose_deadline_it_has(tmp_path):
    async def run():
        admission = controller_with(tmp_path, "{name: short, max_output_tokens: 300, queue_timeout: 100}, {name: long}")
        await admission.wait_in_queue(held := opened(admission), OPEN_ENDED, future(done=True))
        await admission.admit(wordy := opened(admission), OPEN_ENDED)
        admission.record_output(wordy, 2000)
        await admission.close(wordy)  # which raises the tenant's usual length
        await admission.admit(held, OPEN_ENDED)
        await admission.admit(later := opened(admission), OPEN_ENDED)
        assert (held.pool.name, held.queue_deadline, later.pool.name) == ("short", held.arrival + 100, "long")

    asyncio.run(run())


def test_output_that_comes_in_large_parts_stops_within_two_of_them_past_a_quota(tmp_path):
    async def run():
        admission = controller_with(tmp_path)
        admission.open(ctx := RequestContext(replace(DEFAULT_TENANT, tokens_per_day=2000), "/v1/audio/transcriptions"))
        await admission.admit(ctx, RequestCost(30, 30, choices=1, max_tokens=None, open_ended=True))
        while ctx.outcome != "budget_spent":
            admission.record_output(ctx, ctx.output_tokens + 400)  # a transcript reports once for each window
            await asyncio.sleep(0)
        return ctx.prompt_tokens + ctx.output_tokens

    assert 2000 <= asyncio.run(run()) <= 2000 + 2 * 400
