"""Motion detection that tolerates changes of lighting: the cell grid, and the gate that uses it."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike

from edgeexit.camera.geometry import Box
from edgeexit.config.camera import WHOLE_FRAME, Area, MotionSettings
from edgeexit.data.pixels import FrameImage, YuvImage, scale_image, scale_to_bgr

RATIO_OFFSET = 4.0
"""Added to both terms of a brightness ratio, to stabilize it near black."""
SATURATED_LEVEL = 245

# Lighting is estimated on this many square patches. A 5x5 median over them follows the soft
# shadow of a cloud, and ignores a subject.
_PATCH_COUNT = 192
_MAX_BRIGHTNESS_GAIN = 2.5  # A larger change, such as a lamp or a covered lens, counts as motion.
_MAX_TINT_GAIN = 1.12  # The effect of white balance on one channel. More is a change of colour.
_MAX_CHANNEL_GAIN = _MAX_BRIGHTNESS_GAIN * _MAX_TINT_GAIN
_CLIPPING_GAIN = 1.25  # Above this mean gain, channels may have saturated.
_GAIN_UNIT = 90  # Gains are applied in uint8 fixed point, in which this value is 1.0.
_NOISE_FACTOR = 7.0  # Sensor noise almost never reaches this multiple of its mean magnitude.
_MAX_THRESHOLD_FACTOR = 3.0  # Caps the adaptation to noise, because a new scene resembles noise.
_GATE_CELL_COUNT = 64 * 48
_NEIGHBORHOOD_RADIUS = 4  # In cells: smooth lighting is uniform over this distance.


class LightingFit(NamedTuple):
    """The range of each cell's values that lighting changes and noise explain."""

    lower: MatLike
    upper: MatLike
    threshold: float
    """The effective threshold: the configured one, or a higher one in a noisy image."""
    patch_gain: MatLike
    """Per patch and channel, the ratio of the current lighting to the reference's."""
    relit_cells: MatLike
    """The reference cells under the current lighting."""

    def find_changes(self, cells: MatLike) -> MatLike:
        """Return a mask that is 255 where `cells` are outside the range."""
        return cv2.bitwise_not(cv2.inRange(cells, self.lower, self.upper))


