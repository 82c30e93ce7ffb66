"""What the last release stored still opens. Commit e01d91a wrote the samples, so never write them again."""

import asyncio
import json
import shutil
from pathlib import Path

import numpy as np
import redis

from octavo.admission.rate_limiter import Charge, TenantUsage
from octavo.admission.redis_limiter import RedisRateLimiter
from octavo.admission.tenants import Tenant, TenantRegistry
from octavo.backends.cpu import weight_cache
from octavo.cli import main
from octavo.config.server_settings import FrontendSettings
from tests.gateway.test_rate_limiter import needs_redis, redis_at

SAMPLES = Path(__file__).with_name("samples")


def test_the_tenants_file_gives_the_same_keys_and_limits(monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "sk-two")
    registry = TenantRegistry(FrontendSettings(tenants=str(SAMPLES / "tenants.yaml")))
    for tenant in map(registry.find, (b"sk-one", b"sk-two")):
        assert (tenant.name, tenant.weight, tenant.cache_group, tenant.max_tokens) == ("search", 2, "support", 512)
        assert (tenant.tokens_per_minute, tenant.requests_per_minute, tenant.max_concurrent) == (20_000, 600, 8)
    assert registry.find(b"secret").role == "metrics"


def test_bench_results_make_a_report_and_a_plan(tmp_path, capsys):
    steady, sweep, report = str(SAMPLES / "steady.json"), str(SAMPLES / "sweep.json"), tmp_path / "report.html"
    assert main(["bench", "report", steady, sweep, "--html", str(report)]) == 0
    assert "5.06" in report.read_text() and "6.34" in report.read_text()  # each one's requests a second
    capsys.readouterr()
    assert main(["plan", "--sweep", sweep, "--request-rate", "10"]) == 0
    assert "6.34" in capsys.readouterr().out


@needs_redis
def test_usage_and_spent_limits_in_redis_still_count(tmp_path, monkeypatch):
    monkeypatch.setattr("octavo.admission.redis_limiter._TIMEOUT", 60)

    async def read(url):
        limiter, tenant = RedisRateLimiter(url), Tenant("search", requests_per_minute=1)
        try:
            return await limiter.shared_usage(tenant), await limiter.charge(tenant, Charge("a", requests=1))
        finally:
            await limiter._redis.aclose(close_connection_pool=True)

    with redis_at(tmp_path) as url, redis.from_url(url) as client:
        for key, fields in json.loads((SAMPLES / "redis.json").read_text()).items():
            # The sample's bucket has refilled since.
            spent = {"requests": 100, "updated": client.time()[0]} if "updated" in fields else {}
            assert spent.keys() <= fields.keys()
            client.hset(key, mapping=fields | spent)
        usage, balance = asyncio.run(read(url))
    assert usage == TenantUsage(requests=3, prompt_tokens=24, completion_tokens=12)
    assert balance.exceeded == "requests_per_minute"


def test_a_weight_cache_entry_is_read_or_left_to_be_rebuilt(tmp_path):
    path, memory = Path(shutil.copy(SAMPLES / "entry.packed", tmp_path)), np.zeros(64, np.uint8)
    [entry] = weight_cache.list_entries(tmp_path)
    assert weight_cache.read_entry(path, memory, 1) == entry.usable
    assert not entry.usable or (entry.model, memory.tolist()) == ("some/model", list(range(64)))
