"""Solar and load profiles: CSV tables of values by time of day, in the forms that users type."""

import csv
import math
import re
from bisect import bisect_right
from collections.abc import Container, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from edgeexit.errors import EdgeExitError
from edgeexit.names import decode_text

ProfileKind = Literal["solar", "load"]
_HOUR_WORDS = {"h", "hr", "hrs", "hour", "hours"}
_WATT_WORDS = {"w", "watt", "watts"}
_QUALIFIERS = {"in", "of", "the", "avg", "average", "mean", "total"}
_PARTIAL_TIME_WORDS = {"day", "date", "weekday", "month", "min", "minute", "minutes"}
_MAX_TITLE_LINES = 50
# A spreadsheet's error, such as #N/A or #REF!, is a cell: as a comment it would drop its row.
_COMMENT = re.compile(r"#(?!(?:n/a|[a-z/0]{3,12}[!?])(?:[,;|\s\"]|$)|#{0,20}[,;|]).*")
MAX_BYTES = 2_000_000
_DAY_H = 24
_UNITS = {"watts": "w|watts?", "cpu": "%"}
_MAX_VALUES = {"watts": 10_000, "cpu": 100}
_COMPACT_CLOCK = re.compile(r"([01]\d|2[0-3])[0-5]\d|2400")
_BARE_NUMBER = re.compile(r"[\d.,e+-]+")
# A day's profile in minutes, or in clock times without the colon, reaches at least this value.
_MIN_AMBIGUOUS_HOURS = 600
_CLOCK = re.compile(r"(\d{1,4})(?::([0-5]\d)(?::([0-5]\d))?)?\s*(?:([ap])\.?m\.?)?")


class _Column(NamedTuple):
    first_words: set[str]
    """A heading that starts with one of these is a candidate for this column."""
    other_words: set[str]
    """Any word outside both sets may be another unit, such as mA or W/m2."""
    unit: str


_TIME = _Column({"time", *_HOUR_WORDS}, {"day", "local", "start", "hh", "mm", "ss", "24"}, "hours")
_SOLAR = _Column({"power", "solar", *_WATT_WORDS}, {"panel", "pv", "output", "input"}, "watts")
_LOAD = _Column({"power", *_WATT_WORDS}, {"load", "draw", "other", "extra"}, "watts")
_CPU = _Column({"cpu"}, {"%", "percent", "pct", "load", "use", "usage"}, "percent")
_COLUMNS: dict[ProfileKind, dict[str, _Column]] = {
    "solar": {"time": _TIME, "watts": _SOLAR},
    "load": {"time": _TIME, "watts": _LOAD, "cpu": _CPU},
}


class _Header(NamedTuple):
    line_index: int
    delimiter: str
    cells: list[str]
    time_index: int
    value_indices: dict[str, int]

    @property
    def names_hours(self) -> bool:
        return bool(_HOUR_WORDS & set(_split_words(self.cells[self.time_index])))

    @property
    def partial_time_indices(self) -> list[int]:
        """The other columns that hold a part of the time, such as the day."""
        return [
            index
            for index, cell in enumerate(self.cells)
            if _split_words(cell)[0] in _PARTIAL_TIME_WORDS
        ]


def _find_header(path: Path, lines: list[str], kind: ProfileKind) -> _Header:
    """Return the first of `lines` that names the time and at least one value of `kind`."""
    columns, errors = _COLUMNS[kind], []
    for line_index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in ",;\t| ":
            cells = _split_cells(line, delimiter)
            candidates = {
                name: indices
                for name, column in columns.items()
                if (indices := [i for i, cell in enumerate(cells) if _is_candidate(cell, column)])
            }
            # A title such as "Solar watts by hour" is no header.
            is_title = delimiter == " " and len(candidates) < len(cells)
            if "time" not in candidates or len(candidates) < 2 or is_title:
                continue
            try:
                indices_by_name = {
                    name: _select_column(cells, indices, name, columns[name])
                    for name, indices in candidates.items()
                }
            except ValueError as error:
                errors.append(f"{path}, line {line_index + 1}: {error}.")
                break
            time_index = indices_by_name.pop("time")
            return _Header(line_index, delimiter, cells, time_index, indices_by_name)
    raise EdgeExitError(
        errors[-1]
        if errors
        else f"{path} has no header that names its columns. Start it with the line "
        f"'{','.join(columns)}', and save it as CSV in UTF-8."
    )


