"""The length of output that a body asks for, in any dialect. Budgets need it before the dialect has read the body."""

from collections.abc import Iterator
from typing import Any

CAP_HEADER = "x-octavo-max-tokens"

_PLACES = (
    (None, "max_completion_tokens"),
    (None, "max_tokens"),
    (None, "max_output_tokens"),
    ("options", "num_predict"),
    ("parameters", "max_new_tokens"),
)


def asked_length(fields: dict[str, Any]) -> int | None:
    return next((length for _, _, length in _lengths(fields)), None)


def cap_length(fields: dict[str, Any], cap: int) -> bool:
    """Lower what is asked to `cap`, and say whether it was higher."""
    over = [(holder, name) for holder, name, length in _lengths(fields) if length > cap]
    for holder, name in over:
        holder[name] = cap
    return bool(over)


def _lengths(fields: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, int]]:
    for section, name in _PLACES:
        holder = fields.get(section) if section else fields
        if isinstance(holder, dict) and (length := whole_number(holder.get(name))) is not None and length >= 0:
            yield holder, name, length


def whole_number(value: object) -> int | None:
    """As leniently as servers read one."""
    try:
        return int(float(value)) if isinstance(value, int | float | str) else None
    except (ValueError, OverflowError):
        return None
