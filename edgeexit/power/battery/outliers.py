"""Outlier rejection for a battery's distinct readings."""

from itertools import pairwise
from statistics import fmean, median_high
from typing import NamedTuple

from msgspec import Struct

NOISE_POINTS = 2.0
"""The peak-to-peak noise that a working gauge may show."""
JUMP_POINTS = 10.0
MIN_SAMPLE_COUNT = 3
_WINDOW_SIZE = 5
_JUMP_CONFIRMATION_S = 30.0
_MAX_POINTS_PER_S = 5 / 60
_RAMP_TOLERANCE_FRACTION = 0.4


class Sample(NamedTuple):
    """One distinct reading, at `time_s` on the estimator's clock."""

    time_s: float
    percent: float
    plugged: bool | None
    volts: float | None


class OutlierFilter(Struct, frozen=True, kw_only=True):
    samples: tuple[Sample, ...] = ()
    percent: float | None = None
    """The last confirmed charge."""
    is_updated: bool = False
    """Whether `percent` was confirmed by the latest sample, together with earlier ones."""
    pending_percent: float | None = None
    """The charge after a jump, until the jump has lasted long enough to be confirmed."""
    pending_since_s: float | None = None


def filter_sample(state: OutlierFilter, sample: Sample, critical_percent: float) -> OutlierFilter:
    """Return `state` after `sample`.

    A sample is confirmed at once if it is within noise of the charge, or continues a ramp. Any
    other change needs a majority of the window, and a jump must also last. So must a critical
    charge at startup, when some gauges report 0.
    """
    samples, percent = (*state.samples, sample)[-_WINDOW_SIZE:], state.percent
    is_within_noise = percent is not None and abs(sample.percent - percent) <= NOISE_POINTS
    if (is_within_noise and state.pending_percent is None) or measure_ramp(samples):
        return OutlierFilter(samples=samples, percent=sample.percent, is_updated=True)

    values = sorted(entry.percent for entry in samples)
    if len(values) < MIN_SAMPLE_COUNT:
        if percent is None and sample.percent <= critical_percent:
            return OutlierFilter(samples=samples, pending_percent=sample.percent)
        return OutlierFilter(samples=samples, percent=percent or sample.percent)

    if percent is None:
        majority = median_high(values)
        is_jump = majority <= critical_percent
    else:
        # The median of a full window. A shorter one also needs three samples to move the charge.
        majority = min(max(percent, values[-MIN_SAMPLE_COUNT]), values[MIN_SAMPLE_COUNT - 1])
        is_jump = abs(majority - percent) > JUMP_POINTS
    if is_jump:
        since_s = state.pending_since_s
        if since_s is None:
            since_s = next(s.time_s for s in samples if abs(s.percent - majority) <= JUMP_POINTS)
        if sample.time_s - since_s < _JUMP_CONFIRMATION_S:
            return OutlierFilter(
                samples=samples, percent=percent, pending_percent=majority, pending_since_s=since_s
            )
    return OutlierFilter(samples=samples, percent=majority, is_updated=majority != percent)


def measure_ramp(samples: tuple[Sample, ...]) -> float:
    """Return the change over the last four `samples` if it is steady and plausible, or else 0.

    A source that reports every few minutes moves by more than its noise at each reading, and the
    battery may be empty before a majority of the window confirms it.
    """
    samples = samples[-4:]
    if len(samples) < MIN_SAMPLE_COUNT:
        return 0.0
    change = samples[-1].percent - samples[0].percent
    max_change = _MAX_POINTS_PER_S * (samples[-1].time_s - samples[0].time_s)
    if not 2 * NOISE_POINTS < abs(change) <= max_change:
        return 0.0
    steps = [b.percent - a.percent for a, b in pairwise(samples)]
    # A step that ends at 0% is cut short.
    if samples[-1].percent == 0 and min(steps[:-1]) <= steps[-1]:
        steps.pop()
    mean_step = fmean(steps)
    tolerance = _RAMP_TOLERANCE_FRACTION * abs(mean_step) + NOISE_POINTS / 2
    is_steady = len(steps) > 1 and all(abs(step - mean_step) <= tolerance for step in steps)
    return change if is_steady else 0.0
