"""The log's rows, and aggregates of them. The fields are SQL columns and JSON keys."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Annotated

from msgspec import Meta, Struct, structs

MAX_RECENT_INTERVALS = 500
_MIN_RECENT_S, _MIN_RECENT_FRAMES = 5.0, 10

# Checked on reading, so that a corrupt value counts as damage.
Timestamp = Annotated[float, Meta(ge=-1e10, le=1e11)]


class Event(Struct, kw_only=True):
    """A change of a region's state: to a label, to "unknown" or to "unavailable"."""

    id: str
    time: Timestamp
    """Seconds since 1970."""
    region: str
    outcome: str
    label: str | None = None
    confidence: float | None = None
    seconds: float | None = None
    """How long it lasted; None until it ends."""
    position_s: float | None = None
    """The position in the source, if that is a file that is not played in real time."""
    snapshot: str | None = None
    """A path below `snapshots/` in the state directory. The cap may have deleted it since."""

    def __str__(self) -> str:
        parts = [
            (self.label and self.confidence, " ({:.0%})"),
            (self.position_s, " at {:.1f} s"),
            (self.seconds, " for {:.1f} s"),
        ]
        details = "".join(template.format(value) for value, template in parts if value is not None)
        return f"{self.region}: {self.label or self.outcome}{details}"


class EventCount(Struct):
    """The roll-up of events that the log's cap has deleted."""

    time: Timestamp
    """When the last of them began, in seconds since 1970."""
    name: str
    """Their label, or else their outcome."""
    count: int


class Interval(Struct, kw_only=True):
    """A few seconds of activity in one mode, or a roll-up of several such intervals."""

    time: Timestamp
    """When it ended, in seconds since 1970."""
    seconds: Annotated[float, Meta(gt=0, le=1e10)]
    mode: str
    """The active mode: the configured or scheduled one, or `pause`."""
    level: str
    """In `auto`, the nearest fixed mode; otherwise the same as `mode`."""
    frames: int
    """Frames processed, including those that the motion gate skipped."""
    classified: int
    """Frames that reached the model."""
    inference_ms: float
    """The total for the classified frames."""
    slowest_ms: float
    exits: list[int]
    """The image count of each exit."""
    cpu_percent: float
    """The service's own load, with the camera's process; 100 is one core."""
    other_cpu_percent: float | None
    """Other processes' load; 100 is every core."""
    temperature_c: float | None
    battery_percent: float | None
    joules: float
    energy_source: str

    def get_kind(self) -> tuple[str, str, str]:
        """Return what must be equal for two intervals to be merged."""
        return self.mode, self.level, self.energy_source


class ChartPoint(Struct):
    """One step of a chart."""

    time: float
    """When it ended, in seconds since 1970."""
    seconds: float
    fps: float
    watts: float
    temperature_c: float | None
    battery_percent: float | None


class IntervalMetrics(Struct, kw_only=True):
    """The metrics of several intervals. A metric is None if it has no samples."""

    seconds: float
    frames: int
    classified: int
    fps: float | None
    classified_fps: float | None
    latency_ms: float | None
    slowest_ms: float | None
    exit_shares: list[float]
    cpu_percent: float | None
    other_cpu_percent: float | None
    temperature_c: float | None
    """The maximum."""
    battery_percent: float | None
    """The latest."""
    watts: float | None
    joules: float
    joules_per_frame: float | None
    energy_source: str | None


