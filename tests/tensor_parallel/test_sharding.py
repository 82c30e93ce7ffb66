"""Several ranks give one rank's answers, for every kind of model, and each holds only its share."""

import gc
import math
import shutil
from contextlib import closing
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from octavo.backends.sharding import TPRank, shard_model
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.core.lora import LoRAAdapter, LoRAWeights
from octavo.distributed import open_executor
from octavo.distributed.tensor_parallel.messages import BatchDecoder, BatchEncoder
from octavo.loader import open_checkpoint
from octavo.models import build_program
from tests.loader.quantizers import LAYOUTS, quantize
from tests.loader.test_gguf import write_gguf
from tests.support import VOCABULARY, greedy_draws, plan_of, score, transformers_logprobs, write_model
from tests.support.encoders import write_pooling_model
from tests.support.tiny import RECENT_MODELS
from tests.tensor_parallel.threads import groups, threaded_ranks

TOKENS = np.random.default_rng(7).integers(VOCABULARY - 3, size=40).tolist()
MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 72, "mlp_only_layers": [1]}


def heads(queries, kv, size=32):
    return {"num_attention_heads": queries, "num_key_value_heads": kv, "head_dim": size}


def settings_for(folder, size=1, **settings):
    fixed = {"device": "cpu", "dtype": "float32", "threads": 1, "num_gpu_blocks_override": 32, "max_model_len": 128}
    return EngineSettings(model=folder, tensor_parallel_size=size, **fixed | settings)


def alone(settings):
    settings = replace(settings, tensor_parallel_size=1)
    return closing(open_executor(open_checkpoint(settings), settings))


def weights_of_rank(settings, rank):
    checkpoint, shard = open_checkpoint(settings), TPRank(rank, settings.tensor_parallel_size)
    return shard_model(build_program(checkpoint.config), checkpoint.weights, shard)[1]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough that two ranks' shares are whole groups of every quantized layout."""
    shape = heads(4, 2, 64) | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    return write_model(tmp_path_factory.mktemp("wide"), **shape)


