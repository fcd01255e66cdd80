"""Reports on a period of the log: a summary, CSV rows and a plot."""

import csv
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import TextIO

import msgspec

from edgeexit.config.values import Duration
from edgeexit.errors import EdgeExitError
from edgeexit.files import atomic_write
from edgeexit.storage.queries import read_event_counts, read_events, read_intervals
from edgeexit.storage.records import IntervalMetrics, IntervalTotals

_PLOT_POINT_COUNT = 600
_PANEL_TITLES = {
    "fps": "Frames/s",
    "latency_ms": "Latency, ms",
    "watts": "Power, W",
    "temperature_c": "Temperature, °C",
    "battery_percent": "Battery, %",
}


class LogReport(IntervalMetrics, kw_only=True):
    """The metrics of a period, in total and by mode."""

    start: float | None
    end: float | None
    modes: dict[str, IntervalMetrics]
    auto_levels: dict[str, IntervalMetrics]
    """The time in `auto`, by the nearest fixed mode."""
    events: dict[str, int]
    """The event count, by label or outcome."""
    events_start: float | None
    """When the first of them began."""
    rolled_up_events: int
    """How many of them remain only as counts."""


def create_report(state_dir: Path, since: float = -math.inf, until: float = math.inf) -> LogReport:
    overall = IntervalTotals()
    modes: defaultdict[str, IntervalTotals] = defaultdict(IntervalTotals)
    levels: defaultdict[str, IntervalTotals] = defaultdict(IntervalTotals)
    start, end = math.inf, None
    for interval in read_intervals(state_dir, since, until):
        start, end = min(start, interval.time - interval.seconds), interval.time
        overall.add(interval)
        modes[interval.mode].add(interval)
        if interval.mode == "auto":
            levels[interval.level].add(interval)
    events, events_start = Counter[str](), math.inf
    for roll_up in read_event_counts(state_dir, since, until):
        events[roll_up.name] += roll_up.count
        events_start = min(events_start, roll_up.time)
    rolled_up_events = events.total()
    for event in read_events(state_dir, since, until):
        events[event.label or event.outcome] += 1
        events_start = min(events_start, event.time)
    return LogReport(
        **msgspec.structs.asdict(overall.get_metrics()),
        start=None if end is None else start,
        end=end,
        modes={name: totals.get_metrics() for name, totals in modes.items()},
        auto_levels={name: totals.get_metrics() for name, totals in levels.items()},
        events=dict(events.most_common()),
        events_start=events_start if events else None,
        rolled_up_events=rolled_up_events,
    )


def parse_timestamp(text: str, now: datetime, end_of_day: bool = False) -> float:
    """Return the timestamp of `text`: an age such as "90m", "today", or an ISO date and time.

    A day without a time is its start, or with `end_of_day` its end.
    """
    text = text.strip().lower()
    with suppress(ValueError):
        return now.timestamp() - Duration.parse(text)
    days = {"today": now.date(), "yesterday": now.date() - timedelta(days=1)}
    text = str(days.get(text, text))
    try:
        parsed = datetime.fromisoformat(text.upper())
        return (parsed + timedelta(days=end_of_day and len(text) <= 10)).timestamp()
    except (ValueError, OverflowError):
        raise EdgeExitError(
            f"'{text}' is not a time. Give an age such as 90m, 12h or 7d, "
            "a date such as 2027-03-01 or 2027-03-01T18:00, or today."
        ) from None


def format_local_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).astimezone().isoformat(timespec="seconds")


def read_interval_rows(state_dir: Path, since: float, until: float) -> Iterator[dict[str, object]]:
    for interval in read_intervals(state_dir, since, until):
        metrics = IntervalTotals([interval]).get_metrics()
        yield {
            "time": format_local_time(interval.time),
            "mode": interval.mode,
            "level": interval.level,
            **msgspec.structs.asdict(metrics),
            "exit_shares": " ".join(map(str, metrics.exit_shares)),
        }


def read_event_rows(state_dir: Path, since: float, until: float) -> Iterator[dict[str, object]]:
    for event in read_events(state_dir, since, until):
        yield msgspec.structs.asdict(event) | {"time": format_local_time(event.time)}


def write_csv(rows: Iterable[Mapping[str, object]], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    for index, row in enumerate(rows):
        if index == 0:
            writer.writerow(row)
        writer.writerow(map(_escape_formula, row.values()))


def _escape_formula(cell: object) -> object:
    """Prevent a spreadsheet from evaluating a label as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def plot_log(state_dir: Path, since: float, until: float, report: LogReport, output: Path) -> None:
    """Draw a panel for each metric that was measured, with a colour for each mode."""
    file_format = output.suffix[1:].lower()
    if file_format not in ("png", "svg", "pdf"):
        raise EdgeExitError(f"Cannot draw {output.name}. End its name in .png, .svg or .pdf.")
    try:
        import numpy as np
        from matplotlib.figure import Figure
    except ImportError:
        raise EdgeExitError("A plot needs matplotlib: pip install matplotlib") from None
    if report.start is None or report.end is None:
        raise EdgeExitError("Nothing was logged in that period. Try an earlier --since.")

    step = (report.end - report.start) / _PLOT_POINT_COUNT
    buckets: defaultdict[str, defaultdict[int, IntervalTotals]] = defaultdict(
        lambda: defaultdict(IntervalTotals)
    )
    for interval in read_intervals(state_dir, since, until):
        name = f"auto: {interval.level}" if interval.mode == "auto" else interval.mode
        buckets[name][math.floor(interval.time / step)].add(interval)

    panels = {
        key: title for key, title in _PANEL_TITLES.items() if getattr(report, key) is not None
    }
    figure = Figure(figsize=(10, 1 + 1.7 * len(panels)), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for name, points in buckets.items():
        times = np.array([datetime.fromtimestamp(bucket * step) for bucket in points])
        samples = [totals.get_metrics() for totals in points.values()]
        for axis, key in zip(axes, panels, strict=True):
            values = np.array([getattr(metrics, key) for metrics in samples], dtype=float)
            axis.plot(times, values, ".", label=name.replace("$", r"\$"))
    for axis, title in zip(axes, panels.values(), strict=True):
        axis.set_ylabel(title)
        axis.set_ylim(min(0, axis.get_ylim()[0]), axis.dataLim.y1 * 1.15 or 1)
        axis.grid(alpha=0.3)
    axes[0].set_title(f"Power: {report.energy_source}", loc="right", fontsize="small")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper left", ncols=6)
    with atomic_write(output) as file:
        figure.savefig(file, format=file_format)
