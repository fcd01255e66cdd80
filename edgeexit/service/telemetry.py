"""Counting the loop's work: lifetime counters, samples, and the intervals of the log.

A sample covers at most `MAX_SAMPLE_S` seconds. The power controller and the status use samples;
the log stores intervals, each merged from consecutive samples.
"""

import logging
import math
import threading
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable

from msgspec import Struct

from edgeexit.config.settings import AUTO, Config
from edgeexit.power import EnergyMeasurement, SensorReadings, Workload
from edgeexit.service.observer import FrameResult, Observer, ObserverGroup
from edgeexit.service.power import OperatingState
from edgeexit.service.storage import Storage
from edgeexit.storage.records import (
    Event,
    Interval,
    IntervalMetrics,
    IntervalTotals,
    format_metrics,
    select_recent_intervals,
)
from edgeexit.storage.timestamps import shift_record

log = logging.getLogger(__name__)

MAX_SAMPLE_S = 5.0
LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5)
MAX_EVENT_SERIES = 200
_FIRST_SAMPLE_S = 0.5
_MAX_UNWRITTEN_S = 59.0
_RECENT_INTERVALS_S = 60.0
_WAIT_TIMEOUT_S = 2.0


class Counters(Observer):
    """The totals since the service started. Any thread may read them.

    They are plain numbers, so that only a service that is scraped imports prometheus-client.
    """

    def __init__(self) -> None:
        self.frame_count = self.classified_count = 0
        self.latency_sum_s = self.joules = 0.0
        self.latency_counts = [0] * (len(LATENCY_BUCKETS_S) + 1)
        """The predictions in each of `LATENCY_BUCKETS_S`, then those above the last bound."""
        self.exit_counts = Counter[int]()
        """The predictions by one-based exit number."""
        self.event_counts = Counter[tuple[str, str, str]]()
        """The events by region, outcome and label. Beyond `MAX_EVENT_SERIES`, the label is ""."""
        self.recent_intervals = deque[Interval]()
        """The intervals of the last minute, which the log may not contain yet."""

    def on_frame(self, result: FrameResult) -> None:
        self.frame_count += 1
        self.classified_count += bool(result.fresh)
        for _, _, prediction in result.fresh:
            latency_s = prediction.ms / 1000
            self.exit_counts[prediction.exit] += 1
            self.latency_sum_s += latency_s
            self.latency_counts[bisect_left(LATENCY_BUCKETS_S, latency_s)] += 1

    def on_event(self, event: Event) -> None:
        series = event.region, event.outcome, event.label or ""
        if series not in self.event_counts and len(self.event_counts) >= MAX_EVENT_SERIES:
            series = event.region, event.outcome, ""
        self.event_counts[series] += 1

    def on_interval(self, interval: Interval) -> None:
        self.joules += interval.joules
        self.recent_intervals.append(interval)
        while not 0 <= interval.time - self.recent_intervals[0].time <= _RECENT_INTERVALS_S:
            self.recent_intervals.popleft()


class _OpenSample(Struct):
    """The counters at the start of the current sample, and the times measured since."""

    start_time: float
    start_frame_count: int
    start_classified_count: int
    start_exit_counts: Counter[int]
    inference_s: float = 0.0
    max_inference_s: float = 0.0
    busy_s: float = 0.0
    camera_on_s: float = 0.0
    min_target_fps: float = math.inf


