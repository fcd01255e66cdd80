"""The log and the state directory, through the running service."""

import os
import shutil
import stat
import subprocess
import sys

import pytest

from edgeexit.storage.dataset import ImageStore
from edgeexit.storage.queries import read_events
from tests.service.harness import (
    MONDAY_NOON,
    ROOT,
    ServiceHarness,
    create_scene,
    run_cli,
    run_cli_json,
    write_config,
)
from tests.storage.logs import damage_page, find_leaf_pages, write_log


def test_log_events_are_written_at_once_and_intervals_in_batches(harness):
    harness.start().run_for(2, "red")
    assert (len(harness.events), harness.intervals) == (1, [])


@pytest.mark.parametrize(("interval_s", "poll"), [(10, "2s"), (50, "1m"), (27, "4s"), (1, "2s")])
def test_log_intervals_are_written_rarely_but_within_a_minute(harness, interval_s, poll):
    harness.start(
        f'mode = "survival"\n[log]\ninterval_seconds = {interval_s}\n[power]\npoll = "{poll}"'
    )
    written_totals = set()
    for _ in range(130):
        harness.run_for(1)
        seconds = sum(interval.seconds for interval in harness.intervals)
        assert harness.now - seconds <= 60
        written_totals.add(seconds)
    assert len(written_totals) <= 5


def test_log_unwritable_directory_buffers_records_until_writable(harness):
    harness.state_dir.write_text("A file at this path stops even root from writing.")
    harness.start('mode = "eco"').run_for(70, "red")
    assert "Cannot write" in harness.status.problems["log"]
    harness.run_for(5, "blue")
    assert harness.status.regions["frame"].label == "blue"
    harness.state_dir.unlink()
    harness.run_for(60)
    assert list(harness.status.problems) == ["snapshots"]
    assert [(event.label, event.snapshot) for event in harness.events] == [
        ("red", None),
        ("blue", None),
    ]
    assert sum(interval.seconds for interval in harness.intervals) > 100


@pytest.mark.parametrize("page_index", [0, -1])
def test_service_damaged_page_is_salvaged_and_reported(harness, page_index):
    path = write_log(harness.state_dir, event_count=3000)
    page, lost_count = find_leaf_pages(path, "events")[page_index]
    damage_page(path, page)
    harness.start().run_for(2, "red")
    harness.run_until(lambda: "were salvaged" in harness.status.problems.get("log", ""))
    assert harness.status.dropped == {"logs_damaged": 1, "events_damaged": lost_count}
    assert run_cli_json(harness.path, "report")["events"] == {"robin": 3000 - lost_count, "red": 1}
    harness.stop()
    assert "damaged-1.sqlite" in run_cli_json(harness.path, "status")["problems"]["log"]
    assert f"events damaged: {lost_count}" in run_cli(harness.path, "status").stdout
    (harness.state_dir / "damaged-1.sqlite").unlink()
    assert harness.start().status.problems == {}


def test_report_damage_found_while_running_starts_a_salvage(harness):
    path = write_log(harness.state_dir, event_count=300)
    # SQLite's own check accepts text that is not UTF-8.
    damage_page(path, 1, b"\xff", offset=path.read_bytes().rindex(b"robin"))
    harness.start()
    assert run_cli_json(harness.path, "report")["events"] == {"robin": 299}
    harness.run_until(lambda: harness.status.dropped.get("events_damaged") == 1)


def test_status_unwritten_snapshots_are_counted_across_restarts(harness):
    harness.state_dir.mkdir()
    (harness.state_dir / "snapshots").touch()
    harness.start().run_for(2, "red")
    harness.run_for(2, "blue")
    harness.stop()
    assert harness.start().status.dropped == {"snapshots_unwritten": 2}


def test_status_failed_action_is_counted(harness):
    harness.start('[[on_event]]\ncommand = ["false"]').run_for(2, "red")
    harness.run_until(lambda: harness.status.dropped == {"on_event": 1})


def test_state_dir_edited_to_one_in_use_keeps_the_old_settings(harness, tmp_path):
    (tmp_path / "other").mkdir()
    other = ServiceHarness(tmp_path / "other").start()
    try:
        harness.start()
        write_config(harness.directory, 'state_dir = "other/state"')
        harness.run_until(
            lambda: "config" in harness.status.problems or harness.service.is_stopping
        )
        assert not harness.service.is_stopping
        assert "Another `edgeexit serve` is using" in harness.status.problems["config"]
    finally:
        other.stop()


def test_state_dir_second_service_in_another_network_namespace_is_refused(harness):
    unshare = ["unshare", "--user", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs network namespaces")
    harness.start()
    command = [*unshare, sys.executable, "-m", "edgeexit", "serve", "--config", harness.path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "Another `edgeexit serve` is using" in result.stderr


@pytest.mark.parametrize("is_existing", [False, True])
def test_state_dir_umask_022_hides_records_from_other_users(harness, is_existing):
    previous_umask = os.umask(0o022)
    try:
        if is_existing:
            write_log(harness.state_dir, event_count=1).chmod(0o644)
            harness.state_dir.chmod(0o755)
            (harness.state_dir / "snapshots").mkdir()
        harness.start().run_for(2, "red")
        ImageStore(harness.state_dir).add_image(create_scene("red"), MONDAY_NOON, "red")
    finally:
        os.umask(previous_umask)
    snapshot = f"snapshots/{list(read_events(harness.state_dir))[-1].snapshot}"
    for name in ("log.sqlite", "log.sqlite-wal", "snapshots", snapshot, "teaching"):
        assert not (harness.state_dir / name).stat().st_mode & stat.S_IRWXO, name
    assert stat.S_IMODE(harness.state_dir.stat().st_mode) == (0o755 if is_existing else 0o750)
