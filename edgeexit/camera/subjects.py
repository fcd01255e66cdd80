"""Finding subjects by background subtraction."""

import math

import cv2
import numpy as np
from cv2.typing import MatLike

from edgeexit.camera.geometry import Box
from edgeexit.camera.motion import CellGrid, LightingFit
from edgeexit.config.camera import WHOLE_FRAME, Area, MotionSettings
from edgeexit.data.pixels import FrameImage

_CELL_COUNT = 192 * 108
_BACKGROUND_TIME_CONSTANT_SECONDS = 8.0
# Lighting is refitted, and the background updated, at this interval, and whenever most patches
# of a 5x5 block have changed by more than this fraction of the threshold.
_REFIT_SECONDS, _REFIT_THRESHOLD_FRACTION = 2.0, 0.5
# A box over this fraction of the frame may mean that the camera has moved, so it is absorbed
# into the background after this time.
_LARGE_BOX_FRACTION, _LARGE_BOX_ABSORB_SECONDS = 0.7, 10.0
_SEED_THRESHOLD_FACTOR = 2.0  # Smaller changes can extend a subject, but not create one.
_GHOST_THRESHOLD = -0.2  # Subjects score from about 0.4 up, and ghosts from -0.4 down.
_MAX_JITTER_CELLS = 2  # A box keeps its previous position while its edges move no further.
_NEIGHBOR_KERNEL = np.ones((3, 3), np.uint8)
_CLOSING_KERNEL = np.ones((7, 7), np.uint8)  # Blobs this close together are one subject.
_CHANNEL_SUM_MATRIX = np.array([[1, 1, 1, 8]], np.float32)  # The offset of 8 is the noise floor.


class SubjectFinder:
    """Finds the subjects in `region` of each frame of one source.

    The first frame is the background. It is updated around subjects but not under them, so a
    stationary subject is reported until `absorb_seconds` have passed.
    """

    def __init__(self, settings: MotionSettings, region: Area = WHOLE_FRAME) -> None:
        self._settings = settings
        self._region = region
        self._background: _BackgroundModel | None = None

    def find(self, picture: FrameImage, time: float) -> list[Box]:
        """Return the subjects' boxes in `picture`, a whole frame at `time`, largest first.

        Frames may arrive at any rate, for example only those that pass a `MotionGate`.
        `box.cut(picture)` is the crop to classify.
        """
        if self._background is None or self._background.grid.frame_shape != picture.shape:
            grid = CellGrid(picture, self._region, self._settings.masks, _CELL_COUNT)
            cells = grid.compute_cells(picture)
            self._background = _BackgroundModel(self._settings, grid, cells, time)
        grid = self._background.grid
        boxes = self._background.process_frame(grid.compute_cells(picture), time)
        boxes.sort(key=lambda box: box.width * box.height, reverse=True)
        return [grid.to_pixels(box) for box in boxes[: self._settings.max_crops]]


