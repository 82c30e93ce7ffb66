"""The official hub client, against a small hub of our own on loopback."""

import hashlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from octavo.core.errors import StartupError
from tests.loader.editing import consolidate, edit_config, opened, shard

OPEN = """
import json, sys
from octavo.loader import open_checkpoint
from octavo.loader.checkpoint import tokenizer_folder
from octavo.core.errors import StartupError
from octavo.config.settings import EngineSettings
try:
    settings = EngineSettings(model=sys.argv[1], load_format=sys.argv[2], **json.loads(sys.argv[3]))
    tokenizer_folder(open_checkpoint(settings), settings)
except StartupError as error:
    print("refused:", error)
else:
    print("opened", "with" if "huggingface_hub" in sys.modules else "without", "the client")
"""


class Hub(BaseHTTPRequestHandler):
    """Serves one folder as acme/tiny, and as acme/gated lists it but withholds the files."""

    def do_GET(self):
        folder, path = self.server.folder, self.path.partition("?")[0]
        self.server.requests.append((self.command, path))
        if path in ("/api/models/acme/tiny", "/api/models/acme/tiny/revision/v2", "/api/models/acme/gated"):
            self.answer(200, json.dumps({"id": "acme/tiny", "sha": self.commit()}).encode())
        elif re.fullmatch(r"/api/models/acme/(tiny|gated)/tree/(main|v2|[0-9a-f]{40})", path):
            files = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"} for f in folder.iterdir()]
            self.answer(200, json.dumps(files).encode())
        elif path.startswith("/acme/tiny/resolve/"):
            self.answer(200, (folder / path.rpartition("/")[2]).read_bytes())
        elif path.startswith("/api/models/acme/tiny/"):
            self.answer(404, error="RevisionNotFound")
        elif path.startswith("/acme/gated/"):
            self.answer(401, error="GatedRepo")
        else:
            self.answer(404, error="RepoNotFound")

    do_HEAD = do_GET

    def commit(self):
        if named := re.search(r"[0-9a-f]{40}", self.path):
            return named[0]
        return "b" * 40 if "/v2" in self.path else next(self.server.main)

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.commit())
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.requests, server.main = folder, [], itertools.repeat("a" * 40)

    def open_model(name, load_format="auto", settings=None, **variables):
        """In a process of its own, since the client reads its environment as it is imported."""
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_HOME": str(tmp_path / "home"), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.requests.clear()
        command = [sys.executable, "-c", OPEN, name, load_format, json.dumps(settings or {})]
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True, check=True)

    server.open = open_model
    server.fetched = lambda: {path.rpartition("/")[2] for verb, path in server.requests if "/resolve/" in path}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_needed_files_are_fetched_and_only_once(hub, folder, tmp_path):
    shard(folder)
    needed = {path.name for path in folder.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "README.md"):
        (folder / name).write_text("not needed")
    first = hub.open("acme/tiny")
    assert first.stdout == "opened with the client\n"
    assert "Downloading acme/tiny: 100%" in first.stderr and "\r" not in first.stderr
    assert hub.fetched() == needed

    assert hub.open("acme/tiny").stdout == "opened without the client\n"
    assert hub.requests == []

    next(tmp_path.glob("home/hub/*/snapshots/*/tokenizer.json")).unlink()
    assert "HF_HUB_OFFLINE is set: unset it (the cached copy lacks tokenizer.json)" in (
        hub.open("acme/tiny", HF_HUB_OFFLINE="1").stdout
    )
    assert hub.open("acme/tiny").stdout.startswith("opened")


def test_a_revision_is_fetched_into_the_download_folder_and_found_there(hub, tmp_path):
    settings = {"revision": "v2", "download_dir": str(tmp_path / "mine")}
    assert hub.open("acme/tiny", settings=settings).stdout == "opened with the client\n"
    assert (tmp_path / "mine/models--acme--tiny/snapshots" / ("b" * 40) / "model.safetensors").exists()
    for revision in ("v2", "b" * 40):
        assert hub.open("acme/tiny", settings=settings | {"revision": revision}).stdout == "opened without the client\n"
    assert "no branch, tag or commit v3" in hub.open("acme/tiny", settings={"revision": "v3"}).stdout


def test_a_branch_that_moves_during_a_download_gives_the_files_of_one_commit(hub, tmp_path):
    hub.main = (f"{number:040x}" for number in itertools.count(1))
    assert hub.open("acme/tiny").stdout == "opened with the client\n"
    (snapshot,) = tmp_path.glob("home/hub/*/snapshots/*")
    assert (snapshot.parents[1] / "refs/main").read_text() == snapshot.name
    assert hub.open("acme/tiny").stdout == "opened without the client\n"


def test_only_the_tokenizer_of_another_model_is_fetched(hub, folder):
    assert hub.open(str(folder), settings={"tokenizer": "acme/tiny"}).stdout.startswith("opened")
    assert "tokenizer.json" in hub.fetched() and not hub.fetched() & {"config.json", "model.safetensors"}


def test_dummy_weights_are_not_downloaded_until_real_ones_are_wanted(hub):
    assert hub.open("acme/tiny", "dummy").stdout.startswith("opened")
    assert "model.safetensors" not in hub.fetched()
    assert hub.open("acme/tiny").stdout.startswith("opened")
    assert "model.safetensors" in hub.fetched()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", {"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is not supported"),
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "W4A8_AWQ"}},
            "modelopt as W4A8_AWQ are not supported",
        ),
        ("quantize_config.json", {"bits": 3}, "gptq at 3 bits are not supported"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, folder, name, content, message):
    (folder / name).write_text(json.dumps(content))
    assert message in hub.open("acme/tiny").stdout
    assert not hub.fetched() & {"model.safetensors", "tokenizer.json"}


def test_mistrals_own_copy_of_the_weights_is_used_if_the_cache_has_it(hub, folder, tmp_path):
    edit_config(folder, architectures=["MistralForCausalLM"])
    consolidate(folder)
    shard(folder)
    repository = tmp_path / "home/hub/models--acme--tiny"
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    shutil.copy(folder / "consolidated.safetensors", snapshot)
    assert hub.open("acme/tiny").stdout == "opened with the client\n"
    assert "tokenizer.json" in hub.fetched() and not any(name.endswith(".safetensors") for name in hub.fetched())
    assert hub.open("acme/tiny").stdout == "opened without the client\n"


@pytest.mark.parametrize(("name", "remedy"), [("acme/tniy", "check the spelling"), ("acme/gated", "accept its terms")])
def test_a_model_that_cannot_be_had_gets_a_remedy(hub, name, remedy):
    assert remedy in hub.open(name).stdout


def test_a_wrong_path_is_not_taken_for_a_hub_name(folder):
    with pytest.raises(StartupError, match="there is no folder"):
        opened(folder / "absent")
    with pytest.raises(StartupError, match=r"is a file: give .* the folder"):
        opened(folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"config\.json is missing"):
        opened(folder.parent)


def test_a_repository_of_gguf_files_says_how_to_serve_one(hub, folder):
    (folder / "config.json").unlink()
    for kind in ("F16", "Q4_K_M"):
        (folder / f"tiny-{kind}.gguf").touch()
    assert "such as acme/tiny:Q4_K_M" in hub.open("acme/tiny").stdout
