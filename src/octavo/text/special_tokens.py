"""Prevents special-token injection: `<|im_end|>` typed in a message is tokenized as plain text.

1. Special tokens in the messages are escaped before the chat template runs. Any that are left in the rendered prompt
   therefore come from the template.
2. Those are replaced by random aliases, and the escapes are undone.
3. The prompt is encoded by a copy of the tokenizer that knows the special tokens only by their aliases.

All other text is tokenized exactly as it would be without this.
"""

import re
import secrets
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import count
from typing import Any

import tokenizers

from octavo.core.cancellation import check_cancelled
from octavo.core.errors import InvalidRequestError
from octavo.text.tokenizer import Tokenizer, encode_in_chunks

MAX_SPELLINGS = 1 << 18  # per chat, because an escape is several times longer than the token

# Some tokenizers do not mark their control tokens as special, such as DeepSeek's for the roles.
_CONTROL_TOKEN = re.compile(r"<[|｜].+>|<.+[|｜]>")
_SEARCHED_AT_ONCE = 1 << 14  # a regex search holds the GIL, so long texts are searched in chunks


class SpecialTokenEscaper:
    def __init__(self, tokenizer: Tokenizer, reserved: Collection[str] = (), only_reserved: bool = False) -> None:
        """`reserved` are added tokens to escape even if they are not special."""
        self._backend = tokenizer.backend
        self._added = self._backend.get_added_tokens_decoder()
        self._escape = secrets.token_hex(16)  # only letters and digits, so that Jinja filters leave it alone
        secret = secrets.token_hex(16)
        self._aliases = {
            added.content: f"<{secret}:{id}>"
            for id, added in self._added.items()
            if added.content in reserved
            or (not only_reserved and (added.special or _CONTROL_TOKEN.fullmatch(added.content)))
        }
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._max_token_chars = max(map(len, self._aliases), default=0)

    def has_special_token(self, text: str) -> bool:
        return any(self._find_all(text))

    def escape(self, value: Any) -> Any:
        """Copy JSON-like data, escaping the first character of every special token in it."""
        return self._escaped(value, count(1))

    def unescape(self, text: str) -> str:
        return re.sub(f"{self._escape}(.{{6}})", lambda match: chr(int(match[1], 16)), text)

    def encode(self, escaped: str, token_limit: float, from_end: bool) -> list[int]:
        """Like `encode_in_chunks`, for a prompt that was rendered from escaped messages."""
        if self._escape not in escaped:
            return encode_in_chunks(self._backend, escaped, token_limit, from_end)
        aliased, real_ids = self._aliased_tokenizer
        parts, done = list[str](), 0
        for match in self._find_all(escaped):
            if match.start() >= done:
                parts += escaped[done : match.start()], self._aliases[match[0]]
                done = match.end()
        text = self.unescape("".join([*parts, escaped[done:]]))
        return [real_ids.get(id, id) for id in encode_in_chunks(aliased, text, token_limit, from_end)]

    def _escaped(self, value: Any, counter: Iterator[int]) -> Any:
        if isinstance(value, str):
            parts, done = list[str](), 0
            for match in self._find_all(value):
                if next(counter) > MAX_SPELLINGS:
                    problem = f"the messages contain more than {MAX_SPELLINGS} special tokens, such as {match[0]}"
                    raise InvalidRequestError(f"{problem}: send fewer", "messages")
                parts += value[done : match.start()], f"{self._escape}{ord(match[0][0]):06x}"
                done = match.start() + 1
            return "".join([*parts, value[done:]]) if parts else value
        if isinstance(value, dict):
            return {self._escaped(key, counter): self._escaped(item, counter) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item, counter) for item in value]
        return value

    def _find_all(self, text: str) -> Iterator[re.Match[str]]:
        """The longest special token at each position where one starts. Matches may overlap."""
        for start in range(0, len(text), _SEARCHED_AT_ONCE):
            check_cancelled()
            at, end = start, start + _SEARCHED_AT_ONCE
            while (match := self._pattern.search(text, at, end + self._max_token_chars)) and match.start() < end:
                yield match
                at = match.start() + 1

    @cached_property
    def _aliased_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The copy, which shares the vocabulary's memory, and the real id of each of its added tokens."""
        aliased = tokenizers.Tokenizer(self._backend.model)
        aliased.normalizer = self._backend.normalizer
        aliased.pre_tokenizer = self._backend.pre_tokenizer
        renamed = {
            id: tokenizers.AddedToken(
                self._aliases.get(added.content, added.content),
                single_word=added.single_word,
                lstrip=added.lstrip,
                rstrip=added.rstrip,
                normalized=added.normalized,
            )
            for id, added in self._added.items()
        }
        aliased.add_tokens(list(renamed.values()))
        alias_ids = {added.content: id for id, added in aliased.get_added_tokens_decoder().items()}
        return aliased, {alias_ids[added.content]: id for id, added in renamed.items()}
