"""The engine on the NVIDIA backend. Eager launches stand in for graphs, with the same padding and buffers."""

import dataclasses
import re
import shutil

import numpy as np
import pytest
import torch

from octavo import LLM, SamplingParams
from octavo.backends import cuda
from octavo.backends.cuda.gpu import find_gpu
from octavo.backends.cuda.kernels import rowwise
from octavo.config.settings import EngineSettings
from octavo.core.request import Request, SamplingConfig
from octavo.engine.core import EngineCore
from octavo.loader import open_checkpoint
from octavo.lora.request import LoRARequest
from octavo.models import build_program
from octavo.sampling_params import StructuredOutputsParams
from octavo.scheduler.cost_model import CostModel, StepLoad
from tests.gpu_check import composites
from tests.loader.quantizers import quantize
from tests.support import greedy_draws, open_reference, plan_of, transformers_logprobs, write_model
from tests.support.adapters import peft_logprobs, write_adapter
from tests.support.encoders import transformers_vector, write_encoder, write_pooling_model
from tests.support.tiny import RECENT_MODELS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # rows of padding hold anything

PROMPT = tuple(np.random.default_rng(0).integers(3, 500, 40).tolist())
# The attention temperature rises from the third token on.
_SHORT_YARN = RECENT_MODELS["ministral3"][1]["rope_parameters"] | {"original_max_position_embeddings": 2}


def settings_for(model, **settings):
    return EngineSettings(model=str(model), **{"dtype": "float32", "num_gpu_blocks_override": 16} | settings)


def engine_on(executor, settings):
    """With a fixed cost model, so that the interpreter's slowness does not shape the steps."""
    cost = CostModel([(StepLoad().with_span(0, rows, 1), 1e-3) for rows in (1, 32)])
    return EngineCore(executor, settings, cost=cost, clock=lambda: 0.0)


def open_engine(model, **settings):
    settings = settings_for(model, **settings)
    checkpoint = open_checkpoint(settings)
    return engine_on(
        cuda.load(build_program(checkpoint.config), checkpoint.weights, settings, checkpoint.config.context), settings
    )


def answers(engine, *requests):
    results = []
    for events in engine.run(requests).values():
        assert events[-1].finish == ("length", None)
        entries = [entry for event in events for entry in (*(event.prompt_logprobs or ()), *(event.logprobs or ()))]
        results.append(([token for event in events for token in event.token_ids], entries))
    return results


def error_against_transformers(model, length, **settings):
    request = Request("a", PROMPT[:length], 3, logprobs=0, prompt_logprobs=0)
    [(tokens, entries)] = answers(open_engine(model, speculation=False, **settings), request)
    sequence = [*request.prompt_ids, *tokens]
    wanted = transformers_logprobs(model, sequence[:-1])[range(len(sequence) - 1), sequence[1:]]
    return np.abs([entry.logprob for entry in entries] - wanted).max()


def test_llama_matches_transformers(tiny_llama):
    assert error_against_transformers(tiny_llama, 19) < 1e-4


def test_qwen2_with_a_window_matches_transformers_without_graphs(tmp_path):
    model = write_model(tmp_path, "qwen2", use_sliding_window=True, sliding_window=6, max_window_layers=1)
    assert error_against_transformers(model, 10, enforce_eager=True) < 1e-4


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma2", {"sliding_window": 3, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
        ("phi3", {"partial_rotary_factor": 0.75}),
        ("gpt2", {}),
        ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    ],
)
def test_other_families_match_transformers(tmp_path, family, config):
    assert error_against_transformers(write_model(tmp_path, family, **config), 4) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3.5-moe", {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}),
        ("gpt-oss", {"sliding_window": 3}),
        (
            "gemma4-per-layer",
            {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 64},
        ),
        ("ministral3", {"rope_parameters": _SHORT_YARN}),
        ("nemotron-h", {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "moe", "full_attention"]}),
        ("deepseek-v3", {}),
    ],
)
def test_recent_families_match_transformers(tmp_path, name, changes):
    family, config = RECENT_MODELS[name]
    assert error_against_transformers(write_model(tmp_path, family, **config | changes), 3) < 1e-4


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"dtype": "auto", "quantization": "int8", "kv_cache_dtype": "fp8"}, 0.4),
        ({"dtype": "half", "quantization": "int4", "kv_cache_dtype": "int8"}, 1.5),
    ],
)
def test_quantized_models_stay_near_transformers(tiny_qwen2, settings, tolerance):
    assert 1e-3 < error_against_transformers(tiny_qwen2, 4, **settings) < tolerance


