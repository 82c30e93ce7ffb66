"""Files come from the `gguf` package's writer, and its dequantizer says what their blocks stand for."""

import json

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer

from octavo import LLM, SamplingParams
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.loader.checkpoint import tokenizer_folder
from octavo.loader.gguf_blocks import BLOCK_TYPES
from octavo.loader.speculation import is_downloaded, open_checkpoint
from tests.loader.editing import opened, save_tensors, tensors_of
from tests.support import CHAT_TEMPLATE, VOCABULARY, transformers_logprobs, write_model

Type = gguf.GGMLQuantizationType
# Where a block has its float16 factors, and their values.
HALVES = {"Q2_K": (80, [5e-3, 7e-3]), "Q3_K": (108, [1e-3]), "Q4_K": (0, [2e-4, 1.5e-3]), "Q5_K": (0, [1e-4, 1.5e-3])}
HALVES |= {"Q6_K": (208, [5e-5]), "IQ4_NL": (0, [1e-3]), "IQ4_XS": (0, [5e-5])}


def stored_as(tensor, kind):
    """The package writes no K-quants or IQ4, so those are random blocks, scaled to give weights of a usual size."""
    if kind.name not in HALVES:
        return gguf.quantize(tensor, kind)
    (values, size), (at, halves) = gguf.GGML_QUANT_SIZES[kind], HALVES[kind.name]
    blocks = np.random.default_rng(tensor.size).integers(256, size=(tensor.size // values, size), dtype=np.uint8)
    blocks[:, at : at + 2 * len(halves)] = np.array(halves, np.float16).view(np.uint8)
    return blocks.reshape(len(tensor), -1)


def write_gguf(folder, path, types, edit=lambda writer: None):
    """`types` gives the type of each tensor whose name holds the key. Returns the tensors that the file stands for."""
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(64)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t.startswith("<|") else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges([" ".join(merge) for merge in tokenizer["model"]["merges"]])
    writer.add_eos_token_id(2)
    writer.add_chat_template(CHAT_TEMPLATE)
    names, meant = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config["model_type"].upper()], 2), {}
    for name, tensor in tensors_of(folder).items():
        kind = Type[next(kind for key, kind in types.items() if key in name) if tensor.ndim == 2 else "F32"]
        data = stored_as(tensor, kind)
        meant[name] = gguf.dequantize(data, kind)
        if config["model_type"] == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, 32, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), data, raw_dtype=kind)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("wide"), hidden_size=256, num_attention_heads=4, num_key_value_heads=2)


@pytest.mark.parametrize("kind", ["F16", "BF16", *BLOCK_TYPES])
def test_each_type_decodes_as_the_package_does(wide_llama, tmp_path, kind):
    meant = write_gguf(wide_llama, path := tmp_path / "model.gguf", {"": kind})
    got = tensors_of(path)
    assert got.keys() == meant.keys()
    tolerance = 6e-3 if kind == "Q2_K" else 3e-3 * kind.endswith(("_K", "_1", "_XS"))  # for the rounded parameters
    for name, tensor in meant.items():
        np.testing.assert_allclose(got[name], tensor, atol=tolerance * np.abs(tensor).max())


@pytest.mark.parametrize("kind", ["Q4_1", "Q5_1"])
def test_groups_that_do_not_straddle_zero_decode_too(folder, tmp_path, kind):
    tensors, name = tensors_of(folder), "lm_head.weight"
    offsets, spreads = np.array([[1, -1, 1, -1, 1, -1, 0], [1, 1, 0.01, 0.01, 0, 0, 0]], np.float32)[..., None]
    tensors[name][:7] = offsets + spreads * tensors[name][:7]
    save_tensors(folder, tensors)
    meant = write_gguf(folder, path := tmp_path / "model.gguf", {"": kind})
    np.testing.assert_allclose(tensors_of(path)[name][:7], meant[name][:7], atol=3e-3)


@pytest.mark.parametrize("key", ["scaling.factor", "scale_linear"])
def test_a_rope_factor_without_a_type_is_linear(tiny_llama, tmp_path, key):
    path = tmp_path / "model.gguf"
    write_gguf(tiny_llama, path, {"": "F16"}, lambda writer: writer.add_float32(f"llama.rope.{key}", 4))
    rope = opened(path).config.layers[0].rope
    assert (rope.rope_type, rope.factor) == ("linear", 4)


def test_a_template_for_tools_is_kept(tiny_llama, tmp_path):
    named = [{"name": "default", "template": CHAT_TEMPLATE}, {"name": "tool_use", "template": "tools"}]
    write_gguf(tiny_llama, path := tmp_path / "model.gguf", {"": "F16"}, lambda writer: writer.add_chat_template(named))
    checkpoint = opened(path)
    assert json.loads((checkpoint.folder / "tokenizer_config.json").read_text())["chat_template"] == named


