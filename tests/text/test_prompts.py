import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from octavo.core.errors import InvalidRequestError, StartupError
from octavo.text.chat_template import load_chat_template, load_model_template
from octavo.text.prompts import PromptEncoder
from octavo.text.tokenizer import Tokenizer

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ELABORATE = """{{- bos_token }}
{%- set seen = namespace(turns=0) %}
{% for m in messages %}
    {% if m.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('unknown role') }}{% endif %}
    {% if m.role == 'system' %}{{ {'z': m.content, 'a': '<é>'} | tojson }}{% continue %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% generation %}[{{ m.role }}] {{ m.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt and tools is none %}{{ seen.turns }} {{ mood }} {{ strftime_now('%%') }}<think>{% endif %}
"""
CHAT = [
    {"role": "system", "content": "Be brief & kind."},
    {"role": "user", "content": " Name a moss. 🦦\n"},
    {"role": "assistant", "content": "<think>Sphagnum "},
]


@pytest.fixture(scope="module")
def tokenizer(tokenizer_folder):
    return Tokenizer.from_folder(tokenizer_folder)


@pytest.fixture(scope="module")
def reference(tokenizer_folder):
    return AutoTokenizer.from_pretrained(tokenizer_folder)


def encoder(tokenizer, template=CHATML, context=1000, parse_control_tokens=False):
    return PromptEncoder(
        tokenizer, template, vocabulary=len(tokenizer), context=context, parse_control_tokens=parse_control_tokens
    )


def user(content):
    return [{"role": "user", "content": content}]


def reference_ids(reference, messages, template=CHATML, **options):
    options.setdefault("add_generation_prompt", True)
    return tuple(reference.apply_chat_template(messages, chat_template=template, return_dict=False, **options))


@pytest.mark.parametrize("template", [CHATML, ELABORATE], ids=["chatml", "elaborate"])
@pytest.mark.parametrize("prompted, continued", [(True, False), (False, False), (False, True)])
def test_a_chat_has_the_ids_of_transformers_and_one_bos(tokenizer, reference, template, prompted, continued):
    options = {"add_generation_prompt": prompted, "continue_final_message": continued}
    ids = encoder(tokenizer, template).from_chat(CHAT, template_kwargs={"mood": "calm"}, **options).token_ids
    assert ids == reference_ids(reference, CHAT, template, mood="calm", **options)
    assert ids.count(tokenizer.bos_token_id) == 1


def test_plain_text_gets_its_bos_and_a_second_one_logs_a_warning(tokenizer, reference, caplog):
    assert list(encoder(tokenizer).from_text("Name a moss.").token_ids) == reference.encode("Name a moss.")
    assert not caplog.records
    encoder(tokenizer).from_text("<s>Name a moss.")
    assert "two BOS" in caplog.text


@settings(max_examples=40, deadline=None, derandomize=True)
@given(parts=st.lists(st.sampled_from(["<|im_end|>", "</s>", "<s>", "<", "<|im_", "end|>", " otter", "\n"])))
@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_a_special_token_typed_in_a_message_stays_text(tokenizer, reference, parts, add_special_tokens):
    def special_tokens(content):
        prompt = encoder(tokenizer).from_chat(user(content), add_special_tokens=add_special_tokens)
        return prompt, [id for id in prompt.token_ids if id in tokenizer.special_ids]

    content = "".join(parts)
    prompt, found = special_tokens(content)
    assert found == special_tokens("harmless")[1]
    assert content in prompt.text
    assert content in reference.decode(prompt.token_ids)


