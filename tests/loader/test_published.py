"""Recent models in the forms in which they are published: multimodal, with MTP layers, and quantized."""

import json
import shutil
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.distributed import open_executor
from octavo.loader import views
from octavo.models import build_program
from tests.loader import quantizers
from tests.loader.editing import edit_config, opened, tensors_of
from tests.loader.quantizers import FP4_LAYOUTS, LAYOUTS, quantize_as_stored, save_stored, stored_tensors
from tests.support import VOCABULARY, open_reference, score, write_model
from tests.support.tiny import RECENT_MODELS, randomize

TOKENS = np.random.default_rng(7).integers(3, 500, size=45).tolist()
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 2048}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
GEMMA_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
UNIFIED = {
    key: value for key, value in RECENT_MODELS["gemma4-moe"][1].items() if "moe" not in key and "expert" not in key
}
MULTIMODAL = {
    "qwen3_5": (RECENT_MODELS["qwen3.5"][1], {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe": (RECENT_MODELS["qwen3.5-moe"][1], {"vision_config": QWEN_TOWER}),
    "gemma4": (RECENT_MODELS["gemma4-per-layer"][1], {"vision_config": GEMMA_TOWER, "audio_config": TOWER}),
    "gemma4_unified": (UNIFIED, {"vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 8}}),
    "mistral3": (RECENT_MODELS["ministral3"][1] | {"model_type": "ministral3"}, {"vision_config": TOWER}),
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Gives a new copy of one of the recent models."""
    written = {}

    def copy(name):
        if name not in written:
            family, config = RECENT_MODELS[name]
            written[name] = write_model(tmp_path_factory.mktemp("model"), family, **config)
        return shutil.copytree(written[name], tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)

    return copy


def logprobs(folder, **settings):
    return score(open_reference(EngineSettings(model=folder, max_model_len=64, **settings)), TOKENS, VOCABULARY)


def cpu_logprobs(folder):
    settings = EngineSettings(model=folder, device="cpu", dtype="float32", max_model_len=64, threads=1)
    with closing(open_executor(opened(folder), settings)) as executor:
        return score(executor, TOKENS, VOCABULARY)


def median_error(got, expected):
    """Rounded activations can send a token to another expert, which changes it a lot."""
    return np.median(np.abs(got - expected))


def logprobs_of(network):
    with torch.no_grad():
        return network.eval()(torch.tensor([TOKENS])).logits[0].log_softmax(-1).numpy()


def multimodal(model_type):
    text, towers = MULTIMODAL[model_type]
    config = AutoConfig.for_model(model_type, text_config=TEXT | text, **json.loads(json.dumps(towers)))
    return randomize(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_the_language_model_of_a_multimodal_checkpoint_matches_transformers(tmp_path, model_type, caplog):
    network = multimodal(model_type)
    for original in (True, False):
        network.save_pretrained(folder := tmp_path / str(original), save_original_format=original)
        with caplog.at_level("INFO", "octavo"):
            np.testing.assert_allclose(logprobs(folder), logprobs_of(network), atol=1e-3)
    assert "is served without images" in caplog.text


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("qwen3.5-moe", "mtp.layers.0"), ("nemotron-h", "mtp.layers.1"), ("glm4.5", "model.layers.2")],
)
def test_multi_token_prediction_layers_are_skipped(tiny, name, prefix):
    expected = opened(folder := tiny(name)).shapes
    extra = {f"{prefix}.{module}.weight": np.ones((128, 128), np.float32) for module in ("eh_proj", "self_attn.q_proj")}
    save_stored(folder, stored_tensors(folder) | extra)
    quantize_as_stored(folder, {"eh_proj": quantizers.fp8}, {"quant_method": "fp8"})
    assert opened(folder).shapes == expected


def test_older_spellings_give_the_same_config(tiny):
    expected = opened(folder := tiny("gemma4-moe")).config
    older = {"global_head_dim": 128, "num_global_key_value_heads": 1, "expert_intermediate_size": 64}
    edit_config(folder, "per_layer_config", "moe_intermediate_size", **older)
    assert opened(folder).config == expected

    expected = opened(folder := tiny("qwen3-next")).config
    edit_config(folder, "layer_types", "rope_parameters", "partial_rotary_factor", full_attention_interval=2)
    assert opened(folder).config == expected

    expected = opened(folder := tiny("nemotron-h")).config
    edit_config(folder, "layers_block_type", hybrid_override_pattern="ME*-M")
    assert opened(folder).config == expected


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_gpt_oss_in_mxfp4_matches_transformers(tiny):
    quantizers.quantize_gpt_oss(folder := tiny("gpt-oss"))
    options = {"quantization_config": Mxfp4Config(dequantize=True), "attn_implementation": "eager"}
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).float()
    np.testing.assert_allclose(logprobs(folder), logprobs_of(network), atol=1e-3)
    assert median_error(cpu_logprobs(folder), logprobs_of(network)) < 0.05
    weights, name = opened(folder).weights, "model.layers.1.mlp.experts.4.up_proj.weight"
    assert weights.quant_format(name).describe() == "MXFP4"
    assert np.array_equal(
        weights.read_quantized(name, slice(3, 9)).to_float32(), weights.read(name, (128, 128)).data[3:9]
    )


def test_fp4_is_packed_as_compressed_tensors_unpacks_it():
    from compressed_tensors.compressors import unpack_fp4_from_uint8

    weight = np.random.default_rng(0).normal(0, 2, (4, 32)).astype(np.float32)
    codes, meant = quantizers.e2m1(weight, np.ones((4, 1), np.float32))
    assert np.array_equal(unpack_fp4_from_uint8(torch.tensor(codes), 4, 32).float().numpy(), meant)


def per_tensor_fp8(weight):
    """As Ministral 3 has it."""
    parts, meant = quantizers.fp8(weight, "weight_scale_inv")
    return parts | {"activation_scale": np.ones((), np.float32)}, meant


def stacked_fp8(weights):
    """As Transformers saves experts. Each has other scales."""
    parts, meant = zip(*(quantizers.fp8(weight, blocks=True) for weight in weights), strict=True)
    scales = np.stack([each["weight_scale"] for each in parts])
    return {"": torch.stack([each["weight"] for each in parts]), "_scale_inv": scales}, np.stack(meant)


def stacked_int8(weights):
    parts, meant = zip(*map(quantizers.w8a8, weights), strict=True)
    return {part: np.stack([each[part] for each in parts]) for part in parts[0]}, np.stack(meant)


PROJECTIONS = r"(_proj(_qkv|_z|_qkvz|_with_mqa)?|lm_head)\.weight"
BLOCKS, MIXED = LAYOUTS["fp8-blocks"], {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}


@pytest.mark.parametrize(
    ("name", "rewrites", "config", "formats"),
    [
        ("qwen3.5-moe", {"down_proj": None, PROJECTIONS: BLOCKS[0]}, BLOCKS[1], {"FP8"}),
        (
            "qwen3.5-moe",
            {r"attn\.\w*" + PROJECTIONS: quantizers.fp8, PROJECTIONS: FP4_LAYOUTS["nvfp4-modelopt"][0]},
            MIXED,
            {"FP8", "NVFP4"},
        ),
        ("qwen3-next", {"out_proj": None, PROJECTIONS: quantizers.awq}, LAYOUTS["awq"][1], {"4-bit"}),
        ("deepseek-v3-full-rank", {"down_proj": None, PROJECTIONS: BLOCKS[0]}, BLOCKS[1], {"FP8"}),
        ("deepseek-v3", {PROJECTIONS: quantizers.gptq}, LAYOUTS["gptq-act-order"][1], {"4-bit"}),
        ("gemma4-per-layer", {PROJECTIONS + "|embed_tokens_per": quantizers.nvfp4}, FP4_LAYOUTS["nvfp4"][1], {"NVFP4"}),
        ("gemma4-per-layer", {"embed_tokens_per": quantizers.w4a16}, LAYOUTS["w4a16"][1], set()),
        ("gemma4-moe", {"gate_up_proj$": stacked_fp8}, BLOCKS[1], {"FP8"}),
        ("granite4-moe", {r"moe\.\w+_linear": stacked_int8}, LAYOUTS["w8a8"][1], {"8-bit"}),
        ("nemotron-h", {PROJECTIONS: quantizers.mxfp4}, FP4_LAYOUTS["mxfp4"][1], {"MXFP4"}),
        ("ministral3", {PROJECTIONS: per_tensor_fp8}, {"quant_method": "fp8"}, {"FP8"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_view_of_a_quantized_checkpoint_decodes_exactly_and_runs(
    tiny, monkeypatch, name, rewrites, config, formats
):
    monkeypatch.setattr(views, "_CHUNK_VALUES", 50_000)
    save_stored(plain := tiny(name), quantize_as_stored(folder := tiny(name), rewrites, config))
    checkpoint, found = opened(folder), set()
    checkpoint.require(build_program(checkpoint.config).shapes)
    for weight, expected in tensors_of(plain).items():
        np.testing.assert_allclose(checkpoint.weights.read(weight, expected.shape).to_float32(), expected, rtol=1e-6)
        if quant_format := checkpoint.weights.quant_format(weight):
            some = checkpoint.weights.read_quantized(weight, slice(1, 7))
            assert some.codes.flags.c_contiguous and some.words.flags.c_contiguous
            np.testing.assert_allclose(some.to_float32(), expected[1:7], rtol=1e-6)
            found.add(quant_format.describe())
    assert found == formats
    tolerance = 0.15 if formats & {"MXFP4", "NVFP4"} else 0.002  # FP4 is multiplied with 8-bit activations
    assert median_error(cpu_logprobs(folder), logprobs(plain)) < tolerance


@pytest.mark.parametrize(
    "change",
    [
        {"weight_scale_2": None},
        {"weight_scale_2": np.ones(2, np.float32)},
        {"weight_scale": np.ones((128, 16), np.float32)},
    ],
)
def test_nvfp4_parts_that_do_not_fit_are_refused(folder, change):
    def rewrite(weight):
        parts, meant = quantizers.nvfp4(weight, modelopt=True)
        return {part: data for part, data in (parts | change).items() if data is not None}, meant

    quantize_as_stored(folder, {"down_proj": rewrite}, MIXED)
    with pytest.raises(StartupError, match=r"down_proj .* not in the layout of modelopt"):
        opened(folder)


@pytest.mark.parametrize("quantized", [False, True])
def test_reading_an_expert_does_not_copy_the_others(tmp_path, quantized):
    write_model(tmp_path, "gpt_oss", num_local_experts=64, num_hidden_layers=1, intermediate_size=128)
    if quantized:
        quantizers.quantize_gpt_oss(tmp_path)
    weights = opened(tmp_path).weights
    tracemalloc.start()
    try:
        weights.read("model.layers.0.mlp.experts.9.gate_proj.weight", (128, 128))
        assert tracemalloc.get_traced_memory()[1] < 32 * 128 * 128  # the whole stack has 128 such matrices
    finally:
        tracemalloc.stop()


def test_dummy_weights_follow_an_mxfp4_config_and_spread_tokens_over_the_experts(tiny):
    edit_config(
        folder := tiny("gpt-oss"), "layer_types", num_hidden_layers=12, quantization_config={"quant_method": "mxfp4"}
    )
    weights, name = opened(folder, load_format="dummy").weights, "model.layers.0.mlp.experts.{}.down_proj.weight"
    first, second = (weights.read_quantized(name.format(expert)).to_float32() for expert in (0, 1))
    assert 0.5 < first.std() * 128**0.5 < 2 and abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05
    assert not weights.quant_format("model.layers.0.self_attn.q_proj.weight")

    executor, chosen = open_reference(EngineSettings(model=folder, load_format="dummy", max_model_len=64)), []
    route = executor._route
    executor._route = lambda op, logits: (chosen.append(logits.argmax()), route(op, logits))[1]
    score(executor, TOKENS, VOCABULARY)
    assert np.bincount(chosen[-len(TOKENS) :]).max() < 0.4 * len(TOKENS)


@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        ({"architectures": ["DeepseekV4ForCausalLM"]}, "one is DeepseekV3ForCausalLM$"),
        ({"architectures": ["Qwen3OmniMoeForConditionalGeneration"]}, "ones are .*Qwen3MoeForCausalLM"),
        ({"architectures": ["MiniMaxM2ForCausalLM"], "num_local_experts": 8}, "ones are .*GptOssForCausalLM"),
        (
            {"architectures": ["Mistral3ForConditionalGeneration"], "text_config": {"model_type": "mistral4"}},
            "ones are",
        ),
    ],
)
def test_an_unsupported_model_is_told_the_nearest_ones(tmp_path, config, nearest):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=f"is not supported; the nearest supported {nearest}") as raised:
        opened(tmp_path)
    assert len(str(raised.value).partition(": ")[2]) < 200
