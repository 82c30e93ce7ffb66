"""Several models behind a real socket."""

import gc
import json
import logging
import os
import shutil
import socket
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from octavo.config.server_settings import ServerSettings
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.server.api_server import ApiServer
from octavo.server.model_configs import resolve_model_configs
from octavo.server.model_loader import plan_models
from tests.gateway.helpers import tenants_file
from tests.metrics.test_promtool import is_forced_by_vllm
from tests.server.helpers import PATIENCE, GatedExecutor, Running, eventually, serving, user
from tests.support import write_model
from tests.support.tiny import RECENT_MODELS

GREEDY = {"prompt": "The name of a", "max_tokens": 8, "temperature": 0, "ignore_eos": True}


class Loads:
    """Wraps each executor that is opened, and holds loads back while `gate` is closed."""

    def __init__(self):
        self.gate = threading.Event()
        self.gate.set()
        self.executors = []

    def open(self, checkpoint, settings):
        executor = GatedExecutor()
        self.executors.append(executor)
        self.gate.wait(PATIENCE)
        return executor.open(checkpoint, settings)


def settings_for(models, engine=None, **settings):
    """The arguments of `ApiServer`. `models` maps each name to a folder, or to that model's own settings."""
    overrides = [
        (model if isinstance(model, dict) else {"model": model}) | {"served_model_name": (name,)}
        for name, model in models.items()
    ]
    shared = EngineSettings(model="unused", **{"device": "cpu", "threads": 1} | (engine or {}))
    return shared, ServerSettings(host="127.0.0.1", port=0, **settings), overrides


def budget_for(count, arguments):
    plan = plan_models(resolve_model_configs(*arguments), None, download=False)
    return sum(sorted(loader.memory_bytes for loader in plan.loaders)[-count:])


@contextmanager
def several(models, *, room=None, budget=None, engine=None, **settings):
    """With `room`, the budget holds that many models."""
    engine = ({"num_gpu_blocks_override": 128} if room else {}) | (engine or {})
    arguments = settings_for(models, engine, **settings)
    server, loads = ApiServer(*arguments, budget_for(room, arguments) if room else budget), Loads()
    running, thread = Running(server, loads), threading.Thread(target=server.run, daemon=True)
    running.loads, running.thread = loads, thread
    running.loaded = lambda: "".join(entry.names[0] for entry in server.model_registry.entries if entry.loaded)
    running.text = lambda name: running.answer(model=name, **GREEDY)["choices"][0]["text"]
    running.count = lambda series, name: running.metric(f"octavo_model_{series}", f'model_name="{name}"')
    try:
        with mock.patch("octavo.server.model_loader.open_executor", loads.open):
            thread.start()
            eventually(running.is_ready)
            running.model_registry = server.model_registry
            yield running
    finally:
        for gated in (loads, *loads.executors):
            gated.gate.set()
        running.http.close()
        running.openai.close()
        server.stop()
        thread.join(PATIENCE)
    assert not thread.is_alive()


@pytest.fixture(scope="module")
def alone(tiny_llama, tiny_qwen2):
    texts = {}
    for name, model in (("a", tiny_llama), ("b", tiny_qwen2)):
        with serving(model) as server:
            texts[name] = server.answer(**GREEDY)["choices"][0]["text"]
    assert texts["a"] != texts["b"]
    return texts


@pytest.fixture
def pair(tiny_llama, tiny_qwen2):
    return {"a": tiny_llama, "b": tiny_qwen2}


def test_models_are_listed_without_loading_and_load_as_they_were_described(pair, alone):
    with several(pair) as server:
        before = server.http.get("/v1/models").json()
        assert [card["id"] for card in before["data"]] == ["a", "b"]
        planned = [entry.loader.capacity for entry in server.model_registry.entries]
        refusal = server.post({"model": str(pair["a"]), **GREEDY})
        assert refusal.status_code == 404
        assert "this server has a, b" in refusal.text
        assert server.loaded() == ""

        assert server.text("b:latest") == alone["b"]
        assert server.loaded() == "b"
        assert server.answer(**GREEDY)["model"] == "a"
        assert server.loaded() == "ab"
        assert server.http.get("/v1/models").json() == before
        assert [entry.loaded.capacity for entry in server.model_registry.entries] == planned


