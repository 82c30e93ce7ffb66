"""What the page's template shows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from octavo.bench.report.charts import Chart


@dataclass(frozen=True)
class Cell:
    text: str
    change: str = ""
    tone: str = ""  # good or bad


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Card:
    """The headline of one result."""

    name: str
    about: str
    figures: Sequence[tuple[str, Cell]]
    findings: Sequence[str]
    warnings: Sequence[str]


@dataclass(frozen=True)
class Section:
    title: str
    cards: Sequence[Card]
    charts: dict[str, list[Chart | None]]  # under headings
    tables: Sequence[Table]


def readable_date(date: str) -> str:
    return re.sub(r"^(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)\d\d$", r"\1-\2-\3 \4:\5", date)
