"""Value types that several tables of the config share: durations, secrets and commands."""

import re
import shlex
from typing import Self

_UNIT_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 604_800),
}
_DURATION_TERM = re.compile(r"(\d{1,9}(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*")


class Duration(float):
    """A positive length of time in seconds, written as "90s", "12h" or "1d 6h"."""

    @classmethod
    def parse(cls, value: object) -> Self:
        """Raise `ValueError` if `value` has no unit: a bare number could be seconds or hours."""
        text = str(value).strip().lower()
        terms = _DURATION_TERM.findall(text) if len(text) < 100 else []
        has_unknown_unit = any(unit not in _UNIT_SECONDS for _, unit in terms)
        if not terms or _DURATION_TERM.sub("", text) or has_unknown_unit:
            raise ValueError(
                f'{value!r} is not a duration. Give a number and a unit, such as "30s", "15m", '
                '"12h" or "1d 6h"'
            )
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in terms)
        if seconds < 0.001:
            raise ValueError(f"{value!r} is shorter than 1 ms. Give a duration above zero")
        return cls(seconds)

    def __str__(self) -> str:
        unit = next((unit for unit in "dhm" if self % _UNIT_SECONDS[unit] == 0), "s")
        return f"{self / _UNIT_SECONDS[unit]:.10g}{unit}"


class Secret(str):
    """A password or token. The loader does not strip it, and `repr` masks it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "'***'" if self else "''"


def split_command(key: str, command: tuple[str, ...]) -> tuple[str, ...]:
    """Return the argv of the setting `key`, given as a list or as one line. No shell runs it."""
    if len(command) != 1:
        return command
    argv = shlex.split(command[0])
    if {"&&", "||", ";", "|", ">"} & set(argv):
        raise ValueError(f"{key} runs without a shell. Put its steps in a script")
    return tuple(argv)
