"""Keys, roles and budgets, which a server and a gateway enforce alike."""

import hashlib
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import openai
import pytest

from octavo.admission import tenants
from tests.gateway.helpers import ADMIN, FakeOpenAIServer, gateway, key, stalled, tenants_file
from tests.server.helpers import events_of, eventually, serving, user

TENANTS = {
    "burst": {"tokens_per_minute": 400},
    "small": {"tokens_per_minute": 250},
    "open": {"tokens_per_minute": 200},
    "open-streamed": {"tokens_per_minute": 200},
    "sly": {"tokens_per_minute": 100},
    "tight": {"tokens_per_minute": 100},
    "rich": {"tokens_per_minute": 100_000, "max_tokens": 400},
    "leaver": {"tokens_per_minute": 1000, "max_concurrent": 1},
    "rare": {"requests_per_minute": 2},
    "capped": {"max_tokens": 5},
    "a": {"cache_group": "team"},
    "b": {"cache_group": "team"},
    "c": {},
    "d": {},
    "prometheus": {"role": "metrics"},
    "boss": {"role": "admin"},
}
PROMPT = list(range(10, 20))


@pytest.fixture(scope="module", params=["server", "gateway"])
def frontend(request, tiny_llama, tmp_path_factory):
    """Its `executor` is the engine's, wherever that runs."""
    settings = {"tenants": tenants_file(tmp_path_factory.mktemp("tenants"), **TENANTS), "api_key": ("sk-flag",)}
    if request.param == "server":
        with serving(tiny_llama, admin_key=("root",), **settings) as running:
            yield running
    else:
        with (
            serving(tiny_llama, api_key=("inner",)) as replica,
            gateway(replica, upstream_api_key="inner", **settings) as running,
        ):
            running.executor = replica.executor
            yield running


def ask(frontend, tenant, **body):
    return frontend.post({"prompt": PROMPT, "ignore_eos": True} | body, headers=key(tenant))


def usage(frontend, tenant):
    return frontend.http.get("/v1/usage", headers=key(tenant)).json()


def test_calls_that_arrive_together_cannot_overshoot_and_refusals_cost_nothing(frontend):
    with ThreadPoolExecutor(8) as pool:
        with stalled(frontend.executor):
            calls = [pool.submit(ask, frontend, "burst", max_tokens=140) for _ in range(8)]
            eventually(lambda: sum(call.done() for call in calls) == 6)
        responses = sorted((call.result() for call in calls), key=lambda response: response.status_code)
    assert [response.status_code for response in responses] == [200] * 2 + [429] * 6
    headers = responses[-1].headers
    assert 1 <= int(headers["retry-after"]) <= 8 and headers["x-ratelimit-limit-tokens"] == "400"
    assert 100 <= int(headers["x-ratelimit-remaining-tokens"]) < 150
    assert re.fullmatch(r"[\d.]+s", headers["x-ratelimit-reset-tokens"])
    assert "x-ratelimit-remaining-tokens" in responses[0].headers
    totals = usage(frontend, "burst")
    assert (totals["requests"], totals["refused_requests"], totals["total_tokens"]) == (2, 6, 300)


def test_a_request_that_can_never_fit_is_told_so_and_not_retried(frontend):
    client = frontend.openai.with_options(api_key="sk-small", max_retries=3)
    with pytest.raises(openai.RateLimitError, match=r"never fit .* 250") as raised:
        client.chat.completions.create(model="", messages=user("Go."), max_completion_tokens=245)
    assert "retry-after" not in raised.value.response.headers
    assert usage(frontend, "small")["refused_requests"] == 1
    assert ask(frontend, "small", max_tokens=9, temperature=-1).status_code == 400
    assert ask(frontend, "small", max_tokens=240).status_code == 200, "neither cost anything"


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_with_no_length_tops_up_until_the_budget_is_spent(frontend, stream):
    tenant = "open-streamed" if stream else "open"
    body = {"messages": user("Go."), "ignore_eos": True, "stream": stream}
    frontend.executor.pause = 0.002
    response = frontend.post(body, headers=key(tenant))
    frontend.executor.pause = 0
    last = events_of(response.text)[-1] if stream else response.json()
    assert last["choices"][0]["finish_reason"] == "length"
    assert 128 <= usage(frontend, tenant)["completion_tokens"] < 1500, "it ends well before the context does"
    before = usage(frontend, "rich")["completion_tokens"]
    assert frontend.post(body, headers=key("rich")).status_code == 200
    assert usage(frontend, "rich")["completion_tokens"] - before == 400


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "x", "max_tokens": 200, "max_completion_tokens": 1}),
        ("/api/generate", {"model": "", "prompt": "x", "options": {"num_predict": 200}, "max_output_tokens": 1}),
        ("/generate", {"inputs": "x", "parameters": {"max_new_tokens": 60, "best_of": 2, "do_sample": True}}),
        ("/v1/chat/completions", {"messages": user("Go."), "n": 120}),
    ],
)
def test_no_way_of_asking_for_more_than_the_budget_gets_past_it(frontend, route, body):
    response = frontend.http.post(route, json=body, headers=key("sly"))
    assert response.status_code == 429 and "never fit" in response.text


