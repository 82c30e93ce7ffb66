"""Finds the longest start of a prompt that need not be computed again.

Tables have a page for each cache group at each place: that of place `i` and group `g` is entry `i * groups + g`.
"""

from collections.abc import Sequence

from octavo.kv.pool import PagePool

GONE = -1  # in a table: a page that its group's window has left behind


def first_needed(position: int, window: int | None, page_size: int) -> int:
    """The first place that a token at this position, or any later one, reads."""
    return max(position - window + 1, 0) // page_size if window else 0


def find_prefix(pool: PagePool, names: Sequence[bytes], windows: Sequence[int | None]) -> list[int]:
    """A table of cached or promised pages for as many of the leading names as allow it.

    A promise is made in all groups at once. Whoever holds it may have to fill it, and so needs the window before it.
    """
    groups = len(windows)
    found: list[int | None] = []
    gaps = [-1] * groups  # the last place at which each group lacks a page
    places = resume = 0  # the best so far, and where computing would resume
    promised = None  # the first place whose pages are promised, and not filled yet
    for place in range(len(names) // groups):
        pages = [pool.find(name) for name in names[place * groups : (place + 1) * groups]]
        owed = pages[0] is not None and pool.filled(pages[0]) < pool.page_size
        if promised is not None and not owed:  # the span that fills the promise would run on, over pages others read
            break
        if any(page is None and not window for page, window in zip(pages, windows, strict=True)):
            break  # only a group with a window can do without a page
        if owed and promised is None:
            promised = place
        found += pages
        gaps = [place if page is None else gap for page, gap in zip(pages, gaps, strict=True)]
        start = (place + 1 if promised is None else promised) * pool.page_size
        if all(gap < first_needed(start, window, pool.page_size) for gap, window in zip(gaps, windows, strict=True)):
            places, resume = place + 1, start
    firsts = [first_needed(resume, window, pool.page_size) for window in windows]
    return [
        GONE if page is None or entry // groups < firsts[entry % groups] else page
        for entry, page in enumerate(found[: places * groups])
    ]
