"""The `[power]` table of the config, and the rate limits of the modes."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from edgeexit.config.modes import Percent
from edgeexit.config.values import Duration, split_command

FrameRate = Annotated[float, Meta(ge=0.0001, le=10_000)]
Watts = Annotated[float, Meta(ge=0.01, le=1000)]
BoardName = Literal["auto", "zero2w", "3b+", "4b", "5"]
Chemistry = Literal["li-ion", "lifepo4", "lead-acid"]
Curve = tuple[tuple[float, float], ...]
BatterySource = Literal[
    "auto",
    "none",
    "kernel",
    "psutil",
    "hwmon",
    "ina219",
    "waveshare-hat",
    "waveshare-hat-b",
    "waveshare-hat-c",
    "waveshare-hat-d",
    "waveshare-3s",
    "max17040",
    "pijuice",
    "pisugar",
    "file",
]
_GENERIC_VOLTAGE_SOURCES = ("hwmon", "ina219")
"""Sources that measure a voltage and have no preset, unlike the "waveshare" ones."""
_SOURCES_WITHOUT_I2C = ("auto", "none", "kernel", "psutil", "file")


class RateLimit(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The frame rate limits of a mode."""

    max_fps: FrameRate | None = None
    """None processes every frame of the camera."""
    idle_fps: FrameRate | None = None
    """The rate while nothing moves; None keeps `max_fps`."""
    gate: bool = True
    """Reuse the last prediction while the scene is still."""
    camera_off: bool = False
    """Switch the camera off between frames."""


RATE_LIMITS = {
    "full": RateLimit(gate=False),
    "balanced": RateLimit(),
    # A two-second visit is detected within one second, which leaves time for two more frames.
    "eco": RateLimit(max_fps=2.0, idle_fps=1.0),
    "survival": RateLimit(max_fps=0.1, camera_off=True),
}


class BatterySettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`[power.battery]`: the source of the charge, and the thresholds for saving power."""

    source: BatterySource = "auto"
    """"auto" uses the operating system's battery, and probes no bus or port."""
    capacity_wh: Annotated[float, Meta(ge=0.001, le=1_000_000)] | None = None
    run_for: Duration | None = None
    """Limit the power draw so that the charge lasts this long."""
    save_below_percent: Percent = 50.0
    """Without `run_for`, saving starts here."""
    survival_percent: Percent = 15.0
    """Without `run_for`, saving reaches `survival` here."""
    critical_percent: Percent = 5.0
    shutdown_command: tuple[str, ...] = ()
    """A program and its arguments, as a list or a line; run without a shell when critical."""

    file: Path | None = None
    """For the source "file": a percentage, optionally with "charging" or "discharging"."""
    port: Annotated[int, Meta(ge=1, le=65_535)] = 8423
    """Of the PiSugar daemon, on this machine."""
    i2c_bus: Annotated[int, Meta(ge=0, le=255)] = 1
    # None selects the source's preset.
    address: Annotated[int, Meta(ge=0x03, le=0x77)] | None = None
    shunt_ohms: Annotated[float, Meta(ge=0.00001, le=10)] | None = None
    cells: Annotated[int, Meta(ge=1, le=24)] | None = None
    """In series."""
    discharge_sign: Literal["negative", "positive"] | None = None
    chemistry: Chemistry = "li-ion"
    curve: Annotated[Curve, Meta(max_length=200)] = ()
    """Pairs of one cell's volts and its percent. They replace the curve of `chemistry`."""

    @property
    def uses_curve(self) -> bool:
        """Whether the source measures a voltage, and no charge."""
        return self.source in _GENERIC_VOLTAGE_SOURCES or self.source.startswith("waveshare")

    @property
    def uses_i2c(self) -> bool:
        """Whether the source, or its kernel driver or daemon, needs the I2C bus enabled."""
        return self.source not in _SOURCES_WITHOUT_I2C

    def __post_init__(self) -> None:
        argv = split_command("shutdown_command", self.shutdown_command)
        structs.force_setattr(self, "shutdown_command", argv)
        if self.run_for and not self.capacity_wh:
            raise ValueError(
                "run_for needs the battery's capacity_wh. Multiply its amp-hours by its volts: "
                "10,000 mAh at 3.7 V is 37 Wh"
            )
        if not self.critical_percent <= self.survival_percent < self.save_below_percent:
            raise ValueError(
                f"critical_percent ({self.critical_percent:g}), survival_percent "
                f"({self.survival_percent:g}) and save_below_percent "
                f"({self.save_below_percent:g}) must rise in that order"
            )
        if self.source == "file" and self.file is None:
            raise ValueError('The source "file" needs a path, such as file = "/run/battery"')
        if self.source == "auto" and self.file is not None:
            raise ValueError('A battery file is read only with source = "file". Add that line')
        if self.source in _GENERIC_VOLTAGE_SOURCES and self.cells is None:
            raise ValueError(
                f'The source "{self.source}" reads a voltage, so it needs the number of cells in '
                "series, such as cells = 2"
            )
        if self.curve:
            self._check_curve()

    def _check_curve(self) -> None:
        example = "such as curve = [[3.0, 0], [3.7, 40], [4.2, 100]]"
        if not self.uses_curve:
            raise ValueError(
                f'The source "{self.source}" reports a percentage, so it has no use for `curve`. '
                "Remove it"
            )
        points = sorted(self.curve)
        for volts, _ in points:
            if not 0.5 <= volts <= 5:
                raise ValueError(
                    f"`curve` has {volts:g} V, outside 0.5 to 5 V. Give the volts of one cell and "
                    f"then the percent, {example}"
                )
        is_rising = all(a[0] < b[0] and a[1] <= b[1] for a, b in pairwise(points))
        if not is_rising or (points[0][1], points[-1][1]) != (0, 100):
            raise ValueError(f"`curve` must rise with the voltage from 0 to 100 percent, {example}")


class PowerSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`[power]`: the board, its sensors, and the limits of `auto`."""

    target_fps: FrameRate | None = None
    """The rate that `auto` sustains. With None, it runs as `balanced` and sustains `eco`'s."""
    hot_celsius: Annotated[float, Meta(ge=30, le=110)] = 70.0
    """Power saving starts here, and reaches `survival` 9 degrees higher. A Pi throttles at 80."""

    board: BoardName = "auto"
    """"auto" reads the device tree, and assumes a 3B+ on any other computer."""
    # The user's own meter readings; None selects the board's default.
    idle_watts: Watts | None = None
    busy_watts: Watts | None = None
    """With all four cores busy and the camera off."""
    camera_watts: Annotated[float, Meta(ge=0, le=1000)] | None = None
    """The camera's additional draw while it is on."""

    sysfs: Path = Path("/sys")
    poll: Duration = Duration(2)
    """How often the sensors are read and the governor is updated."""
    battery: BatterySettings = BatterySettings()

    def __post_init__(self) -> None:
        if self.idle_watts and self.busy_watts and self.busy_watts <= self.idle_watts:
            raise ValueError(
                f"busy_watts ({self.busy_watts:g}) must be above idle_watts "
                f"({self.idle_watts:g}). Give the whole board's draw with all cores busy"
            )
        if not 0.05 <= self.poll <= 60:
            raise ValueError(f'poll is "{self.poll}". Give between "50ms" and "1m"')
