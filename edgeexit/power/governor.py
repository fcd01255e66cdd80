"""The governor: a pure function from readings and workload to a budget.

Temperature, supply voltage and battery charge each request a power-saving level, and the highest
applies. CPU contention requests only a cheaper operating point, to sustain the frame rate.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import median_low

from msgspec import Struct, structs

from edgeexit.config.camera import CameraSettings
from edgeexit.config.power import RATE_LIMITS, PowerSettings, RateLimit
from edgeexit.power import energy_budget, levels
from edgeexit.power.battery.estimator import ChargeEstimate, update_charge
from edgeexit.power.levels import ECO_LEVEL, MAX_LEVEL, MIN_RATE_LEVEL
from edgeexit.power.meter import BoardPowerModel, measure_energy
from edgeexit.power.readings import SensorReadings, Workload
from edgeexit.power.run_progress import RunProgress, advance_run
from edgeexit.power.throughput import OperatingPoint, ThroughputState, update_throughput

_THERMAL_RANGE_C, _THERMAL_HYSTERESIS_C = 9.0, 3.0
_CHARGE_HYSTERESIS_POINTS = 5.0
_THROTTLE_HOLD_S = 30.0
_THREAD_DEBOUNCE_S = 30.0
_PLANS_PER_RUN = 100
_DEFAULT_REASON = "no power saving is needed"


class Budget(Struct, frozen=True, kw_only=True):
    """The resources that the service may use."""

    rate_limit: RateLimit
    threads: int
    operating_point_index: int = 0
    level: int = 0
    """From 0 (`balanced`) to 24 (`survival`)."""
    reason: str = _DEFAULT_REASON
    """The cause of the fields above. It quotes current values, so any update may change it."""
    is_critical: bool = False
    """Whether the battery is nearly empty: flush the log and run the shutdown command."""
    warning: str | None = None
    """Set while the charge is at or below `critical_percent`, or `run_for` cannot be met."""
    hours_left: float | None = None
    """Until the critical charge, at the recent draw. None if plugged in or without a capacity."""

    @property
    def nearest_mode(self) -> str:
        """The fixed mode whose rate limit is nearest."""
        if self.level < ECO_LEVEL / 2:
            return "balanced"
        return "eco" if self.level < (ECO_LEVEL + MIN_RATE_LEVEL) / 2 else "survival"


class GovernorState(Struct, frozen=True, kw_only=True):
    """The governor's whole state. Callers use only `budget`, `run` and `charge`."""

    budget: Budget
    run: RunProgress | None = None
    charge: ChargeEstimate = ChargeEstimate()
    usage: energy_budget.Usage = energy_budget.Usage()
    throughput: ThroughputState = ThroughputState()
    temperatures: tuple[float, ...] = ()
    thermal_level: int = 0
    battery_level: int = 0
    throttle_hold_s: float = 0.0
    """How much longer the last throttling or under-voltage applies."""
    throttle_reason: str = ""
    next_plan_in_s: float = 0.0
    warning: str | None = None
    thread_mismatch_s: float = 0.0
    """How long the thread count has differed from the one that fits the free cores."""

    @property
    def run_hours_left(self) -> float:
        """The remaining part of `run_for`; 0 without a run, or after its end."""
        return max(self.run.length_s - self.run.elapsed_s, 0) / 3600 if self.run else 0.0


