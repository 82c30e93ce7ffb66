import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import octavo
from octavo.cli import COMMANDS, main, manual
from octavo.cli.command import UsageError
from octavo.config.server_settings import ServerSettings
from octavo.config.settings import EngineSettings
from octavo.config.vllm_flags import ALIASES, NO_OP_FLAGS, engine_settings
from octavo.core.errors import StartupError
from octavo.distributed.placement import apply_cpu_env
from tests.cli.helpers import parse


def run(*words, python=()):
    return subprocess.run([sys.executable, *python, "-m", "octavo", *words], capture_output=True, text=True)


def test_vllms_module_path_is_the_serve_command():
    command = [sys.executable, "-m", "octavo.entrypoints.openai.api_server", "--model", "a/b", "--max-model-lem", "9"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "did you mean --max-model-len?" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "line",
    ["my_org/a_b", "--model my_org/a_b", "--model=my_org/a_b", "--seed 0 my_org/a_b", "--speculation my_org/a_b"],
)
def test_a_model_alone_gives_the_defaults(line):
    assert parse(line) == (EngineSettings(model="my_org/a_b"), ServerSettings())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--max_model_len 32k", {"max_model_len": 32000}),
        ("--max-model-len=32K", {"max_model_len": 32768}),
        ("--max-model-len 25.6k", {"max_model_len": 25600}),
        (
            "--max-model-len 32.768k --gpu-memory-utilization 1.000",
            {"max_model_len": 32768, "gpu_memory_utilization": 1},
        ),
        ("--max-model-len -1", {}),
        ("--max-model-len auto", {}),
        ("--kv-cache-memory-bytes 1.5G", {"kv_cache_memory_bytes": 3 << 29}),
        ("--no_enable_prefix_caching --enforce-eager", {"enable_prefix_caching": False, "enforce_eager": True}),
        ("--enable-prefix-caching False --enforce-eager=1", {"enable_prefix_caching": False, "enforce_eager": True}),
        ("--load-format runai_streamer --log-level WARN", {}),
        ("--no-speculation --speculation --no-enforce-eager=true", {}),
        ("--kv_cache_dtype=FP8_e4m3 --target-itl-ms 80", {"kv_cache_dtype": "fp8_e4m3", "target_itl_ms": 80}),
        (
            "--gpu-mem 0.5 --max-num-seq 4 -q AWQ",
            {"gpu_memory_utilization": 0.5, "max_num_seqs": 4, "quantization": "awq"},
        ),
        ("--chat-template '--- {{ a_b }} = --x_y'", {"chat_template": "--- {{ a_b }} = --x_y"}),
        ("""--hf-overrides '{"a": 2K, "b": "2K"}'""", {"hf_overrides": {"a": 2048, "b": "2K"}}),
        (
            """--hf_overrides.a_b.c=1.5 --hf-overrides '{"d": [1]}' --hf-overrides.d+ x,2 --hf-overrides.e False""",
            {"hf_overrides": {"a_b": {"c": 1.5}, "d": [1, "x", 2], "e": False}},
        ),
        ("-sc.method ngram --spec-tokens 3", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
        (
            "--rope-theta 5e5 --device-memory-utilization .5",
            {"hf_overrides": {"rope_theta": 5e5}, "gpu_memory_utilization": 0.5},
        ),
        (
            "--structured-outputs-config.reasoning_parser qwen3",
            {"reasoning_parser": "qwen3", "structured_outputs_config": {}},
        ),
        ("-tp 1 -pp=1 -O3 -cc.cudagraph_mode NONE --task auto --no-enable-lora --cpu-offload-gb 0", {}),
    ],
)
def test_flags_are_read_as_vllm_reads_them(flags, expected):
    assert parse(f"m {flags}")[0] == EngineSettings(model="m", **expected)


def test_lists_add_up_and_may_be_json():
    server = parse("""m --api-key a_1 b --port 9 --api-key c --allowed-origins '["http://a", "*"]'""")[1]
    assert (server.api_key, server.port, server.allowed_origins) == (("a_1", "b", "c"), 9, ("http://a", "*"))


