"""The wall clock of a board that may boot without the correct time."""

import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from edgeexit.storage.timestamps import MIN_STEP_S, ClockState

_EARLIEST_VALID_TIME = datetime(2025, 1, 1, tzinfo=UTC).timestamp()
_SYNCHRONIZATION_GRACE_S = 60.0


class WallClock:
    """Detects steps of the system clock, and whether they correct the earlier timestamps.

    They do unless the clock was trusted before: synchronized by NTP, or equal to a hardware clock.
    A trusted clock steps when the machine wakes from suspend, and its earlier times were correct.
    """

    def __init__(
        self, monotonic: Callable[[], float], wall_clock: Callable[[], float], sysfs: Path
    ) -> None:
        self._monotonic, self._wall_clock = monotonic, wall_clock
        # systemd-timesyncd creates this directory, and the file `synchronized` in it once it is.
        self._timesync_directory = sysfs.parent / "run/systemd/timesync"
        self._rtc_file = sysfs / "class/rtc/rtc0/since_epoch"
        self._start_time, self._has_stepped = monotonic(), False
        # With the boot's id, a later run corrects the records of this one.
        period_id = secrets.token_hex(8)
        with suppress(OSError):
            period_id = (sysfs.parent / "proc/sys/kernel/random/boot_id").read_text().strip()
        is_trusted = self._is_synchronized() or self._matches_rtc()
        self.state = ClockState(period_id, wall_clock() - monotonic(), is_trusted)

    def get_time(self) -> float:
        """Return seconds since 1970. A step shows only after `poll` has reported it."""
        now, expected = self._wall_clock(), self._monotonic() + self.state.offset_s
        return now if abs(now - expected) < MIN_STEP_S else expected

    def poll(self) -> float:
        """Update `state`, and return the seconds to add to earlier timestamps."""
        period_id, previous_offset_s, was_trusted = self.state
        # Read before the time, as timesyncd sets the clock first and creates its file second.
        is_trusted = was_trusted or self._is_synchronized()
        now = self._wall_clock()
        step_s = now - self._monotonic() - previous_offset_s
        if abs(step_s) < MIN_STEP_S:
            self.state = ClockState(period_id, previous_offset_s, is_trusted)
            return 0.0
        self._has_stepped, is_valid = True, now >= _EARLIEST_VALID_TIME
        is_correction = not was_trusted and (is_valid or step_s > 0)
        self.state = ClockState(
            period_id if is_correction else secrets.token_hex(8),
            previous_offset_s + step_s,
            is_trusted and is_valid,
        )
        return step_s if is_correction else 0.0

    def get_error(self, has_schedule: bool) -> str | None:
        """Return a message if the clock is unset or, with a schedule, unsynchronized."""
        if self.get_time() < _EARLIEST_VALID_TIME:
            cause = "The clock is not set, so timestamps and any schedule are wrong."
        elif (
            has_schedule
            and not (self.state.is_trusted or self._has_stepped)
            and self._monotonic() - self._start_time > _SYNCHRONIZATION_GRACE_S
            and self._timesync_directory.is_dir()
        ):
            cause = "The clock is not synchronized since the boot, so the schedule may run late."
        else:
            return None
        return f"{cause} Connect to a time server, set the time, or add a real-time clock."

    def _is_synchronized(self) -> bool:
        is_synchronized = sys.platform != "linux"  # Other systems have a real-time clock.
        with suppress(OSError):
            is_synchronized |= (self._timesync_directory / "synchronized").exists()
        return is_synchronized and self._wall_clock() >= _EARLIEST_VALID_TIME

    def _matches_rtc(self) -> bool:
        try:
            rtc_time = int(self._rtc_file.read_text())
        except (OSError, ValueError):
            return False
        return rtc_time >= _EARLIEST_VALID_TIME and abs(rtc_time - self._wall_clock()) < MIN_STEP_S