@pytest.mark.parametrize(
    ("family", "types"),
    [
        ("llama", {"v_proj": "Q6_K", "down": "Q5_K", "embed": "Q6_K", "o_proj": "Q5_0", "": "Q4_K"}),
        ("qwen2", {"embed": "Q8_0", "down": "Q4_1", "o_proj": "Q5_1", "": "Q4_0"}),
        ("qwen3", {"mlp": "Q8_0", "": "F16"}),
    ],
)
def test_a_file_chats_as_transformers_would_on_its_weights(tmp_path, family, types):
    folder = write_model(tmp_path / "model", family, hidden_size=256, num_attention_heads=4)
    save_tensors(folder, write_gguf(folder, path := tmp_path / "Model.GGUF", types))
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [result] = LLM(path, dtype="float32", device="cpu").chat([{"role": "user", "content": "Naming é 1234"}], params)
    ids = result.prompt_token_ids
    assert ids == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(result.prompt).ids and ids[0] == 1
    got = [scores[token].logprob for token, scores in zip(ids[1:], result.prompt_logprobs[1:], strict=True)]
    np.testing.assert_allclose(got, transformers_logprobs(folder, ids)[range(len(ids) - 1), ids[1:]], atol=0.03)


def test_a_sentencepiece_vocabulary_joins_the_best_pieces_first(tiny_llama, tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -1, "▁a": -2}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]

    def edit(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(pieces))
        writer.add_token_scores([float(pieces.get(token, 0)) for token in tokens])
        writer.add_bos_token_id(1)

    write_gguf(tiny_llama, path := tmp_path / "model.gguf", {"": "Q8_0"}, edit)
    checkpoint = opened(path)
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    encoding = tokenizer.encode("abc cabé")
    assert encoding.tokens == ["<s>", "▁a", "bc", "▁", "c", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoding.ids) == "abc cabé" and checkpoint.config.vocab_size == VOCABULARY
    assert tokenizer.encode("</s>a").tokens == ["<s>", "</s>", "▁a"]
    assert tokenizer.encode(" a").tokens == ["<s>", "▁", "▁a"]  # as in SentencePiece, where an indent keeps its width
    assert tokenizer.decode(tokenizer.encode("  a").ids) == "  a"


@pytest.mark.parametrize(
    ("types", "edit", "message"),
    [
        ({"": "F16"}, lambda writer: writer.add_tensor("odd", np.ones(4, np.int8)), "has the type I8, but only"),
        ({"": "Q8_0"}, lambda writer: writer.add_pooling_type(gguf.PoolingType.LAST), "it embeds or reranks"),
        (
            {"": "Q8_0"},
            lambda writer: writer.add_string("general.architecture", "mamba"),
            "mamba is not supported in GGUF",
        ),
        ({"": "Q8_0"}, lambda writer: writer.add_tokenizer_pre("other"), "pre-tokenizer other .* --tokenizer"),
        ({"": "Q8_0"}, lambda writer: writer.add_uint16("split.count", 3), "one of 3 parts"),
        ({"": "Q8_0"}, lambda writer: writer.add_tensor("odd.weight", np.ones(4, np.float32)), "holds odd.weight"),
        ({"": "Q8_0"}, lambda writer: writer.add_uint32("tokenizer.ggml.tokens", 7), "ggml.tokens is damaged"),
        ({"": "Q8_0"}, lambda writer: writer.add_array("tokenizer.ggml.merges", [7]), "ggml.merges is damaged"),
        ({"": "F16"}, lambda writer: setattr(writer, "endianess", gguf.GGUFEndian.BIG), "big-endian"),
    ],
)
def test_what_is_not_understood_is_refused(tiny_llama, tmp_path, types, edit, message):
    write_gguf(tiny_llama, path := tmp_path / "model.gguf", types, edit)
    with pytest.raises(StartupError, match=message):
        LLM(path)


@pytest.mark.parametrize("kept", [0, 10, 3000, -50])
def test_a_cut_off_file_is_named(tiny_llama, tmp_path, kept):
    write_gguf(tiny_llama, path := tmp_path / "model.gguf", {"": "Q8_0"})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StartupError, match=r"model\.gguf: it is truncated"):
        opened(path)


def test_a_list_with_a_damaged_length_is_refused_without_being_read(tiny_llama, tmp_path):
    write_gguf(tiny_llama, path := tmp_path / "model.gguf", {"": "Q8_0"})
    before, key, after = path.read_bytes().partition(b"tokenizer.ggml.token_type")
    path.write_bytes(before + key + after[:8] + (10**12).to_bytes(8, "little") + after[16:])
    with pytest.raises(StartupError, match="a list has 1,000,000,000,000 items"):
        opened(path)


def test_a_missing_file_is_named_once_and_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert is_downloaded(EngineSettings(model="absent.gguf"))
    with pytest.raises(StartupError, match=r"^absent\.gguf is missing"):
        opened("absent.gguf")


def test_a_revision_of_the_tokenizer_does_not_hide_the_files_own(tiny_llama, tmp_path):
    write_gguf(tiny_llama, path := tmp_path / "model.gguf", {"": "Q8_0"})
    settings = EngineSettings(model=path, tokenizer_revision="main")
    checkpoint = open_checkpoint(settings)
    assert (tokenizer_folder(checkpoint, settings) / "tokenizer.json").exists()
