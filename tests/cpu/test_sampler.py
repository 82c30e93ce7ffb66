from dataclasses import replace

import numpy as np
import pytest

from octavo.backends.cpu.executor import sample
from octavo.core.batch import NO_TOKEN, LogitEdits, TokenBitmasks
from tests.cpu.helpers import buffer_of, ints
from tests.support import draw, greedy_draws


def run(runtime, logits, draws):
    return sample(runtime, buffer_of(logits, poison=1e35), logits.shape[1], draws)


def draws_of(rows, logprobs=-1, **values):
    draws = greedy_draws(rows, logprobs)
    return replace(draws, **{k: np.full(rows, v, getattr(draws, k).dtype) for k, v in values.items()})


def edits_of(*edits):
    rows, tokens, *changes = zip(*edits, strict=True)
    return LogitEdits(ints(rows), ints(tokens), *np.array(changes, np.float32))


@pytest.mark.parametrize(("vocabulary", "alternatives"), [(7, 7), (1001, 1001), (50_003, 20), (50_003, 0)])
def test_greedy_tokens_and_scores_match_numpy_with_ties_masks_and_edits(runtime, vocabulary, alternatives):
    rng = np.random.default_rng(vocabulary)
    logits = np.round(4 * rng.standard_normal((5, vocabulary))).astype(np.float32)
    logits[4] *= 1e30
    best = logits.argmax(1)
    bits = rng.integers(2**32, size=(1, -(-vocabulary // 32)), dtype=np.uint32) | 1
    edits = edits_of((0, best[0], -np.inf, 1, 0), (1, best[1], 1, 50, 2), (1, (best[1] + 1) % vocabulary, 100, 2, 0))
    draws = replace(
        draws_of(5, alternatives, given=[-1, -1, -1, 3, -1]), edits=edits, masks=TokenBitmasks(ints([2]), bits)
    )
    got, expected = run(runtime, logits, draws), draw(logits.copy(), draws)
    np.testing.assert_array_equal(got.tokens, expected.tokens)
    np.testing.assert_array_equal(got.scores.ranks, expected.scores.ranks)
    np.testing.assert_array_equal(got.scores.top_ids, expected.scores.top_ids)
    np.testing.assert_allclose(got.scores.logprobs, expected.scores.logprobs, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(got.scores.top_logprobs, expected.scores.top_logprobs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1, 0, 1, 0),
        (0.7, 0, 0.8, 0),
        (2, 9, 1, 0),
        (1.5, 40, 0.6, 0),
        (1, 0, 0.9, 0.1),
        (1, 10**9, 1e-9, 0),
        (1, 0, 1, 1),
    ],
)
@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_draws_follow_the_filtered_distribution(runtime, temperature, top_k, top_p, min_p, varied):
    count, logits = 6000, 2.5 * np.random.default_rng(0).standard_normal(700)
    order = np.argsort(-logits)
    weights = np.exp((logits[order] - logits.max()) / temperature)
    weights[(weights < min_p) | (np.arange(700) >= (top_k or 700))] = 0
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    draws = draws_of(
        count, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, **{varied: np.arange(count)}
    )
    seen = np.bincount(run(runtime, np.tile(logits, (count, 1)), draws).tokens, minlength=700)[order]
    assert not seen[weights == 0].any()
    assert np.abs(np.cumsum(seen / count - weights / weights.sum())).max() < 1.95 / np.sqrt(count)  # Kolmogorov, 0.1%


def test_close_distributions_mostly_draw_the_same_token(runtime):
    """What a drafter relies on. With total variation d, Gumbel-max agrees at least (1 - d) / (1 + d) of the time."""
    rng, count = np.random.default_rng(0), 2000
    target = 2 * rng.standard_normal(3000)
    drafter = target + 0.3 * rng.standard_normal(3000)
    distance = np.abs(np.exp(target) / np.exp(target).sum() - np.exp(drafter) / np.exp(drafter).sum()).sum() / 2
    draws = draws_of(count, temperature=1, positions=np.arange(count))
    first, second = (run(runtime, np.tile(logits, (count, 1)), draws).tokens for logits in (target, drafter))
    assert len(set(first)) > 300 and (first == second).mean() > (1 - distance) / (1 + distance) - 0.02


def test_timestamps_win_only_if_together_they_beat_every_other_token(runtime):
    logits = np.zeros((3, 50))
    logits[:, 3], logits[:, 45] = np.log([10, 11, 10]), 0.5  # the last ten weigh 10.65
    draws = replace(draws_of(3, logprobs=0), first_timestamps=ints([40, 40, 0]))
    output = run(runtime, logits, draws)
    assert output.tokens.tolist() == [45, 3, 3]
    np.testing.assert_allclose(output.scores.logprobs, draw(logits, draws).scores.logprobs, atol=1e-5)


def test_a_draw_does_not_depend_on_its_neighbours(runtime):
    logits = np.random.default_rng(1).standard_normal((40, 3000))
    together = run(runtime, logits, draws_of(40, temperature=1, top_p=0.9, seeds=np.arange(40))).tokens
    alone = [
        run(runtime, logits[i : i + 1], draws_of(1, temperature=1, top_p=0.9, seeds=i)).tokens[0] for i in range(40)
    ]
    assert together.tolist() == alone


@pytest.mark.parametrize("temperature", [0, 3e-41, 1e-20, 1])
def test_only_a_row_with_nan_or_nothing_allowed_has_no_token(runtime, temperature):
    logits = np.zeros((4, 100))
    logits[0, 99], logits[1], logits[2, 5], logits[3, 42] = np.nan, -np.inf, np.inf, 3e38
    tokens = run(runtime, logits, draws_of(4, 2, temperature=temperature, top_p=0.5)).tokens
    assert tokens.tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 42]


@pytest.mark.parametrize(
    "changes", [{"edits": edits_of((0, 100, 1, 1, 0))}, {"edits": edits_of((0, -3, 1, 1, 0))}, {"given": ints([100])}]
)
def test_a_token_outside_the_vocabulary_is_refused(runtime, changes):
    with pytest.raises(ValueError, match="outside the vocabulary"):
        run(runtime, np.zeros((1, 100)), replace(draws_of(1), **changes))
