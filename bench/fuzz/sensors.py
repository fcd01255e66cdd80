"""Fuzzes the sensors: sysfs files, I2C registers, PiSugar's daemon, `vcgencmd` and `run.json`.

Accepted readings must be physically plausible, and the governor must produce a valid budget.
"""

import json
import os
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import reduce
from operator import xor
from pathlib import Path
from random import Random
from unittest.mock import patch

import msgspec

from bench.fuzz.cases import FuzzCase, install_program
from bench.fuzz.mutate import mutate_bytes, mutate_encoded, mutate_tree
from edgeexit.config.power import BatterySettings, BatterySource, PowerSettings
from edgeexit.config.values import Duration
from edgeexit.power import (
    Governor,
    RunProgressFile,
    SensorReadings,
    Workload,
    find_board,
    firmware,
    measure_energy,
    sysfs,
)
from edgeexit.power.battery.reader import read_battery

_DIRECTORIES = {
    "firmware/devicetree/base": {"model": "Raspberry Pi 5 Model B Rev 1.0\0"},
    "class/thermal/thermal_zone0": {"type": "cpu-thermal", "temp": "58534"},
    "class/hwmon/hwmon0": {"name": "rpi_volt", "in0_lcrit_alarm": "0"},
    "class/hwmon/hwmon1": {
        "name": "ina219",
        "in1_input": "7600",
        "curr1_input": "-500",
        "power1_input": "3800000",
    },
    "class/power_supply/AC": {"type": "Mains", "online": "0"},
    "class/power_supply/BAT0": {
        "type": "Battery",
        "status": "Discharging",
        "present": "1",
        "capacity": "64",
        "voltage_now": "7500000",
        "current_now": "-400000",
        "power_now": "3000000",
    },
    "class/power_supply/UPS": {
        "type": "UPS",
        "status": "Discharging",
        "charge_now": "1000",
        "charge_full": "4000",
        "voltage_now": "3900000",
        "current_now": "900000",
    },
    ".": {
        "battery": "73.5 % charging",
        "pisugar": "single\nbattery: 84.52\nInvalid request.\nbattery_charging: true",
        "get_throttled": "throttled=0x50005",
        "pmic_read_adc": "3V3_SYS_A current(1)=0.06148A\nVDD_CORE_A current(7)=2.1A\n"
        "3V3_SYS_V volt(9)=3.31V\nVDD_CORE_V volt(15)=0.87V",
    },
}
_FILES = {
    f"{parent}/{name}": text
    for parent, files in _DIRECTORIES.items()
    for name, text in files.items()
}
_RUN = {"length_s": 36_000.0, "elapsed_s": 600.0, "percent": 80.0, "lowest_percent": 75.0}
_REGISTERS: dict[BatterySource, dict[int, bytes]] = {
    "ina219": {0x01: b"\xec\x78", 0x02: b"\x3b\x62"},
    "max17040": {0x02: b"\xc3\x00", 0x04: b"\x4b\x80"},
    "pijuice": {0x40: b"\xb0", 0x41: b"\x50", 0x49: b"\x3c\x0f"},
}
_PATH_PREFIXES: dict[BatterySource, str | tuple[str, ...]] = {
    **dict.fromkeys(_REGISTERS, "run"),
    "auto": "",
    "kernel": "class/power_supply",
    "hwmon": "class/hwmon",
    "file": "./battery",
    "pisugar": "./pisugar",
    "none": ("./pmic_read_adc", "./get_throttled"),
}
"""The prefixes of the files to mutate, for each battery source."""


