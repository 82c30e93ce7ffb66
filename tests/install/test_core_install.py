"""The wheel, installed without extras in the environment that OCTAVO_TEST_INSTALL names. `.ci/run` makes one."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

INSTALL = os.environ.get("OCTAVO_TEST_INSTALL")
pytestmark = pytest.mark.skipif(not INSTALL, reason="OCTAVO_TEST_INSTALL names no environment")


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def python(code):
    return subprocess.run([f"{INSTALL}/bin/python", "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_install_stands_alone_and_has_no_torch():
    assert Path(python("import octavo; print(octavo.__file__)")).is_relative_to(INSTALL)
    assert python("from importlib.util import find_spec as f; print(f('torch'), f('transformers'))") == "None None\n"


def test_the_library_generates(smollm2):
    code = f"""
from octavo import LLM, SamplingParams
[result] = LLM({str(smollm2)!r}).generate("The capital of France is", SamplingParams(temperature=0, max_tokens=8))
print(result.outputs[0].text)
"""
    assert "Paris" in python(code)


def test_the_command_streams_chat_to_the_official_client(smollm2):
    """F37: with no compiler in reach."""
    import openai

    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    command = [f"{INSTALL}/bin/octavo", "serve", smollm2, "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(command, env=os.environ | {"PATH": "/nowhere"})
    try:
        while True:
            assert server.poll() is None, "the server exited"
            try:
                chunks = client.chat.completions.create(
                    model=str(smollm2), messages=question, temperature=0, max_tokens=20, stream=True
                )
                break
            except (openai.APIConnectionError, openai.InternalServerError) as error:
                assert getattr(error, "status_code", 503) == 503
                time.sleep(0.1)
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    finally:
        server.kill()
        server.wait()
