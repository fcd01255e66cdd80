"""The Raspberry Pi's firmware: its throttling flags, and the Pi 5's power chip."""

import re
import subprocess
from enum import IntFlag
from pathlib import Path

from edgeexit.errors import EdgeExitError
from edgeexit.power import sysfs
from edgeexit.power.readings import MAX_WATTS, discard_out_of_range

POLL_S = 10.0
"""The interval between reads of the flags, each of which starts a process."""
_TIMEOUT_S = 5
_RAIL = re.compile(r"\b(\w+)_([AV]) \w+\(\d+\)=(\d+\.?\d*)[AV]")


class Flag(IntFlag):
    UNDER_VOLTAGE = 0x1
    FREQUENCY_CAPPED = 0x2
    THROTTLED = 0x4
    SOFT_TEMPERATURE_LIMIT = 0x8
    """A 3B+ runs at 1.2 GHz from 60 °C. That is normal operation."""


HISTORY_SHIFT = 16
"""Each flag has a copy this many bits higher, which stays set until the next boot."""


def read_flags(root: Path) -> int | None:
    """Return the `get_throttled` bits, or None on a machine without `vcgencmd`.

    Raise `EdgeExitError`, whose message is a clause, if `vcgencmd` fails.
    """
    if (bits := sysfs.read_throttled_bits(root)) is not None:
        return bits
    output = _run_vcgencmd("get_throttled")
    if output is None:
        return None
    if match := re.search(r"\bthrottled=0x([0-9a-f]{1,8})\b", output):
        return int(match[1], 16)
    # It prints its errors on stdout.
    if "open device file" in output or "VCHI" in output:
        raise EdgeExitError(
            "vcgencmd cannot open the firmware's device. Add this user to the group video. If it "
            "is a member, run `sudo apt full-upgrade` and reboot, so that the kernel matches the "
            "udev rules"
        )
    raise EdgeExitError(f"`vcgencmd get_throttled` printed {output.strip()[:60]!r}")


def decode_flag(bits: int | None, flag: Flag) -> bool | None:
    return None if bits is None else bool(bits & flag)


def decode_throttled(bits: int | None) -> bool | None:
    return decode_flag(bits, Flag.FREQUENCY_CAPPED | Flag.THROTTLED)


def has_voltage_detector(root: Path) -> bool:
    """Return False for the Zero range, whose under-voltage flag is always clear."""
    return not sysfs.read_board_model(root).startswith("Raspberry Pi Zero")


def read_under_voltage(root: Path, bits: int | None) -> bool | None:
    """Return whether the supply is low now. The kernel's alarm is more recent than `bits`."""
    if not has_voltage_detector(root):
        return None
    alarm = sysfs.read_voltage_alarm(root)
    return decode_flag(bits, Flag.UNDER_VOLTAGE) if alarm is None else alarm


def read_pmic_watts() -> float | None:
    """Return a Pi 5's power draw, excluding devices on USB or the GPIO header."""
    output = _run_vcgencmd("pmic_read_adc") or ""
    values = {(rail, unit): float(value) for rail, unit, value in _RAIL.findall(output)}
    rail_watts = sum(
        amps * values.get((rail, "V"), 0) for (rail, unit), amps in values.items() if unit == "A"
    )
    # The rails leave out the converters' losses. This fit is from github.com/jfikar/RPi5-power.
    return discard_out_of_range(1.145 * rail_watts + 0.59, 0, MAX_WATTS) if rail_watts else None


def _run_vcgencmd(command: str) -> str | None:
    """Return the output of `vcgencmd command`, or None if it is not installed."""
    try:
        return subprocess.run(
            ["vcgencmd", command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_TIMEOUT_S,
        ).stdout
    # A directory in PATH that this user cannot search turns "not found" into a PermissionError.
    except (FileNotFoundError, PermissionError):
        return None
    except OSError as error:
        raise EdgeExitError(f"vcgencmd cannot start: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise EdgeExitError(f"vcgencmd timed out after {_TIMEOUT_S} s") from None
