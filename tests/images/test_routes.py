"""Images through every route, with the official clients, on a server and behind a gateway."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import ollama
import pytest

from octavo.admission.tenants import DEFAULT_TENANT
from octavo.media import image_loader
from octavo.protocols import body as bodies
from octavo.protocols import ollama as ollama_protocol
from octavo.router.estimate import estimate_request
from octavo.server import handler
from tests.docs.test_python_examples import run
from tests.gateway.helpers import gateway, interrupted_stream, key, stalled, tenants_file
from tests.gateway.test_failover import joined
from tests.images.helpers import FERN, MOSS, b64, data_url, image_url, saved, text
from tests.server.helpers import events_of, eventually, serving, user
from tests.server.test_batches import finished, line, results, submit
from tests.support.vision import random_image

QUESTION = "What is this?"
ENGINE = {"allowed_media_domains": ("127.0.0.1",), "limit_mm_per_prompt": {"image": 3, "video": 0}}
GREEDY = {"model": "tiny", "max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def server(tiny_vlm):
    with serving(tiny_vlm, engine=ENGINE, served_model_name=("tiny",), enable_log_requests=True) as running:
        yield running


@pytest.fixture(scope="module", params=["server", "gateway"])
def front(request, server):
    with ExitStack() as stack:
        yield server if request.param == "server" else stack.enter_context(gateway(server))


def chat(*images, **fields):
    return GREEDY | {"messages": user([*map(image_url, images), text(QUESTION)])} | fields


def said(answer):
    return answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]


def anthropic_image(image):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": b64(image)}}


def test_every_protocol_gives_the_same_answer_which_depends_on_the_image(front, site):
    expected = said(front.answer(**chat(FERN)))
    other = said(front.answer(**chat(MOSS)))
    assert other[0] != expected[0] and other[1] == expected[1]
    assert said(front.answer(**chat(f"{site.url}/fern.png"))) == expected
    assert front.http.post("/tokenize", json=chat(FERN)).json()["count"] == expected[1]

    parts = [{"type": "input_image", "image_url": data_url(FERN)}, {"type": "input_text", "text": QUESTION}]
    response = front.openai.responses.create(model="tiny", input=user(parts), max_output_tokens=12, temperature=0)
    assert (response.output_text, response.usage.input_tokens) == expected

    with anthropic.Anthropic(base_url=front.url, api_key="unused", max_retries=0) as client:
        for image in (anthropic_image(FERN), {"type": "image", "source": {"type": "url", "url": site.url}}):
            messages = user([image, text(QUESTION)])
            message = client.messages.create(model="tiny", max_tokens=12, messages=messages, extra_body=GREEDY)
            count = client.messages.count_tokens(model="tiny", messages=messages).input_tokens
            assert (message.content[0].text, count) == expected

    client, options = ollama.Client(front.url), {"num_predict": 12, "temperature": 0}
    reply = client.chat("tiny", [{"role": "user", "content": QUESTION, "images": [saved(FERN)]}], options=options)
    assert (reply.message.content, reply.prompt_eval_count) == expected
    raw = f"<|im_start|>user\n<image>{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    for prompt in (QUESTION, raw):
        reply = client.generate("tiny", prompt, images=[saved(FERN)], options=options, raw=prompt is raw)
        assert (reply.response, reply.prompt_eval_count) == expected

    assert "vision" in client.show("tiny").capabilities
    assert front.http.get("/v1/models").json()["data"][0]["max_images"] == 3


def test_the_manuals_example_runs(server, tmp_path):
    FERN.save(photo := tmp_path / "photo.jpg")
    replacements = {r"http://127\.0\.0\.1:8000": server.url, r"HuggingFaceTB/[\w-]+": "tiny", r"photo\.jpg": photo}
    assert run("docs/images.md", replacements | {"messages=": "max_tokens=4, messages="})["answer"].choices


def test_a_batch_takes_images(server):
    route = "/v1/chat/completions"
    batch = submit(server.openai, [line(0, route, **chat(FERN)), line(1, route, **chat(MOSS))], route)
    rows = results(server.openai, finished(server.openai, batch).output_file_id)
    assert [said(row["response"]["body"]) for row in rows] == [said(server.answer(**chat(x))) for x in (FERN, MOSS)]


def test_the_model_sees_an_image_in_a_tools_result_and_in_an_earlier_turn(server):
    def in_chat(image):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "1", "content": [text("Here."), image_url(image)]}
        return said(
            server.answer(**GREEDY, messages=[*user("Go"), {"role": "assistant", "tool_calls": [call]}, result])
        )

    def in_anthropic(image):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Here."), anthropic_image(image)]}
        answer = server.http.post("/v1/messages", json=GREEDY | {"messages": [*user("Go"), call, *user([result])]})
        return answer.json()["content"][0]["text"]

    def respond(items, **fields):
        return server.openai.responses.create(model="tiny", input=items, max_output_tokens=12, temperature=0, **fields)

    def in_responses(image):
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        output = [{"type": "input_text", "text": "Here."}, {"type": "input_image", "image_url": data_url(image)}]
        return respond([*user("Go"), call, {"type": "function_call_output", "call_id": "1", "output": output}])

    assert in_chat(FERN) != in_chat(MOSS)
    assert in_chat(FERN)[0] == in_anthropic(FERN) == (first := in_responses(FERN)).output_text
    assert respond("And?", previous_response_id=first.id).usage.input_tokens > first.usage.input_tokens


def test_ollamas_context_may_come_before_an_image(server):
    client, options = ollama.Client(server.url), {"num_predict": 12, "temperature": 0}
    context = client.generate("tiny", QUESTION, images=[saved(FERN)], options=options).context
    replies = [
        client.generate("tiny", "And?", images=[saved(x)], context=context, options=options) for x in (FERN, MOSS)
    ]
    assert replies[0].response != replies[1].response


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([FERN, b"%PDF-1.7"], "image 2 is not a PNG, JPEG, WebP or GIF"),
        ([saved(FERN)[:500]], "image 1 is damaged"),
        (["file:///fern.png"], "--allowed-local-media-path"),
        (["http://unlisted.test/fern.png"], "--allowed-media-domains"),
        ([FERN] * 4, "there are 4 images, but the limit is 3"),
    ],
    ids=["format", "damaged", "file", "host", "count"],
)
def test_a_bad_image_gets_a_400_with_its_cause(front, images, cause):
    for response in (front.post(chat(*images, stream=True)), front.http.post("/tokenize", json=chat(*images))):
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, "messages") and cause in error["message"]


def test_a_model_that_serves_only_text_says_so(tiny_llama, tiny_vlm, site):
    for model, engine, cause in (
        (tiny_llama, {}, "no vision encoder"),
        (tiny_vlm, {"language_model_only": True}, "--l"),
    ):
        with serving(model, engine=ENGINE | engine, served_model_name=("tiny",)) as running:
            response = running.post(chat(site.url))
            assert response.status_code == 400 and "does not take images" in response.text and cause in response.text
            assert "vision" not in ollama.Client(running.url).show("tiny").capabilities
            assert running.answer(**chat())["choices"]
    assert not site.paths


def test_slow_urls_hold_up_no_other_request(server, site):
    with ThreadPoolExecutor(50) as pool:  # more than any of the server's pools has threads for them
        slow = [pool.submit(server.answer, **chat(f"{site.url}/slow", max_tokens=1)) for _ in range(50)]
        eventually(lambda: len(site.paths) == 50)
        assert server.answer(**chat(f"{site.url}/fern.png", random_image(50, 50, seed=7)))["choices"]
        assert not any(each.done() for each in slow)
        site.release.set()
        assert all(each.result()["choices"] for each in slow)


def test_queued_images_have_a_bound_on_their_memory(server, monkeypatch):
    monkeypatch.setattr(handler, "MAX_HELD_IMAGE_BYTES", 20_000)  # one image's tiles take 15,360
    with ThreadPoolExecutor(1) as pool:
        with stalled(server.executor):
            first = pool.submit(server.answer, **chat(FERN))
            eventually(lambda: server.admitted() == 1)
            refused = server.post(chat(MOSS))
        assert first.result()["choices"]
    assert refused.status_code == 503 and "images are using all their memory" in refused.text
    eventually(lambda: server.post(chat(MOSS)).status_code == 200)


def test_a_repeated_image_is_found_again_only_within_its_tenant(tiny_vlm, tmp_path, monkeypatch, site):
    decoded, decode = [], image_loader.decode_image
    monkeypatch.setattr(image_loader, "decode_image", lambda file: decoded.append(file) or decode(file))
    tenants = tenants_file(tmp_path, ash={}, elm={})
    with serving(tiny_vlm, engine=ENGINE, served_model_name=("tiny",), tenants=tenants) as running:
        assert running.post(chat(site.url)).status_code == 401 and not site.paths
        seen = []
        for name, image in (("ash", FERN), ("ash", site.url), ("elm", FERN)):
            usage = running.post(chat(image), headers=key(name)).json()["usage"]
            seen.append((len(decoded), usage["prompt_tokens_details"]["cached_tokens"] > 0))
    assert seen == [(1, False), (1, True), (2, False)]


def test_nothing_is_fetched_for_a_tenant_that_is_over_its_limit(tiny_vlm, tmp_path, site):
    tenants = tenants_file(tmp_path, ash={"requests_per_minute": 1})
    with serving(tiny_vlm, engine=ENGINE, served_model_name=("tiny",), tenants=tenants) as running:
        assert running.post(chat(FERN), headers=key("ash")).status_code == 200
        assert running.post(chat(site.url), headers=key("ash")).status_code == 429 and not site.paths


@pytest.mark.parametrize("changes", [False, True])
def test_a_stream_goes_on_elsewhere_unless_its_image_has_changed(tiny_vlm, server, site, changes):
    body = chat(site.url, max_tokens=40, ignore_eos=True, stream_options={"include_usage": True})
    expected = joined(server.chunks(**body))
    with ExitStack() as stack:
        settings = {"engine": ENGINE | {"speculation": False}, "served_model_name": ("tiny",)}
        replicas = [stack.enter_context(serving(tiny_vlm, **settings)) for _ in range(2)]
        frontend = stack.enter_context(gateway(*replicas))
        for replica in replicas:
            replica.chunks(**body)  # with the prompt cached, the first step gives a token
            stack.enter_context(stalled(replica.executor, after=3))

        def stop():
            site.content = saved(MOSS) if changes else site.content
            idle, doomed = sorted(replicas, key=lambda replica: replica.admitted())
            idle.executor.gate.set()
            doomed.stop()

        stream = interrupted_stream(frontend, body, stop)
    assert '"error"' in stream if changes else joined(events_of(stream)) == expected


def test_base64_is_not_counted_or_logged_as_text(server, caplog, monkeypatch):
    def bodies_with(image):
        yield {"messages": user([image_url(image)])}
        yield {"messages": user([{"type": "tool_result", "content": [anthropic_image(image)]}])}
        yield {"messages": [{"role": "user", "images": [b64(image)]}]}
        yield {"input": user([{"type": "input_image", "image_url": data_url(image)}])}
        yield {"prompt": QUESTION, "images": [b64(image)]}

    endpoint = ollama_protocol.PROTOCOL.endpoints[0]
    for pair in zip(bodies_with(FERN), bodies_with(random_image(300, 300)), strict=True):
        small, large = (estimate_request(fields, endpoint, DEFAULT_TENANT, None) for fields in pair)
        assert 256 <= small.cost.prompt_tokens == large.cost.prompt_tokens < 300
        assert small.prefix != large.prefix

    monkeypatch.setattr(bodies, "MAX_COUNTED_BYTES", 1000)
    with caplog.at_level(logging.INFO, "octavo.requests"):
        server.answer(**chat(FERN, truncate_prompt_tokens=500))
    assert QUESTION in caplog.text and b64(FERN)[:40] not in caplog.text
    assert server.http.post("/tokenize", json={"messages": user(json.dumps(chat(FERN)))}).status_code == 413
