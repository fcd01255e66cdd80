"""The battery source "file": a percentage that the user's script writes."""

import os
import re
import time

from edgeexit.config.power import BatterySettings
from edgeexit.errors import EdgeExitError
from edgeexit.names import decode_text
from edgeexit.power.readings import BatteryReading, parse_percent

MAX_AGE_S = 900
_MAX_BYTES = 400
_FORMAT = re.compile(r"(\d+(?:[.,]\d+)?)\s*(%?)[\s,;]*(charging|discharging|full)?")
_REMEDY = "Check the script that writes it"


class BatteryFile:
    """Each write is one reading.

    A write is detected as a change, and aged on the monotonic clock. The modification time cannot
    show that it is recent: a Pi without a real-time clock boots at the time of its shutdown.
    """

    def __init__(self, settings: BatterySettings) -> None:
        assert settings.file, "BatterySettings requires it for this source"
        self._path = settings.file
        self._is_first_read = self._is_inherited = True
        self._signature: tuple[int, int, bytes] | None = None
        self._timestamp = 0.0
        self._has_percent_scale = False

    def read(self) -> BatteryReading:
        is_first_read, self._is_first_read = self._is_first_read, False
        try:
            with self._path.open("rb") as file:
                content, status = file.read(_MAX_BYTES + 1), os.fstat(file.fileno())
        except OSError as error:
            # A file that appears later is new; one that becomes readable later may not be.
            self._is_first_read = is_first_read and not isinstance(error, FileNotFoundError)
            raise EdgeExitError(f"{self._path}: {error.strerror}. {_REMEDY}") from None
        signature = status.st_ino, status.st_mtime_ns, content
        if signature != self._signature:
            age_s = max(time.time() - status.st_mtime, 0) if is_first_read else 0
            self._signature, self._timestamp = signature, time.monotonic() - age_s
            self._is_inherited = is_first_read
        # Otherwise the last value of a script that has stopped would stay valid indefinitely.
        if time.monotonic() - self._timestamp > MAX_AGE_S:
            raise EdgeExitError(f"{self._path} is over 15 minutes old. {_REMEDY}")
        return self._parse_content(content)

    def close(self) -> None:
        """The file is open only during `read`."""

    def _parse_content(self, content: bytes) -> BatteryReading:
        match = _FORMAT.fullmatch(decode_text(content, "replace").strip().lower())
        if not match or len(content) > _MAX_BYTES:
            raise EdgeExitError(
                f'{self._path} should hold only a percentage, such as "73" or "73 charging"'
            )
        number, percent_sign, state = match.groups()
        percent = parse_percent(number.replace(",", "."))
        self._has_percent_scale |= percent > 1 or bool(percent_sign)
        if percent and not number.isdigit() and not self._has_percent_scale:
            raise EdgeExitError(
                f"{self._path} holds {number}, which could be a fraction or a percentage. "
                f'Write "{100 * percent:g}%" or "{percent:g}%"'
            )
        return BatteryReading(
            percent=percent,
            plugged=state != "discharging" if state else None,
            timestamp=self._timestamp,
            is_inherited=self._is_inherited,
        )
