"""Prompts from the rows of a file. With one seed, ShareGPT gives the prompts that it gives vLLM's client."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

from octavo.bench.load.datasets import Row, read_rows
from octavo.bench.load.records import Prompt
from octavo.bench.load.vocabulary import Vocabulary
from octavo.bench.load_settings import PromptSettings
from octavo.bench.texts import HALF_A_CHARACTER
from octavo.core.errors import StartupError

_CUSTOM_OUTPUT = 256
_SHORTEST, _LONGEST_PROMPT, _LONGEST = 4, 1024, 2048
_SHAREGPT_RULE = f"a prompt of {_SHORTEST} to {_LONGEST_PROMPT} tokens, an answer, and at most {_LONGEST} tokens in all"


class FilePrompts:
    """Without end. A row is tokenized only when its turn comes, since such files are often huge."""

    def __init__(self, path: str, settings: PromptSettings, vocabulary: Vocabulary) -> None:
        self._path, self._settings, self._vocabulary = path, settings, vocabulary
        rows = read_rows(path)
        self.kind = settings.dataset_name or ("sharegpt" if rows[0].sharegpt else "custom")
        self._rows = [row for row in rows if self.kind == "custom" or len(row.messages) > 1]
        self._skipped = len(rows) - len(self._rows)
        self._repeated = 0  # the number of prompts, once all have been given
        if not settings.disable_shuffle:
            Random(settings.seed).shuffle(self._rows)

    def __iter__(self) -> Iterator[Prompt]:
        prompts = []
        for row in self._rows:
            if prompt := self._prompt(row):
                prompts.append(prompt)
                yield prompt
            else:
                self._skipped += 1
        if not prompts:
            raise StartupError(f"no row of {self._path} can be used: each needs {self._rule}")
        self._repeated = len(prompts)
        while True:
            yield from prompts

    @property
    def warnings(self) -> list[str]:
        found = []
        if self._skipped:
            found.append(f"Rows of {self._path} that were passed over: {self._skipped:,}. Each needs {self._rule}.")
        if self._repeated:
            found.append(
                f"{self._path} has only {self._repeated:,} prompts, so they were repeated, and the server may have had "
                "them cached: give a longer file."
            )
        return found

    @property
    def _rule(self) -> str:
        return _SHAREGPT_RULE if self.kind == "sharegpt" else "a user's message, with no half of a surrogate pair"

    def _prompt(self, row: Row) -> Prompt | None:
        settings, count, messages = self._settings, self._vocabulary.count, row.messages
        asked = self._questions(row)
        if not asked or any(HALF_A_CHARACTER.search(text) for _, text in messages):
            return None
        sharegpt = self.kind == "sharegpt"
        fixed = settings.output_len or (settings.sharegpt_output_len if sharegpt else settings.custom_output_len)
        chat = settings.turns > 1 or not (sharegpt or settings.skip_chat_template)
        answers = dict(enumerate(text for _, text in messages[1:]))  # by the index of the message before
        turns = []
        for index in asked:
            output = fixed or row.output_tokens or (count(answers[index]) if index in answers else _CUSTOM_OUTPUT)
            turns.append(Prompt(messages[index][1], max(output, 1), count(messages[index][1]), chat))
        history = messages[: asked[0]]
        inputs, outputs = turns[0].input_tokens + sum(count(text) for _, text in history), turns[0].output_tokens
        fits = _SHORTEST <= inputs <= _LONGEST_PROMPT and inputs + outputs <= _LONGEST
        if sharegpt and not (fits and (fixed or outputs >= _SHORTEST)):
            return None
        before = [{"role": role, "content": text} for role, text in history]
        return replace(turns[0], input_tokens=inputs, history=before, follow_ups=turns[1:])

    def _questions(self, row: Row) -> list[int]:
        """Which messages are sent as turns."""
        users = [index for index, (role, _) in enumerate(row.messages) if role == "user"]
        if self._settings.turns > 1:
            return users[: self._settings.turns]
        if self.kind == "sharegpt":  # its opening message, whoever wrote it
            return [index for index, (role, _) in enumerate(row.messages[:-1]) if role != "system"][:1]
        return users[-1:]
