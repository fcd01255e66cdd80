"""Printing results to stdout."""

import sys
import time
from collections.abc import Iterable, Sequence

import click

from edgeexit.names import CONTROL_CHARACTERS, escape_controls


def print_json(value: object) -> None:
    """Print one line of JSON."""
    import msgspec

    # JSON itself requires escapes only below U+0020.
    line = msgspec.json.encode(value).decode()
    click.echo(CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", line).encode())


def print_line(text: str) -> None:
    """Print one line that may hold user-supplied text, with control characters escaped."""
    click.echo(escape_controls(text))


def format_local_time(timestamp: float) -> str:
    """Return `timestamp` in local time, without the time zone that JSON and CSV include."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def print_table(
    columns: Sequence[str],
    rows: Iterable[Sequence[str]],
    text_column_count: int = 1,
    markdown: bool = False,
) -> None:
    """Print a table with `text_column_count` left-aligned columns, then right-aligned numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(
        box=box.MARKDOWN if markdown else box.SIMPLE_HEAD, show_edge=False, pad_edge=False
    )
    for index, column in enumerate(columns):
        table.add_column(
            column, justify="left" if index < text_column_count else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(escape_controls, row))
    # Labels are user-supplied, so markup is off. Rows do not wrap in a pipe or in Markdown.
    width = None if sys.stdout.isatty() and not markdown else 500
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
