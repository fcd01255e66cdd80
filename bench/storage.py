"""Simulate a year in the log, then time the service's loop on that log with 100,000 snapshots.

python -m bench.storage --year-directory /dev/shm      # Linux only

The year is 1.7 million transactions. In a RAM disk they take minutes, as nothing waits for fsync.
The loop is always timed in the system's temporary directory, with fsync.
"""

import json
import math
import os
import random
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil
from msgspec import structs

from bench.support.results import save_result
from edgeexit.config.settings import EventSettings, LogSettings
from edgeexit.files import atomic_write, create_scratch_directory
from edgeexit.progress import track_progress
from edgeexit.storage.database import EventDatabase
from edgeexit.storage.queries import read_intervals
from edgeexit.storage.records import Event, Interval
from edgeexit.storage.schema import FILE_NAME
from edgeexit.storage.snapshots import SNAPSHOT_DIRECTORY_NAME, SnapshotStore
from tests import models
from tests.service import harness

MAX_BLOCK_MS = 100
_DAY_S, _LABEL_COUNT = 86_400, 300
_LOG, _EVENTS = LogSettings(), EventSettings()


class Stopwatch:
    """The durations of calls, in wall time and in the calling thread's CPU time."""

    def __init__(self) -> None:
        self._call_count = self._slow_count = 0
        self._max_wall_ms = self._max_cpu_ms = self._max_unqueued_ms = 0.0

    @contextmanager
    def measure_call(self, read_queue_time: bool = False) -> Iterator[None]:
        queued_s = _get_run_queue_seconds() if read_queue_time else 0.0
        wall_s, cpu_s = time.perf_counter(), time.thread_time()
        yield
        cpu_ms, wall_ms = (time.thread_time() - cpu_s) * 1e3, (time.perf_counter() - wall_s) * 1e3
        self._call_count += 1
        self._slow_count += wall_ms > MAX_BLOCK_MS
        self._max_wall_ms = max(self._max_wall_ms, wall_ms)
        self._max_cpu_ms = max(self._max_cpu_ms, cpu_ms)
        if read_queue_time:
            unqueued_ms = wall_ms - (_get_run_queue_seconds() - queued_s) * 1e3
            self._max_unqueued_ms = max(self._max_unqueued_ms, unqueued_ms)

    def get_metrics(self) -> dict[str, float | None]:
        return {
            "calls": self._call_count,
            "calls_over_100_ms_wall": self._slow_count,
            "max_wall_ms": round(self._max_wall_ms, 1),
            "max_wall_ms_without_run_queue": round(self._max_unqueued_ms, 1) or None,
            "max_cpu_ms": round(self._max_cpu_ms, 1),
        }


def _get_run_queue_seconds() -> float:
    """Return how long this thread has waited for a core that other processes were using."""
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def simulate_log(state_dir: Path, start: float, days: int, events_per_day: int) -> dict[str, Any]:
    """Make the service's calls: two writes for each event, and one for each minute's intervals."""
    rng, stopwatch = random.Random(0), Stopwatch()
    database = EventDatabase(state_dir, _LOG.max_mb)
    joules, event_count, max_bytes = 0.0, 0, 0
    for minute in track_progress(range(days * 1440), "Simulating", days * 1440):
        now = start + minute * 60
        while (offset_s := event_count * _DAY_S / events_per_day) < (minute + 1) * 60:
            event = _make_event(start + offset_s, rng)
            for version in (event, structs.replace(event, seconds=round(rng.uniform(1, 40), 2))):
                with stopwatch.measure_call():
                    database.add_event(version)
            event_count += 1
        for index in range(1, round(60 / _LOG.interval_seconds) + 1):
            interval = _make_interval(now + index * _LOG.interval_seconds, rng)
            database.add_interval(interval)
            joules += interval.joules
        with stopwatch.measure_call():
            database.flush()
        if minute % 10 == 0:
            log_files = (Path(f"{database.path}{suffix}") for suffix in ("", "-wal", "-shm"))
            max_bytes = max(max_bytes, sum(path.stat().st_size for path in log_files))
    database.close()
    if database.error:
        raise click.ClickException(database.error)
    return {
        "days": days,
        "events_written": event_count,
        "joules_written": round(joules, 3),
        "max_log_mb": round(max_bytes / 1e6, 2),
        "dropped": database.dropped,
        "writes": stopwatch.get_metrics(),
    }


def _make_event(timestamp: float, rng: random.Random) -> Event:
    label, confidence = f"species {rng.randrange(_LABEL_COUNT)}", round(rng.uniform(0.4, 1), 3)
    return Event(
        id=secrets.token_hex(8),
        time=timestamp,
        region="frame",
        outcome="classified",
        label=label,
        confidence=confidence,
        snapshot=SnapshotStore.make_name(label, "frame", timestamp, confidence),
    )