class _MutatingBus:
    def __init__(self, rng: Random, source: BatterySource) -> None:
        self._rng, self._registers = rng, _REGISTERS.get(source, {})

    def read_i2c_block_data(self, address: int, register: int, length: int) -> list[int]:
        rng, reply = self._rng, self._registers[register]
        if rng.random() < 0.03:
            raise OSError(rng.randrange(1, 130), "I2C")
        if rng.random() < 0.4:
            reply = mutate_bytes(rng, reply).ljust(len(reply), b"\xff")[: len(reply)]
        checksum = reduce(xor, reply, 0xFF) if rng.random() < 0.9 else rng.randrange(256)
        return [*reply, checksum][:length]


@contextmanager
def open_target(directory: Path) -> Iterator[FuzzCase]:
    class PiSugarHandler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            with suppress(OSError):
                self.rfile.readline()
                self.wfile.write((directory / "pisugar").read_bytes())
                self.connection.shutdown(socket.SHUT_WR)
                self.rfile.read()

    def restore_file(name: str) -> None:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{_FILES[name]}\n")

    def run_case(rng: Random) -> None:
        source = rng.choice(list(_PATH_PREFIXES))
        names = [name for name in _FILES if name.startswith(_PATH_PREFIXES[source])]
        changed = rng.sample(names, min(rng.randint(1, 3), len(names)))
        for name in changed:
            (directory / name).unlink()
            if rng.random() < 0.95:
                (directory / name).write_bytes(mutate_encoded(rng, _FILES[name]))
        run = mutate_tree(rng, _RUN) if rng.random() < 0.5 else _RUN
        saved = json.dumps({"version": 1, "boot": "another", "run": run}).encode()
        (directory / "run.json").write_bytes(
            mutate_bytes(rng, saved) if rng.random() < 0.1 else saved
        )
        battery = BatterySettings(
            source=source,
            file=directory / "battery" if source == "file" else None,
            port=daemon.server_address[1],
            cells=2,
            capacity_wh=37,
            run_for=rng.choice([None, Duration(_RUN["length_s"])]),
        )
        try:
            _check_readings(
                PowerSettings(sysfs=directory, battery=battery), _MutatingBus(rng, source)
            )
        finally:
            for name in changed:
                restore_file(name)

    for name in _FILES:
        restore_file(name)
    install_program(directory, "vcgencmd", 'exec cat "$1"')
    with (
        socketserver.TCPServer(("127.0.0.1", 0), PiSugarHandler) as daemon,
        patch.dict(os.environ, PATH=f"{directory}{os.pathsep}{os.defpath}"),
    ):
        threading.Thread(target=daemon.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield run_case
        finally:
            daemon.shutdown()


def _check_readings(settings: PowerSettings, bus: _MutatingBus) -> None:
    root, board = settings.sysfs, find_board(settings)
    bits = firmware.read_flags(root)
    readings = SensorReadings(
        celsius=sysfs.read_cpu_celsius(root),
        throttled=firmware.decode_throttled(bits),
        under_voltage=firmware.read_under_voltage(root, bits),
        watts=firmware.read_pmic_watts()
        if settings.battery.source == "none"
        else sysfs.read_hwmon_watts(root),
        battery=read_battery(settings, lambda _: nullcontext(bus)),
    )
    if battery := readings.battery:
        assert 0 <= battery.percent <= 100, battery
        assert 0 <= (battery.volts or 0) <= 150, battery
        assert abs(battery.watts or 0) <= 1000, battery
    governor = Governor(settings, board, [(0.9, 50), (0.8, 20)])
    state = governor.create_state(RunProgressFile(root / "run.json").load())
    workload = Workload(seconds=6, frame_count=30, inference_s=1.5, busy_s=2, camera_on_s=6)
    for sample in (readings, readings, msgspec.structs.replace(readings, battery=None)):
        state = governor.update_state(state, sample, workload)
        assert 0 < measure_energy(board, sample, workload).watts <= 1000, sample
        assert 0 <= (state.charge.percent or 0) <= 100, state.charge
        assert 0 <= (state.budget.hours_left or 0) < 1e9, state.budget
        assert len(state.budget.reason + (state.budget.warning or "")) < 400, state.budget
