import json
import re
from contextlib import suppress
from itertools import groupby
from threading import current_thread

import openai
import pytest
from pydantic import BaseModel

from octavo.protocols.errors import HttpError
from octavo.protocols.response_store import MAX_AGE, ResponseStore, StoredResponse
from octavo.sampling.grammars.compiler import GrammarCompiler
from octavo.text import prompts as chat_prompts
from tests.gateway.helpers import tenants_file
from tests.protocols.apis import RESPONSES, sse
from tests.server.helpers import serving, user
from tests.text.templates import TOOLS, conversation

FLAT = [{"type": "function", **tool["function"]} for tool in TOOLS]
CALL = '<tool_call>{"name": "count_jars", "arguments": {"shelf": 7}}</tool_call>'
SEARCH = {"type": "web_search"}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
GROUP = {"type": "namespace", "name": "pantry", "description": "The shelves.", "tools": [FLAT[0], PATCH]}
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


@pytest.mark.parametrize("bound", [{"max_responses": 4}, {"max_bytes": 40}])
def test_a_full_store_drops_the_oldest_of_the_tenant_with_most(bound):
    now, stored = [0], StoredResponse(b"12345", b"678", b"90")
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


def written(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def prompts(monkeypatch):
    """The text of each chat that the server renders."""
    texts, render = [], chat_prompts.render_chat
    monkeypatch.setattr(chat_prompts, "render_chat", lambda *a, **k: texts.append(render(*a, **k)) or texts[-1])
    return texts


def test_custom_tools_and_namespaces_can_be_called_and_answered(thinker, prompts):
    responses, text = RESPONSES.client(thinker).responses, '*** "é"\n' * 20
    asked = {"model": "", "input": "Go", "tools": [GROUP, {"type": "custom", "name": "note"}, SEARCH]}
    script = written("pantry__patch", input=text) + written("count_jars", shelf=7) + written("note", input="x")
    with thinker.executor.saying(script):
        whole = responses.create(**asked)
        with responses.stream(**asked) as stream:
            events = list(stream)
    assert all(words in prompts[0] for words in ("The shelves.", "start: /.+/")) and "web_search" not in prompts[0]
    assert [tool.type for tool in whole.tools] == ["namespace", "custom"]
    for patch, count, note in (whole.output, events[-1].response.output):
        assert (patch.type, patch.namespace, patch.name, patch.input) == ("custom_tool_call", "pantry", "patch", text)
        assert (count.type, count.namespace, count.name) == ("function_call", "pantry", "count_jars")
        assert (note.namespace, note.name, note.input) == (None, "note", "x")
    assert "".join(each.delta for each in events if each.type == "response.custom_tool_call_input.delta") == text + "x"

    results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": "Fine."} for item in whole.output]
    responses.create(**GREEDY, input=results, previous_response_id=whole.id)
    responses.create(**GREEDY, input=[*user("Go"), *whole.output, *results])
    assert prompts[-1] == prompts[-2] and prompts[-1].count("Fine.") == 3
    assert json.dumps({"name": "pantry__patch", "arguments": {"input": text}}, ensure_ascii=False) in prompts[-1]


def test_a_custom_tools_regular_expression_is_enforced(server):
    pattern = r"^(?P<month>May|June) \d{1,2}$"
    date = {"type": "custom", "name": "date", "format": {"type": "grammar", "syntax": "regex", "definition": pattern}}
    create = RESPONSES.client(server).responses.create
    (call,) = create(model="", input="Go", tools=[*FLAT, date], tool_choice={"type": "custom", "name": "date"}).output
    assert re.fullmatch(pattern, call.input)


def test_only_allowed_tools_are_called(server):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "ring_bell"}, SEARCH]}
    with server.executor.saying(f"<tool_call>[{CALL[11:-12]}]</tool_call>"):
        response = RESPONSES.client(server).responses.create(model="", input="Go", tools=FLAT, tool_choice=choice)
    assert {item.name for item in response.output} == {"ring_bell"}


def test_tools_that_come_in_the_input_stay_with_the_conversation(thinker, prompts):
    create = RESPONSES.client(thinker).responses.create
    finder = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {}}}}
    given = [{"type": "additional_tools", "role": "developer", "tools": [finder]}, *user("Go")]
    with thinker.executor.saying(written("tool_search", query="jars")):
        first = create(model="", input=given)
    (search,) = first.output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "jars"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [GROUP]}
    with thinker.executor.saying(written("pantry__patch", input="x")):
        second = create(model="", input=[found], previous_response_id=first.id)
    assert second.output[0].type == "custom_tool_call"
    assert all(f'"name": "{name}"' in prompts[-1].partition("</tools>")[0] for name in ("tool_search", "pantry__patch"))


def test_a_grammar_for_tools_in_the_input_is_not_compiled_on_the_event_loop(server, monkeypatch):
    threads, compile = [], GrammarCompiler.compile
    monkeypatch.setattr(GrammarCompiler, "compile", lambda *a: threads.append(current_thread().name) or compile(*a))
    added = {"type": "additional_tools", "role": "developer", "tools": FLAT}
    assert RESPONSES.post(server, GREEDY | {"input": [added, *user("x")], "tool_choice": "required"}).is_success
    assert threads[0].startswith("octavo-grammar")


def test_options_for_openais_own_models_change_nothing(server):
    options = {"text": {"verbosity": "low"}, "reasoning": {"context": "all_turns"}, "truncation": "auto"}
    earlier = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}
    response = RESPONSES.client(server).responses.create(
        **GREEDY, **options, input=[earlier, *user("x")], tools=[SEARCH]
    )
    is_answer_to(server, response, user("x"))
    assert (response.text.verbosity, response.truncation) == ("low", "auto")


@pytest.mark.parametrize(
    "param, fields",
    [
        ("background", {"background": True}),
        ("grammar", {"grammar": "start: ("}),
        ("conversation", {"conversation": "conv_1"}),
        ("max_tokens", {"max_tokens": 5}),
        ("n", {"n": 2}),
        ("reasoning.mode", {"reasoning": {"mode": "pro"}}),
        ("tools[1].type", {"tools": [SEARCH, {"type": "local_shell"}]}),
        ("tools[1].tools[0].name", {"tools": [SEARCH, GROUP | {"tools": [{"type": "custom", "name": "a b"}]}]}),
        ("tool_choice", {"tools": [SEARCH], "tool_choice": "required"}),
        ("tool_choice", {"tools": [*FLAT, SEARCH], "tool_choice": SEARCH}),
        ("tools[0].name", {"tools": [{"type": "function", "name": "a \udb41"}]}),
        ("tool_choice", {"tools": FLAT[:1], "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": FLAT}}),
        ("input[0].content[0].type", {"input": user([{"type": "input_file", "file_url": "x"}])}),
        ("input", {"input": []}),
        ("top_logprobs", {"top_logprobs": 444444}),
        ("top_logprobs", {"top_logprobs": 1, "tools": FLAT}),
        ("logit_bias", {"logit_bias": {"-3": 2}}),
    ],
)
def test_what_is_not_supported_is_refused_by_name(server, param, fields):
    response = RESPONSES.post(server, {"input": "x"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
