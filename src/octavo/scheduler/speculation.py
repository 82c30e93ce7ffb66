"""Speculative decoding: decides how many of a `DraftProposer`'s tokens are worth verifying in a step."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from octavo.core.batch import SamplerOutput
from octavo.core.sequence import Sequence
from octavo.kv.manager import KVCacheManager
from octavo.scheduler.batch import ScheduledBatch
from octavo.scheduler.cost_model import StepBudget

# Skip drafting if doubling the rows adds more than this fraction of the step's time: the step is compute-bound.
_MAX_DOUBLING_COST = 0.6
# A drafted row also costs host time, which the cost model does not see. As a share of one token's time:
_ROW_OVERHEAD = 0.01
# The least expected gain in tokens per second, over a step without drafts.
_MIN_SPEEDUP = 1.03
_MIN_SPEEDUP_OVERLAPPED = 1.25  # drafting stops steps from overlapping, so it has to gain more


class DraftProposal(NamedTuple):
    sequence: Sequence
    tokens: list[int]
    chances: list[float]  # for each token, the probability that it and all before it are accepted


class DraftProposer(Protocol):
    needs_aux_hidden_states: bool

    def propose(
        self, sequences: list[Sequence], step_seconds: Callable[[int], float], kv_cache: KVCacheManager
    ) -> list[DraftProposal]:
        """Propose draft tokens for some of the sequences.

        `step_seconds` predicts the step with so many drafts, and is infinite for more than it can verify.
        While a sequence's last token is in flight, only the chances are used.
        """

    def on_step(self, batch: ScheduledBatch, output: SamplerOutput) -> None:
        """A step's output has arrived, and is about to be committed."""

    def on_finished(self, sequence: Sequence) -> None:
        """The sequence has ended."""


def choose_drafts(
    batch: ScheduledBatch, proposer: DraftProposer, step_budget: StepBudget, kv_cache: KVCacheManager
) -> dict[Sequence, list[int]]:
    """The drafts that maximize a decode step's expected tokens per second, if the gain is large enough."""
    capacity, cost, load = step_budget.capacity, step_budget.cost, batch.load
    spare_rows = min(capacity.rows, capacity.logit_rows) - load.rows
    if kv_cache.states:
        spare_rows = min(spare_rows, kv_cache.states.num_draft_slots)
    plain, position = cost.seconds(load), load.keys // load.spans
    doubling = cost.seconds(load.with_drafts(1 + load.rows, position)) - cost.seconds(load.with_drafts(1, position))
    if spare_rows <= 0 or doubling > _MAX_DOUBLING_COST * plain:
        return {}

    def step_seconds(count: int) -> float:
        return cost.seconds(batch.load.with_drafts(count, position)) if count <= spare_rows else math.inf

    proposals = proposer.propose([span.sequence for span in batch.spans], step_seconds, kv_cache)
    candidates = [
        (probability, sequence, token)
        for sequence, tokens, chances in proposals
        for token, probability in zip(tokens[: sequence.max_length - len(sequence.tokens) - 1], chances, strict=False)
    ]
    candidates.sort(key=lambda candidate: -candidate[0])  # stable, so each sequence's drafts stay in order

    min_speedup = _MIN_SPEEDUP_OVERLAPPED if capacity.overlaps and capacity.stages == 1 else _MIN_SPEEDUP
    expected, budget = float(load.rows), step_budget.budget(load)
    best_count, best_rate = 0, min_speedup * expected / plain
    for count, (probability, sequence, _) in enumerate(candidates[:spare_rows], 1):
        load = load.with_drafts(1, sequence.num_computed_tokens)
        seconds = cost.seconds(load)
        if seconds > budget:
            break
        expected += probability - _ROW_OVERHEAD
        if expected / seconds > best_rate:
            best_count, best_rate = count, expected / seconds

    drafts: dict[Sequence, list[int]] = {}
    for _, sequence, token in candidates[:best_count]:
        drafts.setdefault(sequence, []).append(token)
    return drafts


def add_drafts(batch: ScheduledBatch, drafts: dict[Sequence, list[int]], kv_cache: KVCacheManager) -> None:
    """Append the drafts to their spans, as far as there are free blocks and state slots."""
    states = kv_cache.states.num_draft_slots if kv_cache.states else sum(map(len, drafts.values()))
    for span in batch.spans:
        sequence, computed = span.sequence, span.sequence.num_computed_tokens
        if tokens := drafts.get(sequence, [])[:states]:
            span.drafts = kv_cache.append_blocks(sequence, computed + len(tokens)) - computed
            states -= span.drafts
            span.tokens += tokens[: span.drafts]
            span.logits += span.drafts
            batch.load = batch.load.with_drafts(span.drafts, sequence.num_computed_tokens)
