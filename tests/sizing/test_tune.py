import asyncio
import os
import signal
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

from octavo.bench.settings import Targets
from octavo.bench.sweep import Stage
from octavo.bench.tune import (
    SEARCHED_SETTINGS,
    SearchSpace,
    Trial,
    Tuner,
    config_text,
    non_default_flags,
    search,
    trial_server,
)
from octavo.cli import main
from octavo.cli.serve import SERVE
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from tests.cli.helpers import OCTAVO

TARGETS = Targets(ttft_ms=1000, itl_ms=50)
SMALL_LOAD = "--threads 1 --input-len 24 --output-len 4 --num-prompts 8"


def trial(overrides=None, *, tokens=100, ttft=500, itl=25, failed=0, rate=None):
    stage = Stage(
        connections=None if rate else 8,
        request_rate=rate,
        completed=20,
        failed=failed,
        duration=1,
        request_throughput=1,
        output_throughput=tokens,
        mean_input_tokens=200,
        mean_output_tokens=100,
        ttft_ms=ttft,
        itl_ms=itl,
        e2el_ms=1,
        server={"max_running_requests": 32},
    )
    return Trial(overrides or {}, stage, 300)


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (trial(ttft=5000), trial(tokens=900, failed=1)),
        (trial(tokens=10), trial(tokens=900, itl=51)),
        (trial(tokens=106, ttft=900), trial()),
        (trial(ttft=1100, itl=55), trial(tokens=900, itl=100)),
        (trial(ttft=300, itl=15, rate=2), trial(tokens=120, rate=2)),
    ],
)
def test_which_trial_is_better(better, worse):
    assert better.beats(worse, TARGETS) and not worse.beats(better, TARGETS)


def searched(fixed=()):
    tried = []

    async def measure(overrides):
        tried.append(overrides)
        if overrides.get("data_parallel_size") == 6:
            return None
        gains = {("data_parallel_size", 2): 50, ("max_num_seqs", 8): 20, ("kv_cache_dtype", "int8"): 2}
        return trial(overrides, tokens=100 + sum(gains.get(choice, 0) for choice in overrides.items()))

    return asyncio.run(search(trial(), SearchSpace("cpu", 6, 8192, fixed), TARGETS, measure)).flags, tried


def test_the_search_tries_every_setting_and_keeps_only_clear_gains():
    best, tried = searched()
    assert best == {"data_parallel_size": 2, "max_num_seqs": 8}
    assert {name for overrides in tried for name in overrides} == set(SEARCHED_SETTINGS)
    assert tried[-1] == best | {"max_model_len": 512}


def test_a_given_flag_is_not_searched():
    assert not any("data_parallel_size" in overrides for overrides in searched({"data_parallel_size"})[1])


@pytest.mark.parametrize(("confirmations", "kept"), [((150, 150), True), ((150, 100), False), ((100,), False)])
def test_a_winner_is_written_only_if_it_wins_again(tiny_llama, tmp_path, monkeypatch, confirmations, kept):
    speeds, seen = iter((150, *confirmations)), []

    async def measure(self, overrides, prompts, seed=0):
        seen.append((seed, tuple(prompt.content for prompt in prompts)))
        return trial(overrides, tokens=next(speeds) if overrides == {"kv_cache_dtype": "int8"} else 100)

    monkeypatch.setattr(Tuner, "_measure", measure)
    out = tmp_path / "tuned.yaml"
    assert main(["tune", str(tiny_llama), str(out), "--max-concurrency", "4", *SMALL_LOAD.split()]) == 0
    assert SERVE.read(["--config", str(out)])[EngineSettings].kv_cache_dtype == ("int8" if kept else "auto")
    assert ("bench quality" in out.read_text()) == kept
    assert len(set(seen)) == len({prompts for _, prompts in seen}) == 1 + len(confirmations)


