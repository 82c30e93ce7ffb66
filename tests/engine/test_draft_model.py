"""Draft models: on the fake executor for what is drafted when, and on the CPU backend for the real path."""

from contextlib import closing
from dataclasses import replace

import pytest

from octavo import LLM, SamplingParams
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.core.request import SamplingConfig
from octavo.distributed.loading import open_executor
from octavo.engine.startup import preflight
from octavo.loader import open_checkpoint
from tests.engine.fake import cpu_seconds, expected, gpu_seconds, outcome, request, start
from tests.support import tiny

NO_HABIT = {"habit": 0.0}  # the output never repeats, so every draft is the model's


def drafts_of(engine):
    drafts = [each for stats in engine.stats for each in stats.drafts]
    return sum(drafted for drafted, _ in drafts), sum(accepted for _, accepted in drafts)


def drafter_rows(engine):
    return sum(len(plan.tokens) for plan in engine.executor.drafter.executor.plans)


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("capacity", [{}, {"overlaps": True}, {"states": 64, "sequences": 8}, {"windows": (None, 24)}])
def test_a_drafter_with_the_right_keys_and_draws_is_always_right(capacity, temperature):
    engine, fake = start(draft_habit=0.0, **NO_HABIT, **capacity)
    first = request("a", 90, 80, sampling=SamplingConfig(temperature, seed=3))
    longer = replace(first, id="b", prompt_ids=(*first.prompt_ids, 1, 2, 3))
    events = engine.run([first, longer])
    assert [outcome(events[each.id]) for each in (first, longer)] == [expected(each, 0.0) for each in (first, longer)]
    drafted, accepted = drafts_of(engine)
    assert accepted == drafted > 80 and len(fake.plans) < 60


def test_the_drafter_reuses_a_cached_prefix_but_not_blocks_that_have_changed():
    engine, _ = start(draft_habit=0.0, blocks=30, **NO_HABIT)
    first = request("a", 320, 60)
    engine.run([first])
    before = drafter_rows(engine)
    engine.run([replace(first, id="again")])
    assert drafter_rows(engine) - before < 100
    engine.run([request("unrelated", 400, 1)])  # only the target overwrites the blocks
    engine.run(
        [
            request("b", 320, 60),
        ]
    )
    engine.run([replace(first, id="evicted")])
    drafted, accepted = drafts_of(engine)
    assert accepted == drafted > 160


def test_a_model_too_slow_for_many_probes_gets_drafts_from_its_first_request():
    engine, fake = start(draft_habit=0.0, seconds=lambda rows, *_: max(0.075, 0.008 * rows), **NO_HABIT)
    engine.run([request("a", 30, 60)])
    assert len(fake.plans) < 35


def test_a_crowd_costs_the_drafter_almost_nothing():
    def seconds(**drafter):
        engine, fake = start(**drafter, **NO_HABIT)
        began = fake.now
        engine.run([request(name, 16, 48) for name in range(100)])
        return fake.now - began

    assert seconds(draft_habit=0.0) < 1.02 * seconds()


def test_no_time_goes_to_drafts_for_which_a_recurrent_model_has_no_state_slots():
    def seconds(**drafter):
        engine, fake = start(states=4, sequences=3, **drafter, **NO_HABIT)
        began = fake.now
        engine.run([request(name, 20, 300) for name in range(3)])
        return fake.now - began

    assert seconds(draft_habit=0.0) < 1.02 * seconds()


def test_steps_still_overlap_past_the_drafters_context(monkeypatch):
    engine, _ = start(draft_habit=0.0, overlaps=True, seconds=gpu_seconds, **NO_HABIT)
    schedule, batches = engine._scheduler.schedule, []
    engine._scheduler._proposer._drafter.context = 64
    monkeypatch.setattr(engine._scheduler, "schedule", lambda now: batches.append(schedule(now)) or batches[-1])
    engine.run([request("a", 200, 300)])
    assert sum(batch.needs_sync for batch in batches if batch) < 30


def test_a_drafter_that_is_always_wrong_is_soon_left_alone():
    engine, fake = start(draft_habit=50.0, **NO_HABIT)
    began = fake.now
    engine.run([request("a", 20, 600)])
    assert fake.now - began < 1.1 * 600 * cpu_seconds(1, 1, 300)


@pytest.mark.parametrize("precision, acceptance", [({"quantization": "int8"}, 0.9), ({}, 0.2)])
@pytest.mark.parametrize("name", ["llama", "qwen3.5", "gemma4-moe"])
def test_a_model_drafts_for_itself_with_the_same_output(name, precision, acceptance, tmp_path, monkeypatch):
    family, config = tiny.RECENT_MODELS.get(name, (name, {}))
    folder = str(tiny.write_model(tmp_path, family, **config))
    # Decisions must not depend on this machine's timing, by which a drafter as large as its target never pays.
    monkeypatch.setattr("octavo.scheduler.cost_model.CostModel.seconds", lambda self, load: 1 + load.rows / 100)
    monkeypatch.setattr("octavo.engine.drafter.probe", lambda executor, clock: FreeSteps())
    prompts = ["The scope of a name " * 12, "A block is"]
    params = [SamplingParams(temperature=each, top_p=0.9, seed=1, max_tokens=60, ignore_eos=True) for each in (0, 0.9)]

    def generate(**settings):
        llm = LLM(folder, device="cpu", disable_log_stats=False, **settings)
        outputs = [output.outputs[0].token_ids for output in llm.generate(prompts, params)]
        return outputs, {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}

    drafted, metrics = generate(speculative_config={"model": folder, "num_speculative_tokens": 4, **precision})
    assert drafted == generate(speculation=False)[0]
    count = metrics["vllm:spec_decode_num_draft_tokens"]
    assert count > 66 and metrics["vllm:spec_decode_num_accepted_tokens"] > acceptance * count


class FreeSteps:
    def seconds(self, load):
        return 0.01

    def longest_span(self, load, start, maximum, scored, budget):
        return maximum

    def observe(self, load, seconds):
        pass


@pytest.mark.parametrize(
    "target, dtype, asked, used",
    [
        ({}, "auto", {}, "int4"),
        ({}, "auto", {"quantization": "int8"}, "int8"),
        ({}, "auto", {"quantization": "fp8"}, "int8"),
        ({}, "bfloat16", {}, "bfloat16"),
        ({"intermediate_size": 16384}, "auto", {}, "int8"),
        ({"family": "mixtral", "num_local_experts": 64, "num_experts_per_tok": 2}, "auto", {}, "int4"),
    ],
)
def test_a_draft_model_gets_4_bits_unless_it_is_tiny_beside_its_target(
    target, dtype, asked, used, tiny_llama, tmp_path
):
    config = {"model": str(tiny_llama), **asked}
    folder = str(tiny.write_model(tmp_path, **target))
    settings = EngineSettings(model=folder, device="cpu", dtype=dtype, speculative_config=config)
    with closing(open_executor(open_checkpoint(settings), settings)) as executor:
        assert executor.drafter.executor.device.precision.startswith(f"{used} weights")
        assert not executor.device.precision.startswith("int4")
    [fact] = [fact for fact in preflight(settings).facts if fact.startswith("Drafts come from")]
    assert fact.endswith(", in int4") == (used == "int4")


def test_a_drafter_with_another_vocabulary_is_refused(tiny_llama, tmp_path):
    other = tiny.write_model(tmp_path, vocab_size=2048)
    with pytest.raises(StartupError, match="same tokenizer"):
        LLM(str(tiny_llama), speculative_config={"model": str(other)})
