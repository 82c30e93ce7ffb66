"""MTP and EAGLE-3 heads. A wrong head still gives right text, so its logits are compared with a reference."""

import shutil
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch

from octavo.backends import cpu
from octavo.backends.cpu import memory
from octavo.config.settings import EngineSettings
from octavo.core.batch import NO_TOKEN
from octavo.core.errors import StartupError
from octavo.core.request import Request
from octavo.distributed import open_executor
from octavo.distributed.composite import CompositeExecutor
from octavo.distributed.loading import estimate_memory
from octavo.engine.draft_proposer import ModelProposer
from octavo.engine.drafter import Drafter
from octavo.engine.startup import preflight
from octavo.loader import open_checkpoint
from octavo.models import build_program
from octavo.models.draft_heads import with_aux_hidden_states
from octavo.scheduler.speculation import DraftProposal
from tests.engine import scenarios
from tests.engine.fake import prompt
from tests.support import VOCABULARY, ReferenceExecutor, greedy_draws, plan_of, tiny
from tests.support.heads import MTP, Eagle3, edit_tensors, load

DRAFTS = 3
MTP_MODELS = ["qwen3.5", "qwen3.5-moe", "qwen3-next", "glm4.5", "deepseek-v3"]
EAGLES = {
    "eagle3": {"draft_vocab_size": 200},
    "speculators": {"speculators": True, "embedding": "copy", "draft_vocab_size": 300},
    "every-option": {
        "speculators": True,
        "embedding": "own",
        "kind": "qwen3",
        "depth": 2,
        "norm_before_residual": False,
    }
    | {"norm_before_fc": True, "fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [0, 6]},
}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    @cache
    def deep_llama():
        return tiny.write_model(tmp_path_factory.mktemp("llama"), dtype="float32", num_hidden_layers=8)

    @cache
    def head(name):
        folder = tmp_path_factory.mktemp("head")
        return Eagle3(folder, deep_llama(), **EAGLES[name]) if name in EAGLES else MTP(folder, name)

    return head


@pytest.fixture(autouse=True)
def always_draft(monkeypatch):
    """Whether drafts pay must not depend on this machine's timing."""

    def propose(self, sequences, step_seconds, kv_cache):
        if any(each.num_computed_tokens > len(each.tokens) for each in sequences):  # a token is in flight
            return [DraftProposal(each, [NO_TOKEN] * DRAFTS, [0.9] * DRAFTS) for each in sequences]
        ready = [each for each in sequences if self._drafter.num_missing_tokens(each) == 0]
        drafts = {each: [] for each in ready if self._has_room(each, DRAFTS - 1, kv_cache)}
        for step in range(DRAFTS if drafts else 0):
            new = self._drafter.next_drafts(drafts) if step else self._drafter.first_drafts(list(drafts))
            for own, draft in zip(drafts.values(), new, strict=True):
                own.append(draft)
        return [DraftProposal(each, [draft.token for draft in own], [0.9] * DRAFTS) for each, own in drafts.items()]

    monkeypatch.setattr(ModelProposer, "propose", propose)


class FreeSteps(scenarios.FreeRows):
    def seconds(self, load):
        return 1e-4


def settings_for(folder, **fields):
    defaults = {"device": "cpu", "threads": 1, "max_model_len": 128, "num_gpu_blocks_override": 64}
    return EngineSettings(model=str(folder), **defaults | fields)


def start(folder, **fields):
    settings = settings_for(folder, **fields)
    return scenarios.engine_on(open_executor(open_checkpoint(settings), settings), settings)


def num_drafts(engine):
    """Those that were verified, and those that were accepted."""
    return np.sum([each for stats in engine.stats for each in stats.drafts], 0).tolist()


def record_drafts(engine, monkeypatch):
    """A list that gets the sequence's tokens, the drafted token and the head's log-probabilities, for each draft."""
    records, executor, run = [], engine.executor.drafter.executor, Drafter._run
    size, sample = engine.executor.drafter.model.program.output.width, executor.sample
    executor.sample = lambda step, metadata: sample(step, replace(metadata, logprobs=metadata.logprobs + size))

    def recording_run(self, spans, sample):
        output = run(self, spans, sample)
        for row, draft in enumerate(self._drafts(output) if sample else ()):
            logprobs = output.scores.top_logprobs[row][np.argsort(output.scores.top_ids[row])]
            records.append((list(spans[row].sequence.tokens), draft.token, logprobs))
        return output

    monkeypatch.setattr(Drafter, "_run", recording_run)
    return records


def errors_against(head, records):
    errors = []
    for known in dict.fromkeys(tuple(tokens) for tokens, _, _ in records):
        tokens, states = list(known[1:]), head.states(known[:-1])
        for _, token, logprobs in (record for record in records if tuple(record[0]) == known):
            logits, own_states = head(tokens, states)
            assert token == head.target_ids[logprobs.argmax()]
            errors.append(np.abs(logits[-1].log_softmax(-1).numpy() - logprobs).max())
            tokens, states = [*tokens, token], torch.cat([states, own_states[-1:]])
    assert len(errors) >= 3 * DRAFTS
    return np.array(errors)


@pytest.mark.parametrize("name", [*MTP_MODELS, *EAGLES])
def test_first_and_later_drafts_have_the_logits_of_the_reference(name, heads, monkeypatch):
    head = heads(name)
    engine = start(head.folder, speculative_config=head.speculative_config, dtype="float32", max_num_batched_tokens=24)
    records = record_drafts(engine, monkeypatch)
    scenarios.run(engine, [Request("long", prompt(61), 9), Request("short", prompt(3, 1), 9)])
    assert errors_against(head, records).max() < 1e-3


@pytest.mark.parametrize(("name", "limit"), [("qwen3.5", 0.6), ("speculators", 2)])  # the second target is deeper
def test_at_8_bits_a_head_stays_close_also_from_the_weight_cache(name, limit, heads, monkeypatch):
    head, errors = heads(name), []
    for _ in range(2):
        with monkeypatch.context() as patch:
            engine = start(head.folder, speculative_config=head.speculative_config)
            records = record_drafts(engine, patch)
            scenarios.run(engine, [Request("a", prompt(30), 9)])
        errors.append(errors_against(head, records))
    assert np.median(errors[0]) < limit and (errors[0] == errors[1]).all()


@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek-v3", "eagle3"])
def test_a_head_changes_no_bit_of_the_output(name, heads):
    head = heads(name)
    expected = scenarios.alone(lambda **fields: start(head.folder, **fields))
    engine = start(head.folder, speculative_config=head.speculative_config, max_num_batched_tokens=32)
    assert scenarios.run(engine) == expected
    cached = scenarios.total(engine, "cached_tokens")
    assert scenarios.run(engine) == expected
    assert scenarios.total(engine, "cached_tokens") > cached and num_drafts(engine)[0] > 100


@pytest.mark.parametrize("name", ["glm4.5", "qwen3.5"])
def test_a_prefix_from_the_disk_gives_the_drafts_that_it_gives_from_memory(name, heads, tmp_path, monkeypatch):
    def drafts(engine):
        cached = scenarios.total(engine, "cached_tokens")
        with monkeypatch.context() as patch:
            records = record_drafts(engine, patch)
            scenarios.run(engine, [Request("a", prompt(100), 6)])
        return scenarios.total(engine, "cached_tokens") - cached, [each.tolist() for _, _, each in records]

    first = start(heads(name).folder, kv_cache_dir=str(tmp_path))
    scenarios.run(first, [Request("cold", prompt(100), 6)])
    from_memory = drafts(first)
    first.close()
    assert drafts(start(heads(name).folder, kv_cache_dir=str(tmp_path))) == from_memory and all(from_memory)


@pytest.fixture(scope="module")
def counting_model(heads, tmp_path_factory):
    """A recurrent model that counts up, and a head that knows it from the hidden state alone.

    A token's embedding is that of the one before it, rotated. The layers add almost nothing.
    """
    folder = shutil.copytree(heads("qwen3.5").folder, tmp_path_factory.mktemp("counting") / "model")
    steps = (2 * torch.pi / VOCABULARY) * (4 * torch.arange(64) + 1)
    angles = torch.arange(VOCABULARY)[:, None] * steps
    embedding, cos, sin = torch.cat([angles.cos(), angles.sin()], 1), steps.cos().diag(), steps.sin().diag()
    rotation = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])

    def change(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                tensor *= 1e-3
            elif name.endswith(("embed_tokens.weight", "lm_head.weight")):
                tensor.copy_(embedding.roll(int("lm_head" in name), 0))
            elif name.endswith(("model.norm.weight", "mtp.norm.weight", "pre_fc_norm_hidden.weight")):
                tensor.zero_()
        tensors["mtp.fc.weight"] = torch.cat([1e-3 * rotation, rotation], 1)

    edit_tensors(folder, change)
    return folder


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_head_that_is_right_is_used_by_default_and_its_drafts_are_accepted(ranks, counting_model):
    engine = start(counting_model, tensor_parallel_size=ranks)
    try:
        for _ in range(2):  # the second time after a prefix cache hit
            events = engine.run([Request("a", tuple(range(10, 50)), 41)])["a"]
            assert [token for event in events for token in event.token_ids] == list(range(50, 91))
    finally:
        engine.close()
    assert num_drafts(engine) == [60, 60]


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_engines_own_policy_keeps_a_right_head_busy(overlaps, counting_model, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr("octavo.engine.drafter.probe", lambda executor, clock: FreeSteps())
    monkeypatch.setattr(
        "octavo.distributed.loading.load_backend", lambda part, **_: ReferenceExecutor(*part, overlaps=overlaps)
    )
    engine = start(counting_model, max_num_batched_tokens=24)
    events = engine.run([Request(str(first), tuple(range(first, first + 40)), 60) for first in (10, 200)])
    assert [token for event in events["200"] for token in event.token_ids] == list(range(240, 300))
    verified, accepted = num_drafts(engine)
    assert accepted == verified > 80


@pytest.mark.parametrize(
    "name", ["gpt2", "qwen3.5", "gemma4-per-layer", "olmo3", "lfm2", "granite4-moe", "nemotron-h", "gpt-oss"]
)
def test_the_input_of_each_layer_is_found_in_unusual_families(name, tmp_path):
    family, config = tiny.RECENT_MODELS.get(name, (name, {}))
    settings = settings_for(tiny.write_model(tmp_path, family, dtype="float32", **config))
    checkpoint, tokens = open_checkpoint(settings), list(prompt(6))
    program = with_aux_hidden_states(build_program(checkpoint.config), range(len(checkpoint.config.layers)))
    executor = ReferenceExecutor(program, checkpoint.weights, settings, 128)
    batch = replace(
        plan_of(tokens, 0, range(len(executor.capacity.windows)), executor.capacity.states > 0),
        wants_aux_hidden_states=True,
    )
    states = executor.sample(executor.submit(batch), greedy_draws(len(tokens))).result().aux_hidden_states
    expected = load(tmp_path)(torch.tensor([tokens]), output_hidden_states=True).hidden_states[:-1]
    np.testing.assert_allclose(states, torch.cat(expected, -1)[0], atol=1e-3)


@pytest.mark.parametrize(
    "fields",
    [
        {"speculation": False},
        {"speculative_config": {"method": "ngram"}},
        {"pipeline_parallel_size": 2},
        {"runner": "pooling"},
        {"load_format": "dummy"},
    ],
    ids=str,
)
def test_the_default_leaves_the_head_out_where_it_does_not_apply(fields, heads):
    assert open_checkpoint(settings_for(heads("qwen3.5").folder, **fields)).drafter is None


def test_a_broken_head_stops_the_start_only_if_it_was_asked_for(heads, tmp_path, caplog):
    folder = shutil.copytree(heads("qwen3.5").folder, tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.pop("mtp.fc.weight"))
    assert open_checkpoint(settings_for(folder)).drafter is None and "MTP head is not used" in caplog.text
    with pytest.raises(StartupError, match=r"MTP head of .* lacks eh_proj"):
        open_checkpoint(settings_for(folder, speculative_config={"method": "mtp"}))


@pytest.mark.parametrize("max_model_len", [None, 2048])
def test_the_default_head_gives_way_when_memory_is_short(max_model_len, heads, monkeypatch):
    plain = settings_for(heads("glm4.5").folder, max_model_len=max_model_len, num_gpu_blocks_override=None)
    plain = replace(plain, max_num_batched_tokens=16, gpu_memory_utilization=1.0, speculation=False)
    settings, needs = replace(plain, speculation=True), estimate_memory(open_checkpoint(plain), plain)
    least = needs.weights + needs.workspace + needs.block_bytes * (2048 // plain.block_size + 1)
    for size, has_head in ((least, False), (3 * least, True)):
        monkeypatch.setattr("octavo.core.platform.usable_memory", lambda size=size: memory.RUNTIME_BYTES + size)
        with mock.patch.object(cpu, "load", wraps=cpu.load) as loads:
            executor = open_executor(open_checkpoint(settings), settings)
        assert isinstance(executor, CompositeExecutor) == has_head and executor.capacity.context == 2048
        assert loads.call_count == 1 + has_head  # the model is loaded once, and the head only if it stays


@pytest.mark.parametrize(("name", "shared"), [("qwen3.5", 2), ("eagle3", 1), ("speculators", 1), ("every-option", 0)])
def test_a_head_holds_no_copy_of_the_targets_matrices(name, shared, heads):
    head = heads(name)
    engine = start(head.folder, speculative_config=head.speculative_config, dtype="float32")
    model, own, theirs = engine.executor.drafter.model, engine.executor.drafter.executor, engine.executor.main
    (table,), (their_table,) = (each._loaded.tables.values() for each in (own, theirs))
    matrix, their_matrix = (each._loaded.lm_head[0].matrices for each in (own, theirs))
    assert (table is their_table) + (matrix is their_matrix) == shared
    sharing, copying = (
        memory.memory_requirements(program, model.weights, settings_for(head.folder, dtype="float32"), 128).weights
        for program in (model.program, replace(model.program, shared_weights=frozenset()))
    )
    assert copying - sharing == pytest.approx(shared * VOCABULARY * 128 * 4, rel=0.01)


def test_mistakes_with_heads_name_their_remedy(heads, tiny_llama, tiny_qwen2, tmp_path):
    head = heads("eagle3")
    name, broken = head.speculative_config["model"], shutil.copytree(head.speculative_config["model"], tmp_path / "h")
    edit_tensors(broken, lambda tensors: tensors["d2t"].add_(VOCABULARY))
    for model, config, message in [
        (tiny_llama, {"method": "mtp"}, "has no MTP head"),
        (tiny_qwen2, head.speculative_config, "choose a head that was trained for it"),
        (head.folder, {"method": "eagle3", "model": str(tiny_llama)}, "try the method draft_model"),
        (head.folder, {"method": "draft_model", "model": name}, "is an EAGLE-3 head"),
        (name, None, "is an EAGLE-3 head"),
        (head.folder, {"method": "eagle3", "model": str(broken)}, "needs a d2t"),
    ]:
        with pytest.raises(StartupError, match=message):
            open_checkpoint(settings_for(model, speculative_config=config))


def test_a_model_with_only_sliding_windows_refuses_a_drafter_before_the_load(tiny_llama, tmp_path):
    folder = tiny.write_model(tmp_path, "mistral", sliding_window=32)
    settings = settings_for(folder, speculative_config={"model": str(tiny_llama)})
    [problem] = preflight(settings).problems
    assert "add --max-model-len 32" in problem
    assert not preflight(settings, optional={"speculative_config"}).assets.checkpoint.drafter
    engine = start(folder, speculative_config=settings.speculative_config, max_model_len=32)
    assert engine.executor.drafter


def test_a_drafter_that_several_models_share_applies_to_those_it_suits(heads, tiny_qwen2):
    head = heads("eagle3")
    suited, other = (
        preflight(settings_for(model, speculative_config=head.speculative_config), optional={"speculative_config"})
        for model in (head.folder, tiny_qwen2)
    )
    assert suited.assets.checkpoint.drafter and any("Drafts come from" in fact for fact in suited.facts)
    assert not other.assets.checkpoint.drafter and other.settings.speculative_config is None


@pytest.mark.parametrize("name", ["glm4.5", "eagle3"])
def test_a_head_runs_on_random_weights(name, heads):
    engine = start(heads(name).folder, speculative_config=heads(name).speculative_config, load_format="dummy")
    scenarios.run(engine, [Request("a", prompt(20), 8)])
    assert num_drafts(engine)[0]