def test_a_harmless_flag_gets_one_log_line(caplog):
    parse("m --swap-space 4 --trust-remote-code false --disable-log-requests")
    flags = [message.partition(" has no effect: ")[0] for message in caplog.messages]
    assert flags == ["--swap-space", "--trust-remote-code", "--disable-log-requests"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m --max-model-len 4kb", "whole number"),
        ("serve m --max-model-len 0.5", "not '0.5'"),
        ("serve m --max-model-len 32.000", "32.000 may mean 32000 or 32"),
        ("serve m --target-ttft-ms 1.500", "1.500 may mean 1500 or 1.5"),
        ("serve m --speculative-config {method:ngram}", "not valid JSON"),
        ("serve m --speculative-config 3", "must be a JSON object"),
        ("serve m --dtype int3", "--dtype must be one of"),
        ("serve m --quantization hqq", "not 'hqq'"),
        ("serve m --max-nun-seqs 4", "--max-num-seqs?"),
        ("serve m --max-num 4", "--max-num is ambiguous"),
        ("serve m --decode-context-parallel-size=2", "--decode-context-parallel-size=2 is not supported"),
        ("serve m --enable-sleep-mode", "--enable-sleep-mode is not supported"),
        ("serve m --task reward", "generate, embed"),
        ("serve m --enforce-eager=maybe", "not 'maybe'"),
        ("serve m --enforce-eager maybe", "maybe was not expected"),
        ("serve m --port --seed 1", "--port needs a value"),
        ("serve m --port.a 1", "JSON"),
        ("serve m --ssl-keyfile k", "--ssl-certfile"),
        ("serve m --spec-tokens 2 -sc.num_speculative_tokens 3", "--spec-tokens and --speculative-config"),
        ("serve --served-model-name chat", "no model"),
        ("run", "no model"),
        ("serve a --model b", "two models"),
        ("srve m", "did you mean serve?"),
        ("run-batch m -i a", "-o RESULTS"),
    ],
)
def test_an_unusable_flag_is_named(capsys, line, message):
    assert main(line.split()) == 2
    assert message in capsys.readouterr().err


def test_the_command_line_wins_over_variables_and_they_over_the_file(tmp_path, monkeypatch):
    (tmp_path / "f.yaml").write_text("model: m\nport: 1\nseed: 1\nthreads: 1\nlog-stats-interval: 1\napi-key: [a]")
    variables = {"OCTAVO_SEED": "2", "OCTAVO_PORT": "2", "OCTAVO_CONFIG": tmp_path / "f.yaml"}
    variables["OCTAVO_API_KEY"] = '["b", "c"]'
    for name, value in (variables | {"VLLM_LOG_STATS_INTERVAL": "7", "VLLM_BATCH_INVARIANT": "1"}).items():
        monkeypatch.setenv(name, str(value))
    engine, server = parse("--port 3")
    assert engine == EngineSettings(model="m", threads=1, seed=2, batch_invariant=True)
    assert server == ServerSettings(port=3, log_stats_interval=1, api_key=("b", "c"))


def test_variables_that_do_nothing_are_named_but_not_those_of_kubernetes(monkeypatch, caplog):
    monkeypatch.setenv("OCTAVO_PORT", "tcp://10.0.0.1:8000")
    monkeypatch.setenv("VLLM_SERVICE_HOST", "10.0.0.1")
    monkeypatch.setenv("VLLM_USE_V1", "1")
    monkeypatch.setenv("OCTAVO_MAX_MODEL_LENGTH", "4k")
    assert parse("m")[1].port == 8000
    unused, misspelled = caplog.messages
    assert unused.endswith(": VLLM_USE_V1") and "OCTAVO_MAX_MODEL_LEN?" in misspelled
    monkeypatch.setenv("OCTAVO_PORT", "eighty")
    with pytest.raises(UsageError, match="OCTAVO_PORT must be a whole number"):
        parse("m")


def test_vllms_cpu_variables_yield_to_flags(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "0.5")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "0-3,2,8")
    assert apply_cpu_env(parse("m")[0]) == parse("m --threads 5 --kv-cache-memory-bytes 512M")[0]
    flagged = parse("m --threads 2 --num-gpu-blocks-override 9")[0]
    assert apply_cpu_env(flagged) == flagged