@pytest.mark.parametrize(
    ("family", "config", "size"),
    [
        ("llama", heads(4, 2) | {"attention_bias": True}, 2),
        ("llama", heads(8, 2, 16) | {"intermediate_size": 200, "vocab_size": VOCABULARY - 3}, 4),
        ("qwen2", heads(6, 3), 3),
        ("phi3", heads(4, 1) | {"sliding_window": 9}, 2),
        ("gemma2", heads(2, 2, 64) | {"sliding_window": 20, "final_logit_softcapping": 2.0}, 2),
        ("gpt2", {"dtype": "float32"}, 2),
        ("mixtral", {"num_local_experts": 4}, 2),
        ("qwen3_moe", heads(4, 2) | MOE, 4),
        *(pytest.param(*model, 2, id=name) for name, model in RECENT_MODELS.items()),
        ("qwen3_next", RECENT_MODELS["qwen3-next"][1] | heads(4, 2, 64), 4),  # two ranks share each key head
        ("nemotron_h", RECENT_MODELS["nemotron-h"][1] | heads(3, 3), 3),  # its Mamba2 heads cannot be split
    ],
)
def test_ranks_match_one_rank_and_transformers_in_float32(tmp_path, family, config, size):
    settings = settings_for(write_model(tmp_path, family, **config), size)
    vocabulary = config.get("vocab_size", VOCABULARY)
    with threaded_ranks(settings) as ranks, alone(settings) as one:
        split = score(ranks, TOKENS, vocabulary)
        np.testing.assert_allclose(split, score(one, TOKENS, vocabulary), rtol=0, atol=1e-4)
        assert np.array_equal(split, score(ranks, TOKENS, vocabulary, chunk=7))
    np.testing.assert_allclose(split, transformers_logprobs(tmp_path, TOKENS), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("bert", "mean_tokens"),
        ("bert", "rerank"),
        ("qwen3", "lasttoken"),
        ("mpnet", "mean_tokens"),
        ("modernbert", "rerank"),
    ],
)
def test_ranks_give_one_ranks_vectors(tmp_path, family, mode):
    write_pooling_model(tmp_path, family, mode)
    plan = replace(plan_of(TOKENS, 0, range(3)), segment_starts=np.array([15], np.int32))
    with threaded_ranks(settings := settings_for(tmp_path, 2)) as ranks, alone(settings) as one:
        split, whole = (each.sample(each.submit(plan), greedy_draws(40)).result().vectors for each in (ranks, one))
    np.testing.assert_allclose(split, whole, rtol=0, atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_run_on_a_quantized_checkpoints_own_codes(wide, tmp_path, layout):
    quantize(folder := shutil.copytree(wide, tmp_path / "model"), layout)
    whole = open_checkpoint(settings := settings_for(folder, 2)).weights
    with threaded_ranks(settings) as ranks, alone(settings) as one:
        np.testing.assert_allclose(score(ranks, TOKENS, VOCABULARY), score(one, TOKENS, VOCABULARY), atol=5e-3)
        for own, name in product((weights_of_rank(settings, rank) for rank in range(2)), whole.shapes):
            assert bool(own.quant_format(name)) == bool(whole.quant_format(name)), name


def test_ranks_run_on_a_gguf_files_own_codes(wide, tmp_path):
    write_gguf(wide, path := tmp_path / "model.gguf", {"v_proj": "Q6_K", "down": "Q5_K", "embed": "Q8_0", "": "Q4_K"})
    with threaded_ranks(settings := settings_for(path, 2)) as ranks, alone(settings) as one:
        assert ranks.device.precision == one.device.precision
        np.testing.assert_allclose(score(ranks, TOKENS, VOCABULARY), score(one, TOKENS, VOCABULARY), atol=5e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_rows_of_codes_can_be_read_alone(wide, tmp_path, layout):
    quantize(folder := shutil.copytree(wide, tmp_path / "model"), layout)
    weights, name = open_checkpoint(settings_for(folder)).weights, "model.layers.0.mlp.up_proj.weight"
    whole = weights.read_quantized(name).to_float32()
    for first, count in np.random.default_rng(0).integers(1, 256, (8, 2)):
        rows = slice(first, first + count)
        assert np.array_equal(weights.read_quantized(name, rows).to_float32(), whole[rows])


@pytest.mark.parametrize("layout", ["awq", "fp8"])
def test_a_share_too_narrow_for_codes_is_decoded(tiny_llama, tmp_path, layout):
    folder = write_model(tmp_path, **heads(4, 2)) if layout == "awq" else shutil.copytree(tiny_llama, tmp_path / "m")
    quantize(folder, layout)
    with threaded_ranks(settings := settings_for(folder, 4 if layout == "awq" else 2)) as ranks, alone(settings) as one:
        assert weights_of_rank(settings, 1).quant_format("model.layers.0.self_attn.o_proj.weight") is None
        np.testing.assert_allclose(score(ranks, TOKENS, VOCABULARY), score(one, TOKENS, VOCABULARY), atol=5e-3)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantizing_at_load_is_as_good_as_on_one_rank_and_is_cached(wide, tmp_path, monkeypatch, quantization):
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path))
    settings = settings_for(wide, 2, dtype="auto", quantization=quantization)

    def split():
        with threaded_ranks(settings) as ranks:
            return score(ranks, TOKENS, VOCABULARY)

    first, entries = split(), sorted(tmp_path.glob("weights/*.packed"))
    assert len(entries) == 2 and np.array_equal(first, split())
    entries[0].unlink()  # the rank that still has its entry must help the other to pack
    assert np.array_equal(first, split())
    with alone(settings) as one, alone(settings_for(wide)) as exact:
        truth = score(exact, TOKENS, VOCABULARY)
        assert np.abs(first - truth).mean() < 1.25 * np.abs(score(one, TOKENS, VOCABULARY) - truth).mean()


