"""Sensors, the energy meter and the governor.

A service updates the governor every `settings.poll`, in every mode:

    board = find_board(settings)
    governor = Governor(settings, board, [OperatingPoint(accuracy, ms), ...])
    run_file = RunProgressFile(state_dir / "run.json")
    state = governor.create_state(run_file.load())
    with Sensors(settings) as sensors:
        while is_serving:
            workload = Workload(seconds=..., frame_count=..., ...)  # since the last update
            readings = sensors.read()  # non-blocking; call it once per update
            energy = measure_energy(board, readings, workload)
            state = governor.update_state(state, readings, workload)
            run_file.save(state.run)  # writes rarely, and never raises
    run_file.save(state.run, force=True)

`state.budget` is the decision. Its `is_critical`, `warning` and `hours_left` also apply in a fixed
mode. After a change of settings, timings or model, create a new `Governor` and keep the state.
"""

from edgeexit.power.governor import Budget, Governor, GovernorState
from edgeexit.power.meter import BoardPowerModel, EnergyMeasurement, find_board, measure_energy
from edgeexit.power.readings import BatteryReading, SensorReadings, Workload
from edgeexit.power.run_progress import RunProgressFile
from edgeexit.power.sensors import Sensors
from edgeexit.power.throughput import OperatingPoint

__all__ = [
    "BatteryReading",
    "BoardPowerModel",
    "Budget",
    "EnergyMeasurement",
    "Governor",
    "GovernorState",
    "OperatingPoint",
    "RunProgressFile",
    "SensorReadings",
    "Sensors",
    "Workload",
    "find_board",
    "measure_energy",
]
