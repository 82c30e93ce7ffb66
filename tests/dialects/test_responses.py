from contextlib import suppress
from itertools import groupby

import openai
import pytest
from pydantic import BaseModel

from octavo.api.dialects.responses.store import MAX_AGE, ResponseStore, Stored
from octavo.api.web.errors import HttpError
from tests.api.helpers import serving, user
from tests.dialects.speakers import RESPONSES, sse
from tests.gateway.helpers import tenants_file
from tests.text.families import TOOLS, conversation

FLAT = [{"type": "function", **tool["function"]} for tool in TOOLS]
CALL = '<tool_call>{"name": "count_jars", "arguments": {"shelf": 7}}</tool_call>'
GREEDY = {"model": "", "temperature": 0, "max_output_tokens": 8}


def is_answer_to(server, response, messages, **more):
    chat = server.answer(messages=messages, temperature=0, max_tokens=8, **more)
    assert response.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert response.output_text == chat["choices"][0]["message"]["content"]


def test_events_come_in_openais_order(thinker):
    with thinker.executor.saying(f"<think>Hm</think>So{CALL}"):
        response = RESPONSES.post(thinker, {"input": "Jars?", "tools": FLAT, "stream": True})
    events = sse(response.text)
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert [line[7:] for line in response.text.split("\n") if line.startswith("event: ")] == [e["type"] for e in events]
    expected = """created in_progress
        output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed"""
    assert [kind for kind, _ in groupby(kinds)] == expected.split()
    usage = events[-1]["response"]["usage"]
    assert usage["output_tokens_details"]["reasoning_tokens"] == len(thinker.executor.tokenizer.encode("Hm").ids)


def test_a_round_of_tools_reads_the_same_stored_resent_or_referred_to(thinker):
    create = RESPONSES.client(thinker).responses.create
    with thinker.executor.saying(f"<think>Hm</think>{CALL}"):
        first = create(model="", input="How many jars?", instructions="Be brief.", tools=FLAT)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "12 jars"}
    messages = conversation()
    messages[1]["reasoning"] = "Hm"
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for given in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [messages[0], *first.output, result]},
        {"input": [messages[0], *references, result]},
    ):
        is_answer_to(thinker, create(**GREEDY, **given, tools=FLAT), messages, tools=TOOLS)


def test_a_chain_outlives_its_first_response(server):
    responses = RESPONSES.client(server).responses
    first = responses.create(**GREEDY, input="One", metadata={"a": "b"})
    second = list(responses.create(**GREEDY, input="Two", previous_response_id=first.id, stream=True))[-1].response
    assert (responses.retrieve(first.id), responses.retrieve(second.id)) == (first, second)
    responses.delete(first.id)
    third = responses.create(**GREEDY, input="Three", previous_response_id=second.id, store=False)
    said = [{"role": "assistant", "content": each.output_text} for each in (first, second)]
    is_answer_to(server, third, [*user("One"), said[0], *user("Two"), said[1], *user("Three")])
    for gone in (first, third):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)


def test_a_response_is_its_tenants_alone(tiny_llama, tmp_path):
    with serving(tiny_llama, tenants=tenants_file(tmp_path, ash={}, elm={})) as server:
        ash, elm = (RESPONSES.client(server, f"sk-{name}").responses for name in ("ash", "elm"))
        mine = ash.create(**GREEDY, input="One")
        for attempt in (
            lambda: elm.retrieve(mine.id),
            lambda: elm.delete(mine.id),
            lambda: elm.create(**GREEDY, input="Two", previous_response_id=mine.id),
            lambda: elm.create(**GREEDY, input=[{"id": mine.output[0].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt()
        assert ash.retrieve(mine.id) == mine


@pytest.mark.parametrize("bound", [{"most": 4}, {"most_bytes": 40}])
def test_a_full_store_drops_the_oldest_of_the_tenant_with_most(bound):
    now, stored = [0], Stored(b"12345", b"67890")
    store = ResponseStore(**bound, clock=lambda: now[0])

    def held(tenant):
        ids = []
        for id in "0123456789":
            with suppress(HttpError):
                ids += [id] * (store.get(tenant, id) == stored)
        return "".join(ids)

    store.put("quiet", "0", stored)
    now[0] = 1
    for id in "0123456789":
        store.put("busy", id, stored)
    assert (held("quiet"), held("busy")) == ("0", "789")
    now[0] = MAX_AGE
    assert (held("quiet"), held("busy")) == ("", "789")


def test_developer_messages_and_parts_reach_the_template(server):
    parts = [{"type": "input_text", "text": "List two rivers."}]
    given = [{"role": "developer", "content": "Reply in Welsh."}, *user(parts)]
    response = RESPONSES.client(server).responses.create(**GREEDY, input=given)
    is_answer_to(server, response, [{"role": "system", "content": "Reply in Welsh."}, *user("List two rivers.")])
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_the_sdk_parses_a_format_and_a_named_tool_is_called(server):
    class Fruit(BaseModel):
        ripe: bool

    responses = RESPONSES.client(server).responses
    assert isinstance(responses.parse(model="", input="Ripe?", text_format=Fruit, temperature=0).output_parsed, Fruit)
    named = responses.create(model="", input="Go", tools=FLAT, tool_choice={"type": "function", "name": "ring_bell"})
    assert [item.name for item in named.output] == ["ring_bell"]


def test_logprobs_are_those_of_chat(server):
    chat = server.answer(messages=user("x"), temperature=0, max_tokens=8, logprobs=True, top_logprobs=2)
    asked = GREEDY | {"input": "x", "top_logprobs": 2, "include": ["message.output_text.logprobs"]}
    whole, events = RESPONSES.post(server, asked).json(), sse(RESPONSES.post(server, asked | {"stream": True}).text)
    streamed = [entry for event in events if event["type"].endswith(".delta") for entry in event["logprobs"]]
    assert whole["output"][0]["content"][0]["logprobs"] == streamed == chat["choices"][0]["logprobs"]["content"]


@pytest.mark.parametrize(
    "param, fields",
    [
        ("background", {"background": True}),
        ("truncation", {"truncation": "auto"}),
        ("conversation", {"conversation": "conv_1"}),
        ("max_tokens", {"max_tokens": 5}),
        ("n", {"n": 2}),
        ("text.verbosity", {"text": {"verbosity": "low"}}),
        ("reasoning.context", {"reasoning": {"context": "all_turns"}}),
        ("reasoning.mode", {"reasoning": {"mode": "pro"}}),
        ("tools[0].type", {"tools": [{"type": "web_search"}]}),
        ("tools[0].name", {"tools": [{"type": "function", "name": "a \udb41"}]}),
        ("tool_choice.type", {"tools": FLAT, "tool_choice": {"type": "allowed_tools"}}),
        ("input[0].content[0].type", {"input": user([{"type": "input_image", "image_url": "x"}])}),
        ("input", {"input": []}),
        ("top_logprobs", {"top_logprobs": 444444}),
        ("top_logprobs", {"top_logprobs": 1, "tools": FLAT}),
        ("logit_bias", {"logit_bias": {"-3": 2}}),
    ],
)
def test_what_is_not_supported_is_refused_by_name(server, param, fields):
    response = RESPONSES.post(server, {"input": "x"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
