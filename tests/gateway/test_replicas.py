"""Routing, health and discovery, with replicas that are not octavo."""

import asyncio
import itertools
import json
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from octavo.admission.tenants import Tenant
from octavo.protocols.base import InferenceEndpoint
from octavo.protocols.registry import PROTOCOLS
from octavo.router.estimate import estimate_request
from octavo.router.policy import ReplicaLoad, RoutingPolicy, hash_prefix
from octavo.router.replicas import CONNECTION_ERRORS, Replica
from tests.gateway.helpers import ADMIN, FakeOpenAIServer, gateway, interrupted_stream, key, tenants_file
from tests.server.helpers import events_of, eventually, serving, user

BODY = {"prompt": "The tide", "max_tokens": 9}


def states(frontend):
    return [each["state"] for each in frontend.replicas()]


def test_a_body_passes_as_it_is_and_the_callers_key_does_not():
    body = BODY | {"images": ["x"], "stop": None}
    with FakeOpenAIServer() as replica, gateway(replica, api_key=("sk-a",), upstream_api_key="inner") as frontend:
        response = frontend.post(body, headers=key("a") | {"x-request-id": "kiln-4", "cookie": "a=b"})
        assert response.json()["choices"][0]["text"] == "word " * 5
        assert [card.id for card in frontend.openai.with_options(api_key="sk-a").models.list()] == ["other"]
    headers, received = replica.requests[0]
    headers = {name.lower(): value for name, value in headers.items()}
    assert received == body and (headers["authorization"], headers["x-request-id"]) == ("Bearer inner", "kiln-4")
    assert not {"cookie", "x-octavo-terms"} & headers.keys()


@pytest.mark.parametrize("options", [{}, {"stream_options": {"include_usage": True}}])
def test_a_tenants_terms_reach_it_and_its_usage_is_counted(tmp_path, options):
    tenants = tenants_file(tmp_path, a={"max_tokens": 3}, b={})
    with FakeOpenAIServer() as replica, gateway(replica, tenants=tenants) as frontend:
        for asked in ({"max_tokens": 9}, {}):
            response = frontend.post({"messages": user("Hi"), "stream": True} | asked | options, headers=key("a"))
            assert ["usage" in chunk for chunk in events_of(response.text)] == [False] * 3 + [True] * bool(options)
            assert response.headers["x-octavo-max-tokens"] == "3"
        frontend.post(BODY, headers=key("b"))
        totals = [frontend.http.get("/v1/usage", headers=key(name)).json() for name in "ab"]
    assert [(each["prompt_tokens"], each["completion_tokens"]) for each in totals] == [(14, 6), (7, 5)]
    salts = [body["cache_salt"] for _, body in replica.requests]
    assert salts[0] == salts[1] != salts[2]


@pytest.mark.parametrize(
    ("route", "body", "sent"),
    [
        ("/v1/chat/completions", {"messages": user("Hi"), "max_output_tokens": 1}, {"max_tokens": 20}),
        ("/v1/completions", {"prompt": "x", "max_tokens": None}, {"max_tokens": 16}),  # to vLLM, null is no limit
        ("/api/chat", {"options": {"num_predict": -1, "seed": 1}}, {"options": {"num_predict": 20, "seed": 1}}),
    ],
)
def test_a_cap_reaches_it_in_the_field_that_the_route_reads(route, body, sent):
    with FakeOpenAIServer() as replica, gateway(replica, max_output_tokens=20) as frontend:
        assert frontend.http.post(route, json=body).status_code == 200
    assert replica.requests[0][1] == body | sent


def test_every_route_that_writes_has_a_field_for_its_length():
    endpoints = [each for protocol in PROTOCOLS for each in protocol.endpoints if isinstance(each, InferenceEndpoint)]
    silent = {each.path.rpartition("/")[2] for each in endpoints if not each.lengths.names}
    pooling = {"embeddings", "embed", "score", "rerank", "classify", "pooling", "predict"}
    assert silent == pooling | {"transcriptions", "translations"}  # the audio bounds a transcript


def test_events_after_the_usage_are_not_counted_as_tokens():
    with FakeOpenAIServer() as replica, gateway(replica) as frontend:
        replica.last_events = [{"type": "message_stop"}]
        frontend.chunks(**BODY)
        assert frontend.http.get("/v1/usage").json()["completion_tokens"] == 5


def test_a_large_body_arrives_whole_and_with_its_length_at_each_replica_that_is_tried():
    body = BODY | {"prompt": random.Random(0).randbytes(1 << 20).hex()}
    with FakeOpenAIServer() as busy, FakeOpenAIServer() as free, gateway(busy, free) as frontend:
        busy.status = 503
        assert frontend.post(body).status_code == 200
    for ((headers, received),) in (busy.requests, free.requests):
        assert received == body and headers["Content-Length"] == str(len(json.dumps(body)))


def test_a_card_without_a_name_hides_no_other():
    with FakeOpenAIServer("maker/model") as replica:
        replica.cards.insert(0, {"object": "model"})
        with gateway(replica) as frontend:
            assert frontend.http.get("/v1/models/maker/model").status_code == 200
            assert [card.id for card in frontend.openai.models.list()] == ["maker/model"]


