"""The energy meter: a power sensor if there is one, otherwise the board's power model."""

import math
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from edgeexit.config.power import PowerSettings
from edgeexit.power.readings import SensorReadings, Workload
from edgeexit.power.sysfs import read_board_model

CORE_COUNT = 4  # on every supported board


class BoardPowerModel(Struct, frozen=True, kw_only=True):
    """A board's power draw: a constant, a term per busy core, and a term for the camera."""

    name: str
    idle_watts: float
    core_watts: float
    camera_watts: float = 0.9
    time_ratio: float = 1.0
    """Its approximate inference time relative to a 3B+, for a board without a cost model."""
    is_calibrated: bool = False
    """Whether any coefficient comes from the user's own measurements."""
    is_host: bool = True
    """False if the model is applied on another computer, whose other processes do not count."""

    def estimate_watts(self, busy_cores: float, camera_duty: float) -> float:
        cpu_watts = min(busy_cores, CORE_COUNT) * self.core_watts
        return self.idle_watts + cpu_watts + min(camera_duty, 1) * self.camera_watts

    def get_other_cores(self, readings: SensorReadings) -> float:
        """Return the load of other processes that counts towards this board's power draw."""
        return (readings.other_cores or 0.0) if self.is_host else 0.0


class EnergyMeasurement(Struct, frozen=True, kw_only=True):
    """The energy that the whole board used."""

    joules: float
    watts: float
    source: Literal["sensor", "calibrated", "estimate"]
    """A power sensor; the model with the user's measurements; or the model alone."""


BOARDS = {
    "zero2w": BoardPowerModel(name="Raspberry Pi Zero 2", idle_watts=0.6, core_watts=0.475),
    "3b+": BoardPowerModel(name="Raspberry Pi 3", idle_watts=1.9, core_watts=0.8),
    "4b": BoardPowerModel(name="Raspberry Pi 4", idle_watts=3.0, core_watts=0.75, time_ratio=0.4),
    "5": BoardPowerModel(name="Raspberry Pi 5", idle_watts=3.3, core_watts=1.425, time_ratio=0.15),
}


def detect_board(root: Path) -> BoardPowerModel | None:
    """Return the board that the device tree names. A Compute Module counts as its generation."""
    model = read_board_model(root).replace("Compute Module ", "")
    return next((board for board in BOARDS.values() if model.startswith(board.name)), None)


def find_board(settings: PowerSettings) -> BoardPowerModel:
    """Return the configured or detected board, with the user's measurements applied."""
    board = BOARDS.get(settings.board) or detect_board(settings.sysfs) or BOARDS["3b+"]
    idle_watts = settings.idle_watts or board.idle_watts
    busy_watts = settings.busy_watts or idle_watts + CORE_COUNT * board.core_watts
    measurements = (settings.idle_watts, settings.busy_watts, settings.camera_watts)
    return structs.replace(
        board,
        idle_watts=idle_watts,
        core_watts=max(busy_watts - idle_watts, 0) / CORE_COUNT,
        camera_watts=board.camera_watts if settings.camera_watts is None else settings.camera_watts,
        is_calibrated=any(watts is not None for watts in measurements),
        is_host=bool(read_board_model(settings.sysfs) or settings.idle_watts),
    )


def measure_energy(
    board: BoardPowerModel, readings: SensorReadings, workload: Workload
) -> EnergyMeasurement:
    """Return the energy used during `workload`."""
    watts, battery = readings.watts, readings.battery
    # A battery that supplies less than the idle board draws is sharing the load with a charger.
    if watts is None and battery and (battery.watts or 0) > 0.75 * board.idle_watts:
        watts = None if battery.plugged else battery.watts
    if watts is not None:
        return EnergyMeasurement(joules=watts * workload.seconds, watts=watts, source="sensor")
    seconds = workload.seconds or math.inf
    process_cores = (
        workload.busy_s / seconds if readings.process_cores is None else readings.process_cores
    )
    busy_cores = process_cores + board.get_other_cores(readings)
    watts = board.estimate_watts(busy_cores, workload.camera_on_s / seconds)
    return EnergyMeasurement(
        joules=watts * workload.seconds,
        watts=watts,
        source="calibrated" if board.is_calibrated else "estimate",
    )
