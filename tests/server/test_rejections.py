"""Bad requests get an error that names the field, before any stream opens, and harm nobody."""

import json
from unittest import mock

import openai
import pytest

from octavo.protocols.body import MAX_VALUES
from tests.server.helpers import events_of, serving, user
from tests.support import CONTEXT, VOCABULARY

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

HALF = "basket \udb41 lid"
FLOATS = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"]
JSON = {"content-type": "application/json"}

SHARED = [
    *((name, value) for name in FLOATS for value in (float("nan"), float("inf"), -3, 10**400, "warm", HALF)),
    ("temperature", 2.5),
    ("top_p", 0),
    ("top_k", 2.5),
    ("n", 0),
    ("n", 30_000_000),
    ("seed", 2**63),
    ("max_tokens", 0),
    ("max_tokens", CONTEXT + 1),
    ("min_tokens", -1),
    ("logit_bias", {"-3": 2}),
    ("logit_bias", {"plum": 1}),
    ("logit_bias", {HALF: 1}),
    ("logit_bias", {"3": float("nan")}),
    ("stop_token_ids", [VOCABULARY + 7]),
    ("stop", ""),
    ("stop", [HALF]),
    ("stop", ["x"] * 65),
    ("stop", "x" * 1025),
    ("prompt_logprobs", 1),
    ("cache_salt", ""),
    ("cache_salt", HALF),
    ("request_id", HALF),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}}),
    ("structured_outputs", {"regex": "a+", "choice": ["a"]}),
    ("structured_outputs", {"disable_any_whitespace": True}),
    ("guided_regex", "("),
    ("guided_choice", []),
    ("bad_words", [""]),
    ("bad_words", [HALF]),
    ("allowed_token_ids", []),
    ("allowed_token_ids", [VOCABULARY]),
    ("logprob_token_ids", [-1]),
    ("logprob_token_ids", [1] * 129),
    ("priority", 2**63),
    ("stream_interval", 0),
    ("thinking_token_budget", -5),
    ("repetition_detection", {"max_pattern_size": 3, "min_count": 1}),
    ("truncation_side", "top"),
    ("use_beam_search", True),
    ("truncate_prompt_tokens", 0),
]
BAD = [
    *(({"prompt": "x", name: value}, name) for name, value in SHARED),
    *(({"messages": user("x"), name: value}, name) for name, value in SHARED),
    *(
        ({"prompt": prompt}, "prompt")
        for prompt in (None, 7, "", [], [[]], ["tide table", ""], [12, -8], [VOCABULARY], [1.5], [True], [1, "a"], HALF)
    ),
    ({"prompt": ["x"] * 1025}, "prompt"),
    ({"prompt": [9] * CONTEXT}, "prompt"),
    ({"prompt": "fern " * 3_000_000}, "prompt"),
    ({"prompt": "x", "tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
    ({"prompt": "x", "tool_choice": "required"}, "tool_choice"),
    ({"prompt": "x", "suffix": "y"}, "suffix"),
    ({"prompt": "x", "thinking_token_budget": 5}, "thinking_token_budget"),
    ({"prompt": "x", "guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
    ({"prompt": "x", "logprob_token_ids": [1], "n": 17}, "logprob_token_ids"),
    ({"prompt": "x", "logprobs": 21}, "logprobs"),
    ({"prompt": "x", "n": 2, "temperature": 0}, "n"),
    ({"prompt": ["x"] * 2, "n": 10_000}, "n"),
    ({"prompt": [9] * 2000, "n": 10_000}, "n"),
    ({"prompt": [9] * 2000, "n": 200, "echo": True, "logprobs": 20}, "n"),
    ({"prompt": "x", "min_tokens": 17}, "min_tokens"),
    ({"prompt": "x", "stream": False, "stream_options": {"include_usage": True}}, "stream_options"),
    ({"messages": []}, "messages"),
    ({"messages": "hello"}, "messages"),
    ({"messages": user(HALF)}, "messages[0].content"),
    ({"messages": user("fern " * CONTEXT)}, "messages"),
    ({"messages": user([{"type": "video_url"}])}, "messages[0].content[0].type"),
    ({"messages": user("x"), "logprobs": True, "top_logprobs": 444444}, "top_logprobs"),
    ({"messages": user("x"), "top_logprobs": 2}, "top_logprobs"),
    ({"messages": user("x"), "max_completion_tokens": -1}, "max_completion_tokens"),
    ({"messages": user("x"), "continue_final_message": True}, "continue_final_message"),
    ({"messages": user("x"), "chat_template": "{{ 1 }}"}, "chat_template"),
]


def test_each_is_refused_by_name_while_a_stream_runs_on_unchanged(server):
    bystander = {"prompt": "Names refer to objects", "seed": 3, "max_tokens": 300, "ignore_eos": True}
    expected = server.answer(**bystander)["choices"][0]["text"]
    server.executor.gate.clear()
    with server.http.stream("POST", "/v1/completions", json=bystander | {"stream": True}) as stream:
        try:
            responses = [server.post({"stream": True} | body) for body, _ in BAD]
        finally:
            server.executor.gate.set()
        assert "".join(chunk["choices"][0]["text"] for chunk in events_of(stream.read().decode())) == expected
    for (body, param), response in zip(BAD, responses, strict=True):
        error = response.json()["error"]
        found = (response.status_code, error["code"], error["type"], error["param"])
        assert found == (400, 400, "BadRequestError", param), (ascii(body)[:200], error)
        assert param in error["message"] or "maximum context length" in error["message"]


@pytest.mark.parametrize(
    "content, headers, words",
    [
        (b"", JSON, "not valid JSON"),
        (b'{"prompt": "x"', JSON, "not valid JSON"),
        (b'{"prompt": "\xff"}', JSON, "not valid JSON"),
        (b'{"prompt": "x", "top_p": 1e999}', JSON, "top_p"),
        (b'["x"]', JSON, "JSON object"),
        (b'{"prompt": "x"}', {"content-type": "text/plain"}, "Content-Type"),
        (b'{"prompt": "x", "a": %b}' % (b"[" * 64 + b"]" * 64), JSON, "nested more than 64"),
        (b"[" * 200_000, JSON, "nested more than 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_is_refused(server, content, headers, words):
    response = server.http.post("/v1/completions", content=content, headers=headers)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_a_body_saved_by_a_windows_editor_is_read(server):
    content = b'\xef\xbb\xbf{\r\n"prompt": "x"\r\n}\r\n'
    headers = {"content-type": "Application/JSON; charset=UTF-8"}
    assert server.http.post("/v1/completions", content=content, headers=headers).status_code == 200


def test_a_body_of_millions_of_values_is_refused_before_it_is_parsed(server):
    assert server.post({"prompt": [0] * (MAX_VALUES + 1)}).status_code == 413


def test_an_oversized_body_is_refused_with_or_without_a_declared_length(tiny_llama):
    with serving(tiny_llama, max_body_bytes=1000) as server:
        assert server.post({"prompt": "x" * 1000}).status_code == 413
        assert server.http.post("/v1/completions", content=iter([b" " * 600] * 2), headers=JSON).status_code == 413
        assert server.post({"prompt": "x" * 900}).status_code == 200


def test_unknown_models_routes_and_methods_have_the_same_shape(server):
    with pytest.raises(openai.NotFoundError, match=r"does not exist.*tiny-llama") as refusal:
        server.openai.completions.create(model="gpt-2", prompt="x")
    assert refusal.value.param == "model"
    assert server.post({"prompt": "x", "model": HALF}).status_code in (400, 404)
    assert server.http.get("/v1/nothing").json()["error"]["code"] == 404
    assert server.http.get("/v1/completions").json()["error"]["code"] == 405


def test_an_address_in_place_of_a_model_must_be_whole_text_too(server):
    body = json.dumps({"model": f"http://{HALF}", "prompt": "x", "stream": False, "options": {"num_predict": 1}})
    response = server.http.post("/api/generate", content=body)
    assert (response.status_code, "surrogate" in response.json()["error"]) == (400, True)


def test_an_unforeseen_failure_says_that_its_connection_closes(server):
    """Or else a client would send its next request there, and lose it."""
    with mock.patch("octavo.engine.input_processor.InputProcessor.process", side_effect=KeyError):
        response = server.post({"prompt": "x"})
    assert (response.status_code, response.headers.get("connection")) == (500, "close")
    server.answer(prompt="x")


def test_harmless_values_pass_and_an_unknown_field_is_logged_once(server, caplog):
    body = {"prompt": "x", "tools": None, "response_format": {"type": "text"}, "suffix": "", "temprature\n\udb41": 0}
    caplog.set_level("WARNING")
    server.answer(**body, max_tokens=None, stop=None, user="me")
    server.answer(**body)
    assert caplog.messages == ["Requests carry the field 'temprature\\n\\udb41', which has no effect here"]