def test_a_length_past_all_reason_is_refused(frontend):
    assert ask(frontend, "sly", max_tokens=1e308, n=2).status_code in (400, 429)


def test_a_request_with_no_length_fits_a_small_budget_however_its_prompt_was_estimated(frontend):
    assert frontend.post({"messages": user("q7z" * 10)}, headers=key("tight")).status_code == 200


def test_a_caller_who_leaves_frees_the_slot_and_what_was_not_used(frontend):
    body = {"prompt": PROMPT, "max_tokens": 240, "n": 4, "stream": True, "ignore_eos": True}
    with stalled(frontend.executor, after=3):
        with frontend.http.stream("POST", "/v1/completions", json=body, headers=key("leaver")) as response:
            pieces = response.iter_bytes()
            next(pieces)
            second = ask(frontend, "leaver", max_tokens=1)
        assert second.status_code == 429 and "concurrent" in second.text
        eventually(lambda: usage(frontend, "leaver")["in_flight"] == 0)
    for _ in range(3):  # each must find the slot free, however quickly it follows
        assert ask(frontend, "leaver", max_tokens=100).status_code == 200


def test_requests_a_minute(frontend):
    responses = [ask(frontend, "rare", max_tokens=1) for _ in range(3)]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert [response.headers["x-ratelimit-remaining-requests"] for response in responses] == ["1", "0", "0"]
    assert 1 <= int(responses[2].headers["retry-after"]) <= 30


@pytest.mark.parametrize("asked", [{"max_tokens": 10**6}, {"max_completion_tokens": "9"}, {}, {"max_tokens": 5}])
def test_a_longer_request_is_capped_and_a_header_says_so(frontend, asked):
    response = frontend.post({"messages": user("Go."), "ignore_eos": True} | asked, headers=key("capped"))
    assert response.json()["usage"]["completion_tokens"] == 5
    assert response.headers.get("x-octavo-max-tokens") == (None if asked == {"max_tokens": 5} else "5")


def test_only_a_cache_group_shares_prefixes(frontend):
    def cached(tenant, **body):
        answer = ask(frontend, tenant, prompt=list(range(30, 80)), max_tokens=1, **body).json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(tenant) for tenant in ("a", "b", "c", "c", "d", "flag")] == [0, 48, 0, 48, 0, 0]
    assert [cached("a", cache_salt="x"), cached("b", cache_salt="x"), cached("d", cache_salt="x")] == [0, 48, 0]


@pytest.mark.parametrize("through_gateway", [False, True])
def test_a_later_tenant_of_the_same_name_or_key_gets_no_cached_prefix(tiny_llama, tmp_path, through_gateway):
    def cached(name, *keys):
        tenants_file(tmp_path, **{name: {"keys": [f"sk-{each}" for each in keys]}})
        answer = ask(front, keys[-1], prompt=list(range(30, 80)), max_tokens=1).json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    settings = {"tenants": tenants_file(tmp_path, a={})}
    with (
        serving(tiny_llama, **{} if through_gateway else settings) as server,
        gateway(server, **settings) if through_gateway else nullcontext(server) as front,
    ):
        assert [cached("a", "one"), cached("a", "one", "two")] == [0, 48], "a further key changes nothing"
        assert [cached("a", "three"), cached("b", "one")] == [0, 0]


