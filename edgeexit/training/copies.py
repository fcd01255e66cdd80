"""Augmented copies of images, so that a small data set is enough to calibrate early exits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edgeexit.data.datasets import Examples, LazyImages
from edgeexit.data.images import ImageArray
from edgeexit.training.augment import Augmentation, augment_image

MIN_CALIBRATION_COUNT = 800
"""`balanced` may then lose three images."""
_NIGHT_FRACTION = 0.2
_SMALLEST_CROP, _MAX_DEGREES = 0.8, 5


def append_copies(
    originals: Examples, augmentation: Augmentation, seed: Sequence[int], with_night: bool
) -> tuple[Examples, NDArray[np.intp]]:
    """Return `originals` and copies up to `MIN_CALIBRATION_COUNT`, and each row's original.

    `with_night` appends dusk and infrared copies, to fit on. The framing changes less than in
    training, as a fixed camera's classes may depend on it.
    """
    count = len(originals)
    day_count = max(count, MIN_CALIBRATION_COUNT)
    copy_count = day_count - count + round(with_night * _NIGHT_FRACTION * day_count)
    copied = np.resize(np.random.default_rng(seed).permutation(count), copy_count)
    indices = np.concatenate([np.arange(count), copied])
    mild = replace(
        augmentation,
        mirror=False,
        smallest_crop=max(augmentation.smallest_crop, _SMALLEST_CROP),
        degrees=min(augmentation.degrees, _MAX_DEGREES),
    )
    by_day = replace(mild, dusk=0, infrared=0)
    # Over all rows, night scenes are then about as frequent as in training.
    factor = 1 + 1 / _NIGHT_FRACTION
    by_night = replace(mild, dusk=factor * mild.dusk, infrared=factor * mild.infrared)

    def load_image(row: int) -> ImageArray:
        image, rng = originals.images[int(indices[row])], np.random.default_rng([*seed, row])
        if row < count:
            return image
        return augment_image(image, by_day if row < day_count else by_night, rng)

    return Examples(LazyImages(load_image), originals.targets[indices]), indices