CONFIG = """\
# A deployment
model: org/modèle
api-key: 0123
served_model_name:
  - 1.10
  - no
enable-prefix-caching: false
max-model-len: 4k
tokenizer:
tensor-parallel-size: 1
speculative-config:
  method: ngram
speculative-config.num_speculative_tokens: 3
"""


@pytest.mark.parametrize("spelling", ["--config {}", "--config={}"])
@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.encode(),
        CONFIG.replace("\n", " \r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        f"---\n{CONFIG}\n---\n".replace("  ", "\t").replace("api-key", "--API-Key").replace("false", "No").encode(),
    ],
    ids=["clean", "notepad", "powershell", "by hand"],
)
def test_a_config_file_reads_the_same_however_it_was_saved(tmp_path, spelling, saved):
    (tmp_path / "f.yaml").write_bytes(saved)
    flags = "--api-key 0123 --served-model-name 1.10 no --no-enable-prefix-caching --max-model-len 4000"
    expected = parse(f"org/modèle {flags} --spec-method ngram --spec-tokens 3")
    assert parse(spelling.format(tmp_path / "f.yaml")) == expected


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"seed: 1\nprot: 2", "line 2: --prot .*--port"),
        (b"port: [1, 2]", "line 1: --port .*one value"),
        (b"seed: 1\n  port: 2", "line 2 is not valid YAML"),
        (b"--port 1", "a flag on each line"),
        (b"seed: 1\nmodel: \xe8", "line 2 is not plain text"),
        (b"hf-overrides: &a {b: *a}", "not valid YAML"),
        (b"config: other.yaml", "cannot name another"),
    ],
)
def test_a_bad_config_file_is_refused_with_its_line(tmp_path, saved, message):
    (tmp_path / "f.yaml").write_bytes(saved)
    with pytest.raises(UsageError, match=message):
        parse(f"m --config {tmp_path}/f.yaml")


def test_keywords_follow_the_same_table():
    given = {"tensor_parallel_size": 1, "trust_remote_code": True, "seed": None, "disable_log_stats": True}
    assert engine_settings(model="m", rope_theta=5.0, **given) == parse("m --rope-theta 5")[0]
    with pytest.raises(StartupError, match=r"(?s)3 problems.*size=2 is not.*did you mean max_model_len.*--seed"):
        engine_settings(model="m", decode_context_parallel_size=2, max_modle_len=1, seed=-1)


def test_no_setting_is_also_in_the_table():
    names = {field.name for kind in (EngineSettings, ServerSettings) for field in fields(kind)}
    assert not names & {*NO_OP_FLAGS, *ALIASES}


