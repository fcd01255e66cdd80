"""`edgeexit report`"""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgeexit.cli import options
from edgeexit.cli.output import format_local_time, print_json, print_line, print_table
from edgeexit.progress import logger

if TYPE_CHECKING:
    from edgeexit.storage.reports import LogReport

_DAY_S = 86_400
# Each metric's attribute, heading and format.
_COLUMNS = [
    ("frames", "Frames", "{}"),
    ("classified", "Classified", "{}"),
    ("fps", "FPS", "{:.2f}"),
    ("latency_ms", "ms", "{:.1f}"),
    ("cpu_percent", "CPU", "{:.0f}%"),
    ("watts", "W", "{:.2f}"),
    ("joules_per_frame", "J/frame", "{:.3g}"),
]


@click.command()
@options.config
@click.option("--since", metavar="WHEN", help="An age (90m, 12h, 7d), a date and time, or today.")
@click.option("--until", metavar="WHEN", help="As for --since. A date alone includes that day.")
@click.option("--events", is_flag=True, help="List the events instead.")
@click.option("--json", "as_json", is_flag=True, help="Print one object; with --events, one each.")
@click.option("--csv", "as_csv", is_flag=True, help="Print a row for each interval or event.")
@click.option("--plot", type=options.FILE, help="Also write a plot, as PNG, SVG or PDF.")
def report(
    config: Path | None,
    since: str | None,
    until: str | None,
    events: bool,
    as_json: bool,
    as_csv: bool,
    plot: Path | None,
) -> None:
    """Summarize the service's log by mode.

    The summary has frames, speed, energy and events.

    \b
    Example:
      edgeexit report --since 24h --plot day.png
      edgeexit report --events --since today --csv > visits.csv
    """
    from edgeexit.config.loader import find_config
    from edgeexit.service.control import flush_and_get_state_dir
    from edgeexit.storage import reports
    from edgeexit.storage.queries import read_events

    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    start = reports.parse_timestamp(since, datetime.now()) if since else -math.inf
    end = reports.parse_timestamp(until, datetime.now(), end_of_day=True) if until else math.inf
    if start > end:
        raise click.UsageError("--since is later than --until. Swap them.")
    state_dir = flush_and_get_state_dir(find_config(config))
    with _open_period(state_dir, start, end) as (log_directory, summary):
        period = log_directory, start, end
        if plot:
            reports.plot_log(*period, summary, plot)
            logger.info(f"Wrote {plot}.")
        if events and summary.rolled_up_events:
            logger.info(
                f"{summary.rolled_up_events} older events of this period remain only as counts, "
                "as the log has reached `log.max_mb`."
            )
        if as_csv:
            read_rows = reports.read_event_rows if events else reports.read_interval_rows
            reports.write_csv(read_rows(*period), sys.stdout)
        elif events and as_json:
            for event in read_events(*period):
                print_json(event)
        elif events:
            for event in read_events(*period):
                print_line(f"{format_local_time(event.time)}  {event}")
        elif as_json:
            print_json(summary)
        else:
            _print_summary(summary)


@contextmanager
def _open_period(state_dir: Path, since: float, until: float) -> Iterator[tuple[Path, "LogReport"]]:
    """Yield a state directory whose log is readable in the period, and the period's summary."""
    from edgeexit.service.control import request_log_check
    from edgeexit.storage.queries import DamagedLogError
    from edgeexit.storage.reports import create_report
    from edgeexit.storage.salvage import open_salvaged_copy

    with ExitStack() as stack:
        try:
            summary = create_report(state_dir, since, until)
        except DamagedLogError:
            copy_directory, result = stack.enter_context(open_salvaged_copy(state_dir))
            logger.info(
                f"The log in {state_dir} is damaged. This report uses its {result.event_count} "
                f"readable events and {result.interval_count} intervals; `edgeexit serve` "
                "salvages them permanently."
            )
            request_log_check(state_dir)
            state_dir, summary = copy_directory, create_report(copy_directory, since, until)
        yield state_dir, summary


def _print_summary(summary: "LogReport") -> None:
    if summary.start is None or summary.end is None:
        click.echo("No interval was logged in this period.")
    else:
        click.echo(f"From {format_local_time(summary.start)} to {format_local_time(summary.end)}")
        rows = list(summary.modes.items())
        if len(summary.auto_levels) > 1:
            rows += [(f"auto: {name}", metrics) for name, metrics in summary.auto_levels.items()]
        if len(summary.modes) > 1:
            rows.append(("all", summary))
        print_table(
            ["Mode", "Time", *(heading for _, heading, _ in _COLUMNS)],
            (
                [name, str(timedelta(seconds=round(metrics.seconds)))]
                + [
                    "-" if (value := getattr(metrics, key)) is None else template.format(value)
                    for key, _, template in _COLUMNS
                ]
                for name, metrics in rows
            ),
        )
        click.echo(f"Energy: {summary.joules / 3600:.3g} Wh ({summary.energy_source})")
    counts = ", ".join(f"{name} {count}" for name, count in summary.events.items())
    first_event_time, title = summary.events_start, "Events"
    # An earlier release deleted intervals at `log.max_mb`, so its events can be older.
    if first_event_time and summary.start and first_event_time < summary.start - _DAY_S:
        title = f"Events since {format_local_time(first_event_time)}, before the first interval"
    print_line(f"{title}: {counts or 'none'}")
