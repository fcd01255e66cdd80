"""Small changes to bytes, text and JSON-like trees, which keep most of an input valid."""

import re
from collections.abc import Iterator
from copy import deepcopy
from random import Random
from typing import Any

NUMBERS = (
    *(0, 1, -1, 2, 3, 7, 100, 101, 255, 4096, 65_536, 2**31, 2**32 - 1, 2**63 - 1, -(2**63)),
    *(10**30, 10**400, 0.0, 0.5, -0.5, 0.999, 1e-9, 5e-324, 1e9, 1e39, 1e308, -1e308),
    *(float("inf"), float("-inf"), float("nan")),
)
STRINGS = (
    *("", " ", "\0", "\n", "\r\n", "\t", "\x1b[2J", "\ufeff", "\u00a0", "\u2028", "\u202e"),
    *("\u00e9", "e\u0301", "\u00df", "\u0130", "\u00b2", "\u0663", "\U0001f98a", "\u732b"),
    *(".", "..", "/", "\\", "~", "'", '"', "%", "%00", "%s", "{0}", "=1+1", "<b>", "[/]", "#"),
    *("+", "-", ":", ",", "*", "true", "null", "nan", "unknown", "CON"),
    *("a" * 300, "\u732b" * 100, "9" * 5000, "a " * 20_000, "[" * 5000),
)


def mutate_number(rng: Random, near: float = 1) -> float:
    if rng.random() < 0.5 or not abs(near) < 1e300:
        return rng.choice(NUMBERS)
    changed = rng.choice([near + 1, near - 1, near * 2, near / 2, -near, near * rng.random()])
    return int(changed) if isinstance(near, int) else changed


def mutate_text(rng: Random, original: str) -> str:
    offset = rng.randint(0, len(original))
    numbers = list(re.finditer(r"[0-9]{1,20}", original))
    if numbers and rng.random() < 0.4:
        match = rng.choice(numbers)
        number = mutate_number(rng, int(match[0]))
        return f"{original[: match.start()]}{number}{original[match.end() :]}"
    fragment = rng.choice(STRINGS)
    return rng.choice(
        [
            fragment,
            original[:offset] + fragment + original[offset:],
            original + fragment,
            original[:offset],
            original[offset:],
            original.upper(),
            f" {original} ",
        ]
    )


def mutate_bytes(rng: Random, original: bytes) -> bytes:
    mutated = bytearray(original)
    for _ in range(rng.choice([1, 1, 2, 8])):
        offset, size = rng.randint(0, len(mutated)), rng.choice([1, 1, 2, 4, 8, 64])
        match rng.randrange(8):
            case 0:
                del mutated[offset:]
            case 1:
                del mutated[offset : offset + size]
            case 2:
                mutated[offset:offset] = rng.choice(
                    [rng.randbytes(size), mutated[offset : offset + size] * 2]
                )
            case 3:
                mutated[offset : offset + size] = rng.choice([b"\0", b"\xff", b"\x7f"]) * size
            case 4:
                mutated[offset : offset + size] = rng.randbytes(size)
            case _:
                mutated[offset : offset + 1] = bytes(
                    byte ^ 1 << rng.randrange(8) for byte in mutated[offset : offset + 1]
                )
    return bytes(mutated)


def mutate_encoded(rng: Random, original: str) -> bytes:
    """Return changed text, or text with changed bytes."""
    return (
        mutate_text(rng, original).encode()
        if rng.random() < 0.7
        else mutate_bytes(rng, original.encode())
    )


def mutate_tree(rng: Random, original: Any) -> Any:
    """Return a copy of nested dicts and lists with a few values, keys or lengths changed."""
    root = [deepcopy(original)]
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        items = list(_iterate_items(root))
        parent, key = rng.choice(items)
        roll = rng.random() if parent is not root else 1
        if roll < 0.1:
            del parent[key]
        elif roll < 0.2 and isinstance(parent, dict):
            parent[mutate_text(rng, key)] = (
                parent.pop(key) if roll < 0.16 else deepcopy(parent[key])
            )
        elif roll < 0.3:
            other, other_key = rng.choice(items)
            parent[key] = deepcopy(other[other_key])
        elif parent is not root or len(items) == 1:
            parent[key] = _mutate_value(rng, parent[key])
    return root[0]


def _mutate_value(rng: Random, original: Any) -> Any:
    if rng.random() < 0.15:
        return rng.choice(
            [
                None,
                True,
                [],
                {},
                [original],
                {"a": original},
                mutate_number(rng),
                mutate_text(rng, "a"),
            ]
        )
    match original:
        case bool():
            return not original
        case int() | float():
            return mutate_number(rng, original)
        case str():
            return mutate_text(rng, original)
        case list() if len(str(original)) < 5000:
            longer = [deepcopy(item) for item in original * rng.choice([2, 40])]
            return rng.choice([original[::-1], original[:1], original[1:], longer])
    return type(original)()


def _iterate_items(parent: Any) -> Iterator[tuple[Any, Any]]:
    for key in parent if isinstance(parent, dict) else range(len(parent)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from _iterate_items(parent[key])
