"""Turns the prompt flags into prompts."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from octavo.bench.load.made_up import made_up
from octavo.bench.load.records import Prompt
from octavo.bench.load.vocabulary import Vocabulary
from octavo.bench.load_settings import PromptSettings

_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logprobs",
)


class PromptSource:
    """Each `take` gives prompts that have not been given yet, so that a later run finds none of them cached."""

    def __init__(self, settings: PromptSettings, vocabulary: Vocabulary) -> None:
        self.settings = settings
        self.warnings: list[str] = []
        self._prompts: Iterator[Prompt] = made_up(settings, vocabulary)
        self._options = _options(settings)

    def take(self, count: int) -> list[Prompt]:
        return [self._with_options(prompt) for prompt in islice(self._prompts, count)]

    def _with_options(self, prompt: Prompt) -> Prompt:
        return replace(prompt, options=self._options, follow_ups=tuple(map(self._with_options, prompt.follow_ups)))


def _options(settings: PromptSettings) -> dict[str, Any]:
    options = {name: value for name in _SAMPLING if (value := getattr(settings, name)) is not None}
    if settings.ignore_eos or (settings.ignore_eos is None and not settings.dataset_path):
        options["ignore_eos"] = True
    return options | (settings.extra_body or {})
