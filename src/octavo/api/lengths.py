"""The length of output that a body asks for, in any dialect. Budgets need it before the dialect has read the body."""

from collections.abc import Iterator
from typing import Any

CAP_HEADER = "x-octavo-max-tokens"

_TGI_ROUTES = ("/", "/generate", "/generate_stream")
# By route, and first the field that wins. A route ignores those of the others, so they must not lower a reservation.
LENGTH_FIELDS = {
    "/v1/chat/completions": ("max_completion_tokens", "max_tokens"),
    "/v1/responses": ("max_output_tokens",),
    **dict.fromkeys(("/v1/completions", "/v1/messages"), ("max_tokens",)),
    **dict.fromkeys(("/api/chat", "/api/generate"), ("options.num_predict",)),
    **dict.fromkeys(_TGI_ROUTES, ("parameters.max_new_tokens",)),
}
_LARGEST = 1 << 48  # above every budget, and small enough to multiply


def asked_length(fields: dict[str, Any], route: str) -> int | None:
    return next((length for _, _, length in _lengths(fields, route)), None)


def asked_choices(fields: dict[str, Any], route: str) -> int:
    """For each prompt."""
    holder, name = _place(fields, "parameters.best_of" if route in _TGI_ROUTES else "n")
    return max(1, whole_number(holder.get(name)) or 1)


def cap_length(fields: dict[str, Any], route: str, cap: int) -> bool:
    """Lower what is asked to `cap`, and say whether it was higher."""
    over = [(holder, name) for holder, name, length in _lengths(fields, route) if length > cap]
    for holder, name in over:
        holder[name] = cap
    return bool(over)


def with_length(fields: dict[str, Any], route: str, length: int) -> dict[str, Any]:
    """The change to `fields` that asks for `length`, in the word that most servers know."""
    path = LENGTH_FIELDS[route][-1]
    holder, name = _place(fields, path)
    return {name: length} if name == path else {path.partition(".")[0]: holder | {name: length}}


def _lengths(fields: dict[str, Any], route: str) -> Iterator[tuple[dict[str, Any], str, int]]:
    for path in LENGTH_FIELDS.get(route, ()):
        holder, name = _place(fields, path)
        if (length := whole_number(holder.get(name))) is not None and length >= 0:
            yield holder, name, length


def _place(fields: dict[str, Any], path: str) -> tuple[dict[str, Any], str]:
    section, _, name = path.rpartition(".")
    holder = fields.get(section) if section else fields
    return holder if isinstance(holder, dict) else {}, name


def whole_number(value: object) -> int | None:
    """As leniently as servers read one."""
    try:
        number = int(float(value)) if isinstance(value, float | str) else value
    except (ValueError, OverflowError):
        return None
    return min(int(number), _LARGEST) if isinstance(number, int) else None
