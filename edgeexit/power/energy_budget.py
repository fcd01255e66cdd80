"""Selection of the power-saving level at which the charge lasts for `run_for`."""

import math
from collections.abc import Sequence

from msgspec import Struct

from edgeexit.config.power import RateLimit
from edgeexit.power import levels
from edgeexit.power.levels import ECO_LEVEL, MIN_RATE_LEVEL
from edgeexit.power.meter import BoardPowerModel
from edgeexit.power.readings import SensorReadings, Workload
from edgeexit.power.throughput import OperatingPoint

RESERVE_POINTS = 1.5
"""The planned margin above the critical charge, for a gauge that reports whole percentages."""
_SHORT_DECAY_S, _LONG_DECAY_S = 600.0, 86_400.0
_FALLBACK_MARGIN = 1.25


class Usage(Struct, frozen=True, kw_only=True):
    """Exponentially decayed sums over about ten minutes, which predict each level's power draw."""

    seconds: float = 0.0
    joules: float = 0.0
    frame_count: float = 0.0
    inference_count: float = 0.0
    """Inference time divided by the operating point's: raised by load, lowered by the gate."""
    overhead_s: float = 0.0
    """CPU time in the loop, outside inference."""
    camera_on_s: float = 0.0
    background_s: float = 0.0
    """The service's CPU time outside the loop, which is mostly the camera's."""
    other_s: float = 0.0
    """The CPU time of other processes."""
    long_seconds: float = 0.0
    long_other_s: float = 0.0
    """The `long_` sums cover about a day, because other processes run in bursts."""

    @property
    def watts(self) -> float | None:
        return self.joules / self.seconds if self.seconds else None


def update_usage(
    usage: Usage,
    board: BoardPowerModel,
    point: OperatingPoint,
    watts: float,
    readings: SensorReadings,
    workload: Workload,
) -> Usage:
    """Return `usage` after `workload`, which ran at `point` and drew `watts`."""
    seconds = workload.seconds
    process_s = (
        workload.busy_s if readings.process_cores is None else readings.process_cores * seconds
    )
    loop_s = min(workload.busy_s, process_s)
    inference_s = min(workload.inference_s, loop_s)
    other_s = board.get_other_cores(readings) * seconds
    decay, long_decay = math.exp(-seconds / _SHORT_DECAY_S), math.exp(-seconds / _LONG_DECAY_S)
    return Usage(
        seconds=decay * usage.seconds + seconds,
        joules=decay * usage.joules + watts * seconds,
        frame_count=decay * usage.frame_count + workload.frame_count,
        inference_count=decay * usage.inference_count + 1000 * inference_s / point.ms,
        overhead_s=decay * usage.overhead_s + loop_s - inference_s,
        camera_on_s=decay * usage.camera_on_s + workload.camera_on_s,
        background_s=decay * usage.background_s + process_s - loop_s,
        other_s=decay * usage.other_s + other_s,
        long_seconds=long_decay * usage.long_seconds + seconds,
        long_other_s=long_decay * usage.long_other_s + other_s,
    )


def estimate_watts_by_level(
    usage: Usage,
    board: BoardPowerModel,
    rate_limits: Sequence[RateLimit],
    operating_points: Sequence[OperatingPoint],
    max_threads: int,
) -> list[float]:
    """Return the modelled power draw at each level. `rate_limits` is indexed by level."""
    # A prior of one classified frame gives an estimate before the first real frame.
    frame_count = usage.frame_count + 1
    inferences_per_frame = (usage.inference_count + 1) / frame_count
    overhead_s = usage.overhead_s / frame_count
    camera_cores = usage.background_s / (usage.camera_on_s + 10)
    other_cores = max(
        usage.other_s / (usage.seconds + 10), usage.long_other_s / (usage.long_seconds + 10)
    )
    watts_by_level = []
    for level, rate_limit in enumerate(rate_limits):
        point = operating_points[levels.get_operating_point_index(level, len(operating_points))]
        frame_s = overhead_s + inferences_per_frame * point.ms / 1000
        loop_cores = min((rate_limit.max_fps or levels.CAMERA_FPS) * frame_s, max_threads)
        duty = levels.get_camera_duty(rate_limit)
        busy_cores = other_cores + loop_cores + duty * camera_cores
        watts_by_level.append(board.estimate_watts(busy_cores, duty))
    return watts_by_level


def select_level(
    modelled_watts: Sequence[float],
    correction: float,
    rate_limits: Sequence[RateLimit],
    max_watts: float,
    current_level: int,
) -> int:
    """Return the lowest level that draws at most `max_watts`, with hysteresis at `current_level`.

    `correction` is the ratio of the real power draw to `modelled_watts`.
    """
    watts = [draw * correction for draw in modelled_watts]
    # Accuracy is not reduced to save the last 0.5% of the power.
    max_watts = max(max_watts, 1.005 * min(watts))
    # Charge that is saved early cannot be used later, since no level draws much more than `eco`.
    # So the camera stays on while the margin is wide enough to cover a loss of solar input.
    if max_watts >= _FALLBACK_MARGIN * min(modelled_watts) * max(correction, 1):
        max_watts = max(max_watts, watts[ECO_LEVEL])
    # Levels slower than `eco` with the camera on miss many events and save almost no power.
    # Alternating between `eco` and a level with the camera off is more efficient.
    candidates = [
        level
        for level, rate_limit in enumerate(rate_limits)
        if watts[level] <= max_watts
        and (level <= ECO_LEVEL or level >= MIN_RATE_LEVEL or rate_limit.camera_off)
    ] or [MIN_RATE_LEVEL]
    # A move to a level faster than both `eco` and the current one needs a margin of 1%.
    stable_levels = (
        level
        for level in candidates
        if level >= min(current_level, ECO_LEVEL) or watts[level] <= 0.99 * max_watts
    )
    return next(stable_levels, candidates[0])
