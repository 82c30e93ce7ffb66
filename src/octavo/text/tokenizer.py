"""A model's tokenizer, loaded from tokenizer.json or from BERT's vocab.txt.

The `tokenizers` library needs about 100 bytes of memory per character and cannot be interrupted, so long texts are
encoded in chunks. That bounds the memory, and lets the work stop at a token limit or when the client disconnects.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tokenizers

from octavo.core.cancellation import check_cancelled
from octavo.core.errors import InvalidRequestError, StartupError
from octavo.core.platform import return_free_memory
from octavo.loader.files import read_bytes, read_error, read_optional_json

TOKENIZER_FILE, VOCAB_FILE = "tokenizer.json", "vocab.txt"

_WORDPIECE_CLASSES = re.compile(r"(Distil)?BertTokenizer(Fast)?")
_WORDPIECE_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "cls", "pad", "mask")}

_MIN_CHUNK_CHARS, _MAX_CHUNK_CHARS = 1 << 10, 1 << 16  # the search for a chunk boundary starts this far ahead
_MAX_WORD_CHARS = 1 << 16  # and goes at most this much further
_CHARS_PER_TOKEN = 8  # an overestimate, so that the first chunk usually reaches the token limit
_CONTEXT_CHARS = 256  # how far from a boundary the text can affect the tokens at that boundary
_MAX_BOUNDARY_TRIES = 64
_BEFORE_SPACE = re.compile(r"\S(?= )")  # nearly every pre-tokenizer splits here anyway
_WORD_END = re.compile(r"[^\W_](?=\W)")  # for text without spaces

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PLACEHOLDER_IDS = 2**32 - 1, 2**32 - 2  # outside every vocabulary

_Value = TypeVar("_Value")


def require_text(text: object, param: str) -> str:
    """Reject anything but a string that can be encoded as UTF-8."""
    if not isinstance(text, str):
        raise InvalidRequestError(f"{param} must be a string, not {type(text).__name__}", param)
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        problem = f"{param} contains an unpaired surrogate (U+{ord(text[error.start]):04X})"
        raise InvalidRequestError(f"{problem}: send valid Unicode", param) from None
    return text


def read_text(path: Path) -> str:
    """Read a tokenizer or template file in UTF-8, UTF-16 or UTF-32."""
    raw = read_bytes(path)
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not a text file ({error}): save it as UTF-8, or download it again") from None
    return text.replace("\r\n", "\n")


class TokenTable(dict[int, _Value]):
    """A value for each token id, computed on first use. Later lookups cost no Python call."""

    def __init__(self, compute: Callable[[int], _Value]) -> None:
        self._compute = compute

    def __missing__(self, token: int) -> _Value:
        value = self[token] = self._compute(token)
        return value


class SpecialTokens(NamedTuple):
    """The special tokens that the post-processor adds around one text or a pair, such as [CLS] and [SEP]."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    # How many of `between` have token type 0. None if the tokenizer gives both texts the same type.
    in_first_segment: int | None = None

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, *, pair: bool) -> "SpecialTokens":
        """Run the post-processor on placeholder ids, and see what it adds."""
        texts = [backend.encode("", add_special_tokens=False) for _ in range(1 + pair)]
        for type_id, text in enumerate(texts):
            text.pad(1, pad_id=_PLACEHOLDER_IDS[type_id], pad_type_id=type_id)
        sample = backend.post_process(texts[0], texts[1] if pair else None)
        ids, type_ids = tuple(sample.ids), sample.type_ids
        first, last = ids.index(_PLACEHOLDER_IDS[0]), ids.index(_PLACEHOLDER_IDS[pair])
        in_first_segment = type_ids.index(1) - first - 1 if pair and 1 in type_ids else None
        return cls(ids[:first], ids[first + 1 : last], ids[last + 1 :], in_first_segment)

    @property
    def length(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: Sequence[int], second: Sequence[int] = ()) -> tuple[int, ...]:
        return (*self.before, *first, *self.between, *second, *self.after)

    def second_segment(self, first: Sequence[int]) -> int | None:
        """The index at which token type 1 starts in the result of `around`."""
        return None if self.in_first_segment is None else len(self.before) + len(first) + self.in_first_segment


