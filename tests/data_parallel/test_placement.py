import os
import random

import pytest

from octavo.config.settings import EngineSettings
from octavo.core import platform
from octavo.core.errors import StartupError
from octavo.distributed import replicas
from octavo.distributed.placement import partition_cpus
from octavo.distributed.replicas import partition_host


def machine(folder, nodes, cores):
    """Numbered as Linux does: the second threads of all cores follow the first."""
    total = nodes * cores
    for cpu in range(2 * total):
        (folder / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / f"cpu{cpu}/node{cpu % total // cores}").mkdir()
        (folder / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % total},{cpu % total + total}\n")
    return folder


def test_replicas_get_whole_cores_of_one_node(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "_TOPOLOGY", machine(tmp_path, nodes=2, cores=4))

    def shared(replicas):
        return [sorted(cpus) for cpus in partition_cpus(range(16), replicas)]

    assert shared(2) == [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]
    assert shared(3) == [[0, 1, 8, 9], [2, 3, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]
    assert sorted(shared(16)) == [[cpu] for cpu in range(16)]


def test_any_mask_is_shared_without_overlap_while_there_are_cpus(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "_TOPOLOGY", machine(tmp_path, nodes=4, cores=3))
    draws = random.Random(0)
    for _ in range(150):
        allowed, replicas = draws.sample(range(24), draws.randint(1, 24)), draws.randint(1, 14)
        given = partition_cpus(allowed, replicas)
        used = [cpu for cpus in given for cpu in cpus]
        assert len(given) == replicas and all(given) and set(used) <= set(allowed)
        assert len(used) == len(set(used)) or replicas > len(allowed)
        if replicas >= len({cpu % 12 // 3 for cpu in allowed}):
            assert all(len({cpu % 12 // 3 for cpu in cpus}) == 1 for cpus in given)


def test_a_quota_and_the_memory_are_divided(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(1000, 1048)), raising=False)
    monkeypatch.setattr(platform, "usable_cores", lambda: 6)
    given = partition_host(EngineSettings(model="any", device="cpu"), 2)
    assert [(len(share.cpus), share.threads, share.memory_fraction) for share in given] == [(24, 3, 0.5)] * 2


def test_each_replica_sees_only_its_own_gpus(monkeypatch):
    monkeypatch.setattr(replicas, "choose_device", lambda asked: "cuda")
    monkeypatch.setattr(replicas, "count_gpus", lambda: 5)
    engine = EngineSettings(model="any", tensor_parallel_size=2)

    def visible():
        return [share.env["CUDA_VISIBLE_DEVICES"] for share in partition_host(engine, 2)]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible() == ["0,1", "2,3"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, 3,GPU-ab,1,0")
    assert visible() == ["7,3", "GPU-ab,1"]
    with pytest.raises(StartupError, match=r"needs 6 GPUs.* 5 can be seen: lower it to 2"):
        partition_host(engine, 3)


def test_vllms_variable_lists_the_cores_of_every_rank(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    engine = EngineSettings(model="any", device="cpu", tensor_parallel_size=2)
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "0-1|2-3|4,6|7")
    second = partition_host(engine, 2)[1]
    assert (second.cpus, second.env) == ((4, 6, 7), {"VLLM_CPU_OMP_THREADS_BIND": "4,6|7"})
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "0|1|2|9")
    with pytest.raises(StartupError, match="core 9"):
        partition_host(engine, 2)
