"""Parsing label files: plain lists, indexed tables, JSON and Python literals."""

import ast
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from edgeexit.errors import EdgeExitError
from edgeexit.names import decode_text, get_name_key, normalize_name

MAX_LABEL_FILE_BYTES = 4 * 2**20
_INDEX = r'"?(?P<index>\d(?:\.\d{0,30})?[eE]\+0\d|\d{1,9}(?:\.0{0,30})?)"?'
"""A spreadsheet may write the index 12 as 12.0 or 1.2E+01, and so may numpy."""
_SEPARATOR = r"(?P<separator>\s*+[:,;|=]\s*+|\s++-\s++|\s++)"
_INDEX_FIRST = re.compile(rf"{_INDEX}(?P<list_mark>\))?{_SEPARATOR}(?P<label>.+)")
_INDEX_LAST = re.compile(rf"(?P<label>.*?\S){_SEPARATOR}{_INDEX}")
_CODE_FENCE = re.compile(r"\A```.*\n|\n```\Z")
_COMMENT = re.compile(r"(?:#+|//|/\*)\s")
_BULLETS = ("- ", "* ")
_COLUMN_SEPARATOR = re.compile(r'[;\t]|",|,(?! )')
"""A comma before a space is part of a label, as in ImageNet's "tench, Tinca tinca"."""
_JSON_REMEDY = "give a JSON list of the labels, in the order of the network's outputs"


class _IndexedLine(NamedTuple):
    number: float
    label: str
    is_delimited: bool
    """Whether a delimiter other than spaces separates the number from the label."""


def read_labels(path: Path) -> tuple[str, ...]:
    """Return the labels in a file, in the order of the network's outputs."""
    if path.stat().st_size > MAX_LABEL_FILE_BYTES:
        raise EdgeExitError(
            f"{path} is over {MAX_LABEL_FILE_BYTES >> 20} MB. Give a list of labels."
        )
    try:
        return parse_labels(decode_text(path.read_bytes()), str(path))
    except UnicodeDecodeError:
        raise EdgeExitError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def parse_labels(text: str, origin: str) -> tuple[str, ...]:
    """Parse one label per line, with optional indices, or a JSON or Python list or index table.

    `origin` names the text in error messages. Ambiguous text raises `EdgeExitError`.
    """
    text = _CODE_FENCE.sub("", text.strip()).strip()
    if not text.startswith(("[", "{")):
        return _parse_lines(text, origin)
    try:
        try:
            names = json.loads(text)
        except json.JSONDecodeError:
            names = ast.literal_eval(text)
        if isinstance(names, dict):
            if all(isinstance(value, int) for value in names.values()):  # Keras's class_indices
                pairs = [(index, name) for name, index in names.items()]
            else:
                pairs = [(int(index), name) for index, name in names.items()]
            names = list(map(dict(pairs).__getitem__, range(len(pairs))))
        if isinstance(names, list) and all(isinstance(name, str | int) for name in names):
            return tuple(normalize_name(str(name)) for name in names)
    except (ValueError, SyntaxError, KeyError, TypeError, MemoryError, RecursionError):
        pass
    raise EdgeExitError(
        f"{origin} holds neither a list of labels nor a table of them with indices from 0. "
        "Give --labels a file with one label a line."
    )


def _parse_lines(text: str, origin: str) -> tuple[str, ...]:
    # A spreadsheet exports its empty rows and columns as separators.
    rows = [row for line in text.splitlines() if (row := line.strip()).strip(",; \t")]
    lines = [row.strip(",; \t") for row in rows]
    if comment := next(filter(_COMMENT.match, lines), None):
        raise EdgeExitError(
            f"In {origin}, '{comment}' could be a comment or a label. Remove it, or {_JSON_REMEDY}."
        )
    if rows and all(
        line.isdecimal() and line != row for line, row in zip(lines, rows, strict=True)
    ):
        raise EdgeExitError(f"{origin} has indices and no labels. Add them, or {_JSON_REMEDY}.")
    if all(line.startswith(_BULLETS) for line in lines):
        return tuple(_strip_quotes(line[2:].strip()) for line in lines)
    labels = _sort_labels(lines, origin)
    if all(map(_COLUMN_SEPARATOR.search, labels)):
        raise EdgeExitError(
            f"{origin} has several columns that could be the label, as in '{labels[0]}'. Keep "
            f"one label a line, or {_JSON_REMEDY}."
        )
    return tuple(map(_strip_quotes, labels))


