"""The direction of a battery's confirmed charge, and whether that proves a discharge."""

import math
from typing import Literal

from msgspec import Struct, structs

from edgeexit.power.battery.outliers import (
    MIN_SAMPLE_COUNT,
    NOISE_POINTS,
    OutlierFilter,
    Sample,
    filter_sample,
    measure_ramp,
)

Direction = Literal["unknown", "falling", "rising"]
_MONOTONIC_POINTS = 1.0
_NOISY_POINTS = NOISE_POINTS + 0.1
_EMPTY_PERCENT = 0.5
_EMPTY_CONFIRMATION_S = 120.0
_VOLTAGE_DROP_FRACTION = 0.02
_CHARGER_DEBOUNCE_S = 10.0


class Trend(Struct, frozen=True, kw_only=True):
    direction: Direction = "unknown"
    percents: tuple[float, ...] = ()
    """The last confirmed charges. All of them must pass a threshold to change the direction."""
    peak_percent: float = 0.0
    trough_percent: float = 100.0
    has_risen: bool = False
    """Whether any raw reading was clearly above the one before, as noise would make it."""
    has_fallen: bool = False
    peak_volts: float = 0.0
    empty_since_s: float | None = None


def update_trend(trend: Trend, readings: OutlierFilter) -> Trend:
    """Return `trend` after the latest sample of `readings`.

    One point is enough while the gauge has only moved one way. After that, a change of direction
    must exceed the gauge's noise.
    """
    samples = readings.samples
    raw_change = samples[-1].percent - samples[-2].percent if len(samples) > 1 else 0.0
    trend = structs.replace(
        trend,
        has_risen=trend.has_risen or raw_change > _MONOTONIC_POINTS / 4,
        has_fallen=trend.has_fallen or raw_change < -_MONOTONIC_POINTS / 4,
    )
    if not readings.is_updated or readings.percent is None:
        return trend

    percents = (*trend.percents, readings.percent)[-MIN_SAMPLE_COUNT:]
    lower, upper = min(percents), max(percents)
    peak, trough = max(trend.peak_percent, lower), min(trend.trough_percent, upper)
    volts = [sample.volts or 0.0 for sample in samples[-MIN_SAMPLE_COUNT:]]
    peak_volts = max(trend.peak_volts, min(volts))
    empty_since_s = None
    if readings.percent < _EMPTY_PERCENT:
        empty_since_s = samples[-1].time_s if trend.empty_since_s is None else trend.empty_since_s

    # At 0% the charge cannot fall any further, so a smaller drop or the voltage must show it.
    is_exhausted = empty_since_s is not None and (
        (peak >= _MONOTONIC_POINTS and samples[-1].time_s - empty_since_s >= _EMPTY_CONFIRMATION_S)
        or 0 < max(volts) < peak_volts * (1 - _VOLTAGE_DROP_FRACTION)
    )
    is_new = trend.direction == "unknown"
    min_fall = _MONOTONIC_POINTS if is_new and not trend.has_risen else _NOISY_POINTS
    # The voltage of a discharging battery recovers a little whenever the load drops.
    can_recover = trend.has_fallen or samples[-1].plugged is False
    min_rise = _MONOTONIC_POINTS if is_new and not can_recover else _NOISY_POINTS
    direction, ramp = trend.direction, measure_ramp(samples)
    if direction != "falling" and (peak - upper >= min_fall or ramp < 0 or is_exhausted):
        direction, trough = "falling", upper
    elif direction != "rising" and (lower - trough >= min_rise or ramp > 0):
        direction, peak, peak_volts = "rising", lower, min(volts)
    return structs.replace(
        trend,
        direction=direction,
        percents=percents,
        peak_percent=peak,
        trough_percent=trough,
        peak_volts=peak_volts,
        empty_since_s=empty_since_s,
    )


class Evidence(Struct, frozen=True, kw_only=True):
    readings: OutlierFilter = OutlierFilter()
    trend: Trend = Trend()
    charger_trend: Trend | None = None
    """The trend since a charger was reported; None once the reports have stopped."""
    charger_time_s: float = -math.inf
    """When a charger was last reported."""

    @property
    def is_discharging(self) -> bool:
        """Whether the readings prove a discharge. A measured trend overrides the source's flag."""
        flags = [sample.plugged for sample in self.readings.samples[-MIN_SAMPLE_COUNT:]]
        if len(flags) < MIN_SAMPLE_COUNT:
            return False
        # A weak solar panel reports "charging" while the charge falls.
        if self.charger_trend:
            return self.charger_trend.direction == "falling"
        if self.trend.direction == "unknown":
            return all(flag is False for flag in flags)
        return self.trend.direction == "falling"

    @property
    def plugged(self) -> bool | None:
        """Whether external power supplies the load: the latest flag, or the trend without one."""
        flag = self.readings.samples[-1].plugged if self.readings.samples else None
        if flag is None:
            return {"rising": True, "falling": False}.get(self.trend.direction)
        return flag and not self.is_discharging


def add_sample(evidence: Evidence, sample: Sample, critical_percent: float) -> Evidence:
    """Return `evidence` after one distinct reading."""
    readings = filter_sample(evidence.readings, sample, critical_percent)
    trend, charger_trend = evidence.trend, evidence.charger_trend
    charger_time_s = sample.time_s if sample.plugged else evidence.charger_time_s
    # Debounced, so that a flag that toggles with the load does not restart the charger's trend.
    if sample.time_s - charger_time_s < _CHARGER_DEBOUNCE_S or any(
        recent.plugged for recent in readings.samples[-MIN_SAMPLE_COUNT:]
    ):
        # A full cell settles by a point or two on its charger, which is not a discharge.
        charger_trend = update_trend(charger_trend or Trend(has_risen=True), readings)
    elif charger_trend:
        charger_trend = None
        if trend.direction == "rising":
            trend = Trend()
    return Evidence(
        readings=readings,
        trend=update_trend(trend, readings),
        charger_trend=charger_trend,
        charger_time_s=charger_time_s,
    )
