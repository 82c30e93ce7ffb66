"""The routes that do not generate."""

import pytest
from jsonschema import Draft202012Validator

from tests.server.helpers import serving, user
from tests.support import CONTEXT, VOCABULARY


@pytest.mark.parametrize(
    "text", ["Names refer to 🦦", "", "fern " * CONTEXT], ids=["short", "empty", "past the context"]
)
def test_text_is_tokenized_as_by_transformers_and_comes_back(server, tokenizer, text):
    ids = tokenizer.encode(text)
    found = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    spellings = tokenizer.convert_ids_to_tokens(ids)
    assert found == {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids, "token_strs": spellings}
    assert server.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": tokenizer.decode(ids)}


def test_a_chat_is_tokenized_as_it_would_be_run(server):
    body = {"messages": user("Name a <|im_end|> moss.")}
    expected = server.answer(**body, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert server.http.post("/tokenize", json=body).json()["tokens"] == expected


@pytest.mark.parametrize(
    "path, body, status, param",
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "x", "messages": user("x")}, 400, "prompt"),
        ("/tokenize", {"prompt": "x", "model": "gpt-2"}, 404, "model"),
        ("/tokenize", {"messages": user("x"), "chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ("/tokenize", {"prompt": "x" * (8 << 20)}, 413, None),
        ("/v1/completions", {"prompt": "x" * (8 << 20), "truncate_prompt_tokens": 5}, 413, None),
        ("/detokenize", {"tokens": [VOCABULARY]}, 400, "tokens"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
    ],
)
def test_bad_input_is_refused_by_name(server, path, body, status, param):
    error = server.http.post(path, json=body).json()["error"]
    assert (error["code"], error["param"]) == (status, param)


@pytest.mark.parametrize(
    "path, kind",
    [("/v1/audio/speech", "speech"), ("/sleep", "development"), ("/v1/responses/input_tokens", "Responses")],
)
def test_routes_that_only_vllm_has_are_refused_by_name(server, path, kind):
    error = server.http.post(path).json()["error"]
    assert error["code"] == 501
    assert path in error["message"] and kind in error["message"]


def test_the_openapi_document_is_true_of_the_server(tiny_llama):
    examples = {
        "/v1/completions": {"prompt": "x", "response_format": {"type": "text"}, "logit_bias": {"5": 1}},
        "/v1/chat/completions": {"messages": user("x"), "max_tokens": 1},
        "/tokenize": {"prompt": "x"},
        "/detokenize": {"tokens": [5]},
    }
    elsewhere = {  # these need another kind of model, or adapters
        "/v1/embeddings": {"input": "x"},
        **{f"{version}/score": {"queries": "x", "documents": "y"} for version in ("", "/v1")},
        **{f"{version}/rerank": {"query": "x", "documents": ["y"]} for version in ("", "/v1", "/v2")},
        "/v1/load_lora_adapter": {"lora_name": "x", "lora_path": "y"},
        "/v1/unload_lora_adapter": {"lora_name": "x"},
    }
    with serving(tiny_llama, api_key=("sesame",)) as server:
        document = server.http.get("/openapi.json").json()

        def fits(described, value):
            schema = described["content"]["application/json"]["schema"] | {"components": document["components"]}
            Draft202012Validator.check_schema(schema)
            return Draft202012Validator(schema).is_valid(value)

        assert {*examples, "/ping", "/load"} < set(document["paths"])
        for path, operations in document["paths"].items():
            for method, operation in operations.items():
                if path not in {*examples, *elsewhere} and (method != "get" or "{" in path or "/admin/" in path):
                    continue  # the tests of the gateway and of the other protocols call these
                body, responses = (examples | elsewhere).get(path), operation["responses"]
                keyless = server.http.request(method, path, json=body)
                assert keyless.status_code == (401 if "security" in operation else 200)
                assert keyless.is_success or fits(responses["default"], keyless.json())
                response = server.http.request(method, path, json=body, headers={"authorization": "Bearer sesame"})
                assert response.is_success == (path not in elsewhere)
                if path in elsewhere:
                    assert response.is_client_error and fits(responses["default"], response.json())
                elif "application/json" in responses["200"]["content"]:
                    assert fits(responses["200"], response.json())
                if body:
                    assert "security" in operation
                    assert fits(operation["requestBody"], body)
                    assert not fits(operation["requestBody"], body | {"lora_name" if "lora" in path else "model": 7})


def test_http_requests_are_counted_under_labels_that_callers_cannot_invent(tiny_llama):
    with serving(tiny_llama) as server:
        server.answer(prompt="x")
        server.chunks(prompt="x")
        server.post({"prompt": ""})
        server.http.request("PURGE", "/heron")
        assert server.metric("http_requests_total", 'handler="/v1/completions",method="POST",status="2xx"') == 2
        assert server.metric("http_requests_total", 'handler="none",method="other",status="4xx"') == 1
        assert server.metric("http_requests_total") == server.metric("http_request_duration_seconds_count") == 4
        server.http.get("/v1/models/some/other")
        assert server.metric("http_requests_total", 'handler="/v1/models/{id}"') == 1


def test_a_slash_after_the_list_of_models_leads_to_that_list(server):
    assert server.http.get("/v1/models/", follow_redirects=True).json() == server.http.get("/v1/models").json()
