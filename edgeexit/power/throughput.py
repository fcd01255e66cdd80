"""Selection of the most accurate operating point that sustains a frame rate."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, structs

from edgeexit.power.readings import SensorReadings, Workload

_MIN_WINDOW_S, _MIN_WINDOW_FRAMES = 2.0, 8
# Fractions of the target rate. The gap between them is the hysteresis.
_MISS_FRACTION, _PASS_FRACTION = 0.93, 0.97
_MIN_SPEEDUP = 1.1  # Accuracy is not reduced for a smaller gain in frame rate.
_MIN_BACKOFF_S, _MAX_BACKOFF_S = 10.0, 80.0


class OperatingPoint(NamedTuple):
    """A plan's expected accuracy and latency. Lists run from the most accurate to the cheapest."""

    accuracy: float
    ms: float


class ThroughputState(Struct, frozen=True, kw_only=True):
    """Every index is that of an operating point."""

    index: int = 0
    window: Workload = Workload(seconds=0)
    has_missed: bool = False
    """Whether the last window missed the target rate."""
    fallback_index: int | None = None
    """The point that sustained the rate, while a more accurate one is being probed."""
    blocked_index: int = -1
    """A point whose probe failed. It is retried after `blocked_s`, or under less load."""
    blocked_s: float = 0.0
    blocked_load: float = 0.0
    backoff_s: float = _MIN_BACKOFF_S


def update_throughput(
    state: ThroughputState,
    points: Sequence[OperatingPoint],
    active_index: int,
    min_fps: float,
    readings: SensorReadings,
    workload: Workload,
) -> ThroughputState:
    """Add `workload`, which ran at `active_index`, to the window; select a point if it is full."""
    target_fps = min(min_fps, workload.target_fps)
    if not workload.is_governed or not target_fps:
        return ThroughputState(index=state.index if workload.is_governed else 0)
    window = Workload(
        seconds=state.window.seconds + workload.seconds,
        frame_count=state.window.frame_count + workload.frame_count,
        inference_s=state.window.inference_s + workload.inference_s,
        busy_s=state.window.busy_s + max(workload.busy_s, workload.inference_s),
        target_fps=min(state.window.target_fps, target_fps),
    )
    expected_count = window.target_fps * window.seconds
    is_full = window.seconds >= _MIN_WINDOW_S and expected_count >= _MIN_WINDOW_FRAMES
    if not is_full or not window.frame_count:
        return structs.replace(state, window=window)

    load = (readings.other_cores or 0) / readings.cores
    blocked_s = state.blocked_s - window.seconds
    state = structs.replace(state, window=Workload(seconds=0), blocked_s=blocked_s)
    if load < state.blocked_load - 0.15:
        state = ThroughputState(index=state.index)
    # Latency varies with the images, so an unconfirmed point must pass the stricter threshold.
    is_unconfirmed = state.has_missed or state.fallback_index is not None
    min_fraction = _PASS_FRACTION if is_unconfirmed else _MISS_FRACTION
    # A window may end just before a frame, so one frame is added.
    if window.frame_count + 1 < min_fraction * expected_count:
        # The waiting time did not shrink although the rate was missed, so it is a per-frame cost.
        best_index = _find_best_index(points, active_index, window, window.seconds)
        if best_index > active_index:
            return _handle_missed_window(state, best_index, load)
    else:
        best_index = _find_best_index(points, active_index, window, window.busy_s)
    if state.index <= state.blocked_index:
        state = ThroughputState(index=state.index)  # The blocked point now sustains the rate.
    best_index = max(best_index, state.blocked_index + (state.blocked_s > 0))
    if best_index >= state.index:
        return structs.replace(state, has_missed=False, fallback_index=None)
    # On a shared core, move only halfway: the scheduler penalizes a thread that sleeps less.
    index = best_index if load < 0.25 else (best_index + state.index) // 2
    return structs.replace(state, index=index, has_missed=False, fallback_index=state.index)


def _handle_missed_window(state: ThroughputState, best_index: int, load: float) -> ThroughputState:
    if state.fallback_index is not None:
        return ThroughputState(
            index=state.fallback_index,
            blocked_index=state.index,
            blocked_s=state.backoff_s,
            blocked_load=load,
            backoff_s=min(2 * state.backoff_s, _MAX_BACKOFF_S),
        )
    # A single slow window may be transient, so only the second one changes the point.
    index = best_index if state.has_missed else state.index
    return structs.replace(state, index=index, has_missed=not state.has_missed)


def _find_best_index(
    points: Sequence[OperatingPoint], active_index: int, window: Workload, spent_s: float
) -> int:
    """Return the first point at which `window`, which took `spent_s`, would have met its rate."""
    active_ms = points[active_index].ms
    seconds_per_ms = window.inference_s / active_ms
    predicted_s = [spent_s + seconds_per_ms * (point.ms - active_ms) for point in points]
    max_s, fastest_s = window.frame_count / (_PASS_FRACTION * window.target_fps), min(predicted_s)
    if fastest_s > max_s:
        max_s = 1.01 * fastest_s if predicted_s[0] > _MIN_SPEEDUP * fastest_s else predicted_s[0]
    return next(index for index, seconds in enumerate(predicted_s) if seconds <= max_s)
