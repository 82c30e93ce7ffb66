"""Model output must parse the same however it is split into deltas."""

import json
import random

from octavo.text.detokenizer import StopStringMatcher
from octavo.text.output_parser import OutputParser
from octavo.text.reasoning_parsers import GEMMA_THOUGHT, HARMONY_ANALYSIS, MISTRAL_THINK, THINK, ReasoningEndDetector
from octavo.text.tool_calls import MAX_BUFFERED_ARGUMENTS
from octavo.text.tool_parsers import GEMMA, HARMONY, TOOL_PARSERS
from tests.fuzz.target import Target, encoded

_SCHEMAS = {"ring": {}, "tag": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}}
_CALL = '{"name": "tag", "arguments": {"s": "a}\\"é", "n": [1, {"b": null}]}}'
_NEXT = "<|end|><|start|>assistant"


def _pieces(text):
    chance = random.Random(len(text))
    cuts = sorted(chance.randint(0, len(text)) for _ in range(min(len(text) // 2, 100)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def _parsed(pieces, tool_parser, reasoning, inside):
    parser = OutputParser(tool_parser, _SCHEMAS, reasoning_parser=reasoning, starts_in_reasoning=inside)
    deltas = [parser.feed(piece, last=index == len(pieces)) for index, piece in enumerate(pieces, 1)]
    calls = []
    for call in (call for delta in deltas for call in delta.calls):
        if call.name:
            calls.append([call.name, ""])
        assert call.position == len(calls) - 1
        calls[-1][1] += call.arguments
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


def _check_reasoning_end(text, reasoning, inside, content):
    """Stop strings must start to apply where the reasoning parser starts the content."""
    detector, before, after = ReasoningEndDetector(reasoning, inside), "", ""
    for piece in _pieces(text):
        skipped, piece = ("", piece) if after else detector.push(piece)
        before, after = before + skipped, after + piece
    after += detector.flush()
    assert before + after == text and after.lstrip() == content.lstrip()


def _check_parse(text, tool_parser, reasoning, inside=False):
    thought, content, calls = whole = _parsed([text], tool_parser, reasoning, inside)
    assert _parsed(_pieces(text), tool_parser, reasoning, inside) == whole
    json.dumps(whole, ensure_ascii=False).encode()  # it can be sent
    for _, arguments in calls:
        assert len(arguments) > MAX_BUFFERED_ARGUMENTS or isinstance(json.loads(arguments), dict)
    return thought, content


def parse_output(data, folder):
    text = data.decode(errors="replace")
    reasoning, inside = MISTRAL_THINK if "THINK]" in text else THINK, len(text) % 5 == 0 and "</think>" in text
    for tool_parser in TOOL_PARSERS:
        _check_parse(text, tool_parser, reasoning, inside)
    thought, content = _check_parse(text, None, reasoning, inside)
    _check_reasoning_end(text, reasoning, inside, content)
    if not inside and reasoning.start_token not in text:
        assert (thought, content) == ("", text)


def parse_harmony(data, folder):
    for parser in (HARMONY, HARMONY_ANALYSIS.answer_parser):
        _check_parse(data.decode(errors="replace"), parser, HARMONY_ANALYSIS)


def parse_gemma(data, folder):
    text = data.decode(errors="replace")
    _check_parse(text, GEMMA, GEMMA_THOUGHT)
    _check_reasoning_end(text, GEMMA_THOUGHT, False, _check_parse(text, None, GEMMA_THOUGHT)[1])


def find_stops(data, folder):
    """The last line is the text, and the others are stop strings."""
    *stops, text = data.decode(errors="replace").split("\n")
    stops = [stop for stop in stops if stop]
    found = [(text.index(stop) + len(stop), text.index(stop), stop) for stop in stops if stop in text]
    end, start, match = min(found, default=(None, None, None))
    for keep in (False, True):
        matcher, shown = StopStringMatcher(stops, keep), ""
        for piece in _pieces(text):
            shown += "" if matcher.match else matcher.push(piece)
        assert (shown + matcher.flush(), matcher.match) == (text[: end if keep else start], match)


TARGETS = {
    "outputs": Target(
        parse_output,
        encoded(
            f"<think>\nHm.</think>\nSure. <tool_call>\n{_CALL}\n</tool_call><tool_call>[{_CALL}]</tool_call> Done",
            f'<tool_call>{{"name": "tag", "arguments": {{"s": "{"x" * MAX_BUFFERED_ARGUMENTS}", "n": 1}}}}</tool_call>',
            f"<|tool_call|>[{_CALL}, {_CALL}]<|/tool_call|> functools[{_CALL}]",
            '<tool_call>{"arguments": "{\\"s\\": 1}", "name": "ring", "id": "1"}</tool_call>',
            f'<|python_tag|>{{"name": "ring", "parameters": {{}}}}; {_CALL}',
            f'[THINK]Hm.[/THINK][TOOL_CALLS] [{_CALL}][TOOL_CALLS]tag[CALL_ID]abcdefghi[ARGS]{{"n": 1}}',
            "<|python_start|>[ring(), tag(s='it)', n=-1, b={'c': (true, None, 1.5)})]<|python_end|>",
            "<tool_call>\n<function=tag>\n<parameter=s>\na\n</parameter>\n<parameter=n>\n7\n</parameter>\n</function>",
            "<tool_call>tag\n<arg_key>s</arg_key>\n<arg_value>a</arg_value>\n</tool_call>",
            '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tag<｜tool▁sep｜>{"n": 1}<｜tool▁call▁end｜>',
            "<function_calls>ring()\ntag(n=1)</function_calls> <|tool_call_start|>[tag(s='a')]<|tool_call_end|>",
        ),
    ),
    "harmony": Target(
        parse_harmony,
        encoded(
            f"<|channel|>analysis<|message|>Hm, é.{_NEXT}<|channel|>final<|message|>It is <| 7.",
            f"<|channel|>commentary<|message|>Wait.{_NEXT}<|channel|>commentary to=functions.tag <|constrain|>json"
            f'<|message|>{{"s": "a}}", "n": [1]}}{_NEXT}<|channel|>analysis<|message|>So.',
            f" to=functions.ring<|channel|>commentary<|message|>{{}}{_NEXT} to=python<|channel|>analysis<|message|>1",
        ),
    ),
    "gemma4": Target(
        parse_gemma,
        encoded(
            '<|channel>thought\nHm.<channel|>Sure. <|tool_call>call:tag{s:<|"|>a},"é<|"|>,n:-1.5e3}<tool_call|> Done',
            '<|tool_call>call:ring{}<tool_call|><|tool_call>call:tag{<|"|>k<|"|>:[true, {"b": null}, "c"],}',
        ),
    ),
    "stops": Target(
        find_stops, encoded("aab\nabab\nb a\naaabaabab ab a", "</s>\n<\\\né。\na </ b é。 </s> c", "ab\naaa")
    ),
}