class _BackgroundModel:
    """A running average of the background, and the current subjects. Coordinates are cells."""

    def __init__(
        self, settings: MotionSettings, grid: CellGrid, cells: MatLike, time: float
    ) -> None:
        self.grid = grid
        self._settings = settings
        self._background = cells.astype(np.float32)
        self._updated_at = time
        self._fit: LightingFit | None = None
        self._patches_at_fit = grid.average_patches(cells)
        self._ignore_mask = grid.mask
        """255 in masked cells and under subjects."""
        self._stationary_since: dict[Box, float] = {}
        min_side = settings.min_size * max(grid.frame_shape[:2]) * grid.columns / grid.box.width
        # Halved, because a subject does not fill its bounding box.
        self._min_cell_count = max(4.0, min_side * min_side / 2)

    def process_frame(self, cells: MatLike, time: float) -> list[Box]:
        """Return the subjects in the frame `cells`, and update the background."""
        grid, patches = self.grid, self.grid.average_patches(cells)
        # The lighting fit costs more than all other steps, so it is reused over many frames.
        fit = self._fit
        if must_refit := fit is None or self._is_fit_stale(patches, time):
            reference, threshold = cv2.convertScaleAbs(self._background), self._settings.threshold
            fit = grid.fit_lighting(cells, reference, threshold, self._ignore_mask)
            self._fit, self._patches_at_fit = fit, patches
        assert fit
        # The median removes isolated cells, and the thin lines caused by camera shake.
        foreground = cv2.medianBlur(fit.find_changes(cells), 3)
        candidates = []
        if cv2.hasNonZero(foreground):
            foreground = cv2.morphologyEx(foreground, cv2.MORPH_CLOSE, _CLOSING_KERNEL)
            candidates = self._find_boxes(foreground)

        ignore_mask = grid.mask.copy()
        stationary_since, absorbed = {}, []
        seed_threshold = _SEED_THRESHOLD_FACTOR * fit.threshold
        for candidate in candidates:
            padded = _pad_box(candidate, _MAX_JITTER_CELLS)
            crop, background = padded.cut(cells), padded.cut(fit.relit_cells)
            if not _has_new_content(crop, background, seed_threshold, self._min_cell_count / 2):
                continue
            box = self._stabilize_box(candidate)
            since = self._stationary_since.get(box, time)
            if self._should_absorb(box, time - since) or _is_ghost(
                padded.cut(foreground), crop, background
            ):
                absorbed.append(padded)
            else:
                padded.cut(ignore_mask)[:] = 255
                stationary_since[box] = since
        self._ignore_mask, self._stationary_since = ignore_mask, stationary_since
        if must_refit or absorbed:
            self._update_background(cells, fit.patch_gain, absorbed, time)
        return list(stationary_since)

    def _is_fit_stale(self, patches: MatLike, time: float) -> bool:
        if not 0 <= time - self._updated_at < _REFIT_SECONDS:
            return True
        differences = cv2.absdiff(patches, self._patches_at_fit)
        max_difference = _REFIT_THRESHOLD_FRACTION * self._settings.threshold
        change_mask = cv2.threshold(differences, max_difference, 255, cv2.THRESH_BINARY)[1]
        for box in self._stationary_since:
            self.grid.to_patches(_pad_box(box, _MAX_JITTER_CELLS)).cut(change_mask)[:] = 0
        return cv2.norm(cv2.blur(change_mask, (5, 5)), cv2.NORM_INF) > 255 / 2

    def _update_background(
        self, cells: MatLike, patch_gain: MatLike, absorbed: list[Box], time: float
    ) -> None:
        """Blend `cells` into the background, and overwrite it in the `absorbed` boxes."""
        rate = 1 - math.exp(-max(0.0, time - self._updated_at) / _BACKGROUND_TIME_CONSTANT_SECONDS)
        background, self._updated_at = self._background, time
        if absorbed or self._stationary_since:
            gain = self.grid.expand_patches(patch_gain)
            for box in absorbed:
                box.cut(background)[:] = box.cut(cells) / box.cut(gain)
                self._fit = None
            # Under a subject, only the lighting of the background is updated.
            subjects = _merge_boxes([*absorbed, *self._stationary_since])
            box = _pad_box(subjects, 2 * _MAX_JITTER_CELLS)
            relit = box.cut(background) * box.cut(gain)
            cv2.accumulateWeighted(relit, box.cut(background), rate, box.cut(self._ignore_mask))
        cv2.accumulateWeighted(cells, background, rate, cv2.bitwise_not(self._ignore_mask))

    def _find_boxes(self, foreground: MatLike) -> list[Box]:
        """Return the bounding boxes of the blobs, with overlapping ones merged and no tiny ones."""
        contours, _ = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        boxes: list[Box] = []
        for contour in contours:
            box = Box(*cv2.boundingRect(contour))
            while overlapping := [other for other in boxes if box.overlaps(other)]:
                boxes = [other for other in boxes if other not in overlapping]
                box = _merge_boxes([box, *overlapping])
            boxes.append(box)
        return [
            box for box in boxes if cv2.countNonZero(box.cut(foreground)) >= self._min_cell_count
        ]

    def _stabilize_box(self, box: Box) -> Box:
        """Return the previous frame's box if `box` almost equals it, so crops do not jitter."""
        for previous in self._stationary_since:
            shifts = (
                previous.left - box.left,
                previous.top - box.top,
                previous.right - box.right,
                previous.bottom - box.bottom,
            )
            if max(map(abs, shifts)) <= _MAX_JITTER_CELLS:
                return previous
        return box

    def _should_absorb(self, box: Box, stationary_seconds: float) -> bool:
        absorb_seconds = self._settings.absorb_seconds or math.inf
        # A subject may fill a small region, so its area is compared with the whole frame's.
        pixel_box, frame_area = self.grid.to_pixels(box), math.prod(self.grid.frame_shape[:2])
        if pixel_box.width * pixel_box.height > _LARGE_BOX_FRACTION * frame_area:
            absorb_seconds = min(absorb_seconds, _LARGE_BOX_ABSORB_SECONDS)
        return stationary_seconds >= absorb_seconds


