"""A real server on a loopback port, whose steps a test can hold back or break."""

import json
import threading
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import httpx
import openai

from octavo.config.server_settings import ServerSettings
from octavo.config.settings import EngineSettings
from octavo.distributed import open_executor
from octavo.distributed.composite import CompositeExecutor
from octavo.server.api_server import ApiServer

PATIENCE = 60


class GatedExecutor:
    """Passes steps on while `gate` is open, and raises `failure` once that is set."""

    def __init__(self):
        self.gate = threading.Event()
        self.gate.set()
        self.failure = None
        self.pause = 0.0
        self.steps = 0

    def open(self, checkpoint, settings):
        self.gate.wait(PATIENCE)
        self._inner = open_executor(checkpoint, settings)
        if isinstance(whole := self._inner, CompositeExecutor):  # the engine finds the encoder in it
            self._inner, whole.main = whole.main, self
            return whole
        return self

    def submit(self, plan):
        self.steps += 1
        self.gate.wait(PATIENCE)
        time.sleep(self.pause)
        if self.failure:
            raise self.failure
        return self._inner.submit(plan)

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def installed(self):
        return mock.patch("octavo.engine.startup.open_executor", self.open)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


class Running:
    def __init__(self, server, executor):
        self.server = server
        self.stop = server.stop
        self.url = server.url
        self.executor = executor
        self.http = httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False, verify=False)
        self.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE)

    def is_ready(self):
        return self.http.get("/health").status_code == 200

    def post(self, body, **options):
        """Sends any Python value, NaN and halves of surrogate pairs included, to the route that the body suits."""
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        headers = {"content-type": "application/json"} | options.pop("headers", {})
        return self.http.post(route, content=json.dumps(body), headers=headers, **options)

    def answer(self, **body):
        response = self.post(body)
        assert response.status_code == 200, response.text
        return response.json()

    def chunks(self, **body):
        response = self.post(body | {"stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        return events_of(response.text)

    def metric(self, name, label=""):
        lines = self.http.get("/metrics").text.splitlines()
        values = [float(line.rpartition(" ")[2]) for line in lines if line.startswith(name + "{") and label in line]
        assert values, f"no metric {name}"
        return sum(values)

    def admitted(self):
        """The choices that have passed admission. /load also counts requests whose body is still being read."""
        count = self.server._state.admission.load
        self.http.get("/load")  # lets the event loop hand those to the engine
        return count

    def in_flight(self):
        return self.metric("vllm:num_requests_running") + self.metric("vllm:num_requests_waiting")


def events_of(stream):
    *events, done, rest = stream.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


@contextmanager
def serving(model, *, executor=None, wait=True, engine=None, **settings):
    executor = executor or GatedExecutor()
    engine_settings = EngineSettings(model=model, **{"device": "cpu", "threads": 1} | (engine or {}))
    server = ApiServer(engine_settings, ServerSettings(host="127.0.0.1", port=0, **settings))
    running, thread = Running(server, executor), threading.Thread(target=server.run, daemon=True)
    try:
        with ExitStack() as patch:
            patch.enter_context(executor.installed())
            thread.start()
            if wait:
                eventually(running.is_ready)
                executor.steps = 0  # leaves out the engine's own probes
                patch.close()  # servers need not end in the order in which they began
            yield running
    finally:
        executor.gate.set()
        running.http.close()
        running.openai.close()
        server.stop()
        thread.join(PATIENCE)
    assert not thread.is_alive()


def user(content):
    return [{"role": "user", "content": content}]
