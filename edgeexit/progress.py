"""Progress bars, and the logger for messages that are not part of a result. Both use stderr."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from edgeexit.names import escape_controls

T = TypeVar("T")
LOG_INTERVAL_S = 30
"""The time between progress lines when stderr is not a terminal."""


class _StderrHandler(logging.Handler):
    """Prints to the current `sys.stderr`, which a progress bar redirects while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        lines = map(escape_controls, record.getMessage().split("\n"))
        print(*lines, sep="\n", file=sys.stderr, flush=True)


# It has its own handler, so that `train` and `adopt` report progress in an unconfigured program.
logger = logging.getLogger(__name__)
logger.addHandler(_StderrHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


def track_progress(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """Yield `items` under a progress bar or, without a terminal, with periodic log lines."""
    if sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        yield from progress.track(items, title, total, console=console, refresh_per_second=2)
        return
    started = reported = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - reported > LOG_INTERVAL_S:
            reported = now
            remaining_s = (now - started) / count * (total - count)
            logger.info(f"{title}: {count} of {total}, {remaining_s:.0f} s left")


@contextmanager
def show_spinner(title: str) -> Iterator[None]:
    """On a terminal, show a spinner and the elapsed time during a step of unknown length."""
    if not sys.stderr.isatty():
        yield
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.SpinnerColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
        transient=True,
        redirect_stdout=False,
    ) as display:
        display.add_task(title, total=None)
        yield
