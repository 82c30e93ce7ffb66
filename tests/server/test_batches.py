"""The Files and Batch routes, through OpenAI's client, on a server and on a gateway."""

import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx
import openai
import pytest

from octavo.core.errors import StartupError
from octavo.server import batch_routes, batch_store
from tests.gateway.helpers import ADMIN, FakeOpenAIServer, gateway, key, stalled, tenants_file
from tests.server.helpers import PATIENCE, eventually, serving, user

ROUTE = "/v1/completions"
TENANTS = {"ash": {}, "elm": {}, "fir": {}, "oak": {"max_concurrent": 1, "tokens_per_minute": 100_000}}


def line(index, url=ROUTE, **body):
    body = body or {"prompt": f"Fern {index}", "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    return json.dumps({"custom_id": f"r{index}", "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def client_of(server, name="ash"):
    return server.openai.with_options(api_key=f"sk-{name}")


def submit(client, lines, endpoint=ROUTE, **fields):
    content = lines if isinstance(lines, bytes) else "".join(f"{each}\n" for each in lines).encode()
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields)


def finished(client, batch):
    eventually(lambda: client.batches.retrieve(batch.id).status not in ("in_progress", "cancelling"))
    return client.batches.retrieve(batch.id)


def results(client, file_id):
    return [json.loads(each) for each in client.files.content(file_id).text.splitlines()] if file_id else []


def texts(client, batch):
    rows = results(client, finished(client, batch).output_file_id)
    return [(row["custom_id"], row["response"]["body"]["choices"][0]["text"]) for row in rows]


