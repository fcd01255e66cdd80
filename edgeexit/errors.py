"""The exception for errors that a user can correct, and suggestions for mistyped names."""

import difflib
from collections.abc import Iterable

_MAX_LINE_LENGTH = 1000


class EdgeExitError(Exception):
    """Bad input. The message names the cause and the remedy, and is shown without a traceback."""

    def __str__(self) -> str:
        """Return the message with control characters escaped and long lines truncated."""
        return "\n".join(map(_sanitize_line, super().__str__().split("\n")))


def suggest_names(name: str, candidates: Iterable[str], max_count: int = 5) -> str:
    """Return a sentence that lists up to `max_count` of `candidates`, those nearest to `name`."""
    key = name[:100].casefold()  # difflib's time is superlinear in the length.
    by_key = {candidate.casefold(): candidate for candidate in candidates}
    if len(by_key) <= max_count:
        matches = difflib.get_close_matches(key, by_key, n=1)
        choices = f"Choose from: {', '.join(by_key.values())}."
        return f"Did you mean '{by_key[matches[0]]}'? {choices}" if matches else choices
    matches = difflib.get_close_matches(key, by_key, n=max_count, cutoff=0)
    return f"The nearest are: {', '.join(by_key[match] for match in matches)}."


def _sanitize_line(line: str) -> str:
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    return line if len(line) <= _MAX_LINE_LENGTH else f"{line[:500]} ... {line[-400:]}"
