import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from octavo import LLM, SamplingParams
from octavo.backends.cpu import _native
from octavo.config.settings import EngineSettings
from octavo.core.request import Request
from octavo.engine.core import EngineCore
from octavo.engine.startup import load_model
from octavo.lora.request import LoRARequest
from octavo.metrics.engine import EngineMetrics
from tests.images.helpers import FERN, image_url
from tests.loader.editing import save_tensors
from tests.loader.quantizers import quantize
from tests.models.test_layouts import CONFIGS
from tests.server.helpers import eventually, serving
from tests.support import write_model
from tests.support.adapters import peft_logprobs, write_adapter
from tests.support.tiny import randomize, write_tokenizer
from tests.support.vision import write_gemma3

TOKENS = np.random.default_rng(3).integers(3, 500, 50).tolist()
SCORING = SamplingParams(max_tokens=3, temperature=0, prompt_logprobs=0, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    write_adapter(root / "all", tiny_llama, r=16)
    write_adapter(root / "some", tiny_llama, 1, target_modules=["v_proj", "up_proj"], use_rslora=True)
    patterns = {"rank_pattern": {"k_proj": 3}, "alpha_pattern": {r"1\.mlp\.down_proj": 20}}
    write_adapter(root / "patterns", tiny_llama, 2, **patterns)
    return root


def scored(llm, folders):
    """The prompt's log-probabilities and then the answer's, and all those tokens, for each adapter in one batch."""
    requests = [folder and LoRARequest(folder.name, 1, str(folder)) for folder in folders]
    results = []
    outputs = llm.generate([TOKENS] * len(folders), SCORING, lora_request=requests, use_tqdm=False)
    assert [result.lora_request for result in outputs] == requests
    for result in outputs:
        ids, scores = TOKENS + result.outputs[0].token_ids, result.prompt_logprobs[1:] + result.outputs[0].logprobs
        results.append(([each[token].logprob for token, each in zip(ids[1:], scores, strict=True)], ids))
    return results


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_different_adapters_in_one_batch_match_peft_and_their_answers_alone(tiny_llama, adapters, isa, monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", isa)
    folders = [adapters / "all", None, adapters / "some", adapters / "patterns", adapters / "all"]
    for dtype, tolerance in (("float32", 1e-4), ("auto", 0.15)):
        llm = LLM(tiny_llama, device="cpu", dtype=dtype, enable_lora=True, max_loras=2)
        together = scored(llm, folders)
        for folder, (got, ids) in zip(folders[:4], together, strict=False):
            assert np.abs(got - peft_logprobs(tiny_llama, folder, ids)).mean() < tolerance
            assert scored(llm, [folder]) == [(got, ids)]
        assert np.abs(np.subtract(together[0][0], together[1][0])).mean() > 0.5


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["phi3", "gpt2", "awq"])
def test_fused_transposed_and_quantized_bases_match_peft(tmp_path, family):
    plain = write_model(tmp_path / "plain", "qwen2" if family == "awq" else family)
    model = shutil.copytree(plain, tmp_path / "model")
    if family == "awq":
        save_tensors(plain, {name: np.ascontiguousarray(each, np.float32) for name, each in quantize(model).items()})
    adapter = write_adapter(tmp_path / "adapter", plain)
    [(got, ids)] = scored(LLM(model, device="cpu", dtype="float32", enable_lora=True), [adapter])
    np.testing.assert_allclose(got, peft_logprobs(plain, adapter, ids), atol=5e-3)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"enable_lora": False}, "--enable-lora"),
        ({}, {"max_lora_rank": 8}, "rank is 16, but --max-lora-rank is 8"),
        ({}, {"load_format": "dummy", "hf_overrides": {"intermediate_size": 64}}, "has no projection .*mlp"),
        ({"use_dora": True}, {}, "use_dora=True is not supported"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "init_lora_weights"),
        ({"peft_type": "IA3"}, {}, "only LORA"),
    ],
)
def test_what_would_not_match_peft_is_refused(tiny_llama, adapters, tmp_path, change, options, message):
    path = shutil.copytree(adapters / "all", tmp_path / "changed") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        scored(LLM(tiny_llama, device="cpu", **{"enable_lora": True} | options), [path.parent])


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapted_head_matches_peft_unless_its_copy_of_the_base_differs(tiny_llama, tmp_path):
    adapter = write_adapter(tmp_path / "head", tiny_llama, target_modules=["q_proj", "lm_head"])
    llm = LLM(tiny_llama, device="cpu", dtype="float32", enable_lora=True)
    [(got, ids)] = scored(llm, [adapter])
    np.testing.assert_allclose(got, peft_logprobs(tiny_llama, adapter, ids), atol=5e-3)

    name, tensors = "base_model.model.lm_head.base_layer.weight", load_file(adapter / "adapter_model.safetensors")
    trained = tensors[name].copy()
    trained[499] *= 1.1
    for message, copy in {"differs": trained, "vocabulary": np.vstack([tensors[name], trained[:1]])}.items():
        changed = shutil.copytree(adapter, tmp_path / message)
        save_file(tensors | {name: copy}, changed / "adapter_model.safetensors")
        with pytest.raises(ValueError, match=f"lm_head.base_layer.weight .*{message}"):
            scored(llm, [changed])


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Model has `tie_word_embeddings")
def test_an_adapted_head_that_is_tied_to_the_embedding_matches_peft(tiny_qwen2, tmp_path):
    adapter = write_adapter(tmp_path, tiny_qwen2, target_modules=["q_proj", "lm_head"])
    for dtype, tolerance in (("float32", 1e-4), ("auto", 0.15)):
        [(got, ids)] = scored(LLM(tiny_qwen2, device="cpu", dtype=dtype, enable_lora=True), [adapter])
        assert np.abs(got - peft_logprobs(tiny_qwen2, adapter, ids)).mean() < tolerance


def test_what_an_adapter_holds_for_images_is_passed_over(tmp_path):
    model = tmp_path / "model"
    randomize(AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma3", **CONFIGS["gemma3"]))).save_pretrained(
        model
    )
    write_tokenizer(model)
    options = {"target_modules": ["q_proj", "fc1", "up_proj"], "modules_to_save": ["multi_modal_projector"]}
    adapter = write_adapter(tmp_path / "adapter", model, **options)
    assert any("vision_tower" in name for name in load_file(adapter / "adapter_model.safetensors"))
    [(got, ids)] = scored(LLM(model, device="cpu", dtype="float32", enable_lora=True, max_model_len=64), [adapter])
    np.testing.assert_allclose(got, peft_logprobs(model, adapter, ids), atol=5e-3)


def test_an_adapter_takes_images_only_if_it_leaves_the_vision_tower_unchanged(tmp_path):
    model = write_gemma3(tmp_path / "model")
    llm, chat = LLM(model, device="cpu", enable_lora=True), [{"role": "user", "content": [image_url(FERN)]}]
    trained, untrained = (
        LoRARequest(name, id, str(write_adapter(tmp_path / name, model, target_modules=["q_proj"], **options)))
        for id, name, options in ((1, "trained", {}), (2, "untrained", {"init_lora_weights": True}))
    )
    assert llm.chat(chat, SCORING, lora_request=untrained) and llm.generate("Hello", SCORING, lora_request=trained)
    with pytest.raises(ValueError, match="changes the vision tower"):
        llm.chat(chat, SCORING, lora_request=trained)


def test_an_adapter_that_ends_in_zeros_is_refused_and_an_untrained_one_is_not(tiny_llama, adapters, tmp_path):
    llm = LLM(tiny_llama, device="cpu", enable_lora=True)
    untrained = write_adapter(tmp_path / "untrained", tiny_llama, init_lora_weights=True)
    assert scored(llm, [untrained]) == scored(llm, [None])
    path = shutil.copytree(adapters / "all", tmp_path / "damaged") / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-20_000] + bytes(20_000))
    with pytest.raises(ValueError, match=r"adapter_model\.safetensors is damaged"):
        scored(llm, [path.parent])


def test_a_diverged_adapter_and_a_wrong_folder_are_refused(tiny_llama, adapters, tmp_path):
    path = shutil.copytree(adapters / "some", tmp_path / "diverged") / "adapter_model.safetensors"
    tensors = load_file(adapters / "some" / path.name)
    save_file(tensors | {min(tensors): tensors[min(tensors)] * np.nan}, path)
    llm = LLM(tiny_llama, device="cpu", enable_lora=True)
    for folder, message in ((path.parent, "NaN"), (tmp_path, "no adapter_config"), (tmp_path / "x", "not a folder")):
        with pytest.raises(ValueError, match=message):
            scored(llm, [folder])


def test_a_server_loads_replaces_and_unloads_adapters(tiny_llama, adapters, tmp_path):
    shutil.copytree(adapters / "all", tmp_path / "tone")
    (tmp_path / "link").symlink_to(adapters / "some")
    modules = (f"some={adapters / 'some'}", json.dumps({"name": "all", "path": str(adapters / "all")}))
    with serving(tiny_llama, engine={"enable_lora": True}, lora_modules=modules, lora_dir=str(tmp_path)) as server:

        def ask(model):
            answer = server.openai.completions.create(model=model, prompt=TOKENS, temperature=0, logprobs=0)
            assert answer.model == model
            return answer.choices[0].logprobs.token_logprobs

        def load(name, path, **more):
            return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path, **more})

        assert load("tone", "tone").text == "Success: LoRA adapter 'tone' added successfully."
        assert ask("tone") == ask("all") != ask(str(tiny_llama))
        assert [card.id for card in server.openai.models.list()][-3:] == ["some", "all", "tone"]
        assert [load(*each).status_code for each in (("tone", "tone"), (tiny_llama.name, "tone"), ("x", "."))] == [
            400
        ] * 3
        assert [load("x", path).status_code for path in ("link", "..", str(adapters / "all"), "a\0")] == [404] * 4

        # Other weights under the same name and path must not meet the cached prefix of the first (F29).
        shutil.copytree(adapters / "some", tmp_path / "tone", dirs_exist_ok=True)
        assert load("tone", str(tmp_path / "tone"), load_inplace=True).status_code == 200
        assert ask("tone") == ask("some") != ask("all")

        server.executor.gate.clear()
        with ThreadPoolExecutor(1) as pool:
            steps, running = server.executor.steps, pool.submit(ask, "tone")
            eventually(lambda: server.executor.steps > steps)
            assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "tone"}).status_code == 200
            server.executor.gate.set()
            assert running.result() == ask("some")
        assert server.post({"model": "tone", "prompt": "Hi"}).status_code == 404


def test_the_metrics_name_the_adapters_that_run_and_wait(tiny_llama, adapters):
    settings = EngineSettings(model=tiny_llama, device="cpu", enable_lora=True, max_loras=1, speculation=False)
    input_processor, executor = load_model(settings)
    engine, metrics, seen = EngineCore(executor, settings), EngineMetrics("model", settings, executor), []

    def scrape(stats):
        [labels] = [each.samples[0].labels for each in metrics.collect() if each.name == "vllm:lora_requests_info"]
        seen.append((labels["running_lora_adapters"], labels["waiting_lora_adapters"]))

    engine.listeners += [metrics, scrape]
    engine.run(
        Request(name, (5, 6), 3, adapter=input_processor.adapters.load(name, str(adapters / name)))
        for name in ("all", "some")
    )
    assert list(dict.fromkeys(seen)) == [("all", "some"), ("", "some"), ("some", ""), ("", "")]


def test_loading_at_run_time_is_off_without_a_folder(tiny_llama, adapters):
    with serving(tiny_llama, engine={"enable_lora": True}) as server:
        response = server.http.post(
            "/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": str(adapters / "all")}
        )
    assert response.status_code == 404 and "--lora-dir" in response.text