@pytest.mark.parametrize("layout", ["gptq-act-order", "fp8-blocks"])
def test_a_quantized_checkpoint_runs_on_its_own_codes(tiny_llama, tmp_path, layout):
    quantize(model := shutil.copytree(tiny_llama, tmp_path / "model"), layout)
    engine, settings = open_engine(model), settings_for(model)
    request = Request("a", PROMPT[:3], 2, logprobs=0)
    [(_, got)], [(_, wanted)] = (
        answers(engine, request),
        answers(engine_on(open_reference(settings), settings), request),
    )
    assert engine.executor.device.precision.startswith("the checkpoint's")
    assert np.allclose([entry.logprob for entry in got], [entry.logprob for entry in wanted], atol=1e-4)


@pytest.mark.parametrize("mode", ["mean_tokens", "rerank"])
def test_an_encoder_matches_transformers(tmp_path, mode):
    model = write_pooling_model(tmp_path, "bert", mode)
    requests = [Request(str(length), PROMPT[:length], 0, second_segment=2) for length in (3, 14)]
    for request, [event] in zip(requests, open_engine(tmp_path).run(requests).values(), strict=True):
        assert np.allclose(event.vector, transformers_vector(model, mode, request.prompt_ids, 2), atol=1e-4)


@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
def test_a_token_classifier_matches_transformers(tmp_path, family):
    model = write_encoder(tmp_path, family, "ForTokenClassification", num_labels=3)
    requests = [Request(str(length), PROMPT[:length], 0) for length in (1, 14)]
    for request, [event] in zip(requests, open_engine(tmp_path).run(requests).values(), strict=True):
        assert np.allclose(event.vector, transformers_vector(model, "rerank", request.prompt_ids), atol=1e-4)


@pytest.mark.parametrize("name", composites.cases())
def test_the_cpu_backend_agrees_with_the_gpu_checks_reference_for_encoders_and_drafters(name):
    composites.cases()[name](find_gpu(), device="cpu")


def test_adapters_share_a_step_and_a_slot_and_match_peft(tiny_llama, tmp_path):
    folders = [
        write_adapter(tmp_path / "a", tiny_llama),
        None,
        write_adapter(tmp_path / "b", tiny_llama, 1, r=3, target_modules=["v_proj"]),
    ]
    llm = LLM(tiny_llama, device="cuda", dtype="float32", num_gpu_blocks_override=16, enable_lora=True, max_loras=1)
    requests = [folder and LoRARequest(folder.name, 1, str(folder)) for folder in folders]
    results = llm.generate([list(PROMPT[:3])] * 3, SamplingParams(max_tokens=1, logprobs=0), lora_request=requests)
    for folder, result in zip(folders, results, strict=True):
        wanted = peft_logprobs(tiny_llama, folder, [*PROMPT[:3], *result.outputs[0].token_ids])[-1]
        assert abs(result.outputs[0].cumulative_logprob - wanted) < 1e-4


def test_penalties_bias_and_min_tokens_give_the_reference_executors_tokens(tiny_llama):
    sampling = SamplingConfig(repetition_penalty=1.5, frequency_penalty=3, logit_bias=((7, 9.0), (8, 30.0)))
    requests = [
        Request("a", PROMPT[:3], 4, sampling, min_tokens=4, stop_ids=frozenset({8})),
        Request("b", PROMPT[:2], 3),
        Request("c", PROMPT[:2], 3, SamplingConfig(frequency_penalty=3, bias_table=np.arange(512, dtype=np.float32))),
    ]
    settings = settings_for(tiny_llama)
    wanted = answers(engine_on(open_reference(settings), settings), *requests)
    assert answers(open_engine(tiny_llama), *requests) == wanted


def test_a_grammar_is_obeyed_through_the_library_although_steps_overlap(tiny_llama):
    pattern = "[a-f][0-9][A-F]!"  # a mask that was a token behind would allow none of what has to follow
    llm = LLM(str(tiny_llama), device="cuda", dtype="float32", num_gpu_blocks_override=16, max_num_batched_tokens=4)
    params = SamplingParams(seed=1, structured_outputs=StructuredOutputsParams(regex=pattern))
    [result] = llm.generate("Hi", params)
    assert re.fullmatch(pattern, result.outputs[0].text) and result.outputs[0].finish_reason == "stop"