@pytest.fixture(scope="module", params=["server", "gateway"])
def front(request, tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    settings = {"tenants": tenants_file(folder, **TENANTS), "state_dir": str(folder / "state")}
    settings |= {"max_num_queued_reqs": 2, "queue_timeout": 60.0}
    if request.param == "server":
        with serving(tiny_llama, admin_key=("root",), **settings) as server:
            server.state = folder / "state"
            yield server
    else:
        with serving(tiny_llama) as replica, gateway(replica, **settings) as server:
            server.executor, server.state = replica.executor, folder / "state"
            yield server


def test_lines_are_answered_and_charged_like_requests(front):
    client = client_of(front, "oak")
    batch = submit(client, [line(0), line(1, prompt="x", top_p=7), line(2)], metadata={"job": "7"})
    batch = finished(client, batch)
    assert (batch.status, batch.metadata) == ("completed", {"job": "7"})
    assert batch.request_counts.model_dump() == {"total": 3, "completed": 2, "failed": 1}
    usage = front.http.get("/v1/usage", headers=key("oak")).json()
    assert '"completion_tokens": 8' in json.dumps(usage)
    direct = [front.post(json.loads(line(i))["body"], headers=key("oak")).json()["choices"][0]["text"] for i in (0, 2)]
    assert texts(client, batch) == list(zip(("r0", "r2"), direct, strict=True))
    (error,) = results(client, batch.error_file_id)
    assert (error["custom_id"], error["response"]["status_code"], error["error"]["line"]) == ("r1", 400, 2)
    assert {path.stat().st_mode & 0o077 for path in (front.state, *front.state.rglob("*"))} == {0}


def test_a_rate_limit_does_not_cut_a_line_short(tiny_llama, tmp_path):
    with serving(
        tiny_llama, tenants=tenants_file(tmp_path, ash={"tokens_per_minute": 40, "max_tokens": 200})
    ) as server:
        client, url = client_of(server), "/v1/chat/completions"
        server.executor.pause = 0.001  # so that the limiter hears of the output before it ends
        batch = finished(client, submit(client, [line(0, url, messages=user("Hi"), ignore_eos=True)], url))
        assert results(client, batch.output_file_id)[0]["response"]["body"]["usage"]["completion_tokens"] == 200
        assert server.post({"prompt": "x"}, headers=key("ash")).status_code == 429


def test_lines_are_recorded_under_their_key_and_stop_at_the_quota(tmp_path):
    keys = [{"name": "web", "key": "sk-web"}, {"name": "nightly", "key": "sk-ash"}]
    tenants = tenants_file(tmp_path, ash={"keys": keys, "tokens_per_day": 25, "max_concurrent": 1})
    with FakeOpenAIServer() as other, gateway(other, tenants=tenants) as front:
        client = client_of(front)
        batch = finished(client, submit(client, map(line, range(4))))  # each takes 11 tokens
        assert [row["response"]["status_code"] for row in results(client, batch.error_file_id)] == [429, 429]
        (row,) = front.http.get("/admin/usage", headers=ADMIN).json()["data"]
        assert (row["key"], row["requests"]) == ("nightly", 2)


def test_files_and_batches_follow_a_tenant_but_not_a_later_one_of_its_name(tmp_path):
    def seen_with(name):
        tenants_file(tmp_path, ash={"keys": [f"sk-{name}"]})
        client = client_of(front, name)
        return len(client.files.list().data), len(client.batches.list().data)

    def remove():
        tenants_file(tmp_path, elm={})
        assert not client_of(front, "elm").files.list().data

    with FakeOpenAIServer() as other:
        with gateway(other, tenants=tenants_file(tmp_path, ash={})) as front:
            finished(client_of(front), submit(client_of(front), [line(0)]))
            assert seen_with("replaced") == (2, 1)
            remove()
            assert seen_with("replaced") == (2, 1), "it was removed by mistake"
            remove()
        with gateway(other, tenants=tenants_file(tmp_path, ash={"keys": ["sk-stranger"]})) as front:
            assert seen_with("stranger") == (0, 0)


def test_a_folder_with_no_table_of_reused_names_keeps_its_data_and_its_removed_tenants(tmp_path):
    settings = {"tenants": tenants_file(tmp_path, ash={}, elm={}), "state_dir": str(tmp_path)}
    with FakeOpenAIServer() as other:
        with gateway(other, **settings) as front:
            batches = [finished(each, submit(each, [line(0)])) for each in (client_of(front), client_of(front, "elm"))]
            tenants_file(tmp_path, ash={})
            client_of(front).files.list()
        with closing(sqlite3.connect(tmp_path / "batches" / "batches.sqlite3")) as db:
            db.execute("DROP TABLE reused_names")  # as commit 6790387 leaves the folder
        tenants_file(tmp_path, ash={}, elm={"keys": ["sk-stranger"]})
        with gateway(other, **settings) as front:
            assert texts(client_of(front), batches[0]) == [("r0", "word " * 4)]
            assert not client_of(front, "stranger").batches.list().data


def test_a_server_with_another_tenants_file_removes_no_tenant_from_a_shared_folder(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    state = {"state_dir": str(tmp_path / "state")}
    with FakeOpenAIServer() as other, gateway(other, tenants=tenants_file(tmp_path, ash={}), **state) as front:
        finished(client_of(front), submit(client_of(front), [line(0)]))
        with gateway(other, tenants=tenants_file(elsewhere, elm={}), **state):
            tenants_file(tmp_path, ash={"keys": ["sk-replaced"]})
            assert len(client_of(front, "replaced").files.list().data) == 2


def test_chat_and_responses(front):
    client = client_of(front)
    for url, body, kind in (
        ("/v1/chat/completions", {"messages": user("Hi"), "max_tokens": 2}, "chat.completion"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}, "response"),
    ):
        (row,) = results(client, finished(client, submit(client, [line(0, url, **body)], url)).output_file_id)
        assert row["response"]["body"]["object"] == kind


def test_a_tenant_sees_only_its_own(front):
    ash, elm = client_of(front), client_of(front, "elm")
    batch = finished(ash, submit(ash, [line(0)]))
    assert not list(elm.files.list()) and not list(elm.batches.list())
    for call, id in (
        *((call, batch.id) for call in (elm.batches.retrieve, elm.batches.cancel)),
        *((call, batch.output_file_id) for call in (elm.files.retrieve, elm.files.content, elm.files.delete)),
        (lambda id: elm.batches.create(input_file_id=id, endpoint=ROUTE, completion_window="24h"), batch.input_file_id),
    ):
        with pytest.raises(openai.NotFoundError):
            call(id)
    assert front.http.get("/v1/files").status_code == 401


def test_files_are_listed_in_pages_and_deleted(front):
    files, week = client_of(front, "fir").files, {"anchor": "created_at", "seconds": 7 * 86400}
    made = [files.create(file=(f"é{i}.jsonl", b"%d" % i), purpose="batch", expires_after=week) for i in range(5)]
    assert files.retrieve(made[1].id) == made[1] and files.content(made[1].id).read() == b"1"
    assert (made[1].filename, made[1].expires_at - made[1].created_at) == ("é1.jsonl", 7 * 86400)
    assert list(files.list(limit=2, order="asc")) == made and not list(files.list(purpose="batch_output"))
    assert [files.delete(file.id).id for file in files.list(limit=2)] == [file.id for file in reversed(made)]
    assert not list(files.list()) and not list(front.state.rglob(made[0].id))


def test_a_file_reads_the_same_however_it_was_saved(front):
    client, lines = client_of(front), [line(0), line(1, prompt="Forêt\u2028", max_tokens=2, temperature=0)]
    expected, untidy = texts(client, submit(client, lines)), "\r\n" + "\r\n \r\n".join(lines)
    assert len(expected) == 2
    for encoding in ("utf-8-sig", "utf-16"):
        assert texts(client, submit(client, untidy.encode(encoding))) == expected


def test_an_invalid_file_fails_with_its_line_numbers(front, monkeypatch):
    client = client_of(front)
    batch = submit(client, [line(0), "", "{", line(0), line(1, "/v1/embeddings"), line(2, stream=True)])
    assert batch.status == "failed" and client.batches.retrieve(batch.id) == batch
    found = [(error.line, error.code) for error in batch.errors.data]
    assert found == [(3, "invalid_line"), (4, "duplicate_custom_id"), (5, "mismatched_url"), (6, "invalid_line")]
    assert submit(client, b"\r\n").errors.data[0].code == "empty_file"
    monkeypatch.setattr(batch_routes, "MAX_LINES", 1)
    assert submit(client, [line(0), line(1)]).errors.data[0].code == "too_many_tasks"
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(batch.id)


def test_bad_uploads_and_limits(front, monkeypatch):
    client = client_of(front)
    with pytest.raises(openai.BadRequestError, match="purpose must be"):
        client.files.create(file=b"x", purpose="fine-tune")
    for kind in ("application/json", "multipart/form-data", "multipart/form-data; boundary=b"):
        response = front.http.post("/v1/files", content=b"{}", headers=key("ash") | {"content-type": kind})
        assert response.status_code == 400, response.text
    for module, name, words in (
        (batch_routes, "MAX_FILE_BYTES", "split it"),
        (batch_store, "MAX_STORED_BYTES", "delete"),
    ):
        with monkeypatch.context() as patch, pytest.raises(openai.APIStatusError, match=words):
            patch.setattr(module, name, 3)
            client.files.create(file=b"four", purpose="batch")


def test_a_cancelled_batch_accounts_for_every_line_and_held_no_room_in_the_queue(front):
    client = client_of(front)
    with stalled(front.executor):
        batch = submit(client, map(line, range(5)))
        eventually(lambda: front.http.get("/admin/requests", headers=ADMIN).json()["data"])
        assert front.http.get("/load").json() == {"server_load": 0}
        client.files.delete(batch.input_file_id)
        assert client.batches.cancel(batch.id).status == "cancelling"
        batch = finished(client, batch)
    assert (batch.status, batch.output_file_id) == ("cancelled", None)
    found = [(row["custom_id"], row["error"]["code"]) for row in results(client, batch.error_file_id)]
    assert found == [(f"r{index}", "batch_cancelled") for index in range(5)]
    assert not list(front.state.rglob(batch.input_file_id))


def test_a_batch_waits_for_a_busy_replica_and_expires(monkeypatch):
    with FakeOpenAIServer() as other, gateway(other) as front:
        other.status = 429
        batch = submit(front.openai, [line(0)])
        eventually(lambda: other.requests)
        other.status = 200
        assert texts(front.openai, batch) == [("r0", "word " * 4)]
        monkeypatch.setattr(batch_routes, "_COMPLETION_SECONDS", 0)
        batch = finished(front.openai, submit(front.openai, [line(0)]))
        assert batch.status == "expired"
        assert results(front.openai, batch.error_file_id)[0]["error"]["code"] == "batch_expired"
        upload = {"files": {"file": b"x"}, "data": {"purpose": "batch"}, "headers": {"origin": "http://example.com"}}
        assert front.http.post("/v1/files", **upload).status_code == 403


def test_nothing_is_written_before_an_upload_and_another_format_is_refused(state_home, tmp_path):
    with FakeOpenAIServer() as other:
        with gateway(other) as front:
            assert not list(front.openai.batches.list()) and not state_home.exists()
        (tmp_path / "batches").mkdir()
        with closing(sqlite3.connect(tmp_path / "batches" / "batches.sqlite3")) as db:
            db.execute("PRAGMA user_version = 99")
        with pytest.raises(StartupError, match="format version 99"), gateway(other, state_dir=str(tmp_path)):
            pass


@contextmanager
def gateway_process(replica, folder):
    socket, transport = folder / "socket", httpx.HTTPTransport(uds=str(folder / "socket"))
    flags = ["--upstream", replica.url, "--uds", socket, "--state-dir", folder, "--request-log", "off"]
    with (
        subprocess.Popen([sys.executable, "-m", "octavo", "gateway", *flags]) as process,
        httpx.Client(transport=transport, base_url="http://localhost", timeout=PATIENCE) as http,
    ):

        def is_ready():
            try:
                return http.get("/ready").is_success
            except httpx.TransportError:
                return False

        try:
            eventually(is_ready)
            yield openai.OpenAI(base_url="http://localhost/v1", api_key="unused", http_client=http)
        finally:
            process.send_signal(signal.SIGKILL)


def test_after_kill_9_each_line_is_answered_once(tiny_llama, tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("k"), [line(index) for index in range(40)]
    with serving(tiny_llama) as replica:
        with stalled(replica.executor, after=12), gateway_process(replica, folder) as client:
            batch = submit(client, lines)
            eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed)
            before = client.batches.retrieve(batch.id).request_counts.completed
        with gateway(replica, state_dir=str(folder)) as one, gateway(replica, state_dir=str(folder)) as two:
            found = texts(one.openai, batch)
        assert 0 < before < 40
        # Lines that were running at the kill may run again, but none that had been recorded.
        assert sum(each.server.gateway.admission.outcomes["ok"] for each in (one, two)) <= 40 - before
        assert found == texts(replica.openai, submit(replica.openai, lines))
        assert [id for id, _ in found] == [f"r{index}" for index in range(40)]


def test_a_line_that_is_interrupted_is_charged_once(tiny_llama, tmp_path):
    def charged(server):
        rows = server.http.get("/admin/usage", headers=ADMIN).json()["data"]
        return [(row["requests"], row["completion_tokens"]) for row in rows]

    settings = {"state_dir": str(tmp_path), "admin_key": ("root",), "engine": {"speculation": False}}
    with serving(tiny_llama, **settings) as first, stalled(first.executor, after=10):
        batch = submit(first.openai, [line(0, prompt="Fern", max_tokens=40, ignore_eos=True)])
        eventually(lambda: any(ctx.output_tokens for ctx in list(first.server._state.admission.in_flight)))
        assert charged(first) == [], "a crash would leave this in the record"
        first.server.drain()
        eventually(first.server._stopped.is_set)
    with serving(tiny_llama, **settings) as second:
        assert finished(second.openai, batch).status == "completed"
        assert charged(second) == [(1, 40)]


def test_a_server_stops_without_waiting_for_a_batch_and_resumes_it(tiny_llama):
    with serving(tiny_llama, shutdown_timeout=10.0 * PATIENCE) as first:
        assert submit(first.openai, [line(0, model="absent")]).errors.data[0].code == "model_not_found"
        with stalled(first.executor):
            batch = submit(first.openai, map(line, range(3)))
            eventually(lambda: first.executor.steps)
            first.server.drain()
            eventually(first.server._stopped.is_set)
    with serving(tiny_llama) as second:
        assert [id for id, _ in texts(second.openai, batch)] == ["r0", "r1", "r2"]