class Telemetry:
    """Samples the counters, merges the samples into intervals, and writes those in batches.

    Batches are less than a minute apart. `get_metrics`, `wait_for_metrics` and `request_flush`
    are safe from any thread.
    """

    def __init__(self, storage: Storage, group: ObserverGroup, now: float) -> None:
        self.counters = Counters()
        group.observers.insert(0, self.counters)  # First, so that plug-ins read current totals.
        self.start_time = now
        self.next_sample_time = now + _FIRST_SAMPLE_S
        self._storage, self._group = storage, group
        self._sample = self._open_sample(now)
        self._recent_samples: list[Interval] = []
        self._interval_samples: list[Interval] = []
        self._batch: list[Interval] = []
        self._has_metrics, self._is_flushed = threading.Event(), threading.Event()
        self._is_flushed.set()

    @property
    def is_flush_requested(self) -> bool:
        return not self._is_flushed.is_set()

    def record_frame_time(self, inference_s: float, busy_s: float) -> None:
        """Add the seconds that one frame spent in the model, and in the whole pipeline."""
        sample = self._sample
        sample.inference_s += inference_s
        sample.max_inference_s = max(sample.max_inference_s, inference_s)
        sample.busy_s += busy_s

    def record_camera_time(self, seconds: float) -> None:
        self._sample.camera_on_s += seconds

    def record_target_fps(self, fps: float) -> None:
        self._sample.min_target_fps = min(self._sample.min_target_fps, fps)

    def measure_workload(
        self, now: float, source_frame_count: int | None, state: OperatingState
    ) -> Workload:
        """Return the work of the current sample.

        `source_frame_count` is how many frames a live source produced in it; None for a file.
        """
        sample = self._sample
        seconds = max(now - sample.start_time, 1e-6)
        frame_count = self.counters.frame_count - sample.start_frame_count
        available_count = frame_count if source_frame_count is None else source_frame_count
        return Workload(
            seconds=seconds,
            frame_count=frame_count,
            inference_s=sample.inference_s,
            busy_s=sample.busy_s,
            target_fps=min(sample.min_target_fps, available_count / seconds),
            camera_on_s=sample.camera_on_s,
            is_governed=state.mode == AUTO,
        )

    def close_sample(
        self,
        now: float,
        workload: Workload,
        readings: SensorReadings,
        energy: EnergyMeasurement,
        state: OperatingState,
        config: Config,
    ) -> None:
        """Record the current sample, whose work is `workload`, and start the next at `now`."""
        sample, counters = self._sample, self.counters
        exit_counts = counters.exit_counts - sample.start_exit_counts
        busy_cores = sample.busy_s / workload.seconds
        cores = busy_cores if readings.process_cores is None else readings.process_cores
        record = Interval(
            time=self._storage.clock.get_time(),
            seconds=workload.seconds,
            mode=state.mode,
            level=state.level,
            frames=counters.frame_count - sample.start_frame_count,
            classified=counters.classified_count - sample.start_classified_count,
            inference_ms=sample.inference_s * 1000,
            slowest_ms=sample.max_inference_s * 1000,
            exits=[exit_counts[number] for number in range(1, max(exit_counts, default=0) + 1)],
            cpu_percent=cores * 100,
            other_cpu_percent=readings.other_cpu_percent,
            temperature_c=readings.celsius,
            battery_percent=round(readings.battery.percent, 1) if readings.battery else None,
            joules=energy.joules,
            energy_source=energy.source,
        )
        interval_s = config.log.interval_seconds
        self._add_sample(record, interval_s)
        self._sample = self._open_sample(now)
        self.next_sample_time = now + min(config.power.poll, interval_s, MAX_SAMPLE_S)
        if record.frames or now - self.start_time > _WAIT_TIMEOUT_S:
            self._has_metrics.set()

    def schedule_early_sample(self, now: float) -> None:
        """Shorten the current sample, so that the status soon has metrics for a new mode."""
        self.next_sample_time = now + _FIRST_SAMPLE_S

    def get_metrics(self) -> IntervalMetrics:
        """Return the metrics of the last few samples in the latest mode."""
        return IntervalTotals(self._recent_samples).get_metrics()

    def wait_for_metrics(self) -> None:
        """Block, for `_WAIT_TIMEOUT_S` at most, until a sample contains a frame."""
        self._has_metrics.wait(_WAIT_TIMEOUT_S)

    def request_flush(self) -> None:
        """Block, for `_WAIT_TIMEOUT_S` at most, until the loop calls `complete_flush_request`."""
        self._is_flushed.clear()
        self._is_flushed.wait(_WAIT_TIMEOUT_S)

    def complete_flush_request(self) -> None:
        self.flush()
        self._is_flushed.set()

    def flush(self) -> None:
        """Write all closed samples to the log, and summarize them in one line of the journal."""
        self._close_interval()
        self._storage.database.flush()
        if self._batch:
            modes = ", ".join(dict.fromkeys(interval.mode for interval in self._batch))
            log.info("%s: %s", modes, format_metrics(IntervalTotals(self._batch).get_metrics()))
            self._batch = []

    def shift_times(self, shift_s: float) -> None:
        """Apply a correction of the wall clock to the samples that are in no interval yet."""
        self._interval_samples = [
            shift_record(sample, shift_s) for sample in self._interval_samples
        ]

    def _open_sample(self, now: float) -> _OpenSample:
        counters = self.counters
        return _OpenSample(
            now, counters.frame_count, counters.classified_count, counters.exit_counts.copy()
        )

    def _add_sample(self, sample: Interval, interval_s: float) -> None:
        if self._interval_samples and self._interval_samples[-1].get_kind() != sample.get_kind():
            self._close_interval()
        self._interval_samples.append(sample)
        self._recent_samples = select_recent_intervals([*self._recent_samples, sample])
        if _sum_seconds(self._interval_samples) >= interval_s:
            self._close_interval()
        # Flush between intervals if the next would pass the limit, so that none is cut short.
        lookahead_s = MAX_SAMPLE_S if self._interval_samples else max(MAX_SAMPLE_S, interval_s)
        if _sum_seconds(self._batch + self._interval_samples) + lookahead_s > _MAX_UNWRITTEN_S:
            self.flush()

    def _close_interval(self) -> None:
        if samples := self._interval_samples:
            interval = IntervalTotals(samples).get_merged_interval(samples[-1])
            self._interval_samples = []
            self._batch.append(interval)
            self._storage.database.add_interval(interval)
            self._group.dispatch(Observer.on_interval, interval)


def _sum_seconds(intervals: Iterable[Interval]) -> float:
    return sum(interval.seconds for interval in intervals)
