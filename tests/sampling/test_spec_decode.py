from dataclasses import replace
from pathlib import Path

import pytest

from octavo.config.settings import EngineSettings
from octavo.config.speculative import SpeculativeConfig, parse_speculative_config
from octavo.core.errors import StartupError
from octavo.core.request import Request, SamplingConfig
from octavo.core.sequence import BlockHashes, Sequence
from octavo.sampling.spec_decode import SuffixProposer
from tests.engine.fake import cpu_seconds, expected, gpu_seconds, outcome, request, start

QUOTING, CHATTING = 20, 0  # how much the fake model repeats itself
MACHINES = [{"seconds": cpu_seconds}, {"seconds": gpu_seconds, "overlaps": True}]


def run(requests, settings=None, **executor):
    engine, fake = start(settings, **executor)
    events = engine.run(requests)
    drafts = [draft for stats in engine.stats for draft in stats.drafts]
    return [outcome(events[each.id]) for each in requests], sum(fake.durations), drafts


def sequence(prompt, output=(), namespace=""):
    tokens = [*prompt, *output]
    return Sequence(
        Request("r", tuple(prompt), 99, cache_namespace=namespace), tokens, 999, BlockHashes("", tokens, 16), 0
    )


def propose(proposer, sequence):
    return [token for proposal in proposer.propose([sequence], lambda drafts: 1.0, None) for token in proposal.tokens]


@pytest.mark.parametrize("machine", MACHINES)
def test_a_stream_that_quotes_needs_a_fraction_of_the_time(machine):
    requests = [request("quote", 30, 200, logprobs=2)]
    drafted, drafted_seconds, _ = run(requests, habit=QUOTING, **machine)
    plain, plain_seconds, drafts = run(requests, {"speculation": False}, habit=QUOTING, **machine)
    assert drafted == plain and not drafts
    assert drafted_seconds < plain_seconds / 4


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("streams", [1, 6])
def test_rejected_drafts_cost_almost_nothing(machine, streams):
    requests = [request(name, 900, 150) for name in range(streams)]
    _, drafted_seconds, _ = run(requests, habit=CHATTING, **machine)
    _, plain_seconds, _ = run(requests, {"speculation": False}, habit=CHATTING, **machine)
    assert drafted_seconds < 1.03 * plain_seconds


def test_the_proposer_is_not_called_when_the_batch_is_compute_bound(monkeypatch):
    asked = []
    monkeypatch.setattr(SuffixProposer, "propose", lambda *args: asked.append(args) or [])
    run([request(name, 16, 10) for name in range(100)], habit=QUOTING)
    assert not asked
    run([request("alone", 16, 10)], habit=QUOTING)
    assert asked


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    "sampling",
    [
        SamplingConfig(temperature=0.7, top_p=0.9, seed=2**64 - 1),
        SamplingConfig(frequency_penalty=0.9, presence_penalty=0.2),
        SamplingConfig(repetition_penalty=1.7, logit_bias=((5, 2.0),)),
    ],
)
def test_drafts_change_no_output(machine, sampling):
    free = request("r", 30, 120, sampling=sampling, logprobs=1)
    stop_ids = frozenset(expected(free, 7).tokens[60:61])
    for each in (free, *(replace(free, min_tokens=least, stop_ids=stop_ids) for least in (35, 48, 61))):
        [got], _, drafts = run([each], habit=7, **machine)
        assert got == expected(each, 7)
        assert any(accepted for _, accepted in drafts)


def test_the_configured_length_caps_a_draft():
    config = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
    assert max(run([request("r", 30, 80)], config, habit=QUOTING)[2]) == (3, 3)


def test_the_longest_match_beats_the_latest():
    proposer = SuffixProposer(SpeculativeConfig(most_tokens=2))
    assert propose(proposer, sequence([1, 2, 3, 4, 70_000, 8, 9, 3, 4, 5, 6, 1, 2, 3, 4])) == [70_000, 8]


def test_a_loop_is_drafted_past_its_period():
    assert propose(SuffixProposer(SpeculativeConfig(most_tokens=5)), sequence([7, 8] * 12)) == [7, 8, 7, 8, 7]


def test_earlier_outputs_are_drafted_only_within_their_namespace():
    proposer = SuffixProposer(SpeculativeConfig())
    proposer.on_finished(sequence([0], range(10, 20), "a"))
    proposer.on_finished(sequence([0], range(30, 40), "a"))
    assert propose(proposer, sequence(range(10, 18), namespace="a")) == [18, 19]
    assert propose(proposer, sequence(range(10, 18), namespace="b")) == []


def test_old_outputs_are_forgotten():
    proposer = SuffixProposer(SpeculativeConfig())
    for number in range(100):
        proposer.on_finished(sequence([0], range(1000), str(number)))
    assert propose(proposer, sequence(range(8), namespace="99"))
    assert not propose(proposer, sequence(range(8), namespace="0"))


def test_proposals_stop_when_they_keep_being_rejected():
    proposer, drafts = SuffixProposer(SpeculativeConfig()), []
    for _ in range(150):
        missing = sequence([1, 2, 3, 1, 2])
        drafts.append(propose(proposer, missing))
        missing.tokens.append(9)
        propose(proposer, missing)
    assert drafts[0][0] == 3 and drafts[-1] == []


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        (
            {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 3, "prompt_lookup_max": 4},
            {"most_tokens": 5, "min_match": 3, "max_match": 4, "max_cached_requests": 0},
        ),
        (
            {"model": "[ngram]", "prompt_lookup_max": 1, "prompt_lookup_min": None},
            {"min_match": 1, "max_match": 1, "max_cached_requests": 0},
        ),
        (
            {"method": "suffix", "suffix_decoding_max_spec_factor": 2, "suffix_decoding_min_token_prob": 0.3},
            {"max_spec_factor": 2, "min_token_prob": 0.3},
        ),
        ({"method": "ngram_gpu", "disable_by_batch_size": 8}, {"method": "ngram", "max_cached_requests": 0}),
        (
            {"model": Path("small"), "quantization": "INT4", "parallel_drafting": False, "moe_backend": "triton"},
            {"method": "draft_model", "model": "small", "quantization": "int4"},
        ),
    ],
)
def test_vllms_keys_are_mapped(config, fields):
    parsed = parse_speculative_config(EngineSettings(model="m", speculative_config=config))
    assert parsed == SpeculativeConfig(**{"method": parsed.method} | fields)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({}, "method"),
        ({"method": "eagle"}, "eagle"),
        ({"method": ["ngram"]}, "method"),
        ({"method": "draft_model"}, "needs .model."),
        ({"model": 5}, "must be a name"),
        ({"model": "small", "quantization": "int-4"}, "quantization must be one of int8, int4, .* not 'int-4'"),
        ({"model": "small", "revison": "main"}, "it takes model, revision, quantization, num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_tokens": 2.5}, "integer"),
        ({"method": "ngram", "num_speculative_tokens": True}, "integer"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "must not exceed"),
        ({"method": "suffix", "prompt_lookup_min": 2}, "prompt_lookup_min"),
        ({"method": "suffix", "suffix_decoding_min_token_prob": float("nan")}, "from 0 to 1"),
    ],
)
def test_a_bad_config_is_rejected_by_name(config, named):
    with pytest.raises(StartupError, match=named):
        parse_speculative_config(EngineSettings(model="m", speculative_config=config))


@pytest.mark.parametrize("config", [{}, {"method": "ngram"}])
def test_a_config_with_speculation_off_is_rejected(config):
    with pytest.raises(StartupError, match="--no-speculation"):
        EngineSettings(model="m", speculation=False, speculative_config=config)
