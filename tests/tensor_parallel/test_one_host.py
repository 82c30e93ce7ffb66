"""Ranks as real processes, joined by Gloo."""

import os
import signal
import socket
from contextlib import ExitStack, closing
from unittest import mock

import numpy as np
import pytest

from octavo.cli import main
from octavo.config.vllm_flags import engine_settings
from octavo.core.errors import DeviceMemoryError, EngineError, StartupError
from octavo.core.executor import DeviceInfo
from octavo.distributed import open_executor
from octavo.distributed.tensor_parallel import worker
from octavo.distributed.tensor_parallel.executor import ParallelExecutor
from octavo.loader import open_checkpoint
from tests.support import VOCABULARY, plan_of, score
from tests.tensor_parallel.processes import SMALL, alive, octavo, ranks_under, until

TOKENS = np.random.default_rng(7).integers(VOCABULARY, size=70).tolist()


def opened(folder, **keywords):
    fixed = {"device": "cpu", "dtype": "float32", "threads": 1, "num_gpu_blocks_override": 32}
    settings = engine_settings(model=folder, **fixed | keywords)
    return closing(open_executor(open_checkpoint(settings), settings))


def test_two_ranks_match_one_until_one_is_killed(tiny_llama):
    mask = os.sched_getaffinity(0)
    with opened(tiny_llama) as one, opened(tiny_llama, tensor_parallel_size=2) as two:
        np.testing.assert_allclose(score(two, TOKENS, VOCABULARY), score(one, TOKENS, VOCABULARY), rtol=0, atol=1e-4)
        assert two.failure is None and os.sched_getaffinity(0) == mask
        (rank,) = ranks_under(os.getpid())
        assert len(os.sched_getaffinity(rank)) == max(len(mask) // 2, 1)
        os.kill(rank, signal.SIGKILL)
        with pytest.raises(EngineError, match="rank 1 was lost"):
            score(two, TOKENS, VOCABULARY)
        assert "rank 1 was lost" in two.failure


@pytest.mark.parametrize(
    ("error", "lost", "raised", "message"),
    [
        (RuntimeError("connection reset"), "rank 1 was lost", EngineError, "rank 1 was lost"),
        (DeviceMemoryError("full"), None, EngineError, "rank 0 failed in a step .*full"),
        (RuntimeError("a bug"), None, RuntimeError, "a bug"),
    ],
)
def test_a_failed_step_ends_all_ranks_and_only_a_bug_keeps_its_traceback(error, lost, raised, message):
    share, group = mock.Mock(), mock.Mock()
    share.executor.device, share.executor.submit.side_effect = DeviceInfo("cuda", "a card", "", False), error
    group.transport.failure = None
    group.transport.diagnose = lambda: setattr(group.transport, "failure", lost)
    executor = ParallelExecutor(share, group, ExitStack())
    with pytest.raises(raised, match=message) as caught:
        executor.submit(plan_of(TOKENS, 0, range(5)))
    assert caught.type is raised and caught.value.__cause__ is None
    assert "must be restarted" in executor.failure and group.transport.close.called


def test_a_following_host_ends_well_when_the_first_does(tiny_llama, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        line = f"serve {tiny_llama} {SMALL} -tp 2 --nnodes 2 --master-port {free.getsockname()[1]}"
    with octavo(line, tmp_path / "0") as first, octavo(f"{line} --node-rank 1 --headless", tmp_path / "1") as second:
        assert first.ready().complete()[0] == first.ask("/health")[0] == 200
        first.process.terminate()
        assert (first.process.wait(60), second.process.wait(60)) == (0, 0), first.log + second.log


def test_a_following_host_refuses_replicas_as_the_first_does(tiny_llama, monkeypatch, capsys):
    monkeypatch.setattr(
        "octavo.distributed.tensor_parallel.worker.run_headless", lambda settings: None
    )  # it would wait for host 0
    assert main(f"serve {tiny_llama} -tp 2 --nnodes 2 --node-rank 1 -dp 2".split()) == 1
    assert "cannot span --nnodes" in capsys.readouterr().err


def test_no_rank_outlives_a_first_that_is_killed_before_they_meet(tiny_llama, tmp_path):
    with octavo(f"serve {tiny_llama} -tp 2 {SMALL}", tmp_path / "log") as server:
        (rank,) = until(lambda: ranks_under(server.process.pid))
    until(lambda: not alive(rank), 30)


def test_a_busy_master_port_is_named(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with pytest.raises(StartupError, match=f"port {port} .* free --master-port"):
            opened(tiny_llama, tensor_parallel_size=2, nnodes=2, master_port=port)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tensor_parallel_size": 0}, "at least 1"),
        ({"tensor_parallel_size": 3, "nnodes": 2}, "multiple of --nnodes"),
        ({"tensor_parallel_size": 2, "nnodes": 2, "node_rank": 2}, "below --nnodes"),
        ({"tensor_parallel_size": 2, "nnodes": 2, "distributed_executor_backend": "ray"}, "Ray chooses the hosts"),
        ({"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}, "one of mp, ray"),
        ({"headless": True}, "--node-rank above 0"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(keywords, message):
    with pytest.raises(StartupError, match=message):
        engine_settings(model="m", **keywords)


@pytest.mark.parametrize("backend", ["mp", "uni", "external_launcher", "None"])
def test_vllms_other_backends_are_accepted_for_one_rank(backend):
    assert engine_settings(model="m", distributed_executor_backend=backend).distributed_executor_backend == "mp"


def seated(**keywords):
    settings = engine_settings(model="m", **{"device": "cpu", "tensor_parallel_size": 2} | keywords)
    return worker.local_ranks(settings, ("127.0.0.1", 1), "127.0.0.1")


def test_ranks_share_a_hosts_memory_and_cores_by_numa_node(tmp_path, monkeypatch):
    for cpu in range(8):  # the nodes alternate, and a core's threads are four apart
        (tmp_path / f"cpu{cpu}/node{cpu % 2}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology").mkdir()
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}")
    monkeypatch.setattr("octavo.core.platform._TOPOLOGY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr("octavo.core.platform.usable_cores", lambda: 8)
    shares = [(seat.cpus, seat.settings.threads, seat.settings.gpu_memory_utilization) for seat in seated()]
    assert shares == [((0, 4, 2, 6), 4, 0.46), ((1, 5, 3, 7), 4, 0.46)]
    assert [seat.cpus for seat in seated(threads=5)] == [(), ()]
    assert [seat.rank for seat in seated(tensor_parallel_size=4, nnodes=2, node_rank=1)] == [2, 3]
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "0-2|7")
    assert [(seat.cpus, seat.settings.threads) for seat in seated()] == [((0, 1, 2), 3), ((7,), 1)]


def test_ranks_take_a_gpu_each(monkeypatch):
    monkeypatch.setattr(worker, "count_gpus", lambda: 2)
    assert [seat.gpu for seat in seated(device="cuda", tensor_parallel_size=4, nnodes=2, node_rank=1)] == [0, 1]
    with pytest.raises(StartupError, match="4 ranks on this host need a GPU each, but it has 2"):
        seated(device="cuda", tensor_parallel_size=4)
