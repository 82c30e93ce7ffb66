"""A model's tokenizer, read from tokenizer.json."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from octavo.checkpoints.files import read_optional_json
from octavo.core.errors import InvalidRequestError, StartupError
from octavo.core.platform import return_free_memory
from octavo.text.files import read_text
from octavo.text.pieces import TokenTable, token_bytes

TOKENIZER_FILE = "tokenizer.json"
_LONG_TEXT = 1 << 15  # characters


def require_text(text: object, param: str) -> str:
    """Refuse anything but a string that UTF-8 can encode."""
    if not isinstance(text, str):
        raise InvalidRequestError(f"{param} must be a string, not {type(text).__name__}", param)
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        half = f"U+{ord(text[error.start]):04X}"
        raise InvalidRequestError(f"{param} holds half of a surrogate pair ({half}): send whole ones", param) from None
    return text


def encode_with(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, this call releases the GIL and tracks no offsets.
    ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    tidy_after_encoding(len(text))
    return ids


def tidy_after_encoding(characters: int) -> None:
    """Encoding frees about 100 bytes for each character, which would stay in the heap of every thread that does it."""
    if characters > _LONG_TEXT:
        return_free_memory()


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


class Tokenizer:
    """Safe to use from several threads at once."""

    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.config = config
        self.named_tokens: dict[str, str] = {
            name: _spelling(token)
            for name, token in config.items()
            if name.endswith("_token") and isinstance(_spelling(token), str)
        }
        self._mark_declared_tokens_special()
        self.special_ids = frozenset(id for id, added in backend.get_added_tokens_decoder().items() if added.special)
        self.bos_token: str | None = self.named_tokens.get("bos_token")
        self.eos_token: str | None = self.named_tokens.get("eos_token")
        self.bos_token_id: int | None = backend.token_to_id(self.bos_token) if self.bos_token else None
        self.eos_token_id: int | None = backend.token_to_id(self.eos_token) if self.eos_token else None
        self.token_bytes = token_bytes(backend)
        self.token_text = TokenTable(lambda token: self.token_bytes[token].decode(errors="replace"))

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer":
        path = folder / TOKENIZER_FILE
        source = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"{path} is not a tokenizer ({error}): restore it from the model") from None
        older = read_optional_json(folder / "special_tokens_map.json")
        config = read_optional_json(folder / "tokenizer_config.json")
        return cls(backend, older | {key: value for key, value in config.items() if value is not None})

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size())

    @cached_property
    def longest_token(self) -> int:
        """In characters. It reads the whole vocabulary, so ask only when much depends on it."""
        return max(map(len, self.backend.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return encode_with(self.backend, text, add_special_tokens)

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def _mark_declared_tokens_special(self) -> None:
        """As in Transformers, a token that the configuration calls special is so, whatever tokenizer.json says."""
        declared = list(self.named_tokens.values())
        for key in ("additional_special_tokens", "extra_special_tokens"):
            extra = self.config.get(key) or ()
            declared += map(_spelling, extra.values() if isinstance(extra, dict) else extra)
        known = {added.content for added in self.backend.get_added_tokens_decoder().values() if added.special}
        if missing := [token for token in dict.fromkeys(declared) if token and token not in known]:
            self.backend.add_special_tokens(missing)
