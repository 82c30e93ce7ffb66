import base64

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient

from octavo import LLM, PoolingParams
from octavo.core.errors import StartupError
from octavo.engine import pooling
from octavo.text.tokenizer import Tokenizer
from tests.gateway.helpers import gateway, key, tenants_file
from tests.multi_model.test_server import several as several_models
from tests.server.helpers import serving
from tests.server.test_batches import finished, line, results, submit
from tests.support.encoders import write_encoder, write_pooling_model

SST2, NER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "dslim/bert-base-NER"
EXACT = {"device": "cpu", "dtype": "float32"}
TEXTS = ["I loved this café, says Zoë Müller of Berlin.", "Dull, slow and far too long for Acme Corp. 東京 [MASK]"]
IDS = np.random.default_rng(0).integers(3, 500, 190).tolist()


def logits_of(model, token_ids, **inputs):
    with torch.no_grad():
        return model(torch.tensor([token_ids]), **inputs)[0][0]


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        *(
            (family, kind, {})
            for family in ("bert", "roberta", "distilbert", "mpnet", "modernbert")
            for kind in ("SequenceClassification", "TokenClassification")
        ),
        ("modernbert", "SequenceClassification", {"classifier_pooling": "mean"}),
        (
            "modernbert",
            "SequenceClassification",
            {"classifier_pooling": "mean", "norm_bias": True, "classifier_bias": True, "attention_bias": True},
        ),
        ("qwen3", "SequenceClassification", {}),
    ],
    ids=str,
)
def test_tiny_classifiers_match_transformers_and_give_the_same_bits_alone(tmp_path, family, kind, options):
    model = write_encoder(tmp_path, family, f"For{kind}", num_labels=3, **options)
    llm, prompts = LLM(tmp_path, **EXACT), [IDS[:length] for length in (70, 3, 190)]
    for ids, result in zip(prompts, llm.encode(prompts, PoolingParams(use_activation=False)), strict=True):
        np.testing.assert_allclose(result.outputs.data, logits_of(model, ids), atol=2e-4)
        assert np.array_equal(llm.encode(ids, PoolingParams(use_activation=False))[0].outputs.data, result.outputs.data)
    np.testing.assert_allclose(llm.encode(IDS)[0].outputs.data, logits_of(model, IDS).softmax(-1), atol=1e-4)


@pytest.mark.parametrize(
    ("problem", "labels", "activation"),
    [
        ("multi_label_classification", 3, torch.sigmoid),
        ("regression", 1, torch.clone),
        (None, 1, torch.sigmoid),
    ],
)
def test_the_problem_type_chooses_the_activation(tmp_path, problem, labels, activation):
    model = write_encoder(tmp_path, "bert", "ForSequenceClassification", num_labels=labels, problem_type=problem)
    [result] = LLM(tmp_path, task="classify", **EXACT).classify(IDS)
    np.testing.assert_allclose(result.outputs.probs, activation(logits_of(model, IDS)), atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "mpnet", "modernbert"])
def test_a_masked_language_model_embeds_each_token(tmp_path, family):
    model = write_encoder(tmp_path, family, "ForMaskedLM")
    llm = LLM(tmp_path, pooler_config={"task": "token_embed"}, **EXACT)
    [result] = llm.encode(IDS, pooling_task="token_embed")
    expected = torch.nn.functional.normalize(logits_of(model.base_model, IDS), dim=-1)
    np.testing.assert_allclose(result.outputs.data, expected, atol=1e-4)


def test_added_tokens_and_other_tokenizers_beside_a_vocab_file(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nsea\n##s\n")
    (tmp_path / "added_tokens.json").write_text('{"otter": 8, "kelp": 7}')
    text = "Seas otter KELP moss"
    expected = transformers.BertTokenizer.from_pretrained(tmp_path).encode(text)
    assert Tokenizer.from_folder(tmp_path).encode(text) == expected == [2, 5, 6, 8, 7, 1, 3]
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(StartupError, match=r"needs tokenizer\.json"):
        Tokenizer.from_folder(tmp_path)


def real(name, kind):
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name).eval()
    return model, transformers.AutoTokenizer.from_pretrained(name)


def test_distilbert_gives_the_sentiments_of_transformers_in_vllms_and_teis_formats():
    model, tokenizer = real(SST2, "SequenceClassification")
    expected = [logits_of(model, tokenizer.encode(text)).softmax(-1).numpy() for text in TEXTS]
    with serving(SST2, engine=EXACT) as server:
        answer = server.http.post("/classify", json={"input": TEXTS}).json()
        assert [(each["label"], each["num_classes"]) for each in answer["data"]] == [("POSITIVE", 2), ("NEGATIVE", 2)]
        np.testing.assert_allclose([each["probs"] for each in answer["data"]], expected, atol=1e-5)
        assert answer["usage"]["prompt_tokens"] == sum(len(tokenizer.encode(text)) for text in TEXTS)

        def predict(inputs, **fields):
            return server.http.post("/predict", json={"inputs": inputs, **fields})

        negative, positive = answer["data"][0]["probs"]
        single = [{"score": positive, "label": "POSITIVE"}, {"score": negative, "label": "NEGATIVE"}]
        assert predict(TEXTS[0]).json() == single
        pair = predict(TEXTS, raw_scores=True).json()
        logits = logits_of(model, tokenizer.encode(*TEXTS)).sort(descending=True).values
        np.testing.assert_allclose([each["score"] for each in pair], logits, atol=1e-3)
        assert predict([TEXTS[:1], TEXTS]).json() == [single, predict(TEXTS).json()]

        long = "good " * 600
        assert predict([long, long], truncate=True).status_code == 200
        remedy = "512: shorten it, or set truncate to true"
        for inputs, message in [(long, remedy), ([long, "a"], remedy), (["a", "b", "c"], "a pair"), ([], "a pair")]:
            refused = predict(inputs)
            assert (refused.status_code, refused.json()["error_type"]) == (422, "Validation")
            assert message in refused.json()["error"]
        for path, body, message in [
            ("/classify", {"input": long}, "truncate_prompt_tokens"),
            ("/v1/embeddings", {"input": "a"}, "use /classify"),
            ("/rerank", {"query": "a", "texts": ["b"]}, "use /classify"),
            ("/pooling", {"input": "a", "task": "token_classify"}, "task is classify"),
            ("/pooling", {"input": "a", "dimensions": 1}, "only for embeddings"),
        ]:
            refused = server.http.post(path, json=body)
            assert refused.status_code == 400 and message in refused.text


