"""Readers of the board's sensors and power supplies in sysfs. `root` is normally `/sys`."""

from pathlib import Path

from edgeexit.power.readings import MAX_VOLTS, MAX_WATTS, BatteryReading, discard_out_of_range

_CPU_ZONES = ("cpu", "soc", "x86_pkg")


def read_board_model(root: Path) -> str:
    """Return the board's name, such as "Raspberry Pi 3 Model B Plus", or "" if unknown."""
    return _read_text(root / "firmware/devicetree/base/model").rstrip("\0")


def read_cpu_celsius(root: Path) -> float | None:
    zones = _list_devices(root, "thermal", "thermal_zone*")
    zones.sort(key=lambda zone: not _read_text(zone / "type").startswith(_CPU_ZONES))
    return discard_out_of_range(_read_number(zones[0] / "temp", 1e-3), -60, 150) if zones else None


def read_throttled_bits(root: Path) -> int | None:
    """Return the firmware's flags. Only kernels from before March 2025 have this file."""
    try:
        return int(_read_text(root / "devices/platform/soc/soc:firmware/get_throttled"), 16)
    except ValueError:
        return None


def read_voltage_alarm(root: Path) -> bool | None:
    """Return whether the supply's voltage was too low in the last two seconds."""
    monitor = _find_hwmon(root, "rpi_volt")
    alarm = _read_number(monitor / "in0_lcrit_alarm") if monitor else None
    return None if alarm is None else bool(alarm)


def read_battery(root: Path) -> BatteryReading | None:
    """Return the first battery among the kernel's power supplies."""
    supplies = {
        supply: _read_text(supply / "type")
        for supply in _list_devices(root, "power_supply", "*")
        # A wireless mouse has a battery too.
        if _read_text(supply / "scope") != "Device" and _read_text(supply / "present") != "0"
    }
    for supply, kind in supplies.items():
        percent = _read_supply_percent(supply) if kind in ("Battery", "UPS") else None
        if percent is None:
            continue
        status = _read_text(supply / "status")
        plugged = {"Discharging": False, "Charging": True, "Full": True}.get(status)
        if plugged is None:
            inputs = [
                _read_number(path / "online")
                for path, input_kind in supplies.items()
                if input_kind in ("Mains", "USB")
            ]
            plugged = any(inputs) if any(online is not None for online in inputs) else None
        volts = discard_out_of_range(_read_number(supply / "voltage_now", 1e-6), 0, MAX_VOLTS)
        amps = _read_number(supply / "current_now", 1e-6)
        watts = _read_number(supply / "power_now", 1e-6) or (
            volts * amps if volts and amps else None
        )
        # Drivers disagree on the sign, so the status gives it.
        sign = {"Discharging": 1, "Charging": -1}.get(status)
        drawn = (
            discard_out_of_range(sign * abs(watts), -MAX_WATTS, MAX_WATTS)
            if sign and watts
            else None
        )
        return BatteryReading(percent=percent, plugged=plugged, volts=volts, watts=drawn)
    return None


def read_hwmon_volts_amps(root: Path) -> tuple[float, float | None] | None:
    """Return the bus voltage and current of an INA219 or INA226 that the kernel drives."""
    chip = _find_hwmon(root, "ina219", "ina226")
    volts = _read_number(chip / "in1_input", 1e-3) if chip else None
    return (volts, _read_number(chip / "curr1_input", 1e-3)) if chip and volts else None


def read_hwmon_watts(root: Path) -> float | None:
    """Return the power through an INA219 or INA226. 0 is invalid for a running board."""
    chip = _find_hwmon(root, "ina219", "ina226")
    return (
        discard_out_of_range(_read_number(chip / "power1_input", 1e-6), 0.01, MAX_WATTS)
        if chip
        else None
    )


def _read_supply_percent(supply: Path) -> float | None:
    percent = _read_number(supply / "capacity")
    for unit in ("energy", "charge"):
        if percent is None:
            now, full = _read_number(supply / f"{unit}_now"), _read_number(supply / f"{unit}_full")
            percent = 100 * now / full if now is not None and full else None
    percent = discard_out_of_range(percent, 0, 110)
    return percent and min(percent, 100)


def _find_hwmon(root: Path, *names: str) -> Path | None:
    # Looked up each time: the numbering changes when a driver is loaded again.
    chips = _list_devices(root, "hwmon", "hwmon*")
    return next((chip for chip in chips if _read_text(chip / "name") in names), None)


def _list_devices(root: Path, kind: str, pattern: str) -> list[Path]:
    return sorted((root / "class" / kind).glob(pattern))


def _read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""


def _read_number(path: Path, scale: float = 1.0) -> float | None:
    try:
        return int(_read_text(path)) * scale
    except (ValueError, OverflowError):
        return None
