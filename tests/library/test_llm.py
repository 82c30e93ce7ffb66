import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from transformers import AutoTokenizer

import octavo
from octavo import LLM, SamplingParams
from octavo.core.errors import EngineError, InvalidRequestError, StartupError
from octavo.core.lora import LoRAAdapter
from octavo.engine.lora import LoRARegistry, LoRARequest
from tests.server.helpers import GatedExecutor, eventually, user
from tests.support import CONTEXT, transformers_logprobs

SMALL = {"device": "cpu", "threads": 1}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_qwen2):
    return LLM(tiny_qwen2, dtype="float32", **SMALL)


def texts(results):
    return [output.text for result in results for output in result.outputs]


def test_results_are_those_of_transformers(llm, tiny_qwen2):
    params = SamplingParams(temperature=0.7, seed=2, logprobs=2, prompt_logprobs=0, max_tokens=6, ignore_eos=True)
    (result,) = llm.generate("Names refer to objects", params)
    (output,) = result.outputs
    ids = result.prompt_token_ids + output.token_ids
    expected = transformers_logprobs(tiny_qwen2, ids)
    found = [position[id] for id, position in zip(ids[1:], result.prompt_logprobs[1:] + output.logprobs, strict=True)]
    for row, id, entry in zip(expected, ids[1:], found, strict=False):
        assert entry.logprob == pytest.approx(row[id], abs=1e-3)
        assert entry.rank == 1 + (row > row[id]).sum()
    assert set(np.argsort(expected[-2])[-2:]) <= set(output.logprobs[-1])
    assert output.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in found[-6:]))
    assert output.text == llm.get_tokenizer().decode(output.token_ids, skip_special_tokens=True)
    assert result.prompt_logprobs[0] is None
    assert (result.prompt, result.finished, output.finished()) == ("Names refer to objects", True, True)


def test_every_form_of_prompt_gives_one_result_in_order(llm, capsys):
    ids = llm.get_tokenizer().encode("scope")
    forms = ["scope", {"prompt": "scope"}, {"prompt_token_ids": np.array(ids)}, ids]
    params = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True) for length in (9, 1, 5, 3)]
    first, *others = (result.outputs[0].token_ids for result in llm.generate(forms, params))
    assert others == [first[:1], first[:5], first[:3]]
    assert "4/4" in capsys.readouterr().err
    assert llm.generate(ids, GREEDY, use_tqdm=False)[0].outputs[0].token_ids == first[:8]
    assert llm.generate([]) == []
    assert not capsys.readouterr().err


def test_chats_use_the_models_template_or_a_given_one(tiny_llama):
    llm, chats = LLM(tiny_llama, **SMALL), [user("Name a moss."), user("List two rivers.")]
    expected = AutoTokenizer.from_pretrained(tiny_llama).apply_chat_template(chats, add_generation_prompt=True)
    assert [result.prompt_token_ids for result in llm.chat(chats, GREEDY)] == expected["input_ids"]
    template = "{{ greeting }} {{ messages[0].content }}"
    (result,) = llm.chat(chats[0], chat_template=template, chat_template_kwargs={"greeting": "Hi."})
    assert result.prompt == "Hi. Name a moss."


def test_unseeded_requests_follow_the_engines_seed(tiny_llama):
    first, again, other = (texts(LLM(tiny_llama, seed=seed, **SMALL).generate(["x", "x"])) for seed in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 4


def test_defaults_apply_only_without_params_and_an_override_caps_the_length(tiny_llama):
    llm = LLM(tiny_llama, override_generation_config={"temperature": 0, "max_new_tokens": 7}, **SMALL)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0, max_tokens=7)
    assert len(set(texts(llm.generate(["x", "x"])))) == 1
    results = llm.generate(["x", "x"], SamplingParams(max_tokens=CONTEXT, ignore_eos=True))
    assert len(set(texts(results))) == 2
    assert len(results[0].outputs[0].token_ids) == 7


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"override_generation_config": {"temperature": 9}}, "temperature must be"),
        ({"override_generation_config": {"temprature": 1}}, "cannot set temprature"),
        ({"chat_template": "{% if %}"}, "not valid Jinja"),
    ],
)
def test_bad_settings_stop_the_start(tiny_llama, settings, words):
    with pytest.raises(StartupError, match=words):
        LLM(tiny_llama, **settings, **SMALL)


