import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.distributed import open_executor
from octavo.loader.weights import DummyWeights
from octavo.models.family import EMBEDDING, LM_HEAD
from tests.loader.editing import consolidate, edit_config, opened, save_tensors, shard, tensors_of
from tests.support import VOCABULARY, score, tiny

pytestmark = pytest.mark.usefixtures("reference_backend")

NORM = "model.norm.weight"


def logprobs(folder, **settings):
    executor = open_executor(opened(folder, **settings), EngineSettings(model=folder, **settings))
    return score(executor, [5, 80, 300, 7], VOCABULARY)


def rewrite_header(folder, change, padding=0):
    path = folder / "model.safetensors"
    raw = path.read_bytes()
    length = int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + padding)
    path.write_bytes(len(text).to_bytes(8, "little") + text + raw[8 + length :])


@pytest.mark.parametrize(
    ("tied", "stored", "used"),
    [
        (True, "embedding alone", "embedding"),
        (True, "head alone", "embedding"),
        (True, "equal", "embedding"),
        (True, "different", "head"),
        (False, "equal", "embedding"),
        (False, "different", "head"),
    ],
)
def test_the_output_head_is_the_stored_one_or_else_the_embedding(folder, caplog, tied, stored, used):
    tensors = tensors_of(folder)
    embedding, head = tensors.pop(EMBEDDING), tensors.pop(LM_HEAD)
    save_tensors(folder, tensors | {EMBEDDING: embedding, LM_HEAD: head if used == "head" else embedding})
    expected = logprobs(folder)
    matrices = {
        "embedding alone": {EMBEDDING: embedding},
        "head alone": {LM_HEAD: embedding},
        "equal": {EMBEDDING: embedding, LM_HEAD: embedding},
        "different": {EMBEDDING: embedding, LM_HEAD: head},
    }
    save_tensors(folder, tensors | matrices[stored])
    edit_config(folder, tie_word_embeddings=tied)
    np.testing.assert_array_equal(logprobs(folder), expected)
    assert ("differ" in caplog.text) == (tied and stored == "different")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(LM_HEAD), "lacks lm_head.weight.*tie_word_embeddings"),
        (lambda tensors: tensors.pop(NORM), "lacks model.norm.weight"),
        (lambda tensors: tensors.clear(), "lacks model.embed_tokens.weight, .* and 18 more"),
        (lambda tensors: tensors.update(stray=np.ones(3, np.float32)), "holds stray"),
        (lambda tensors: tensors.update({NORM: np.ones(3, np.float32)}), r"model.norm.weight.*\[3\].*\[128\]"),
        (lambda tensors: tensors.update({NORM: np.ones(128, np.int8)}), "type I8.*unquantized"),
    ],
)
def test_every_tensor_is_accounted_for(folder, change, message):
    tensors = tensors_of(folder)
    change(tensors)
    save_tensors(folder, tensors)
    with pytest.raises(StartupError, match=message):
        logprobs(folder)


def test_stored_rope_tables_are_passed_over(folder):
    expected = logprobs(folder)
    save_tensors(folder, tensors_of(folder) | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32)})
    np.testing.assert_array_equal(logprobs(folder), expected)


def test_an_index_decides_which_files_are_read(folder):
    expected = logprobs(folder)
    shard(folder)
    save_file({"tok_embeddings.weight": np.ones(3, np.float32)}, folder / "consolidated.safetensors")
    np.testing.assert_array_equal(logprobs(folder), expected)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(StartupError, match=r"model-00002-of-00002\.safetensors is missing"):
        opened(folder)


@pytest.mark.parametrize("files", [["consolidated"], ["consolidated-00001-of-00002", "consolidated-00002-of-00002"]])
def test_mistrals_own_format_is_read_when_the_usual_files_are_absent(folder, files):
    edit_config(folder, architectures=["MistralForCausalLM"])
    expected = logprobs(folder)
    consolidate(folder, [f"{name}.safetensors" for name in files])
    shard(folder)
    index = folder / "model.safetensors.index.json"
    content = index.read_text()
    index.unlink()
    np.testing.assert_array_equal(logprobs(folder), expected)  # the two copies are not mixed
    for path in folder.glob("model-*"):
        path.unlink()
    np.testing.assert_array_equal(logprobs(folder), expected)
    index.write_text(content)
    np.testing.assert_array_equal(logprobs(folder), expected)


