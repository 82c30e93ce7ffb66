import json
import math
import time
from unittest import mock

import numpy as np
import ollama
import pytest

from octavo.core.errors import InvalidRequestError
from octavo.protocols.ollama import convert_messages, parse_duration
from octavo.server.model_manager import ModelEntry
from tests.multi_model.test_server import several
from tests.protocols.apis import OLLAMA, chatml
from tests.server.helpers import eventually, serving, user
from tests.server.scripted import scripted, with_special_tokens
from tests.support.encoders import write_pooling_model
from tests.support.tiny import CONTEXT, VOCABULARY
from tests.text.templates import TOOLS, conversation

GREEDY = {"temperature": 0, "num_predict": 8}


@pytest.fixture
def client(server):
    with OLLAMA.client(server) as client:
        yield client


def test_curl_gets_lines_with_no_content_type_and_no_word_of_streaming(server):
    response = server.http.post(
        "/api/generate", content=json.dumps({"model": "tiny:latest", "prompt": "x", "options": GREEDY})
    )
    assert response.headers["content-type"] == "application/x-ndjson"
    assert {(line["model"], line["done"]) for line in OLLAMA.events(response.text)} == {
        ("tiny:latest", each) for each in (False, True)
    }
    assert server.http.get("/").text == "Ollama is running" and server.http.head("/").is_success


def test_generate_is_a_chat_of_one_turn_and_its_context_carries_on(server, client):
    messages = [{"role": "system", "content": "Be brief."}, *user("Name a moss.")]
    first = client.generate("tiny", "Name a moss.", system="Be brief.", options=GREEDY)
    raw = client.generate("tiny", chatml(messages), raw=True, options=GREEDY)
    assert first.response == raw.response == OLLAMA.ask(server, messages, max_tokens=8).text
    assert (len(first.context), raw.context) == (first.prompt_eval_count + 8, None)
    chunks = list(client.generate("tiny", "More.", context=first.context, options=GREEDY, stream=True))
    ids = [*first.context, *server.executor.tokenizer.encode(chatml(user("More."))).ids]
    expected = server.answer(prompt=ids, temperature=0, max_tokens=8)["choices"][0]["text"]
    assert ("".join(chunk.response for chunk in chunks), chunks[-1].context[: len(ids)]) == (expected, ids)


def test_timings_are_those_of_the_engines_steps(server, client):
    server.executor.pause, began = 0.03, time.monotonic()
    try:
        with server.executor.saying("0123"):
            answer = client.chat("tiny", user("x"))
    finally:
        server.executor.pause = 0
    assert answer.prompt_eval_duration >= 0.03e9 and answer.eval_duration > 0
    parts = answer.prompt_eval_duration + answer.eval_duration
    assert parts <= answer.total_duration <= (time.monotonic() - began) * 1e9


def test_a_round_of_tools_gives_the_prompt_of_chat(thinker):
    with OLLAMA.client(thinker) as client:
        with thinker.executor.saying('<think>Hm</think><tool_call>{"name": "count_jars", "arguments": {"shelf": 7}}'):
            first = client.chat("tiny", user("How many jars?"), tools=TOOLS, think=True)
        turns = [*user("How many jars?"), first.message, {"role": "tool", "content": "12 jars"}]
        second = client.chat("tiny", turns, options=GREEDY, think=False)
    same = conversation()
    same[1]["reasoning"] = "Hm"
    chat = thinker.answer(messages=same, temperature=0, max_tokens=8, reasoning_effort="none")
    assert second.message.content == chat["choices"][0]["message"]["content"]


def test_results_get_the_ids_of_their_calls():
    calls = [{"function": {"name": name}} for name in "aba"]
    results = [{"role": "tool", "tool_name": name} for name in ("b", "a", None)]
    asking, *answers = convert_messages([{"role": "Assistant", "tool_calls": calls}, *results])
    ids = [call["id"] for call in asking["tool_calls"]]
    assert [answer["tool_call_id"] for answer in answers] == [ids[1], ids[0], ids[2]] and len(set(ids)) == 3


