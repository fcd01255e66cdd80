"""The board's temperature, throttling, supply voltage and power draw during a benchmark."""

from collections.abc import Callable
from contextlib import suppress
from statistics import fmean
from time import perf_counter
from typing import Any

from msgspec import Struct, field

from edgeexit.config.power import PowerSettings
from edgeexit.errors import EdgeExitError
from edgeexit.power import (
    BoardPowerModel,
    EnergyMeasurement,
    SensorReadings,
    Sensors,
    Workload,
    find_board,
    firmware,
    measure_energy,
)

POLL_INTERVAL_S = 0.5
ENERGY_WINDOW_S = 3.0
"""How long a power sensor samples one case. The first third is discarded as settling time."""


class Conditions(Struct, frozen=True, kw_only=True):
    """Field names are JSON keys. None means that the machine does not report the value."""

    start_celsius: float | None
    peak_celsius: float | None
    throttled: bool | None
    """At any time in the run, as are the next two."""
    soft_temperature_limit: bool | None
    """Whether a 3B+ ran at 1.2 GHz, as it does from 60 °C."""
    under_voltage: bool | None
    other_cpu_percent: float | None
    """Other processes' CPU use, as a percentage of all cores."""
    errors: tuple[str, ...] = field(name="problems")


class ConditionMonitor:
    """Collects sensor readings only when polled, so never during a timed call."""

    def __init__(self, settings: PowerSettings, sensors: Sensors) -> None:
        self.board: BoardPowerModel = find_board(settings)
        self._sysfs_root = settings.sysfs
        self._start_bits = self._read_flags()
        self._sensors, self._readings = sensors, [sensors.read()]
        self._read_at = perf_counter()

    def poll_sensors(self) -> bool:
        """Take a reading if one is due, and return whether it was."""
        if is_due := perf_counter() - self._read_at >= POLL_INTERVAL_S:
            self._readings.append(self._sensors.read())
            self._read_at = perf_counter()
        return is_due

    def measure_energy(
        self, classify: Callable[[], object] | None, seconds: float, cores: float
    ) -> EnergyMeasurement:
        """Return the whole board's energy for a frame that keeps `cores` busy for `seconds`.

        A batch is too short for a power sensor, so if there is one, `classify` runs alone.
        Without `classify`, the result is always an estimate.
        """
        workload = Workload(seconds=seconds)
        if classify and measure_energy(self.board, self._readings[-1], workload).source == "sensor":
            started, samples = perf_counter(), list[EnergyMeasurement]()
            while (elapsed := perf_counter() - started) < ENERGY_WINDOW_S or not samples:
                classify()
                if self.poll_sensors() and elapsed > ENERGY_WINDOW_S / 3:
                    samples.append(measure_energy(self.board, self._readings[-1], workload))
            if watts := [sample.watts for sample in samples if sample.source == "sensor"]:
                return measure_energy(self.board, SensorReadings(watts=fmean(watts)), workload)
        return measure_energy(self.board, SensorReadings(process_cores=cores), workload)

    def get_conditions(self) -> Conditions:
        readings = [*self._readings, self._sensors.read(), self._read_run_flags()]

        def get_values(field: str) -> list[Any]:
            return [value for r in readings if (value := getattr(r, field)) is not None]

        celsius, other_cpu = get_values("celsius"), get_values("other_cpu_percent")
        return Conditions(
            start_celsius=next(iter(celsius), None),
            peak_celsius=max(celsius, default=None),
            throttled=max(get_values("throttled"), default=None),
            soft_temperature_limit=max(get_values("soft_temperature_limit"), default=None),
            under_voltage=max(get_values("under_voltage"), default=None),
            other_cpu_percent=fmean(other_cpu) if other_cpu else None,
            errors=tuple(dict.fromkeys(text for r in readings for text in r.errors)),
        )

    def _read_run_flags(self) -> SensorReadings:
        """Return the flags at both ends of the run, and those set between two polls."""
        start_bits, end_bits = self._start_bits, self._read_flags()
        if start_bits is None or end_bits is None:
            return SensorReadings()
        bits = start_bits | end_bits | (end_bits & ~start_bits) >> firmware.HISTORY_SHIFT
        under_voltage = firmware.decode_flag(bits, firmware.Flag.UNDER_VOLTAGE)
        return SensorReadings(
            throttled=firmware.decode_throttled(bits),
            soft_temperature_limit=firmware.decode_flag(bits, firmware.Flag.SOFT_TEMPERATURE_LIMIT),
            under_voltage=under_voltage
            if firmware.has_voltage_detector(self._sysfs_root)
            else None,
        )

    def _read_flags(self) -> int | None:
        with suppress(EdgeExitError):  # `Sensors` already reports this error.
            return firmware.read_flags(self._sysfs_root)
        return None