class Governor:
    """Immutable, and without a clock, file or thread. All that changes is in `GovernorState`."""

    def __init__(
        self,
        settings: PowerSettings,
        board: BoardPowerModel,
        operating_points: Sequence[tuple[float, float]],
        rate_limits: Mapping[str, RateLimit] = RATE_LIMITS,
        threads: int = 1,
        camera_off_s: float = CameraSettings().off_seconds,
    ) -> None:
        """`operating_points` is (accuracy, ms) from `balanced` to `survival`.

        `rate_limits` is keyed by fixed mode, and `threads` is the maximum thread count.
        """
        self._settings, self._battery, self._board = settings, settings.battery, board
        self._points = [
            OperatingPoint(accuracy, max(ms, 1e-6)) for accuracy, ms in operating_points
        ]
        self._rate_limits = levels.interpolate_rate_limits(
            rate_limits, settings.target_fps, camera_off_s
        )
        self._min_fps = settings.target_fps or self._rate_limits[ECO_LEVEL].max_fps or math.inf
        self._max_threads = threads

    def create_state(self, run: RunProgress | None = None) -> GovernorState:
        """Return the initial state, resuming the `run` that an earlier process saved."""
        # Without a gauge, a reboot is the only sign of a replaced battery.
        charge = ChargeEstimate(percent=run.percent if run and not run.new_boot else None)
        budget = Budget(rate_limit=self._rate_limits[0], threads=self._max_threads)
        return GovernorState(budget=budget, run=run, charge=charge)

    def update_state(
        self, state: GovernorState, readings: SensorReadings, workload: Workload
    ) -> GovernorState:
        """Return the state after `workload`, during which `state.budget` was applied."""
        # `state` may come from another model, with more operating points.
        last_index = len(self._points) - 1
        active_index = min(state.budget.operating_point_index, last_index)
        throughput = state.throughput
        if max(throughput.index, throughput.fallback_index or 0) > last_index:
            throughput = ThroughputState(index=last_index)
        throughput = update_throughput(
            throughput, self._points, active_index, self._min_fps, readings, workload
        )
        state = structs.replace(state, throughput=throughput)
        state = self._update_thermal_level(state, readings, workload.seconds)
        state = self._update_charge(state, self._points[active_index], readings, workload)
        state = self._update_battery_level(state, workload.seconds)
        return self._update_budget(state, readings, workload.seconds)

    def _update_thermal_level(
        self, state: GovernorState, readings: SensorReadings, seconds: float
    ) -> GovernorState:
        reason, hold_s = state.throttle_reason, max(state.throttle_hold_s - seconds, 0)
        if readings.under_voltage:
            reason, hold_s = "the supply's voltage is too low", _THROTTLE_HOLD_S
        elif readings.throttled:
            reason, hold_s = "the CPU is throttled", _THROTTLE_HOLD_S
        # If the sensor fails, its last values expire one per update.
        temperatures = state.temperatures[1:]
        if readings.celsius is not None:
            temperatures = (*state.temperatures[-2:], readings.celsius)
        level = 0
        if temperatures:
            excess_c = median_low(temperatures) - self._settings.hot_celsius
            level = _scale_level(
                state.thermal_level, excess_c, _THERMAL_RANGE_C, _THERMAL_HYSTERESIS_C
            )
        return structs.replace(
            state,
            temperatures=temperatures,
            thermal_level=level,
            throttle_reason=reason,
            throttle_hold_s=hold_s,
        )

    def _update_charge(
        self,
        state: GovernorState,
        point: OperatingPoint,
        readings: SensorReadings,
        workload: Workload,
    ) -> GovernorState:
        # The battery's own power reading is excluded, so that the model's error is learned.
        watts = measure_energy(self._board, structs.replace(readings, battery=None), workload).watts
        usage = energy_budget.update_usage(
            state.usage, self._board, point, watts, readings, workload
        )
        settings, seconds, run = self._battery, workload.seconds, state.run
        charge = update_charge(state.charge, settings, readings.battery, watts, seconds)
        if run and run.new_boot and not charge.has_gauge and settings.source in ("auto", "none"):
            run = None
        run = advance_run(run, settings.run_for, charge, seconds)
        change = (charge.smoothed_percent or 0) - (state.charge.smoothed_percent or 0)
        is_same_run = run and state.run and run.length_s == state.run.length_s
        next_plan_in_s = 0.0 if abs(change) >= 5 or not is_same_run else state.next_plan_in_s
        return structs.replace(
            state, usage=usage, charge=charge, run=run, next_plan_in_s=next_plan_in_s
        )

    def _update_battery_level(self, state: GovernorState, seconds: float) -> GovernorState:
        if state.run and state.run_hours_left:
            if state.next_plan_in_s > seconds:
                return structs.replace(state, next_plan_in_s=state.next_plan_in_s - seconds)
            return self._plan_run(state, state.run)
        level = 0
        if (percent := state.charge.filtered_percent) is not None:
            level = _scale_level(
                state.battery_level,
                self._battery.save_below_percent - percent,
                self._battery.save_below_percent - self._battery.survival_percent,
                _CHARGE_HYSTERESIS_POINTS,
            )
        return structs.replace(state, battery_level=level, warning=None)

    def _plan_run(self, state: GovernorState, run: RunProgress) -> GovernorState:
        """Select the battery's level so that the charge lasts until the end of `run`."""
        modelled_watts = energy_budget.estimate_watts_by_level(
            state.usage, self._board, self._rate_limits, self._points, self._max_threads
        )
        charge, run_hours = state.charge, state.run_hours_left
        max_watts = self._get_usable_wh(charge, energy_budget.RESERVE_POINTS) / run_hours
        # Only a measured model error makes a run infeasible; the prior safety factor does not.
        min_watts = min(modelled_watts) * (charge.correction if charge.modelled_points > 10 else 1)
        max_hours = self._get_usable_wh(charge) / min_watts
        warning = None
        if max_hours < run_hours * (1.05 if state.warning else 1) and not charge.plugged:
            warning = (
                "run_for cannot be met without a recharge: even in survival the board draws about "
                f"{min_watts:.1f} W, so the charge lasts {max_hours:.1f} h of the "
                f"{run_hours:.1f} h to go. That needs {min_watts * run_hours:.0f} Wh above the "
                "critical charge, or the board switched off for part of the time."
            )
        return structs.replace(
            state,
            battery_level=energy_budget.select_level(
                modelled_watts, charge.correction, self._rate_limits, max_watts, state.battery_level
            ),
            warning=warning,
            next_plan_in_s=min(run.length_s / _PLANS_PER_RUN, 600),
        )

    def _get_usable_wh(self, charge: ChargeEstimate, reserve_points: float = 0.0) -> float:
        points = (charge.smoothed_percent or 0) - self._battery.critical_percent - reserve_points
        return max(points, 0) / 100 * (self._battery.capacity_wh or 0)

    def _update_budget(
        self, state: GovernorState, readings: SensorReadings, seconds: float
    ) -> GovernorState:
        previous, charge, max_threads = state.budget, state.charge, self._max_threads
        level = max(
            MAX_LEVEL if charge.is_critical else state.battery_level,
            state.thermal_level,
            ECO_LEVEL if state.throttle_hold_s else 0,
        )
        level_point_index = levels.get_operating_point_index(level, len(self._points))

        # Threads in excess of the free cores wait for each other, and each costs energy.
        free_cores = readings.cores - (readings.other_cores or 0)
        usable_cores = int(free_cores + (0.25 if free_cores > previous.threads else 0.75))
        target_threads = 1 if level >= ECO_LEVEL else min(max(usable_cores, 1), max_threads)
        mismatch_s = 0.0
        if target_threads != previous.threads:
            mismatch_s = state.thread_mismatch_s + seconds
        is_debounced = mismatch_s >= _THREAD_DEBOUNCE_S
        threads = target_threads if is_debounced else min(previous.threads, max_threads)

        reason = self._format_reason(state, readings, level)
        if not reason and max(threads, target_threads) < max_threads:
            reason = f"{max(free_cores, 0):.1f} of {readings.cores} cores are free"
        if not reason:
            reason = _DEFAULT_REASON + ("" if previous.reason == _DEFAULT_REASON else " any more")
        low_warning = charge.is_low and (
            f"The battery has reached critical_percent ({self._battery.critical_percent:g}%). "
            "Charge it."
        )
        budget = Budget(
            rate_limit=self._rate_limits[level],
            threads=threads,
            operating_point_index=max(level_point_index, state.throughput.index),
            level=level,
            reason=reason,
            is_critical=charge.is_critical,
            warning=low_warning or state.warning,
            hours_left=self._estimate_hours_left(state),
        )
        mismatch_s = mismatch_s if threads == previous.threads else 0.0
        return structs.replace(state, budget=budget, thread_mismatch_s=mismatch_s)

    def _estimate_hours_left(self, state: GovernorState) -> float | None:
        charge = state.charge
        if not self._battery.capacity_wh or charge.smoothed_percent is None or charge.plugged:
            return None
        watts = (state.usage.watts or self._board.idle_watts) * charge.correction
        return self._get_usable_wh(charge) / watts

    def _format_reason(self, state: GovernorState, readings: SensorReadings, level: int) -> str:
        """Return the causes of `level` and of a cheaper operating point, or "" without any."""
        charge = state.charge
        causes = []
        if level and (charge.is_critical or level == state.battery_level):
            cause = f"the battery is at {'' if charge.is_reported else 'an estimated '}"
            cause += f"{charge.filtered_percent or 0:.0f}%"
            if charge.is_critical:
                cause += ", which is critical"
            elif state.run_hours_left:
                cause += f" and must last another {state.run_hours_left:.1f} h"
            elif charge.plugged:
                cause += " and charging"
            causes.append(cause)
        if level and level == state.thermal_level:
            causes.append(f"the CPU is at {median_low(state.temperatures):.0f} °C")
        if state.throttle_hold_s and level == ECO_LEVEL:
            causes.append(state.throttle_reason)
        if state.throughput.index:
            cause = f"balanced is too slow for {self._min_fps:g} frames/s"
            if (other_percent := readings.other_cpu_percent or 0) >= 10:
                cause += f" while others use {other_percent:.0f}% of the CPU"
            causes.append(cause)
        return "; ".join(causes)


def _scale_level(current_level: int, excess: float, span: float, hysteresis: float) -> int:
    """Map `excess` in [0, span] to a level. The level falls only after a drop of `hysteresis`."""
    min_level, max_level = (
        math.ceil(MAX_LEVEL * min(max(fraction, 0), 1))
        for fraction in (excess / span, excess / span + hysteresis / span)
    )
    return min(max(current_level, min_level), max_level)
