"""Polling of each sensor in its own thread, so that a blocked read delays nothing else."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, Self, TypeVar

import psutil

from edgeexit.config.power import PowerSettings
from edgeexit.power import firmware, sysfs
from edgeexit.power.battery.gauges import OpenBus, open_smbus
from edgeexit.power.battery.reader import BatteryReader
from edgeexit.power.meter import BOARDS, detect_board
from edgeexit.power.readings import SensorReadings

MAX_AGE_POLLS = 5
"""A value expires this many polling intervals after it was read."""
FIRST_READ_TIMEOUT_S = 0.2
# The kernel counts CPU time in hundredths of a second, so a shorter window is mostly noise.
_MIN_CPU_WINDOW_S = 0.2
_MAX_CHILD_SCAN_INTERVAL_S = 30.0
_BUSY_STATES = ("user", "nice", "system", "irq", "softirq", "steal")

_ValueT = TypeVar("_ValueT")


class Sensors:
    """Every sensor that `settings` names. `open_bus` opens an I2C bus by its number."""

    def __init__(self, settings: PowerSettings, open_bus: OpenBus = open_smbus) -> None:
        root, interval_s = settings.sysfs, settings.poll
        has_pmic = detect_board(root) == BOARDS["5"]

        def read_watts() -> float | None:
            # A monitor on the battery also measures charging, so its value is not the board's.
            watts = sysfs.read_hwmon_watts(root) if settings.battery.source != "hwmon" else None
            return watts or (firmware.read_pmic_watts() if has_pmic else None)

        def read_temperature_and_supply() -> tuple[float | None, bool | None]:
            celsius = sysfs.read_cpu_celsius(root)
            return celsius, firmware.read_under_voltage(root, self._flags.get_value())

        battery = BatteryReader(settings, open_bus)
        self._cpu = CpuLoad()
        self._flags = _Poller(
            "throttling flags", lambda: firmware.read_flags(root), firmware.POLL_S
        )
        self._temperature = _Poller("temperature", read_temperature_and_supply, interval_s)
        self._watts = _Poller("power sensor", read_watts, interval_s)
        self._battery = _Poller("battery", battery.read, interval_s, battery.close)
        self._pollers = (self._flags, self._temperature, self._watts, self._battery)
        self._stop = threading.Event()

    def start(self) -> Self:
        """Start polling, and wait up to `FIRST_READ_TIMEOUT_S` for the first readings."""
        for poller in self._pollers:
            # A daemon thread, because a read that blocks in the kernel cannot be interrupted.
            threading.Thread(
                target=poller.run, args=(self._stop,), name="sensor", daemon=True
            ).start()
        deadline = time.monotonic() + FIRST_READ_TIMEOUT_S
        for poller in self._pollers:
            poller.has_polled.wait(max(deadline - time.monotonic(), 0))
        return self

    def read(self) -> SensorReadings:
        """Return the latest readings without blocking. The CPU load is that since the last call."""
        process_cores, other_cores = self._cpu.read()
        celsius, under_voltage = self._temperature.get_value() or (None, None)
        bits = self._flags.get_value()
        return SensorReadings(
            cores=self._cpu.core_count,
            process_cores=process_cores,
            other_cores=other_cores,
            celsius=celsius,
            throttled=firmware.decode_throttled(bits),
            soft_temperature_limit=firmware.decode_flag(bits, firmware.Flag.SOFT_TEMPERATURE_LIMIT),
            under_voltage=under_voltage,
            battery=self._battery.get_value(),
            watts=self._watts.get_value(),
            errors=tuple(filter(None, (poller.get_error() for poller in self._pollers))),
        )

    def close(self) -> None:
        self._stop.set()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Poller(Generic[_ValueT]):
    """The polling loop of one sensor, and its last valid value."""

    def __init__(
        self,
        name: str,
        read: Callable[[], _ValueT | None],
        interval_s: float,
        close: Callable[[], None] = lambda: None,
    ) -> None:
        self._name, self._read, self._interval_s, self._close = name, read, interval_s, close
        self._value_and_time: tuple[_ValueT, float] | None = None
        self._error: str | None = None
        self._read_started_at = time.monotonic()
        self.has_polled = threading.Event()

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._read_started_at = time.monotonic()
            try:
                value = self._read()
            except Exception as error:  # A driver may raise anything, and the next poll may work.
                self._error = str(error)
            else:
                has_disappeared = value is None and self._value_and_time
                self._error = "it has disappeared" if has_disappeared else None
                if value is not None:
                    self._value_and_time = (value, time.monotonic())
            self.has_polled.set()
            stop.wait(self._interval_s)
        self._close()

    def get_value(self) -> _ValueT | None:
        latest = self._value_and_time
        return latest[0] if latest and not self._is_expired(latest[1]) else None

    def get_error(self) -> str | None:
        is_blocked = self._is_expired(self._read_started_at)
        cause = "it has stopped answering" if is_blocked else self._error
        if cause and self.get_value() is None:
            return f"Cannot read the {self._name}: {cause}."
        return None

    def _is_expired(self, timestamp: float) -> bool:
        return time.monotonic() - timestamp > MAX_AGE_POLLS * self._interval_s


class CpuLoad:
    """The CPU load of this process with its children, such as the camera's, and of all others."""

    def __init__(self) -> None:
        get_affinity = getattr(os, "sched_getaffinity", None)
        self._cpus = get_affinity(0) if get_affinity else set(range(os.cpu_count() or 1))
        self.core_count = len(self._cpus)
        self._children: list[psutil.Process] = []
        now = self._started_at = self._next_scan_at = time.monotonic()
        self._last_sample = (now, self._read_process_seconds(now), self._read_busy_seconds())
        self._load: tuple[float | None, float | None] = (None, None)

    def read(self) -> tuple[float | None, float | None]:
        """Return (own cores, other cores), averaged since the last call."""
        now = time.monotonic()
        last_time, last_process_s, last_busy_s = self._last_sample
        if (elapsed_s := now - last_time) >= _MIN_CPU_WINDOW_S:
            process_s, busy_s = self._read_process_seconds(now), self._read_busy_seconds()
            self._last_sample = (now, process_s, busy_s)
            process_cores = min(max(process_s - last_process_s, 0) / elapsed_s, self.core_count)
            busy_cores = min((busy_s - last_busy_s) / elapsed_s, self.core_count)
            self._load = (process_cores, max(busy_cores - process_cores, 0))
        return self._load

    def _read_busy_seconds(self) -> float:
        return math.fsum(
            getattr(times, state, 0.0)
            for cpu, times in enumerate(psutil.cpu_times(percpu=True))
            if cpu in self._cpus
            for state in _BUSY_STATES
        )

    def _read_process_seconds(self, now: float) -> float:
        # Listing children reads the entry of every process, so the interval backs off. A child
        # that starts and ends between two scans is still counted, by `os.times`.
        if now >= self._next_scan_at:
            self._children = psutil.Process().children(recursive=True)
            self._next_scan_at = now + min(now - self._started_at, _MAX_CHILD_SCAN_INTERVAL_S)
        seconds = sum(os.times()[:4])
        for child in self._children:
            with suppress(psutil.Error):
                seconds += sum(child.cpu_times()[:4])
        return seconds
