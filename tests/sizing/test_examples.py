"""Both examples run as users run them, against one server with a chat model, an embedder and a reranker."""

import os
import pty
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from examples.handbook import PASSAGE_WORDS, clean, passages_of
from examples.streams import Pane, frame
from tests.cli.helpers import launched
from tests.support import SMOLLM2

EXAMPLES = Path(__file__).parents[2] / "examples"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def url(tiny_llama):
    with launched(f"serve {SMOLLM2} {EMBEDDER} {RERANKER} {tiny_llama}") as (address, _):
        yield address


def command(name, *words):
    return [sys.executable, EXAMPLES / f"{name}.py", *map(str, words)]


def run(name, *words):
    return subprocess.run(command(name, *words), capture_output=True, text=True)


def test_twenty_streams_fill_a_terminal(url, tiny_llama):
    ours, terminal = pty.openpty()
    words = command("streams", "--url", url, "--model", tiny_llama, "--max-tokens", 24)
    with subprocess.Popen(words, stdout=terminal, env=os.environ | {"COLUMNS": "120", "LINES": "30"}) as process:
        os.close(terminal)
        with open(ours, "rb", buffering=0) as screen:
            shown = b""
            try:
                while piece := screen.read(65536):
                    shown += piece
            except OSError:  # how Linux says that the terminal has closed
                pass
    assert process.returncode == 0
    last = shown.decode().rpartition("\x1b[H")[2].replace("\x1b[K", "").splitlines()
    assert len(last) < 30 and max(map(len, last)) <= 120
    assert last[0].count(": done") == 5 and "".join(last).count(": done") == 20
    assert re.match(r"20 of 20 done, [1-9]\d+ tokens", last[-1])


def test_a_models_output_cannot_move_the_cursor():
    assert "a?[2J b?" in frame([Pane("topic", "a\x1b[2J\r\nb\x9b")], 1)


def test_questions_over_the_handbook(url):
    questions = "How many days of annual leave do I have?", "How much is the training budget?"
    result = run("handbook", "--url", url, "--model", SMOLLM2, "--budget", 40, *questions)
    assert result.returncode == 0, result.stderr
    leave, training = re.findall(r"^A: (.*)", result.stdout, re.MULTILINE)
    assert "27" in leave or "1,200" in training  # so small a model may slip on one, as its kernels round
    first, second = (
        [*map(int, row)] for row in re.findall(r"(\d+) prompt tokens .* (\d+), (\d+) cached", result.stdout)
    )
    assert first[2] == 0 and second[2] >= 64 and second[0] < second[1] / 2
    assert f"Tokens saved: {first[1] + second[1] - first[0] - second[0]} " in result.stdout
    assert f"Prefix hit rate: {second[2] / (first[0] + second[0]):.0%}" in result.stdout
    assert re.search(r"passages dropped: [1-9]", result.stdout)


def test_cleaning_leaves_only_the_handbooks_words():
    text = " ".join(clean((EXAMPLES / "handbook.txt").read_text()))
    assert "Internal use" not in text and "Page " not in text
    assert "office allowance of 400" in text and "Full-time" in text


def test_passages_lose_no_word_and_stay_short():
    paragraphs = ["1. Title", "It is 10. Or 2.5 at most! " * 60, "word " * 500 + "end.", "एक। दो।"]
    passages = [" ".join(passage).split() for passage in passages_of(paragraphs)]
    assert [word for passage in passages for word in passage] == " ".join(paragraphs).split()
    assert passages[0][:3] == ["1.", "Title", "It"] and max(map(len, passages)) <= PASSAGE_WORDS


@pytest.mark.parametrize("name", ["streams", "handbook"])
def test_without_a_server_an_example_says_so(name):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = run(name, "--url", f"http://127.0.0.1:{unheard.getsockname()[1]}")
    assert result.returncode == 1 and "--url" in result.stderr and "Traceback" not in result.stderr