def _sort_labels(lines: Sequence[str], origin: str) -> Sequence[str]:
    """Return `lines` without their indices and in index order; unchanged if they have none."""
    leading, trailing = (_find_indices(lines, pattern) for pattern in (_INDEX_FIRST, _INDEX_LAST))
    if not leading and not trailing:
        _check_no_index_column(lines, origin)
        return lines
    indexed = leading or trailing
    labels = [line.label for line in sorted(indexed)]
    is_trailing_column = trailing and all(line.is_delimited for line in trailing)
    if is_trailing_column and [line.label for line in sorted(trailing)] != labels:
        raise EdgeExitError(
            f"{origin} has two columns that could be the index, as in '{lines[0]}'. Remove one, "
            f"or {_JSON_REMEDY}."
        )
    # Only in Teachable Machine's format does a space alone mark an index: first, in order, from 0.
    if [line.number for line in leading] != list(range(len(lines))):
        for text, line in zip(lines, indexed, strict=True):
            if not line.is_delimited:
                raise EdgeExitError(
                    f"In {origin}, the number in '{text}' could be an index or a part of the "
                    f"label. For indices, write '{line.number:g}: {line.label}'. Otherwise, "
                    f"{_JSON_REMEDY}."
                )
    return labels


def _match_line(line: str, pattern: re.Pattern[str]) -> _IndexedLine | None:
    if not (match := pattern.fullmatch(line)):
        return None
    is_list_item = match["index"].endswith(".") or bool(match.groupdict().get("list_mark"))
    is_delimited = is_list_item or bool(match["separator"].strip(" \N{NO-BREAK SPACE}"))
    return _IndexedLine(float(match["index"]), match["label"], is_delimited)


def _find_indices(lines: Sequence[str], pattern: re.Pattern[str]) -> list[_IndexedLine]:
    """Return each line as `pattern` splits it, or [] if its numbers are not indices."""
    indexed = [match for line in lines if (match := _match_line(line, pattern))]
    # "50 km/h" is a label. Numbers are indices only if they are consecutive from 0 or 1.
    numbers = sorted(line.number for line in indexed)
    is_consecutive = any(numbers == list(range(first, first + len(lines))) for first in (0, 1))
    return indexed if is_consecutive and not _has_repeated_label(indexed) else []


def _has_repeated_label(lines: Sequence[_IndexedLine]) -> bool:
    """Return whether `lines` repeat one label, as in "Class 1" and "Class 2", or "2 fingers"."""
    repeat_count = max(Counter(get_name_key(line.label) for line in lines).values(), default=0)
    is_delimited = all(line.is_delimited for line in lines)
    return repeat_count > max(len(lines) - 1 if is_delimited else len(lines) // 2, 1)


def _check_no_index_column(lines: Sequence[str], origin: str) -> None:
    """Raise if most lines have a column of numbers, which is then an invalid index column."""
    for pattern, position in ((_INDEX_FIRST, "before"), (_INDEX_LAST, "after")):
        matches = [_match_line(line, pattern) for line in lines]
        delimited = [match for match in matches if match and match.is_delimited]
        if 2 * len(delimited) > len(lines) and not _has_repeated_label(delimited):
            cause = "they do not count up from 0 or 1"
            if None in matches:
                cause = f"'{lines[matches.index(None)]}' has none"
            raise EdgeExitError(
                f"{origin} has indices {position} its labels, but {cause}. Correct that, or "
                f"{_JSON_REMEDY}."
            )


def _strip_quotes(label: str) -> str:
    if len(label) > 1 and label[0] == label[-1] and label[0] in "\"'":
        return label[1:-1].replace(label[0] * 2, label[0])
    return label
