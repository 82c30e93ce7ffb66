import json
from pydoc_data.topics import topics

import numpy as np
import pytest

from octavo import LLM, PoolingParams
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.core.request import Request
from octavo.distributed import open_executor
from octavo.engine.core import EngineCore
from octavo.loader import open_checkpoint
from tests.server.helpers import serving
from tests.support.encoders import transformers_vector, write_pooling_model

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
PASSAGES = [" ".join(topics[name].split()[: 3 + 11 * index]) for index, name in enumerate(sorted(topics)[:24])]
QUERY = "How does an assignment bind a name to an object?"


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("bert", "mean_tokens"),
        ("bert", "rerank"),
        ("xlm-roberta", "cls_token"),
        ("xlm-roberta", "rerank"),
        ("qwen3", "lasttoken"),
        ("qwen3", "mean_tokens"),
    ],
)
def test_tiny_models_match_transformers_and_give_the_same_bits_alone(tmp_path, family, mode):
    model = write_pooling_model(tmp_path, family, mode)
    text = np.random.default_rng(0).integers(3, 500, 198).tolist()
    second = 2 if (family, mode) == ("bert", "rerank") else None
    requests = [Request(str(length), tuple(text[:length]), 0, second_segment=second) for length in (70, 3, 198, 129)]
    rows = 50 if mode == "lasttoken" else None  # only such a prompt can be cut into chunks
    settings = EngineSettings(model=tmp_path, device="cpu", dtype="float32", max_num_batched_tokens=rows)
    engine = EngineCore(open_executor(open_checkpoint(settings), settings), settings)
    for request, [event] in zip(requests, engine.run(requests).values(), strict=True):
        np.testing.assert_allclose(
            event.vector, transformers_vector(model, mode, request.prompt_ids, second), atol=1e-4
        )
        assert np.array_equal(engine.run([request])[request.id][0].vector, event.vector)


def test_a_model_that_generates_embeds_only_when_told_to(tiny_llama):
    with pytest.raises(ValueError, match="--runner pooling"):
        LLM(tiny_llama).embed("Hi")
    llm = LLM(tiny_llama, runner="auto", convert="embed")
    [whole], [short] = llm.embed("Hi"), llm.embed("Hi", pooling_params=PoolingParams(dimensions=8))
    start = np.array(whole.outputs.embedding[:8])
    np.testing.assert_allclose(short.outputs.embedding, start / np.linalg.norm(start), atol=1e-6)
    assert llm.embed(np.array([whole.prompt_token_ids]))[0].outputs == whole.outputs
    with pytest.raises(ValueError, match="pooling model"):
        llm.generate("Hi")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pools by max_tokens"),
        ("modules.json", [{"type": "Transformer"}, {"type": "Pooling"}, {"type": "LSTM"}], "lists .*LSTM"),
    ],
)
def test_stages_that_would_change_the_vectors_are_refused(tmp_path, file, content, message):
    write_pooling_model(tmp_path, "bert", "mean_tokens")
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(StartupError, match=message):
        LLM(tmp_path)


def test_the_files_of_recent_sentence_transformers_give_the_length_and_the_activation(tmp_path):
    write_pooling_model(tmp_path, "bert", "rerank")
    settings = EngineSettings(model=tmp_path)
    assert open_checkpoint(settings).config.pooling.use_activation
    (tmp_path / "config_sentence_transformers.json").write_text('{"activation_fn": "torch.nn.Identity"}')
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 48}')
    config = open_checkpoint(settings).config
    assert not config.pooling.use_activation and config.context == 48


def test_minilm_gives_the_embeddings_of_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(EMBEDDER, device="cpu").encode([*PASSAGES, QUERY])
    with serving(EMBEDDER) as server:
        cut = {"truncate_prompt_tokens": -1}
        answer = server.openai.embeddings.create(model=EMBEDDER, input=[*PASSAGES, QUERY], extra_body=cut)
        got = np.array([each.embedding for each in answer.data])
        assert (got * expected).sum(1).min() > 0.999
        plain = server.openai.embeddings.create(model=EMBEDDER, input=QUERY, encoding_format="float")
        assert plain.data[0].embedding == answer.data[-1].embedding and plain.usage.prompt_tokens == 13
        scores = server.http.post("/v1/score", json={"queries": QUERY, "documents": PASSAGES[:3]}).json()["data"]
        np.testing.assert_allclose([each["score"] for each in scores], got[:3] @ got[-1], atol=1e-6)

        defaults = {"endianness": "native", "priority": 1, "truncation_side": "right"}
        again = server.http.post("/v1/score", json={"data_1": QUERY, "data_2": PASSAGES[:3], **defaults})
        assert again.json()["data"] == scores

        for body, message in [
            ({"input": PASSAGES}, "takes from 1 to 256"),
            ({"input": []}, "from 1 to 16384 texts"),
            ({"input": [[]]}, "input 0 has 0 tokens"),
            ({"input": [10**6]}, "outside the vocabulary"),
            ({"input": ["a", None]}, "must be a string"),
            ({"input": "a", "dimensions": 385}, "dimensions must be from 1 to 384"),
            ({"input": "a", "truncation_side": "both"}, "truncation_side is not valid"),
            ({"input": "a", "embed_dtype": "float16"}, "embed_dtype is not supported"),
        ]:
            response = server.http.post("/v1/embeddings", json=body)
            assert response.status_code == 400 and message in response.text
        assert "pooling model" in server.post({"prompt": "Hi"}).text


def test_minilm_ranks_as_sentence_transformers_does():
    from sentence_transformers import CrossEncoder

    expected = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, passage) for passage in PASSAGES[:12]])
    exact = [
        result.outputs.score for result in LLM(RERANKER, device="cpu", dtype="float32").score(QUERY, PASSAGES[:12])
    ]
    np.testing.assert_allclose(exact, expected, atol=1e-3)
    with serving(RERANKER) as server:
        results = server.http.post("/v1/rerank", json={"query": QUERY, "documents": PASSAGES[:12], "top_n": 5}).json()
        assert [each["index"] for each in results["results"]] == np.argsort(-expected)[:5].tolist()
        assert results["results"][0]["document"]["text"] == PASSAGES[expected.argmax()]
        assert "has no embeddings" in server.http.post("/v1/embeddings", json={"input": "a"}).text
