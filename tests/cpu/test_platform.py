import os

import pytest

from octavo.core.platform import usable_cores, usable_memory

VERSION_2 = {
    "proc/self/cgroup": "0::/pods/one\n",
    "sys/fs/cgroup/pods/one/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pods/one/memory.max": f"{3 << 30}\n",
    "sys/fs/cgroup/pods/cpu.max": "150000 100000\n",
    "sys/fs/cgroup/pods/memory.max": "max\n",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{3 << 30}\n",
}
UNLIMITED = VERSION_1_IN_A_CONTAINER | {
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
}
TWO_THREADS_A_CORE = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 24},{cpu % 24 + 24}\n"
    for cpu in range(48)
}


@pytest.mark.parametrize(
    ("files", "cores", "gibibytes"),
    [
        (VERSION_2, 2, 3),
        (VERSION_1_IN_A_CONTAINER, 2, 3),
        (UNLIMITED, 48, 256),
        ({}, 48, 256),
        (TWO_THREADS_A_CORE, 24, 256),
    ],
)
def test_threads_and_memory_follow_the_tightest_limit(tmp_path, monkeypatch, files, cores, gibibytes):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(48)), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64 << 20, "SC_PAGE_SIZE": 4096}.get)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (cores, gibibytes << 30)
