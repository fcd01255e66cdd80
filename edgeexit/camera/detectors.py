"""Detecting when a camera has settled after a start, and when it is frozen."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike

from edgeexit.camera.motion import RATIO_OFFSET, SATURATED_LEVEL
from edgeexit.data.pixels import FrameImage, extract_luma, scale_to_bgr

# The required stable period, in seconds and in frames: a sensor applies new settings several
# frames late. A saturated or black image is stable even while the exposure changes.
_STABLE_PERIOD, _CLIPPED_STABLE_PERIOD = (0.5, 7), (2.0, 14)
_BLACK_LEVEL = 16
_MAX_SATURATED_FRACTION = 0.25
_MIN_USABLE_FRACTION = 0.02
_MIN_EDGE_STRENGTH = 10  # A smaller second derivative is noise.
_GAIN_TOLERANCE, _SHARPNESS_TOLERANCE = 0.03, 0.15

# Re-encoding one image changes luma by up to 0.2 levels on average. Sensor noise of 1 level
# changes it by 0.6 between key frames.
_MAX_CODEC_MEAN_ERROR, _MAX_CODEC_PEAK_ERROR = 0.3, 24
_MIN_FROZEN_CONTRAST = 8  # A fully black or saturated image has no noise either.


class _FrameStatistics(NamedTuple):
    time: float
    cells: MatLike
    """BGR values, of shape (cells, 3)."""
    sharpness: float


class SettlingDetector:
    """Detects convergence of exposure, white balance and focus.

    Each frame is compared with the first frame of the current stable period.
    """

    def __init__(self) -> None:
        self._reference: _FrameStatistics | None = None
        self._stable_frame_count = 0

    def is_settled(self, image: FrameImage, time: float) -> bool:
        """Record the next frame, and return whether the image has been stable for long enough."""
        cells = scale_to_bgr(image, 32, 24).reshape(-1, 3)
        current = _FrameStatistics(time, cells, _measure_sharpness(image))
        if self._reference is None or _has_changed(self._reference, current):
            self._reference, self._stable_frame_count = current, 0
            return False
        self._stable_frame_count += 1
        saturated_count = np.count_nonzero(cells >= SATURATED_LEVEL)
        is_saturated = saturated_count > _MAX_SATURATED_FRACTION * cells.size
        is_clipped = is_saturated or cells.mean() < _BLACK_LEVEL
        min_seconds, min_frames = _CLIPPED_STABLE_PERIOD if is_clipped else _STABLE_PERIOD
        return time - self._reference.time >= min_seconds and self._stable_frame_count >= min_frames


def _measure_sharpness(image: FrameImage) -> float:
    """Return the mean edge strength along rows, plus 0.5 to stabilize ratios near 0."""
    luma = extract_luma(image, row_step=4)
    edges = cv2.convertScaleAbs(cv2.Sobel(luma, cv2.CV_16S, 2, 0, ksize=1))
    return 0.5 + cv2.mean(cv2.threshold(edges, _MIN_EDGE_STRENGTH, 0, cv2.THRESH_TOZERO)[1])[0]


def _has_changed(reference: _FrameStatistics, current: _FrameStatistics) -> bool:
    if abs(current.sharpness / reference.sharpness - 1) > _SHARPNESS_TOLERANCE:
        return True
    for old, new in zip(reference.cells.T, current.cells.T, strict=True):
        # Cells that stay saturated or black do not show the gain. The median ignores subjects.
        is_unsaturated = np.minimum(old, new) < SATURATED_LEVEL
        is_usable = is_unsaturated & (np.maximum(old, new) > _BLACK_LEVEL / 2)
        ratios = (new[is_usable] + RATIO_OFFSET) / (old[is_usable] + RATIO_OFFSET)
        if (
            ratios.size > _MIN_USABLE_FRACTION * new.size
            and abs(np.median(ratios) - 1) > _GAIN_TOLERANCE
        ):
            return True
    return False


class FreezeDetector:
    """Detects an image that has had no sensor noise for `frozen_seconds`. 0 disables it."""

    def __init__(self, frozen_seconds: float) -> None:
        self._frozen_seconds = frozen_seconds
        self._reference: MatLike | None = None
        self._unchanged_since = self._next_check_at = -math.inf

    def is_frozen(self, image: FrameImage, time: float, is_lossy: bool) -> bool:
        """Record the next frame, and return whether the camera is frozen.

        `is_lossy` tolerates a video codec's error. Otherwise the image must repeat exactly.
        """
        if not self._frozen_seconds or time < self._next_check_at:
            return False
        luma = extract_luma(image, row_step=4)
        if not self._matches_reference(luma, is_lossy):
            self._reference, self._unchanged_since = luma.copy(), time
        elif time - self._unchanged_since >= self._frozen_seconds:
            min_luma, max_luma = cv2.minMaxLoc(luma)[:2]
            if max_luma - min_luma > _MIN_FROZEN_CONTRAST:
                return True
        self._next_check_at = time + min(2.0, self._frozen_seconds / 4)
        return False

    def _matches_reference(self, luma: MatLike, is_lossy: bool) -> bool:
        reference = self._reference
        if reference is None or reference.shape != luma.shape:
            return False
        if cv2.norm(luma, reference, cv2.NORM_INF) > (_MAX_CODEC_PEAK_ERROR if is_lossy else 0):
            return False
        return cv2.norm(luma, reference, cv2.NORM_L1) <= _MAX_CODEC_MEAN_ERROR * luma.size
