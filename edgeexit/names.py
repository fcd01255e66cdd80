"""Normalising, comparing and escaping user-supplied names and text."""

import json
import re
import unicodedata
from collections.abc import Iterable

CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""Terminal control codes, line separators and bidirectional overrides."""


def normalize_name(name: str) -> str:
    """Return `name` with whitespace collapsed, in NFC (macOS decomposes accents)."""
    return unicodedata.normalize("NFC", " ".join(to_printable(name).split()))


def is_valid_name(name: str) -> bool:
    """Return whether `name` is not blank and has no control character."""
    return bool(name.strip()) and not re.search(r"[\x00-\x1f\x7f-\x9f]", name)


def get_name_key(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or normal form."""
    return normalize_name(name).casefold()


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that puts `frame2` before `frame10`."""
    parts = re.split(r"([0-9]+)", get_name_key(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def to_printable(name: str) -> str:
    """Return a file name as valid text, even one whose bytes are in another encoding."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


def escape_controls(text: str) -> str:
    """Return `text` as one line that is safe to print, with control characters as escapes."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], to_printable(text))


def decode_text(content: bytes, errors: str = "strict") -> str:
    """Return a text file in UTF-8 or, as PowerShell and Notepad's "Unicode" save it, UTF-16."""
    return content.decode(json.detect_encoding(content), errors)


def fold_name(name: str) -> str:
    """Return a key that ignores case, and treats spaces, hyphens and underscores as equal."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def match_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that equals `name`, exactly or else after `fold_name`."""
    names = list(candidates)
    if name in names:
        return name
    return {fold_name(candidate): candidate for candidate in names}.get(fold_name(name))
