"""Starting in a container or without a network, and stopping on a signal."""

import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest

from octavo import LLM, SamplingParams
from octavo.core import platform
from octavo.core.errors import StartupError
from tests.faults.conftest import left_idle
from tests.faults.routes import ROUTES
from tests.server.helpers import PATIENCE, eventually, serving, user

NEVER_LOADING = """
import sys, threading
from octavo.cli import main
from octavo.engine import startup

startup.open_executor = lambda *_: threading.Event().wait()
sys.exit(main(sys.argv[1:]))
"""
EXIT_DURING_A_KERNEL = """
import threading
import numpy as np
from octavo.backends.cpu import _native
from octavo.backends.cpu.executor import sample
from octavo.backends.cpu.memory import instruction_set
from octavo.core.batch import SamplingMetadata

def sample_forever():
    runtime, logits = _native.Runtime(instruction_set(), 1), np.zeros((64, 1 << 16), np.float32)
    while True:
        sample(runtime, logits, 1 << 16, SamplingMetadata.greedy(np.ones(64, np.int32)))
        running.set()

running = threading.Event()
threading.Thread(target=sample_forever, daemon=True).start()
running.wait()
"""


def test_a_local_model_needs_no_network_and_its_chat_has_the_ids_of_the_servers(awkward_model, monkeypatch):
    attempts = []
    with serving(awkward_model) as server:
        expected = server.answer(messages=user("Name a moss."), max_tokens=1, return_token_ids=True)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", lambda host, *_, **__: attempts.append(host) or [])
        llm = LLM(awkward_model, device="cpu", threads=1)
        (output,) = llm.chat(user("Name a moss."), SamplingParams(max_tokens=1), use_tqdm=False)
    assert list(output.prompt_token_ids) == expected["prompt_token_ids"] and not attempts


def test_a_missing_tokenizer_is_named_and_not_looked_for_online(tiny_llama, tmp_path, monkeypatch):
    attempts, folder = [], shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: attempts.append(host) or [])
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        LLM(folder, device="cpu", threads=1)
    assert not attempts


def test_threads_and_cache_are_sized_from_the_containers_limits_and_logged(tiny_llama, monkeypatch, caplog):
    monkeypatch.setattr(platform, "usable_cores", lambda: 3)
    monkeypatch.setattr(platform, "usable_memory", lambda: 10**9)
    with caplog.at_level("INFO", "octavo"):
        LLM(tiny_llama, device="cpu")
    bytes_per_token = 2 * 2 * 64 * 2  # two layers of keys and values, one head, 16 bits
    assert "3 threads, 1.0 GB" in caplog.text
    assert 0 < int(re.search(r"KV cache: (\d+)", caplog.text)[1]) * bytes_per_token < 10**9


@contextmanager
def in_a_process(*arguments):
    command = [sys.executable, *map(str, arguments), "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r" on (http://[\d.:]+)", line)))
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
                yield SimpleNamespace(process=process, url=url, http=http)
        finally:
            process.kill()


def test_sigterm_ends_a_server_that_is_still_loading(tiny_llama):
    with in_a_process("-c", NEVER_LOADING, "serve", tiny_llama, "--device", "cpu") as server:
        assert server.http.get("/ready").status_code == 503
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.process.stderr.read()


def test_a_thread_that_is_left_in_a_kernel_does_not_abort_the_exit():
    ended = subprocess.run([sys.executable, "-c", EXIT_DURING_A_KERNEL], capture_output=True, timeout=PATIENCE)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_sigterm_turns_a_gateway_unready_and_lets_every_stream_finish(awkward):
    bodies = {route: route.body(user("Name a moss."), max_tokens=4, temperature=0) for route in ROUTES}
    with ExitStack() as stack:
        replica = stack.enter_context(left_idle(awkward["server"]))
        expected = [route.answer(replica, body, stream=True) for route, body in bodies.items()]
        frontend = stack.enter_context(in_a_process("-m", "octavo", "gateway", "--upstream", replica.url))
        eventually(lambda: frontend.http.get("/ready").is_success)
        replica.executor.gate.clear()
        callers = {route: stack.enter_context(route.send(frontend, body)) for route, body in bodies.items()}
        eventually(lambda: replica.admitted() == len(ROUTES))
        frontend.process.terminate()
        eventually(lambda: frontend.http.get("/ready").status_code == 503)
        replica.executor.gate.set()
        assert [route.receive(caller) for route, caller in callers.items()] == expected
        assert frontend.process.wait(PATIENCE) == 0
