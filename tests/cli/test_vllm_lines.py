"""Command lines of the kinds that vLLM's recipes and model cards give."""

import shlex
import shutil

import pytest

from octavo import LLM, SamplingParams
from octavo.cli import main
from tests.cli.helpers import parse
from tests.loader.editing import edit_config

GREEDY = SamplingParams(max_tokens=6, temperature=0)
MISTRAL = "--tokenizer_mode mistral --config_format mistral --load_format mistral"


@pytest.mark.parametrize(
    ("flags", "warned"),
    [
        ("--mm-encoder-tp-mode data --mm-processor-cache-type shm --media-io-kwargs '{\"video\": {}}'", False),
        ("--moe-backend triton --no-enable-flashinfer-autotune --enable-eplb --all2all-backend naive", False),
        ("--mamba-cache-mode align --kernel-config '{}' --quantization modelopt", False),
        (MISTRAL, True),
        ('--speculative-config \'{"model": "org/head", "method": "medusa", "num_speculative_tokens": 3}\'', True),
        ('--speculative-config \'{"model": "org/small", "parallel_drafting": true}\'', True),
        ('--speculative-config \'{"model": "org/assistant", "method": "mtp"}\'', True),
        ("--speculative-model org/EAGLE-head --num-speculative-tokens 5", True),
    ],
)
def test_flags_that_ask_nothing_of_this_server_are_named_in_the_log(caplog, flags, warned):
    assert parse(f"m {flags}") == parse("m")
    assert caplog.records and all("has no effect" in message for message in caplog.messages)
    assert any(record.levelname == "WARNING" for record in caplog.records) == warned


@pytest.mark.parametrize("flags", ["--hf-config-path x", "--quantization-config '{\"a\": 1}'", "--tool-server demo"])
def test_flags_that_would_change_results_are_refused(capsys, flags):
    assert main(["serve", "m", *shlex.split(flags)]) == 2
    assert "is not supported" in capsys.readouterr().err


def test_the_library_takes_mistrals_keywords(tiny_llama):
    formats = dict.fromkeys(("tokenizer_mode", "config_format", "load_format"), "mistral")
    plain, given = (LLM(tiny_llama, threads=1, **keywords).generate("The", GREEDY) for keywords in ({}, formats))
    assert plain[0].outputs[0].token_ids == given[0].outputs[0].token_ids


@pytest.mark.parametrize("dry_run", ["", "--dry-run"])
@pytest.mark.parametrize(
    "flags",
    [
        "--tool-call-parser kimi_k2 --reasoning-parser kimi_k2",
        "--tokenizer-mode deepseek_v4 --kv-cache-dtype fp8_ds_mla --block-size 1 -pp 2",
        "--data-parallel-size 2 --reasoning-parser kimi_k2",
    ],
)
def test_a_line_for_another_family_fails_for_that_reason_alone(tiny_llama, tmp_path, capsys, flags, dry_run):
    edit_config(folder := shutil.copytree(tiny_llama, tmp_path / "model"), architectures=["DeepseekV4ForCausalLM"])
    assert main(f"serve {folder} --host 127.0.0.1 --port 0 {flags} {dry_run}".split()) == 1
    [problem] = capsys.readouterr().err.rpartition("octavo: error: ")[2].splitlines()
    assert "DeepseekV4ForCausalLM is not supported" in problem
