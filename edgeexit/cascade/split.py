"""Splitting images into training and validation, without splitting a burst of frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from edgeexit.data.images import ImageArray
from edgeexit.runtime.preprocess import resize_image

VALIDATION_FRACTION = 0.2
MAX_VALIDATION_COUNT = 5_000
FOLD_COUNT = 5
_MAX_FOLD_FRACTION = 0.5
_RUN_COUNT = 50
_WINDOW_SIZE = 1_000
_NEIGHBOUR_COUNT = 12
_BURST_DISTANCE = 0.3
"""A fraction of the class's typical distance, which is also small on a fixed camera."""
_NEXT_FILE_FACTOR = 2.0
"""A hand-held burst shakes, so consecutive files may differ by this factor more."""
_MAX_DRIFT_FRACTION, _MAX_BURST_FRACTION = 0.2, 0.6
"""Of a class: the largest burst of drifting frames, and of true near-duplicates."""


def create_thumbnail(image: ImageArray) -> ImageArray:
    return resize_image(resize_image(image, 40, 40), 10, 10).reshape(-1)


def select_validation(
    thumbnails: ImageArray, targets: NDArray[Any], seed: int, fraction: float = VALIDATION_FRACTION
) -> NDArray[np.bool_]:
    """Return which images to hold out. Each class's images must be sorted by file name."""
    rng = np.random.default_rng(seed)
    fraction = min(fraction, MAX_VALIDATION_COUNT / len(targets))
    held_out = np.zeros(len(targets), bool)
    for target in np.unique(targets):
        members = np.flatnonzero(targets == target)
        runs = _group_into_runs(find_bursts(thumbnails[members]))
        sizes = np.bincount(runs)
        # A rare class needs enough held out to show whether a mode loses its recall.
        target_count = max(fraction * len(members), min(VALIDATION_FRACTION * len(members), 10), 1)
        selected: list[int] = []
        for run in rng.permutation(np.flatnonzero(sizes)).tolist():
            if sizes[selected].sum() + sizes[run] / 2 <= target_count:
                selected.append(run)
        smallest = np.where(sizes > 0, sizes, len(members)).argmin().item()
        held_out[members] = np.isin(runs, selected or [smallest])
    return held_out


def complete_validation(
    provided: NDArray[np.bool_],
    thumbnails: ImageArray,
    targets: NDArray[Any],
    seed: int,
    fraction: float = VALIDATION_FRACTION,
    source_keys: Sequence[str] = (),
) -> NDArray[np.bool_]:
    """Return the `provided` validation mask, with some images of each class that it lacks.

    If none are provided, the last `source_keys` are held out, so that thresholds are solved on
    another day or camera than the weights.
    """
    if not provided.any() and (folds := assign_source_folds(targets, source_keys)) is not None:
        provided = folds >= FOLD_COUNT - round(fraction * FOLD_COUNT)
        # A class with few images there is split by bursts instead.
        counts = np.bincount(targets, provided) / np.bincount(targets).clip(1)
        provided &= (counts >= fraction / 3)[targets]
    held_out, unsplit = provided.copy(), ~np.isin(targets, targets[provided])
    if unsplit.any():
        held_out[unsplit] = select_validation(thumbnails[unsplit], targets[unsplit], seed, fraction)
    return held_out


def assign_folds(
    thumbnails: ImageArray, targets: NDArray[Any], source_keys: Sequence[str] = ()
) -> NDArray[np.intp]:
    """Return each image's fold: by source if possible, or else by runs of bursts in its class."""
    if (folds := assign_source_folds(targets, source_keys)) is not None:
        return folds
    folds = np.zeros(len(targets), np.intp)
    for target in np.unique(targets):
        members = np.flatnonzero(targets == target)
        folds[members] = _divide_groups(find_bursts(thumbnails[members]))
    return folds


def assign_source_folds(
    targets: NDArray[Any], source_keys: Sequence[str]
) -> NDArray[np.intp] | None:
    """Return folds of consecutive `source_keys`, or None if one would hold most of a class."""
    if not source_keys:
        return None
    folds = _divide_groups(np.unique(source_keys, return_inverse=True)[1])
    counts = np.array(
        [
            np.bincount(folds[targets == target], minlength=FOLD_COUNT)
            for target in np.unique(targets)
        ]
    )
    return folds if (counts.max(1) <= _MAX_FOLD_FRACTION * counts.sum(1)).all() else None