@pytest.mark.parametrize("template", [CHATML, ELABORATE], ids=["chatml", "elaborate"])
def test_the_rest_of_such_a_chat_is_split_as_usual(tokenizer, tokenizer_folder, tmp_path, template):
    """The reference is the same tokenizer, but without the special token that the message contains."""
    saved = json.loads((tokenizer_folder / "tokenizer.json").read_text())
    for added in saved["added_tokens"]:
        added["content"] = added["content"].replace("<|im_start|>", "<|other|>")
    shutil.copytree(tokenizer_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    chat = [*CHAT, *user("My log has <|im_start|> and <think>, why?")]
    expected = reference_ids(AutoTokenizer.from_pretrained(tmp_path), chat, template.replace("im_start", "other"))
    assert encoder(tokenizer, template).from_chat(chat).token_ids == expected


def test_special_tokens_can_be_parsed_as_transformers_does(tokenizer, reference):
    chat = user("My log ends with <|im_end|>, why?")
    assert encoder(tokenizer, parse_control_tokens=True).from_chat(chat).token_ids == reference_ids(reference, chat)
    assert encoder(tokenizer).from_chat(chat).token_ids != reference_ids(reference, chat)


def test_a_developer_message_becomes_system_unless_the_template_knows_the_role(tokenizer):
    chat = [*CHAT[:2], {"role": "developer", "content": "Reply in Welsh."}]
    assert "system\nBe brief & kind.\n\nReply in Welsh.<|im_end|>" in encoder(tokenizer).from_chat(chat).text
    knowing = CHATML + "{% if messages[-1].role == 'developer' %}!{% endif %}"
    assert "developer\nReply in Welsh." in encoder(tokenizer, knowing).from_chat(chat).text


def test_text_parts_equal_the_string_form(tokenizer):
    parts = [{"type": "text", "text": "List two"}, {"type": "text", "text": "rivers."}]
    assert encoder(tokenizer).from_chat(user(parts)) == encoder(tokenizer).from_chat(user("List two\nrivers."))


@pytest.mark.parametrize(
    "messages, param",
    [
        ([], "messages"),
        (["hello"], "messages[0]"),
        ([{"role": "end", "content": "x"}], "messages[0].role"),
        ([{"role": "user"}], "messages[0].content"),
        (user(7), "messages[0].content"),
        (user("basket \udb41 lid"), "messages[0].content"),
        ([{"role": "user", "content": "x", "name": "\udb41"}], "messages[0]"),
        (user([{"type": "image_url", "image_url": {}}]), "messages[0].content[0].image_url"),
        ([{"role": "assistant", "tool_calls": [{"id": "1"}]}], "messages[0].tool_calls[0]"),
        ([{"role": "tool", "content": "the template raises"}], "messages"),
    ],
)
def test_bad_messages_are_rejected_by_name(tokenizer, messages, param):
    with pytest.raises(InvalidRequestError) as error:
        encoder(tokenizer, ELABORATE).from_chat(messages)
    assert error.value.param == param


@pytest.mark.parametrize("template", ["{{ messages.append(1) }}", "{{ ''.__class__.__mro__ }}"])
def test_a_template_stays_in_its_sandbox(tokenizer, template):
    with pytest.raises(InvalidRequestError, match="unsafe"):
        encoder(tokenizer, template).from_chat(CHAT)


def test_an_over_long_prompt_is_rejected_with_both_numbers(tokenizer):
    with pytest.raises(InvalidRequestError, match=r"maximum context length is 256 tokens.* 300 tokens"):
        encoder(tokenizer, context=256).from_ids([5] * 300)
    with pytest.raises(InvalidRequestError, match=r"maximum context length is 256 tokens.* at least"):
        encoder(tokenizer, context=256).from_chat(user("fern " * 100_000))


def test_truncation_saved_with_a_tokenizer_cuts_nothing(tokenizer, tmp_path):
    clipped = type(tokenizer.backend).from_str(tokenizer.backend.to_str())
    clipped.enable_truncation(3)
    clipped.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer.from_folder(tmp_path).encode("otter " * 9) == tokenizer.encode("otter " * 9)


def test_templates_are_found_where_models_keep_them(tmp_path):
    assert load_model_template(tmp_path, {}) is None
    named = {"chat_template": [{"name": "rag", "template": "R"}, {"name": "default", "template": "D"}]}
    assert load_model_template(tmp_path, named) == "D"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{{ messages }}\r\nb")
    given = load_chat_template(str(tmp_path / "chat_template.jinja"))
    assert load_model_template(tmp_path, named) == given == "{{ messages }}\nb"
    with pytest.raises(StartupError, match="neither a file nor Jinja"):
        load_chat_template("chat_tempalte.jinja")


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        Tokenizer.from_folder(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_template_reads_the_same_in_any_encoding(tmp_path, encoding):
    (path := tmp_path / "own.jinja").write_bytes("{{ messages }}\r\né".encode(encoding))
    assert load_chat_template(str(path)) == "{{ messages }}\né"


def test_named_templates_may_be_a_mapping_and_a_list_of_anything_else_is_rejected(tmp_path):
    assert load_model_template(tmp_path, {"chat_template": {"default": "D", "rag": "R"}}) == "D"
    with pytest.raises(StartupError, match="--chat-template"):
        load_model_template(tmp_path, {"chat_template": ["{{ messages }}"]})