def test_every_route_needs_a_key_of_the_right_role(frontend):
    def statuses(path, method="GET"):
        callers = ({}, key("wrong"), key("flag"), key("c"), key("prometheus"), key("boss"), ADMIN)
        return [frontend.http.request(method, path, headers=headers).status_code for headers in callers]

    assert statuses("/v1/models") == statuses("/v1/usage") == [401, 401, 200, 200, 403, 200, 200]
    assert statuses("/metrics") == [401, 401, 403, 403, 200, 200, 200]
    for path in ("/admin/requests", "/admin/limits", "/admin/replicas"):
        assert statuses(path) == [401, 401, 403, 403, 403, 200, 200]
    assert statuses("/v1/load_lora_adapter", "POST")[:5] == [401, 401, 403, 403, 403]
    assert frontend.http.get("/v1/usage", headers={"x-api-key": "sk-d"}).json()["tenant"] == "d"
    paths = frontend.http.get("/openapi.json").json()["paths"]
    keyless = {
        path
        for path, methods in paths.items()
        for method in methods
        if frontend.http.request(method, path).status_code != 401 and "/static/" not in path
    }
    assert keyless == {"/health", "/ready", "/ping", "/load", "/version", "/openapi.json", "/docs", "/dashboard"}


def test_a_line_break_after_a_path_opens_no_route(frontend):
    assert [frontend.http.get("/metrics%0A", headers=headers).status_code for headers in (key("c"), {})] == [404] * 2
    assert frontend.http.post("/v1/load_lora_adapter%0A", json={}, headers=key("c")).status_code == 404


def test_a_client_cannot_pass_for_a_gateway(frontend):
    params = {"x-octavo-terms": '{"version": 1, "id": "0000000000000000", "tenant": "a"}'}
    response = frontend.http.get("/v1/usage", headers=key("d") | params)
    assert response.status_code == 403 or response.json()["tenant"] == "d"


def test_without_an_admin_the_admin_routes_are_off(tiny_llama):
    with serving(tiny_llama, api_key=("root",)) as server:
        response = server.http.get("/admin/requests", headers=ADMIN)
        assert response.status_code == 404 and "--admin-key" in response.text


def test_the_file_is_read_again_and_a_broken_edit_changes_nothing(tiny_llama, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "sk-env")
    caplog.set_level(logging.DEBUG, "octavo")
    path = Path(tenants_file(tmp_path, old={}))
    with serving(tiny_llama, tenants=str(path), admin_key=("root",)) as server:

        def known():
            return [name for name in ("old", "env", "hashed") if ask(server, name, max_tokens=1).status_code == 200]

        def file_is_sound():
            return "octavo_tenants_file_ok 1.0" in server.http.get("/metrics", headers=ADMIN).text

        assert known() == ["old"]
        digest = hashlib.sha256(b"sk-hashed").hexdigest()
        sound = f'tenants:\n  - name: search\n    keys: ["env:SEARCH_KEY", "sha256:{digest}"]\n'
        path.write_text(sound)
        assert known() == ["env", "hashed"] and file_is_sound()
        for broken in (sound + "    weight: heavy\n", sound + "    sk-old: 1\n", ""):
            path.write_text(broken)
            assert known() == ["env", "hashed"] and not file_is_sound()
        path.unlink()
        assert known() == ["env", "hashed"]
        path.write_text(sound.replace('"env:SEARCH_KEY"', "sk-old"))
        assert known() == ["old", "hashed"] and file_is_sound()
    assert f"{path}, line 4: weight must be a number" in caplog.text
    assert "sk-" not in caplog.text


def test_reading_the_file_holds_up_no_running_request(tmp_path, monkeypatch):
    reading, done, read = threading.Event(), threading.Event(), tenants.read_entries

    def slowly(*arguments):
        reading.set()
        done.wait()
        return read(*arguments)

    path = tenants_file(tmp_path, old={})
    with FakeOpenAIServer() as replica, gateway(replica, tenants=path) as frontend, ThreadPoolExecutor(1) as pool:
        replica.gate.clear()
        call = pool.submit(ask, frontend, "old")
        eventually(lambda: replica.open)
        monkeypatch.setattr(tenants, "read_entries", slowly)
        tenants_file(tmp_path, new={})
        eventually(reading.is_set)
        replica.gate.set()
        try:
            assert call.result(20).status_code == 200
        finally:
            done.set()
        assert [ask(frontend, name).status_code for name in ("old", "new")] == [401, 200]
