import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from octavo.backends.cpu import _native
from octavo.config.settings import EngineSettings
from octavo.core import platform
from octavo.core.errors import StartupError
from octavo.distributed import open_executor
from octavo.loader import open_checkpoint
from tests.support import VOCABULARY, open_reference, score
from tests.support.tiny import copy_as_snapshot

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=150).tolist()


def load(model, **options):
    settings = EngineSettings(model=str(model), device="cpu", **options)
    return open_executor(open_checkpoint(settings), settings)


def logprobs(model, **options):
    return score(load(model, **options), TOKENS, VOCABULARY)


@pytest.fixture(scope="module")
def truth(tiny_qwen2):
    return score(open_reference(EngineSettings(model=str(tiny_qwen2))), TOKENS, VOCABULARY)


@pytest.mark.parametrize(
    ("options", "stated", "error"),
    [
        ({"dtype": "float32"}, "float32 weights, float32 activations, float32 KV", 1e-4),
        ({"dtype": "bfloat16"}, "bfloat16 weights, bfloat16 activations, bfloat16 KV", 0.03),
        ({}, "int8 weights, int8 activations, 16-bit KV", 0.15),
        ({"kv_cache_dtype": "fp8"}, "int8 weights, int8 activations, int8 KV", 0.12),
        ({"quantization": "int4"}, "int4 weights (4.", 0.6),
    ],
)
def test_each_precision_is_stated_and_close_to_the_reference(isa, tiny_qwen2, truth, options, stated, error):
    executor = load(tiny_qwen2, **options)
    assert executor.device.precision.startswith(stated)
    assert executor.device.name.startswith(isa)
    assert np.sqrt(np.mean((score(executor, TOKENS, VOCABULARY) - truth) ** 2)) < error


def test_an_8_bit_cache_holds_about_twice_the_tokens(tiny_llama):
    wide, narrow = (load(tiny_llama, kv_cache_dtype=t, kv_cache_memory_bytes=10**7).capacity for t in ("auto", "int8"))
    assert 1.9 < narrow.blocks / wide.blocks <= 2


def test_packing_does_not_depend_on_threads_or_the_pool(tiny_llama, cache):
    first = logprobs(tiny_llama, threads=1)
    shutil.rmtree(cache)
    np.testing.assert_array_equal(logprobs(tiny_llama, threads=5, block_size=32, num_gpu_blocks_override=5), first)


def test_a_second_start_reads_the_packed_weights(tiny_qwen2, cache, capsys):
    first = logprobs(tiny_qwen2)
    assert "Packing" in capsys.readouterr().err
    np.testing.assert_array_equal(logprobs(tiny_qwen2), first)
    assert "Packing" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9999], lambda b: b[:5000] + bytes([b[5000] ^ 1]) + b[5001:], lambda b: b""]
)
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_damaged_entry_is_rebuilt(tiny_qwen2, cache, caplog, damage, quantization):
    first = logprobs(tiny_qwen2, quantization=quantization)
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    np.testing.assert_array_equal(logprobs(tiny_qwen2, quantization=quantization), first)
    assert "damaged" in caplog.text
    assert entry.read_bytes() == whole


def test_changed_weights_are_not_served_from_the_old_entry(tiny_llama, tmp_path, cache):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    before = logprobs(model)
    file = model / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-20000] + bytes(19000) + file.read_bytes()[-1000:])
    assert not np.array_equal(logprobs(model), before)


def test_a_loaded_model_no_longer_needs_its_files(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    executor = load(model)
    before = score(executor, TOKENS, VOCABULARY)
    file = model / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    np.testing.assert_array_equal(score(executor, TOKENS, VOCABULARY), before)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_the_embedding_stays_mapped_from_the_hub_cache_and_outlives_its_file(tiny_qwen2, tmp_path, quantization):
    executor = load(copy_as_snapshot(tiny_qwen2, tmp_path / "hub"), quantization=quantization)
    assert Path("/proc/self/maps").read_text().count(str(tmp_path / "hub")) == 1
    mapping = Path("/proc/self/smaps").read_text().split(str(tmp_path / "hub"))[1]
    assert mapping.split("Rss:")[1].split()[0] == "0"  # reading ahead has left no row resident
    shutil.rmtree(tmp_path / "hub")
    np.testing.assert_array_equal(score(executor, TOKENS, VOCABULARY), logprobs(tiny_qwen2, quantization=quantization))
    executor.close()
    assert str(tmp_path / "hub") not in Path("/proc/self/maps").read_text()


def test_an_unwritable_cache_is_only_a_warning(tiny_llama, cache, caplog):
    cache.parent.write_text("a file where the folder should be")
    assert np.isfinite(logprobs(tiny_llama)).all()
    assert "OCTAVO_CACHE_DIR" in caplog.text


def test_what_a_killed_writer_left_is_removed(tiny_llama, cache):
    cache.mkdir(parents=True)
    for name in ("old.partial", "busy.partial"):
        (cache / name).touch()
    os.utime(cache / "old.partial", (0, 0))
    load(tiny_llama)
    assert [path.name for path in cache.glob("*.partial")] == ["busy.partial"]


def test_a_model_that_does_not_fit_is_refused_with_the_numbers(tiny_llama, monkeypatch):
    monkeypatch.setattr(platform, "usable_memory", lambda: 2 * 10**8)
    with pytest.raises(StartupError, match=r"needs 0\.3 GB .* 0\.2 GB here"):
        load(tiny_llama)


def test_an_instruction_set_that_cannot_run_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", "mmx")
    with pytest.raises(StartupError, match=f"'mmx'.*{_native.instruction_sets()[-1]}"):
        load(tiny_llama)