class Tokenizer:
    """Thread-safe."""

    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.config = config
        self.special_tokens_map: dict[str, str] = {
            name: _token_content(token)
            for name, token in config.items()
            if name.endswith("_token") and isinstance(_token_content(token), str)
        }
        self._add_configured_special_tokens()
        added = backend.get_added_tokens_decoder()
        self.added_vocab: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.bos_token: str | None = self.special_tokens_map.get("bos_token")
        self.eos_token: str | None = self.special_tokens_map.get("eos_token")
        self.bos_token_id: int | None = backend.token_to_id(self.bos_token) if self.bos_token else None
        self.eos_token_id: int | None = backend.token_to_id(self.eos_token) if self.eos_token else None
        self.token_bytes = _token_bytes(backend)
        self.token_text = TokenTable(lambda token: self.token_bytes[token].decode(errors="replace"))

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer":
        path = find_tokenizer_file(folder)
        legacy = read_optional_json(folder / "special_tokens_map.json")
        given = read_optional_json(folder / "tokenizer_config.json")
        config = legacy | {key: value for key, value in given.items() if value is not None}
        source = read_text(path)
        if path.name == VOCAB_FILE:
            if not _WORDPIECE_CLASSES.fullmatch(kind := str(config.get("tokenizer_class", "BertTokenizer"))):
                raise StartupError(f"a {kind} needs {TOKENIZER_FILE}: name a copy that has one with --tokenizer")
            config = _WORDPIECE_TOKENS | config
        try:
            is_json = path.name == TOKENIZER_FILE
            backend = tokenizers.Tokenizer.from_str(source) if is_json else _wordpiece(source, config, folder)
        except Exception as error:  # the library raises plain Exception
            raise StartupError(f"{path} is not a tokenizer ({error}): download it again") from None
        return cls(backend, config)

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size())

    @cached_property
    def single_special_tokens(self) -> SpecialTokens:
        return SpecialTokens.of(self.backend, pair=False)

    @cached_property
    def pair_special_tokens(self) -> SpecialTokens:
        return SpecialTokens.of(self.backend, pair=True)

    def encode(
        self, text: str, add_special_tokens: bool = True, *, token_limit: float = math.inf, from_end: bool = False
    ) -> list[int]:
        """See `encode_in_chunks` for `token_limit` and `from_end`."""
        ids = encode_in_chunks(self.backend, text, token_limit, from_end)
        return list(self.single_special_tokens.around(ids)) if add_special_tokens else ids

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        # Unlike `decode`, `decode_batch` releases the GIL.
        return str(self.backend.decode_batch([list(token_ids)], skip_special_tokens=skip_special_tokens)[0])

    def _add_configured_special_tokens(self) -> None:
        """As in Transformers, a token that the config calls special is special even if tokenizer.json disagrees."""
        configured = list(self.special_tokens_map.values())
        for key in ("additional_special_tokens", "extra_special_tokens"):
            extra = self.config.get(key) or ()
            configured += map(_token_content, extra.values() if isinstance(extra, dict) else extra)
        known = {added.content for added in self.backend.get_added_tokens_decoder().values() if added.special}
        if missing := [token for token in dict.fromkeys(configured) if token and token not in known]:
            self.backend.add_special_tokens(missing)


def find_tokenizer_file(folder: Path) -> Path:
    for path in (folder / TOKENIZER_FILE, folder / VOCAB_FILE):
        if path.exists():
            return path
    raise read_error(folder / TOKENIZER_FILE, FileNotFoundError())


