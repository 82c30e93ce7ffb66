"""The Python examples of the README, the manual and the guides run, with the smallest model in place of larger ones."""

import re
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from tests.cli.helpers import launched
from tests.support import SMOLLM2
from tests.support.adapters import write_adapter

ROOT = Path(__file__).parents[2]
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


def python_of(page):
    """A page's examples form one program, since a later one may use the names of an earlier one."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), flags=re.DOTALL | re.MULTILINE))


RELEASED = "tests/released/samples/manual.md"
PAGES = ["README.md", RELEASED, *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
# The first three have tests of their own. The last needs LangChain and LiteLLM, which the tests do not install.
SPECIAL_PAGES = {"docs/adapters.md", "docs/images.md", "docs/guides/rag.md", "docs/clients.md"}


@pytest.fixture(scope="module")
def url():
    with launched(f"serve {SMOLLM2} {EMBEDDER} {RERANKER} --max-output-tokens 64") as (address, _):
        yield address


def run(page, replacements):
    code = python_of(page)
    for pattern, replacement in replacements.items():
        code = re.sub(pattern, str(replacement), code)
    namespace = {"__name__": "__main__"}
    exec(compile(code, page, "exec"), namespace)
    return namespace


def run_with_server(page, url):
    chat_models = r"(HuggingFaceTB/)?SmolLM2-[\w.]+-Instruct|smollm2:135m"
    return run(page, {r"http://(127\.0\.0\.1|localhost):\d+": url, chat_models: SMOLLM2})


@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page) and page not in SPECIAL_PAGES])
def test_examples_run_and_print(page, url, capsys):
    run_with_server(page, url).clear()  # frees the page's engines
    assert capsys.readouterr().out.strip()


def test_the_adapter_example_runs(tiny_llama, tmp_path):
    run("docs/adapters.md", {"MODEL": tiny_llama, "/adapters/tone": write_adapter(tmp_path, tiny_llama)}).clear()


def test_the_rag_service_finds_the_passage_and_reuses_its_instructions(url):
    with TestClient(run_with_server("docs/guides/rag.md", url)["app"]) as client:
        first = client.get("/ask", params={"q": "How much vacation do I get?"}).json()
        second = client.get("/ask", params={"q": "When do I get a new laptop?"}).json()
    assert "vacation" in first["sources"][0] and "Laptops" in second["sources"][0]
    assert first["answer"] and second["answer"]
    assert second["cached_tokens"] > 0
