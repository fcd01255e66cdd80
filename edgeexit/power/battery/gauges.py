"""Read-only drivers of battery gauges on the I2C bus, and the charge estimated from a voltage."""

import errno
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import reduce
from operator import xor
from typing import NamedTuple, Protocol

import numpy as np

from edgeexit.config.power import BatterySettings, BatterySource, Chemistry, Curve
from edgeexit.errors import EdgeExitError
from edgeexit.power.readings import FULL_PERCENT, MAX_WATTS, BatteryReading, discard_out_of_range


class Bus(Protocol):
    def read_i2c_block_data(self, address: int, register: int, length: int, /) -> list[int]: ...


OpenBus = Callable[[int], AbstractContextManager[Bus]]


class Wiring(NamedTuple):
    """The circuit around an INA219. The `BatterySettings` key of the same name overrides each."""

    address: int = 0x40
    shunt_ohms: float = 0.1
    cells: int = 1
    discharge_sign: str = "negative"


INA219_PRESETS: dict[BatterySource, Wiring] = {
    "ina219": Wiring(),
    "waveshare-hat": Wiring(0x42, 0.1, 2),
    "waveshare-hat-b": Wiring(0x42, 0.1, 2),
    "waveshare-hat-c": Wiring(0x43, 0.01, 1),
    "waveshare-hat-d": Wiring(0x43, 0.01, 1, "positive"),
    "waveshare-3s": Wiring(0x41, 0.1, 3),
}
# Volts per cell, and the percent at each. Li-ion is the PiSugar 3's; the rest are typical at rest.
CURVES: dict[Chemistry, tuple[list[float], list[float]]] = {
    "li-ion": (
        [3.10, 3.32, 3.49, 3.58, 3.62, 3.70, 3.80, 3.90, 4.05, 4.10],
        [0, 5, 26, 49, 55, 65, 77, 88, 95, 100],
    ),
    "lifepo4": (
        [2.50, 3.00, 3.20, 3.22, 3.25, 3.27, 3.30, 3.32, 3.35, 3.40],
        [0, 10, 20, 30, 40, 60, 70, 80, 90, 100],
    ),
    "lead-acid": ([volts / 6 for volts in (11.6, 12.0, 12.2, 12.4, 12.7)], [0, 25, 50, 75, 100]),
}
# A full battery on its charger still has a small current in either direction.
_FLOAT_AMPS = 0.1
# Half of what the smallest board draws. A threshold in amps would depend on the pack's voltage.
_ON_BATTERY_WATTS = 0.3
_OFFSET_WATTS = 0.05
_MAX_EMPTY_CELL_VOLTS = 3.9
_I2C_ERRORS = {
    errno.ENOENT: "the I2C bus is off. Add dtparam=i2c_arm=on to config.txt, and reboot",
    errno.EACCES: "this user may not use the I2C bus. Add it to the group i2c",
    errno.EBUSY: 'a kernel driver owns the chip. Use the source "hwmon" or "kernel"',
}
_NO_RESPONSE_ERROR = "the chip does not answer. Check the HAT's seating, and `address`"
_NO_CELL_ERROR = "the gauge detects no cell. Check that the battery is inserted"


def open_smbus(bus_number: int) -> AbstractContextManager[Bus]:
    from smbus2 import SMBus  # It imports fcntl, which Windows lacks.

    return SMBus(f"/dev/i2c-{bus_number}")


def read_i2c_gauge(
    read_gauge: Callable[[Bus, BatterySettings], BatteryReading],
    settings: BatterySettings,
    open_bus: OpenBus,
) -> BatteryReading:
    """Call `read_gauge` on the configured bus. A bus error becomes an `EdgeExitError`."""
    try:
        with open_bus(settings.i2c_bus) as bus:
            return read_gauge(bus, settings)
    except OSError as error:
        raise EdgeExitError(_I2C_ERRORS.get(error.errno or 0, _NO_RESPONSE_ERROR)) from None


def read_ina219(bus: Bus, settings: BatterySettings) -> BatteryReading:
    wiring = _get_wiring(settings)
    # The shunt voltage needs no calibration write, unlike the current register.
    shunt_volts = _read_int16(bus, wiring.address, 0x01, signed=True) * 10e-6
    volts = (_read_int16(bus, wiring.address, 0x02) >> 3) * 4e-3
    return convert_volts_amps(settings, volts, shunt_volts / wiring.shunt_ohms)


