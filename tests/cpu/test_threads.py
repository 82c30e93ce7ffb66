"""What differs between machines: the tuning, the number of threads and NUMA nodes. None may change a bit."""

import json
import os
from functools import partial
from itertools import count, permutations, product
from types import SimpleNamespace

import numpy as np
import pytest

from octavo.backends.cpu import load, numa, tuning
from octavo.backends.cpu._native import WeightFormat
from octavo.config.settings import EngineSettings
from octavo.core import platform
from octavo.core.batch import ForwardBatch, full_block_table_updates, state_slots_in_place
from octavo.loader import open_checkpoint
from octavo.models import build_program
from tests.cpu.helpers import ints
from tests.data_parallel.test_placement import machine

SMALL = {"model_type": "llama", "hidden_size": 352, "intermediate_size": 1000, "num_attention_heads": 11}
# One layer of each kind, as narrow as a model of 2B parameters.
WIDE = {"hidden_size": 2048, "intermediate_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 8}
HYBRID = WIDE | {
    "model_type": "qwen3_5_moe_text",
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "head_dim": 128,
    "linear_num_value_heads": 16,
    "num_experts": 8,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}


def load_dummy(folder, config, **settings):
    common = {"vocab_size": 4096, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(common | config))
    settings = EngineSettings(model=str(folder), load_format="dummy", num_gpu_blocks_override=256, **settings)
    checkpoint = open_checkpoint(settings)
    return load(build_program(checkpoint.config), checkpoint.weights, settings, 4096)


def logits(executor, rows, start=0):
    starts, lengths, tokens = ints([start]), ints([rows]), ints(range(rows))
    states = state_slots_in_place(starts, lengths) if executor.capacity.states else (None, None)
    tables = full_block_table_updates(ints([range(256)]))
    executor.submit(ForwardBatch(tokens, starts, lengths, *tables, tokens, None, (), *states))
    return executor._loaded.results[:rows, :4096].copy()


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_no_tuning_changes_a_bit(isa, tmp_path, quantization):
    executor = load_dummy(tmp_path, SMALL, quantization=quantization, threads=3)
    expected = logits(executor, 30)
    for streams, tile_rows, streamed_rows, rows in product((1, 2, 4), (3, 8, 12), (2, 12), (1, 4, 10, 30)):
        reading = {"streams": streams, "ahead": 512 * rows, "block_streams": streams}
        executor._loaded.runtime.tuning = reading | {"tile_rows": tile_rows, "streamed_rows": streamed_rows}
        np.testing.assert_array_equal(logits(executor, rows), expected[:rows])


def test_the_tuning_is_measured_once_and_again_if_its_file_is_damaged(tmp_path, cache, monkeypatch, caplog):
    def measures():
        caplog.clear()
        load_dummy(tmp_path, SMALL, threads=2)
        return "Tuned the kernels" in caplog.text

    caplog.set_level("INFO", "octavo")
    assert not measures()  # the model fits in the processor's caches
    monkeypatch.setattr(tuning, "_SAMPLE_BYTES", 1 << 20)
    monkeypatch.setattr(tuning, "_SECONDS", 0.01)
    monkeypatch.setattr(tuning, "_MIN_CPU_SHARE", 1000)
    assert not measures() and "is busy" in caplog.text
    monkeypatch.setattr(tuning, "_MIN_CPU_SHARE", 0)
    assert measures() and not measures()
    [path] = (cache.parent / "tuning").iterdir()
    stored = {"streams": 2, "ahead": 64, "block_streams": 1, "tile_rows": 8, "streamed_rows": 3}
    path.write_text(json.dumps(stored))
    assert load_dummy(tmp_path, SMALL, threads=2)._loaded.runtime.tuning == stored
    for damaged in ("", "[]", '{"streams": 99}', '{"streams": "4"}', '{"rivers": 4}'):
        path.write_text(damaged)
        assert measures()


def test_each_format_is_tuned_on_its_own_weights_or_takes_the_result_of_int8(tmp_path, cache, monkeypatch):
    def streams(**settings):
        return load_dummy(tmp_path, SMALL, threads=2, **settings)._loaded.runtime.tuning["streams"]

    found = {WeightFormat.int8: 1, WeightFormat.float32: 2}
    monkeypatch.setattr(tuning, "_search", lambda runtime, pieces, format: {"streams": found.pop(format)})
    monkeypatch.setattr(tuning, "_MIN_CPU_SHARE", 0)
    monkeypatch.setattr(tuning, "_SAMPLE_BYTES", 1 << 20)
    assert [streams(dtype="float32"), streams(), streams(dtype="float32")] == [2, 1, 2]
    monkeypatch.setattr(tuning, "_SAMPLE_BYTES", 1 << 30)
    assert streams(quantization="int4") == 1


def test_a_tuning_is_kept_if_the_threads_got_all_the_time_that_a_quota_allows(tmp_path, cache, monkeypatch):
    wall, cpu = count(), count(step=1.5)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=wall.__next__, process_time=cpu.__next__))
    monkeypatch.setattr(tuning, "_search", lambda *_: {"streams": 1})
    monkeypatch.setattr(tuning, "_SAMPLE_BYTES", 1 << 20)
    for quota, kept in ((2, False), (1.5, True)):
        monkeypatch.setattr(platform, "usable_cpu_time", lambda *_, quota=quota: quota)
        load_dummy(tmp_path, SMALL, threads=2)
        assert (cache.parent / "tuning").exists() == kept


