"""The audio routes of a server and of a gateway, with a tiny random Whisper."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from octavo import LLM
from octavo.config.settings import EngineSettings
from octavo.engine.startup import load_model, preflight
from octavo.engine.transcription import TranscriptionInput
from octavo.media.temporary import TemporarySpace
from tests.audio.recordings import syllables, wav
from tests.gateway.helpers import ADMIN, gateway, key, stalled, tenants_file
from tests.multi_model.test_server import several
from tests.server.helpers import events_of, eventually, serving, user
from tests.support.whisper import IDS

ROUTE = "/v1/audio/transcriptions"
SHORT, LONG = wav(syllables(2)), wav(syllables(14))
# "spent" has one token more than LONG's audio costs, since the length of a random transcript depends on the processor.
TENANTS = {"ash": {}, "short": {"tokens_per_minute": 500}, "spent": {"tokens_per_day": 701}, "text": {"models": ["x"]}}


@pytest.fixture(scope="module")
def replica(tiny_whisper):
    limits = {"max_audio_bytes": 1 << 20, "max_audio_seconds": 20}
    with serving(tiny_whisper, engine={"max_model_len": 64}, served_model_name=("whisper",), **limits) as running:
        yield running


@pytest.fixture(scope="module", params=["server", "gateway"])
def front(request, replica):
    if request.param == "server":
        yield replica
    else:
        with gateway(replica, max_audio_bytes=1 << 20) as running:
            yield running


def post(server, data=SHORT, headers=None, **fields):
    return server.http.post(ROUTE, files={"file": ('é "a".wav', data)}, data=fields, headers=headers)


def test_every_format_has_the_same_text(front):
    def create(kind, **options):
        return front.openai.audio.transcriptions.create(model="whisper", file=LONG, response_format=kind, **options)

    verbose = create("verbose_json", timestamp_granularities=["word", "segment"])
    assert verbose.text
    assert verbose.words
    assert [segment.id for segment in verbose.segments] == list(range(len(verbose.segments)))
    assert all(0 <= each.start <= each.end <= 14 for each in (*verbose.segments, *verbose.words))
    assert create("json").text == verbose.text == create("text").removesuffix("\n")
    assert create("srt").count(" --> ") == create("vtt").count(" --> ") == len(verbose.segments)
    assert post(front, response_format="vtt").headers["content-type"] == "text/vtt; charset=utf-8"
    *deltas, done = create("json", stream=True)
    assert "".join(each.delta for each in deltas) == done.text == verbose.text
    assert (done.usage.input_tokens, done.usage.output_tokens) == (700, sum(len(s.tokens) for s in verbose.segments))
    chunks = events_of(post(front, LONG, stream="True").text)  # as vLLM's clients read them
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == verbose.text


def test_a_batch_changes_no_answer_and_bad_files_harm_none(replica):
    files = [wav(syllables(3, pitch)) for pitch in (150, 190, 230, 270)]
    alone = [post(replica, file).json()["text"] for file in files]
    with ThreadPoolExecutor(5) as pool:
        with stalled(replica.executor):
            replies = pool.map(lambda file: post(replica, file), files)
            eventually(lambda: replica.admitted() == len(files))
            assert post(replica, b"RIFF....WAVE").status_code == 400
        assert [reply.json()["text"] for reply in replies] == alone
    assert len(set(alone)) > 1
    assert replica.metric("vllm:request_success_total") >= 8


def test_a_seed_repeats_a_sampled_answer(replica):
    texts = [post(replica, temperature="1", seed=seed, language="en-US").json()["text"] for seed in "112"]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"data": b"not audio"}, 400, "not in a supported format"),
        ({"data": wav(syllables(21))}, 400, "--max-audio-seconds"),
        ({"data": bytes(1 + (1 << 20))}, 413, "--max-audio-bytes"),
        ({"language": "klingon"}, 400, "de, en, fr"),
        ({"response_format": "diarized_json"}, 400, "response_format"),
        ({"temperature": "nan"}, 400, "temperature"),
        ({"timestamp_granularities[]": "word"}, 400, "verbose_json"),
        ({"stream": "true", "response_format": "srt"}, 400, "json or text"),
        ({"use_beam_search": "true"}, 400, "not supported"),
        ({"prompt": "a" * 70_000}, 400, "the form is not valid"),
        ({"model": "other"}, 404, "other"),
        ({"headers": {"origin": "http://elsewhere.example"}}, 403, "--allowed-origins"),
    ],
)
def test_bad_requests(front, fields, status, words):
    response = post(front, **fields)
    assert (response.status_code, words in response.json()["error"]["message"]) == (status, True), response.text
    assert TemporarySpace._total == 0


def test_a_body_without_a_file_is_refused(front):
    assert "multipart/form-data" in front.http.post(ROUTE, json={"file": "a.wav"}).json()["error"]["message"]
    assert "file is missing" in front.http.post(ROUTE, files={"audio": SHORT}).json()["error"]["message"]


def test_text_routes_say_where_to_go(replica, tiny_whisper):
    for route, body in (
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": user("a")}),
        ("/v1/messages", {"messages": user("a"), "max_tokens": 1}),
        ("/v1/responses", {"input": "a"}),
        ("/v1/embeddings", {"input": "a"}),
        ("/api/generate", {"prompt": "a"}),
    ):
        response = replica.http.post(route, json=body | {"model": "whisper"})
        assert (response.status_code, ROUTE in response.text) == (400, True), response.text
    with pytest.raises(ValueError, match=ROUTE):
        LLM(str(tiny_whisper), device="cpu", threads=1).generate("a")


def test_a_client_that_leaves_ends_the_work(replica):
    with stalled(replica.executor):
        with pytest.raises(openai.APITimeoutError):
            replica.openai.audio.transcriptions.create(model="whisper", file=LONG, timeout=1)
        eventually(lambda: replica.http.get("/load").json() == {"server_load": 0})
    eventually(lambda: replica.in_flight() == 0 == TemporarySpace._total)


@pytest.mark.parametrize("through_gateway", [False, True])
def test_tenants_pay_for_the_audio_and_the_text(replica, tiny_whisper, tmp_path, through_gateway):
    tenants = tenants_file(tmp_path, **TENANTS)
    with gateway(replica, tenants=tenants) if through_gateway else serving(tiny_whisper, tenants=tenants) as front:
        segments = post(front, LONG, key("ash"), response_format="verbose_json", prompt="abc").json()["segments"]
        usage = front.http.get("/v1/usage", headers=key("ash")).text
        assert f'"prompt_tokens":{14 * 50 + 5}' in usage
        assert f'"completion_tokens":{sum(len(segment["tokens"]) for segment in segments)}' in usage
        refusals = [("short", 429, "never fit"), ("text", 403, "may use")]
        if not through_gateway:  # where the replica may finish before the gateway has counted its tokens
            refusals.append(("spent", 429, "ran out"))
        for name, status, words in refusals:
            response = post(front, LONG, key(name))
            assert (response.status_code, words in response.text) == (status, True), response.text
        assert post(front).status_code == 401


def test_it_is_loaded_on_demand_beside_a_text_model(tiny_llama, tiny_whisper, replica):
    with several({"text": tiny_llama, "whisper": tiny_whisper}, room=1, engine={"max_model_len": 128}) as server:
        assert server.answer(prompt="a", max_tokens=1)["model"] == "text"
        assert post(server).json() == post(replica).json()
        response = post(server, model="text")
        assert (response.status_code, "does not take audio" in response.text) == (400, True)


@contextmanager
def other_server(received):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer("application/json", json.dumps({"data": [{"id": "other"}]}))

        def do_POST(self):
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
            received.append(body)
            self.answer("text/plain", "hello\n")

        def answer(self, kind, text):
            self.send_response(200)
            self.send_header("content-type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_gateway_passes_the_form_to_another_kind_of_server():
    with other_server(received := []) as url, gateway(url) as front:
        response = post(front, model="other", **{"timestamp_granularities[]": "segment"})
    assert (response.text, response.headers["content-type"]) == ("hello\n", "text/plain; charset=utf-8")
    assert SHORT in received[0]
    assert b'name="timestamp_granularities[]"' in received[0]


def test_a_gateway_sends_the_file_again_to_another_replica(replica, tiny_whisper):
    with serving(tiny_whisper, served_model_name=("whisper",)) as broken, gateway(broken, replica) as front:
        front.http.post("/admin/drain", json={"replica": replica.url}, headers=ADMIN).raise_for_status()
        with ThreadPoolExecutor(1) as pool:
            with stalled(broken.executor):
                reply = pool.submit(post, front, LONG)
                eventually(lambda: broken.executor.steps)
                front.router.replica_pool.replicas[replica.url].drained = False
                broken.executor.failure = RuntimeError("broken")
            assert reply.result().json() == post(replica, LONG).json()


def test_a_prompt_keeps_its_end_and_its_special_tokens_stay_text(tiny_whisper):
    processor, executor = load_model(EngineSettings(model=str(tiny_whisper), device="cpu", threads=1))
    executor.close()
    transcription = processor.process(TranscriptionInput(prompt="a" * 99 + "<|endoftext|>")).transcription
    first, *text, last = transcription._prompt_ids
    assert (first, last) == (IDS["startofprev"], IDS["startoftranscript"])
    assert processor.tokenizer.decode(text, skip_special_tokens=True) == "a" * 18 + "<|endoftext|>"


def test_an_english_only_model_writes_no_language_or_task(tiny_whisper, tmp_path):
    path = shutil.copytree(tiny_whisper, tmp_path / "model") / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"is_multilingual": False}))
    with serving(path.parent) as server:
        answer = post(server, response_format="verbose_json").json()
        assert (answer["language"], answer["segments"][0]["tokens"][0] > IDS["notimestamps"]) == ("en", True)
        assert post(server).status_code == 200
        assert "only transcribes English" in post(server, language="de").text
        assert server.http.post("/v1/audio/translations", files={"file": SHORT}).status_code == 400


def test_without_pyav_the_server_names_the_extra(tiny_whisper, monkeypatch):
    monkeypatch.setattr("octavo.media.audio.find_spec", lambda name: None)
    (problem,) = preflight(EngineSettings(model=str(tiny_whisper), device="cpu")).problems
    assert "[audio]" in problem
