"""The registry of battery sources.

To add a source, write its driver, add it to `_DRIVER_FACTORIES`, and add its name to
`BatterySource` in `edgeexit.config.power`.
"""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple, Protocol

from msgspec import structs

from edgeexit.config.power import BatterySettings, BatterySource, PowerSettings
from edgeexit.power.battery import gauges, system
from edgeexit.power.battery.file import BatteryFile
from edgeexit.power.battery.gauges import Bus, OpenBus
from edgeexit.power.battery.pisugar import PiSugarClient
from edgeexit.power.readings import BatteryReading


class BatteryDriver(Protocol):
    """One source. Its constructor performs no I/O, and `read` may block."""

    def read(self) -> BatteryReading | None:
        """Return a reading, or None if no battery is expected.

        Raise `EdgeExitError` with a clause that completes "Cannot read the battery: ".
        """

    def close(self) -> None: ...


DriverFactory = Callable[[PowerSettings, OpenBus], BatteryDriver]


class _StatelessDriver(NamedTuple):
    read: Callable[[], BatteryReading | None]

    def close(self) -> None:
        """There is nothing to release."""


def _wrap_function(read: Callable[[PowerSettings], BatteryReading | None]) -> DriverFactory:
    return lambda settings, _: _StatelessDriver(partial(read, settings))


def _wrap_i2c_function(read: Callable[[Bus, BatterySettings], BatteryReading]) -> DriverFactory:
    return lambda settings, open_bus: _StatelessDriver(
        partial(gauges.read_i2c_gauge, read, settings.battery, open_bus)
    )


_DRIVER_FACTORIES: dict[BatterySource, DriverFactory] = {
    "auto": _wrap_function(system.detect_battery),
    "none": _wrap_function(lambda _: None),
    "kernel": _wrap_function(system.read_kernel_battery),
    "psutil": _wrap_function(system.read_psutil_battery),
    "hwmon": _wrap_function(system.read_hwmon_battery),
    **dict.fromkeys(gauges.INA219_PRESETS, _wrap_i2c_function(gauges.read_ina219)),
    "max17040": _wrap_i2c_function(gauges.read_max17040),
    "pijuice": _wrap_i2c_function(gauges.read_pijuice),
    "pisugar": lambda settings, _: PiSugarClient(settings.battery.port),
    "file": lambda settings, _: BatteryFile(settings.battery),
}


class BatteryReader:
    """Timestamped readings from the source that `settings` names."""

    def __init__(self, settings: PowerSettings, open_bus: OpenBus) -> None:
        self._driver = _DRIVER_FACTORIES[settings.battery.source](settings, open_bus)

    def read(self) -> BatteryReading | None:
        """Return the driver's reading, stamped with the current time unless it has a timestamp."""
        reading = self._driver.read()
        if reading and reading.timestamp is None:
            return structs.replace(reading, timestamp=time.monotonic())
        return reading

    def close(self) -> None:
        self._driver.close()


def read_battery(settings: PowerSettings, open_bus: OpenBus) -> BatteryReading | None:
    """Return a single reading, without the fields that relate it to other readings."""
    with closing(BatteryReader(settings, open_bus)) as reader:
        reading = reader.read()
    return reading and structs.replace(reading, timestamp=None, is_inherited=False)
