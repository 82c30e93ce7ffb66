"""Callers who leave, lag or crowd in, and servers that fail or stop."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from octavo.api.relay import Gateway
from octavo.core.errors import StartupError
from octavo.core.server_settings import GatewaySettings
from tests.api.helpers import eventually, serving, user
from tests.api.scripted import scripted
from tests.faults.conftest import QUIET, both_fronts
from tests.faults.routes import CHAT, GENERATE, OLLAMA_CHAT, OLLAMA_GENERATE, ROUTES
from tests.gateway.helpers import gateway, key, tenants_file
from tests.support.adapters import write_adapter

ASK = user("Name a moss.")
ENDLESS = "0123456789" * 150


def load(front, **options):
    return front.http.get("/load", **options).json()["server_load"]


def ended(front, reason=""):
    return front.replica.metric("vllm:request_success_total", reason)


def test_callers_who_leave_are_aborted_and_counted_whether_they_run_or_wait(front, route):
    """The fixture checks that the gauges come back to zero."""
    body, before = route.body(ASK, max_tokens=1400), (ended(front), ended(front, '"abort"'))
    front.executor.pause = 0.02
    with front.executor.saying(ENDLESS):
        with ExitStack() as callers:
            for stream in (False, True):
                callers.enter_context(route.send(front, body, stream))
            eventually(lambda: front.replica.metric("vllm:num_requests_running") == 2)
            front.executor.gate.clear()
            for stream in (False, True):
                callers.enter_context(route.send(front, body, stream))
            eventually(lambda: load(front.replica) == 4)
        eventually(lambda: load(front) == load(front.replica) == 0)
        front.executor.gate.set()
        eventually(lambda: (ended(front), ended(front, '"abort"')) == (before[0] + 4, before[1] + 4))


def test_a_callers_id_is_only_a_label(front, route):
    body, label = route.body(ASK, max_tokens=8, temperature=0), {"x-request-id": "kiln-4"}
    expected = route.answer(front, body, stream=True)
    front.executor.gate.clear()
    with route.send(front, body, headers=label) as first:
        with route.send(front, body, headers=label):
            eventually(lambda: load(front.replica) == 2)
        with route.send(front, body, headers=label) as third:
            front.executor.gate.set()
            assert route.receive(first) == route.receive(third) == expected


def test_a_reader_that_lags_loses_nothing_and_delays_nobody(front, route):
    body = route.body(ASK, max_tokens=60, temperature=1.5, top_k=0, seed=2)
    with route.send(front, body) as lagging:
        other = route.answer(front, body, stream=True)
        assert route.receive(lagging) == other


def test_in_a_full_pool_and_from_a_cached_prefix_each_answer_is_the_one_given_alone(cramped, route):
    bodies = [route.body(user("9" * 70 + f"{route}{each}"), max_tokens=50, temperature=0) for each in "abcd"]
    bodies += bodies[:1]
    alone = [route.answer(cramped, body) for body in bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(lambda body: route.answer(cramped, body), bodies)) == alone


def test_a_full_queue_refuses_at_once_while_health_and_metrics_answer(cramped, route):
    body = route.body(ASK, max_tokens=2, temperature=0)
    cramped.executor.gate.clear()
    with ExitStack() as stack:
        admitted = [stack.enter_context(route.send(cramped, body)) for _ in range(5)]
        eventually(lambda: load(cramped.replica) == 5)
        refused = route.post(cramped, body, stream=True)
        assert refused.status_code == 503 and refused.headers["retry-after"] and route.message_of(refused.json())
        assert cramped.is_ready() and cramped.http.get("/metrics").is_success
        cramped.executor.gate.set()
        assert {route.receive(caller).tokens for caller in admitted} == {2}


def test_a_stream_that_waits_is_kept_alive_in_a_way_that_its_clients_skip(tiny_llama, way):
    often = {"sse_keep_alive_interval": 0.02}
    with both_fronts(serving(tiny_llama, **often), **often) as fronts:
        front = fronts[way]
        for route in ROUTES:
            front.executor.gate.clear()
            with route.send(front, route.body(ASK, max_tokens=2, temperature=0)) as caller:
                response = caller.getresponse()
                filler = response.read1()
                front.executor.gate.set()
                assert filler == (b" " if route in (OLLAMA_CHAT, OLLAMA_GENERATE) else b": keep-alive\n\n")
                assert route.read(route.events((filler + response.read()).decode())).tokens == 2


def test_calls_that_arrive_together_cannot_overshoot_a_budget(tiny_llama, tmp_path, way):
    """Each takes most of a minute's tokens, and gives them back when its caller leaves."""
    tenants = tenants_file(tmp_path, **{repr(route): {"tokens_per_minute": 400} for route in ROUTES})
    with ExitStack() as stack:
        replica = stack.enter_context(serving(tiny_llama, **{"tenants": tenants} if way == "server" else {}))
        front = stack.enter_context(gateway(replica, tenants=tenants, **QUIET)) if way == "gateway" else replica
        replica.executor.gate.clear()
        for route in ROUTES:
            body = route.body(ASK, max_tokens=330)
            with route.send(front, body, headers=key(route)):
                eventually(lambda: load(replica) == 1)
                refused = route.post(front, body, True, key(route))
                assert refused.status_code == 429 and route.message_of(refused.json())
            eventually(lambda: load(front) == load(replica) == 0)
            with route.send(front, route.body(ASK, max_tokens=250), headers=key(route)):
                eventually(lambda: load(replica) == 1)
            eventually(lambda: load(front) == load(replica) == 0)