def _split_cells(line: str, delimiter: str) -> list[str]:
    line = _COMMENT.sub("", line[:10_000])
    line = " ".join(line.split()) if delimiter == " " else line
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _split_words(heading: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+|[%/]", heading) or [""]


def _is_candidate(heading: str, column: _Column) -> bool:
    words = _split_words(heading)
    # "Load" or "Panel" could be in any unit, but "Load (W)" is clear.
    names_watts = column.unit == "watts" and words[0] in column.other_words and words[-1] == "w"
    return words[0] in column.first_words or names_watts


def _select_column(cells: list[str], indices: list[int], name: str, column: _Column) -> int:
    """Return the only one of `indices` whose heading means `column` in its unit."""
    known_words = column.first_words | column.other_words | _QUALIFIERS
    valid = [index for index in indices if known_words.issuperset(_split_words(cells[index]))]
    if not valid:
        raise ValueError(
            f"the column {cells[indices[0]][:60]!r} may not be in {column.unit}. "
            f"Convert it to {column.unit}, and name it {name!r}"
        )
    if len(valid) > 1:
        first, second = (cells[index][:60] for index in valid[:2])
        raise ValueError(
            f"both {first!r} and {second!r} could be the column {name!r}. Rename or remove one"
        )
    return valid[0]


class Profile(NamedTuple):
    """A step function: each value applies until the next hour. Its period is whole days."""

    hours: tuple[float, ...] = (0.0,)
    values: tuple[float, ...] = (0.0,)

    def get_value(self, hour: float) -> float:
        period = _DAY_H * max(math.ceil(self.hours[-1] / _DAY_H), 1)
        # Before the first row, index -1 carries the last row over midnight.
        return self.values[bisect_right(self.hours, hour % period) - 1]


def read_profiles(path: Path, kind: ProfileKind) -> Mapping[str, Profile]:
    """Return the file's columns by name: "watts" or, for a load, "watts", "cpu" or both."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise EdgeExitError(f"{path} is over 2 MB. A row an hour is plenty for a profile.")
    lines = decode_text(content, "replace").lower().splitlines()
    header = _find_header(path, lines, kind)
    table = {
        number: cells + [""] * (len(header.cells) - len(cells))
        for number, line in enumerate(lines[header.line_index + 1 :], header.line_index + 2)
        if any(cells := _split_cells(line, header.delimiter)) and cells != header.cells
    }
    if not table:
        raise EdgeExitError(f"{path} has no rows under its header. Add one, such as 06:00,2.5")
    for index in header.partial_time_indices:
        if len({cells[index] for cells in table.values()} - {""}) > 1:
            raise EdgeExitError(
                f"{path} has a part of the time in the column {header.cells[index][:60]!r}. "
                "Put all of it in one column: 06:30, or 30:30 for the second day."
            )

    times = [cells[header.time_index] for cells in table.values()]
    # No count of hours has a leading zero, so 0600 shows that 1800 is a clock time too.
    is_compact = all(map(_COMPACT_CLOCK.fullmatch, times)) and min(times).startswith("0")
    rows: dict[float, dict[str, float]] = {}
    bare_times: dict[float, tuple[int, str]] = {}
    for (number, cells), text in zip(table.items(), times, strict=True):
        try:
            if any(cells[len(header.cells) :]):
                raise ValueError("it has more cells than the header. Write decimals with a point")
            hour = _parse_hour(f"{text[:2]}:{text[2:]}" if is_compact else text)
            row = {
                name: _parse_value(cells[index], name)
                for name, index in header.value_indices.items()
            }
            if rows.setdefault(hour, row) != row:
                raise ValueError("its time appears twice. For a second day, count on from 24")
        except ValueError as error:
            raise EdgeExitError(f"{path}, line {number}: {error}.") from None
        if _BARE_NUMBER.fullmatch(text) and not is_compact:
            bare_times[hour] = number, text
    hours = tuple(sorted(rows))
    if ambiguity := _find_ambiguous_time(hours, bare_times.keys(), header):
        hour, alternative = ambiguity
        number, text = bare_times[hour]
        raise EdgeExitError(
            f"{path}, line {number}: the time {text} could be hours or {alternative}. "
            "Write times with a colon: 06:00, or 30:00 for the second day."
        )
    return {
        name: Profile(hours, tuple(rows[hour][name] for hour in hours))
        for name in header.value_indices
    }


def _find_ambiguous_time(
    hours: Sequence[float], bare_hours: Container[float], header: _Header
) -> tuple[float, str] | None:
    """Return one of `bare_hours`, which have no colon or unit, and what else it could mean."""
    for previous, hour in pairwise((0.0, *hours)):
        skips_a_day = hour >= 100 and hour - previous > _DAY_H
        is_too_large = hour >= _MIN_AMBIGUOUS_HOURS and not header.names_hours
        if hour in bare_hours and (skips_a_day or is_too_large):
            return hour, "minutes, or a clock time without its colon"
    # A spreadsheet stores 18:00 as 0.75.
    fractions = [hour for hour in hours if hour in bare_hours and 0 < hour < 1]
    return (fractions[0], "a fraction of a day") if fractions and hours[-1] <= 1 else None


def _parse_hour(text: str) -> float:
    clock = _CLOCK.fullmatch(text)
    if clock and not (clock[4] and int(clock[1]) > 12):
        hour = int(clock[1]) % 12 + 12 * (clock[4] == "p") if clock[4] else int(clock[1])
        return hour + int(clock[2] or 0) / 60 + int(clock[3] or 0) / 3600
    # "6.30" is rejected: it could mean 06:30 or 6.3 hours.
    if re.fullmatch(
        r"(?!0\d[.,][27]5)\d{1,4}([.,](\d|00|25|75))?\s*h?|\d(\.\d+)?e[+-]0?[0-3]", text
    ):
        return float(text.removesuffix("h").replace(",", "."))
    raise ValueError(f"{text!r} is not a clear time. Write it as 06:30, or as hours: 6.5")


def _parse_value(text: str, name: str) -> float:
    match = re.fullmatch(rf"\+?(\d*[.,]?\d+(?:e[+-]?\d+)?)\s*(?:{_UNITS[name]})?", text)
    if match and not re.fullmatch(r"[1-9]\d*,\d{3}", match[1]):
        value = float(match[1].replace(",", "."))
        if value <= _MAX_VALUES[name]:
            return value
    raise ValueError(
        f"{name} is {text!r}. Write a plain number from 0 to {_MAX_VALUES[name]}, as 2.5"
    )
