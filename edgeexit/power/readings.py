"""The inputs of the governor and the meter. None always means unknown."""

import math
import re

from msgspec import Struct

from edgeexit.errors import EdgeExitError

MAX_WATTS, MAX_VOLTS = 1000, 150
FULL_PERCENT = 97.0
CHARGING_EFFICIENCY = 0.9


def discard_out_of_range(value: float | None, low: float, high: float) -> float | None:
    """Return `value` if it is in [low, high], else None. A failed sensor reads -273 or all ones."""
    return value if value is not None and low <= value <= high else None


def parse_percent(text: str) -> float:
    """Return a gauge's charge, clamped from up to 110 to 100. An error's message is a clause."""
    if not re.fullmatch(r"\d+(\.\d+)?", text) or float(text) > 110:
        raise EdgeExitError(f"it reports {text[:60]!r} instead of a percentage from 0 to 100")
    return min(float(text), 100)


class BatteryReading(Struct, frozen=True, kw_only=True):
    percent: float
    plugged: bool | None = None
    """Whether external power supplies the load."""
    volts: float | None = None
    watts: float | None = None
    """Drawn from the battery; negative while it charges."""
    timestamp: float | None = None
    """When it was measured. Equal timestamps mark one reading; with None, each counts as new."""
    is_inherited: bool = False
    """Whether it predates this process, so that its real age is unknown."""


class SensorReadings(Struct, frozen=True, kw_only=True):
    """The latest value of every sensor."""

    cores: int = 4
    process_cores: float | None = None
    """The CPU load, in cores, of this process and its children, such as the camera's."""
    other_cores: float | None = None
    """The CPU load, in cores, of all other processes."""
    celsius: float | None = None
    throttled: bool | None = None
    soft_temperature_limit: bool | None = None
    """Whether a 3B+ has lowered its clock to 1.2 GHz, which is normal from 60 °C."""
    under_voltage: bool | None = None
    battery: BatteryReading | None = None
    watts: float | None = None
    """The board's power draw, from a power sensor."""
    errors: tuple[str, ...] = ()
    """A sentence for each expected sensor that cannot be read."""

    @property
    def other_cpu_percent(self) -> float | None:
        return None if self.other_cores is None else 100 * self.other_cores / self.cores


class Workload(Struct, frozen=True, kw_only=True):
    """The service's activity since the governor's last update. Times are elapsed seconds."""

    seconds: float
    frame_count: float = 0
    """Frames processed, whether they were classified or skipped by the motion gate."""
    inference_s: float = 0.0
    busy_s: float = 0.0
    """Time spent on frames, including inference: all but sleeping and waiting for the camera."""
    target_fps: float = math.inf
    """The loop's rate limit (the idle one while idle), or the camera's rate if that is lower.
    0 while paused or without a camera."""
    camera_on_s: float = 0.0
    is_governed: bool = True
    """Whether the last budget was applied. False in a fixed mode."""
