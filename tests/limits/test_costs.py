"""A request costs what it keeps, also where two limits multiply, and nothing once its client has left."""

import json
import threading
import tracemalloc
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest
from tokenizers import Tokenizer

from octavo import LLM, SamplingParams
from octavo.core import cancellation
from octavo.engine import input_processor, params_resolver
from octavo.engine.client import EngineClient
from octavo.protocols import openai_writer
from octavo.sampling import penalties
from octavo.server import handler
from octavo.text import special_tokens, tokenizer
from tests.gateway.helpers import gateway, key, tenants_file
from tests.server.helpers import PATIENCE, eventually, serving, user
from tests.support import VOCABULARY
from tests.support.encoders import write_pooling_model

LONG = " ".join(f"fern {number}." for number in range(70_000))


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving(tiny_llama) as running:
        yield running


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    write_pooling_model(folder := tmp_path_factory.mktemp("encoder"), "bert", "mean_tokens")
    with serving(folder) as running:
        yield running


class Tokenizing:
    """Counts the characters that are tokenized, and holds up slices of long texts while `gate` is closed."""

    def __init__(self, encode):
        self._encode, self.characters = encode, 0
        self.gate, self.held = threading.Event(), []  # for each thread that was held, whether it is cancelled
        self.gate.set()

    def __call__(self, backend, text):
        if len(text) > 50_000 and not self.gate.is_set():
            self.held.append(cancellation._CANCELLED.get())
            self.gate.wait(PATIENCE)
        ids = self._encode(backend, text)
        self.characters += len(text)
        return ids


@pytest.fixture
def tokenizing(monkeypatch):
    monkeypatch.setattr(tokenizer, "_encode", spy := Tokenizing(tokenizer._encode))
    yield spy
    spy.gate.set()


def send(server, path, body):
    caller = HTTPConnection("127.0.0.1", urlsplit(server.url).port, timeout=PATIENCE)
    caller.request("POST", path, json.dumps(body), {"content-type": "application/json"})
    return closing(caller)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_tokenizes_little_more_than_it_keeps(server, tiny_llama, tokenizing, side):
    ids = (
        Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))
        .encode(LONG[-999:] if side == "left" else LONG[:999])
        .ids
    )
    cut = {"truncate_prompt_tokens": 100, "truncation_side": side, "max_tokens": 1, "return_token_ids": True}
    [choice] = server.answer(prompt=LONG, **cut)["choices"]
    assert choice["prompt_token_ids"] == (ids[-100:] if side == "left" else ids[:100])
    assert tokenizing.characters < 5000