def _wordpiece(source: str, config: dict[str, Any], folder: Path) -> tokenizers.Tokenizer:
    """BERT's tokenizer, from a token on each line."""
    wordpiece = tokenizers.BertWordPieceTokenizer(
        {token: id for id, token in enumerate(source.removesuffix("\n").split("\n"))},
        **{name: _token_content(config[name]) for name in _WORDPIECE_TOKENS},
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    added = {id: token for token, id in read_optional_json(folder / "added_tokens.json").items()}
    added |= {int(id): token["content"] for id, token in config.get("added_tokens_decoder", {}).items()}
    wordpiece.add_tokens([added[id] for id in sorted(added) if wordpiece.token_to_id(added[id]) is None])
    return tokenizers.Tokenizer.from_str(wordpiece.to_str())


def _token_content(token: Any) -> Any:
    """The config gives a token either as a string or as a serialized AddedToken."""
    return token.get("content") if isinstance(token, dict) else token


def _token_bytes(backend: tokenizers.Tokenizer) -> TokenTable[bytes]:
    """The bytes that each token decodes to in the middle of a text. An unknown id decodes to nothing."""
    decoders = set(_decoder_types(json.loads(backend.decoder.__getstate__()))) if backend.decoder else set()
    added = backend.get_added_tokens_decoder()
    alphabet = _byte_level_alphabet()

    def compute(token: int) -> bytes:
        if token in added:
            return str(added[token].content).encode()
        piece: str | None = backend.id_to_token(token)
        if piece is None:
            return b""
        if "ByteLevel" in decoders and all(char in alphabet for char in piece):
            return bytes(alphabet[char] for char in piece)
        if "ByteFallback" in decoders and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders strip a leading space from the text, so take what a second copy of the token adds.
        once: str = backend.decode([token])
        twice: str = backend.decode([token, token])
        return twice[len(once) :].encode()

    return TokenTable(compute)


def _decoder_types(decoder: dict[str, Any]) -> Iterator[str]:
    yield decoder["type"]
    for inner in decoder.get("decoders", ()):
        yield from _decoder_types(inner)


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as U+0100, U+0101, ... in order."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = (byte for byte in range(256) if byte not in printable)
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


def encode_in_chunks(
    backend: tokenizers.Tokenizer, text: str, token_limit: float = math.inf, from_end: bool = False
) -> list[int]:
    """Encode without adding special tokens.

    Encoding may stop once there are more than `token_limit` tokens. The result is then a prefix of the full encoding,
    or a suffix with `from_end`. Chunking does not change the tokens, except in a word longer than `_MAX_WORD_CHARS`.
    """
    size = int(min(max(_CHARS_PER_TOKEN * token_limit, _MIN_CHUNK_CHARS), _MAX_CHUNK_CHARS))
    if len(text) <= size:
        return _encode(backend, text)
    chunks: list[list[int]] = []
    position, goal, direction = (len(text), 0, -1) if from_end else (0, len(text), 1)
    num_tokens = 0
    while position != goal and num_tokens <= token_limit:
        near = position + direction * size
        boundary = _find_boundary(backend, text, near, direction) if 0 < near < len(text) else goal
        start, end = sorted((position, boundary))
        ids = _encode_in_context(backend, text, start, end)
        chunks.append(_encode(backend, text[start:end]) if ids is None else ids)
        position, num_tokens, size = boundary, num_tokens + len(chunks[-1]), min(2 * size, _MAX_CHUNK_CHARS)
    if len(text) > _MAX_CHUNK_CHARS:
        return_free_memory()  # otherwise each tokenizing thread's malloc arena keeps it
    return list(chain.from_iterable(chunks[::direction]))


def _find_boundary(backend: tokenizers.Tokenizer, text: str, near: int, direction: int) -> int:
    """A position past `near` that no token spans: before a space if possible, else at a word's end, else anywhere."""
    far = min(max(near + direction * _MAX_WORD_CHARS, 0), len(text))

    def candidates(pattern: re.Pattern[str]) -> Iterator[int]:
        ends = (match.end() for match in pattern.finditer(text, min(near, far), max(near, far)))
        yield from islice(ends if direction > 0 else reversed(list(ends)), _MAX_BOUNDARY_TRIES)

    text_end = [far] if far in (0, len(text)) else []
    anywhere = range(far, far + direction * _CONTEXT_CHARS, direction)
    for at in chain(candidates(_BEFORE_SPACE), text_end, candidates(_WORD_END), anywhere):
        if at in (0, len(text)) or _encode_in_context(backend, text, at, at + _CONTEXT_CHARS) is not None:
            return at
    return far


def _encode_in_context(backend: tokenizers.Tokenizer, text: str, start: int, end: int) -> list[int] | None:
    """The tokens that `text[start:end]` adds to the text before it, or None if it changes that text's tokens.

    The chunk cannot be encoded alone, because many tokenizers add a space at the start of a text.
    """
    context_start = max(start - _CONTEXT_CHARS, 0)
    before, both = _encode(backend, text[context_start:start]), _encode(backend, text[context_start:end])
    return both[len(before) :] if both[: len(before)] == before else None


def _encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    check_cancelled()
    # Unlike `encode`, `encode_batch_fast` releases the GIL and does not compute offsets.
    ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids
