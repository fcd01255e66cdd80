"""The power controller, and the operating state that follows from it and from the config."""

import logging
import subprocess
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from edgeexit.config.power import PowerSettings, RateLimit
from edgeexit.config.settings import AUTO, PAUSE, get_scheduled_mode
from edgeexit.power import (
    Budget,
    EnergyMeasurement,
    Governor,
    RunProgressFile,
    SensorReadings,
    Sensors,
    Workload,
    find_board,
    measure_energy,
)
from edgeexit.power.shutdown_record import describe_last_shutdown, save_shutdown
from edgeexit.runtime.planner import Plan
from edgeexit.service.models.loading import ActiveConfig

log = logging.getLogger(__name__)

_SHUTDOWN_RETRY_S = 60.0
# After a change to one of these, earlier readings cannot be compared with new ones.
_GAUGE_KEYS = ("source", "file", "shunt_ohms", "cells", "discharge_sign", "chemistry", "curve")


class OperatingState(NamedTuple):
    """The frame rate, thresholds and threads with which the pipeline runs."""

    mode: str
    """The configured or scheduled mode."""
    level: str
    """In `auto`, the nearest fixed mode; otherwise the same as `mode`."""
    reason: str
    plan: Plan
    rate_limit: RateLimit
    deadline_ms: float | None
    threads: int


def select_operating_state(
    active_config: ActiveConfig, local_time: datetime, budget: Budget
) -> OperatingState:
    """Combine the config, its schedule at `local_time` and, in `auto`, the governor's `budget`."""
    config, loaded_model = active_config
    fixed_modes = config.get_fixed_modes()
    # A configured pause overrides the schedule.
    scheduled = None if config.mode == PAUSE else get_scheduled_mode(config.schedule, local_time)
    mode = scheduled or config.mode
    if mode == AUTO:
        points = loaded_model.operating_points
        return OperatingState(
            mode=mode,
            level=budget.nearest_mode,
            reason=budget.reason,
            plan=points[min(budget.operating_point_index, len(points) - 1)],
            rate_limit=budget.rate_limit,
            deadline_ms=fixed_modes[budget.nearest_mode].deadline_ms,
            threads=budget.threads,
        )
    name = "survival" if mode == PAUSE else mode
    return OperatingState(
        mode=mode,
        level=mode,
        reason="the schedule says so" if scheduled else "the config says so",
        plan=loaded_model.plans[name],
        rate_limit=fixed_modes[name].rate_limit,
        deadline_ms=fixed_modes[name].deadline_ms,
        threads=config.threads,
    )


class PowerController:
    """Runs the governor on the sensors' readings, and shuts down at a critical charge."""

    def __init__(
        self, active_config: ActiveConfig, open_sensors: Callable[[PowerSettings], Sensors]
    ) -> None:
        config = active_config.config
        self.error: str | None = None
        self._open_sensors = open_sensors
        self._settings, self._state_directory = config.power, config.state_dir
        self._sensors = open_sensors(config.power).start()
        self._run_file = RunProgressFile(config.state_dir / "run.json")
        self._board = find_board(config.power)
        self._governor = self._create_governor(active_config)
        self._state = self._governor.create_state(self._run_file.load())
        self._shutdown_process: subprocess.Popen[bytes] | None = None
        self._shutdown_delay_s = 0.0
        if last_shutdown := describe_last_shutdown(config.state_dir):
            log.info("%s", last_shutdown)

    @property
    def budget(self) -> Budget:
        return self._state.budget

    def configure(self, active_config: ActiveConfig) -> None:
        """Apply new settings or operating points. The governor's state carries over."""
        settings = active_config.config.power
        if settings != self._settings:
            old, new = self._settings.battery, settings.battery
            if any(getattr(old, key) != getattr(new, key) for key in _GAUGE_KEYS):
                charge = self._governor.create_state(self._state.run).charge
                self._state = structs.replace(self._state, charge=charge)
            self._sensors.close()
            self._settings, self._board = settings, find_board(settings)
            self._sensors = self._open_sensors(settings).start()
        self._governor = self._create_governor(active_config)

    def update_budget(self, workload: Workload) -> tuple[SensorReadings, EnergyMeasurement]:
        """Run the governor on `workload`, the work since the last call, and return its inputs."""
        previous, readings = self.budget, self._sensors.read()
        self._state = self._governor.update_state(self._state, readings, workload)
        budget = self.budget
        self._run_file.save(self._state.run, force=budget.is_critical and not previous.is_critical)
        if budget.is_critical:
            self._shutdown_delay_s -= workload.seconds
        else:
            self._shutdown_delay_s = 0.0
        self.error = " ".join(filter(None, (*readings.errors, budget.warning))) or None
        if workload.is_governed and _get_decision(budget) != _get_decision(previous):
            fps = budget.rate_limit.max_fps
            rate = f"at most {fps:.3g} frames/s" if fps else "every frame"
            log.info("auto is near %s (%s): %s.", budget.nearest_mode, rate, budget.reason)
        if readings.battery and (percent := self._state.charge.filtered_percent) is not None:
            # The log, the status and MQTT show the same charge that the governor acts on.
            battery = structs.replace(readings.battery, percent=percent)
            readings = structs.replace(readings, battery=battery)
        return readings, measure_energy(self._board, readings, workload)

    def shut_down_if_critical(self, flush_log: Callable[[], None], directory: Path) -> None:
        """At a critical charge, call `flush_log` and run `shutdown_command` in `directory`.

        Both are repeated every `_SHUTDOWN_RETRY_S` while the board stays up.
        """
        if self._shutdown_process and self._shutdown_process.poll() is not None:
            if exit_code := self._shutdown_process.returncode:
                log.error("The shutdown command failed with status %d.", exit_code)
            self._shutdown_process = None
        if not self.budget.is_critical or self._shutdown_delay_s > 0 or self._shutdown_process:
            return
        self._shutdown_delay_s = _SHUTDOWN_RETRY_S
        command = self._settings.battery.shutdown_command
        log.warning("The battery is nearly empty%s.", ": shutting down" if command else "")
        flush_log()
        if command:
            percent = self._state.charge.filtered_percent or 0
            save_shutdown(self._state_directory, f"the battery was at {percent:.0f}% and falling")
            try:
                self._shutdown_process = subprocess.Popen(
                    command, cwd=directory, stdin=subprocess.DEVNULL
                )
            except OSError as error:
                log.error(
                    "Cannot run the shutdown command %s: %s. Give `shutdown_command` as a list "
                    'of arguments, such as ["systemctl", "poweroff"].',
                    *(command[0], error.strerror),
                )

    def close(self) -> None:
        self._sensors.close()
        self._run_file.save(self._state.run, force=True)

    def _create_governor(self, active_config: ActiveConfig) -> Governor:
        config, loaded_model = active_config
        points = [
            (plan.expected.accuracy, plan.expected.ms) for plan in loaded_model.operating_points
        ]
        rate_limits = {name: mode.rate_limit for name, mode in config.get_fixed_modes().items()}
        return Governor(
            config.power,
            self._board,
            points,
            rate_limits,
            config.threads,
            config.camera.off_seconds,
        )


def _get_decision(budget: Budget) -> tuple[int, int, int, bool]:
    return budget.level, budget.operating_point_index, budget.threads, budget.is_critical
