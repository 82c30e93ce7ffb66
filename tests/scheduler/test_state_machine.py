"""Random arrivals, tenants, adapters, deadlines, aborts, failed steps and damaged disk entries in small pools.

Every request must end once, with the output that the definition gives.
"""

import math
import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from octavo.core.batch import NO_STATE
from octavo.core.errors import DeviceMemoryError
from octavo.core.events import QUEUE_TIMED_OUT, TTFT_REJECTED
from octavo.core.executor import peak_blocks
from octavo.core.lora import LoRAAdapter
from octavo.core.request import Request, SamplingConfig
from octavo.kv.manager import NULL_BLOCK
from octavo.scheduler.batch import ScheduledBatch
from tests.engine.fake import cpu_seconds, expected, image, outcome, prompt, start
from tests.kv.manual_io import damage, manual_io

ADAPTERS = [LoRAAdapter(name, "", name, {}) for name in "abc"]


def random_request(rng, name, texts, context, crowded):
    text = rng.choice(texts)
    ids = text[: rng.choice([len(text), rng.randint(1, len(text))])] + prompt(
        rng.choice([0, 0, 3, 9]), rng.getrandbits(9)
    )
    ids = ids[: context - 1]
    max_tokens = min(rng.choice([9, 30] if crowded else [0, 1, 2, 9, 30]), context - len(ids))
    sampling = SamplingConfig(
        temperature=rng.choice([0, 0, 0.4]),
        top_k=rng.choice([0, 5]),
        seed=rng.getrandbits(64),
        presence_penalty=rng.choice([0, 0, 0.3]),
        frequency_penalty=rng.choice([0, 0, 0.2]),
        repetition_penalty=rng.choice([1, 1, 1.2]),
        logit_bias=rng.choice([(), (), ((3, 1.5), (ids[0] + 4 & 31 | 4, -2.0))]),
    )
    return Request(
        name,
        ids,
        max_tokens,
        sampling,
        min_tokens=rng.choice([0, rng.randint(0, max_tokens)]),
        stop_ids=frozenset(rng.choice([(), (3,), (3, *ids[-5:-3])])),
        logprobs=rng.choice([None, 0, 2]),
        prompt_logprobs=rng.choice([None] * 6 + [0, 3]),
        cache_namespace=rng.choice(["", "", "", "other"]),
        priority=rng.choice([0, 0, -1, 7]),
        snapshot_positions=(len(ids) // 3,),
    )


def with_images(rng, request, capacity):
    """At fixed places and with few contents, so that prompts share some and differ only in others."""
    rows = capacity.rows if request.prompt_logprobs is None else min(capacity.rows, capacity.logit_rows)
    places = [
        (start, length) for start, length in ((2, 7), (9, 3), (19, 11)) if start + length < len(request.prompt_ids)
    ]
    items = (
        image(*place, rng.choice([0, 0, 1]), bidirectional=place[1] <= rows - capacity.sequences) for place in places
    )
    return replace(request, media=tuple(items))


def at_scale(rng, request, tenants, now):
    """The request with what a gateway may add to it, and the outcome that it should then have."""
    tenant, weight = rng.choice(tenants)
    request = replace(
        request,
        tenant=tenant,
        weight=weight,
        arrival=now - rng.random() / 100,
        adapter=rng.choice([None] * 6 + ADAPTERS),
        queue_deadline=now + rng.choice([math.inf] * 6 + [0.02, 0.3]),
        ttft_deadline=now + rng.choice([math.inf] * 6 + [0.05, 0.5]),
    )
    wanted = expected(request)
    if len(wanted.tokens) > 1 and rng.random() < 0.2:
        cut = rng.randrange(1, len(wanted.tokens))
        request = replace(request, output_ids=tuple(wanted.tokens[:cut]))
        wanted.tokens, wanted.logprobs, wanted.prompt_logprobs = wanted.tokens[cut:], wanted.logprobs[cut:], None
    return request, wanted


def check_tenants(scheduler):
    tenants, sequences = (
        scheduler._tenants,
        [each for each in scheduler._sequences.values() if not each.request.background],
    )
    assert len(scheduler._background) == len(scheduler._sequences) - len(sequences)
    assert set(tenants._active) == {sequence.request.tenant for sequence in sequences}
    assert Counter([*tenants._with_running, *tenants._only_waiting]) == Counter(tenants._active.values())
    assert Counter(each for tenant in tenants._with_running for each in tenant.running) == Counter(scheduler._running)
    waiting = [each for tenant in tenants._active.values() for each in tenant.waiting]
    assert Counter(waiting + scheduler._running) == Counter(sequences) and len(waiting) == tenants.waiting
    assert {timer.sequence for timer in scheduler._timeouts._timers} <= set(sequences)


def check_pools(scheduler):
    def restoring(pool):
        return [block for held in scheduler.kv_cache.restoring.values() for owner, block in held if owner is pool]

    running = scheduler._running + scheduler._background.running
    assert set(scheduler.kv_cache.restoring) <= {each for each in running if each.prefilling}
    blocks = [block for sequence in running for block in sequence.block_table if block != NULL_BLOCK]
    check_pool(scheduler.kv_cache.pool, blocks + restoring(scheduler.kv_cache.pool))
    if states := scheduler.kv_cache.states:
        assert set(states._slots) == set(running)
        held = [slot for each in states._slots.values() for slot in (each.own, each.latest, *each.uncommitted)]
        check_pool(states.pool, [slot for slot in held if slot != NO_STATE] + restoring(states.pool))
        assert states._prompts == Counter(each for slots in states._slots.values() for each in slots.prompt)


def check_pool(pool, held):
    assert pool._ref_counts == Counter(held)
    assert sorted([*pool._ref_counts, *pool._idle, *pool._free]) == list(range(pool._num_touched))
    assert {block: name for name, block in pool._block_by_hash.items()} == pool._hash_by_block
    assert set(pool._idle) <= set(pool._hash_by_block) <= {*pool._idle, *pool._ref_counts}
    assert set(pool._unfilled) <= set(pool._ref_counts) and pool.num_unfilled_slots == sum(pool._unfilled.values())


def simulate(
    seed,
    overlaps,
    crowded=False,
    timeout=math.inf,
    recurrent=False,
    disk=None,
    run_io=None,
    stages=1,
    background=0.0,
    sliding=False,
    media=False,
    draft_habit=None,
):
    """If `crowded`, one tenant floods a compute-bound machine first. Clients abort after `timeout` seconds.

    `disk` is a --kv-cache-dir, whose I/O happens only in `run_io`. `sliding` adds sliding window groups.
    """
    rng = random.Random(seed)
    blocks, sequences, chunked = rng.choice([12, 20, 60]), rng.choice([2, 5, 9]), rng.random() < 0.85
    blocks, sequences = (rng.choice([40, 200]), 9) if crowded else (blocks, sequences)
    context = min(4 * blocks, 80)
    settings = {
        "enable_prefix_caching": rng.random() < 0.9,
        "enable_chunked_prefill": chunked,
        "target_itl_ms": rng.choice([None, 1.0, 14.0]) if chunked else None,
    }
    if disk:
        settings |= {
            "enable_prefix_caching": True,
            "kv_cache_dir": disk,
            "kv_cache_dir_size": rng.choice([2**17, 2**30]),
        }
    states = sequences + rng.choice([2, 6, 40]) if recurrent else 0
    max_idle_blocks, rows = rng.choice([blocks, 3]), rng.choice([9, 21, 100]) if chunked else context
    windows = (None, *[rng.choice([2, 4, 5, 11, 24])] * rng.choice([1, 3])) if sliding else (None,)
    if sliding:
        blocks = peak_blocks(context, rows, windows, 4) + rng.choice([0, 1, 8, blocks])
    engine, fake = start(
        settings,
        media=media,
        draft_habit=draft_habit,
        block_size=4,
        blocks=blocks,
        windows=windows,
        max_idle_blocks=max_idle_blocks,
        context=context,
        sequences=sequences,
        rows=rows,
        logit_rows=rng.choice([sequences, 32]),
        overlaps=overlaps,
        stages=stages,
        states=states,
        max_idle_states=states // 2,
        adapters=rng.choice([1, 2]),
        seconds=(lambda rows, logit_rows, pairs: 0.02 * rows) if crowded else cpu_seconds,
    )
    tenants = rng.choice([[("", 1)], [("flood", 1)] * 6 + [("light", 1)], [("a", 0.5), ("b", 1), ("c", 30), ("c", 2)]])
    fault_rate = 0.015 if disk else rng.choice([0, 0, 0.02])

    def fault(call):
        if rng.random() < fault_rate and stages == 1:  # a pipeline cannot survive a failed step
            raise DeviceMemoryError("injected")

    fake.fault = fault
    total = 30 if timeout == math.inf else 120
    texts = [prompt(rng.randint(8, 40), seed * 2 + number) for number in range(2)]
    requests, outcomes, events, aborted = {}, {}, defaultdict(list), set()
    for step in range(5000):
        while len(requests) < total and (
            len(requests) < 18 * crowded or rng.random() < (0.1 if step % 20 != 10 * crowded and total == 30 else 0.8)
        ):
            new = random_request(rng, f"r{len(requests)}", texts, context, crowded)
            new = with_images(rng, new, fake.capacity) if media else new
            owners = [("flood", 1)] if len(requests) < 18 * crowded else tenants + [(f"guest {step}", 2)] * 9 * crowded
            requests[new.id], outcomes[new.id] = at_scale(rng, new, owners, fake.now)
            if background and rng.random() < background:
                patient = {"queue_deadline": math.inf, "ttft_deadline": math.inf}
                requests[new.id] = replace(requests[new.id], background=True, **patient)
            engine.add(requests[new.id])
        if requests and rng.random() < 0.15:
            aborted.add(name := rng.choice(list(requests)[-6:]))
            engine.abort(name)
        for name in (name for name, each in requests.items() if each.arrival + timeout < fake.now):
            aborted.add(name)
            engine.abort(name)
        if rng.random() < 0.1:
            engine.reset_prefix_cache()
        if disk:
            run_io(rng)
            if rng.random() < 0.2:
                damage(disk, rng)
            pool = engine._scheduler.kv_cache.pool
            pool.evict([block for block in pool._idle if rng.random() < 0.3])  # so that more has to be restored
        for event in engine.step():
            events[event.request_id].append(event)
            if event.finish:  # the next turn of a conversation
                texts.append(requests[event.request_id].prompt_ids + tuple(outcome(events[event.request_id]).tokens))
        assert engine.failure is None
        check_pools(engine._scheduler)
        check_tenants(engine._scheduler)
        assert 0 <= engine.stats[-1].kv_waste <= 1
        if len(requests) == total and not engine.busy:
            break

    assert not engine.busy and engine._scheduler.kv_cache.pool.num_used == 0
    for name, request in requests.items():
        got, wanted, first = outcome(events[name]), outcomes[name], events[name][0]
        if got.reason in ("stop", "length"):
            assert got == wanted and first.scheduled <= request.queue_deadline
        elif first.finish in (QUEUE_TIMED_OUT, TTFT_REJECTED):
            assert first.scheduled is None
            assert (
                request.queue_deadline < fake.now
                if first.finish == QUEUE_TIMED_OUT
                else request.ttft_deadline < math.inf
            )
        else:
            assert name in aborted if got.reason == "abort" else "injected" in events[name][-1].finish.error
            assert got.tokens == wanted.tokens[: len(got.tokens)]
    assert sum(len(stats.finished) for stats in engine.stats) == len(requests)
    offload = engine.stats[-1].offload
    return Counter(
        restored=offload.restored_tokens if offload else 0,
        damaged=offload.tiers[0].read_errors if offload else 0,
        expired=sum(each[0].finish == QUEUE_TIMED_OUT for each in events.values()),
        too_late=sum(each[0].finish == TTFT_REJECTED for each in events.values()),
        resumed=sum(bool(request.output_ids) for request in requests.values()),
        short_of_adapters=sum(stats.held_back == "adapters" for stats in engine.stats),
        preemptions=sum(stats.preemptions for stats in engine.stats),
        cached=sum(stats.cached_tokens for stats in engine.stats),
        failed_steps=sum(stats.out_of_memory_steps for stats in engine.stats),
        accepted=sum(accepted for stats in engine.stats for _, accepted in stats.drafts),
        rejected=sum(drafted - accepted for stats in engine.stats for drafted, accepted in stats.drafts),
    )


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(("first_seed", "recurrent"), [(0, False), (100, False), (200, True), (300, True)])
def test_every_output_is_exact_and_no_block_leaks(first_seed, recurrent, overlaps):
    seen = sum(
        (simulate(seed, overlaps, recurrent=recurrent) for seed in range(first_seed, first_seed + 12)), Counter()
    )
    assert set(seen) >= {"preemptions", "cached", "failed_steps", "accepted", "rejected"}
    assert set(seen) >= {"expired", "too_late", "resumed", "short_of_adapters"}


@pytest.mark.parametrize("overlaps", [False, True])
def test_outputs_are_exact_with_images(overlaps):
    runs = (
        simulate(
            seed, overlaps, recurrent=seed % 3 == 1, sliding=seed % 3 == 2, background=0.3 * (seed % 2), media=True
        )
        for seed in range(500, 512)
    )
    assert set(sum(runs, Counter())) >= {"preemptions", "cached", "failed_steps"}


@pytest.mark.parametrize("overlaps", [False, True])
def test_outputs_are_exact_with_a_draft_model(overlaps):
    runs = (
        simulate(seed, overlaps, recurrent=seed % 3 == 1, sliding=seed % 3 == 2, draft_habit=2.5)
        for seed in range(600, 612)
    )
    assert set(sum(runs, Counter())) >= {"preemptions", "cached", "failed_steps", "accepted", "rejected"}


@pytest.mark.parametrize("stages", [2, 4])
def test_outputs_are_exact_with_micro_batches_in_flight(stages):
    runs = (simulate(seed, True, crowded=seed % 3 == 0, recurrent=seed % 2, stages=stages) for seed in range(100, 112))
    assert set(sum(runs, Counter())) >= {"preemptions", "cached", "accepted", "rejected"}


@pytest.mark.parametrize(("overlaps", "stages"), [(False, 1), (True, 1), (True, 3)])
def test_outputs_are_exact_when_background_requests_are_paused_and_preempted(overlaps, stages):
    for seed in range(400, 405):
        simulate(seed, overlaps, recurrent=seed % 2, stages=stages, background=0.7)


@pytest.mark.parametrize("overlaps", [False, True])
def test_outputs_are_exact_when_tenants_preempt_each_other_and_skip_steps(overlaps, monkeypatch):
    withdraw, withdrawn = ScheduledBatch.withdraw, Counter()

    def spy(batch, spans):
        withdrawn.update("preempted" if span.stale else "skipped" for span in spans)
        withdraw(batch, spans)

    monkeypatch.setattr(ScheduledBatch, "withdraw", spy)
    for seed in range(6):
        simulate(seed, overlaps, crowded=True)
        simulate(seed, overlaps, crowded=True, recurrent=True)
    assert withdrawn["preempted"] and withdrawn["skipped"] > 20, withdrawn


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("recurrent", [False, True])
def test_outputs_are_exact_when_prefixes_come_back_from_disk(recurrent, overlaps, tmp_path, monkeypatch):
    seen = Counter()
    for seed in range(400, 403):
        run_io = manual_io(monkeypatch)
        seen += simulate(seed, overlaps, seed % 3 == 0, recurrent=recurrent, disk=tmp_path / str(seed), run_io=run_io)
    assert set(seen) >= {"restored", "damaged", "failed_steps"}, seen


@pytest.mark.parametrize("recurrent", [False, True])
def test_background_requests_wait_for_their_blocks_on_disk(recurrent, tmp_path, monkeypatch):
    seen = Counter()
    for seed in range(3):
        disk, run_io = tmp_path / str(seed), manual_io(monkeypatch)
        seen += simulate(seed, seed == 1, recurrent=recurrent, disk=disk, run_io=run_io, background=0.9)
    assert seen["restored"]


@pytest.mark.parametrize("overlaps", [False, True])
def test_outputs_are_exact_with_sliding_windows_in_tight_pools(overlaps, tmp_path, monkeypatch):
    seen = sum((simulate(seed, overlaps, seed % 3 == 0, sliding=True) for seed in range(500, 506)), Counter())
    for seed in range(506, 508):
        seen += simulate(seed, overlaps, sliding=True, disk=tmp_path / str(seed), run_io=manual_io(monkeypatch))
    assert set(seen) >= {"preemptions", "cached", "failed_steps", "accepted", "rejected", "restored"}, seen