@pytest.mark.parametrize(
    "fields", [{"top_k": 2.5}, {"temperature": None}, {"stop": [3]}, {"bad_words": "x"}, {"logit_bias": [1]}]
)
def test_params_are_checked_when_made_and_when_used(llm, fields):
    ((name, value),) = fields.items()
    with pytest.raises(ValueError, match=name):
        SamplingParams(**fields)
    changed = GREEDY.clone()
    setattr(changed, name, value)
    with pytest.raises(ValueError, match=name):
        llm.generate("x", changed)


def test_one_bad_prompt_runs_none(tiny_llama):
    with (executor := GatedExecutor()).installed():
        llm = LLM(tiny_llama, **SMALL)
    steps = executor.steps
    for bad in ("", None, {"prompt": "x", "multi_modal_data": {"audio": []}}, {"prompt_token_ids": [-1]}):
        with pytest.raises(InvalidRequestError):
            llm.generate(["fine", bad])
    with pytest.raises(InvalidRequestError, match="each of the 2 prompts"):
        llm.generate(["a", "b"], [GREEDY])
    assert executor.steps == steps


@pytest.mark.parametrize("prompts", [b"abc", [b"abc"], None, 5])
def test_what_is_no_prompt_is_refused_and_not_read_as_token_ids(llm, prompts):
    with pytest.raises(InvalidRequestError, match="a prompt is a string"):
        llm.generate(prompts, GREEDY)


@pytest.mark.parametrize("params", [5, {"temperature": 0}, [None]])
def test_params_of_another_type_are_refused_by_name(llm, params):
    with pytest.raises(InvalidRequestError, match="sampling_params must be a SamplingParams"):
        llm.generate("x", params)


def test_an_adapter_to_load_in_place_is_read_once_for_each_call(llm, monkeypatch):
    reads = []

    def read(name, path):
        reads.append(name)
        return LoRAAdapter(name, path, "digest", {})

    monkeypatch.setattr(llm._input_processor, "adapters", LoRARegistry(read))
    monkeypatch.setattr(llm, "_enqueued", [])
    for _ in range(2):
        llm.enqueue(["a", "b", "c"], GREEDY, LoRARequest("tone", 1, "folder", load_inplace=True))
    assert reads == ["tone", "tone"]


def test_ctrl_c_cancels_the_call_and_the_next_one_works(tiny_llama):
    with (executor := GatedExecutor()).installed():
        llm = LLM(tiny_llama, speculation=False, max_num_seqs=2, **SMALL)
    expected = texts(llm.generate("x", GREEDY))
    executor.steps, executor.pause = 0, 0.02

    def interrupt():
        eventually(lambda: executor.steps > 2)
        os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["a", "b", "c"], SamplingParams(max_tokens=2000, ignore_eos=True))
    finally:
        signal.signal(signal.SIGINT, handler)
    executor.pause = 0
    assert texts(llm.generate("x", GREEDY)) == expected
    assert executor.steps < 2000


def test_a_failed_engine_raises_now_and_later(tiny_llama):
    with (executor := GatedExecutor()).installed():
        llm = LLM(tiny_llama, **SMALL)
    executor.failure = RuntimeError("the device fell off the bus")
    for _ in range(2):
        with pytest.raises(EngineError):
            llm.generate("x")


def test_dropping_the_model_ends_all_its_threads(tiny_llama):
    """In a process of its own, since other tests' servers start threads at any time."""
    script = f"""
import threading
from octavo import LLM, SamplingParams
llm = LLM({str(tiny_llama)!r}, threads=1, max_model_len=64)
llm.generate("x", SamplingParams(bad_words=["y"]))
own = set(threading.enumerate()) - {{threading.current_thread()}}
assert len(own) >= 3, own
del llm
for thread in own:
    thread.join(30)
assert threading.active_count() == 1, threading.enumerate()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_public_names_are_imported_on_first_use():
    assert all(getattr(octavo, name) for name in octavo.__all__)
    subprocess.run([sys.executable, "-c", "import octavo, sys; assert 'numpy' not in sys.modules"], check=True)