def test_bert_finds_the_entities_that_transformers_finds(monkeypatch):
    model, tokenizer = real(NER, "TokenClassification")
    with serving(NER, engine=EXACT) as server:
        answer = server.http.post("/pooling", json={"input": TEXTS, "task": "token_classify"}).json()
        for text, entry in zip(TEXTS, answer["data"], strict=True):
            logits = logits_of(model, ids := tokenizer.encode(text))
            np.testing.assert_allclose(entry["data"], logits.softmax(-1), atol=1e-4)
            assert entry["tokens"] == tokenizer.convert_ids_to_tokens(ids)
            assert entry["labels"] == [model.config.id2label[best] for best in logits.argmax(-1).tolist()]
        first = answer["data"][0]
        assert first["labels"][first["tokens"].index("Berlin")] == "B-LOC"
        [packed] = server.http.post("/pooling", json={"input": TEXTS[0], "encoding_format": "base64"}).json()["data"]
        assert np.frombuffer(base64.b64decode(packed["data"]), "<f4").reshape(-1, 9).tolist() == first["data"]
        assert "use /pooling" in server.http.post("/classify", json={"input": "a"}).text
        monkeypatch.setattr(pooling, "MAX_VALUES", 9 * len(first["tokens"]))
        assert "split the request" in server.http.post("/pooling", json={"input": TEXTS}).text


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    """A server with one model of each kind."""
    root = tmp_path_factory.mktemp("models")
    write_pooling_model(root / "embedder", "bert", "mean_tokens")
    write_pooling_model(root / "reranker", "bert", "rerank")
    write_encoder(root / "classifier", "distilbert", "ForSequenceClassification")
    write_encoder(root / "tagger", "modernbert", "ForTokenClassification")
    (root / "embedder" / "config_sentence_transformers.json").write_text('{"prompts": {"query": "q: "}}')
    with several_models({name: root / name for name in ("embedder", "reranker", "classifier", "tagger")}) as server:
        yield server


def test_each_route_finds_its_model_also_through_a_gateway_with_tenants(several, tmp_path):
    with gateway(several, tenants=tenants_file(tmp_path, a={}, b={"models": ["embedder"]})) as front:
        for model, path, body in [
            ("classifier", "/classify", {"input": TEXTS}),
            ("tagger", "/pooling", {"input": TEXTS}),
            ("classifier", "/predict", {"inputs": TEXTS}),
            ("embedder", "/embed", {"inputs": TEXTS}),
            ("reranker", "/rerank", {"query": "a", "texts": TEXTS}),
        ]:
            direct = several.http.post(path, json=body).json()
            routed = front.http.post(path, json=body | {"model": model}, headers=key("a")).json()
            assert routed == direct if isinstance(direct, list) else routed["data"] == direct["data"]
            assert front.http.post(path, json=body).status_code == 401
            forbidden = front.http.post(path, json=body | {"model": model}, headers=key("b"))
            assert forbidden.is_success == (model == "embedder")


def test_teis_embed_and_rerank_give_the_values_of_the_other_routes(several):
    def post(path, **body):
        return several.http.post(path, json=body).json()

    client = InferenceClient(str(several.http.base_url.join("/embed")))
    [expected] = post("/v1/embeddings", input="q: otters", use_activation=True, dimensions=8)["data"]
    assert client.feature_extraction("otters", prompt_name="query", dimensions=8).tolist() == [expected["embedding"]]
    assert "choose from query" in post("/embed", inputs="a", prompt_name="passage")["error"]
    long = [f"{start} {'name ' * 300}" for start in ("a", "b")]
    first, second = post("/embed", inputs=long, truncate=True, truncation_direction="Left")
    assert first == second != post("/embed", inputs=long)[1]
    assert post("/embed", inputs=long, truncate=False)["error_type"] == "Validation"

    cohere = post("/rerank", query="a", documents=TEXTS)["results"]
    ranks = [{"index": each["index"], "score": each["relevance_score"]} for each in cohere]
    assert post("/rerank", query="a", texts=TEXTS) == ranks
    [best, _] = post("/rerank", query="a", texts=TEXTS, raw_scores=True, return_text=True)
    assert best["text"] == TEXTS[best["index"]] and 1 / (1 + np.exp(-best["score"])) == pytest.approx(ranks[0]["score"])


@pytest.mark.parametrize(("path", "model"), [("/classify", "classifier"), ("/pooling", "tagger")])
def test_a_batch_takes_these_routes(several, path, model):
    batch = finished(several.openai, submit(several.openai, [line(0, path, model=model, input=TEXTS)], path))
    [row] = results(several.openai, batch.output_file_id)
    assert row["response"]["body"]["data"] == several.http.post(path, json={"input": TEXTS}).json()["data"]
