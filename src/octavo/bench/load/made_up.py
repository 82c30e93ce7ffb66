"""Prompts of given lengths, cut from English prose."""

import math
from collections.abc import Iterator
from functools import cache
from random import Random

from octavo.bench.load.records import Prompt
from octavo.bench.load.vocabulary import Vocabulary
from octavo.bench.load_settings import MOST_TOKENS, PromptSettings
from octavo.bench.texts import Prose

_MOST_TRIES = 10


def made_up(settings: PromptSettings, vocabulary: Vocabulary) -> Iterator[Prompt]:
    """Without end. In a conversation, only the first turn has the prefix."""
    if settings.dataset_name == "prefix_repetition":
        prefixes, prefix_length = settings.prefix_repetition_num_prefixes, settings.prefix_repetition_prefix_len
        inputs, outputs = settings.prefix_repetition_suffix_len, settings.prefix_repetition_output_len
    else:
        prefixes, prefix_length = 1, settings.random_prefix_len
        inputs, outputs = settings.random_input_len, settings.random_output_len
    random, prose, chat = Random(settings.seed), Prose(vocabulary.prose, settings.seed), settings.turns > 1

    @cache
    def prefix(_: int) -> str:
        return _extend("", prefix_length, prose, vocabulary)[0]

    def turn(opening: str, opening_length: int, follow_ups: tuple[Prompt, ...] = ()) -> Prompt:
        added = 0 if chat else vocabulary.added
        own = max(_length(settings.input_len or inputs, settings, random) - added, 1)
        text, length = _extend(opening, opening_length + own, prose, vocabulary, opening_length)
        output = _length(settings.output_len or outputs, settings, random)
        return Prompt(text, output, length + added, chat, follow_ups=follow_ups)

    while True:
        for index in random.sample(range(prefixes), prefixes):
            yield turn(prefix(index), prefix_length, tuple(turn("", 0) for _ in range(settings.turns - 1)))


def _length(mean: int, settings: PromptSettings, random: Random) -> int:
    if not (spread := settings.random_range_ratio):
        return mean
    if settings.random_distribution == "uniform":
        drawn: float = random.randint(math.floor(mean * (1 - spread)), math.ceil(mean * (1 + spread)))
    elif settings.random_distribution == "normal":
        drawn = random.gauss(mean, mean * spread)
    else:
        variance = math.log1p(spread**2)
        drawn = random.lognormvariate(math.log(mean) - variance / 2, math.sqrt(variance))
    return min(max(round(drawn), 1), MOST_TOKENS)


def _extend(opening: str, length: int, prose: Prose, vocabulary: Vocabulary, have: int = 0) -> tuple[str, int]:
    """Tokens merge or split where they are joined, so the text is counted again and adjusted."""
    ids = prose.draw(length - have)
    for _ in range(_MOST_TRIES):
        text = opening + vocabulary.spell(ids)
        if (found := vocabulary.count(text)) == length:
            break
        ids = ids[: max(len(ids) + length - found, 0)] if found > length else ids + prose.draw(length - found)
    return text, found
