"""One step's spans: gathered by the scheduler, run as a `StepPlan`, and handed back to `commit`."""

from dataclasses import dataclass, field

import numpy as np

from octavo.core.step import Ints, StepPlan
from octavo.scheduler.cost import Load
from octavo.scheduler.sequence import Sequence


@dataclass(slots=True)
class Span:
    sequence: Sequence
    epoch: int  # the sequence's, when this was planned
    slot: int
    start: int
    tokens: list[int]
    logits: int  # its last rows that need them
    drafts: int = 0  # its last tokens that are guesses
    prefill: bool = False
    leading: bool = False  # its one row of logits is its first

    @property
    def void(self) -> bool:
        """Whether its sequence has ended or been preempted since."""
        return self.epoch != self.sequence.epoch


@dataclass(slots=True)
class Batch:
    spans: list[Span]
    load: Load
    # Whether to commit this batch before planning the next, because drafts need each sequence's last token.
    urgent: bool = False
    plan: StepPlan = field(init=False)

    def withdraw(self, spans: list[Span]) -> None:
        """Take spans out of a batch that holds only decoding rows so far. Their sequences go on in a later step."""
        if spans:
            leaving = {span.sequence for span in spans}
            for span in spans:
                if not span.void:
                    span.sequence.computed -= 1
            self.spans = [span for span in self.spans if span.sequence not in leaving]
            self.load = Load.decoding(len(self.spans), self.load.keys - sum(span.start + 1 for span in spans))

    def seal(self, page_tables: Ints, page_size: int, groups: int) -> None:
        """Lay the spans end to end, given the page table of every slot."""
        tokens: list[int] = []
        logit_rows: list[int] = []
        starts, lengths, slots, longest = [], [], [], 0
        for span in self.spans:
            tokens += span.tokens
            length = len(span.tokens)
            starts.append(span.start)
            lengths.append(length)
            slots.append(span.slot)
            if span.logits == 1:
                logit_rows.append(len(tokens) - (length if span.leading else 1))
            else:
                logit_rows += range(len(tokens) - span.logits, len(tokens))
            span.sequence.logit_row = len(logit_rows) - 1
            if span.start + length > longest:
                longest = span.start + length
        requests = [span.sequence.request for span in self.spans]
        adapters = [request.adapter for request in requests]
        segments = [request.second_segment for request in requests]
        self.plan = StepPlan(
            np.array(tokens, np.int32),
            np.array(starts, np.int32),
            np.array(lengths, np.int32),
            np.ascontiguousarray(page_tables[np.array(slots), : -(-longest // page_size) * groups]),
            np.array(logit_rows, np.int32),
            np.array([start or longest for start in segments], np.int32) if any(segments) else None,
            tuple(adapters) if any(adapters) else (),
        )

    def written_pages(self, page_size: int, groups: int) -> list[int]:
        pages: list[int] = []
        for span, table in zip(self.spans, self.plan.page_tables, strict=True):
            first, stop = span.start // page_size, -(-(span.start + len(span.tokens)) // page_size)
            pages += table[first * groups : stop * groups].tolist()
        return pages