class IntervalTotals:
    """A running sum, so a report over months takes no more memory than one over minutes."""

    def __init__(self, intervals: Iterable[Interval] = ()) -> None:
        self._seconds = self._inference_ms = self._slowest_ms = self._joules = (
            self._cpu_integral
        ) = 0.0
        self._other_cpu_integral = self._other_cpu_s = 0.0
        self._frame_count = self._classified_count = 0
        self._exit_counts: list[int] = []
        self._max_celsius: float | None = None
        self._battery_percent: float | None = None
        self._energy_sources: set[str] = set()
        for interval in intervals:
            self.add(interval)

    def add(self, interval: Interval) -> None:
        self._seconds += interval.seconds
        self._frame_count += interval.frames
        self._classified_count += interval.classified
        self._inference_ms += interval.inference_ms
        self._slowest_ms = max(self._slowest_ms, interval.slowest_ms)
        self._exit_counts = [
            a + b for a, b in zip_longest(self._exit_counts, interval.exits, fillvalue=0)
        ]
        self._cpu_integral += interval.cpu_percent * interval.seconds
        self._joules += interval.joules
        self._energy_sources.add(interval.energy_source)
        if interval.other_cpu_percent is not None:
            self._other_cpu_integral += interval.other_cpu_percent * interval.seconds
            self._other_cpu_s += interval.seconds
        if (celsius := interval.temperature_c) is not None:
            self._max_celsius = (
                celsius if self._max_celsius is None else max(celsius, self._max_celsius)
            )
        if interval.battery_percent is not None:
            self._battery_percent = interval.battery_percent

    def get_merged_interval(self, last: Interval) -> Interval:
        """Return the totals as one interval, with the time and mode of `last`."""
        return structs.replace(
            last,
            seconds=self._seconds,
            frames=self._frame_count,
            classified=self._classified_count,
            inference_ms=self._inference_ms,
            slowest_ms=self._slowest_ms,
            exits=self._exit_counts,
            cpu_percent=self._cpu_integral / self._seconds,
            other_cpu_percent=_compute_ratio(self._other_cpu_integral, self._other_cpu_s),
            temperature_c=self._max_celsius,
            battery_percent=self._battery_percent,
            joules=self._joules,
        )

    def get_metrics(self) -> IntervalMetrics:
        image_count = sum(self._exit_counts)
        return IntervalMetrics(
            seconds=round(self._seconds, 3),
            frames=self._frame_count,
            classified=self._classified_count,
            fps=_compute_ratio(self._frame_count, self._seconds),
            classified_fps=_compute_ratio(self._classified_count, self._seconds),
            latency_ms=_compute_ratio(self._inference_ms, self._classified_count),
            slowest_ms=round(self._slowest_ms, 3) if self._classified_count else None,
            exit_shares=[
                round(count / image_count, 4) for count in self._exit_counts if image_count
            ],
            cpu_percent=_compute_ratio(self._cpu_integral, self._seconds),
            other_cpu_percent=_compute_ratio(self._other_cpu_integral, self._other_cpu_s),
            temperature_c=self._max_celsius,
            battery_percent=self._battery_percent,
            watts=_compute_ratio(self._joules, self._seconds),
            joules=round(self._joules, 3),
            joules_per_frame=_compute_ratio(self._joules, self._frame_count),
            energy_source=" and ".join(sorted(self._energy_sources)) or None,
        )


def select_recent_intervals(intervals: Sequence[Interval]) -> list[Interval]:
    """Return the last few seconds in the latest mode; at low rates, enough for several frames."""
    selected: list[Interval] = []
    seconds, frame_count = 0.0, 0
    for interval in reversed(intervals[-MAX_RECENT_INTERVALS:]):
        is_other = (interval.mode, interval.level) != (intervals[-1].mode, intervals[-1].level)
        if is_other or (seconds >= _MIN_RECENT_S and frame_count >= _MIN_RECENT_FRAMES):
            break
        selected.append(interval)
        seconds, frame_count = seconds + interval.seconds, frame_count + interval.frames
    return selected[::-1]


def format_metrics(metrics: IntervalMetrics) -> str:
    """Return the available `metrics` as one line."""
    exits = "/".join(f"{fraction * 100:.0f}" for fraction in metrics.exit_shares)
    parts = [
        (metrics.fps, "{:.2f} fps"),
        (metrics.classified, f"{{}} of {metrics.frames} frames classified"),
        (metrics.latency_ms, "{:.1f} ms each"),
        (exits or None, "exits {}%"),
        (metrics.cpu_percent, "CPU {:.0f}%"),
        (metrics.temperature_c, "{:.0f} C"),
        (metrics.battery_percent, "battery {:.0f}%"),
        (metrics.watts, f"{{:.2f}} W ({metrics.energy_source})"),
        (metrics.joules_per_frame, "{:.3g} J a frame"),
    ]
    return ", ".join(template.format(value) for value, template in parts if value is not None)


def _compute_ratio(total: float, count: float) -> float | None:
    return float(f"{total / count:.5g}") if count else None