def random_adapter(shapes, seed):
    def half(*shape):
        return np.random.default_rng([seed, *shape]).normal(0, 0.1, shape).astype(np.float32)

    return LoRAAdapter(
        "a", "", str(seed), {w.name: LoRAWeights(half(8, w.shape[1]), half(w.shape[0], 8)) for w in shapes}
    )


def test_ranks_apply_adapters(wide):
    settings = settings_for(wide, 4, enable_lora=True, max_loras=1)
    adapters = [random_adapter(build_program(open_checkpoint(settings).config).lora_targets, seed) for seed in (1, 2)]
    seen = []
    with threaded_ranks(settings) as ranks, alone(settings) as one:
        for adapter in (adapters[0], None, adapters[1], adapters[0]):
            plan = replace(plan_of(TOKENS, 0, range(3)), adapters=(adapter,) if adapter else ())
            split, whole = (each.sample(each.submit(plan), greedy_draws(40, 0)).result() for each in (ranks, one))
            np.testing.assert_allclose(split.scores.logprobs, whole.scores.logprobs, rtol=0, atol=1e-4)
            seen.append(split.tokens.tobytes())
    assert len(set(seen)) == 3


def test_an_adapter_travels_once_and_is_forgotten_when_unloaded():
    writer, reader, plain = BatchEncoder(replace), BatchDecoder(replace), plan_of(TOKENS, 0, range(3))
    adapter = LoRAAdapter("a", "", "1", {"m": LoRAWeights(np.ones((8, 500), np.float32), np.ones((30, 8), np.float32))})
    first, second = (writer.encode(replace(plain, adapters=(adapter,)))[0] for _ in range(2))
    assert len(second) < 1000 < len(first)
    assert reader.decode(first).adapters == reader.decode(second).adapters
    del adapter
    gc.collect()
    reader.decode(writer.encode(plain)[0])
    assert not reader.adapters


def test_each_rank_has_its_share_of_every_matrix(wide):
    checkpoint = open_checkpoint(settings_for(wide))
    program = build_program(checkpoint.config)
    for size in (2, 4):
        for rank in range(size):
            own = {
                weight.name: weight
                for weight in shard_model(program, checkpoint.weights, TPRank(rank, size))[0].weights
            }
            for weight in (weight for weight in program.weights if len(weight.shape) == 2):
                parts = 2 if weight.name.endswith(("k_proj.weight", "v_proj.weight")) else size  # two KV heads
                assert math.prod(own[weight.name].shape) * parts == math.prod(weight.shape)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "lfm2", "granite4-moe", "nemotron-h"])
def test_each_rank_has_half_of_a_recurrent_layer(tmp_path, name):
    family, config = RECENT_MODELS[name]
    checkpoint = open_checkpoint(settings_for(write_model(tmp_path, family, **config)))
    program = build_program(checkpoint.config)
    own = shard_model(program, checkpoint.weights, TPRank(1, 2))[0]
    assert sum(own.state_sizes) < 0.52 * sum(program.state_sizes)
    names = [name for name in own.shapes if ".in_proj" in name or ".out_proj." in name]
    assert sum(math.prod(own.shapes[name]) for name in names) < 0.55 * sum(
        math.prod(program.shapes[name]) for name in names
    )


def test_an_impossible_split_is_refused_with_the_sizes_that_work(tiny_llama):
    settings = settings_for(tiny_llama, 4, load_format="dummy", hf_overrides=heads(12, 6))
    with pytest.raises(StartupError, match=r"4 cannot split the 12 query heads and 6 KV .* are 1, 2, 3, 6, 12$"):
        open_executor(open_checkpoint(settings), settings)


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("rows", [1, 1001])
def test_every_rank_gets_the_sum_in_the_order_of_the_ranks(size, rows):
    parts = np.random.default_rng(size).standard_normal((size, rows, 80), np.float32)[:, :, :67]
    with groups(size) as on_all:
        sums = on_all(lambda group: group.all_reduce(parts[group.shard.rank]).copy())
    assert all(np.array_equal(total, sum(parts[1:], parts[0])) for total in sums)