def test_serve_reads_back_what_is_written_except_secrets(tmp_path):
    given = {
        "model": "0123",
        "chat_template": "{{ 'नमस्ते' }}\n# not: a comment, nor ${HOME} or $${HOME} a variable",
        "hf_overrides": {"rope_scaling": {"factor": 2.0}, "name": "8k", "path": "${HOME}"},
        "enable_prefix_caching": False,
        "revision": "null",
        "gpu_memory_utilization": 0.5,
    }
    path = tmp_path / "config.yaml"
    path.write_text(config_text(non_default_flags(EngineSettings(hf_token="secret", **given)), ["a\nport: 1"]), "utf-8")
    assert SERVE.read(["--config", str(path)])[EngineSettings] == EngineSettings(**given)
    assert "\nport" not in path.read_text("utf-8")


@pytest.fixture
def started(monkeypatch):
    """The overrides and the port of each real server."""
    servers = []

    @asynccontextmanager
    async def noting(overrides, hf_token):
        async with trial_server(overrides, hf_token) as endpoint:
            servers.append((overrides, endpoint.port))
            yield endpoint

    monkeypatch.setattr("octavo.bench.tune.trial_server", noting)
    return servers


def test_tuning_on_real_servers(tiny_llama, tmp_path, monkeypatch, capsys, started):
    monkeypatch.setenv("OCTAVO_MAX_NUM_SEQS", "4")
    monkeypatch.setenv("VLLM_API_KEY", "for the real server")
    fixed = "-dp 1 --kv-cache-dtype auto --no-enable-chunked-prefill --request-rate 200"
    out = tmp_path / "tuned.yaml"
    assert main(["tune", str(tiny_llama), "--out", str(out), *f"{fixed} {SMALL_LOAD}".split()]) == 0
    monkeypatch.delenv("OCTAVO_MAX_NUM_SEQS")
    engine = SERVE.read(["--config", str(out)])[EngineSettings]
    assert (engine.model, engine.max_num_seqs, engine.enable_chunked_prefill) == (str(tiny_llama), 4, False)
    assert [overrides.get("max_model_len") for overrides, _ in started[:3]] == [None, 64, None]
    assert "failed" not in out.read_text() and f"octavo serve --config {out}" in capsys.readouterr().out
    ports = {str(port) for _, port in started}  # another test may listen on one by now, so look for the processes
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    assert not [child for child in children if ports & set(child.cmdline())]


def test_prompts_that_are_all_refused_end_the_tuning_at_once(tiny_llama, tmp_path, capsys, started):
    flags = "--threads 1 --max-model-len 16 --input-len 24 --max-concurrency 2 --trial-seconds 1"
    assert main(["tune", str(tiny_llama), str(tmp_path / "out.yaml"), *flags.split()]) == 1
    assert "(400" in capsys.readouterr().err and len(started) == 1


def test_a_server_that_cannot_start_gives_its_reason(tiny_llama):
    async def start():
        async with trial_server({"model": str(tiny_llama), "max_model_len": 99999}):
            pass

    with pytest.raises(StartupError, match=r"^--max-model-len is 99999"):
        asyncio.run(start())


def test_a_file_is_not_replaced_unasked_and_a_bad_path_is_refused_first(tiny_llama, tmp_path, capsys):
    (out := tmp_path / "mine.yaml").write_text("mine")
    assert main(["tune", str(tiny_llama), str(out)]) == 2
    assert "--overwrite" in capsys.readouterr().err and out.read_text() == "mine"
    assert main(["tune", str(tiny_llama), str(tmp_path / "absent" / "out.yaml")]) == 2


def test_stopping_the_tuner_stops_its_server(tiny_llama, tmp_path):
    words = ["tune", tiny_llama, tmp_path / "out.yaml", "--request-rate", "0.01", *SMALL_LOAD.split()]
    background = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]  # a script's `&` leaves SIGINT ignored
    with subprocess.Popen([*background, *OCTAVO, *words], stdout=subprocess.DEVNULL) as tuner:
        children = Path(f"/proc/{tuner.pid}/task/{tuner.pid}/children")
        while not (servers := children.read_text().split()):
            with pytest.raises(subprocess.TimeoutExpired):
                tuner.wait(0.2)
        tuner.terminate()
    assert tuner.returncode == 128 + signal.SIGINT
    assert not os.path.exists(f"/proc/{servers[0]}") and not (tmp_path / "out.yaml").exists()
