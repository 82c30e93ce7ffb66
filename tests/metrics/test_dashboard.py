"""The dashboard's figures against what clients were told, and its page in Chromium."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from octavo.server.auth import HostValidator
from octavo.server.dashboard import diagnosis
from tests.gateway.helpers import FakeOpenAIServer, gateway, interrupted_stream, key, tenants_file
from tests.images.helpers import FERN, MOSS, image_url, saved, text
from tests.multi_model.test_server import several
from tests.server.helpers import PATIENCE, eventually, serving, user
from tests.server.scripted import scripted
from tests.support.vision import write_smolvlm

MARKUP = "<img src=x onerror=alert(1)><b>`bold`</b>"
CHROMIUM = shutil.which("chromium")


def data(running, window=300, **options):
    response = running.http.get("/dashboard/data", params={"window": window}, **options)
    assert response.status_code == 200, response.text
    return response.json()


def total(values):
    return round(sum(values))


@pytest.fixture(scope="module")
def server(tiny_llama):
    engine = {"max_num_seqs": 2, "target_itl_ms": 70, "speculation": False}
    with scripted(tiny_llama, engine=engine, served_model_name=("tiny",), root_path="/llm") as running:
        yield running


@pytest.fixture(scope="module")
def frontend(server, tmp_path_factory):
    """A gateway, after a load that queued at its replica and a request that it refused."""
    tenants = {"ann": {"name": MARKUP}, "bob": {"requests_per_minute": 1}, "ops": {"role": "metrics"}}
    tenants["ann"]["tokens_per_month"] = 1_000_000
    with gateway(server, tenants=tenants_file(tmp_path_factory.mktemp("tenants"), **tenants)) as running:
        eventually(lambda: "kv" in data(running, headers=key("ops"))["now"])
        server.executor.pause = 0.01
        body = {"prompt": "A name " * 20, "max_tokens": 20, "ignore_eos": True, "stream": True}
        server.executor.gate.clear()
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda name: running.post(body, headers=key(name)), ["ann"] * 6 + ["bob"] * 2)
            eventually(lambda: server.admitted() == 7)
            server.executor.gate.set()
        assert sorted(answer.status_code for answer in answers) == [200] * 7 + [429]
        server.executor.pause = 0
        yield running


def test_a_server_and_its_gateway_show_the_load_that_was_sent(server, frontend):
    steps, prompt_tokens = server.executor.steps, server.metric("vllm:prompt_tokens_total")
    for running, headers in ((server, {}), (frontend, key("ops"))):

        def settled(running=running, headers=headers):
            now = data(running, headers=headers)
            return sum(map(total, now["batches"])) == steps and not now["now"]["running"]

        eventually(settled)
        report = data(running, headers=headers)
        series = {name: [value for value in values if value is not None] for name, values in report["series"].items()}
        assert not any(map(total, report["batches"][2:])) and total(report["batches"][1]) > 0
        assert report["targets"] == {"first_token": 1, "gap": 0.07}
        assert min(series["gap_p50"]) > 0.009 and max(series["first_token_p95"]) > 0.15
        assert max(series["queue"]) > 0 and max(series["decode"]) > 0.15 and max(series["prefill"]) > 0
        assert 0 < max(series["hit_rate"]) <= 1 and 0 < max(series["memory"]) < 1 and max(series["utilization"]) > 0
        assert max(series["output"]) <= 140 / 10 and max(series["input"]) <= prompt_tokens / 10
        assert max(series["total"]) > max(series["input"]) > max(series["output"]) > max(series["finished"]) > 0
        shown = sum(tenant["completion_tokens"] for tenant in report["tenants"])
        assert shown == (140 if running is frontend else 0), "a replica hides its gateway's tenants"
        assert "the batch is full" in report["verdict"]["text"]
    assert {reason: total(counts) for reason, counts in report["rejections"].items()} == {"requests_per_minute": 1}
    assert [(each["name"], each["state"]) for each in report["engines"]] == [(server.url, "up")]
    hour = data(frontend, 3600, headers=key("ops"))
    assert len(hour["series"]["output"]) * hour["step"] == 3600


def test_a_replica_without_metrics_is_shown_from_its_requests():
    with FakeOpenAIServer() as other, gateway(other) as running:
        other.midway.clear()  # events that arrive together have no gap between them
        interrupted_stream(running, {"prompt": "A name", "max_tokens": 5}, other.midway.set)
        eventually(lambda: any(data(running)["series"]["output"]))
        series = data(running)["series"]
        other.healthy = False
        eventually(lambda: data(running)["verdict"]["text"].startswith("Replicas are down: 1 of 1."))
    assert (max(series["output"]), max(series["input"])) == (5 / 10, 7 / 10)
    assert any(series["gap_p95"]) and set(series["kv"]) == {None}


def test_the_page_is_open_and_its_data_is_not(frontend):
    page = frontend.http.get("/dashboard")
    assert page.status_code == 200 and "default-src 'none'" in page.headers["content-security-policy"]
    assert [frontend.http.get("/dashboard/data", headers=each).status_code for each in ({}, key("ann"))] == [401, 403]
    for name in ("nothing.js", "..%2Froutes.py", "%2E%2E"):
        assert frontend.http.get(f"/dashboard/static/{name}").status_code == 404
    for window in ("0", "3601", "-5", "1e3", "²", "", "9" * 5000):
        rejection = frontend.http.get("/dashboard/data", params={"window": window}, headers=key("ops"))
        assert rejection.status_code == 400 and "from 10 to 3600" in rejection.text


@pytest.fixture(scope="module")
def browser():
    if not (CHROMIUM or os.environ.get("CI")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--host-resolver-rules=MAP rebound.test 127.0.0.1"]
        )


@contextmanager
def opened(browser, url, path="dashboard", **options):
    """Fails on any error in a script, breach of the policy, or request to another place."""
    faults, page = [], browser.new_page(**options)
    page.set_default_timeout(1000 * PATIENCE)
    page.on("pageerror", faults.append)
    page.on("console", lambda note: note.type == "error" and "Failed to load" not in note.text and faults.append(note))
    page.on("request", lambda request: request.url.startswith(url) or faults.append(request))
    page.on("response", lambda response: response.status == 404 and faults.append(response))
    page.goto(f"{url}/{path}")
    yield page
    page.close()
    assert not faults


def brightness(page):
    color = page.evaluate("() => getComputedStyle(document.documentElement).backgroundColor")
    return int(color.removeprefix("rgb(").partition(",")[0])


def test_a_gateways_page_asks_for_a_key_and_draws_everything(browser, server, frontend):
    with opened(browser, frontend.url, color_scheme="dark") as page:
        page.fill("#key", "sk-ann")
        page.press("#key", "Enter")
        expect(page.locator("#rejection")).to_contain_text("role metrics or admin")
        page.fill("#key", "sk-ops")
        page.press("#key", "Enter")
        expect(page.locator("#tenants td").first).to_have_text(MARKUP)
        expect(page.locator("#engines td").first).to_have_text(server.url)
        expect(page.locator(".legend span:has(.dashed)")).to_have_text(["target1 s", "target70 ms"])
        expect(page.locator(".chart", has_text="Rejections").locator(".legend")).to_have_text("requests_per_minute1")
        expect(page.locator(".chart:has(path[d^=M])")).to_have_count(11)  # all but the memory pressure
        assert "NaN" not in page.content() and "undefined" not in page.content()
        page.hover(".chart .plot")
        expect(page.locator(".tip").first).to_contain_text("p95")
        with page.expect_response(lambda response: response.url.endswith("window=3600") and response.ok):
            page.click("text=1 hour")

        assert brightness(page) < 40
        page.click("#theme")
        page.set_viewport_size({"width": 360, "height": 700})
        page.reload()
        expect(page.locator(".tile")).to_have_count(6)
        assert brightness(page) > 220
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 360

        page.fill("#message", "Hello")
        page.click("#send")
        expect(page.locator("#chat .error")).to_contain_text("role client")
        page.fill("#chat-key", "sk-ann")
        with server.executor.saying("Hi"):
            page.click("#send")
            expect(page.locator("#chat .assistant")).to_have_text("Hi")
        assert not page.locator("main img, td b").count()

        page.context.set_offline(True)
        page.click("text=1 min")
        expect(page.locator("#verdict")).to_contain_text("does not respond")


def test_the_playground_streams_text_as_text_under_a_prefix(browser, server, frontend):
    with opened(browser, f"{server.url}/llm") as page:
        expect(page.locator("#identity")).to_contain_text("tiny")
        with server.executor.saying(MARKUP):
            page.fill("#message", MARKUP)
            page.press("#message", "Enter")
            expect(page.locator("#chat small")).to_contain_text("first token in")
        expect(page.locator("#chat p")).to_have_text([MARKUP, MARKUP])
        assert not page.locator("#chat img, #chat b").count()

        server.executor.pause = 0.2
        with server.executor.saying("One " * 400), page.expect_request("**/chat/completions") as asked:
            page.fill("#message", "Go on")
            page.press("#message", "Enter")
            expect(page.locator("#chat .assistant").last).to_contain_text("One")
            page.click("text=Stop")
            eventually(lambda: server.metric("vllm:request_success_total", "abort") == 1)
        server.executor.pause = 0
        assert [each["content"] for each in asked.value.post_data_json["messages"]] == [MARKUP, MARKUP, "Go on"]
        expect(page.locator("#send")).to_have_text("Send")


def test_the_playground_sends_images_to_a_model_that_takes_them(browser, server, tmp_path):
    with opened(browser, f"{server.url}/llm") as page:
        expect(page.locator("#model option")).to_have_count(1)
        expect(page.locator("#attach")).to_be_hidden()
    files = [{"name": "a.png", "mimeType": "image/png", "buffer": saved(image)} for image in (MOSS, FERN)]
    with serving(write_smolvlm(tmp_path)) as running, opened(browser, running.url) as page:
        with page.expect_file_chooser() as chooser:
            page.click("#attach")
        chooser.value.set_files(files)
        expect(page.locator("#attached img")).to_have_count(2)
        page.click("#attached button")
        page.fill("#message", "What is this?")
        with page.expect_response("**/chat/completions") as answer:
            page.press("#message", "Enter")
        assert answer.value.ok
        assert answer.value.request.post_data_json["messages"] == user([image_url(FERN), text("What is this?")])
        expect(page.locator("#chat .user img")).to_have_js_property("naturalWidth", FERN.width)
        expect(page.locator("#attached")).to_be_empty()


def test_several_models_share_one_device_and_the_playground_picks_one_that_chats(browser, tiny_llama, monkeypatch):
    monkeypatch.setattr(diagnosis, "_STALL_SECONDS", 1)
    models = {"embedder": {"model": tiny_llama, "runner": "pooling"}, "a": tiny_llama, "b": tiny_llama}
    body = {"prompt": "A name", "max_tokens": 200, "ignore_eos": True}
    with several(models, engine={"max_model_len": 256, "speculation": False}) as running, ThreadPoolExecutor() as pool:
        running.loads.gate.clear()
        loading = pool.submit(running.text, "b")
        eventually(lambda: data(running)["now"].get("waiting"))
        report = data(running)
        assert "wait for a model to load" in report["verdict"]["text"] and not report["now"]["running"]
        assert [each["waiting"] for each in report["engines"]] == [0, 0, 1]
        running.loads.gate.set()
        loading.result()

        with opened(browser, running.url) as page:
            expect(page.locator("#model option")).to_have_text(["a", "b", "embedder"])
            expect(page.locator("#engines th").last).to_have_text("Busy")
            page.fill("#message", "Hello")
            with page.expect_response("**/chat/completions") as answer:
                page.press("#message", "Enter")
            assert answer.value.ok  # though the context is short

        running.loads.executors[-1].pause = 0.2
        with running.http.stream("POST", "/v1/completions", json=body | {"model": "a", "stream": True}):
            eventually(lambda: data(running)["engines"][1]["running"])
            report = data(running)
        now, (_, busy, idle) = report["now"], report["engines"]
        assert now["utilization"] == pytest.approx(min(busy["utilization"] + idle["utilization"], 1))
        assert (now["kv"], now["waste"]) == (busy["kv"], busy["waste"]) and now["kv"] > idle["kv"]


def say(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")


def test_the_playground_has_settings_and_keeps_its_notes_in_view(browser, tiny_llama):
    with scripted(tiny_llama, engine={"max_model_len": 256}) as running, opened(browser, running.url) as page:
        sent = []
        page.on("request", lambda request: request.method == "POST" and sent.append(request.post_data_json))
        page.click("#settings summary")
        for field, value in {"system": "Be brief", "temperature": "0", "top_p": "0.5", "max_tokens": "0"}.items():
            page.fill(f"#{field}", value)
        say(page, "Hello")  # not sent, for its length limit
        page.fill("#max_tokens", "40")
        with running.executor.saying("One\n" * 60):
            page.fill("#message", "Hello")
            running.executor.gate.clear()
            page.dblclick("#send")
            running.executor.gate.set()
            expect(page.locator("#chat small")).to_contain_text("cut at Max tokens")
        expect(page.locator("#send")).to_have_text("Send")
        (body,) = sent
        assert (body["temperature"], body["top_p"], body["max_tokens"], "seed" in body) == (0, 0.5, 40, False)
        assert [each["content"] for each in body["messages"]] == ["Be brief", "Hello"]
        hidden = "chat => [chat.scrollTop, chat.scrollHeight - chat.scrollTop - chat.clientHeight]"
        above, below = page.eval_on_selector("#chat", hidden)
        assert above > 0 and below < 2

        say(page, "A name " * 300)
        expect(page.locator("#chat .error")).to_contain_text("press Clear")
        assert page.eval_on_selector("#chat", hidden)[1] < 2
        expect(page.locator(".chart", has_text="Rejections").locator(".legend")).to_have_text("too_long1")
        expect(page.locator("#verdict")).to_contain_text("Requests are refused")
        expect(page.locator("#verdict code")).to_have_text("--max-model-len")


@contextmanager
def in_thread(manager):
    """Playwright has this thread's event loop, and a fake server starts one of its own."""
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        yield pool.submit(stack.enter_context, manager).result()


