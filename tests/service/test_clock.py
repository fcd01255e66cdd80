"""A board that boots without the correct time."""

import pytest

from edgeexit.storage.database import EventDatabase
from edgeexit.storage.queries import read_intervals
from edgeexit.storage.timestamps import ClockState
from tests.service.harness import MONDAY_NOON
from tests.service.samples import create_event, create_interval

SCHEDULE = 'mode = "survival"\n[[schedule]]\nfrom = "21:00"\nto = "5:30"\nmode = "pause"'
SYNCHRONIZED = "run/systemd/timesync/synchronized"


def write_system_file(harness, name, text=""):
    (harness.directory / name).parent.mkdir(parents=True, exist_ok=True)
    (harness.directory / name).write_text(text)


@pytest.mark.parametrize("boot_time", [0, MONDAY_NOON - 3 * 86_400, MONDAY_NOON + 3600])
def test_clock_set_after_the_start_corrects_this_runs_records(harness, boot_time):
    database = EventDatabase(harness.state_dir, max_mb=1)
    database.add_event(previous_run := create_event(MONDAY_NOON - 9 * 86_400))
    database.close()
    harness.wall_offset = boot_time
    harness.start('mode = "eco"').run_for(70, "red")
    harness.run_for(5, "blue")
    harness.wall_offset = MONDAY_NOON
    harness.run_for(5)
    assert harness.status.regions["frame"].since == pytest.approx(MONDAY_NOON + 72, abs=2)
    harness.run_for(5, "green")
    harness.stop()
    first, *events = harness.events
    assert first == previous_run
    assert [event.time - MONDAY_NOON for event in events] == pytest.approx([2, 72, 82], abs=2)
    assert all(0 < interval.time - MONDAY_NOON < 87 for interval in harness.intervals)


def test_clock_set_between_two_runs_of_one_boot_corrects_the_first(harness):
    write_system_file(harness, "proc/sys/kernel/random/boot_id", "first boot\n")
    harness.wall_offset = 0
    harness.start().run_for(2, "red")
    harness.stop()
    harness.wall_offset = MONDAY_NOON
    write_system_file(harness, SYNCHRONIZED)
    harness.start().run_for(2)
    assert [event.time for event in harness.events] == [pytest.approx(MONDAY_NOON, abs=3)]


def test_clock_records_of_an_earlier_boot_are_unchanged(harness):
    write_system_file(harness, "proc/sys/kernel/random/boot_id", "first boot\n")
    harness.start().run_for(2, "red")
    harness.stop()
    write_system_file(harness, "proc/sys/kernel/random/boot_id", "second boot\n")
    harness.wall_offset += 3600
    harness.start().run_for(2)
    assert harness.events[0].time == harness.announced_events[0].time


@pytest.mark.parametrize(
    ("trusted_by", "step_s"),
    [(SYNCHRONIZED, 3600), ("sys/class/rtc/rtc0/since_epoch", 3600), ("nothing", -MONDAY_NOON)],
)
def test_clock_step_that_is_no_correction_changes_no_record(harness, trusted_by, step_s):
    write_system_file(harness, trusted_by, f"{MONDAY_NOON:.0f}\n")
    harness.start().run_for(2, "red")
    harness.wall_offset += step_s
    harness.run_for(2, "blue")
    assert {event.id: event.time for event in harness.events} == {
        event.id: event.time for event in harness.announced_events
    }
    assert harness.announced_events[1].time == pytest.approx(
        harness.wall_offset + harness.now, abs=3
    )


def test_clock_not_synchronized_with_a_schedule_is_a_problem(harness):
    (harness.directory / SYNCHRONIZED).parent.mkdir(parents=True)
    assert "clock" not in harness.start(SCHEDULE).status.problems
    harness.run_for(61)
    assert "schedule may run late" in harness.status.problems["clock"]
    write_system_file(harness, SYNCHRONIZED)
    harness.run_for(1)
    assert "clock" not in harness.status.problems


def test_clock_in_1970_is_a_problem(harness):
    harness.wall_offset = 0
    assert "not set" in harness.start().status.problems["clock"]


def test_time_shift_of_many_rows_survives_a_restart(tmp_path):
    database = EventDatabase(tmp_path, max_mb=100)
    database.set_clock(ClockState("boot", 0, is_trusted=False))
    for index in range(3000):
        database.add_interval(create_interval(index))
    database.flush()
    database.set_clock(ClockState("boot", MONDAY_NOON, is_trusted=True))
    database.close()
    assert next(read_intervals(tmp_path)).time < MONDAY_NOON  # Only one batch is done.
    database = EventDatabase(tmp_path, max_mb=100)
    database.flush()
    while database.needs_maintenance:
        database.poll()
    database.close()
    assert [interval.time - MONDAY_NOON for interval in read_intervals(tmp_path)] == list(
        range(3000)
    )