def _make_interval(timestamp: float, rng: random.Random) -> Interval:
    exits = [rng.randrange(20) for _ in range(3)]
    return Interval(
        time=timestamp,
        seconds=_LOG.interval_seconds,
        mode="auto",
        level=("balanced", "eco", "survival")[int(timestamp // 1000) % 3],
        frames=150,
        classified=sum(exits),
        inference_ms=sum(exits) * rng.uniform(20, 40),
        slowest_ms=rng.uniform(40, 90),
        exits=exits,
        cpu_percent=rng.uniform(5, 60),
        other_cpu_percent=rng.uniform(0, 5),
        temperature_c=rng.uniform(40, 60),
        battery_percent=round(rng.uniform(20, 100), 1),
        joules=rng.uniform(20, 40),
        energy_source="estimate",
    )


def run_report(directory: Path, days: int, end: float) -> dict[str, Any]:
    started = time.process_time()
    result = harness.run_cli(
        harness.write_config(directory), "report", "--json", "--since", f"{days}d"
    )
    report, cpu_s = json.loads(result.stdout), time.process_time() - started
    last_day = read_intervals(directory / "state", end - _DAY_S + 1, end)
    return {
        "joules_reported": report["joules"],
        "events_reported": sum(report["events"].values()),
        "report_cpu_s": round(cpu_s, 1),
        "last_day_raw_intervals": sum(
            interval.seconds == _LOG.interval_seconds for interval in last_day
        ),
    }


def measure_loop(directory: Path, snapshot_count: int, event_count: int) -> dict[str, Any]:
    """Time each step of the loop, starting with the log and the snapshots at their caps."""
    snapshot_directory, now = directory / "state" / SNAPSHOT_DIRECTORY_NAME, time.time()
    content = bytes(math.ceil(_EVENTS.snapshots_mb * 1e6 / snapshot_count))
    for index in track_progress(range(snapshot_count), "Writing snapshots", snapshot_count):
        # Half are in one directory, which the service writes to.
        label = "red" if index % 2 else f"species {index // 2 % _LABEL_COUNT}"
        path = snapshot_directory / SnapshotStore.make_name(
            label, "frame", now - 60 * index - 60, 0.5
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    os.sync()  # or the first fsync would wait for all of them
    noise = np.random.default_rng(0).integers(-20, 21, (480, 640, 1))
    frames = [(noise + models.COLOURS[label]).astype(np.uint8) for label in ("red", "blue")]
    service_harness, stopwatch, process = (
        harness.ServiceHarness(directory),
        Stopwatch(),
        psutil.Process(),
    )
    service_harness.wall_offset, control_stopwatch = now, Stopwatch()
    try:
        service_harness.start().run_until((service_harness.state_dir / "last-good.edgeexit").exists)
        service = service_harness.service
        assert service
        run_step, start_bytes = service.run_step, process.memory_info().rss
        max_bytes = start_bytes

        def measure_step() -> None:
            with stopwatch.measure_call(read_queue_time=True):
                run_step()

        service.run_step = measure_step
        for index in track_progress(range(event_count), "Serving", event_count):
            service_harness.run_for(2, frames[index % 2])
            service_harness.results.clear()
            # One plain write of a snapshot's size shows how much of a step is the disk's latency.
            with (
                control_stopwatch.measure_call(read_queue_time=True),
                atomic_write(directory / "x") as file,
            ):
                file.write(bytes(100_000))
            max_bytes = max(max_bytes, process.memory_info().rss)
        status = service_harness.status
    finally:
        service_harness.stop()
    sizes = [path.stat().st_size for path in snapshot_directory.glob("*/*.jpg")]
    return {
        "snapshots_at_start": snapshot_count,
        "events_served": len(service_harness.announced_events),
        "snapshots_deleted": status.dropped.get("snapshots_at_cap", 0),
        "snapshots_mb": round(sum(sizes) / 1e6, 1),
        "memory_growth_mb": round((max_bytes - start_bytes) / 1e6, 1),
        "problems": status.problems,
        "steps": stopwatch.get_metrics(),
        "control_writes": control_stopwatch.get_metrics(),
    }


def measure_storage(
    directory: Path, year_directory: Path | None, days: int, snapshot_count: int, event_count: int
) -> dict[str, Any]:
    # The simulated period ends in the future, so that `--since` still covers its start later on.
    start = time.time() + _DAY_S / 4 - days * _DAY_S
    with create_scratch_directory(year_directory) as scratch:
        metrics = simulate_log(scratch, start, days, events_per_day=1600)
        (directory / "state").mkdir()
        shutil.copy(scratch / FILE_NAME, directory / "state")
    metrics |= run_report(directory, days, start + days * _DAY_S)
    return metrics | measure_loop(directory, snapshot_count, event_count)


def find_misses(metrics: dict[str, Any]) -> list[str]:
    """Return the targets that are not met. Time spent waiting for a busy core does not count."""
    steps = metrics["steps"]
    is_met = {
        "log cap": metrics["max_log_mb"] <= _LOG.max_mb,
        "last day": metrics["last_day_raw_intervals"] == _DAY_S / _LOG.interval_seconds,
        "energy": math.isclose(metrics["joules_reported"], metrics["joules_written"]),
        "event count": metrics["events_reported"] == metrics["events_written"],
        "snapshots trimmed": metrics["events_served"] and metrics["snapshots_deleted"],
        "snapshot cap": metrics["snapshots_mb"] <= _EVENTS.snapshots_mb,
        "write time": metrics["writes"]["max_cpu_ms"] <= MAX_BLOCK_MS,
        "step time": steps["max_wall_ms_without_run_queue"] <= MAX_BLOCK_MS,
        "problems": not metrics["problems"],
    }
    return [target for target, value in is_met.items() if not value]


@click.command(help=__doc__)
@click.option("--days", default=365)
@click.option("--snapshots", "snapshot_count", default=100_000)
@click.option("--events", "event_count", default=100, help="Events in the timed loop.")
@click.option("--year-directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(days: int, snapshot_count: int, event_count: int, year_directory: Path | None) -> None:
    with create_scratch_directory() as directory:
        metrics = measure_storage(directory, year_directory, days, snapshot_count, event_count)
    save_result("storage", metrics | {"load_average": round(os.getloadavg()[1], 1)})
    if misses := find_misses(metrics):
        raise click.ClickException(f"Missed: {', '.join(misses)}.")


if __name__ == "__main__":
    main()
