import socket

from octavo import LLM, SamplingParams
from tests.api.helpers import GatedExecutor, eventually, serving, user


def test_a_local_model_needs_no_network_and_its_chat_has_the_ids_of_the_servers(awkward_model, monkeypatch):
    attempts = []
    with serving(awkward_model) as server:
        expected = server.answer(messages=user("Name a moss."), max_tokens=1, return_token_ids=True)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", lambda host, *_, **__: attempts.append(host) or [])
        llm = LLM(awkward_model, device="cpu", threads=1)
        (output,) = llm.chat(user("Name a moss."), SamplingParams(max_tokens=1), use_tqdm=False)
    assert list(output.prompt_token_ids) == expected["prompt_token_ids"] and not attempts


def test_a_server_that_is_told_to_drain_while_it_loads_ends(tiny_llama):
    executor = GatedExecutor()
    executor.gate.clear()
    with serving(tiny_llama, executor=executor, wait=False) as server:
        assert server.http.get("/ready").status_code == 503
        server.server.drain()
        executor.gate.set()
        eventually(server.server.loop.is_closed)