def test_a_dry_run_shows_the_settings_but_no_secret_and_loads_nothing(tiny_llama, capsys, monkeypatch):
    monkeypatch.setattr("octavo.distributed.loading.load_backend", None)
    monkeypatch.setenv("OCTAVO_MAX_NUM_SEQS", "7")
    assert main(["serve", str(tiny_llama), "--dry-run", "--api-key", "sesame", "--hf-token", "sesame"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "--max-num-seqs 7 (from OCTAVO_MAX_NUM_SEQS)" in shown and "No incompatibilities" in shown
    assert "--api-key (hidden)" in shown and "sesame" not in shown


def test_a_dry_run_names_every_incompatibility(tiny_llama, capsys):
    bad = {
        "-pp 3": "at most 2 stages",
        "--prot 1": "did you mean --port",
        "--block-size 24": "multiple of 16",
        "--max-model-len 1M": "at most 2048",
        "-q awq": "is not quantized",
        "--spec-method guess": "not 'guess'",
        "--tool-call-parser nonesuch": "--tool-call-parser nonesuch",
        "--reasoning-parser nonesuch": "--reasoning-parser nonesuch",
        "--structured-outputs-config.whitespace 1": "whitespace",
        "--chat-template absent.jinja": "neither a file nor",
        "--generation-config absent": "auto, vllm or a folder",
        "--ssl-certfile absent.pem": "absent.pem",
        "--hf-overrides.vocab_size 600": "has the shape",
    }
    assert main(["serve", str(tiny_llama), "--dry-run", *" ".join(bad).split()]) == 1
    errors = capsys.readouterr().err
    assert f"{len(bad)} problems" in errors and all(message in errors for message in bad.values()), errors


def test_a_dry_run_reads_the_adapters(tiny_llama, tmp_path, capsys):
    modules = ["--lora-modules", f"sql={tmp_path}", f"tone={tmp_path}"]
    assert main(["serve", str(tiny_llama), "--dry-run", "--enable-lora", *modules]) == 1
    assert capsys.readouterr().err.count("has no adapter_config.json") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-dp 2 -tp 2 --nnodes 2", "cannot span --nnodes"),
        ("-dp 2", "needs 2 GPUs"),
        ("-dp 2 --pools pools.yaml", "lists upstreams"),
        ("--pools pools.yaml", "lists upstreams"),
        ("--tenants absent.yaml", "absent.yaml cannot be read"),
    ],
)
def test_a_dry_run_refuses_in_the_words_of_a_real_start(tiny_llama, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pools.yaml").write_text("pools: [{name: all, upstreams: ['http://127.0.0.1:1']}]")
    monkeypatch.setattr("octavo.distributed.replicas.choose_device", lambda asked: "cuda")
    monkeypatch.setattr("octavo.distributed.replicas.count_gpus", lambda: 1)
    words = ["serve", str(tiny_llama), "--host", "127.0.0.1", "--port", "0", *flags.split()]
    assert main(words) == 1
    refusal = capsys.readouterr().err.rpartition("octavo: error: ")[2]
    assert message in refusal
    assert main([*words, "--dry-run"]) == 1 and refusal in capsys.readouterr().err


def test_a_dry_run_leaves_the_gpus_of_a_ray_cluster_to_ray(tiny_llama, monkeypatch):
    monkeypatch.setattr("octavo.distributed.replicas.choose_device", lambda asked: "cuda")
    monkeypatch.setattr("octavo.distributed.replicas.count_gpus", lambda: 0)
    assert main(["serve", str(tiny_llama), "--dry-run", "-dp", "2", "--distributed-executor-backend", "ray"]) == 0


def test_bad_settings_are_all_found_before_the_model_is_opened(tmp_path):
    with pytest.raises(StartupError, match=r"(?s)not 'guess'.*--reasoning-parser a.*--tool-call-parser b"):
        octavo.LLM(tmp_path, speculative_config={"method": "guess"}, reasoning_parser="a", tool_call_parser="b")


def test_a_failed_start_is_one_line_without_a_traceback(tmp_path):
    result = run("serve", str(tmp_path), "--host", "127.0.0.1", "--port", "0")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"octavo: error: {tmp_path}/config.json is missing")
    assert "Traceback" not in result.stderr


def test_help_loads_nothing_heavy():
    result = run("serve", "--help", python=["-X", "importtime"])
    assert "\nmemory:\n" in result.stdout and "--no-enable-prefix-caching" in result.stdout
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "octavo.cli" in imported and not imported & {"numpy", "starlette", "tokenizers", "yaml", "asyncio", "ssl"}


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_every_command_has_help(capsys, command):
    assert main([*command.name.split(), "--help=all"]) == 0
    assert capsys.readouterr().out.count("--") >= len(command.flags.by_name)


@pytest.mark.parametrize(
    ("topic", "shown"), [("access", "--ssl-certfile"), ("swap", "no effect"), ("max-model", "SIZE")]
)
def test_help_on_a_group_or_a_word(capsys, topic, shown):
    main(["serve", f"--help={topic}"])
    assert shown in (text := capsys.readouterr().out) and "--port" not in text


def test_version():
    assert run("--version").stdout == f"octavo {octavo.__version__}\n"


def test_the_page_of_flags_is_current():
    assert (Path(__file__).parents[2] / "docs" / "flags.md").read_text() == manual.render(), "run `make docs`"