def test_a_client_cannot_make_it_download_a_model():
    with FakeOpenAIServer() as replica, gateway(replica) as frontend:
        assert frontend.http.post("/api/pull", json={"model": "large"}).status_code == 501
    assert not replica.requests


def test_a_callers_long_headers_eject_no_replica(tiny_llama):
    with serving(tiny_llama, enable_request_id_headers=True) as replica, gateway(replica) as frontend:
        assert frontend.post(BODY, headers={"x-request-id": "k" * 9000}).status_code == 431
        assert frontend.post(BODY, headers={"tracestate": "k" * 4000}).status_code == 200


def test_a_body_of_very_many_pieces_takes_little_of_the_routers_time_and_memory():
    fields = {"messages": ["a"] * 200_000, "prompt": ["b"] * 100_000}  # each with each would take many minutes
    estimate = estimate_request(
        fields, InferenceEndpoint(path="/v1/completions", summary="", parse=None), Tenant("a"), None
    )
    assert estimate.cost.longest_prompt == 50_001 and len(estimate.prefix) < 5000


def test_an_error_before_the_first_byte_is_tried_elsewhere_and_one_after_it_is_told():
    with (
        FakeOpenAIServer("a") as first,
        FakeOpenAIServer("b") as second,
        gateway(first, second, routing="round-robin") as frontend,
    ):
        for fault in ({"status": 503}, {"status": 500}, {"status": 200, "break_at": 0}):
            vars(first).update(fault)
            eventually(lambda: states(frontend) == ["up", "up"])
            before = len(first.requests)
            assert [len(frontend.chunks(**BODY)) for _ in range(2)] == [5, 5] and len(first.requests) > before
        first.status = second.status = 400
        before = len(first.requests + second.requests)
        assert "says no" in frontend.post(BODY).json()["error"]["message"]
        assert len(first.requests + second.requests) == before + 1
        first.status = second.status = 503
        assert (
            frontend.post(BODY).status_code == 503 and frontend.metric("octavo_rejections_total", "replicas_busy") == 1
        )
        first.status = second.status = 200
        first.break_at = second.break_at = 3
        midway = first.midway = second.midway
        midway.clear()
        *words, last = events_of(interrupted_stream(frontend, BODY, midway.set))
        assert all(word["choices"] for word in words) and last["error"]["code"] == 502


def test_a_replica_is_ejected_and_returns_and_can_be_drained():
    with FakeOpenAIServer() as first, FakeOpenAIServer() as second, gateway(first, second) as frontend:
        numbers = itertools.count()

        def served_by_first():
            before = len(first.requests)
            assert {frontend.post(BODY | {"prompt": str(next(numbers))}).status_code for _ in range(4)} == {200}
            return len(first.requests) > before

        for healthy in (False, True):
            first.healthy = healthy
            eventually(lambda healthy=healthy: states(frontend) == ["up" if healthy else "down", "up"])
            assert served_by_first() == healthy
        for drained in (True, False):
            frontend.http.post("/admin/drain", json={"replica": first.url + "/", "drained": drained}, headers=ADMIN)
            assert states(frontend)[0] == ("drained" if drained else "up")
            assert served_by_first() != drained


def test_a_replica_that_has_just_come_back_is_found_without_waiting_for_its_check():
    with FakeOpenAIServer() as replica:
        replica.healthy = False
        with gateway(replica, wait=False, health_interval=1000) as frontend:
            assert frontend.post(BODY).status_code == 503
            replica.healthy = True
            assert frontend.post(BODY).status_code == 200


def test_requests_leave_a_replica_that_is_stuck():
    with (
        FakeOpenAIServer() as stuck,
        FakeOpenAIServer() as sound,
        gateway(stuck, sound) as frontend,
        ThreadPoolExecutor(1) as pool,
    ):
        stuck.gate.clear()
        call = pool.submit(frontend.post, BODY)
        eventually(lambda: stuck.open)
        stuck.healthy = False
        assert call.result().status_code == 200 and len(sound.requests) == 1


def test_a_gateway_that_is_swamped_does_not_blame_its_replica(monkeypatch):
    monkeypatch.setattr("octavo.router.replicas._CHECK_TIMEOUT", 0.01)
    monkeypatch.setattr("octavo.router.replicas._MAX_TIMER_DELAY", 0.01)

    async def run(url):
        replica = Replica(url=url)
        replica.problem = None
        for _ in range(3):
            asyncio.get_running_loop().call_later(0.001, time.sleep, 0.05)
            await replica.check()
        await replica.close()
        return replica.problem

    with socket.create_server(("127.0.0.1", 0)) as unheard:
        assert asyncio.run(run(f"http://127.0.0.1:{unheard.getsockname()[1]}")) is None


