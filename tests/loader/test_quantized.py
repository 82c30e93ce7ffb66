import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file

from octavo import quantize as convert
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.distributed import open_executor
from tests.loader.editing import edit_config, opened, save_tensors, tensors_of
from tests.loader.quantizers import LAYOUTS, awq, quantize
from tests.support import VOCABULARY, score, transformers_logprobs

DOWN = "model.layers.0.mlp.down_proj"
TOKENS = np.random.default_rng(7).integers(VOCABULARY, size=40).tolist()


def words(*values):
    return np.array(values, np.uint32).view(np.int32)[:, None]


def test_an_awq_word_worked_out_by_hand(folder):
    save_tensors(
        folder,
        {"m.qweight": words(0xF6427531), "m.qzeros": words(0x97778888), "m.scales": np.full((1, 8), 0.5, np.float16)},
    )
    edit_config(folder, quantization_config={"quant_method": "awq", "w_bit": 4, "q_group_size": -1})
    assert tensors_of(folder)["m.weight"][:, 0].tolist() == [-3.5, -2.5, -2.5, -1.5, -1.5, -0.5, -0.5, 3.0]


def test_a_matrix_that_several_threads_unpack_decodes_exactly(folder):
    weight = np.random.default_rng(0).standard_normal((1048, 4096), np.float32)
    parts, meant = awq(weight)
    save_tensors(folder, {f"m.{part}": np.ascontiguousarray(each) for part, each in parts.items()})
    edit_config(folder, quantization_config={"quant_method": "awq", "bits": 4, "group_size": 64})
    np.testing.assert_equal(tensors_of(folder)["m.weight"], meant)


def test_a_gptq_word_worked_out_by_hand(folder):
    parts = {"m.qweight": words(0xF7654321).repeat(8, 1), "m.qzeros": words(0x77777777)}
    save_tensors(folder, parts | {"m.scales": np.full((1, 8), 0.25, np.float16)})
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": -1})
    assert tensors_of(folder)["m.weight"][0].tolist() == [-1.75, -1.5, -1.25, -1.0, -0.75, -0.5, -0.25, 1.75]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_decodes_exactly_and_runs_on_its_own_codes(folder, tmp_path, layout):
    plain = shutil.copytree(folder, tmp_path / "plain")
    meant = quantize(folder, layout)
    decoded = tensors_of(folder)
    np.testing.assert_equal({name: decoded[name] for name in meant}, meant)

    save_tensors(plain, {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in meant.items()})
    settings = EngineSettings(model=folder, device="cpu", dtype="float32")
    with closing(open_executor(opened(folder), settings)) as executor:
        assert executor.device.precision.startswith("the checkpoint's")
        whole = score(executor, TOKENS, VOCABULARY)
        assert np.array_equal(whole, score(executor, TOKENS, VOCABULARY, chunk=1))
    np.testing.assert_allclose(whole, transformers_logprobs(plain, TOKENS), atol=5e-3)

    anew = EngineSettings(model=folder, device="cpu", quantization="int8")
    with closing(open_executor(opened(folder), anew)) as executor:
        assert np.abs(score(executor, TOKENS, VOCABULARY) - whole).mean() < 0.15


@pytest.mark.parametrize("inline", [False, True])
def test_modelopts_fp8_is_read_wherever_it_is_declared(folder, inline):
    meant = quantize(folder, "fp8")
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"} if inline else None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    np.testing.assert_equal(tensors_of(folder), meant)


@pytest.mark.parametrize(
    ("layout", "change"),
    [
        ("awq", {"qzeros": None}),
        ("awq", {"qweight": np.zeros((32, 128), np.int32)}),
        ("awq", {"qweight": np.zeros((256, 16), np.float32)}),
        ("gptq-act-order", {"g_idx": np.full(256, 9, np.int32)}),
        ("w4a16", {"weight_shape": np.array([128, 999])}),
        ("w8a8", {"weight_scale": np.ones((5, 1), np.float16)}),
        ("w8a8", {"weight_scale": None}),
    ],
)
def test_parts_that_do_not_fit_are_refused(folder, layout, change):
    quantize(folder, layout)
    tensors = load_file(folder / "model.safetensors") | {f"{DOWN}.{part}": data for part, data in change.items()}
    save_tensors(folder, {name: data for name, data in tensors.items() if data is not None})
    with pytest.raises(StartupError, match=r"down_proj .* not in the layout of"):
        opened(folder)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "gptq at 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "gptq in its marlin layout"),
        (LAYOUTS["w4a16"][1] | {"format": "mxfp6-pack-quantized"}, "compressed-tensors in its mxfp6.* layout"),
        (LAYOUTS["w4a16"][1] | {"transform_config": {"u": {}}}, "compressed-tensors and a transform"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq in its gemv layout"),
        ({"quant_method": "awq", "bits": 3}, "awq at 3 bits"),
        ({"quant_method": "awq", "zero_point": False}, "awq without zero points"),
    ],
)
def test_other_layouts_are_refused_by_name(folder, config, name):
    edit_config(folder, quantization_config=config)
    with pytest.raises(StartupError, match=f"quantized with {name} are not supported"):
        opened(folder)


@pytest.mark.parametrize(("layout", "file"), [("awq", "quant_config.json"), ("gptq-act-order", "quantize_config.json")])
def test_early_tools_describe_the_format_in_a_file_of_their_own(folder, layout, file):
    meant = quantize(folder, layout)
    (folder / file).write_text(json.dumps({k: v for k, v in LAYOUTS[layout][1].items() if k != "quant_method"}))
    edit_config(folder, "quantization_config")
    np.testing.assert_equal(tensors_of(folder)[f"{DOWN}.weight"], meant[f"{DOWN}.weight"])


def test_calibration_says_when_it_reads_only_the_start_of_a_text(tiny_llama, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(convert, "_MAX_CALIBRATION_CHARACTERS", 1000)
    convert.quantize(opened(tiny_llama), tmp_path / "out", None, "0 1 " * 300)
    assert "first 1000 of the calibration text's 1200 characters" in caplog.text
