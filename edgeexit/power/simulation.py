"""Simulation of a board, a battery and a scene on a virtual clock, under the real governor.

Every quantity is an expected value, so a simulation is deterministic.
"""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from msgspec import Struct, structs

from edgeexit.config.power import PowerSettings, RateLimit
from edgeexit.config.settings import AUTO, PAUSE, Config, get_scheduled_mode
from edgeexit.power.governor import Governor
from edgeexit.power.levels import CAMERA_FPS, get_camera_duty
from edgeexit.power.meter import CORE_COUNT, BoardPowerModel, find_board
from edgeexit.power.profiles import Profile
from edgeexit.power.readings import CHARGING_EFFICIENCY, BatteryReading, SensorReadings, Workload
from edgeexit.power.throughput import OperatingPoint

# Estimates for a Pi 3B+.
_CAMERA_CORES = 0.15
_FRAME_OVERHEAD_S = 0.003
_MOTION_S = 3.0  # the duration of the motion at each scene change
_MIN_TICK_S, _MAX_TICKS = 30.0, 20_000
_MONDAY = datetime(2024, 1, 1)


class Scenario(Struct, frozen=True, kw_only=True):
    capacity_wh: float
    start_percent: float = 100.0
    start_hour: float = 8.0
    start_weekday: int = 0
    """For the schedule; 0 is Monday."""
    hours: float = 168.0
    """The maximum duration. An empty battery ends the simulation earlier."""
    scene_s: float = 30.0
    """The mean time between changes of the true label, which are a Poisson process."""
    solar_watts: Profile = Profile()
    load_watts: Profile = Profile()
    load_cpu_percent: Profile = Profile()
    model_error: float = 0.0
    """The fraction by which the board's real power draw exceeds its model."""


class SimulationResult(Struct, frozen=True, kw_only=True):
    """The result of one mode. The fields are the keys of `edgeexit simulate --json`."""

    mode: str
    hours: float
    ran_out: bool
    watts: float
    frames: int
    classified: int
    accuracy: float | None
    """Of the classified frames, from 0 to 1. None if the schedule paused the whole run."""
    right_hours: float
    """How long the latest prediction was correct; within `run_for`, if that is set."""
    left_percent: float
    """The charge at the end of `run_for`, or else of the simulation."""
    warning: str | None = None


def simulate_modes(
    scenario: Scenario,
    config: Config,
    modes: Mapping[str, tuple[OperatingPoint, RateLimit]],
    operating_points: Sequence[OperatingPoint],
) -> list[SimulationResult]:
    """Return the result of each of the fixed `modes`, and then of `auto`.

    Latencies must be those of the simulated board. As in the service, `config.schedule` overrides
    the mode during its periods.
    """
    settings, board = config.power, find_board(config.power)
    rate_limits = {name: rate_limit for name, (_, rate_limit) in modes.items()}
    governor = Governor(
        settings, board, operating_points, rate_limits, camera_off_s=config.camera.off_seconds
    )
    start = _MONDAY + timedelta(days=scenario.start_weekday, hours=scenario.start_hour)

    def simulate_mode(name: str) -> SimulationResult:
        device = _SimulatedDevice(scenario, settings, board)
        uses_governor = AUTO in (name, *(period.mode for period in config.schedule))
        state = governor.update_state(governor.create_state(), device.readings, Workload(seconds=0))
        warning = state.warning
        while device.is_running:
            now = start + timedelta(hours=device.hours)
            mode = get_scheduled_mode(config.schedule, now) or name
            if mode == PAUSE:
                workload = device.run_paused_tick()
            elif mode == AUTO:
                point = operating_points[state.budget.operating_point_index]
                workload = device.run_tick(point, state.budget.rate_limit)
            else:
                workload = device.run_tick(*modes[mode])
            if uses_governor:
                workload = structs.replace(workload, is_governed=mode == AUTO)
                state = governor.update_state(state, device.readings, workload)
                warning = warning or state.warning
        has_failed = name == AUTO and device.hours < (settings.battery.run_for or 0) / 3600
        return device.get_result(name, warning if has_failed else None)

    return [simulate_mode(name) for name in (*modes, AUTO)]


