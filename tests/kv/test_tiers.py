"""The host and disk tiers by themselves."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.engine.startup import check_settings
from octavo.kv import tiers
from octavo.kv.tiers import DiskTier, HostTier, TierEntry
from tests.kv.manual_io import entry_files
from tests.server.helpers import eventually

SIZE = 4000  # one disk block, with its header
NOW = time.time()


def entry(number, used=None):
    return TierEntry(bytes([number]), np.full(SIZE, number, np.uint8), NOW + (number if used is None else used))


def kept(tier):
    return [number for number in range(256) if tier.contains(bytes([number]))]


@pytest.mark.parametrize("kind", ["host", "disk"])
def test_a_full_tier_evicts_the_least_recently_used(kind, tmp_path):
    tier = HostTier(10 * SIZE) if kind == "host" else DiskTier(tmp_path, 10 * 4096, "model")
    tier.put([entry(number) for number in range(10)])
    assert tier.touch(b"\0", NOW + 50) and not tier.touch(b"absent", 50)
    tier.put([entry(10)])
    assert kept(tier) == [0, *range(3, 11)]
    assert (tier.get(b"\7", SIZE) == 7).all() and tier.get(b"\1", SIZE) is None


def test_writers_of_several_models_share_one_limit(tmp_path):
    def write(model):
        tier = DiskTier(tmp_path, 20 * 4096, model)
        for number in range(60):
            tier.put([entry(number)])
        return tier

    with ThreadPoolExecutor(3) as pool:
        writers = list(pool.map(write, "abc"))
    assert 18 <= len(entry_files(tmp_path)) <= 20
    assert all((tier.get(bytes([number]), SIZE) == number).all() for tier in writers for number in kept(tier))


def test_a_start_applies_a_lower_limit_and_removes_only_its_own_leftovers(tmp_path):
    (tier := DiskTier(tmp_path, 2**20, "model")).put([entry(number) for number in range(20)])
    for path in (tier.folder / "partial", tier.folder / "usage", tmp_path / "mine.kv"):
        path.write_text("junk")
    DiskTier(tmp_path, 10 * 4096, "other").put([])
    assert kept(tier) == list(range(11, 20))
    assert (tmp_path / "mine.kv").exists() and not (tier.folder / "partial").exists()


def test_entries_of_any_model_are_removed_after_a_week_without_use(tmp_path, monkeypatch):
    monkeypatch.setattr(tiers, "_SWEEP_SECONDS", 0.01)
    (tier := DiskTier(tmp_path, 2**20, "model")).put([entry(0), entry(1, -6 * 86400), entry(2, -8 * 86400)])
    idle = tiers.TieredStore([DiskTier(tmp_path, 2**20, "other")])
    eventually(lambda: kept(tier) == [0, 1])
    tier.touch(b"\1", NOW - 8 * 86400)
    eventually(lambda: kept(tier) == [0])
    idle.close()


def test_only_the_owner_can_read_entries_even_after_the_folder_was_deleted(tmp_path):
    (tmp_path / tiers.SUBFOLDER).mkdir()
    (tmp_path / tiers.SUBFOLDER).chmod(0o777)
    tier, umask = DiskTier(tmp_path, 2**20, "model"), os.umask(0)
    try:
        assert tier.folder.stat().st_mode & 0o777 == 0o700
        tier.folder.rmdir()
        tier.put([entry(1)])
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (tier.folder, *tier.folder.iterdir())] == [0o700, 0o600, 0o600]


@pytest.mark.parametrize(
    "change",
    [
        lambda own, other: b"",
        lambda own, other: own[:-1],
        lambda own, other: own[:-1] + b"x",
        lambda own, other: own[:8] + b"\xff" + own[9:],
        lambda own, other: other,
    ],
    ids=["empty", "cut", "changed", "another version", "another entry"],
)
def test_a_damaged_entry_is_a_miss_and_can_be_written_again(change, tmp_path, caplog):
    (tier := DiskTier(tmp_path, 2**20, "model")).put([entry(1), entry(2)])
    own, other = entry_files(tmp_path)
    own.write_bytes(change(own.read_bytes(), other.read_bytes()))
    assert tier.get(b"\1", SIZE) is None and tier.stats.read_errors == 1 and "damaged" in caplog.text
    tier.put([entry(1)])
    assert (tier.get(b"\1", SIZE) == 1).all()


def test_a_full_disk_warns_once_and_keeps_what_is_there(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tier := DiskTier(tmp_path, 2**20, "model")).put([entry(1)])
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        tier.put([entry(2)])
        tier.put([entry(3)])
    assert caplog.text.count("No space left") == 1 and tier.stats.write_errors == 2
    assert len(list(tier.folder.iterdir())) == 2
    assert tier.touch(b"\2", 0), "every hit would copy the whole prefix again, in vain"
    tier.put([entry(4)])
    assert not tier.touch(b"\2", 0)
    assert kept(tier) == [1, 4] and tier.stats.used_bytes == 2 * 4096


def test_a_folder_that_cannot_be_used_is_refused(tmp_path):
    (tmp_path / "file").touch()
    [problem] = check_settings(EngineSettings(model="m", kv_cache_dir=tmp_path / "file/below"))
    assert "a folder that you can write to" in problem
    assert (
        not check_settings(EngineSettings(model="m", kv_cache_dir=tmp_path / "new")) and len(os.listdir(tmp_path)) == 1
    )
    (tmp_path / tiers.SUBFOLDER).symlink_to(tmp_path)
    with pytest.raises(StartupError, match="is a link or belongs to another user"):
        DiskTier(tmp_path, 2**20, "model")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_cache_dir": ""}, "is empty"),
        ({"tensor_parallel_size": 2}, "does not work with --tensor-parallel-size"),
        ({"enable_prefix_caching": False}, "--no-enable-prefix-caching"),
        ({"load_format": "dummy"}, "needs a checkpoint"),
    ],
)
def test_conflicting_settings_are_refused(fields, message):
    with pytest.raises(StartupError, match=message):
        EngineSettings(model="m", **{"kv_cache_dir": "folder"} | fields)
