import anthropic
import pytest

from tests.protocols.apis import ANTHROPIC, sse
from tests.server.helpers import eventually, user
from tests.support.tiny import CONTEXT
from tests.text.templates import TOOLS, conversation, tool

OWN = ANTHROPIC.body(user(""), tools=TOOLS)["tools"]
CALL = '<tool_call>{"name": "count_jars", "arguments": {"shelf": 7}}</tool_call>'
ASK = {"model": "", "max_tokens": 200, "messages": user("How many jars?")}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
GREEDY = {"model": "", "max_tokens": 8, "extra_body": {"temperature": 0}}


def chat_text(server, messages, **more):
    return server.answer(messages=messages, temperature=0, max_tokens=8, **more)["choices"][0]["message"]["content"]


def test_a_round_of_tools_gives_the_prompt_of_chat(thinker):
    messages = ANTHROPIC.client(thinker).messages
    with thinker.executor.saying(f"<think>Hm</think>{CALL}"):
        first = messages.create(**ASK, tools=OWN)
    assert [block.type for block in first.content] == ["thinking", "tool_use"]
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "is_error": True}
    result["content"] = [{"type": "text", "text": "no shelf", "cache_control": {"type": "ephemeral"}}]
    turns = [*ASK["messages"], {"role": "assistant", "content": first.content}, *user([result]), *user("Again.")]
    same = [*conversation(result="Error: no shelf"), *user("Again.")]
    same[1]["reasoning"] = "Hm"
    assert messages.create(**GREEDY, messages=turns, tools=OWN).content[0].text == chat_text(thinker, same, tools=TOOLS)
    count = thinker.http.post("/tokenize", json={"messages": same, "tools": TOOLS}).json()["count"]
    assert messages.count_tokens(model="", messages=turns, tools=OWN).input_tokens == count


def test_blocks_follow_each_other_as_the_model_wrote_them(thinker):
    with thinker.executor.saying(f"<think>Hm</think>So{CALL}Then{CALL}"):
        whole = ANTHROPIC.post(thinker, ASK | {"tools": OWN, "max_tokens": 400}).json()
        events = sse(ANTHROPIC.post(thinker, ASK | {"tools": OWN, "max_tokens": 400, "stream": True}).text)
    kinds = ["thinking", "text", "tool_use", "text", "tool_use"]
    assert [block["type"] for block in whole["content"]] == kinds
    assert [event["content_block"]["type"] for event in events if "content_block" in event] == kinds
    outline = [event["type"] for event in events if event["type"] != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * 5
    assert outline == ["message_start", *blocks, "message_delta", "message_stop"]
    assert whole["content"][2]["id"] != whole["content"][4]["id"]


def test_a_call_that_is_cut_short_still_has_an_object(thinker):
    with thinker.executor.saying('<tool_call>{"name": "count_jars", "arguments": {"s": "' + "9" * 400):
        message = ANTHROPIC.client(thinker).messages.create(**ASK, tools=OWN)
    assert message.stop_reason == "max_tokens"
    assert message.content[0].input["invalid_json"].startswith('{"s": "999')


def test_thinking_has_a_budget_and_can_be_hidden_or_off(thinker):
    def ask(**thinking):
        with thinker.executor.saying("<think>Three and four make seven.</think>Seven."):
            return ANTHROPIC.client(thinker).messages.create(**ASK, thinking=thinking)

    assert ask(type="enabled", budget_tokens=4).usage.output_tokens_details.thinking_tokens == 4
    hidden = ask(type="adaptive", display="omitted")
    assert (hidden.content[0].thinking, hidden.content[1].text) == ("", "Seven.")
    assert [block.type for block in ask(type="disabled").content] == ["text"]


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "ring_bell"}]
)
def test_a_call_can_be_forced(server, choice):
    with server.executor.saying("No."):
        message = ANTHROPIC.client(server).messages.create(**ASK, tools=OWN, tool_choice=choice)
    (block,) = message.content
    assert (message.stop_reason, block.name) == ("tool_use", choice.get("name", block.name))


def test_a_last_turn_of_the_assistant_is_continued(server):
    turns = [*user("Name a moss."), {"role": "assistant", "content": "It is"}]
    expected = chat_text(server, turns, continue_final_message=True, add_generation_prompt=False)
    assert ANTHROPIC.client(server).messages.create(**GREEDY, messages=turns).content[0].text == expected


def test_usage_sets_the_cached_tokens_apart(server):
    messages, asked = (
        ANTHROPIC.client(server).messages,
        {"model": "", "system": "Count jars. " * 60, "messages": user("x")},
    )
    cold = messages.create(**asked, max_tokens=0).usage
    with messages.stream(**asked, max_tokens=1) as stream:
        warm = stream.get_final_message().usage
    total = messages.count_tokens(**asked).input_tokens
    assert (cold.input_tokens, cold.cache_read_input_tokens, cold.output_tokens) == (total, 0, 0)
    assert warm.input_tokens + warm.cache_read_input_tokens == total < 2 * warm.cache_read_input_tokens


