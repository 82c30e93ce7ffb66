"""A plan is compared with what the engine then does."""

import json
import random
import shutil
import subprocess
import sys

import pytest

from octavo.bench.files import write_result
from octavo.bench.plan import Hardware, plan_memory, read_model_spec
from octavo.bench.replica_plan import plan_replicas
from octavo.bench.settings import Targets
from octavo.bench.sweep import Stage, Sweep
from octavo.cli import main
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.distributed import open_executor
from octavo.loader import open_checkpoint
from tests.loader.editing import edit_config
from tests.loader.quantizers import LAYOUTS, quantize
from tests.support.heads import MTP
from tests.support.tiny import RECENT_MODELS, VOCABULARY, copy_as_snapshot, write_model

MEMORY = 320 << 20  # so little that every byte of the model takes from the pool


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def planned(model, **flags):
    settings = EngineSettings(model=model, device="cpu", threads=1, **flags)
    return plan_memory(read_model_spec(settings), settings, Hardware())


def loaded(model, **flags):
    settings = EngineSettings(model=model, device="cpu", threads=1, **flags)
    return open_executor(open_checkpoint(settings), settings)


def plan(capsys, *words):
    status = main(["plan", *map(str, words)])
    return status, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"dtype": "float32", "max_num_batched_tokens": 100},
        {"quantization": "int4", "kv_cache_dtype": "fp8", "block_size": 32},
        {"enable_chunked_prefill": False, "max_model_len": 1000},
        {"runner": "pooling"},
    ],
)
@pytest.mark.parametrize("memory", [MEMORY, 64 << 30])
def test_the_plan_is_what_the_loader_decides(tiny_llama, monkeypatch, flags, memory):
    monkeypatch.setattr("octavo.core.platform.usable_memory", lambda: memory)
    memory_plan, executor = planned(tiny_llama, **flags), loaded(tiny_llama, **flags)
    assert (memory_plan.capacity, memory_plan.requirements.precision) == (executor.capacity, executor.device.precision)


