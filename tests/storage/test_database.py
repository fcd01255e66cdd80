import sqlite3
from collections import Counter
from contextlib import closing
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeexit.storage import database as database_module
from edgeexit.storage.database import EventDatabase
from edgeexit.storage.queries import read_events, read_intervals
from edgeexit.storage.reports import create_report
from tests.service.samples import create_event, create_interval
from tests.storage.logs import write_log

MIDNIGHT, DAY_S = datetime(2027, 1, 4).timestamp(), 86_400


def finish_maintenance(database):
    database.flush()
    while database.needs_maintenance:
        database.poll()


def test_cap_rolls_up_old_intervals_before_any_event(tmp_path):
    database = EventDatabase(tmp_path, max_mb=0.3)
    for index in range(3 * 8640):
        database.add_interval(create_interval(MIDNIGHT + 10 * index))
        if index % 200 == 0:
            database.add_event(create_event(MIDNIGHT + 10 * index))
    database.close()
    assert database.path.stat().st_size <= 300_000
    assert len(list(read_events(tmp_path))) == 130
    durations = [row.seconds for row in read_intervals(tmp_path)]
    assert (durations[:48], durations[-360:]) == ([3600] * 48, [10] * 360)
    second_day = create_report(tmp_path, MIDNIGHT + DAY_S, MIDNIGHT + 2 * DAY_S)
    assert (second_day.joules, second_day.latency_ms) == (8640 * 30, 10)
    with closing(sqlite3.connect(database.path)) as connection:
        assert connection.execute("SELECT sum(joules) FROM intervals").fetchone() == (777_600,)


def test_cap_filled_by_events_keeps_new_intervals_and_event_counts(tmp_path):
    write_log(tmp_path, event_count=5000)
    database = EventDatabase(tmp_path, max_mb=0.2)
    finish_maintenance(database)
    intervals = [create_interval(MIDNIGHT + 10 * index) for index in range(200)]
    for interval in intervals:
        database.add_interval(interval)
        database.flush()
    database.close()
    assert database.path.stat().st_size <= 200_000
    assert list(read_intervals(tmp_path)) == intervals
    report, remaining_count = create_report(tmp_path), len(list(read_events(tmp_path)))
    assert report.events == {"robin": 5000}
    assert 1000 < remaining_count == 5000 - report.rolled_up_events
    assert database.dropped == {"events_at_cap": report.rolled_up_events}


def test_cap_lowered_is_applied_in_batches(tmp_path):
    write_log(tmp_path, event_count=5000)
    database = EventDatabase(tmp_path, max_mb=0.1)
    database.add_event(create_event(MIDNIGHT))
    assert database.dropped.get("events_at_cap", 0) < 500
    finish_maintenance(database)
    database.close()
    assert database.path.stat().st_size <= 100_000


def test_cap_unsent_events_that_it_deletes_are_counted(tmp_path):
    database = EventDatabase(tmp_path, max_mb=0.1)
    database.is_outbox_enabled = True
    for index in range(600):
        database.add_event(create_event(MIDNIGHT + index), is_announced=True)
    unsent = database.read_outbox(600)
    database.close()
    assert unsent == list(read_events(tmp_path))
    assert 0 < database.dropped["mqtt_events"] == 600 - len(unsent)


# Each run: the clock's step before it, its length, the seconds between rows, and its mode.
RUNS = st.tuples(
    st.sampled_from([0, 0, -3600, -40 * DAY_S, 400 * DAY_S]),
    st.integers(1, 700),
    st.sampled_from([1, 10, 3600, 2 * DAY_S]),
    st.sampled_from(["eco", "full", "pause"]),
)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(RUNS, min_size=3, max_size=8))
def test_cap_any_history_preserves_totals(tmp_path_factory, runs):
    state_dir = tmp_path_factory.mktemp("state")
    database, now, joules, labels = EventDatabase(state_dir, 0.1), MIDNIGHT, Counter(), Counter()
    for run_index, (step_s, row_count, gap_s, mode) in enumerate(runs):
        now += step_s
        for index in range(row_count):
            now += gap_s
            database.add_interval(create_interval(now, mode=mode, joules=index))
            joules[mode] += index
            if index % 8 == 0:
                database.add_event(
                    create_event(now + run_index / 10, label := f"label {index % 7}")
                )
                labels[label] += 1
    finish_maintenance(database)
    database.close()
    report = create_report(state_dir)
    assert {mode: metrics.joules for mode, metrics in report.modes.items()} == dict(joules)
    assert report.events == labels
    assert database.path.stat().st_size <= 100_000


def test_pending_records_over_the_limit_are_counted_or_rolled_up(tmp_path, monkeypatch):
    monkeypatch.setattr(database_module, "MAX_PENDING_RECORDS", 3)
    (state_dir := tmp_path / "state").touch()
    database = EventDatabase(state_dir, 1)
    for time in range(4):
        database.add_event(create_event(time, "unsure"))
        database.add_event(create_event(time))
    for index in range(20):
        database.add_interval(create_interval(MIDNIGHT + index))
    state_dir.unlink()
    database.close()
    assert list(read_events(state_dir)) == [create_event(1), create_event(2), create_event(3)]
    assert database.dropped == {"events_unwritten": 1}
    assert len(list(read_intervals(state_dir))) <= 3
    assert create_report(state_dir).joules == pytest.approx(20 * 30)


def test_database_from_a_newer_release_is_not_modified(tmp_path):
    with closing(sqlite3.connect(tmp_path / "log.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 2")
    before = (tmp_path / "log.sqlite").read_bytes()
    database = EventDatabase(tmp_path, 1)
    database.add_event(create_event(1))
    assert "newer" in database.error
    assert (tmp_path / "log.sqlite").read_bytes() == before
