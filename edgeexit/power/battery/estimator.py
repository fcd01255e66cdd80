"""The battery estimator: the charge, its direction, and whether it is critical, for every source.

Each distinct reading counts once, however many steps it is reported in. Durations come from the
estimator's own clock, the sum of its steps, so no wall clock can affect them.
"""

import math

from msgspec import Struct, structs

from edgeexit.config.power import BatterySettings
from edgeexit.power.battery.outliers import JUMP_POINTS, Sample
from edgeexit.power.battery.trend import Evidence, add_sample
from edgeexit.power.readings import CHARGING_EFFICIENCY, FULL_PERCENT, BatteryReading

PRIOR_CORRECTION = 1.1
"""The assumed ratio of real to modelled power draw, until the gauge provides a measurement."""
_CRITICAL_S = 10.0
_RECOVERY_POINTS = 3.0
_EVIDENCE_TIMEOUT_S = 1800.0
_SMOOTH_S = 120.0
_DEFAULT_POINTS_PER_HOUR = 10.0
# In points of charge: the weight of `PRIOR_CORRECTION`, and the decay constant of the measurement.
_PRIOR_POINTS, _DECAY_POINTS = 4.0, 30.0
_COUNT_DECAY_S = 3 * 86_400.0
_MAX_CURVE_ERROR_POINTS = 50.0
_TAPER_POINTS_PER_HOUR = 20.0


class ChargeEstimate(Struct, frozen=True, kw_only=True):
    time_s: float = 0.0
    evidence: Evidence = Evidence()
    timestamp: float | None = None
    """Of the last reading that was added to `evidence`."""
    percent: float | None = None
    """The confirmed charge, smoothed; counted down by the energy model while there is none."""
    is_measured: bool = False
    """Whether `percent` follows a gauge now."""
    unconfirmed_percent: float | None = None
    """A reported charge that may change the mode, which is reversible, but never shuts down."""
    counted_percent: float | None = None
    """The charge by integrated power, for a source that has only a voltage curve."""
    has_gauge: bool = False
    """Whether a gauge has ever given a confirmed charge."""
    plugged: bool | None = None
    was_plugged: bool = False
    """The value of `plugged` when the gauge was last read."""
    is_low: bool = False
    """Whether the reported charge is at or below `critical_percent`, and not charging."""
    low_since_s: float | None = None
    is_critical: bool = False
    """Whether fresh readings prove a low and falling charge."""
    modelled_points: float = 0.0
    fallen_points: float = 0.0

    @property
    def filtered_percent(self) -> float | None:
        """The charge without outliers, and with little delay."""
        return self._apply_overrides(
            self.evidence.readings.percent if self.is_measured else self.percent
        )

    @property
    def smoothed_percent(self) -> float | None:
        """The charge to plan with."""
        return self._apply_overrides(self.percent)

    @property
    def is_reported(self) -> bool:
        """Whether `filtered_percent` comes from the source, and not from the energy model."""
        return self.is_measured or self.unconfirmed_percent is not None

    @property
    def correction(self) -> float:
        """The ratio of the real drain to the modelled one. It includes battery wear."""
        fallen = self.fallen_points + PRIOR_CORRECTION * _PRIOR_POINTS
        # A ratio far below 1 is due to solar input, which is temporary.
        return min(max(fallen / (self.modelled_points + _PRIOR_POINTS), 0.85), 3.0)

    def _apply_overrides(self, percent: float | None) -> float | None:
        if self.unconfirmed_percent is not None:
            percent = self.unconfirmed_percent
        # The count corrects a curve that reads high; the curve corrects an overstated capacity.
        if percent is not None and self.counted_percent is not None:
            return min(percent, self.counted_percent)
        return percent


def update_charge(
    charge: ChargeEstimate,
    settings: BatterySettings,
    battery: BatteryReading | None,
    watts: float,
    seconds: float,
) -> ChargeEstimate:
    """Return the charge after `seconds` at a modelled draw of `watts`."""
    hours, capacity = seconds / 3600, settings.capacity_wh
    modelled = 100 * watts * hours / capacity if capacity else _DEFAULT_POINTS_PER_HOUR * hours
    updated = _add_reading(charge, settings, battery, charge.time_s + seconds)
    confirmed = updated.evidence.readings.percent
    if battery is None or battery.is_inherited or confirmed is None:
        updated = _count_down(updated, settings, modelled * charge.correction)
    else:
        updated = _count_charge(updated, settings, battery, confirmed, seconds)
        updated = _smooth_charge(charge, updated, confirmed, modelled, seconds)
    return _check_critical(updated, settings)


