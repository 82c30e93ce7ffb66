"""The depth of parsed JSON."""

from typing import Any


def is_deeper_than(levels: int, container: dict[str, Any] | list[Any]) -> bool:
    """Goes level by level, so that no depth overflows the stack."""
    level: list[Any] = [container]
    for _ in range(levels):
        groups = (item.values() if type(item) is dict else item for item in level)
        level = [item for group in groups for item in group if type(item) in (dict, list)]
    return bool(level)
