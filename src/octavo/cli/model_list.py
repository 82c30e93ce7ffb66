"""Reads the items of --models. Each is a name, or a JSON object of flags."""

import json
from collections.abc import Iterator
from typing import Any

from octavo.cli.flags import Flags
from octavo.cli.sources import Assignment, assign

_EXAMPLE = "such as `model: HuggingFaceTB/SmolLM2-360M-Instruct`"


def from_item(item: str, number: int, flags: Flags, problems: list[str]) -> Iterator[Assignment]:
    place = f"model {number} of the list: "
    try:
        content = json.loads(item) if item.lstrip().startswith("{") else {"model": item}
    except (ValueError, RecursionError) as error:
        problems.append(f"{place}it is not valid JSON ({error}); in a shell, put single quotes around it")
        return
    named = False
    for key, value in content.items():
        texts = [_text(each) for each in (value if isinstance(value, list) else [value])]
        try:
            found = assign(flags, "--" + key.strip().lstrip("-"), texts, place)
        except ValueError as error:
            problems.append(f"{place}{error}")
            continue
        if value is not None:
            named = named or (found.flag.name == "model" and bool("".join(texts).strip()))
            yield found
    if not named:
        problems.append(f"{place}it names no model: add one, {_EXAMPLE}")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
