"""`--data-parallel-size`, seen from outside."""

import json
import os
import re
import signal
import socket
import stat
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from safetensors.numpy import save_file

from octavo.cli import main
from octavo.server.data_parallel import merge_metrics
from tests.data_parallel.helpers import (
    LONG,
    REPLICA_FLAGS,
    body,
    client,
    complete,
    frozen,
    generated,
    resumed,
    samples,
    stream,
)
from tests.data_parallel.network import answers, wait_for
from tests.tensor_parallel.processes import alive, octavo, ranks_under

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="processes are found through /proc")

FLAGS = " ".join(["-dp 2", *REPLICA_FLAGS])


def replicas_of(server):
    lists = Path(f"/proc/{server.process.pid}/task").glob("*/children")
    return sorted(int(pid) for path in lists for pid in path.read_text().split())


def listener_at(url):
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(url.removeprefix("unix:"))
        return struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def write_adapter(folder):
    """By hand, since importing PEFT takes longer than these tests."""
    folder.mkdir()
    name, draw = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight", np.random.default_rng(0).random
    weights = {name.format("A"): draw((8, 128), np.float32), name.format("B"): draw((128, 8), np.float32)}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@contextmanager
def serving(model, folder, flags="", key=None):
    """A killed server leaves its folder of sockets, so that lies in the test's."""
    with (
        octavo(f"serve {model} {FLAGS} {flags}", folder / "log", TMPDIR=str(folder)) as server,
        client(server.ready().address, key) as server.http,
    ):
        yield server


@pytest.fixture(scope="module")
def server(long_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dp")
    (folder / "tenants.yaml").write_text("tenants: [{name: app, keys: [apps-key], max_tokens: 5}]")
    flags = f"--tenants {folder / 'tenants.yaml'} --admin-key admins-key --hf-token hubs-key"
    flags += f" --enable-lora --lora-dir {folder} --lora-modules early={write_adapter(folder / 'adapter')}"
    with serving(long_llama, folder, flags, "admins-key") as started:
        yield started


def test_each_replica_has_its_own_cores_and_its_own_series(server):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: complete(server.http, 100, f"{number} names"), range(8)))
    tokens = wait_for(lambda: sum((now := generated(server.http)).values()) == 800 and now)
    assert sorted(tokens) == ["0", "1"] and all(tokens.values())
    page = server.http.get("/metrics").text
    families = re.findall(r"^# TYPE (\S+)", page, re.MULTILINE)
    series = [line.rpartition(" ")[0] for line in page.splitlines() if not line.startswith("#")]
    assert len(set(families)) == len(families) and len(set(series)) == len(series)
    first, second = map(os.sched_getaffinity, replicas_of(server))
    assert first.isdisjoint(second) or len(os.sched_getaffinity(0)) == 1


def test_the_front_holds_the_keys_and_the_tenants(server):
    assert answers(f"{server.address}/v1/models") == answers(f"{server.address}/metrics") == 401
    with client(server.address, "apps-key") as http:
        assert http.post("/v1/completions", json=body(50)).json()["usage"]["completion_tokens"] == 5
        assert http.post("/v1/completions", json=body(5) | {"model": "other"}).status_code == 404
    for pid in replicas_of(server):
        assert not re.search(rb"\w+s-key", Path(f"/proc/{pid}/cmdline").read_bytes())
    for replica in server.http.get("/admin/replicas").json()["data"]:
        path = Path(replica["replica"].removeprefix("unix:"))
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), trust_env=False) as direct:
            key = {"authorization": "Bearer admins-key"}
            assert direct.get("http://localhost/v1/models", headers=key).status_code == 401


def test_a_killed_replica_is_replaced_while_the_other_carries_its_stream(server):
    """Its successor has the adapters that the other has."""
    http, replicas = server.http, set(replicas_of(server))

    def listed():
        return http.get("/admin/replicas").json()["data"]

    def kill_the_busy_one():
        with frozen(*replicas):
            (busy,) = (listener_at(one["replica"]) for one in listed() if one["in_flight"])
        os.kill(busy, signal.SIGKILL)
        replicas.remove(busy)

    changes = [("load", "late", "adapter"), ("load", "lost", "absent"), ("unload", "early", None)]
    sent = [http.post(f"/v1/{verb}_lora_adapter", json={"lora_name": n, "lora_path": p}) for verb, n, p in changes]
    assert [one.status_code for one in sent] == [200, 404, 200]
    assert stream(http, LONG, at_first_text=kill_the_busy_one) == complete(http, LONG)
    assert resumed(http) == 1
    wait_for(lambda: len(generated(http)) == 2, "the new replica")
    assert sorted(one.value for one in samples(http, "octavo_replica_restarts_total")) == [0, 1]
    assert replicas < set(replicas_of(server)) and len(replicas_of(server)) == 2
    assert [one["models"] for one in listed()] == [["tiny", "late"]] * 2 and "has missed" not in server.log


def test_sigterm_lets_a_stream_finish_and_leaves_nothing(server):
    """The last to use the server."""
    replicas = replicas_of(server)
    folder = Path(server.http.get("/admin/replicas").json()["data"][0]["replica"].removeprefix("unix:")).parent
    assert stream(server.http, LONG, at_first_text=server.process.terminate)
    assert server.process.wait(60) == 0
    assert not any(map(alive, replicas)) and not folder.exists()
    assert "Traceback" not in server.log and "Unclosed" not in server.log


def test_replicas_with_ranks_end_with_a_killed_parent(tiny_llama, tmp_path):
    with serving(tiny_llama, tmp_path, "-tp 2 --dtype float32") as server:
        assert len({complete(server.http, 8) for _ in range(2)}) == 1
        processes = [*replicas_of(server), *ranks_under(server.process.pid)]
        assert len(processes) == 4
        folder = Path(os.fsdecode(Path(f"/proc/{processes[0]}/cmdline").read_bytes().split(b"\0")[4]))
        assert (folder / "0.sock").exists()
        server.process.kill()
        wait_for(lambda: not any(map(alive, processes)), "the children to end", 30)
        assert not folder.exists()


def test_a_failed_start_is_reported_once(tiny_llama, tmp_path):
    with octavo(f"serve {tiny_llama} {FLAGS} --max-model-len 9999", tmp_path / "log") as server:
        assert server.process.wait(120) == 1
    assert server.log.count("is made for at most 2048") == 1 and "Traceback" not in server.log


@pytest.mark.parametrize(("flags", "complaint"), [("", "already in use"), ("-tp 2 --nnodes 2", "cannot span")])
def test_refusals_come_before_any_replica(flags, complaint, capsys, monkeypatch):
    monkeypatch.setattr("octavo.server.data_parallel.LocalLauncher", None)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert main(f"serve any {FLAGS} --host 127.0.0.1 --port {busy.getsockname()[1]} {flags}".split()) == 1
    assert complaint in capsys.readouterr().err


def test_labels_that_users_chose_stay_as_they_are():
    head, odd = "# HELP a An a.\n# TYPE a gauge\n", 'name="x,engine=\\"0\\" {\\n# HELP b\u2028"'
    page = f'{head}a{{{odd},engine="0"}} 1\na{{{odd}}} 2\na 3\n# HELP own Own.\n# TYPE own gauge\nown 4\n'
    own = "# HELP own Own.\n# TYPE own gauge\nown 5\n"
    lines = [f'a{{{odd},engine="{n}"}} 1\na{{engine="{n}",{odd}}} 2\na{{engine="{n}"}} 3\n' for n in (0, 7)]
    assert merge_metrics(own, {7: page, 0: page}) == own + head + "".join(lines)