def test_only_an_embedding_that_is_copied_takes_from_the_kv_cache(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("octavo.core.platform.usable_memory", lambda: MEMORY)
    snapshot = str(copy_as_snapshot(tiny_llama, tmp_path))
    mapped, copied = planned(snapshot), planned(tiny_llama)
    assert copied.requirements.weights - mapped.requirements.weights == VOCABULARY * 128 * 2  # in bfloat16
    assert mapped.capacity == loaded(snapshot).capacity != copied.capacity
    assert planned(snapshot, load_format="dummy").capacity == loaded(snapshot, load_format="dummy").capacity


@pytest.mark.parametrize("name", ["qwen3.5", "deepseek-v3"])
def test_the_plan_counts_an_mtp_head_if_the_loader_uses_it(tmp_path, monkeypatch, caplog, name):
    folder = MTP(tmp_path, name).folder
    key = "mtp_num_hidden_layers" if name == "qwen3.5" else "num_nextn_predict_layers"
    edit_config(folder, **{key: 1}, max_position_embeddings=32768)
    monkeypatch.setattr("octavo.core.platform.usable_memory", lambda: MEMORY)
    roomy = planned(folder)
    assert roomy.head and roomy.capacity == loaded(folder).capacity
    assert not planned(folder, speculative_config={"method": "suffix"}).head

    half_the_context = {"kv_cache_memory_bytes": 1024 * roomy.requirements.block_bytes}
    tight = planned(folder, **half_the_context)
    assert not tight.head and tight.capacity == loaded(folder, **half_the_context).capacity
    assert caplog.text.count("The MTP head is left out. With it: it leaves room for a context of only") == 2

    caplog.clear()
    for attempt in (planned, loaded):
        with pytest.raises(StartupError, match="names a checkpoint's format"):
            attempt(folder, quantization="awq")
    assert "MTP head" not in caplog.text  # it was not at fault


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_quantized_checkpoint_is_planned_from_its_config(folder, monkeypatch, layout):
    monkeypatch.setattr("octavo.core.platform.usable_memory", lambda: MEMORY)
    quantize(folder, layout)
    real = loaded(folder).capacity
    (folder / "model.safetensors").unlink()
    memory_plan = planned(folder)
    assert (
        abs(memory_plan.capacity.blocks - real.blocks) * memory_plan.requirements.block_bytes
        < 0.05 * memory_plan.requirements.weights
    )


@pytest.mark.parametrize("window", [None, 48])
def test_as_many_sequences_as_fit_run_without_preemption_and_more_do_not(folder, window):
    from octavo import LLM, SamplingParams

    if window:
        edit_config(folder, model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=window)
    flags = {"num_gpu_blocks_override": 83, "max_model_len": 160, "speculation": False}
    fit = planned(folder, **flags).max_sequences(160)

    def preemptions(count):
        llm = LLM(str(folder), device="cpu", threads=1, disable_log_stats=False, **flags)
        prompts = [{"prompt_token_ids": [10 + index] * 4} for index in range(count)]
        llm.generate(prompts, SamplingParams(max_tokens=156, ignore_eos=True), use_tqdm=False)
        return next(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions")

    assert fit == (19 if window else 8)
    assert preemptions(fit) == 0
    assert preemptions(int(fit * 1.15) + bool(window)) > 0


def recent_model(folder, name):
    family, config = RECENT_MODELS[name]
    return str(write_model(folder, family, **config))


def test_recurrent_states_take_memory_and_limit_the_sequences(tmp_path, capsys):
    model = recent_model(tmp_path, "qwen3.5")
    state_bytes = 2 * 4 * (4 * 24 * 32 + 3 * (2 * 2 * 24 + 4 * 32))  # two layers, each with S and three inputs
    memory_plan = planned(model, kv_cache_memory_bytes=80 * state_bytes)
    assert memory_plan.capacity == loaded(model, kv_cache_memory_bytes=80 * state_bytes).capacity
    assert memory_plan.requirements.state_bytes == state_bytes
    assert memory_plan.max_sequences(16) == memory_plan.capacity.sequences == 30
    _, text = plan(
        capsys, model, "--device", "cpu", "--kv-cache-memory-bytes", 80 * state_bytes, "--sequence-tokens", 16
    )
    assert "40 for the recurrent layers, at 30.0 kB each" in text and "30  (limited by the states)" in text


def test_a_long_prompt_needs_only_its_window_and_one_step(folder):
    edit_config(folder, model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=48)
    memory_plan = planned(folder, num_gpu_blocks_override=20, max_num_batched_tokens=64)
    assert memory_plan.max_sequences(2000) == 4  # 4 blocks each, and 4 more for the last one's step


@pytest.mark.parametrize(
    ("name", "flags"),
    [("qwen3.5", {}), ("gemma4-per-layer", {"dtype": "float32"}), ("deepseek-v3", {"kv_cache_dtype": "fp8"})],
)
def test_the_gpu_plan_has_the_cuda_backends_sizes(tmp_path, name, flags):
    from tests.cuda.ahead_of_time import card, launches, load

    settings = EngineSettings(model=recent_model(tmp_path, name), device="cuda", kv_cache_memory_bytes=1 << 20, **flags)
    memory_plan = plan_memory(spec := read_model_spec(settings), settings, Hardware("L4"))
    with launches(89):
        executor = load(card(89, memory_plan.memory), spec.program, settings, spec.config.context)
    cache = *executor.runner.model.kv_cache, *executor.runner.model.states
    assert memory_plan.requirements.cache_bytes(memory_plan.capacity) == sum(tensor.nbytes for tensor in cache)
    assert memory_plan.capacity.rows == executor.capacity.rows
    assert memory_plan.requirements.precision == executor.device.precision


_GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 36,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
}


def test_gpt_oss_120b_fits_an_h100_and_planning_it_needs_no_torch(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(_GPT_OSS_120B | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    script = "import sys; sys.modules.update(torch=None, triton=None); from octavo.cli import main; sys.exit(main())"
    run = subprocess.run(
        [sys.executable, "-c", script, "plan", tmp_path, "--gpu", "H100"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "116,829 million parameters (5,712 million active)" in run.stdout
    assert "65.2 GB" in run.stdout and "131,072" in run.stdout  # as large as its checkpoint, and with its whole context


_FLOAT4 = {"weights": {"type": "float", "num_bits": 4, "group_size": 16}, "format": "nvfp4-pack-quantized"}


@pytest.mark.parametrize(
    "declared",
    [
        {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "ignore": ["model.language_model.layers.*.self_attn*", "gate"],
        },
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"a": _FLOAT4},
            "ignore": ["re:.*self_attn.*", "re:.*gate$"],
        },
    ],
)
def test_nvfp4_is_planned_without_the_modules_that_its_config_excludes(folder, declared):
    edit_config(folder, quantization_config=declared)
    spec = read_model_spec(EngineSettings(model=folder))
    formats = {name: each.describe() for name in spec.program.shapes if (each := spec.weights.quant_format(name))}
    assert formats == {name: "NVFP4" for name in spec.program.shapes if ".mlp." in name}


def test_a_config_is_enough_even_for_a_model_larger_than_this_machine(tmp_path, capsys):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = {"model_type": "llama", "num_hidden_layers": 80, "vocab_size": 128256, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps(config | shape))
    status, text = plan(capsys, tmp_path, "--device", "cpu", "--device-memory", "128G", "--sequence-tokens", "4k", 9000)
    assert status == 0
    assert "70,554 million parameters" in text and "estimate" in text
    assert "the context is 8,192" in text

    status, text = plan(capsys, tmp_path, "--gpu", "h100")
    assert status == 1 and "not fit" in text and "141.11 GB" in text  # two bytes for each parameter
    status, text = plan(capsys, tmp_path, "--gpu", "h100", "-tp", 4)
    assert status == 0 and "35.3 GB" in text and "estimate" in text
    assert "81.9 kB" in text  # 80 layers, keys and values, 2 of the 8 heads, 128 numbers of two bytes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu T1000", "--device-memory"),
        ("--gpu H100 --device cpu", "--device cpu"),
        ("--sequence-tokens 0", "at least 1"),
        ("--sequence-tokens many", "whole number"),
        ("--max-model-len 9999", "at most 2048"),
        ("--quantization awq", "is not quantized"),
        ("--tensor-parallel-size 3", "can be 1, 2"),
        ("--hourly-cost 2", "--request-rate"),
    ],
)
def test_bad_flags_are_explained(tiny_llama, capsys, flags, message):
    status, text = plan(capsys, tiny_llama, *flags.split())
    assert status and message in text


def write_sweep(path, rates, **fields):
    """The first token takes half a second for each request a second."""
    sizes = {"completed": 200, "failed": 0, "duration": 50, "mean_input_tokens": 300, "mean_output_tokens": 100}
    stages = [
        Stage(
            request_rate=rate,
            request_throughput=rate,
            output_throughput=100 * rate,
            ttft_ms=500 * rate,
            itl_ms=20,
            e2el_ms=3000,
            **sizes,
        )
        for rate in rates
    ]
    write_result(path, Sweep(**{"model": "m", "targets": Targets(), "stages": stages} | fields).to_json())
    return path


def rows_of(text):
    return [line.split() for line in text.splitlines() if line.startswith("  ")]


def test_replicas_and_cost_come_from_the_highest_rate_within_the_targets(tmp_path, capsys):
    words = "--sweep", write_sweep(tmp_path / "sweep.json", [1, 3, 2]), "--request-rate", 10, "--hourly-cost", 0.6
    status, text = plan(capsys, *words)
    assert status == 0
    assert rows_of(text) == [
        ["6", "83%", "1.67", "3.60", "1.00", "0.250"],
        ["8", "62%", "1.25", "4.80", "1.33", "0.333"],
    ]
    assert [row[0] for row in rows_of(plan(capsys, *words, "--swept-replicas", 2)[1])] == ["12", "15"]


def test_a_sweep_that_missed_its_targets_says_so(tmp_path, capsys):
    status, text = plan(capsys, "--sweep", write_sweep(tmp_path / "none.json", [3]), "--request-rate", 1)
    assert status == 1 and "no rate" in text
    eased = write_sweep(tmp_path / "eased.json", [3], suggested_targets=Targets(ttft_ms=2000), model="m\x1b[2J")
    status, text = plan(capsys, "--sweep", eased, "--request-rate", 1)
    assert status == 0 and "relaxed" in text and "\x1b" not in text
    assert "MODEL" in plan(capsys, "--sweep", eased, "--request-rate", 1, "--gpu", "H100")[1]


def test_a_plan_has_the_fewest_replicas_under_its_utilization():
    draw = random.Random(0)
    for rate, each in [(8.5, 1), (0.7, 0.1), *((10 ** draw.uniform(-3, 5), draw.uniform(0.1, 50)) for _ in range(300))]:
        plans = plan_replicas(rate, each)
        for each_plan, most in ((plans[0], 0.85), (plans[-1], 0.7)):
            assert each_plan.utilization <= most + 1e-9
            assert (each_plan.replicas - 1) * each * most < rate * (1 - 1e-12)