def test_an_index_cannot_point_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: "../model.safetensors"}}))
    with pytest.raises(StartupError, match="files beside it"):
        opened(folder)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_cut_off_file_is_refused(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StartupError, match=r"model\.safetensors is truncated.*download it again"):
        opened(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "not a safetensors file"),
        (b"\x02\0\0\0\0\0\0\0[]", "header .* is damaged"),
    ],
)
def test_something_else_in_place_of_the_weights_is_recognized(folder, content, message):
    (folder / "model.safetensors").write_bytes(content)
    with pytest.raises(StartupError, match=message):
        opened(folder)


@pytest.mark.parametrize(
    "entry", [{"shape": [129]}, {"shape": [-128, -1]}, {"data_offsets": [0, 256]}, {"data_offsets": [-256, 0]}]
)
def test_a_header_that_contradicts_itself_is_refused(folder, entry):
    rewrite_header(folder, lambda header: header[NORM].update(entry))
    with pytest.raises(StartupError, match="is damaged"):
        opened(folder)


def test_tensors_at_odd_offsets_come_out_aligned(folder):
    expected = logprobs(folder)
    rewrite_header(folder, lambda header: None, padding=1)
    assert opened(folder).weights.read(NORM, (128,)).data.flags.aligned
    np.testing.assert_array_equal(logprobs(folder), expected)


def test_pickles_are_never_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match=r"pickles \(pytorch_model.bin\).*convert"):
        opened(folder)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_file_is_mapped_only_while_a_tensor_is_held(folder):
    def mapped():
        return str(folder) in Path("/proc/self/maps").read_text()

    weights = opened(folder).weights
    assert not mapped()
    tensor = weights.read(LM_HEAD, (VOCABULARY, 128))
    assert mapped()
    del tensor
    assert not mapped()


def test_identity_changes_with_the_weights_even_if_size_and_date_are_kept(folder):
    path = folder / "model.safetensors"
    identity, before = opened(folder).weights.identity, path.stat()
    assert opened(folder).weights.identity == identity
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock is coarse
        path.write_bytes(path.read_bytes()[:-2] + b"\0\0")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert opened(folder).weights.identity != identity


def test_identity_changes_with_a_config_that_reorders_the_same_weights(tmp_path):
    folder = tiny.write_model(tmp_path, "deepseek_v3")
    identities = [opened(folder, hf_overrides={"rope_interleave": each}).weights.identity for each in (True, False)]
    assert opened(folder).weights.identity == identities[0] != identities[1]


def test_a_link_that_is_switched_during_a_load_does_not_mix_two_models(folder, tmp_path):
    other, link = shutil.copytree(folder, tmp_path / "other"), tmp_path / "current"
    save_tensors(other, {name: -tensor for name, tensor in tensors_of(folder).items()})
    link.symlink_to(folder)
    weights = opened(link).weights
    before = weights.read(NORM, weights.shapes[NORM]).to_float32().copy()
    link.unlink(), link.symlink_to(other)
    np.testing.assert_array_equal(weights.read(NORM, before.shape).to_float32(), before)
    np.testing.assert_array_equal(opened(link).weights.read(NORM, before.shape).to_float32(), -before)


def test_a_file_that_is_rewritten_during_a_load_stops_it_but_new_permissions_do_not(folder):
    path = folder / "model.safetensors"
    os.utime(path, (0, 0))  # the file system's clock is coarse
    weights = opened(folder).weights
    path.chmod(0o664)
    weights.read(NORM, weights.shapes[NORM])
    path.write_bytes(path.read_bytes()[:-2] + b"\0\0")
    with pytest.raises(StartupError, match=r"model\.safetensors changed while it was being loaded"):
        weights.read(NORM, weights.shapes[NORM])


def test_dummy_weights_need_only_the_config(folder):
    for path in folder.iterdir():
        if path.name != "config.json":
            path.unlink()
    edit_config(folder, num_hidden_layers=32)
    first = logprobs(folder, load_format="dummy")
    assert 0.5 < first.std() < 2
    np.testing.assert_array_equal(logprobs(folder, load_format="dummy"), first)
    assert not np.array_equal(logprobs(folder, load_format="dummy", seed=1), first)
    assert opened(folder, load_format="dummy").weights.identity is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_dummy_rows_and_tensors_all_differ(dtype):
    weights = DummyWeights(dtype, seed=0)
    gate, up = (weights.read(name, (3000, 256)).to_float32() for name in ("gate", "up"))
    assert gate.std() == pytest.approx(1 / 16, rel=0.02)
    assert len(np.unique(gate, axis=0)) == len(gate)
    assert abs(np.corrcoef(gate.ravel(), up.ravel())[0, 1]) < 0.02