def test_the_playground_follows_a_change_of_model_behind_two_replicas_and_a_prefix(browser):
    with (
        in_thread(FakeOpenAIServer("old")) as one,
        in_thread(FakeOpenAIServer("old")) as two,
        gateway(one, two, root_path="/llm") as running,
        opened(browser, f"{running.url}/llm") as page,
    ):
        expect(page.locator("#identity")).to_contain_text("2 replicas")
        expect(page.locator("#model option")).to_have_text(["old"])
        one.cards = two.cards = [{"id": "new"}]
        eventually(lambda: [each["models"] for each in running.replicas()] == [["new"]] * 2)
        with page.expect_request("**/chat/completions") as asked:
            say(page, "Hello")
        assert asked.value.post_data_json["model"] == "new"
        eventually(lambda: running.http.get("/v1/usage").json()["requests"])
        page.select_option("#usage-by", "model")
        expect(page.locator("#usage td")).to_have_text(["new", "1", "7", "0", "5", "12"])


def test_a_phone_shows_usage_and_gets_messages_meant_for_a_page(browser, frontend):
    with opened(browser, frontend.url, viewport={"width": 390, "height": 800}, has_touch=True) as page:
        page.fill("#key", "sk-mistyped")
        page.press("#key", "Enter")
        expect(page.locator("#rejection")).to_contain_text("does not know the key")
        page.context.set_offline(True)
        expect(page.locator("#verdict")).to_have_text("The server does not respond. Trying again.")
        expect(page.locator("#verdict")).to_be_visible()
        page.context.set_offline(False)
        page.fill("#key", "root")
        page.press("#key", "Enter")

        expect(page.locator("#usage td", has_text="bold").first).to_have_text(MARKUP)
        expect(page.locator("#quotas td").nth(3)).to_have_text("1,000,000")
        assert not page.locator("main img, td b").count()
        assert page.eval_on_selector_all("html, .scroll, td", "all => all.every(e => e.scrollWidth <= e.clientWidth)")
        sizes = page.evaluate("() => [...document.querySelectorAll('svg text')].map(e => getComputedStyle(e).fontSize)")
        assert set(sizes) == {"12px"}
        page.tap(".chart .plot")
        expect(page.locator(".tip").first).to_be_visible()
        page.tap(".chart h2 span")
        expect(page.locator("#hint")).to_contain_text("queueing included")
        expect(page.locator(".tip").first).to_be_hidden()
        page.tap("#to-playground")
        expect(page.locator("#message")).to_be_in_viewport()
        page.fill("#usage-month", "2020-01")
        expect(page.locator("#usage td")).to_have_text(["No requests in this month"])