def test_options_and_logprobs_are_those_of_chat(server, client):
    same = {"temperature": 1.2, "seed": 3, "top_p": 0.9, "min_p": 0.01, "frequency_penalty": 0.5}
    chat = server.answer(
        messages=user("x"), **same, repetition_penalty=1.5, max_tokens=20, logprobs=True, top_logprobs=2
    )
    options = same | {"repeat_penalty": 1.5, "repeat_last_n": -1, "num_predict": 20, "num_ctx": 4096, "mirostat": 0}
    asked = {"messages": user("x"), "options": options, "logprobs": True, "top_logprobs": 2}
    streamed = [entry for line in OLLAMA.events(OLLAMA.post(server, asked).text) for entry in line.get("logprobs", ())]
    assert streamed == chat["choices"][0]["logprobs"]["content"]
    assert [entry.logprob for entry in client.chat("tiny", **asked).logprobs] == [each["logprob"] for each in streamed]


def test_penalties_cover_the_last_tokens_that_are_asked_for(client):
    def ask(method, given, **options):
        answer = method("tiny", given, options={"temperature": 0, "num_predict": 80, "repeat_penalty": 2} | options)
        return answer.get("response") or answer.message.content

    for asked in ((client.generate, "x"), (client.chat, user("x"))):
        assert ask(*asked, repeat_last_n=4) != ask(*asked) == ask(*asked, repeat_last_n=200)


def test_a_tool_may_have_null_for_no_arguments(server):
    function = {"name": "ring_bell", "parameters": {"type": "object", "properties": None, "required": None}}
    body = OLLAMA.body(user("x"), max_tokens=1, tools=[{"type": "function", "function": function}])
    assert OLLAMA.post(server, body).status_code == 200


def test_the_format_json_gives_an_object(server, client):
    with server.executor.saying('{"a": 1} and so on'):
        assert json.loads(client.chat("tiny", user("x"), format="json").message.content) == {"a": 1}


def test_an_empty_request_only_loads_or_unloads(server, client):
    steps = server.executor.steps
    with mock.patch.object(ModelEntry, "set_keep_alive") as set_keep_alive:
        assert client.generate("tiny").done_reason == client.chat("tiny", keep_alive=-1).done_reason == "load"
        assert [chunk.done_reason for chunk in client.generate("tiny", keep_alive=0, stream=True)] == ["unload"]
    assert ([call.args for call in set_keep_alive.call_args_list], server.executor.steps) == (
        [(math.inf,), (0,)],
        steps,
    )


def test_of_several_models_only_those_in_use_are_loaded_and_for_as_long_as_asked(tiny_llama, tiny_qwen2):
    with several({"a": tiny_llama, "b": tiny_qwen2}) as server, OLLAMA.client(server) as client:

        def expiry():
            return next((each.expires_at.timestamp() for each in client.ps().models if each.model == "b"), None)

        assert [each.model for each in client.list().models] == ["a", "b"]
        assert (client.show("b").details.family, expiry()) == ("qwen2", None)
        began = time.time()
        assert client.generate("b:latest", "x", options=GREEDY, keep_alive="1h").load_duration > 0
        eventually(lambda: began + 3599 < expiry() < time.time() + 3601)
        client.generate("b", keep_alive=0)
        eventually(lambda: expiry() is None)


def test_keep_alive_takes_seconds_and_gos_durations():
    durations = {90: 90, "90": 90, "1h30m": 5400, "1.5s": 1.5, "250ms": 0.25, "0": 0, "-1m": math.inf, 1e300: math.inf}
    assert {given: parse_duration(given) for given in durations} == durations
    for wrong in ("", "5 minutes", "m", "1d", "nan", math.nan):
        with pytest.raises(InvalidRequestError, match="keep_alive"):
            parse_duration(wrong)


def test_models_are_listed_and_shown(server, thinker, client):
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show("tiny:latest")
    assert (listed.model, listed.digest, listed.details) == (running.model, running.digest, shown.details)
    assert (listed.model, listed.details.family, running.context_length) == ("tiny", "llama", CONTEXT)
    assert (shown.modelinfo["llama.block_count"], shown.capabilities) == (2, ["completion", "tools"])
    assert "thinking" in thinker.http.post("/api/show", json={"name": "tiny"}).json()["capabilities"]
    assert client.pull("tiny").status == "success" and server.http.get("/api/version").json()["version"]
    for attempt, status in ((client.show, 404), (client.pull, 404), (client.create, 501)):
        with pytest.raises(ollama.ResponseError) as refusal:
            attempt("other")
        assert refusal.value.status_code == status and isinstance(refusal.value.error, str)


