"""What images and audio change in a step: where a chunk may end, and the inputs besides token ids."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from octavo.core.batch import Features, Ints
from octavo.core.media import MediaItem
from octavo.core.sequence import Sequence

if TYPE_CHECKING:
    from octavo.scheduler.batch import Span


def unencoded(sequence: Sequence, start: int) -> Iterator[MediaItem]:
    """The items that prefill from `start` reaches, and that have not been encoded."""
    return (item for item in sequence.request.media if item.end > start and item not in sequence.encoder_outputs)


def num_ready_tokens(sequence: Sequence, start: int) -> int:
    """How many tokens can be prefilled before one needs the encoder."""
    item = next(unencoded(sequence, start), None)
    return max((item.start if item else len(sequence.tokens)) - start, 0)


def fit_chunk(sequence: Sequence, start: int, length: int, max_length: int) -> int:
    """A chunk that would end inside a bidirectional item stops before it, or else grows to its end if it may."""
    for item in sequence.request.media:
        if item.bidirectional and item.start < start + length < item.end:
            if start < item.start:
                return item.start - start
            return item.end - start if length and item.end - start <= max_length else 0
    return length


def take_features(spans: list["Span"]) -> Features | None:
    """The encoder's output for the spans' placeholders. A sequence lets go of each item once it is used up."""
    rows, values = [], []
    for span, row, item, first, stop in _overlaps(spans):
        rows.append(np.arange(row, row + stop - first, dtype=np.int32))
        values.append(span.sequence.encoder_outputs[item][first - item.start : stop - item.start])
        if stop == item.end:
            del span.sequence.encoder_outputs[item]
    return Features(np.concatenate(rows), np.concatenate(values)) if rows else None


def last_visible(spans: list["Span"], positions: Ints) -> Ints | None:
    visible = None
    for _, row, item, first, stop in _overlaps(spans):
        if item.bidirectional:
            visible = positions.copy() if visible is None else visible
            visible[row : row + stop - first] = item.end - 1
    return visible


def position_ids(spans: list["Span"], positions: Ints) -> Ints | None:
    """M-RoPE: an item at p gives its tokens (p, p + row, p + column), and text resumes at p + max(rows, columns)."""
    ids, row = None, 0
    for span in spans:
        end = span.start + len(span.tokens)
        for item in span.sequence.request.media:
            if item.grid and item.start < end:
                ids = positions[:, None].repeat(3, 1) if ids is None else ids
                own = ids[row : row + len(span.tokens)]
                first, stop = (min(max(at - span.start, 0), len(own)) for at in (item.start, item.end))
                if first < stop:
                    index = np.arange(first, stop) + span.start - item.start
                    own[first:stop] += np.stack([0 * index, *np.divmod(index, item.grid[1])], 1) - index[:, None]
                own[stop:] -= item.length - max(item.grid)
        row += len(span.tokens)
    return ids


def _overlaps(spans: list["Span"]) -> list[tuple["Span", int, MediaItem, int, int]]:
    """For each item in a span: its first row in the batch, and the range of its positions in the span."""
    found, row = [], 0
    for span in spans:
        for item in span.sequence.request.media if span.prefill else ():
            first, stop = max(item.start, span.start), min(item.end, span.start + len(span.tokens))
            if first < stop:
                found.append((span, row + first - span.start, item, first, stop))
        row += len(span.tokens)
    return found