def test_so_do_the_other_routes_that_truncate(server, embedder, tokenizing):
    for frontend, path, body in [
        (server, "/v1/chat/completions", {"messages": user(LONG), "truncate_prompt_tokens": 100, "max_tokens": 1}),
        (server, "/generate", {"inputs": LONG, "parameters": {"truncate": 100, "max_new_tokens": 1}}),
        (embedder, "/api/embed", {"input": LONG, "truncate": True}),
        (embedder, "/v1/embeddings", {"input": LONG, "truncate_prompt_tokens": 100, "truncation_side": "left"}),
        (embedder, "/v1/rerank", {"query": "fern", "documents": [LONG], "max_tokens_per_doc": 100}),
    ]:
        tokenizing.characters = 0
        assert frontend.http.post(path, json=body).status_code == 200
        assert tokenizing.characters < 5000, path
    tokenizing.characters = 0
    assert embedder.http.post("/v1/embeddings", json={"input": LONG}).status_code == 400
    assert tokenizing.characters < 5000


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": LONG}),
        ("/v1/messages/count_tokens", {"messages": user(LONG)}),
        ("/v1/chat/completions", {"messages": user(LONG[:250_000])}),
        ("/api/embed", {"input": LONG}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_tokenizing_stops_when_the_client_leaves(server, embedder, tokenizing, path, body):
    tokenizing.gate.clear()
    with send(embedder if path == "/api/embed" else server, path, body):
        eventually(lambda: tokenizing.held)
    assert tokenizing.held[0].wait(PATIENCE)
    tokenizing.gate.set()
    assert server.http.post("/tokenize", json={"prompt": "fern", "padding": LONG}).status_code == 200
    assert tokenizing.characters < 5000


def test_so_it_does_behind_a_gateway(server, tokenizing):
    tokenizing.gate.clear()
    with gateway(server) as frontend:
        with send(frontend, "/tokenize", {"prompt": LONG}):
            eventually(lambda: tokenizing.held)
        assert tokenizing.held[0].wait(PATIENCE)


def test_a_request_counts_as_load_while_it_is_tokenized(server, tokenizing):
    tokenizing.gate.clear()
    with send(server, "/v1/completions", {"prompt": LONG[:250_000]}):
        eventually(lambda: tokenizing.held)
        assert server.http.get("/load").json() == {"server_load": 1}
    eventually(lambda: server.http.get("/load").json() == {"server_load": 0})


def test_the_choices_of_a_client_that_leaves_are_aborted_in_one_call(server, monkeypatch):
    calls, abort = [], EngineClient.abort
    monkeypatch.setattr(EngineClient, "abort", lambda *given, **more: calls.append(given[1:]) or abort(*given, **more))
    server.executor.gate.clear()
    steps = server.executor.steps
    with send(server, "/v1/completions", {"prompt": "x", "n": 300}):
        eventually(lambda: server.executor.steps > steps)
    eventually(lambda: calls)
    server.executor.gate.set()
    eventually(lambda: not server.in_flight())
    assert [len(ids) for ids in calls] == [300]


def test_a_gateway_finds_a_replica_that_can_answer_a_request_with_no_model(server, embedder):
    with gateway(server, embedder) as frontend:
        eventually(lambda: all(replica.is_ready for replica in frontend.router.replica_pool.replicas.values()))
        by_url = {"input": "x", "model": frontend.url}  # as Hugging Face's clients name none
        for path, body in [("/v1/embeddings", {"input": "x"}), ("/api/embed", {"input": "x"})] * 4:
            assert {frontend.http.post(path, json=by_url).status_code for _ in range(3)} == {200}
            assert frontend.http.post(path, json=body).status_code == 200
            frontend.answer(prompt="x", max_tokens=1)
            assert frontend.http.post("/generate", json={"inputs": "x", "parameters": {"max_new_tokens": 1}}).is_success


def test_large_texts_do_not_hold_up_a_smaller_one(server, tokenizing):
    tokenizing.gate.clear()
    with ExitStack() as callers:
        for _ in range(34):  # more than asyncio ever has threads
            callers.enter_context(send(server, "/tokenize", {"prompt": LONG[:300_000]}))
        eventually(lambda: tokenizing.held)
        assert server.http.post("/tokenize", json={"prompt": LONG[:20_000]}).status_code == 200


def test_the_refusal_of_a_text_to_count_names_the_limit_on_those(tiny_llama, monkeypatch):
    monkeypatch.setattr(input_processor, "MAX_COUNTED_TOKENS", 3000)
    with serving(tiny_llama) as server:
        assert server.http.post("/tokenize", json={"prompt": "<|im_end|>" * 3000}).json()["count"] == 3000
        for path, body in [("/tokenize", {"prompt": LONG}), ("/v1/messages/count_tokens", {"messages": user(LONG)})]:
            refused = server.http.post(path, json=body)
            assert refused.status_code == 400 and "at most 3000" in refused.text and "context" not in refused.text


def test_control_tokens_are_found_across_the_parts_of_a_search_and_have_a_limit(server, monkeypatch):
    def tokenize(text):
        return server.http.post("/tokenize", json={"messages": user(text)})

    expected = tokenize(text := "<|im_end|>x<|im_start|>" * 20).json()
    monkeypatch.setattr(special_tokens, "_SEARCHED_AT_ONCE", 7)
    monkeypatch.setattr(special_tokens, "MAX_SPELLINGS", 40)
    assert tokenize(text).json() == expected
    assert tokenize(text + "<|im_end|>").status_code == 400


@pytest.mark.parametrize(
    "extra", [{}, {"repetition_penalty": 1.3, "min_tokens": 5}, {"bad_words": ["a"], "logprobs": 2}]
)
def test_a_shared_table_of_biases_draws_what_a_list_does(tiny_llama, monkeypatch, extra):
    biases = dict(enumerate(np.random.default_rng(0).normal(0, 3, VOCABULARY).tolist()))
    params = SamplingParams(n=4, seed=1, max_tokens=12, logit_bias=biases, stop_token_ids=[7], **extra)
    llm, outputs = LLM(tiny_llama, device="cpu", threads=1), []
    for most_listed in (0, VOCABULARY):
        monkeypatch.setattr(params_resolver, "_MAX_LISTED_BIASES", most_listed)
        monkeypatch.setattr(penalties, "_MAX_LISTED_BANS", most_listed)
        outputs.append(llm.generate("A fern, a fern, a fern", params, use_tqdm=False)[0].outputs)
    assert outputs[0] == outputs[1]


def test_choices_make_no_copies_of_a_long_logit_bias(tiny_llama):
    vocabulary, n = 20_000, 32
    llm = LLM(tiny_llama, load_format="dummy", hf_overrides={"vocab_size": vocabulary}, device="cpu", threads=1)
    params = SamplingParams(n=n, max_tokens=2, logit_bias=dict.fromkeys(range(vocabulary), 1.0))
    tracemalloc.start()
    try:
        llm.generate("Hi", params, use_tqdm=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * n * vocabulary  # a list of edits takes 20 bytes for each


def test_many_stop_ids_are_refused_only_where_each_step_would_ban_them():
    SamplingParams(stop_token_ids=list(range(2000)))
    with pytest.raises(ValueError, match="at most 1024"):
        SamplingParams(stop_token_ids=list(range(2000)), min_tokens=1)


def test_the_logprobs_of_several_choices_have_a_limit(server, monkeypatch):
    monkeypatch.setattr(handler, "MAX_OUTPUT_LOGPROBS", 300)
    ask = {"prompt": "Hi", "logprobs": 9, "ignore_eos": True}
    server.answer(**ask, max_tokens=100)
    server.answer(**ask, max_tokens=10, n=3)
    refused = server.post(ask | {"max_tokens": 2000, "n": 3})
    assert refused.status_code == 400 and "300 logprobs" in refused.text
    eventually(lambda: not server.in_flight())


def test_echo_times_n_has_a_limit_unless_it_is_streamed(server, monkeypatch):
    monkeypatch.setattr(openai_writer, "MAX_ECHOED_BYTES", 10_000)
    ask = {"echo": True, "n": 4, "max_tokens": 1}
    answer = {"role": "assistant", "content": LONG[:3000]}
    for body in ({"prompt": [0] * 300}, {"messages": [*user("Hi"), answer], "truncate_prompt_tokens": 5}):
        assert [server.post(ask | body | more).status_code for more in ({}, {"n": 1}, {"stream": True})] == [
            400,
            200,
            200,
        ]


def test_replies_that_are_written_in_parts_are_whole(server, monkeypatch):
    monkeypatch.setattr(handler, "_MAX_WRITE_BYTES", 100)
    ask = {"prompt": "Hi", "n": 20, "max_tokens": 30, "seed": 1, "logprobs": 1}
    whole, streamed = server.answer(**ask)["choices"], [chunk["choices"][0] for chunk in server.chunks(**ask)]
    for choice in whole:
        own = [each for each in streamed if each["index"] == choice["index"]]
        assert "".join(each["text"] for each in own) == choice["text"]
        assert [each["finish_reason"] for each in own] == [None] * (len(own) - 1) + [choice["finish_reason"]]
        assert all(each["logprobs"]["tokens"] for each in own)


def test_choices_that_run_one_after_another_cannot_overshoot_a_budget(tiny_llama, tmp_path):
    tenants = tenants_file(tmp_path, small={"tokens_per_minute": 1200})
    with serving(tiny_llama, engine={"max_num_seqs": 1, "max_model_len": 500}, tenants=tenants) as server:
        answer = server.post({"messages": user("Hi"), "n": 8, "ignore_eos": True}, headers=key("small")).json()
        assert answer["usage"]["completion_tokens"] < 2000