@pytest.mark.parametrize(("costs", "expected"), [((1, 1.05, 0.9), 2), ((1, 1.1, 1.2), 0), ((1, 1, 1), 0)])
@pytest.mark.parametrize("seed", range(5))
def test_the_tuner_finds_the_fastest_choice_on_a_noisy_machine(monkeypatch, costs, expected, seed):
    rng, clock = np.random.default_rng(seed), SimpleNamespace(now=0)

    def piece(seconds, choice):
        bandwidth = 1 + 0.3 * np.sin(200 * clock.now + seed)
        stall = rng.exponential(0.003) * (rng.random() < 0.05)
        taken = seconds * costs[choice] * rng.lognormal(0, 0.03) * (1 + (clock.now > 0.1)) / bandwidth + stall
        clock.now += taken
        return taken

    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    pieces = [partial(piece, seconds) for seconds in rng.uniform(0.0003, 0.0007, 16)]
    assert tuning._fastest(pieces, range(3)) == expected


@pytest.mark.parametrize("megabytes", [(16, 24, 112, 56, 16, 120), (64, 16, 64, 448), (448,)])
def test_the_tuner_is_right_with_few_and_unequal_pieces(monkeypatch, megabytes):
    clock = SimpleNamespace(now=0)

    def piece(size, cost):
        clock.now += size * cost / 20_000
        return size * cost / 20_000

    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    for costs in permutations((0.8, 0.9, 1, 1.3)):
        assert tuning._fastest([partial(piece, size) for size in megabytes], costs) == 0.8


@pytest.mark.parametrize(
    ("config", "barriers", "small_loops"),
    [
        (WIDE | {"model_type": "llama"}, 7, 1),  # storing a key for each KV head
        # Also the convolution, the recurrent gates, and in each layer the shared expert's first matrix and
        # preparing the experts' inputs.
        (HYBRID, 24, 9),
    ],
)
def test_a_step_of_one_row_has_work_for_64_threads(tmp_path, config, barriers, small_loops):
    executor = load_dummy(tmp_path, config, threads=64)
    runtime = executor._loaded.runtime
    runtime.task_counts = []
    logits(executor, 1, start=2047)
    loops = [count for count in runtime.task_counts if count > 1]
    assert len(loops) <= barriers and sum(count < 64 for count in loops) <= small_loops


def test_the_threads_share_the_first_touch_of_new_kv_blocks(tmp_path):
    executor = load_dummy(tmp_path, SMALL | {"num_hidden_layers": 7}, threads=2)
    runtime = executor._loaded.runtime

    def loops_over_layers(start):
        runtime.task_counts = []
        logits(executor, 1, start)
        return runtime.task_counts.count(7)

    assert [loops_over_layers(start) for start in (0, 1, 1000, 0)] == [1, 0, 1, 0]


def test_threads_go_to_the_numa_nodes_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "_TOPOLOGY", machine(tmp_path, nodes=2, cores=4))
    monkeypatch.setattr(platform, "allowed_cpus", lambda: set(range(16)))
    assert [node.number for node in numa.nodes_of_threads(8)] == [0] * 4 + [1] * 4
    assert [node.number for node in numa.nodes_of_threads(6)] == [0] * 3 + [1] * 3
    assert numa.nodes_of_threads(4) == []


@pytest.mark.skipif(len(platform.allowed_cpus()) < 2, reason="needs two CPUs")
def test_pinned_threads_and_placed_weights_give_the_same_bits(tmp_path, monkeypatch):
    expected = logits(load_dummy(tmp_path, SMALL, threads=1), 30)
    first, second, *_ = sorted(platform.allowed_cpus())
    monkeypatch.setattr(platform, "cores_by_node", lambda allowed: {0: [[first]], 1: [[second]]})
    before = set(os.listdir("/proc/self/task"))
    executor = load_dummy(tmp_path, SMALL, threads=4)
    masks = [os.sched_getaffinity(int(thread)) for thread in set(os.listdir("/proc/self/task")) - before]
    assert (masks.count({first}), masks.count({second})) == (1, 2)
    for rows in (1, 3, 30):
        np.testing.assert_array_equal(logits(executor, rows), expected[:rows])