def _divide_groups(groups: NDArray[Any]) -> NDArray[np.intp]:
    """Return folds of about equal size that each consist of consecutive `groups`."""
    sizes = np.bincount(groups)
    middles = np.cumsum(sizes) - sizes / 2
    return np.asarray(middles[groups] * FOLD_COUNT // len(groups), np.intp)


def find_bursts(thumbnails: ImageArray) -> NDArray[Any]:
    """Return a burst index for each of one class's images. Near-duplicates have the same one."""
    count = len(thumbnails)
    first, second, distances = _find_close_pairs(thumbnails)
    typical_distance = _compute_spread(thumbnails)
    # A video drifts, linking every frame to the next: lower the threshold until it splits.
    for threshold in _BURST_DISTANCE * typical_distance * 0.8 ** np.arange(12):
        linked = distances <= threshold
        links = coo_array((linked[linked], (first[linked], second[linked])), (count, count))
        bursts: NDArray[Any] = connected_components(links, directed=False)[1]
        largest = thumbnails[bursts == np.bincount(bursts).argmax()]
        if len(largest) <= _MAX_DRIFT_FRACTION * count or (
            len(largest) <= _MAX_BURST_FRACTION * count and not _is_drifting(largest)
        ):
            return bursts
    return np.arange(count)  # `_group_into_runs` still keeps consecutive frames together


def _compute_spread(thumbnails: ImageArray) -> float:
    """Return a distance that three in four pairs are within."""
    a, b = thumbnails[np.random.default_rng(0).integers(len(thumbnails), size=(2, 2000))]
    return float(
        np.quantile(np.linalg.norm(_center_brightness(a) - _center_brightness(b), axis=1), 0.75)
    )


def _is_drifting(thumbnails: ImageArray) -> bool:
    """Return whether the images lie much further apart than each does from the next."""
    steps = np.linalg.norm(np.diff(_center_brightness(thumbnails), axis=0), axis=1)
    return len(steps) > 0 and _compute_spread(thumbnails) > 3 * float(np.median(steps))


def _find_close_pairs(thumbnails: ImageArray) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Pair each image with its nearest neighbours and the next file, with distances."""
    count = len(thumbnails)
    firsts, seconds, distances = [], [], []
    for start in range(0, count, _WINDOW_SIZE):
        # Comparing within a window of names keeps the time linear.
        window = _center_brightness(thumbnails[start : start + 3 * _WINDOW_SIZE])
        rows = np.arange(min(_WINDOW_SIZE, len(window)))
        squares = np.square(window).sum(axis=1)
        window_distances = np.sqrt(
            (squares[rows, None] + squares - 2 * window[rows] @ window.T).clip(0)
        )
        followed = rows[rows + 1 < len(window)]
        window_distances[followed, followed + 1] /= _NEXT_FILE_FACTOR
        nearest = window_distances.argsort(axis=1)[:, :_NEIGHBOUR_COUNT]
        nearest = np.column_stack([nearest, np.minimum(rows + 1, len(window) - 1)])
        firsts.append(start + rows.repeat(nearest.shape[1]))
        seconds.append(start + nearest.reshape(-1))
        distances.append(np.take_along_axis(window_distances, nearest, axis=1).reshape(-1))
    return np.concatenate(firsts), np.concatenate(seconds), np.concatenate(distances)


def _center_brightness(thumbnails: ImageArray) -> NDArray[np.float32]:
    """Subtract the mean, since exposure changes within a burst."""
    values = thumbnails.astype(np.float32)
    return np.asarray(values - values.mean(axis=1, keepdims=True))


def _group_into_runs(bursts: NDArray[Any]) -> NDArray[Any]:
    """Merge consecutive bursts, which are likely to come from one occasion."""
    _, first_member = np.unique(bursts, return_index=True)
    return np.asarray(first_member[bursts] * _RUN_COUNT // len(bursts))
