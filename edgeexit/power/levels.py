"""Power-saving levels, from 0 (`balanced`) to `MAX_LEVEL` (`survival`).

The frame rate and the camera's duty cycle dominate a board's power draw; inference adds little.
So the rate limit falls first, through `eco`'s to `survival`'s, and only the last levels reduce
accuracy.
"""

from collections.abc import Mapping

from msgspec import structs

from edgeexit.config.power import RateLimit

ECO_LEVEL = 8
MIN_RATE_LEVEL = 20
"""The first level with `survival`'s rate limit. Higher levels select cheaper operating points."""
MAX_LEVEL = 24
CAMERA_FPS = 15.0
"""The assumed rate of the camera, for a rate limit without `max_fps`."""
CAMERA_START_S = 1.5
"""The estimated time from switching a camera on to a well-exposed frame."""


def interpolate_rate_limits(
    rate_limits: Mapping[str, RateLimit], target_fps: float | None, camera_off_s: float
) -> list[RateLimit]:
    """Return the rate limit of each level, from those of the fixed modes. The rates never rise."""
    balanced, eco, survival = (rate_limits[mode] for mode in ("balanced", "eco", "survival"))
    if target_fps:
        balanced = structs.replace(balanced, max_fps=target_fps)
    balanced_rates = _get_rates(balanced)
    eco_rates = tuple(map(min, _get_rates(eco), balanced_rates))
    survival_rates = tuple(map(min, _get_rates(survival), eco_rates))

    limits_by_level = [balanced]
    for level in range(1, MAX_LEVEL + 1):
        if level <= ECO_LEVEL:
            start, end, fraction = balanced_rates, eco_rates, level / ECO_LEVEL
        else:
            start, end = eco_rates, survival_rates
            fraction = min((level - ECO_LEVEL) / (MIN_RATE_LEVEL - ECO_LEVEL), 1)
        max_fps, idle_fps = (
            float(f"{a * (b / a) ** fraction:.3g}") for a, b in zip(start, end, strict=True)
        )
        base = balanced if level < ECO_LEVEL else eco if level < MIN_RATE_LEVEL else survival
        has_long_gaps = max_fps * camera_off_s < 1
        limits_by_level.append(
            RateLimit(
                max_fps=max_fps,
                idle_fps=idle_fps if idle_fps < max_fps and not has_long_gaps else None,
                gate=base.gate,
                camera_off=has_long_gaps or base.camera_off,
            )
        )
    return limits_by_level


def get_operating_point_index(level: int, point_count: int) -> int:
    """Return which of `point_count` operating points `level` selects."""
    fraction = max(level - MIN_RATE_LEVEL, 0) / (MAX_LEVEL - MIN_RATE_LEVEL)
    return round(fraction * (point_count - 1))


def get_camera_duty(rate_limit: RateLimit) -> float:
    """Return the fraction of the time that the camera is on under `rate_limit`."""
    if not rate_limit.camera_off:
        return 1.0
    return min((rate_limit.max_fps or CAMERA_FPS) * CAMERA_START_S, 1)


def _get_rates(rate_limit: RateLimit) -> tuple[float, ...]:
    """Return the effective maximum and idle frame rates."""
    max_fps = rate_limit.max_fps or CAMERA_FPS
    return max_fps, min(rate_limit.idle_fps or max_fps, max_fps)