def _has_new_content(
    crop: MatLike, background: MatLike, threshold: float, min_cell_count: float
) -> bool:
    """Return whether `min_cell_count` cells of one image have no match in the other.

    A match is within `threshold` of the range of a 3x3 neighbourhood, so an edge that camera
    shake has shifted by one cell does not count as new.
    """
    match_mask = None
    for cells, other in ((crop, background), (background, crop)):
        nearest = cv2.max(
            cv2.min(cells, cv2.dilate(other, _NEIGHBOR_KERNEL)), cv2.erode(other, _NEIGHBOR_KERNEL)
        )
        matches = cv2.inRange(cv2.absdiff(cells, nearest), (0, 0, 0), (int(threshold),) * 3)
        match_mask = matches if match_mask is None else cv2.min(match_mask, matches)
        if match_mask.size - cv2.countNonZero(match_mask) >= min_cell_count:
            return True
    return False


def _is_ghost(foreground: MatLike, crop: MatLike, background: MatLike) -> bool:
    """Return whether `foreground` is a ghost: the area left by an object in the background model.

    A subject contrasts with its surroundings in `crop`, and a ghost does so in `background`.
    The score is the sum of the differences in contour sharpness and in colour contrast.
    """
    contours, _ = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    mask = cv2.drawContours(np.zeros(foreground.shape, np.uint8), contours, -1, (255,), cv2.FILLED)
    if cv2.countNonZero(mask) == mask.size:
        return False
    score = _compare_sharpness(crop, background, mask)
    if score - 1 >= _GHOST_THRESHOLD:  # The contrast term is in [-1, 1].
        return False
    score = score + _measure_contrast(crop, mask) - _measure_contrast(background, mask)
    return score < _GHOST_THRESHOLD


def _compare_sharpness(crop: MatLike, background: MatLike, mask: MatLike) -> float:
    """Return the mean log gradient across the contour of `mask`: `crop`'s minus `background`'s."""
    width, flat_mask = mask.shape[1], mask.ravel()
    is_edge = flat_mask[:-1] != flat_mask[1:]
    is_edge[width - 1 :: width] = False
    x_edges, y_edges = is_edge.nonzero()[0], (flat_mask[:-width] != flat_mask[width:]).nonzero()[0]
    stacked = np.concatenate((crop, background)).reshape(2, -1, 3)
    gradients = cv2.absdiff(
        stacked.take(np.concatenate((x_edges, y_edges)), axis=1),
        stacked.take(np.concatenate((x_edges + 1, y_edges + width)), axis=1),
    )
    # The logarithm keeps a few strong background edges from dominating the mean.
    log_gradients = cv2.log(cv2.transform(gradients.astype(np.float32), _CHANNEL_SUM_MATRIX))
    return cv2.mean(log_gradients[0] - log_gradients[1])[0]


def _measure_contrast(cells: MatLike, mask: MatLike) -> float:
    """Return the distance, in [0, 1], between the colour histograms inside and outside `mask`."""
    inside, outside = (
        cv2.calcHist([cells], [0, 1, 2], selection, [6] * 3, [0, 256] * 3)
        for selection in (mask, cv2.bitwise_not(mask))
    )
    return cv2.compareHist(inside, outside, cv2.HISTCMP_BHATTACHARYYA) ** 2


def _pad_box(box: Box, margin: int) -> Box:
    left, top = max(0, box.left - margin), max(0, box.top - margin)
    return Box(left, top, box.right + margin - left, box.bottom + margin - top)


def _merge_boxes(boxes: list[Box]) -> Box:
    left, top = min(box.left for box in boxes), min(box.top for box in boxes)
    right, bottom = max(box.right for box in boxes), max(box.bottom for box in boxes)
    return Box(left, top, right - left, bottom - top)
