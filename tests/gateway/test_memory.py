"""A gateway keeps nothing of a request that has ended."""

import gc
from contextlib import suppress

import httpx
import pytest

from octavo.admission.context import RequestContext
from tests.gateway.helpers import gateway, key, stalled, tenants_file
from tests.server.helpers import eventually, serving

ASK = {"prompt": "The tide", "max_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster(tiny_llama, tmp_path_factory):
    tenants = tenants_file(tmp_path_factory.mktemp("tenants"), free={}, capped={"tokens_per_day": 1})
    with serving(tiny_llama) as replica, gateway(replica, tenants=tenants) as frontend:
        yield frontend, replica


def post(frontend, route="/v1/completions", tenant="free", **options):
    return frontend.http.post(route, headers=key(tenant), **options)


@pytest.fixture
def new_contexts():
    """Gives a function that counts them. A reference cycle counts too: full collections are rare in a server."""
    gc.freeze()
    gc.disable()
    yield lambda: sum(type(each) is RequestContext and not each.recorded_by_gateway for each in gc.get_objects())
    gc.enable()
    gc.unfreeze()


@pytest.mark.parametrize(
    ("status", "options"),
    [
        (200, {"json": ASK}),
        (200, {"json": ASK | {"stream": True}}),
        (400, {"json": ASK | {"prompt": "far too long " * 30_000, "stream": True}}),
        (429, {"json": ASK, "tenant": "capped"}),
        (400, {"route": "/v1/audio/transcriptions", "files": {"file": bytes(100_000)}}),
    ],
)
def test_an_answer_or_a_refusal_frees_its_request(cluster, new_contexts, status, options):
    assert post(cluster[0], **options).status_code == status
    eventually(lambda: new_contexts() == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_cancellation_frees_its_request(cluster, new_contexts, stream):
    frontend, replica = cluster
    cancelled = frontend.router.admission.outcomes["disconnected"]
    with stalled(replica.executor, after=2):
        while frontend.router.admission.outcomes["disconnected"] == cancelled:
            with suppress(httpx.TimeoutException):
                post(frontend, json=ASK | {"stream": stream}, timeout=0.2)
        eventually(lambda: new_contexts() == 0)


def test_only_stored_responses_are_tracked(cluster):
    frontend, ask = cluster[0], {"input": "Hi", "max_output_tokens": 16}
    tracked = frontend.router.responses
    assert post(frontend, json=ASK).status_code == 200
    assert post(frontend, "/v1/responses", json=ask | {"store": False}).status_code == 200
    assert not tracked._replicas
    stored = post(frontend, "/v1/responses", json=ask).json()
    assert len(tracked._replicas) == 1 and tracked.replica_of(stored["id"])