def test_vectors_are_those_of_openais_route(tmp_path):
    write_pooling_model(tmp_path, "bert", "mean_tokens")
    texts = ["A moss.", "fern " * 300]
    with serving(tmp_path, served_model_name=("bert",)) as server, OLLAMA.client(server) as client:
        given = server.http.post("/v1/embeddings", json={"input": texts, "truncate_prompt_tokens": -1}).json()
        plain, answer = (
            np.array([each["embedding"] for each in given["data"]]),
            client.embed("bert", texts, truncate=True),
        )
        np.testing.assert_allclose(answer.embeddings, plain / np.linalg.norm(plain, axis=1, keepdims=True), atol=1e-6)
        np.testing.assert_allclose(client.embeddings("bert", texts[0]).embedding, plain[0], atol=1e-6)
        assert answer.prompt_eval_count == given["usage"]["prompt_tokens"]
        assert len(client.embed("bert", texts[0], dimensions=5).embeddings[0]) == 5
        assert (client.embed("bert").embeddings, client.show("bert").capabilities) == ([], ["embedding"])
        with pytest.raises(ollama.ResponseError, match="truncate to true"):
            client.embed("bert", texts, truncate=False)
        with pytest.raises(ollama.ResponseError, match="pooling model"):
            client.generate("bert", "x")


def test_a_plain_model_that_is_asked_to_think_just_answers(client):
    assert client.generate("tiny", "x", options=GREEDY, think=True).response == (
        client.generate("tiny", "x", options=GREEDY).response
    )


def test_generate_drops_the_oldest_tokens_only_if_asked(server):
    def post(**fields):
        return server.http.post("/api/generate", json={"options": GREEDY, "stream": False, **fields})

    for fields in ({"prompt": "fern " * CONTEXT, "raw": True}, {"prompt": "x", "context": [5, 6, 7] * CONTEXT}):
        assert post(**fields).status_code == 400
        answer = post(**fields, truncate=True, shift=True).json()
        assert (answer["prompt_eval_count"], answer["eval_count"]) == (CONTEXT - 8, 8)
    assert server.executor.tokenizer.decode(answer["context"][:-8], False).endswith(chatml(user("x")))


@pytest.mark.parametrize(
    "tokens, layout",
    [
        (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], "<|fim_prefix|>a = <|fim_suffix|>\nb<|fim_middle|>"),
        (["[PREFIX]", "[SUFFIX]"], "[SUFFIX]\nb[PREFIX]a = "),
    ],
    ids=["qwen", "codestral"],
)
def test_a_model_with_the_tokens_fills_in_the_middle(tiny_llama, tmp_path, tokens, layout):
    folder = with_special_tokens(tiny_llama, tmp_path, tokens)
    with scripted(folder, served_model_name=("tiny",)) as server, OLLAMA.client(server) as client:
        with server.executor.saying("7<|endoftext|>import os"):
            answer = client.generate("tiny", "a = ", suffix="\nb")
            (choice,) = server.answer(prompt="a = ", suffix="\nb", return_token_ids=True)["choices"]
        ids = server.executor.tokenizer.encode(layout).ids
        assert (answer.response, answer.done_reason, answer.context[: len(ids)]) == ("7", "stop", ids)
        assert (choice["text"], choice["finish_reason"], choice["prompt_token_ids"]) == ("7", "stop", ids)
        assert "insert" in client.show("tiny").capabilities


@pytest.mark.parametrize(
    "name, fields",
    [
        ("suffix", {"suffix": "x"}),
        ("template", {"template": "{{ .Prompt }}"}),
        ("images", {"images": [b"x"], "suffix": "x"}),
        ("system", {"suffix": "x", "system": "x"}),
        ("system", {"raw": True, "system": "x"}),
        ("context", {"context": [VOCABULARY]}),
        ("keep_alive", {"keep_alive": "soon"}),
        ("top_logprobs", {"logprobs": True, "top_logprobs": 444444}),
        ("options.mirostat", {"options": {"mirostat": 2}}),
        ("options.repeat_penalty", {"options": {"repeat_penalty": -1}}),
    ],
)
def test_what_is_not_supported_is_refused_by_name(client, name, fields):
    with pytest.raises(ollama.ResponseError) as refusal:
        client.generate("tiny", "x", **fields)
    assert refusal.value.status_code == 400 and refusal.value.error.startswith(name)