def read_max17040(bus: Bus, settings: BatterySettings) -> BatteryReading:
    address = settings.address or 0x36
    volts = _read_int16(bus, address, 0x02) * 78.125e-6
    if not 2 < volts < 5:
        raise EdgeExitError(_NO_CELL_ERROR)
    percent = min(_read_int16(bus, address, 0x04) / 256, 100)
    if percent < 1 and volts > _MAX_EMPTY_CELL_VOLTS:
        raise EdgeExitError("it reports 0% for a cell over 3.9 V. Reseat the battery to reset it")
    return BatteryReading(percent=percent, volts=volts)


def read_pijuice(bus: Bus, settings: BatterySettings) -> BatteryReading:
    def read_register(register: int, length: int) -> int:
        *data, checksum = bus.read_i2c_block_data(settings.address or 0x14, register, length + 1)
        # The Pi's I2C controller sometimes loses the first bit of a reply.
        for candidate in (data, [data[0] | 0x80, *data[1:]]):
            if reduce(xor, candidate, 0xFF) == checksum:
                return int.from_bytes(bytes(candidate), "little")
        raise EdgeExitError("its reply has a wrong checksum. Check that the HAT is seated")

    status = read_register(0x40, 1)
    battery_state, input_states = status >> 2 & 3, (status >> 4 & 3, status >> 6 & 3)
    if battery_state == 3:
        raise EdgeExitError(_NO_CELL_ERROR)
    return BatteryReading(
        percent=min(read_register(0x41, 1), 100),
        plugged=battery_state != 0 or 3 in input_states,
        volts=read_register(0x49, 2) / 1000,
    )


def convert_volts_amps(
    settings: BatterySettings, volts: float, amps: float | None
) -> BatteryReading:
    """Return the reading for a current monitor's `volts` and `amps`, with the chip's own sign."""
    wiring = _get_wiring(settings)
    percent = estimate_percent(volts, wiring.cells, settings.chemistry, settings.curve)
    if amps is None:
        return BatteryReading(percent=percent, volts=volts)
    discharge_amps = amps if wiring.discharge_sign == "positive" else -amps
    discharge_watts = discharge_amps * volts
    is_floating = percent >= FULL_PERCENT and discharge_amps < _FLOAT_AMPS
    plugged = None  # Between the thresholds, the trend of the charge decides.
    if discharge_watts < _OFFSET_WATTS or is_floating:
        plugged = True
    elif discharge_watts >= _ON_BATTERY_WATTS:
        plugged = False
    watts = discard_out_of_range(discharge_watts, -MAX_WATTS, MAX_WATTS)
    return BatteryReading(percent=percent, plugged=plugged, volts=volts, watts=watts)


def estimate_percent(volts: float, cells: int, chemistry: Chemistry, points: Curve = ()) -> float:
    """Interpolate the charge from the user's `points`, or else from the curve of `chemistry`.

    The result is approximate: load, cold and age all lower the voltage. Raise `EdgeExitError` if
    `volts` is impossible for the battery, because a missing battery or a wrong `cells` that was
    read as 0% would shut the board down.
    """
    cell_volts, percents = zip(*sorted(points), strict=True) if points else CURVES[chemistry]
    if not 0.85 * min(cell_volts) <= volts / cells <= 1.25 * max(cell_volts):
        key, cell_type = ("curve", "") if points else ("chemistry", f"{chemistry} ")
        raise EdgeExitError(
            f"its voltage does not fit {cells} {cell_type}cell(s) in series. "
            f"Check that the battery is inserted, and `cells` and `{key}`"
        )
    return float(np.interp(volts / cells, cell_volts, percents))


def _get_wiring(settings: BatterySettings) -> Wiring:
    preset = INA219_PRESETS.get(settings.source, Wiring())
    return Wiring._make(getattr(settings, key) or getattr(preset, key) for key in Wiring._fields)


def _read_int16(bus: Bus, address: int, register: int, signed: bool = False) -> int:
    return int.from_bytes(bytes(bus.read_i2c_block_data(address, register, 2)), signed=signed)