def test_the_reason_tells_a_stop_sequence_and_a_full_context(server):
    create = ANTHROPIC.client(server).messages.create
    full = create(model="", max_tokens=9000, messages=user("9" * (CONTEXT - 40)), extra_body={"ignore_eos": True})
    assert full.stop_reason == "model_context_window_exceeded"
    with server.executor.saying("one two"):
        stopped = create(**ASK, stop_sequences=["four", "two"])
        eventually(lambda: not server.in_flight())
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "two")


def reads_as(server, chat_messages, chat_tools=None, **asked):
    """That a request has the prompt of this chat."""
    answer = ANTHROPIC.client(server).beta.messages.create(**GREEDY, **asked)
    chat = server.answer(messages=chat_messages, tools=chat_tools, temperature=0, max_tokens=8)
    assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == chat["usage"]["prompt_tokens"]
    assert answer.content[0].text == chat["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"thinking": {"type": "adaptive", "display": "updates"}},
        {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
    ],
)
def test_what_a_plain_model_has_no_use_for_changes_nothing(server, fields):
    reads_as(server, user("x"), **fields, messages=user("x"))


def test_blocks_of_text_in_any_form_reach_the_model_and_hosted_tools_do_not(thinker):
    text = [{"type": "text", "text": "Twelve."}]
    document = {
        "type": "document",
        "title": "Log",
        "source": {"type": "text", "media_type": "text/plain", "data": "Jam."},
    }
    found = {"type": "search_result", "title": "Shelf", "source": "a.txt", "content": text}
    call = {"type": "tool_use", "id": "abcdefghi", "name": "count_jars", "input": {"shelf": 7}}
    foreign = [{"type": "redacted_thinking", "data": "x"}, {**call, "type": "server_tool_use", "name": "web_search"}]
    result = [{"type": "tool_reference", "tool_name": "ring_bell"}, found]
    turns = [
        *user([document]),
        {"role": "assistant", "content": [*foreign, call]},
        *user([{"type": "tool_result", "tool_use_id": "abcdefghi", "content": result}]),
    ]
    same = [*user("Log\nJam."), *conversation(result="The tool ring_bell is available.\nShelf\na.txt\nTwelve.")[1:]]
    shown = [TOOLS[0], tool("ring_bell", "Does it.\nExamples of its arguments: [{}]")]
    reads_as(thinker, same, shown, messages=turns, tools=[OWN[0], SEARCH, OWN[1] | {"input_examples": [{}]}])


def test_system_messages_may_lapse_and_may_change_the_tools_and_the_effort(thinker):
    def system(content, **more):
        return {"role": "system", "content": content, **more}

    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "count_jars"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": OWN[1]}},
    ]
    answer, lapsing = {"role": "assistant", "content": "Two."}, {"clear_at": "next_user_message"}
    turns = [
        *user("One"),
        system("Old.", **lapsing),
        answer,
        system(changes),
        *user("Three"),
        system("New.", **lapsing),
    ]
    same = [*user("One"), answer, *user("Three"), system("New.")]
    reads_as(thinker, same, TOOLS[1:], messages=turns, tools=OWN[:1])
    efforts = [*user("x"), system([], output_config={"effort": "low"})]
    reads_as(thinker, user("x"), messages=efforts, output_config={"effort": "none"})


@pytest.mark.parametrize(
    "name, fields",
    [
        ("max_tokens", {"max_tokens": None}),
        ("mcp_servers", {"mcp_servers": [{"name": "x"}]}),
        ("thread", {"thread": {"type": "continue", "previous_message_id": "msg_1"}}),
        ("compaction", {"compaction": {"type": "summarize"}}),
        ("resumption", {"resumption": {"type": "enabled"}}),
        ("output_config.task_budget", {"output_config": {"task_budget": {"type": "tokens", "total": 9}}}),
        ("stop_sequences", {"stop_sequences": [""]}),
        ("tools[0].type", {"tools": [{"type": "bash_20250124", "name": "bash"}]}),
        ("tool_choice", {"tools": [SEARCH], "tool_choice": {"type": "any"}}),
        ("tool_choice", {"tools": [*OWN, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}),
        ("messages[0].content[0].source.type", {"messages": user([{"type": "document", "source": {"type": "url"}}])}),
        ("tools[0].input_schema", {"tools": [{"name": "x", "input_schema": {"properties": 1}}]}),
        ("tool_choice.name", {"tools": OWN, "tool_choice": {"type": "tool"}}),
        ("messages[0].content[0].source.type", {"messages": user([{"type": "image", "source": {}}])}),
    ],
)
def test_what_is_not_supported_is_refused_by_name(server, name, fields):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ANTHROPIC.client(server).messages.create(**ASK, extra_body=fields)
    error = refusal.value.body["error"]
    assert error["type"] == "invalid_request_error" and name in error["message"]
