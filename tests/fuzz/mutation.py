"""Damages an input. Random bytes alone seldom get past a file's syntax, so most changes keep it."""

import json
import re

_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 7, 32, 64, 0.5, 1e-40, 1e308, 2**31, 2**63, 10**400, float("nan")),
    *(float("inf"), "", " ", "x", "1", "(", "a{99999999999}", "\0", "\ud800", "é", "../x"),
    *([], [0], [1, 1, 1], [-1], [None], [[]], [{}], ["x"], [0, 2**62], [1] * 70, {}, {"x": {}}),
]
_WORDS = [
    *(json.dumps(value).encode() for value in _VALUES),
    *(word.encode() for word in [".nan", "-.inf", "1e999", "9" * 5000, "0x_", "1:2:3", "2001-13-45", "²", "٣", "~"]),
    *(word.encode() for word in ["&a ", "*a", "&a [*a]", "<<: ", "? ", "- ", ": ", "|", "---\n", "\n  ", "\t", "\r"]),
    *(f"!!{tag} ".encode() for tag in ["int", "bool", "float", "binary", "set", "map", "seq", "timestamp", "omap"]),
    *(word.encode() for word in ["\\", '"', "'", "'''", '"\\U99999999"', "[" * 1500, "-" * 4000, "\ufeff", "\u2028"]),
    *(b"\0", b"\xff", b"\xff\xfe", b"\xed\xa0\x80"),
]


def mutated(data, others, random):
    """`others` lend pieces of themselves."""
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        other = random.choice(others)
        change = random.choice([_change_value, _change_value, _change_value, _change_word, _change_bytes])
        data = change(data, other, random)
    return data


def _change_value(data, other, random):
    try:
        root, donor = [json.loads(data)], [json.loads(other)]
        (parent, key), (lender, lent) = (random.choice(list(_places(each))) for each in (root, donor))
        if (draw := random.random()) < 0.15 and parent is not root:
            del parent[key]
        elif draw < 0.3 and isinstance(parent, dict) and isinstance(lender, dict):
            parent[lent] = lender[lent]
        else:
            parent[key] = lender[lent] if draw < 0.4 else random.choice(_VALUES)
        return json.dumps(root[0]).encode()
    except (ValueError, RecursionError):
        return random.choice([_change_word, _change_bytes])(data, other, random)


def _places(parent):
    for key in parent if isinstance(parent, dict) else range(len(parent)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from _places(parent[key])


def _change_word(data, other, random):
    start, end = random.choice([(0, 0), *(word.span() for word in re.finditer(rb"[\w.-]+", data))])
    word = random.choice(random.choice([_WORDS, _WORDS, other.split() or _WORDS]))
    return data[:start] + word + data[random.choice([start, end, end]) :]


def _change_bytes(data, other, random):
    start, lent, length = random.randint(0, len(data)), random.randint(0, len(other)), random.choice([1, 2, 4, 8, 30])
    before, after = data[:start], data[start + length :]
    return random.choice(
        [
            before,
            before + after,
            before + other[lent : lent + length] + data[start:],
            before + bytes([random.choice([0, 1, 9, 127, 255])]) * length + after,
            before + bytes([random.randrange(16)]) + data[start + 1 :],
            before + random.randbytes(length) + after,
        ]
    )