def test_the_least_recently_used_model_goes_and_keeps_its_counters(pair, alone):
    with several(pair | {"c": pair["a"]}, room=2) as server:
        for name, loaded in (("a", "a"), ("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc"), ("a", "ab")):
            assert server.text(name) == alone.get(name, alone["a"])
            assert server.loaded() == loaded
            assert server.metric("octavo_model_memory_bytes") <= server.model_registry.manager.budget
        assert [server.count("loads_total", name) for name in "abc"] == [2, 2, 1]
        assert [server.count("unloads_total", name) for name in "abc"] == [1, 1, 1]
        tokens = [server.metric("vllm:generation_tokens_total", f'model_name="{name}"') for name in "abc"]
        assert tokens == [24, 16, 8]


def test_the_log_line_names_its_model_only_among_others(pair, caplog):
    def beginnings():
        return [line.partition("Avg prompt")[0] for line in caplog.messages if "Avg prompt" in line]

    caplog.set_level(logging.INFO, "octavo.metrics")
    with several(pair) as server:
        server.text("b")
    with serving(pair["a"]) as server:
        server.answer(**GREEDY)
    assert list(dict.fromkeys(beginnings())) == ["b: Engine 000: ", "Engine 000: "]


def test_first_requests_share_one_load_while_other_models_answer(pair, alone):
    with several(pair) as server, ThreadPoolExecutor(4) as pool:
        server.text("a")
        server.loads.gate.clear()
        answers = [pool.submit(server.text, "b") for _ in range(4)]
        eventually(lambda: server.count("requests_waiting", "b") == 4)
        assert server.text("a") == alone["a"]
        server.loads.gate.set()
        assert [answer.result() for answer in answers] == [alone["b"]] * 4
        assert len(server.loads.executors) == 2


def test_a_busy_model_finishes_and_then_yields_to_one_that_waits(pair, alone):
    with several(pair, room=1) as server, ThreadPoolExecutor(3) as pool:
        server.text("a")
        (executor,) = server.loads.executors
        executor.gate.clear()
        executor.steps = 0
        running = pool.submit(server.text, "a")
        eventually(lambda: executor.steps)
        waiting = pool.submit(server.text, "b")
        eventually(lambda: server.model_registry.entries[0].draining)
        later = pool.submit(server.text, "a")
        eventually(lambda: server.count("requests_waiting", "a") == 1)
        assert server.loaded() == "a"
        executor.gate.set()
        assert [each.result() for each in (running, waiting, later)] == [alone["a"], alone["b"], alone["a"]]
        assert [server.count("loads_total", name) for name in "ab"] == [2, 1]


@pytest.mark.parametrize(
    ("settings", "status", "word"),
    [
        ({"request_timeout": 0.1}, 504, "--request-timeout"),
        ({"queue_timeout": 0.1}, 503, "--queue-timeout"),
        ({"target_ttft_ms": 100}, 503, "--target-ttft-ms"),
    ],
)
def test_timeouts_end_the_wait_for_a_load(pair, settings, status, word):
    with several(pair, **settings) as server:
        server.loads.gate.clear()
        response = server.post({"model": "a", **GREEDY})
        assert (response.status_code, word in response.text) == (status, True)
        assert server.count("requests_waiting", "a") == 0
        server.loads.gate.set()
        eventually(lambda: server.loaded() == "a")
        assert server.model_registry.entries[0].num_requests == 0


def test_no_model_is_loaded_for_a_request_that_is_refused_or_runs_nothing(pair, tmp_path):
    tenants = tenants_file(
        tmp_path, poor={"tokens_per_minute": 50, "max_concurrent": 1}, slow={"requests_per_minute": 1}
    )
    with several(pair, room=1, tenants=tenants) as server:

        def ask(route, tenant="poor", **body):
            return server.http.post(route, json={"model": "b"} | body, headers={"authorization": f"Bearer sk-{tenant}"})

        assert ask("/v1/completions", "slow", model="a", **GREEDY).status_code == 200
        assert ask("/v1/completions", "slow", **GREEDY).status_code == 429
        assert ask("/v1/completions", prompt="a", max_tokens=50).status_code == 429
        assert ask("/v1/completions", prompt="a", temperature=-1).status_code == 400
        assert (
            ask("/detokenize", tokens=ask("/tokenize", prompt="A name").json()["tokens"]).json()["prompt"] == "A name"
        )
        assert ask("/api/generate", keep_alive="0s").json()["done_reason"] == "unload"
        assert (server.loaded(), len(server.loads.executors)) == ("a", 1)
        assert ask("/v1/completions", prompt="a", max_tokens=49).status_code == 200


def test_requests_that_wait_for_a_load_take_room_in_the_queue(pair):
    with several(pair, max_num_queued_reqs=3) as server, ThreadPoolExecutor(1) as pool:
        server.loads.gate.clear()
        first = pool.submit(server.post, {"n": 2, "prompt": "a"})
        eventually(lambda: server.count("requests_waiting", "a") == 1)
        assert "the queue is full" in server.post({"model": "b", "n": 2, "prompt": "a"}).text
        server.loads.gate.set()
        assert first.result().status_code == server.post({"n": 3, "prompt": "a"}).status_code == 200


def test_a_client_that_leaves_and_a_shutdown_end_the_wait_for_a_load(pair):
    route, body = "/v1/completions", json.dumps({"model": "a", "prompt": "Hello"})
    with several(pair) as server, ThreadPoolExecutor(1) as pool:
        server.loads.gate.clear()
        with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as client:
            head = f"POST {route} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
            client.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
            eventually(lambda: server.count("requests_waiting", "a") == 1)
        eventually(lambda: server.count("requests_waiting", "a") == 0)

        answer = pool.submit(server.http.post, route, json=json.loads(body))
        eventually(lambda: server.count("requests_waiting", "a") == 1)
        server.stop()
        assert (answer.result().status_code, "shutting down" in answer.result().text) == (503, True)
        server.thread.join(PATIENCE / 2)
        assert not server.thread.is_alive()


def test_a_model_that_cannot_load_costs_no_other_its_place_and_is_tried_again(pair, alone, tmp_path):
    folder = shutil.copytree(pair["b"], tmp_path / "b")
    with several(pair | {"b": folder}, room=1) as server:
        server.text("a")
        (folder / "model.safetensors").rename(tmp_path / "away")
        response = server.post({"model": "b", **GREEDY})
        assert response.status_code == 503
        assert "the model `b` could not be loaded" in response.text
        assert "safetensors" in response.text
        assert (server.loaded(), server.is_ready(), server.count("load_failures_total", "b")) == ("a", True, 1)
        (tmp_path / "away").rename(folder / "model.safetensors")
        assert server.text("b") == alone["b"]


def test_an_engine_that_fails_is_loaded_afresh(pair, alone):
    with several(pair) as server:
        server.text("a")
        server.loads.executors[0].submit = mock.Mock(side_effect=RuntimeError("a kernel broke"))
        assert server.post({"model": "a", **GREEDY}).status_code == 500
        assert server.is_ready()
        assert [server.text(name) for name in "ba"] == [alone["b"], alone["a"]]
        assert server.metric("octavo_model_unloads_total", 'reason="failure"') == 1


def test_keep_alive_unloads_an_idle_model(pair):
    with several(pair) as server:
        server.text("a")
        entry = server.model_registry.entries[0]
        entry.set_keep_alive(3600)
        eventually(lambda: entry.expires)
        assert entry.expires == pytest.approx(time.time() + 3600, abs=PATIENCE)
        entry.set_keep_alive(-1)
        eventually(lambda: entry.expires is None)
        entry.set_keep_alive(0)
        eventually(lambda: server.metric("octavo_model_unloads_total", 'reason="keep_alive"') == 1)
        assert server.loaded() == ""


def test_busy_models_never_compute_at_once_and_share_their_threads(pair, alone):
    def threads():
        return len(os.listdir("/proc/self/task")) - threading.active_count()

    with several(pair, engine={"threads": 16}) as server:
        server.text("a")
        before = threads()
        server.text("b")
        assert threads() - before < 8

    inside, most = set(), []

    def watched(submit):
        def watch(plan):
            inside.add(submit)
            time.sleep(0.002)
            most.append(len(inside))
            inside.discard(submit)
            return submit(plan)

        return watch

    with several(pair, engine={"threads": 2}) as server, ThreadPoolExecutor(6) as pool:
        assert dict(zip("ab", pool.map(server.text, "ab"), strict=True)) == alone
        for executor in server.loads.executors:
            executor.submit = watched(executor.submit)
        assert list(pool.map(server.text, "ab" * 6)) == [alone["a"], alone["b"]] * 6
        assert set(most) == {1}


def test_unloading_gives_the_memory_back(tiny_llama):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    wide = {"model": tiny_llama, "load_format": "dummy", "dtype": "float32", "hf_overrides": {"vocab_size": 400_000}}
    with several({"a": tiny_llama, "w": wide}) as server:
        server.text("a")
        gc.collect()  # or earlier tests' garbage could be freed between two readings
        entry, before = server.model_registry.entries[1], resident()
        size = entry.describe().bytes
        for unloads in (1, 2):
            server.text("w")
            assert resident() - before > 0.8 * size > 200e6
            entry.set_keep_alive(0)
            eventually(lambda: server.count("unloads_total", "w") == unloads)  # noqa: B023
            assert resident() - before < 0.2 * size


def test_metrics_have_one_header_for_each_family_and_no_series_twice(pair):
    with several(pair, engine={"enable_lora": True}) as server:
        server.text("b")
        scrape = server.http.get("/metrics").text
    headers = Counter(line.split()[2] for line in scrape.splitlines() if line.startswith("# TYPE"))
    samples = [sample for family in text_string_to_metric_families(scrape) for sample in family.samples]
    assert max(headers.values()) == max(Counter((each.name, *each.labels.items()) for each in samples).values()) == 1
    tokens = {each.labels["model_name"]: each.value for each in samples if each.name == "vllm:generation_tokens_total"}
    assert tokens == {"a": 0, "b": 8}
    if shutil.which("promtool"):
        result = subprocess.run(["promtool", "check", "metrics"], input=scrape, capture_output=True, text=True)
        assert [line for line in (result.stdout + result.stderr).splitlines() if not is_forced_by_vllm(line)] == []


def test_adapters_belong_to_one_model_and_outlast_its_unloading(pair, alone, tmp_path):
    from tests.support.adapters import write_adapter

    for name, model in pair.items():
        write_adapter(tmp_path / name, model)
    models = pair | {"b": {"model": pair["b"], "lora_modules": (f"y={tmp_path / 'b'}",)}}
    with several(models, room=1, engine={"enable_lora": True}, lora_dir=str(tmp_path)) as server:

        def load(**body):
            return server.http.post("/v1/load_lora_adapter", json=body)

        assert load(lora_name="x", lora_path="a").status_code == 200
        assert load(lora_name="z", lora_path="b", base_model_name="b").status_code == 200
        assert "a has an adapter of that name" in load(lora_name="x", lora_path="b", base_model_name="b").text
        assert load(lora_name="b", lora_path="a").status_code == 400
        parents = {card["id"]: card["parent"] for card in server.http.get("/v1/models").json()["data"]}
        assert (parents, server.loaded()) == ({"a": None, "x": "a", "b": None, "y": "b", "z": "b"}, "")
        assert [card["name"] for card in server.http.get("/api/tags").json()["models"]] == list(parents)
        x, y = server.text("x"), server.text("y")
        assert not {x, y} & set(alone.values())
        assert [server.text(name) for name in "xzb"] == [x, y, alone["b"]]
        assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "z"}).status_code == 200
        assert server.post({"model": "z", **GREEDY}).status_code == 404


