"""The battery sources that the operating system provides: "auto", "kernel", "psutil", "hwmon"."""

import psutil

from edgeexit.config.power import PowerSettings
from edgeexit.errors import EdgeExitError
from edgeexit.power import sysfs
from edgeexit.power.battery.gauges import convert_volts_amps
from edgeexit.power.readings import BatteryReading


def detect_battery(settings: PowerSettings) -> BatteryReading | None:
    """Return the battery that the operating system reports, if any."""
    # On Linux psutil reads the same files, but omits UPS supplies and ignores `settings.sysfs`.
    return sysfs.read_battery(settings.sysfs) if psutil.LINUX else _query_psutil()


def read_kernel_battery(settings: PowerSettings) -> BatteryReading:
    return _require_reading(sysfs.read_battery(settings.sysfs))


def read_psutil_battery(_settings: PowerSettings) -> BatteryReading:
    return _require_reading(_query_psutil())


def read_hwmon_battery(settings: PowerSettings) -> BatteryReading:
    volts_amps = sysfs.read_hwmon_volts_amps(settings.sysfs)
    if volts_amps is None:
        raise EdgeExitError("the kernel shows no ina219 or ina226. Check its overlay")
    return convert_volts_amps(settings.battery, *volts_amps)


def _require_reading(reading: BatteryReading | None) -> BatteryReading:
    if reading is None:
        raise EdgeExitError("the system reports none. Most UPS HATs need their own `source`")
    return reading


def _query_psutil() -> BatteryReading | None:
    if battery := psutil.sensors_battery():
        return BatteryReading(percent=battery.percent, plugged=battery.power_plugged)
    return None