def test_a_replica_that_has_left_is_unreachable_to_a_request_that_had_chosen_it():
    async def run(url):
        replica = Replica(url=url)
        await replica.check()
        await replica.close()
        with pytest.raises(CONNECTION_ERRORS):
            await replica.request("POST", "/tokenize", {})

    with FakeOpenAIServer() as server:
        asyncio.run(run(server.url))


def test_a_caller_who_leaves_is_followed_by_the_gateway():
    with FakeOpenAIServer() as replica, gateway(replica) as frontend:
        replica.gate.clear()
        with socket.create_connection(("127.0.0.1", httpx.URL(frontend.url).port)) as connection:
            body = json.dumps(BODY)
            head = f"POST /v1/completions HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            eventually(lambda: replica.open)
        eventually(lambda: not replica.open and frontend.replicas()[0]["outstanding_tokens"] == 0)


def test_a_silent_stream_gets_comments():
    with FakeOpenAIServer() as replica, gateway(replica, sse_keep_alive_interval=0.05) as frontend:
        replica.gate.clear()
        with frontend.http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as response:
            pieces = response.iter_text()
            assert next(pieces).startswith(": keep-alive\n\n")
            replica.gate.set()
            assert "".join(pieces).count("word") == 5


def test_a_model_goes_to_the_replicas_that_have_it(tiny_llama):
    with (
        FakeOpenAIServer() as other,
        serving(tiny_llama, served_model_name=("tiny",)) as ours,
        gateway(other, ours) as frontend,
    ):
        assert [each["kind"] for each in frontend.replicas()] == ["other", "octavo"]
        assert {card.id for card in frontend.openai.models.list()} == {"other", "tiny"}
        assert [frontend.openai.models.retrieve(name).id for name in ("other", "tiny")] == ["other", "tiny"]
        assert frontend.http.get("/v1/models/neither").status_code == 404
        for _ in range(3):
            assert frontend.answer(**BODY, model="tiny")["model"] == "tiny"
            assert "model" not in frontend.answer(**BODY, model="other")
        counted = frontend.http.post("/tokenize", json={"model": "tiny", "prompt": "The tide"})
        assert counted.json() == ours.http.post("/tokenize", json={"prompt": "The tide"}).json()


def test_replicas_come_and_go_with_a_name(monkeypatch):
    addresses, real = ["127.0.0.2"], socket.getaddrinfo

    def look_up(name, *more, **options):
        if name != "replicas.test":
            return real(name, *more, **options)
        if not (found := list(addresses)):
            raise socket.gaierror("the name server is away")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, 0)) for address in found]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with (
        FakeOpenAIServer(host="127.0.0.2") as first,
        FakeOpenAIServer(host="127.0.0.3", port=first.port) as second,
        gateway(f"dns+http://replicas.test:{first.port}") as frontend,
        ThreadPoolExecutor(1) as pool,
    ):
        first.gate.clear()
        call = pool.submit(frontend.post, BODY)
        eventually(lambda: first.open)
        addresses[:] = ["127.0.0.3"]
        eventually(lambda: states(frontend) == ["up", "up"])
        assert frontend.post(BODY).status_code == 200 and len(second.requests) == 1
        first.gate.set()
        assert call.result().status_code == 200
        addresses.clear()
        eventually(lambda: [each["replica"] for each in frontend.replicas()] == [second.url])
        assert frontend.post(BODY).status_code == 200


def test_each_turn_of_a_conversation_finds_its_replica():
    with FakeOpenAIServer() as a, FakeOpenAIServer() as b, FakeOpenAIServer() as c, gateway(a, b, c) as frontend:
        talks, rng = [user(f"Question {number}?") for number in range(6)], random.Random(0)
        for _ in range(3):
            for talk in rng.sample(talks, len(talks)):
                frontend.answer(messages=talk)
                talk += [{"role": "assistant", "content": "Yes."}, *user("And then?")]
    for replica in (a, b, c):
        assert list(Counter(body["messages"][0]["content"] for _, body in replica.requests).values()) == [3, 3]


def test_a_popular_prefix_spills_over_once_its_holder_is_overloaded():
    router, targets = RoutingPolicy(), [ReplicaLoad() for _ in range(4)]
    for number in range(200):
        target, held = router.choose(targets, hash_prefix("", [b"system " * 100, b"%d" % number]))
        assert held or target.outstanding_tokens == 0
        target.outstanding_tokens += 100
    assert max(target.outstanding_tokens for target in targets) < 1.4 * 5000


@pytest.mark.parametrize("policy", ["prefix", "least-tokens", "round-robin"])
@pytest.mark.parametrize("concurrent", [0, 30])
def test_a_weight_is_a_share_of_the_requests_at_any_load(policy, concurrent):
    router, canary, running = RoutingPolicy(policy), ReplicaLoad(5), []
    targets = [ReplicaLoad(47.5), canary, ReplicaLoad(47.5)]
    for number in range(2000):
        running.append(router.choose(targets, hash_prefix("", [b"system " * 100, b"%d" % (number % 300)]))[0])
        running[-1].outstanding_tokens += 100
        if number >= concurrent:
            running[number - concurrent].outstanding_tokens -= 100
    assert 95 <= running.count(canary) <= 105
