import random
from dataclasses import replace

import pytest

from octavo.engine.probes import probe
from octavo.scheduler.cost_model import CostModel, StepLoad
from tests.engine.fake import FakeExecutor, cpu_seconds, gpu_seconds


def decode(sequences, context=100):
    return StepLoad(sequences, sequences, sequences, sequences * context, sequences * context)


def true_seconds(machine, load):
    return machine(load.rows, load.logit_rows, load.pairs)


def probed(machine):
    fake = FakeExecutor(seconds=machine)
    return probe(fake, lambda: fake.now), fake


@pytest.mark.parametrize("machine", [cpu_seconds, gpu_seconds])
def test_a_fifth_of_a_second_of_probes_finds_the_knee(machine):
    cost, fake = probed(machine)
    assert sum(fake.durations[1:]) <= 0.21
    for load in (decode(1), decode(8), decode(100), StepLoad().with_span(0, 400, 1), decode(1, 1000)):
        assert cost.seconds(load) == pytest.approx(true_seconds(machine, load), rel=0.25)


def test_a_slow_model_is_probed_only_four_times():
    _, fake = probed(lambda *work: 30 * cpu_seconds(*work))
    assert len(fake.durations) == 4


def test_a_slow_models_times_are_reused_until_its_speed_changes(tmp_path, monkeypatch):
    def start(slowdown=30, model_key="a", stalled_step=None):
        def machine(*work):
            return slowdown * cpu_seconds(*work) * (10 if len(fake.durations) == stalled_step else 1)

        fake = FakeExecutor(seconds=machine)
        fake.device = replace(fake.device, model_key=model_key)
        cost = probe(fake, lambda: fake.now)
        assert cost.seconds(decode(4, 1)) == pytest.approx(slowdown * true_seconds(cpu_seconds, decode(4, 1)), rel=0.25)
        return len(fake.durations)

    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path))
    assert [start(stalled_step=3), start(), start(33), start(stalled_step=0)] == [7, 1, 1, 2]
    [path] = (tmp_path / "tuning").iterdir()
    for damaged in ("", "[]", "{}", "[[0, 0, 1]]", "[[1, 1, 0]]"):
        path.write_text(damaged)
        assert [start(), start()] == [7, 1]
    assert [start(model_key="b"), start(60), start(60), start()] == [7, 8, 1, 8]


def test_a_fast_models_times_are_not_kept_after_a_stall(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path))
    fake = FakeExecutor(seconds=lambda *work: cpu_seconds(*work) * (30 if len(fake.durations) < 4 else 1))
    fake.device = replace(fake.device, model_key="a")
    cost, prefill = probe(fake, lambda: fake.now), StepLoad().with_span(0, 400, 1)
    assert not list(tmp_path.iterdir())
    assert cost.seconds(prefill) == pytest.approx(true_seconds(cpu_seconds, prefill), rel=0.25)


def test_attention_is_learned_from_noisy_steps_with_stalls():
    (cost, _), rng = probed(cpu_seconds), random.Random(0)
    for _ in range(600):
        load = decode(rng.choice([1, 8, 40]), rng.randint(50, 3000))
        if rng.random() < 0.5:
            load = load.with_span(rng.randint(0, 4000), rng.randint(2, 300), 1)
        cost.observe(load, true_seconds(cpu_seconds, load) * rng.uniform(0.95, 1.05) * rng.choice([1] * 19 + [30]))
    for load in (decode(1), decode(40, 2000), decode(8).with_span(3500, 60, 1)):
        assert cost.seconds(load) == pytest.approx(true_seconds(cpu_seconds, load), rel=0.15)


def test_a_long_run_of_one_shape_keeps_what_is_known_of_others():
    cost, _ = probed(cpu_seconds)
    for _ in range(4000):
        cost.observe(decode(1), true_seconds(cpu_seconds, decode(1)))
    assert cost.seconds(decode(100)) == pytest.approx(true_seconds(cpu_seconds, decode(100)), rel=0.25)


def test_the_model_follows_a_machine_that_slows_down():
    cost, _ = probed(cpu_seconds)
    loads = [decode(8), decode(8).with_span(100, 80, 1)]
    for load in loads * 300:
        cost.observe(load, 2 * true_seconds(cpu_seconds, load))
    for load in loads:
        assert cost.seconds(load) == pytest.approx(2 * true_seconds(cpu_seconds, load), rel=0.25)


@pytest.mark.parametrize("seed", range(20))
def test_more_work_never_looks_cheaper_whatever_was_measured(seed):
    rng = random.Random(seed)
    loads = [decode(rng.randint(1, 99)).with_span(rng.randint(0, 999), rng.randint(1, 999), 1) for _ in range(seed + 1)]
    cost = CostModel((load, rng.choice([0, rng.random(), 100 * rng.random()])) for load in loads)
    times = [cost.seconds(decode(3).with_span(500, length, 1)) for length in range(1, 2000, 37)]
    assert times == sorted(times) and times[0] > 0 and times[-1] < 1e6


def test_the_longest_span_is_the_last_within_the_budget():
    cost, _ = probed(cpu_seconds)
    length = cost.longest_span(decode(8), 0, 2000, False, 0.05)
    assert cost.seconds(decode(8).with_span(0, length, 1)) <= 0.05 < cost.seconds(decode(8).with_span(0, length + 1, 1))