def test_batch_invariance_covers_crowds_chunks_cached_prefixes_and_preemption(tiny_llama):
    first = Request("a", PROMPT[:15], 4, SamplingConfig(temperature=0.9, seed=3), logprobs=1)
    second = Request("b", PROMPT[20:35], 3, logprobs=1)
    engine = open_engine(tiny_llama, batch_invariant=True, enforce_eager=True, speculation=False)
    alone = answers(engine, first) + answers(engine, second)
    longer = dataclasses.replace(second, prompt_ids=(*second.prompt_ids, *alone[1][0][:2]), max_tokens=1)
    [events] = engine.run([longer]).values()
    assert events[0].cached_tokens == 16 and events[0].logprobs == tuple(alone[1][1][2:])

    steps = []
    engine = open_engine(tiny_llama, batch_invariant=True, max_num_batched_tokens=16, num_gpu_blocks_override=3)
    engine.listeners.append(steps.append)
    assert answers(engine, first, second) == alone
    assert any(step.preemptions for step in steps)


def test_drafts_change_no_token(tiny_llama):
    request, steps = Request("a", (7,) * 12, 16, SamplingConfig(logit_bias=((7, 100.0),)), logprobs=0), []
    engine = open_engine(tiny_llama)
    engine.listeners.append(steps.append)
    [(tokens, entries)] = answers(engine, request)
    assert tokens == [7] * 16 and any(step.drafts for step in steps)
    wanted = transformers_logprobs(tiny_llama, [7] * 27)[11:, 7]
    assert np.allclose([entry.logprob for entry in entries], wanted, atol=1e-4)


def test_rows_of_padding_write_no_kv(tiny_llama):
    executor = open_engine(tiny_llama).executor
    kv_cache = executor.runner.model.kv_cache
    for tensor in kv_cache:
        tensor.data.fill_(torch.nan)
    assert executor.runner.graphs.bucket(3) == 4
    executor.sample(executor.submit(plan_of([5, 6, 7], 0, [9])), greedy_draws(3)).result()
    for tensor in kv_cache:
        written = tensor.data.isfinite().any(4).any(2).any(1).nonzero()
        assert written.tolist() == [[9, 0], [9, 1], [9, 2]]


def test_running_out_of_memory_fails_one_step_and_is_counted(tiny_llama, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    engine, steps = open_engine(tiny_llama), []
    engine.listeners.append(steps.append)
    request = Request("a", PROMPT[:2], 1)
    with monkeypatch.context() as patch:
        patch.setattr(rowwise, "gather_rows", full)
        assert "--gpu-memory-utilization" in engine.run([request])["a"][-1].finish.error
    assert sum(step.out_of_memory_steps for step in steps) == 1
    [(tokens, _)] = answers(engine, request)
    assert tokens == [transformers_logprobs(tiny_llama, request.prompt_ids)[-1].argmax()]


@pytest.mark.parametrize(("model", "kv_cache_dtype"), [("llama", "int8"), ("lfm2", "auto")])
def test_a_prefix_comes_back_from_host_memory_and_from_disk(model, kv_cache_dtype, tmp_path):
    family, config = RECENT_MODELS.get(model, (model, {}))
    folder, request = write_model(tmp_path / "model", family, **config), Request("a", PROMPT, 1, logprobs=2)
    settings = {"kv_cache_dir": tmp_path, "kv_cache_dtype": kv_cache_dtype, "batch_invariant": True}
    engine = open_engine(folder, kv_offloading_size=0.01, **settings)
    [cold] = engine.run([request])["a"]
    engine._offloader._store.writer.submit(int).result()
    assert engine.reset_prefix_cache()
    for tensor in (
        *(each.data for each in engine.executor.runner.model.kv_cache),
        *engine.executor.runner.model.states,
    ):
        tensor.zero_()
    [from_host] = engine.run([request])["a"]
    assert [bool(tier.read_bytes) for tier in engine._offloader.stats.tiers] == [True, False]
    engine.close()
    [from_disk] = open_engine(folder, **settings).run([request])["a"]
    assert cold.cached_tokens == 0 and from_host == from_disk == cold._replace(cached_tokens=32)
