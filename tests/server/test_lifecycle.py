"""Starting, guarding, overload, disconnects, failures and stopping."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from octavo.config.server_settings import ServerSettings
from octavo.config.settings import EngineSettings
from octavo.core.errors import InvalidRequestError, StartupError
from octavo.sampling.grammars.compiler import GrammarCompiler
from octavo.server import http_server
from octavo.server.api_server import ApiServer
from octavo.text.prompts import PromptEncoder
from tests.server.helpers import PATIENCE, GatedExecutor, events_of, eventually, serving, user

LONG = {"prompt": "A long story", "max_tokens": 2000, "ignore_eos": True}


def send_raw(server, body):
    """Send a request on a socket of its own, and read nothing."""
    connection, content = socket.socket(), json.dumps(body).encode()
    connection.connect(("127.0.0.1", urlsplit(server.url).port))
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(head + b"Authorization: Bearer k\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content))
    return connection


def test_the_port_is_held_and_health_is_503_while_the_model_loads(tiny_llama):
    executor = GatedExecutor()
    executor.gate.clear()
    with serving(tiny_llama, executor=executor, wait=False) as server:
        assert server.http.get("/health").status_code == server.post({"prompt": "x"}).status_code == 503
        for method in ("GET", "POST"):  # Ollama's route and TGI's: both of their clients can read TGI's error
            error = server.http.request(method, "/", json={"inputs": "x"}).json()
            assert isinstance(error["error"], str) and error["error_type"] == "overloaded"
        port = urlsplit(server.url).port
        with pytest.raises(StartupError, match=f"port {port} .* in use"):
            ApiServer(EngineSettings(model=tiny_llama), ServerSettings(host="127.0.0.1", port=port))
        executor.gate.set()
        eventually(server.is_ready)


def test_the_port_is_bound_before_the_heavy_imports():
    code = "import sys, octavo.cli, octavo.server; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "octavo.server.http_server" in modules and not {"numpy", "starlette", "tokenizers"} & set(modules)


def test_a_load_that_ends_after_the_server_has_stopped_leaves_no_engine_running(tiny_llama):
    executor, before = GatedExecutor(), set(threading.enumerate())
    executor.gate.clear()
    with serving(tiny_llama, executor=executor, wait=False) as server:
        eventually(lambda: any(each.name.startswith("octavo-tokenizer") for each in threading.enumerate()))
        server.stop()
        eventually(server.server.loop.is_closed)
        executor.gate.set()
        eventually(lambda: not {"octavo-loader", "octavo-engine"} & {t.name for t in {*threading.enumerate()} - before})
    assert executor.steps  # the load ran to its end


def test_a_model_is_still_described_after_its_files_are_deleted(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    with serving(folder) as server:
        shutil.rmtree(folder)
        assert server.http.get("/api/tags").json()["models"][0]["size"] > 0
        assert server.http.get("/info").status_code == server.http.post("/api/show", json={}).status_code == 200


def test_a_failed_load_ends_the_server_with_its_reason(tmp_path):
    with pytest.raises(StartupError, match=r"config\.json"):
        ApiServer(EngineSettings(model=tmp_path), ServerSettings(host="127.0.0.1", port=0)).run()


def test_the_default_address_is_loopback_even_in_a_container(monkeypatch):
    monkeypatch.setenv("container", "oci")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    monkeypatch.delenv("OCTAVO_DEFAULT_HOST", raising=False)
    assert http_server.with_defaults(ServerSettings()).host == "127.0.0.1"
    monkeypatch.setenv("OCTAVO_DEFAULT_HOST", "0.0.0.0")
    assert http_server.with_defaults(ServerSettings()).host == "0.0.0.0"


def test_a_key_guards_all_but_the_open_routes(tiny_llama, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from-environment")
    with serving(tiny_llama, api_key=("one", "two"), served_model_name=("alias",)) as server:

        def status(authorization):
            return server.http.get("/v1/models", headers={"authorization": authorization}).status_code

        assert [status(header) for header in ("Bearer one", "bearer two")] == [200, 200]
        assert {status(header) for header in ("", "one", "Basic one", "Bearer on", "Bearer from-environment")} == {401}
        for path in ("/v1/completions", "/v1/chat/completions", "/anything", "/health/"):
            assert server.http.post(path, json={"prompt": "x"}).json()["error"]["code"] == 401
        assert {server.http.get(path).status_code for path in ("/health", "/metrics", "/version")} == {200}
        client = server.openai.with_options(api_key="two")
        assert [card.id for card in client.models.list()] == ["alias"]
    with serving(tiny_llama) as server:
        assert [status("Bearer one"), status("Bearer from-environment")] == [401, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_every_choice(tiny_llama, stream):
    with serving(tiny_llama, api_key=("k",), engine={"max_num_seqs": 2, "speculation": False}) as server:
        server.executor.pause = 0.02
        with send_raw(server, LONG | {"stream": stream, "n": 3}):
            eventually(lambda: server.executor.steps > 2)
            server.executor.gate.clear()
        eventually(lambda: server.http.get("/load").json() == {"server_load": 0})
        steps = server.executor.steps
        server.executor.gate.set()
        eventually(lambda: server.metric("vllm:request_success_total", '"abort"') == 3)
        assert server.executor.steps <= steps + 1
        eventually(lambda: server.in_flight() == 0)


def test_many_cancelled_calls_leave_nothing_held(tiny_llama):
    chance = random.Random(1)
    with serving(tiny_llama) as server:
        server.executor.pause = 0.005
        for _ in range(40):
            with send_raw(server, LONG | {"prompt": [7] * 40, "stream": True, "n": 3}) as connection:
                for _ in range(chance.randrange(4)):
                    connection.recv(300)
        server.answer(prompt="x")
        eventually(lambda: server.in_flight() == server.metric("vllm:kv_cache_usage_perc") == 0)
        assert server.metric("vllm:request_success_total", '"length"') <= 1
        assert server.metric("vllm:request_success_total", '"abort"') >= 30


def test_a_crowd_that_arrives_at_once_gets_the_answers_it_would_get_alone(server):
    bodies = [{"prompt": [7] * 40 + [index], "seed": index, "stop": "e ", "max_tokens": 24} for index in range(100)]

    def streamed(body):
        return "".join(chunk["choices"][0]["text"] for chunk in server.chunks(**body))

    with ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(streamed, bodies)) == [server.answer(**body)["choices"][0]["text"] for body in bodies]


def test_a_callers_id_is_only_a_label(server):
    body = LONG | {"max_tokens": 50, "seed": 1, "stream": True, "request_id": "kiln-4"}
    server.executor.gate.clear()
    with server.http.stream("POST", "/v1/completions", json=body) as kept:
        with send_raw(server, body) as cancelled:
            cancelled.recv(100)
        server.is_ready()
        server.executor.gate.set()
        last = events_of(kept.read().decode())[-1]
    assert (last["id"], last["choices"][0]["finish_reason"]) == ("cmpl-kiln-4", "length")
    assert server.post({"prompt": "x"}, headers={"x-request-id": 'a"b'}).json()["id"] == 'cmpl-a"b'


def test_more_choices_than_slots_run_in_turns_and_a_full_queue_refuses_at_once(tiny_llama):
    with serving(tiny_llama, max_num_queued_reqs=9, engine={"max_num_seqs": 4}) as server:
        server.executor.gate.clear()
        with server.http.stream("POST", "/v1/completions", json={"prompt": "x", "n": 9, "stream": True}) as stream:
            refused = server.post({"prompt": "x", "stream": True})
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert server.metric("vllm:admission_rejections_total", 'reason="max_num_queued_reqs"') == 1
            assert server.is_ready()
            server.executor.gate.set()
            choices = [chunk["choices"][0] for chunk in events_of(stream.read().decode())]
        assert sorted(choice["index"] for choice in choices if choice["finish_reason"]) == list(range(9))
        assert server.post({"prompt": "x", "n": 10}).json()["error"]["param"] == "n"


def test_a_prompt_larger_than_the_pool_is_refused(tiny_llama):
    with serving(tiny_llama, engine={"num_gpu_blocks_override": 10}) as server:
        assert "maximum context length is 160" in server.post({"prompt": [7] * 161}).json()["error"]["message"]
        assert server.answer(prompt=[7] * 159)["usage"]["total_tokens"] == 160


def test_a_stalled_reader_loses_nothing_and_delays_nobody(tiny_llama):
    body = {"messages": user("x"), "n": 16, "seed": 1, "max_tokens": 400, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 20}
    small = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)])
    with (
        serving(tiny_llama, engine={"speculation": False}) as server,
        httpx.Client(transport=small) as slow,
        slow.stream("POST", f"{server.url}/v1/chat/completions", json=body | {"stream": True}) as stream,
    ):
        whole = server.answer(**body)["choices"]
        parts = [chunk["choices"][0] for chunk in events_of(stream.read().decode())]
    assert len(parts) < 16 * 400, "the stream never had to merge"
    for choice in whole:
        own = [part for part in parts if part["index"] == choice["index"]][1:]
        assert "".join(part["delta"]["content"] for part in own) == choice["message"]["content"]
        assert [entry for part in own for entry in part["logprobs"]["content"]] == choice["logprobs"]["content"]


def test_health_answers_while_a_large_prompt_is_tokenized(server, monkeypatch):
    entered, release, from_text = threading.Event(), threading.Event(), PromptEncoder.from_text

    def held_back(*arguments):
        entered.set()
        release.wait(PATIENCE)
        return from_text(*arguments)

    monkeypatch.setattr(PromptEncoder, "from_text", held_back)
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(server.post, {"prompt": "fern " * 10_000})
        assert entered.wait(PATIENCE)
        try:
            assert server.http.get("/health", timeout=PATIENCE / 4).status_code == 200
        finally:
            release.set()
        assert large.result().status_code == 400


def test_slow_grammars_leave_threads_for_other_requests(server, monkeypatch):
    crowd = min(32, os.cpu_count() + 4)  # as many as asyncio's own pool has threads
    entered, release = threading.Semaphore(0), threading.Event()

    def held_back(*arguments):
        entered.release()
        release.wait(PATIENCE)
        raise InvalidRequestError("too slow")

    monkeypatch.setattr(GrammarCompiler, "compile", held_back)
    with ThreadPoolExecutor(crowd) as pool:
        slow = [pool.submit(server.post, {"prompt": "x", "guided_regex": "a"}) for _ in range(crowd)]
        try:
            assert all(entered.acquire(timeout=PATIENCE) for _ in slow)
            assert server.http.post("/tokenize", json={"prompt": "x"}, timeout=PATIENCE / 4).status_code == 200
        finally:
            release.set()


def test_when_the_engine_dies_callers_get_errors_and_health_turns_503(tiny_llama):
    with serving(tiny_llama) as server, ThreadPoolExecutor(1) as pool:
        server.executor.gate.clear()
        waiting = pool.submit(server.post, LONG)
        eventually(lambda: server.executor.steps)
        with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as stream:
            server.executor.failure = RuntimeError("the device fell off the bus")
            server.executor.gate.set()
            assert events_of(stream.read().decode())[-1]["error"]["code"] == 500
        assert waiting.result().status_code == 500
        assert server.http.get("/health").status_code == server.post({"prompt": "x"}).status_code == 503


def wake_ups(process):
    statuses = [path.read_text() for path in process.glob("task/*/status")]
    return sum(int(line.split()[1]) for status in statuses for line in status.splitlines() if "ctxt_switches" in line)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_sleeps_when_idle_and_ends_streams_with_an_error_on_a_signal(tiny_llama):
    command = [sys.executable, "-m", "octavo", "serve", tiny_llama, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(
        [*command, "--device", "cpu", "--shutdown-timeout", "0"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            ready = next(line for line in process.stderr if "Ready" in line)
            url = ready.partition(" on ")[2].partition(",")[0] + "/v1/completions"

            def sleeps_for_a_second():
                before = wake_ups(Path(f"/proc/{process.pid}"))
                time.sleep(1)
                return wake_ups(Path(f"/proc/{process.pid}")) == before

            eventually(sleeps_for_a_second)
            with httpx.stream("POST", url, json=LONG | {"stream": True, "n": 200}, trust_env=False) as stream:
                process.send_signal(signal.SIGTERM)
                assert "shutting down" in events_of(stream.read().decode())[-1]["error"]["message"]
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