class _SimulatedDevice:
    def __init__(self, scenario: Scenario, settings: PowerSettings, board: BoardPowerModel) -> None:
        self._scenario, self._board = scenario, board
        self._critical_percent = settings.battery.critical_percent
        self._scored_hours = (settings.battery.run_for or math.inf) / 3600
        self._percent = self._last_scored_percent = scenario.start_percent
        self._used_wh = self._correct_hours = self.hours = 0.0
        self._frame_count = self._classified_count = self._correct_count = 0.0
        battery = BatteryReading(percent=round(self._percent), plugged=False)
        self.readings = SensorReadings(battery=battery)

    @property
    def is_running(self) -> bool:
        return self._percent > self._critical_percent and self.hours < self._scenario.hours

    def run_paused_tick(self) -> Workload:
        """Run one tick with the camera off, and therefore without a prediction."""
        return Workload(seconds=self._advance_clock(0, 0, 0), target_fps=0)

    def run_tick(self, point: OperatingPoint, rate_limit: RateLimit) -> Workload:
        scene_s = self._scenario.scene_s
        cpu_fraction = min(CORE_COUNT / (self._get_other_cores() + 1), 1)
        inference_s, overhead_s = point.ms / 1000 / cpu_fraction, _FRAME_OVERHEAD_S / cpu_fraction

        motion_fraction = min(_MOTION_S / scene_s, 1)
        motion_fps = min(rate_limit.max_fps or CAMERA_FPS, CAMERA_FPS)
        idle_fps = min(rate_limit.idle_fps or motion_fps, motion_fps)
        target_fps = motion_fraction * motion_fps + (1 - motion_fraction) * idle_fps
        motion_fps = min(motion_fps, 1 / (overhead_s + inference_s))
        # The gate passes a still frame if the scene has changed since the previous frame.
        pass_rate = -math.expm1(-1 / (idle_fps * scene_s)) if rate_limit.gate else 1.0
        idle_fps = min(idle_fps, 1 / (overhead_s + pass_rate * inference_s))
        fps = motion_fraction * motion_fps + (1 - motion_fraction) * idle_fps
        classified_fps = motion_fraction * motion_fps + (1 - motion_fraction) * idle_fps * pass_rate
        busy_fraction = fps * overhead_s + classified_fps * inference_s

        duty = get_camera_duty(rate_limit)
        changes_per_frame = 1 / (idle_fps * scene_s)
        # The probability that the scene has not changed since the last classified frame.
        unchanged_probability = (
            -math.expm1(-changes_per_frame) / changes_per_frame * math.exp(-inference_s / scene_s)
        )
        process_cores = busy_fraction * cpu_fraction + duty * _CAMERA_CORES
        seconds = self._advance_clock(process_cores, duty, unchanged_probability * point.accuracy)
        self._frame_count += fps * seconds
        self._classified_count += classified_fps * seconds
        self._correct_count += classified_fps * seconds * point.accuracy
        return Workload(
            seconds=seconds,
            frame_count=fps * seconds,
            inference_s=classified_fps * inference_s * seconds,
            busy_s=busy_fraction * seconds,
            target_fps=target_fps,
            camera_on_s=duty * seconds,
        )

    def get_result(self, mode: str, warning: str | None) -> SimulationResult:
        classified_count = self._classified_count
        return SimulationResult(
            mode=mode,
            hours=round(self.hours, 2),
            ran_out=self._percent <= self._critical_percent,
            watts=round(self._used_wh / self.hours, 3),
            frames=round(self._frame_count),
            classified=round(classified_count),
            accuracy=round(self._correct_count / classified_count, 4) if classified_count else None,
            right_hours=round(self._correct_hours, 3),
            left_percent=round(self._last_scored_percent, 1),
            warning=warning,
        )

    def _get_other_cores(self) -> float:
        hour = self._scenario.start_hour + self.hours
        return CORE_COUNT * self._scenario.load_cpu_percent.get_value(hour) / 100

    def _advance_clock(self, process_cores: float, duty: float, correct_fraction: float) -> float:
        """Advance the clock and the battery by one tick, and return its length in seconds."""
        scenario, other_cores = self._scenario, self._get_other_cores()
        hour = scenario.start_hour + self.hours
        modelled_watts = self._board.estimate_watts(process_cores + other_cores, duty)
        watts = modelled_watts * (1 + scenario.model_error) + scenario.load_watts.get_value(hour)
        net_watts = watts - scenario.solar_watts.get_value(hour)
        hours = self._drain_battery(net_watts if net_watts > 0 else net_watts * CHARGING_EFFICIENCY)
        scored_hours = min(max(self._scored_hours - self.hours, 0), hours)
        self._correct_hours += scored_hours * correct_fraction
        if scored_hours:
            self._last_scored_percent = self._percent
        self.hours += hours
        self._used_wh += watts * hours
        # Most gauges report whole percentages.
        battery = BatteryReading(percent=round(self._percent), plugged=net_watts <= 0)
        self.readings = SensorReadings(
            process_cores=process_cores, other_cores=other_cores, battery=battery
        )
        return 3600 * hours

    def _drain_battery(self, watts: float) -> float:
        """Draw `watts` for one tick, or until the simulation ends. Return the elapsed hours."""
        scenario = self._scenario
        tick_hours = max(_MIN_TICK_S / 3600, scenario.hours / _MAX_TICKS)
        hours = min(tick_hours, scenario.hours - self.hours)
        points = 100 * watts * hours / scenario.capacity_wh
        usable_points = self._percent - self._critical_percent
        self._percent = min(max(self._percent - points, self._critical_percent), 100)
        return hours * usable_points / points if points > usable_points else hours