class CellGrid:
    """Divides `region` of frames that are shaped as `image` into about `cell_count` squares."""

    def __init__(
        self, image: FrameImage, region: Area, masks: tuple[Area, ...], cell_count: int
    ) -> None:
        self.frame_shape = image.shape
        self.box = Box.from_area(region, image)
        self._is_whole_frame = region == WHOLE_FRAME
        # A whole number of cells per patch keeps OpenCV's averaging on its fast path.
        patch_columns, patch_rows = self._patch_grid_size = self._compute_grid_size(_PATCH_COUNT)
        self._patch_side = max(
            1, min(round(math.sqrt(cell_count / _PATCH_COUNT)), self.box.width // patch_columns)
        )
        self.columns, self.rows = patch_columns * self._patch_side, patch_rows * self._patch_side
        self.mask = np.zeros((self.rows, self.columns), np.uint8)
        """255 in each cell that overlaps one of `masks`."""
        for area in masks:
            self._slice_mask(Box.from_area(area, image))[:] = 255
        has_masks = cv2.hasNonZero(self.mask)
        self._unmasked = cv2.merge([cv2.bitwise_not(self.mask)] * 3) if has_masks else None

    def compute_cells(self, image: FrameImage, luma: MatLike | None = None) -> MatLike:
        """Return each cell's mean BGR colour, and 0 in masked cells.

        For a YUV image, `luma` may be the result of `compute_luma_cells`, which is then reused.
        """
        region = image if self._is_whole_frame else self.box.cut(image)
        if luma is not None and isinstance(region, YuvImage):
            cells = region.merge_chroma(luma)
        else:
            cells = scale_to_bgr(region, self.columns, self.rows)
        return cells if self._unmasked is None else cv2.bitwise_and(cells, self._unmasked, cells)

    def compute_luma_cells(self, image: YuvImage) -> MatLike:
        """Return each cell's mean luma, and 0 in masked cells."""
        region = image if self._is_whole_frame else self.box.cut(image)
        cells = scale_image(region.get_luma(), self.columns, self.rows)
        return cells if self._unmasked is None else cv2.subtract(cells, self.mask, cells)

    def to_pixels(self, cell_box: Box) -> Box:
        """Return `cell_box` in the pixel coordinates of the whole frame."""
        cell_width, cell_height = self.box.width / self.columns, self.box.height / self.rows
        left, top = int(cell_box.left * cell_width), int(cell_box.top * cell_height)
        width = round(cell_box.right * cell_width) - left
        height = round(cell_box.bottom * cell_height) - top
        return Box(self.box.left + left, self.box.top + top, max(width, 1), max(height, 1))

    def to_patches(self, cell_box: Box) -> Box:
        """Return the box of the patches that `cell_box` overlaps."""
        side = self._patch_side
        left, top = cell_box.left // side, cell_box.top // side
        return Box(left, top, -(-cell_box.right // side) - left, -(-cell_box.bottom // side) - top)

    def fit_lighting(
        self, cells: MatLike, reference: MatLike, threshold: float, ignore_mask: MatLike
    ) -> LightingFit:
        """Fit the lighting change and the noise from `reference` to `cells`."""
        gain = self._fit_gain(cells, reference, ignore_mask)
        fixed_point_gain = self.expand_patches(cv2.convertScaleAbs(gain, alpha=_GAIN_UNIT))
        relit = cv2.multiply(reference, fixed_point_gain, scale=1 / _GAIN_UNIT)

        noise = max(cv2.mean(cv2.absdiff(cells, relit), cv2.bitwise_not(ignore_mask)))
        if noise < threshold:  # A larger difference is a new scene.
            max_threshold = _MAX_THRESHOLD_FACTOR * threshold
            threshold = min(max(threshold, _NOISE_FACTOR * noise), max_threshold)

        # Lighting multiplies a value, glare adds to it, and a saturated value does not change.
        # Any value between those three counts as lighting.
        offset = (gain - 1) * self.average_patches(reference)
        increase, decrease = (
            self.expand_patches(cv2.convertScaleAbs(part))
            for part in (np.maximum(offset, 0), np.minimum(offset, 0))
        )
        margin = np.full_like(reference, min(255, int(threshold)))
        lower = cv2.subtract(cv2.min(relit, cv2.subtract(reference, decrease)), margin)
        upper = cv2.add(cv2.max(relit, cv2.add(reference, increase)), margin)
        if cv2.mean(gain)[1] > _CLIPPING_GAIN:
            # Where one channel clips, subsampled chroma spreads the error to the other two.
            upper[cv2.inRange(relit, (0, 0, 0), (SATURATED_LEVEL,) * 3) == 0] = 255
        return LightingFit(lower, upper, threshold, gain, relit)

    def average_patches(self, cells: MatLike) -> MatLike:
        """Return the mean of `cells` in each patch."""
        if self._patch_side % 2 == 0:  # Halving is vectorized, and the general case is not.
            cells = cv2.resize(cells, (self.columns // 2, self.rows // 2))
        return cv2.resize(cells, self._patch_grid_size, interpolation=cv2.INTER_AREA)

    def expand_patches(self, patches: MatLike) -> MatLike:
        """Interpolate one value per patch to one per cell."""
        return cv2.resize(patches, (self.columns, self.rows))

    def _fit_gain(self, cells: MatLike, reference: MatLike, ignore_mask: MatLike) -> MatLike:
        """Return the smooth lighting change, as a factor per patch and channel."""
        peaks = cv2.max(cells, reference)
        usable = cv2.threshold(peaks, SATURATED_LEVEL, 255, cv2.THRESH_BINARY_INV)[1]
        if cv2.hasNonZero(ignore_mask):
            usable = cv2.subtract(usable, cv2.merge([ignore_mask] * 3))
        new, old = (
            self.average_patches(cv2.min(values, usable)).astype(np.float32)
            for values in (cells, reference)
        )
        # A patch with few usable cells tends to the global gain.
        new_mean, old_mean = sum(cv2.mean(new)) / 3, sum(cv2.mean(old)) / 3
        global_gain = (new_mean + RATIO_OFFSET) / (old_mean + RATIO_OFFSET)
        gain = cv2.medianBlur((new + RATIO_OFFSET * global_gain) / (old + RATIO_OFFSET), 5)
        # On arrays this small, the Python overhead of numpy's mean() and clip() dominates.
        brightness_gain = np.minimum(
            np.maximum(gain[..., 1:2], 1 / _MAX_BRIGHTNESS_GAIN), _MAX_BRIGHTNESS_GAIN
        )
        min_gain, max_gain = brightness_gain / _MAX_TINT_GAIN, brightness_gain * _MAX_TINT_GAIN
        return np.asarray(np.minimum(np.maximum(gain, min_gain), max_gain))

    def _compute_grid_size(self, square_count: int) -> tuple[int, int]:
        """Return the columns and rows that divide the region into about `square_count` squares."""
        side = max(1.0, math.sqrt(self.box.width * self.box.height / square_count))
        return max(1, round(self.box.width / side)), max(1, round(self.box.height / side))

    def _slice_mask(self, pixel_box: Box) -> MatLike:
        """Return a view of the cells of `mask` that `pixel_box` overlaps."""

        def scale_range(start: int, end: int, scale: float) -> slice:
            return slice(max(0, math.floor(start * scale)), max(0, math.ceil(end * scale)))

        left, top, width, height = self.box
        return self.mask[
            scale_range(pixel_box.top - top, pixel_box.bottom - top, self.rows / height),
            scale_range(pixel_box.left - left, pixel_box.right - left, self.columns / width),
        ]


class _GridFrame:
    """A frame downscaled to a `CellGrid`. The chroma of a YUV frame is read on demand."""

    __slots__ = ("_grid", "_image", "_is_downscaled", "luma")

    def __init__(self, grid: CellGrid, image: FrameImage) -> None:
        self._grid, self._image, self._is_downscaled = grid, image, False
        self.luma = grid.compute_luma_cells(image) if isinstance(image, YuvImage) else None
        if self.luma is None:
            self.get_cells()  # The caller may overwrite its array.

    def get_cells(self) -> MatLike:
        if not self._is_downscaled:
            self._image = self._grid.compute_cells(self._image, self.luma)
            self._is_downscaled = True
        return self._image  # type: ignore[return-value]


class MotionGate:
    """Decides whether `region` of each frame of one source needs a new prediction.

    A frame is compared with a recent one, whose similar lighting exposes low-contrast subjects,
    and with the last one that passed the gate, against which a slow change accumulates.
    """

    def __init__(self, settings: MotionSettings, region: Area = WHOLE_FRAME) -> None:
        self.has_motion = False
        """Whether the last checked frame had motion. A periodic refresh does not count."""
        self._settings = settings
        self._region = region
        self._grid: CellGrid | None = None
        self._last_passed: _GridFrame | None = None
        self._recent: _GridFrame | None = None
        self._last_passed_at = 0.0
        self._effective_threshold = settings.threshold

    def check(self, picture: FrameImage, time: float) -> bool:
        """Return whether the region of `picture`, a whole frame at `time`, must be classified.

        With `gate = false` the result is always True, and `has_motion` is still updated.
        """
        settings, grid = self._settings, self._grid
        if grid is None or grid.frame_shape != picture.shape:
            grid = self._grid = CellGrid(picture, self._region, settings.masks, _GATE_CELL_COUNT)
            self.reset()
        frame = _GridFrame(grid, picture)
        self.has_motion = self._detect_motion(grid, frame)
        if self.has_motion or not 0 <= time - self._last_passed_at < settings.refresh_seconds:
            self._last_passed = self._recent = frame
            self._last_passed_at, self._effective_threshold = time, settings.threshold
            return True
        return not settings.gate

    def reset(self) -> None:
        """Make the next frame pass, for example after a change of model or mode."""
        self._last_passed = None

    def _detect_motion(self, grid: CellGrid, frame: _GridFrame) -> bool:
        last_passed, recent, threshold = self._last_passed, self._recent, self._settings.threshold
        if last_passed is None or recent is None:
            return True
        # One of the first three tests decides most frames, which avoids the costly lighting fit.
        margin = _MAX_THRESHOLD_FACTOR * threshold
        if self.has_motion and frame.luma is not None and recent.luma is not None:
            decreases = cv2.subtract(recent.luma, frame.luma)
            index = int(decreases.argmax())
            if decreases.item(index) > margin and _has_rank_change(
                frame.luma, recent.luma, index, margin
            ):
                return True
        cells, recent_cells = frame.get_cells(), recent.get_cells()
        differences = cv2.absdiff(cells, recent_cells)
        index = int(differences.argmax())
        if differences.item(index) <= self._effective_threshold:
            return False
        index, channel = divmod(index, 3)
        if _has_rank_change(cells[..., channel], recent_cells[..., channel], index, margin):
            return True
        recent_fit = grid.fit_lighting(cells, recent_cells, threshold, grid.mask)
        has_changed = cv2.hasNonZero(recent_fit.find_changes(cells))
        if not has_changed and recent is not last_passed:
            long_term_fit = grid.fit_lighting(cells, last_passed.get_cells(), threshold, grid.mask)
            has_changed = cv2.hasNonZero(long_term_fit.find_changes(cells))
        self._recent, self._effective_threshold = frame, recent_fit.threshold
        return has_changed


def _has_rank_change(plane: MatLike, reference: MatLike, index: int, margin: float) -> bool:
    """Return whether the cell at the flat `index` crossed a neighbour's value by over `margin`.

    Lighting and saturation preserve the ranking of nearby values, and scale their difference by
    at most `_MAX_CHANNEL_GAIN`. So True implies motion, and False is inconclusive.
    """
    row, column = divmod(index, plane.shape[1])
    window = (
        slice(max(0, row - _NEIGHBORHOOD_RADIUS), row + _NEIGHBORHOOD_RADIUS + 1, 2),
        slice(max(0, column - _NEIGHBORHOOD_RADIUS), column + _NEIGHBORHOOD_RADIUS + 1, 2),
    )
    new, old = plane.item(index), reference.item(index)
    sign, max_increase = (1, margin / _MAX_THRESHOLD_FACTOR) if new > old else (-1, 256)
    neighbors = zip(plane[window].tobytes(), reference[window].tobytes(), strict=True)
    for new_neighbor, old_neighbor in neighbors:
        excess = sign * (new - new_neighbor) - margin
        # A neighbour that also brightened is excluded: partial saturation may limit its mean.
        if (
            excess > 0
            and excess > _MAX_CHANNEL_GAIN * sign * (old - old_neighbor)
            and new_neighbor < old_neighbor + max_increase
        ):
            return True
    return False
