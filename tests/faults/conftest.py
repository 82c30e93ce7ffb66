"""Each test runs against a server, and through a gateway in front of it. The servers are shared."""

import json
from contextlib import contextmanager

import pytest
from tokenizers import Tokenizer, processors

from tests.api.helpers import eventually, serving
from tests.api.scripted import scripted, with_special_tokens
from tests.faults.routes import ROUTES, TEMPLATED, WITH_TOOLS
from tests.gateway.helpers import gateway
from tests.support.encoders import write_pooling_model
from tests.text.families import THINKING

WAYS = ("server", "gateway")
QUIET = {"health_interval": 1, "sse_keep_alive_interval": 0}  # a keep-alive would open a stream before a slow refusal


@contextmanager
def both_fronts(server, **settings):
    """Each has the `replica`, which holds the engine's metrics, and its `executor`."""
    with server as replica, gateway(replica, **QUIET | settings) as relay:
        replica.replica, relay.replica, relay.executor = replica, replica, replica.executor
        yield {"server": replica, "gateway": relay}


@contextmanager
def left_idle(front):
    try:
        yield front
    finally:
        front.executor.pause = 0
        front.executor.gate.set()
    eventually(lambda: not front.replica.in_flight() and not front.replica.metric("vllm:kv_cache_usage_perc"))


@pytest.fixture(scope="module")
def awkward_model(tiny_llama, tmp_path_factory):
    """It reasons, its template and its tokenizer both write a BOS, and its file has a `top_k` and two EOS ids."""
    folder = with_special_tokens(tiny_llama, tmp_path_factory.mktemp("awkward"), ["<think>", "</think>"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": [2, 0]}))
    return folder


@pytest.fixture(scope="module")
def awkward(awkward_model):
    with both_fronts(scripted(awkward_model, engine={"chat_template": THINKING})) as fronts:
        yield fronts


@pytest.fixture(scope="module")
def small(tiny_llama):
    """Two slots, five choices in all, and pages for 192 tokens. Its tokenizer adds no BOS."""
    limits = {"max_num_queued_reqs": 5, "max_body_bytes": 100_000}
    engine = {"max_num_seqs": 2, "num_gpu_blocks_override": 12, "max_num_batched_tokens": 32}
    with both_fronts(scripted(tiny_llama, engine=engine, **limits), **limits) as fronts:
        yield fronts


@pytest.fixture(scope="module")
def pooling(tmp_path_factory):
    write_pooling_model(folder := tmp_path_factory.mktemp("encoder"), "bert", "mean_tokens")
    with both_fronts(serving(folder, max_body_bytes=100_000), max_body_bytes=100_000) as fronts:
        yield fronts


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


@pytest.fixture
def front(awkward, way):
    with left_idle(awkward[way]) as front:
        yield front


@pytest.fixture
def cramped(small, way):
    with left_idle(small[way]) as front:
        yield front


@pytest.fixture
def encoder(pooling, way):
    with left_idle(pooling[way]) as front:
        yield front


@pytest.fixture(params=ROUTES, ids=repr)
def route(request):
    return request.param


@pytest.fixture(params=TEMPLATED, ids=repr)
def templated(request):
    return request.param


@pytest.fixture(params=WITH_TOOLS, ids=repr)
def with_tools(request):
    return request.param
