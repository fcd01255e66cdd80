import shutil
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeexit.storage.database import EventDatabase
from edgeexit.storage.queries import DamagedLogError, read_events, read_intervals
from edgeexit.storage.reports import create_report
from edgeexit.storage.salvage import open_salvaged_copy
from edgeexit.storage.sqlite_pages import scan_rows
from tests.service.samples import create_event
from tests.storage.logs import (
    PAGE_BYTES,
    START,
    damage_page,
    find_leaf_pages,
    find_root_page,
    write_log,
)
from tests.waiting import wait_until

VALUES = st.one_of(
    st.none(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.text(),
    st.integers(3900, 13_000).map(lambda length: "x" * length),
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(VALUES, VALUES), max_size=20))
def test_scan_rows_intact_file_equals_sqlite(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("scan") / "rows.sqlite"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE pairs (first, second)")
        connection.executemany("INSERT INTO pairs VALUES (?, ?)", rows)
    assert list(scan_rows(path)) == list(enumerate(map(list, rows), 1))


@pytest.mark.parametrize("name", [None, "events", "intervals", "events_by_time", "metadata"])
def test_salvage_damaged_header_or_root_page_loses_no_row(tmp_path, name):
    path = write_log(tmp_path, event_count=1000, interval_count=500)
    events, intervals = list(read_events(tmp_path)), list(read_intervals(tmp_path))
    damage_page(path, find_root_page(path, name) if name else 1)
    database = EventDatabase(tmp_path, max_mb=100)
    database.add_event(create_event(START + 5000))
    wait_until(lambda: database.poll() or "were salvaged" in (database.error or ""))
    database.close()
    assert list(read_events(tmp_path)) == [*events, create_event(START + 5000)]
    assert list(read_intervals(tmp_path)) == intervals
    assert database.dropped == {"logs_damaged": 1}


def test_salvage_file_that_is_no_database_is_kept(tmp_path):
    (tmp_path / "log.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(DamagedLogError):
        list(read_events(tmp_path))
    database = EventDatabase(tmp_path, 1)
    database.add_event(create_event(1))
    database.close()
    assert list(read_events(tmp_path)) == [create_event(1)]
    assert (tmp_path / "damaged-1.sqlite").read_bytes() == b"not a database" * 100


def test_salvage_full_disk_leaves_the_log_unchanged(tmp_path):
    resource = pytest.importorskip("resource")
    path = write_log(tmp_path, event_count=3000)
    damage_page(path, 1)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(EventDatabase(tmp_path, max_mb=100)) as database:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            database.add_event(create_event(1))
            wait_until(lambda: database.poll() or "cannot be salvaged" in (database.error or ""))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [entry.name for entry in tmp_path.iterdir()] == ["log.sqlite"]
    assert path.read_bytes() == before


def test_salvage_truncated_file_keeps_the_remaining_pages(tmp_path):
    path = write_log(tmp_path, event_count=3000)
    leaves, page_count = find_leaf_pages(path, "events"), path.stat().st_size // PAGE_BYTES // 2
    path.write_bytes(path.read_bytes()[: page_count * PAGE_BYTES])
    with open_salvaged_copy(tmp_path) as (_, result):
        assert result.event_count == sum(count for page, count in leaves if page <= page_count) > 0


def test_salvage_after_a_kill_keeps_the_write_ahead_log_and_the_outbox(tmp_path):
    write_log(tmp_path / "live", event_count=500)
    database = EventDatabase(tmp_path / "live", max_mb=100)
    database.is_outbox_enabled = True
    database.count_dropped("on_event", 3)
    unsent = [create_event(START + 1000 + index) for index in range(40)]
    for event in unsent:
        database.add_event(event, is_announced=True)
    killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    database.close()
    with open_salvaged_copy(killed) as (state_dir, result):
        assert result.event_count == 540
        with closing(EventDatabase(state_dir, max_mb=100)) as salvaged:
            salvaged.flush()
            assert (salvaged.read_outbox(100), salvaged.dropped["on_event"]) == (unsent, 3)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 25), st.integers(0, PAGE_BYTES - 64), st.binary(min_size=1, max_size=64))
def test_salvage_any_corrupt_bytes_lose_at_most_one_page(tmp_path_factory, page, offset, content):
    state_dir = tmp_path_factory.mktemp("state")
    path = write_log(state_dir, event_count=300, interval_count=300)
    leaves = dict(find_leaf_pages(path, "events") + find_leaf_pages(path, "intervals"))
    events, intervals = list(read_events(state_dir)), list(read_intervals(state_dir))
    damage_page(path, page, content, offset)
    with open_salvaged_copy(state_dir) as (copy_directory, _):
        create_report(copy_directory)
        salvaged = [*read_events(copy_directory), *read_intervals(copy_directory)]
    missing = set(map(repr, events + intervals)) - set(map(repr, salvaged))
    assert len(missing) <= leaves.get(page, 0)