def _add_reading(
    charge: ChargeEstimate, settings: BatterySettings, battery: BatteryReading | None, time_s: float
) -> ChargeEstimate:
    evidence, timestamp = charge.evidence, charge.timestamp
    if battery is None or battery.is_inherited:
        samples = evidence.readings.samples
        if samples and time_s - samples[-1].time_s > _EVIDENCE_TIMEOUT_S:
            evidence, charge = Evidence(), structs.replace(charge, counted_percent=None)
        unconfirmed, plugged = (battery.percent, battery.plugged) if battery else (None, None)
    else:
        if battery.timestamp is None or battery.timestamp != timestamp:
            sample = Sample(time_s, battery.percent, battery.plugged, battery.volts)
            evidence = add_sample(evidence, sample, settings.critical_percent)
        timestamp, plugged = battery.timestamp, evidence.plugged
        unconfirmed = evidence.readings.pending_percent
        # A file's next reading may be 15 minutes away. 0 is what a failing script writes.
        if settings.source == "file" and battery.percent not in (0, evidence.readings.percent):
            unconfirmed = battery.percent
    return structs.replace(
        charge,
        time_s=time_s,
        evidence=evidence,
        timestamp=timestamp,
        unconfirmed_percent=unconfirmed,
        plugged=plugged,
    )


def _count_down(
    charge: ChargeEstimate, settings: BatterySettings, used_points: float
) -> ChargeEstimate:
    """Estimate the charge without a gauge."""
    percent = charge.percent
    if not charge.has_gauge and not settings.run_for:
        percent = None
    elif percent is None:
        percent = 100.0
    else:
        # External power was last reported and may remain, so the estimate stops above `survival`.
        floor = (2 * settings.save_below_percent + settings.survival_percent) / 3
        percent = max(percent - used_points, min(percent, floor) if charge.was_plugged else 0)
    return structs.replace(charge, percent=percent, is_measured=False)


def _count_charge(
    charge: ChargeEstimate,
    settings: BatterySettings,
    battery: BatteryReading,
    curve_percent: float,
    seconds: float,
) -> ChargeEstimate:
    """Integrate the measured power, which is exact where a voltage curve is flat or unsuitable."""
    if not (settings.uses_curve and settings.capacity_wh) or battery.watts is None:
        return structs.replace(charge, counted_percent=None)
    points_per_hour = -100 * battery.watts / settings.capacity_wh
    counted = charge.counted_percent
    is_full = curve_percent >= FULL_PERCENT and points_per_hour < _TAPER_POINTS_PER_HOUR
    if counted is None or (is_full and charge.plugged):
        counted = curve_percent
    else:
        efficiency = CHARGING_EFFICIENCY if points_per_hour > 0 else 1
        counted += efficiency * points_per_hour * seconds / 3600
        # The decay removes the drift of a battery that is never full.
        counted += (curve_percent - counted) * -math.expm1(-seconds / _COUNT_DECAY_S)
    # Only the voltage can show that the battery is empty: `capacity_wh` may be understated.
    floor = max(curve_percent - _MAX_CURVE_ERROR_POINTS, settings.critical_percent + 1)
    return structs.replace(charge, counted_percent=min(max(counted, floor), 100))


def _smooth_charge(
    previous: ChargeEstimate,
    charge: ChargeEstimate,
    confirmed: float,
    modelled: float,
    seconds: float,
) -> ChargeEstimate:
    """Smooth the `confirmed` charge, and compare its fall with the `modelled` one."""
    charge = structs.replace(
        charge,
        percent=confirmed,
        is_measured=True,
        has_gauge=True,
        was_plugged=bool(charge.plugged),
    )
    if (
        not previous.is_measured
        or previous.percent is None
        or abs(confirmed - previous.percent) >= JUMP_POINTS
    ):
        return charge
    expected = previous.percent - (modelled * previous.correction if charge.plugged is False else 0)
    percent = expected + (confirmed - expected) * -math.expm1(-seconds / _SMOOTH_S)
    charge = structs.replace(charge, percent=min(max(percent, 0), 100))
    if charge.plugged or confirmed >= FULL_PERCENT:
        return charge
    before, after = (
        min(estimate.percent or 0, estimate.counted_percent or 100)
        for estimate in (previous, charge)
    )
    decay = math.exp(-modelled / _DECAY_POINTS)
    return structs.replace(
        charge,
        modelled_points=charge.modelled_points * decay + modelled,
        fallen_points=max(charge.fallen_points * decay + before - after, -_PRIOR_POINTS),
    )


def _check_critical(charge: ChargeEstimate, settings: BatterySettings) -> ChargeEstimate:
    def is_under(percent: float | None, was_under: bool) -> bool:
        threshold = settings.critical_percent + (_RECOVERY_POINTS if was_under else 0)
        return percent is not None and percent <= threshold

    # The timer continues without readings, so that an intermittent gauge still triggers it.
    low_since_s = None
    if is_under(charge.evidence.readings.percent, charge.is_critical):
        low_since_s = charge.time_s if charge.low_since_s is None else charge.low_since_s
    is_low = (
        charge.is_reported
        and is_under(charge.filtered_percent, charge.is_low)
        and not charge.plugged
    )
    is_critical = (
        is_low
        and charge.is_measured
        and low_since_s is not None
        and charge.time_s - low_since_s >= _CRITICAL_S
        and charge.evidence.is_discharging
    )
    return structs.replace(charge, is_low=is_low, low_since_s=low_since_s, is_critical=is_critical)
