"""The record of usage and its reports, quotas, tenants' models, and keys' names and expiry."""

import asyncio
import csv
import logging
import re
import socket
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import datetime, timedelta, timezone

import anthropic
import httpx
import openai
import pytest
import redis

from octavo.admission import usage
from octavo.admission.controller import AdmissionController
from octavo.admission.usage_file import UsageFile
from octavo.cli import main
from octavo.config.server_settings import GatewaySettings
from octavo.core.errors import StartupError
from octavo.router import wire
from octavo.server.gateway import Gateway
from tests.cli.helpers import OCTAVO
from tests.gateway.helpers import ADMIN, FakeOpenAIServer, FlakyProxy, gateway, key, stalled, tenants_file
from tests.gateway.test_rate_limiter import needs_redis, redis_at
from tests.multi_model.test_server import several
from tests.server.helpers import PATIENCE, eventually, serving, user
from tests.support.adapters import write_adapter

PROMPT = list(range(10, 50))
SHORT = {"prompt": "x", "max_tokens": 5}  # the fake server counts 7 + 5 tokens for it
NOON = datetime(2031, 1, 30, 12, tzinfo=timezone.utc)
TENANTS = {
    "named": {"keys": [{"name": "ci", "key": "sk-ci"}, "sk-named"]},
    "daily": {"tokens_per_day": 120},
    "open": {"tokens_per_month": 300},
    "burst": {"tokens_per_day": 160},
    "slow": {},
    "ops": {"role": "metrics"},
}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A list that holds the time, so that no test meets a real midnight."""
    times = [NOON]
    monkeypatch.setattr(usage, "now", lambda: times[0])
    return times


@pytest.fixture(scope="module")
def replica(tiny_llama):
    with serving(tiny_llama, served_model_name=("tiny", "alias"), engine={"speculation": False}) as running:
        yield running


@pytest.fixture(scope="module", params=["server", "gateway"])
def frontend(request, tiny_llama, replica, tmp_path_factory):
    folder = tmp_path_factory.mktemp("usage")
    settings = {"tenants": tenants_file(folder, **TENANTS), "state_dir": str(folder / "state")}
    if request.param == "server":
        with serving(tiny_llama, admin_key=("root",), served_model_name=("tiny", "alias"), **settings) as running:
            yield running
    else:
        with gateway(replica, **settings) as running:
            running.executor = replica.executor
            yield running


@pytest.fixture(scope="module")
def fake():
    with FakeOpenAIServer() as server:
        yield server


def report(running, **query):
    response = running.http.get("/admin/usage", params=query, headers=ADMIN)
    assert response.status_code == 200, response.text
    return response.json()


def tokens(running, **query):
    return sum(row["total_tokens"] for row in report(running, **query)["data"])


def ask(running, tenant, **body):
    return running.post({"prompt": PROMPT, "ignore_eos": True} | body, headers=key(tenant))


def stored(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT total(requests), total(completion_tokens) FROM usage").fetchone()


def test_the_record_is_what_the_official_clients_were_told(frontend, replica, clock):
    complete = frontend.openai.with_options(api_key="sk-ci").completions.create
    told = [complete(model=name, prompt=PROMPT, max_tokens=4).usage for name in ("tiny", "alias")]
    clock[0] += timedelta(days=1)
    with anthropic.Anthropic(base_url=frontend.url, api_key="sk-named") as client:
        message = client.messages.create(model="alias", messages=user("Hello"), max_tokens=3)
    assert ask(frontend, "named", model="absent").status_code == 404
    first, second = report(frontend, tenant="named")["data"]
    assert first == {
        "day": "2031-01-30",
        "tenant": "named",
        "key": "ci",
        "model": "tiny",
        "requests": 2,
        "prompt_tokens": 80,
        "cached_tokens": sum(each.prompt_tokens_details.cached_tokens for each in told),
        "completion_tokens": sum(each.completion_tokens for each in told),
        "total_tokens": sum(each.total_tokens for each in told),
    }
    assert first["cached_tokens"] > 0
    assert (second["day"], second["key"], second["requests"]) == ("2031-01-31", "key-2", 1)
    assert second["completion_tokens"] == message.usage.output_tokens
    assert [row["requests"] for row in report(frontend, tenant="named", group_by="model")["data"]] == [3]
    assert report(frontend, tenant="named", start="2031-01-31")["data"] == [second]
    assert report(frontend, month="2030-12")["data"] == []


def test_a_quota_refuses_what_it_cannot_cover_until_it_resets(frontend, clock):
    assert [ask(frontend, "daily", max_tokens=10).status_code for _ in range(2)] == [200, 200]
    client = frontend.openai.with_options(api_key="sk-daily", max_retries=3)
    with pytest.raises(openai.RateLimitError, match=r"20 remain of the quota of 120 .* 2031-01-31 00:00 UTC") as raised:
        client.completions.create(model="tiny", prompt=PROMPT, max_tokens=10)
    assert raised.value.response.headers["retry-after"] == str(12 * 3600)
    own = frontend.http.get("/v1/usage", headers=key("daily")).json()
    assert own["refused_requests"] == 1, "the client did not retry"
    assert own["quotas"] == [
        {"name": "tokens_per_day", "limit": 120, "used": 100, "resets": "2031-01-31T00:00:00+00:00"}
    ]
    clock[0] += timedelta(hours=12)
    assert ask(frontend, "daily", max_tokens=10).status_code == 200


def test_an_output_with_no_limit_ends_with_the_monthly_quota(frontend, clock):
    frontend.executor.pause = 0.002
    answer = frontend.post({"messages": user("Hello"), "ignore_eos": True}, headers=key("open")).json()
    frontend.executor.pause = 0
    assert answer["choices"][0]["finish_reason"] == "length"
    assert 300 <= tokens(frontend, tenant="open") == answer["usage"]["total_tokens"] < 1500, "well before the context"
    clock[0] += timedelta(days=1)
    assert "until 2031-02-01 00:00 UTC" in ask(frontend, "open", max_tokens=1).text
    clock[0] += timedelta(days=1)
    assert ask(frontend, "open", max_tokens=1).status_code == 200


def test_requests_in_flight_cannot_overdraw_a_quota_together(frontend):
    with ThreadPoolExecutor(5) as pool:
        with stalled(frontend.executor):
            calls = [pool.submit(ask, frontend, "burst", max_tokens=10) for _ in range(5)]
            eventually(lambda: sum(call.done() for call in calls) == 2)
        answers = sorted((call.result() for call in calls), key=lambda answer: answer.status_code)
    assert [answer.status_code for answer in answers] == [200] * 3 + [429] * 2
    assert answers[-1].headers["retry-after"] == "1" and tokens(frontend, tenant="burst") == 150
    assert ask(frontend, "burst", prompt=PROMPT[:5], max_tokens=5).status_code == 200, "nothing stays reserved"


def test_a_response_in_flight_is_recorded_as_it_goes_and_only_once(frontend):
    with ThreadPoolExecutor(1) as pool:
        with stalled(frontend.executor, after=3):
            call = pool.submit(ask, frontend, "slow", max_tokens=200, stream=True)
            eventually(lambda: tokens(frontend, tenant="slow") > 40)
        call.result()
    assert [(row["requests"], row["total_tokens"]) for row in report(frontend, tenant="slow")["data"]] == [(1, 240)]


def test_a_slow_response_that_is_not_streamed_is_recorded_through_a_gateway(replica, monkeypatch):
    monkeypatch.setattr("octavo.server.failover._SECONDS_PER_REPORT", 0)
    with gateway(replica) as running, ThreadPoolExecutor(1) as pool:
        with stalled(replica.executor, after=10):
            call = pool.submit(running.post, {"prompt": PROMPT, "ignore_eos": True, "max_tokens": 40})
            eventually(lambda: tokens(running) >= len(PROMPT) + 9)
        assert call.result().is_success and tokens(running) == 80


def test_a_bad_query_is_refused_and_only_an_admin_may_ask(frontend):
    queries = ["month=2031-13", "month=2031-01&end=2031-01-05", "start=2031-02-01", "start=2029-01-01", "end=soon"]
    queries += ["month=9999-12", "tenants=a", "tenant=a&tenant=b", "group_by=team", "group_by="]
    assert {frontend.http.get(f"/admin/usage?{query}", headers=ADMIN).status_code for query in queries} == {400}
    callers = ({}, key("named"), key("ops"))
    assert [frontend.http.get("/admin/usage", headers=each).status_code for each in callers] == [401, 403, 403]
    assert [frontend.http.get("/dashboard/usage", headers=each).status_code for each in callers] == [401, 403, 200]


def test_without_tenants_nothing_is_stored_and_a_client_sees_only_its_own(fake, state_home):
    with gateway(fake, api_key=("sk-a",)) as running:
        assert [running.post(SHORT, headers=each).status_code for each in (key("a"), ADMIN)] == [200, 200]
        assert [row["key"] for row in report(running)["data"]] == ["admin-key-1", "api-key-1"]
        seen = running.http.get("/dashboard/usage", headers=key("a")).json()
    assert [row["tenant"] for row in seen["data"]] == ["default"] and not state_home.exists()


def test_a_request_counts_once_across_two_gateways_and_a_failover(replica, tmp_path):
    settings = {"tenants": tenants_file(tmp_path, a={}), "upstream_api_key": "root"}  # and one default --state-dir
    with (
        FlakyProxy(replica) as link,
        gateway(link, replica, routing="round-robin", **settings) as inner,
        gateway(inner, **settings) as outer,
    ):
        link.break_after = 2000
        assert [ask(outer, "a", max_tokens=40, stream=True).status_code for _ in range(2)] == [200, 200]
        assert sum(inner.router.failovers.values()) == 1
        claim = key("a") | {wire.RECORDED_HEADER: "1"}  # only an admin is believed
        assert inner.post({"prompt": PROMPT, "max_tokens": 1}, headers=claim).status_code == 200
        report(outer)
        assert [(row["requests"], row["total_tokens"]) for row in report(inner, group_by="tenant")["data"]] == [
            (3, 201)
        ]
    assert not replica.http.get("/dashboard/usage").json()["data"]


def test_a_client_that_leaves_before_the_replica_has_counted_its_prompt_pays_nothing(replica, monkeypatch):
    admit, waiting = AdmissionController.admit, threading.Event()

    async def wait_on_the_replica(admission, ctx, cost):  # as it does for a model that is loading
        if ctx.recorded_by_gateway:
            waiting.set()
            await admission.wait_in_queue(ctx, cost, asyncio.Future())
        await admit(admission, ctx, cost)

    monkeypatch.setattr(AdmissionController, "admit", wait_on_the_replica)
    body = '{"prompt": "The tide is high"}'
    head = f"POST /v1/completions HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    with gateway(replica) as running:
        with socket.create_connection(("127.0.0.1", httpx.URL(running.url).port)) as connection:
            connection.sendall((head + body).encode())
            assert waiting.wait(PATIENCE)
        eventually(lambda: running.router.admission.outcomes["disconnected"])
        assert tokens(running) == 0


def test_a_quota_outlives_kill_9(fake, tmp_path, state_home):
    tenants = tenants_file(tmp_path, a={"tokens_per_month": 10**6})
    command = [*OCTAVO, "gateway", "--upstream", fake.url, "--tenants", tenants, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r"listens on (\S+),", line)))
            with httpx.Client(base_url=url, headers=key("a"), timeout=PATIENCE, trust_env=False) as client:
                eventually(lambda: client.get("/ready").is_success)
                assert client.post("/v1/completions", json=SHORT).is_success
            eventually(lambda: stored(state_home / "octavo/usage.sqlite3") == (1, 5))
        finally:
            process.kill()
    with closing(sqlite3.connect(state_home / "octavo/usage.sqlite3")) as database:
        (day,) = database.execute("SELECT day FROM usage").fetchone()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(usage, "now", lambda: datetime.fromisoformat(f"{day}T12:00+00:00"))
        with gateway(fake, tenants=tenants_file(tmp_path, a={"tokens_per_month": 13})) as running:
            assert "1 remain of the quota" in running.post(SHORT, headers=key("a")).text


def test_requests_go_on_while_the_disk_hangs_or_fails_and_nothing_is_lost(fake, tmp_path, monkeypatch):
    add, entered, release, failures = UsageFile.add, threading.Event(), threading.Event(), [True]

    def faulty(*args):
        entered.set()
        release.wait(PATIENCE)
        if failures:
            raise sqlite3.OperationalError("database or disk is full")
        return add(*args)

    monkeypatch.setattr(UsageFile, "add", faulty)
    with gateway(fake, tenants=tenants_file(tmp_path, a={"tokens_per_day": 37}), state_dir=str(tmp_path)) as running:
        assert entered.wait(PATIENCE)
        assert [running.post(SHORT, headers=key("a")).status_code for _ in range(2)] == [200, 200]
        release.set()
        assert running.http.get("/admin/usage", headers=ADMIN).status_code == 503
        assert "disk is full" in running.http.get("/dashboard/data", headers=ADMIN).json()["verdict"]["text"]
        failures.clear()
        assert tokens(running) == 24
        assert [running.post(SHORT, headers=key("a")).status_code for _ in range(2)] == [200, 429]
    assert stored(tmp_path / "usage.sqlite3") == (3, 15)


def test_only_a_folder_that_was_asked_for_must_be_usable(fake, tmp_path, monkeypatch, caplog):
    tenants = tenants_file(tmp_path, a={})
    monkeypatch.setenv("XDG_STATE_HOME", tenants)  # a file
    with gateway(fake, tenants=tenants) as running:
        running.post(SHORT, headers=key("a"))
        assert tokens(running) == 12 and "Usage is kept in memory" in caplog.text
    with pytest.raises(StartupError, match="--state-dir"):
        Gateway(GatewaySettings(upstream=(fake.url,), state_dir=tenants))


@needs_redis
def test_gateways_share_the_record_and_catch_up_after_redis_was_down(fake, tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "_ROWS_PER_CALL", 1)
    tenants, url = tenants_file(tmp_path, a={"tokens_per_day": 50}, b={}), f"unix://{tmp_path}/redis"

    def started(name):
        return gateway(fake, tenants=tenants, redis=url, state_dir=str(tmp_path / name))

    def status(running, tenant="a"):
        return running.post(SHORT, headers=key(tenant)).status_code

    def used(running):
        return running.http.get("/v1/usage", headers=key("a")).json()["quotas"][0]["used"]

    with started("one") as one:
        with redis_at(tmp_path), started("two") as two, started("two") as sibling:
            with redis.Redis.from_url(url) as client:
                client.hset("octavo:1:usage:b", "requests", 70)  # as an earlier release left it
            for count, each in enumerate((one, two, sibling), 1):
                assert (status(each), tokens(each)) == (200, 12 * count)
            eventually(lambda: used(one) == used(two) == 36)
            assert tokens(one) == tokens(sibling) == 36
            eventually(lambda: one.http.get("/v1/usage", headers=key("b")).json()["requests"] == 70)
        assert [status(one), status(one)] == [200, 429], "it remembers what the others used"
        assert one.http.get("/admin/usage", headers=ADMIN).status_code == 503
        with started("two") as two:
            assert status(two, "b") == 200
        with redis_at(tmp_path), started("two") as two:  # this Redis is empty
            eventually(lambda: tokens(one) == 60)
            assert [row["requests"] for row in report(two, group_by="tenant")["data"]] == [4, 1]
            with redis.Redis.from_url(url) as client:
                client.delete("octavo:1:record:revisions")  # as if no write had been acknowledged
            assert tokens(one) == tokens(two) == 60
            with started("new") as new:
                assert status(new) == 429


@needs_redis
def test_gateways_cannot_overdraw_a_quota_together(replica, tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "_WRITE_INTERVAL", 10 * PATIENCE)  # so only a report copies usage to Redis
    monkeypatch.setattr("octavo.admission.redis_limiter._TIMEOUT", PATIENCE)
    tenants = tenants_file(tmp_path, a={"tokens_per_month": 160})
    with (
        redis_at(tmp_path) as url,
        gateway(replica, tenants=tenants, redis=url, state_dir=str(tmp_path / "one")) as one,
        gateway(replica, tenants=tenants, redis=url, state_dir=str(tmp_path / "two")) as two,
        ThreadPoolExecutor(2) as pool,
    ):
        assert ask(one, "a", max_tokens=10).status_code == 200
        with stalled(replica.executor):
            calls = [pool.submit(ask, each, "a", max_tokens=10) for each in (one, two)]
            eventually(lambda: len(replica.server._state.admission.in_flight) == 2)
            for refused in (ask(each, "a", max_tokens=10) for each in (one, two)):
                assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert [call.result().status_code for call in calls] == [200, 200]
        assert ask(two, "a", max_tokens=10).status_code == 429
        report(one)
        assert tokens(two) == 150
        assert ask(two, "a", prompt=PROMPT[:5], max_tokens=5).status_code == 200, "nothing is counted twice"


def test_the_command_prints_a_table_and_csv_in_which_names_stay_text(fake, tmp_path, capsys):
    names = ["007", '=HYPERLINK("x")', "a;=1+1", 'plain, "quoted"', "équipe"]
    tenants = tenants_file(tmp_path, **{str(index): {"name": name} for index, name in enumerate(names)})
    with gateway(fake, tenants=tenants, root_path="/llm") as running:
        for index in range(len(names)):
            running.post(SHORT | {"model": f"made-up-{index}"}, headers=key(index))
        command = ["usage", "--url", f"{running.url}/llm/v1", "--admin-key", "root"]
        assert main([*command, "--format", "csv", "--group-by", "day", "tenant", "model"]) == 0
        header, *rows = csv.reader(capsys.readouterr().out.splitlines())
        assert main(command) == 0
        table = capsys.readouterr().out
        assert main([*command, "--month", "January"]) == 1 and "as in 2027-01" in capsys.readouterr().err
    assert header[:4] == ["day", "tenant", "model", "requests"]
    assert [row[1] for row in rows] == ["'007", '\'=HYPERLINK("x")', "a;'=1+1", *names[3:]]
    assert {(row[0], *row[2:]) for row in rows} == {("2031-01-30", "other", "1", "7", "0", "5", "12")}
    assert "from 2031-01-01 to 2031-01-30" in table and table.split()[-6:] == ["TOTAL", "5", "35", "0", "25", "60"]


def test_the_log_names_a_key_also_when_it_is_refused(fake, tmp_path, clock, caplog):
    caplog.set_level(logging.INFO, "octavo.requests")
    old = {"name": "old", "key": "sk-old", "expires": "2031-01-30T14:00:00+01:00"}
    with gateway(fake, tenants=tenants_file(tmp_path, a={"keys": [old, "sk-a"]}, ops={"role": "metrics"})) as running:
        assert running.post(SHORT, headers=key("old")).status_code == 200
        clock[0] += timedelta(hours=1)
        with pytest.raises(openai.AuthenticationError, match="expired on 2031-01-30 at 13:00 UTC"):
            running.openai.with_options(api_key="sk-old").models.list()
        assert [running.post(SHORT, headers=key(name)).status_code for name in ("a", "ops", "new")] == [200, 403, 401]
        tenants_file(tmp_path, a={})
        assert running.post(SHORT, headers=key("old")).status_code == 401
    assert re.findall(r"tenant=(\S+) key=(\S+) .*outcome=(\S+)", caplog.text) == [
        ("a", "old", "ok"),
        ("a", "old", "key_expired"),
        ("a", "key-2", "ok"),
        ("ops", "key-1", "wrong_role"),
        ("a", "old", "key_revoked"),
    ]
    assert "sk-" not in caplog.text


@contextmanager
def two_models(tiny_llama, folder, through_gateway):
    tenants = tenants_file(folder, narrow={"models": ["b"]}, tuned={"models": ["b", "tone"]}, none={"models": []})
    adapter = {"enable_lora": True, "lora_modules": [f"tone={write_adapter(folder / 'tone', tiny_llama)}"]}
    models, access = {"a": tiny_llama, "b": {"model": tiny_llama, **adapter}}, {"admin_key": ("root",)}
    with several(
        models, engine={"max_model_len": 256}, **{} if through_gateway else {"tenants": tenants, **access}
    ) as server:
        if through_gateway:
            with gateway(server, tenants=tenants) as running:
                yield running
        else:
            yield server


@pytest.mark.parametrize("through_gateway", [False, True])
def test_a_tenant_sees_and_uses_only_its_models(tiny_llama, tmp_path, through_gateway):
    def generate(tenant, **parameters):
        body = {"inputs": "A name", "parameters": {"max_new_tokens": 1, **parameters}}
        return running.http.post("/generate", json=body, headers=key(tenant)).status_code

    with two_models(tiny_llama, tmp_path, through_gateway) as running:
        client = running.openai.with_options(api_key="sk-narrow")
        assert [model.id for model in client.models.list()] == ["b"]
        assert [each["name"] for each in running.http.get("/api/tags", headers=key("narrow")).json()["models"]] == ["b"]
        for name in ("a", "tone"):
            with pytest.raises(openai.PermissionDeniedError, match="set `model` to one of b"):
                client.completions.create(model=name, prompt="A name")
        assert running.http.post("/tokenize", json=SHORT | {"model": "a"}, headers=key("narrow")).status_code == 403
        assert ask(running, "narrow", model="b:latest", max_tokens=1).status_code == 200
        assert [generate("narrow"), generate("none")] == [200, 403], "with no name, it gets its own first model"
        assert [generate(tenant, adapter_id="tone") for tenant in ("narrow", "tuned")] == [403, 200]
        rows = report(running, group_by="tenant,model")["data"]
    assert [(row["tenant"], row["model"], row["requests"]) for row in rows] == [
        ("narrow", "b", 2),
        ("tuned", "tone", 1),
    ]


def test_another_server_gets_a_limited_tenants_request_only_for_a_model_that_it_lists(fake, tmp_path):
    with gateway(fake, tenants=tenants_file(tmp_path, a={"models": ["other", "gone"]})) as running:
        statuses = [
            running.post(SHORT | {"model": name}, headers=key("a")).status_code for name in ("other", "", "gone")
        ]
    assert statuses == [200, 403, 503]