@pytest.mark.parametrize("end", ["engine fails", "deadline to drain"])
def test_when_no_answer_can_come_every_caller_gets_an_error(tiny_llama, way, end):
    with (
        both_fronts(scripted(tiny_llama, shutdown_timeout=0.01), shutdown_timeout=0.01) as fronts,
        ExitStack() as stack,
    ):
        front, bodies = fronts[way], [route.body(ASK, max_tokens=1400, temperature=0) for route in ROUTES]
        stack.enter_context(front.executor.saying(ENDLESS))
        front.executor.pause, calls = 0.02, list(zip(ROUTES, bodies, strict=True))
        waiting = [stack.enter_context(route.send(front, body, stream=False)) for route, body in calls]
        streams = [stack.enter_context(route.send(front, body)).getresponse() for route, body in calls]
        eventually(lambda: load(front.replica) == 2 * len(ROUTES))
        if end == "engine fails":
            front.executor.failure = RuntimeError("the device is gone")
        else:
            front.server.drain()
        for route, caller, stream in zip(ROUTES, waiting, streams, strict=True):
            whole = caller.getresponse()
            assert whole.status >= 500 and route.message_of(json.load(whole))
            assert route.message_of(route.events(stream.read().decode())[-1])


def test_a_second_gateway_on_a_port_names_it(awkward):
    port = urlsplit(awkward["gateway"].url).port
    with pytest.raises(StartupError, match=f"port {port} .* in use"):
        Gateway(GatewaySettings(host="127.0.0.1", port=port, upstream=(awkward["server"].url,)))


def test_an_adapter_that_is_replaced_meets_no_cached_prefix_of_the_old_one(tiny_llama, tmp_path):
    def ask(front, route, name):
        body = route.body(user("9" * 70), max_tokens=8, temperature=0)
        if route is GENERATE:
            return route.answer(front, body | {"parameters": body["parameters"] | {"adapter_id": name}})
        return route.answer(front, body | {"model": name})

    def put(front, name, seed):
        shutil.copytree(tmp_path / str(seed), tmp_path / name, dirs_exist_ok=True)
        asked = {"lora_name": name, "lora_path": name, "load_inplace": True}
        assert front.http.post("/v1/load_lora_adapter", json=asked, headers={"x-api-key": "root"}).is_success

    for seed in (0, 1):
        write_adapter(tmp_path / str(seed), tiny_llama, seed)
    with both_fronts(serving(tiny_llama, engine={"enable_lora": True}, lora_dir=str(tmp_path))) as fronts:
        put(fronts["server"], "cold", 1)
        expected = ask(fronts["server"], CHAT, "cold").text
        for name, front in fronts.items():
            for seed in (0, 1):
                put(front, name, seed)
                assert {ask(front, route, name).text == expected for route in ROUTES} == {bool(seed)}