def test_a_chat_model_an_embedder_and_a_reranker_take_shared_flags_where_they_can(tiny_llama, tmp_path):
    from tests.support.encoders import write_pooling_model

    write_pooling_model(tmp_path / "e", "bert", "mean_tokens")
    write_pooling_model(tmp_path / "r", "bert", "rerank")
    texts = [f"text {number} " * 20 for number in range(40)]
    with serving(tmp_path / "e") as server:
        vectors = server.http.post("/v1/embeddings", json={"input": texts}).json()["data"]
    models = {"a": tiny_llama, "e": tmp_path / "e", "r": tmp_path / "r"}
    with several(models, engine={"max_model_len": 1024, "enable_lora": True}) as server:
        assert [card["max_model_len"] for card in server.http.get("/v1/models").json()["data"]] == [1024, 200, 200]
        assert [entry.describe().generates for entry in server.model_registry.entries] == [True, False, False]
        assert server.http.post("/v1/embeddings", json={"model": "e", "input": texts}).json()["data"] == vectors
        ranked = server.http.post("/v1/rerank", json={"model": "r", "query": "a", "documents": ["b", "c"]})
        assert len(ranked.json()["results"]) == 2
        assert server.text("a")
        assert server.loaded() == "aer"


def test_a_request_that_names_no_model_gets_one_that_can_answer_it(tiny_llama, tmp_path):
    from tests.support.encoders import write_pooling_model

    write_pooling_model(tmp_path / "e", "bert", "mean_tokens")
    write_pooling_model(tmp_path / "r", "bert", "rerank")
    folders = {"a": tiny_llama, "e": tmp_path / "e", "r": tmp_path / "r"}
    for names, scorer in (("ear", "r"), ("ae", "e")):
        with several({name: folders[name] for name in names}) as server:
            for path, body, name in [
                ("/v1/embeddings", {"input": "x"}, "e"),
                ("/api/embed", {"input": "x", "model": ""}, "e"),
                ("/v1/rerank", {"query": "x", "documents": ["y"]}, scorer),
                ("/score", {"queries": "x", "documents": "y"}, scorer),
                ("/v1/completions", GREEDY, "a"),
            ]:
                assert server.http.post(path, json=body).json()["model"] == name
            assert server.http.get("/info").json()["model_id"] == "a"
            assert server.http.post("/v1/messages/count_tokens", json={"messages": user("x")}).status_code == 200


def test_every_misconfigured_model_is_named_at_the_start(pair, tmp_path):
    models = {
        "fine": pair["a"],
        "absent": tmp_path / "nothing",
        "long": {"model": pair["a"], "max_model_len": 10**6},
        "large": {"model": pair["a"], "load_format": "dummy", "hf_overrides": {"vocab_size": 10**6}},
        "pool": {"model": pair["a"], "kv_cache_memory_bytes": 1 << 30},
        "adapted": {"model": pair["a"], "lora_modules": ("x=y",)},
    }
    with pytest.raises(StartupError) as raised:
        ApiServer(*settings_for(models), 100 << 20).run()
    lines = dict(line.strip(" -").split(": ", 1) for line in str(raised.value).splitlines()[1:])
    assert list(lines) == list(models)[1:]
    assert "--memory-budget" in lines["large"]
    assert "--memory-budget" in lines["pool"]
    assert "--enable-lora" in lines["adapted"]


def test_a_recurrent_models_states_are_part_of_its_share(tiny_llama, tmp_path):
    family, config = RECENT_MODELS["qwen3.5"]
    with several({"a": tiny_llama, "r": write_model(tmp_path, family, **config)}, budget=200 << 20) as server:
        server.text("r")
        plain, recurrent = (entry.loader for entry in server.model_registry.entries)
        assert recurrent.capacity.states > 0 and plain.memory_bytes + recurrent.memory_bytes <= 200 << 20
        assert server.loads.executors[-1].capacity == recurrent.capacity