def test_a_page_that_rebinds_its_domain_reads_nothing_from_a_server_with_no_key(browser, server, monkeypatch):
    url = server.url.replace("127.0.0.1", "rebound.test")
    with monkeypatch.context() as patch:  # stands in for the page's own site
        patch.setattr(HostValidator, "check", lambda *args: None)
        (page := browser.new_page()).goto(f"{url}/version")
    monkeypatch.setattr(HostValidator, "_is_loopback_only", lambda *args: False)  # as with --host 0.0.0.0
    script = "headers => fetch('/dashboard/data', {headers, referrerPolicy: 'no-referrer'}).then(r => r.status)"
    disguises = ({}, {"accept-language": ""}, {"accept-language": "*", "sec-fetch-mode": "cors", "user-agent": "curl"})
    assert [page.evaluate(script, headers) for headers in disguises] == [403] * 3
    page.close()
    assert server.http.get("/dashboard/data", headers={"host": "rebound.test"}).status_code == 200


def test_the_page_says_where_a_long_prompt_parted(browser, server):
    for first in ("Yes.", "No."):
        server.answer(messages=[{"role": "user", "content": first + " secret" * 300}], max_tokens=1)
    with opened(browser, f"{server.url}/llm") as page:
        expect(page.locator("#misses")).to_contain_text("at message 1 (user)")
        expect(page.locator("#misses")).to_be_visible()


def test_docs_shows_and_calls_the_api_with_no_outside_request(browser, server):
    with opened(browser, f"{server.url}/llm", "docs") as page:
        expect(page.locator("[data-path='/v1/chat/completions']")).to_be_visible()
        page.locator("[data-path='/version']").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"version"')
