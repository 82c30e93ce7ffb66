"""Lays out line charts; the page's template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 520, 250
LEFT, RIGHT, TOP, BOTTOM = 50, WIDTH - 14, 12, HEIGHT - 38
_MOST_TICKS = 6
_LOG_FROM = 50  # the ratio of the largest value to the smallest

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    start: float
    end: float
    log: bool = False

    def place(self, value: float) -> float:
        scale = math.log if self.log else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return round(self.start + (self.end - self.start) * (scale(value) - low) / (high - low), 1)


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    x_title: str
    x: Axis
    y: Axis
    lines: list[tuple[int, Points]]  # with the number of the result, which sets the colour
    rules: Sequence[float]  # targets
    marks: Sequence[tuple[int, float, float, str]]
    dots: bool


def chart(
    title: str,
    unit: str,
    x_title: str,
    lines: Sequence[Points],
    *,
    rules: Sequence[float] = (),
    marks: Sequence[tuple[int, float, float, str]] = (),
    dots: bool = False,
    doubling: bool = False,
    may_be_log: bool = False,
) -> Chart | None:
    """None if there is nothing to draw."""
    if not (drawn := [(number, points) for number, points in enumerate(lines) if points]):
        return None
    xs, ys = [x for _, points in drawn for x, _ in points], [y for _, points in drawn for _, y in points] + list(rules)
    x = _powers(xs, 2, LEFT, RIGHT) if doubling else _linear(xs, LEFT, RIGHT)
    wide = may_be_log and 0 < _LOG_FROM * min(ys) < max(ys)
    y = _powers(ys, 10, BOTTOM, TOP) if wide else _linear(ys, BOTTOM, TOP)
    return Chart(title, f"{unit}, log scale" if wide else unit, x_title, x, y, drawn, rules, marks, dots)


def number(value: float) -> str:
    """Three significant digits, or all the whole ones."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _linear(values: Sequence[float], start: float, end: float) -> Axis:
    top = max(*values, 0) or _MOST_TICKS - 1
    unit = 10 ** math.floor(math.log10(top / _MOST_TICKS))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if top / (unit * factor) <= _MOST_TICKS)
    return Axis([step * index for index in range(math.ceil(top / step) + 1)], start, end)


def _powers(values: Sequence[float], base: int, start: float, end: float) -> Axis:
    low, high = math.floor(math.log(min(values), base) + 1e-9), math.ceil(math.log(max(values), base) - 1e-9)
    return Axis([float(base) ** power for power in range(low, max(high, low + 1) + 1)], start, end, log=True)
